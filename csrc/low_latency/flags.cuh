// A rank has 32 flags in each low-latency buffer of each rank. They are dealt out among the
// sender's parts, so a receiver waits for all 32 and need not know the sender's grid. Each also
// holds two bytes of the call header, so one comparison finds that a rank has sent and agrees.
#pragma once
#include "low_latency/context.cuh"

namespace ferro_ep {

// The bits of a flag above its bytes of the header.
constexpr uint32_t kHelped = 1 << 16;   // another block has sent the part, whose own may yet start
constexpr uint32_t kOffered = 1 << 17;  // some of its rows are offered and not pushed
constexpr uint32_t kUnsentTile = 1 << 18;  // counts the column tiles that it has yet to send
constexpr uint32_t kEpochUnit = kUnsentTile * (LL_MAX_SLICED_TILES + 1);

static_assert(offsetof(CallHeader, rows_sym_offset) == LL_PARTS * sizeof(uint16_t));

FERRO_DEVICE uint32_t flag_offset(const LowLatencyCtx& ctx, uint32_t source, uint32_t index) {
  return ctx.in_buffer(ctx.call.layout.ll_buffers.flags + (source * LL_PARTS + index) * 8);
}

FERRO_DEVICE uint64_t flag_address(const LowLatencyCtx& ctx, uint32_t source, uint32_t index) {
  return ctx.call.window + flag_offset(ctx, source, index);
}

// The epoch's bits of a flag. They are never 0, which a flag is until its first use.
FERRO_DEVICE uint64_t flag_tag(const LowLatencyCtx& ctx) {
  return (2 * ctx.epoch() + 1) * kEpochUnit;
}

// The signaller fills `BlockState`.
template <class Work>
FERRO_DEVICE void describe_call(const LowLatencyCtx& ctx, const Work& work) {
  ctx.list_peers();
  const uint16_t header_bytes = work.header_word(lane() / 2) >> lane() % 2 * 16;
  block_state().flags[lane()] = flag_tag(ctx) | work.offers() * kOffered | header_bytes;
  __syncwarp();
}

// The signaller announces a part to all ranks, with a lane for each flag of each of a few ranks. It
// makes this object while the workers send, so that only the fence and the stores are left.
class FlagWriter {
 public:
  FlagWriter() = default;

  FERRO_DEVICE FlagWriter(const LowLatencyCtx& ctx, uint32_t part, uint32_t sent_tiles) {
    const LowLatencySchedule& schedule = ctx.call.ll_schedule;
    const uint32_t bits = schedule.part_flags_log2;
    const uint32_t index = part + (lane() & lanes_below(bits)) * schedule.parts;
    const uint32_t state =
        (schedule.tiles - sent_tiles) * kUnsentTile | (part != blockIdx.x) * kHelped;
    rank_ = index < LL_PARTS ? lane() >> bits : MAX_RANKS;
    offset_ = flag_offset(ctx, ctx.call.rank, index);
    value_ = ptx::opt_barrier(block_state().flags[index % LL_PARTS] | state);
    const Peer first = block_state().peers[rank_ % MAX_RANKS];
    first_flag_ =
        ptx::opt_barrier(rank_ < ctx.call.ranks && first.is_mapped() ? first.address(offset_) : 0);
  }

  FERRO_DEVICE void publish(const Call& call) const {
    const uint32_t step = 32 >> call.ll_schedule.part_flags_log2;
    remote::fence_release();
    if (first_flag_) remote::store_relaxed(first_flag_, value_);
#pragma unroll 1
    for (uint32_t first = step; first < call.ranks; first += kRounds * step) {
      Peer peers[kRounds];
#pragma unroll
      for (uint32_t i = 0; i < kRounds; ++i)
        peers[i] = block_state().peers[(first + i * step + rank_) % MAX_RANKS];
#pragma unroll
      for (uint32_t i = 0; i < kRounds; ++i) {
        if (first + i * step + rank_ < call.ranks) peers[i].signal(offset_, 0, value_);
      }
    }
  }

 private:
  static constexpr uint32_t kRounds = 4;  // whose addresses are loaded together

