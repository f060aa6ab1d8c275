// The pipeline that dispatch and combine share.
//
// A rank's tokens are cut into chunks, and a job is what one warp does at a time. Token jobs run on
// the chunk's source rank, and take a few tokens each. Peer jobs run on an experts' rank, and
// take some of one source's entries of a chunk. One kind produces and the other consumes: token
// jobs produce in dispatch, and consume in combine. The last of a chunk's jobs of one kind signals
// it to all ranks, but see `Call::merges_signals`.
//
// A consumer waits for its chunk. A producer waits for the consumers of the chunk that last had
// its cells of the ring. Warps draw jobs from one counter, in an order where a consumer trails
// its producers by less than the ring. So every wait is for a job that is earlier on every rank,
// and the call completes if any one warp of each rank runs.
//
// A job moves only a few rows, so on few SMs the length of its code shows in the call's time. On an
// H200, a combine on 4 SMs takes a quarter longer if the loop over its jobs spans 40 KiB and
// not 37. Hence chunks and jobs are powers of two, a job divides only twice, and rare work is not
// inlined.
#pragma once
#include "copy/warp_smem.cuh"
#include "routing/slots.cuh"
#include "throughput/barrier.cuh"
#include "throughput/collect.cuh"

namespace ferro_ep {

constexpr uint64_t kCollectedEpoch = offsetof(WindowState, control.collected_epoch);

// A lane's slot in a token job. Its flags are 0 if it has none.
struct TokenLane {
  SendSlot slot;
  SlotLane position;
  uint32_t token;
  bool has_token;
  uint64_t cell;  // the offset of the token's ring cell in its source rank's window
};

// A lane's entry in a peer job. Its flags are 0 if it has none.
struct EntryLane {
  RecvEntry entry;
  uint32_t index;  // in the plan
  uint32_t leader;
  uint32_t group_lanes;
  uint64_t cell;  // as in `TokenLane`
};

// `Work` has:
//   kSourceProduces               whether token jobs are the producers
//   serves(peer)                  whether that rank runs peer jobs
//   serves_itself()               whether it then runs them for its own tokens too
//   is_staged(slot)               whether a token job reads what a peer job writes for that slot
//   local_jobs(), local(job)      jobs that wait for nothing
//   tokens(TokenLane)             the body of a token job
//   entries(src_rank, EntryLane)  the body of a peer job, for up to 32 entries
//   remote_bytes                  what this lane has moved between ranks
template <bool kUseTma, class Work>
class Pipeline {
 public:
  FERRO_DEVICE Pipeline(const Call& call, uint64_t epoch, WarpSmem<kUseTma>& smem, Work& work)
      : call_(call), peers_(peer_table()), smem_(smem), work_(work), epoch_(epoch) {}

  // A warp draws tickets until none is left. They number the jobs that collect for a chained
  // routing, then the local jobs, and then the stages. Stage s has the producers of chunk s, and
  // the consumers of chunk s - lag.
  FERRO_DEVICE void run(Action action) {
    if (action == Action::Poisoned || (action == Action::Skip && !no_rank_aborted(call_))) return;
    // The plan is completed even if no row may move, since later calls can use it.
    const uint32_t collecting = is_collected_ ? 0 : collect_jobs(call_, kCollectingWarps);
    uint32_t drawn = draw();
    for (; drawn < collecting; drawn = draw()) collect_job(drawn, collecting);
    if (action == Action::Skip) return;

    const bool serving = work_.serves(peers_[call_.rank]);
    uint32_t most_tokens = call_.header.tokens;
    bool linked = false;
    for (uint32_t rank = lane(); rank < call_.ranks; rank += 32) {
      if (serving) most_tokens = max(most_tokens, peers_[rank].token_count);
      linked |= is_linked(rank);
    }
    linked = ballot(linked);
    const uint32_t most_chunks = pieces(__reduce_max_sync(kAllLanes, most_tokens), chunk_tokens());
    const uint32_t lag = serving ? min(call_.lag, most_chunks) : 0, stages = most_chunks + lag;
    const uint32_t token_jobs = pieces(chunk_tokens(), call_.job_tokens);
    const uint32_t stage_jobs = token_jobs + (serving ? source_jobs() * call_.ranks : 0);

    for (bool alive = true; alive; drawn = draw()) {
      uint32_t ticket = drawn - collecting;
      if (ticket < work_.local_jobs()) {
        work_.local(ticket);
        continue;
      }
      ticket -= work_.local_jobs();
      const uint32_t stage = ticket / stage_jobs;
      if (stage >= stages) break;
      // Producers come first in a stage.
      const uint32_t turn = ticket - stage * stage_jobs + (kSourceProduces ? 0 : token_jobs);
      const uint32_t job = turn < stage_jobs ? turn : turn - stage_jobs;
      const bool produces = (job < token_jobs) == kSourceProduces;
      if (!produces && stage < lag) continue;
      const uint32_t index = produces ? stage : stage - lag;
      const Chunk chunk{index, index % call_.ring.chunks};
      alive = job < token_jobs ? token_job(chunk, job, linked) : peer_job(chunk, job - token_jobs);
    }
    smem_.flush();
    add_to(counters(call_).remote_bytes, work_.remote_bytes);
  }

 private:
  static constexpr bool kSourceProduces = Work::kSourceProduces;
  static constexpr uint32_t kCollectingWarps = 64;

  struct Chunk {
    uint32_t index, in_ring;
  };

  FERRO_DEVICE uint32_t draw() const {
    return shfl_from(0, lane() == 0 ? atomicAdd(&control(call_).tickets, 1) : 0);
  }

  // The last job to finish lets the peer jobs start. If the other ranks have given up on this one,
  // the entries may be those of a later call, and it ends this rank's waits instead.
  FERRO_DEVICE void collect_job(uint32_t job, uint32_t jobs) {
    const uint32_t src_rank = collected_rank(call_, job);
    // A masked rank sets no flag, and has no entries.
    if (!ballot(is_masked(call_, src_rank) || !wait_for_flag(call_, kClosed, src_rank, epoch_ - 1)))
      collect(call_, job, jobs);
    if (!finishes_last(control(call_).parts_collected, jobs) || lane() != 0) return;
    if (timed_out_rank(call_) != kNone || is_masked_by_peers(call_))
      return give_up_on(call_, call_.rank);
    ptx::publish(call_.window + kCollectedEpoch, epoch_);
  }

  FERRO_DEVICE bool wait_until_collected() {
    if (is_collected_) return true;
    const uint64_t flag = call_.window + kCollectedEpoch;
    is_collected_ = !ballot(!poll(call_, flag, epoch_, call_.timeout_ns, true));
    if (!is_collected_) give_up_on(call_, call_.rank);
    return is_collected_;
  }

  // Returns false after a timeout.
  FERRO_DEVICE bool token_job(Chunk chunk, uint32_t job, bool linked) {
    const uint32_t tokens = call_.header.tokens, topk = call_.plan.topk;
    const uint32_t first = first_token(chunk) + job * call_.job_tokens;
    if (first >= tokens) return true;
    TokenLane mine{{}, SlotLane(topk)};
    mine.token = first + mine.position.token;
    mine.has_token = mine.position.token < call_.job_tokens && mine.token < tokens;
    mine.cell = cell(chunk, mine.token);
    if (mine.has_token) mine.slot = at<SendSlot>(call_.plan.slots)[first * topk + lane()];
    if (peers_[mine.slot.rank].peer.is_masked()) mine.slot.flags = 0;

    const auto is_peer = [&](uint32_t rank) { return is_linked(rank); };
    const uint64_t expert_flags = flags(call_.layout.expert_flags, chunk);
    const uint64_t value = awaited(kSourceProduces, chunk);
    // A job that waits only for what it reads can read it while it is still in L2.
    if (const bool is_staged = work_.is_staged(mine.slot); ballot(is_staged)) {
      const bool arrived = !is_staged || wait_for_flag(call_, expert_flags, mine.slot.rank, value);
      __syncwarp();
      if (ballot(!arrived)) return false;
    } else if (linked && waits(kSourceProduces, chunk)) {
      if (!wait_for_ranks(call_, expert_flags, value, is_peer)) return false;
    }
    smem_.acquire();
    work_.tokens(mine);
    if (!linked || !signals(kSourceProduces, chunk, tokens)) return true;

    const uint32_t size = min(tokens - first_token(chunk), chunk_tokens());
    if (!finishes_chunk(kSourceProduces, chunk, pieces(size, call_.job_tokens))) return true;
    // A rank's flag is reused with the cells, so it must have come even if no job needed it.
    if (!kSourceProduces && !wait_for_ranks(call_, expert_flags, value, is_peer)) return false;
    signal(call_.layout.src_flags, chunk, is_peer);
    return true;
  }