  uint64_t first_flag_, value_;
  uint32_t rank_, offset_;
};

// The block sends the first tiles of a part, if there is such a part, and announces them. It
// returns false if this rank makes no more calls.
template <class Work>
FERRO_DEVICE bool send_part(const LowLatencyCtx& ctx, Work& work, uint32_t part, uint32_t tiles) {
  const bool sends = ctx.sends() && work.has_part(part);
  FlagWriter flags;
  if (ctx.signals()) {
    describe_call(ctx, work);
    flags = FlagWriter(ctx, part, tiles);
  }
  if (sends) work.send(part, {0, tiles});
  if (ballot(__syncthreads_or(ctx.is_poisoned() || work.has_given_up()))) return false;
  if (ctx.signals() && sends) flags.publish(ctx.call);
  return true;
}

// How long the fast path waits. A block of this grid that has not sent by the first of these times
// may be unable to start until this one ends.
constexpr uint32_t kOwnBlocksNs = 250'000, kPeersNs = 4'000'000;

// One block counts for the grid.
FERRO_DEVICE void count_wait(const Call& call, uint32_t rank, uint64_t ns) {
  if (blockIdx.x == 0 && rank != call.rank) add_to(counters(call).waited_ns[rank], ns);
}

// A few flags of one rank, as a lane has read them and compared them with this rank's own.
class PolledFlags {
 public:
  static constexpr uint32_t kRankLanes = LL_PARTS / ptx::kFlagsAtOnce;

  FERRO_DEVICE static uint32_t first() { return lane() % kRankLanes * ptx::kFlagsAtOnce; }

  FERRO_DEVICE PolledFlags(uint64_t address, const uint64_t (&own)[ptx::kFlagsAtOnce]) {
    ptx::load_flags(changes_, address);
#pragma unroll
    for (uint32_t i = 0; i < ptx::kFlagsAtOnce; ++i) changes_[i] ^= own[i];
  }

  // Whether they agree, and have at most `unsent_tiles` left.
  FERRO_DEVICE bool allow(uint32_t unsent_tiles) const {
    uint64_t all = 0;
    uint32_t most = 0;
#pragma unroll
    for (const uint64_t change : changes_) all |= change, most = max(most, uint32_t(change));
    if (!unsent_tiles) return !all;
    return !(all & ~uint64_t(kEpochUnit - kUnsentTile)) && most <= unsent_tiles * kUnsentTile;
  }

  // Whether one is of this call, and differs in a way that waiting may not change.
  FERRO_DEVICE bool differ() const {
    bool any = false;
#pragma unroll
    for (const uint64_t change : changes_) any |= change < kEpochUnit && change % kUnsentTile;
    return any;
  }

 private:
  uint64_t changes_[ptx::kFlagsAtOnce];
};

// A worker waits, for a few milliseconds at most, until the flags of its ranks equal this rank's
// own and have at most `unsent_tiles` left. If they do not, the slow path finds out why.
FERRO_DEVICE bool wait_briefly(const LowLatencyCtx& ctx, uint32_t unsent_tiles) {
  constexpr uint32_t kRankLanes = PolledFlags::kRankLanes, kRanks = 32 / kRankLanes;
  const Call& call = ctx.call;
#pragma unroll 1
  for (uint32_t first = ctx.block_worker() * kRanks; first < call.ranks;
       first += (warps() - 1) * kRanks) {
    const uint32_t named = first + lane() / kRankLanes, rank = is_active(named) ? named : call.rank;
    const uint64_t address = flag_address(ctx, rank, PolledFlags::first());
    uint64_t own[ptx::kFlagsAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < ptx::kFlagsAtOnce; ++i)
      own[i] = ptx::opt_barrier(block_state().flags[PolledFlags::first() + i]);
    const uint32_t start = ptx::now_ns();
    uint32_t limit = kOwnBlocksNs, waited = 0, late = 0;
    for (;;) {
      const PolledFlags flags(address, own);
      const uint32_t elapsed = uint32_t(ptx::now_ns()) - start;
      if (late >> lane() & lanes_below(kRankLanes)) waited = elapsed;
      late = ballot(!flags.allow(unsent_tiles));
      if (!late) break;
      if (ballot(flags.differ())) break;
      if (!ballot(elapsed > limit)) continue;
      const PolledFlags sent(flag_address(ctx, call.rank, PolledFlags::first()), own);
      if (limit == kPeersNs || ballot(!sent.allow(unsent_tiles))) break;
      limit = kPeersNs;
    }
    ptx::fence_acquire();
    if (PolledFlags::first() == 0) count_wait(call, rank, waited);
    if (late) return false;
  }
  return true;
}

}  // namespace ferro_ep