  // Returns false after a timeout.
  FERRO_DEVICE bool peer_job(Chunk chunk, uint32_t index) {
    const uint32_t jobs = source_jobs(), job = index & (jobs - 1);
    // Each rank starts with another source, so that they do not all use one port at once.
    const uint32_t rotated = call_.rank + (index >> highest(jobs));
    const uint32_t src_rank = rotated < call_.ranks ? rotated : rotated - call_.ranks;
    if (ballot(!has_peer_jobs(chunk, src_rank))) return true;
    if (!wait_until_collected()) return false;
    const uint32_t* bounds = chunk_entries(call_.plan, src_rank);
    const uint32_t last = pieces(peers_[src_rank].token_count, call_.chunk_tokens);
    uint32_t first = bounds[chunk.index << doubling()];
    const uint32_t end = bounds[min((chunk.index + 1) << doubling(), last)];
    const auto fetch = [&] {
      return first + lane() < end ? at<RecvEntry>(call_.plan.entries)[first + lane()] : RecvEntry{};
    };
    RecvEntry entry = fetch();

    if (waits(!kSourceProduces, chunk)) {
      const uint64_t src_flags = flags(call_.layout.src_flags, chunk);
      if (ballot(!wait_for_flag(call_, src_flags, src_rank, awaited(!kSourceProduces, chunk))))
        return false;
    }
    smem_.acquire();
    // The jobs take groups in turn. Slots that are alone often need no work, so they have turns
    // of their own.
    for (uint32_t alone_before = 0, others_before = 0; ballot(first < end); entry = fetch()) {
      const uint32_t leaders = ballot(entry.flags & SLOT_LAST), group = group_of(leaders);
      const uint32_t alone = ballot(is_alone(entry.flags)), below = lanes_below(lane());
      const uint32_t turn = is_among(alone) ? alone_before + __popc(alone & below)
                                            : others_before + __popc(leaders & ~alone & below);
      // A group that the warp holds only in part waits for the next round.
      if (lane() > highest(leaders) || (turn & (jobs - 1)) != job) entry = {};
      work_.entries(src_rank, EntryLane{entry, first + lane(), highest(group), group,
                                        cell(chunk, entry.token)});
      alone_before += __popc(alone);
      others_before += __popc(leaders & ~alone);
      first += highest(leaders) + 1;
    }
    end_peer_job(chunk, src_rank);
    return true;
  }

  // Tells the source rank, or lets the chunk's last peer job tell all of them.
  FERRO_DEVICE void end_peer_job(Chunk chunk, uint32_t src_rank) {
    const auto is_waiting = [&](uint32_t rank) {
      return signals(!kSourceProduces, chunk, peers_[rank].token_count);
    };
    if (ballot(!is_waiting(src_rank))) return;
    if (!call_.merges_signals) {
      if (!kSourceProduces) smem_.flush();
      if (lane() != 0) return;
      // A consumer needs no fence: it publishes nothing, and its loads have returned.
      if (!kSourceProduces) remote::fence_system();
      peers_[src_rank].peer.signal(flags(call_.layout.expert_flags, chunk), call_.rank, tag(chunk));
      return;
    }
    const auto is_told = [&](uint32_t rank) {
      return has_peer_jobs(chunk, rank) && is_waiting(rank);
    };
    uint32_t sources = 0;
    each_lane(call_.ranks, [&](uint32_t rank) { sources += is_told(rank); });
    const uint32_t jobs = __reduce_add_sync(kAllLanes, sources) * source_jobs();
    if (finishes_chunk(!kSourceProduces, chunk, jobs))
      signal(call_.layout.expert_flags, chunk, is_told);
  }

  // The peer jobs that share one source's entries of a chunk; a power of two. A source's slots
  // spread over all ranks, so each then has about as many slots as a token job.
  FERRO_DEVICE uint32_t source_jobs() const {
    const uint32_t tokens = call_.job_tokens << highest(call_.ranks);
    return call_.merges_signals ? pieces(chunk_tokens(), tokens) : 1;
  }

  FERRO_DEVICE bool has_peer_jobs(Chunk chunk, uint32_t src_rank) const {
    return first_token(chunk) < peers_[src_rank].token_count &&
           (src_rank != call_.rank || work_.serves_itself());
  }

  // Counts a job as `done`. The last of the `jobs` has seen the work of all, and resets the count.
  FERRO_DEVICE bool finishes_last(uint32_t& done, uint32_t jobs) const {
    __syncwarp();
    if (!ballot(lane() == 0 && ptx::arrive(&done) == jobs - 1)) return false;
    if (lane() == 0) done = 0;
    return true;
  }

  // The same for the `jobs` that produce, or that consume, a chunk on this rank. No job can count
  // for the next chunk in the same cells before the last one has signalled, since each first waits
  // for a rank that waits for that signal.
  FERRO_DEVICE bool finishes_chunk(bool produces, Chunk chunk, uint32_t jobs) {
    if (produces) smem_.flush();
    return finishes_last(control(call_).chunk_jobs[chunk.in_ring][produces], jobs);
  }

  // Sets a chunk's flag on the ranks that are `wanted`, after one fence for all of them.
  template <class Filter>
  FERRO_DEVICE void signal(uint64_t table, Chunk chunk, Filter wanted) const {
    signal_ranks(call_, flags(table, chunk), tag(chunk),
                 [&](uint32_t rank) { return wanted(rank) ? peers_[rank].peer : Peer{}; });
  }

  // Whether that rank runs peer jobs for this rank's tokens.
  FERRO_DEVICE bool is_linked(uint32_t rank) const {
    return !peers_[rank].peer.is_masked() && work_.serves(peers_[rank]) &&
           (rank != call_.rank || work_.serves_itself());
  }

  // As `div_ceil`, for a `size` that is a power of two.
  FERRO_DEVICE static uint32_t pieces(uint32_t tokens, uint32_t size) {
    return (tokens + size - 1) >> highest(size);
  }

  FERRO_DEVICE uint32_t doubling() const { return kSourceProduces ? call_.doubles_chunks : 0; }
  FERRO_DEVICE uint32_t chunk_tokens() const { return call_.chunk_tokens << doubling(); }
  FERRO_DEVICE uint32_t first_token(Chunk chunk) const { return chunk.index * chunk_tokens(); }

  FERRO_DEVICE uint64_t cell(Chunk chunk, uint32_t token) const {
    const uint32_t index = chunk.in_ring * chunk_tokens() + (token & (chunk_tokens() - 1));
    return row_at(call_.layout.ring, index, call_.ring.cell_bytes);
  }

  FERRO_DEVICE uint64_t tag(Chunk chunk) const { return chunk_flag(epoch_, chunk.index); }

  FERRO_DEVICE uint64_t flags(uint64_t table, Chunk chunk) const {
    return flag_of(table, chunk.in_ring * call_.ranks);
  }

  // The ring is empty when a call opens, and nobody refills it after the last chunks.
  FERRO_DEVICE bool waits(bool produces, Chunk chunk) const {
    return !produces || chunk.index >= call_.ring.chunks;
  }

  FERRO_DEVICE bool signals(bool produces, Chunk chunk, uint32_t tokens) const {
    return produces || first_token(chunk) + call_.ring.chunks * chunk_tokens() < tokens;
  }

  FERRO_DEVICE uint64_t awaited(bool produces, Chunk chunk) const {
    return chunk_flag(epoch_, produces ? chunk.index - call_.ring.chunks : chunk.index);
  }

  const Call& call_;
  const PeerTensors* peers_;
  WarpSmem<kUseTma>& smem_;
  Work& work_;
  uint64_t epoch_;
  bool is_collected_ = !kSourceProduces || !call_.is_chained;
};

// The body of a kernel whose `Work` is built from the call and the warp's shared memory.
template <bool kUseTma, class Work>
FERRO_DEVICE void run_pipeline(const Call& call) {
  WarpSmem<kUseTma> smem;
  ptx::wait_for_earlier_kernels();
  if (call.speculative && guess_is_too_small(call)) return;
  run_between_barriers(call, peer_table(), [&](uint64_t epoch, Action action) {
    Work work{call, smem};
    Pipeline<kUseTma, Work>(call, epoch, smem, work).run(action);
  });
}

}  // namespace ferro_ep
