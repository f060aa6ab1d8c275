// Combine in one kernel. Each experts' rank pushes its addends into the source ranks' windows, and
// each source rank then sums those and its own rows.
//
// In a larger batch, a rank whose rows are shared pushes only its partial sums. Its single rows it
// offers: it tells their source ranks where they are, and those pull them as they sum. Such a call
// ends only when all ranks have closed it.
#include "comm/producer.cuh"
#include "low_latency/run.cuh"
#include "low_latency/sums.cuh"
#include "routing/combine_rule.cuh"

namespace ferro_ep {

// What one lane's slot adds to its token's sum.
struct SlotAddend {
  enum Place : uint32_t { kInRows, kInWindow, kSingleOfPeer };

  Addend addend;  // for the single row of a peer, where it is if it was pushed
  uint32_t rank;
  Place place;
};

// As many whole groups of the plan's entries as a warp's lanes hold.
struct EntryBatch {
  Addend addend;  // empty unless this lane's row is pushed
  uint32_t row, group, alone_lanes;
  uint32_t end;  // where the next batch starts
  bool is_remote;
};

// An output's sum with biases, or in the order of the ranks. Inlined, this would give every other
// call more instructions to fetch.
template <class Sums>
__device__ __noinline__ void sum_with_extras(const Call& call, uint32_t tile, Addend mine,
                                             uint32_t rank) {
  Addend addend = call.in_rank_order ? by_rank(call, mine, rank, SlotLane(call.plan.topk)) : mine;
  addend.to = mine.to;
  Sums::template sum<true, true>(call, tile, addend, 0);
}

// A `kSmall` combine has one slice and makes no offers. Leaving out the code for those saves it
// half a microsecond.
template <class Sums, bool kSmall = false>
struct LowLatencyCombine {
  static constexpr bool kHasSlices = !kSmall, kMayOffer = true;

  const Call& call;
  const LowLatencyCtx& ctx;
  // These loads are in flight together with those of `ctx`.
  const PlanSummary summary = *at<PlanSummary>(call.plan.summary);
  const uint32_t entry_count = at<Source>(call.plan.sources)[call.ranks].first_entry;
  const CallHeader header = planned_header(call, summary, control(call).generation);
  bool is_offering = !kSmall && ballot(summary.all_tokens > call.ll_schedule.offers_above);
  bool has_withdrawn = false, lacks_rows = false;
  uint64_t remote_bytes = 0;
  WorkPartition received;
  SlotAddend first_addend;

  // Each block that fails fills the whole output, since another block may have succeeded.
  FERRO_DEVICE static void fail(const Call& call) {
    fill_outputs_with_nan(call, threadIdx.x, blockDim.x);
  }

  FERRO_DEVICE bool is_ready() const { return ferro_ep::is_ready(header); }

  FERRO_DEVICE bool offers() const { return is_offering; }
  FERRO_DEVICE void withdraw_offers() { is_offering = false, has_withdrawn = true; }
  FERRO_DEVICE bool has_given_up() const { return lacks_rows; }
  FERRO_DEVICE bool has_part(uint32_t) const { return true; }
  FERRO_DEVICE bool is_receiver() const { return true; }

  FERRO_DEVICE uint32_t header_word(uint32_t i) const {
    if (i < HEADER_FIELDS) return i == FIELD_PLAN ? summary.id : call.header.fields[i];
    if (is_ready()) return 0;
    return i == HEADER_FIELDS       ? header.needed_rows
           : i == HEADER_FIELDS + 1 ? header.capacity_rows
                                    : header.unrouted;
  }

  // The offset of a slot's addend in its source rank's window.
  FERRO_DEVICE uint32_t staged(uint32_t token, uint32_t slot) const {
    return ctx.token_cell(token) + slot * call.ring.row_pitch;
  }

  // A split call stages this rank's own rows too, since the caller may reuse them between the
  // phases. A call with options treats them as all others.
  FERRO_DEVICE bool is_read_in_place(uint32_t rank, uint8_t flags) const {
    return !Sums::kHasOptions && rank == call.rank && ctx.sends() && ctx.receives() &&
           !CombineRule{call}.is_presummed(flags);
  }

  FERRO_DEVICE RecvEntry entry_at(uint32_t position) const {
    const RecvEntry* entries = at<RecvEntry>(call.plan.entries);
    return position < entry_count ? load_vector(entries + position) : RecvEntry{};
  }

  // The workers write each single row's symmetric offset to this rank's list at its source rank.
  FERRO_DEVICE void offer(uint32_t worker) const {
    const CombineRule rule{call};
#pragma unroll 1
    for (uint32_t first = worker * 32; first < entry_count;
         first += call.ll_schedule.workers * 32) {
      const RecvEntry entry = entry_at(first + lane());
      const Peer peer = ctx.peer(entry.expert_or_rank);
      if (!rule.is_addend(entry.flags) || rule.is_presummed(entry.flags)) continue;
      peer.put(ctx.list_offset(call.rank), entry.token * call.plan.topk + entry.slot,
               row_at(call.header.rows_sym_offset, entry.row, rule.row_bytes()));
    }
  }

  FERRO_DEVICE bool is_pushed(const RecvEntry& entry) const {
    if (CombineRule{call}.is_presummed(entry.flags)) return !has_withdrawn;
    return entry.flags && !is_offering && !is_read_in_place(entry.expert_or_rank, entry.flags);
  }

  // Only the groups that start before `end` are pushed.
  FERRO_DEVICE EntryBatch batch_at(uint32_t first, uint32_t end) const {
    const CombineRule rule{call};
    const uint32_t position = first + lane();
    RecvEntry entry = entry_at(position);
    if (!rule.presums()) entry.flags = rule.is_addend(entry.flags) ? SLOT_ALONE : 0;
    const uint32_t leaders = ballot(entry.flags & SLOT_LAST), group = group_of(leaders);
    const uint32_t starts = ballot((entry.flags & SLOT_FIRST) && position < end);
    const Peer peer = ctx.peer(entry.expert_or_rank);
    Addend addend{0, rule.expert_weight(entry)};
    if ((group & starts) && (group & leaders) && peer.is_mapped() && is_pushed(entry)) {
      addend.from = row_at(call.rows, entry.row, rule.row_bytes());
      if (entry.flags & SLOT_LAST) addend.to = peer.address(staged(entry.token, entry.slot));
    }
    return {addend,
            entry.row,
            group,
            ballot(is_alone(entry.flags)),
            first + highest(leaders) + 1,
            entry.expert_or_rank != call.rank};
  }

  FERRO_DEVICE void push(const EntryBatch& batch, uint32_t tile) {
    Sums::template sum<false>(call, tile, batch.addend, batch.alone_lanes);
    if (batch.addend.to && batch.is_remote) remote_bytes += Sums::bytes(call, tile);
  }

  // A worker sends the groups that start in its run of the entries.
  FERRO_DEVICE void send(uint32_t part, Range tiles) {
    if (ctx.signals() || ballot(ctx.is_poisoned() || !is_ready())) return;
    const CombineRule rule{call};
    if (is_offering && tiles.first == 0) offer(call.ll_schedule.workers - 1 - ctx.worker(part));
    if (is_offering && !rule.presums()) return;
    const WorkPartition partition(call.ll_schedule.senders, ctx.worker(part), entry_count);
    if (Sums::kHasOptions && call.row_counters.address) return send_as_produced(partition, tiles);
    partition.each_tile(tiles, [&](uint32_t tile) {
#pragma unroll 1
      for (uint32_t first = partition.run.first; first < partition.run.end;) {
        const EntryBatch batch = batch_at(first, partition.run.end);
        push(batch, tile);
        first = batch.end;
      }
    });
  }

  // The worker looks at its entries again and again, and sends each group once it has all rows.
  FERRO_DEVICE void send_as_produced(const WorkPartition& partition, Range tiles) {
    ProducerWait wait(call);
    // Bit i stands for this lane's entry in batch i from `start` on.
    uint32_t start = partition.run.first, unsent = kNone;
#pragma unroll 1
    while (start < partition.run.end) {
      uint32_t first = start, lacked_row = kNone;
#pragma unroll 1
      for (uint32_t bit = 1; bit && first < partition.run.end; bit *= 2) {
        EntryBatch batch = batch_at(first, partition.run.end);
        const bool is_due = batch.addend.from && (unsent & bit);
        const bool lacks = is_due && !wait.is_produced(batch.row);
        if (lacks) lacked_row = batch.row;
        const bool waits = ballot(lacks) & batch.group;
        if (waits || !is_due) batch.addend = {};
        if (!waits) unsent &= ~bit;
        __syncwarp();
        if (ballot(batch.addend.from))
          partition.each_tile(tiles, [&](uint32_t tile) { push(batch, tile); });
        first = batch.end;
      }
      lacked_row = __reduce_min_sync(kAllLanes, lacked_row);
      if (lacked_row == kNone) {
        start = first, unsent = kNone;
      } else if ((lacks_rows = wait.gives_up(ctx.epoch(), lacked_row))) {
        return abort_all_ranks(call, call.rank);
      }
    }
  }

  // A lane's slot among those of as many tokens as the warp holds, from `first` on.
  FERRO_DEVICE SlotAddend slot_addend(uint32_t first) const {
    const CombineRule rule{call};
    const uint32_t topk = call.plan.topk, position = divide(lane(), call.ll_schedule.topk);
    const uint32_t token = first + position, index = first * topk + lane();
    SlotAddend mine{{}, call.rank, SlotAddend::kInRows};
    if (token >= min(first + call.ll_schedule.warp_tokens, received.run.end)) return mine;
    const SendSlot slot = rule.at_source(load_vector(at<SendSlot>(call.plan.slots) + index), index);
    const uint32_t choice = lane() - position * topk;
    mine.addend.weight = slot.weight;
    if (choice == topk - 1) mine.addend.to = row_at(call.tokens, token, rule.row_bytes());
    if (!rule.is_addend(slot.flags)) return mine;
    mine.rank = slot.rank;
    if (is_read_in_place(slot.rank, slot.flags)) {
      mine.addend.from = row_at(call.rows, slot.row, rule.row_bytes());
    } else {
      mine.addend.from = call.window + staged(token, choice);
      mine.place =
          rule.is_presummed(slot.flags) ? SlotAddend::kInWindow : SlotAddend::kSingleOfPeer;
    }
    return mine;
  }

  FERRO_DEVICE void prepare() { take_share(call.ll_schedule.senders, ctx.worker()); }

  FERRO_DEVICE void take_share(WorkerTable table, uint32_t worker) {
    received = WorkPartition(table, worker, ctx.signals() ? 0 : call.header.tokens);
    first_addend = slot_addend(received.run.first);
    first_addend.addend.from = ptx::opt_barrier(first_addend.addend.from);
  }

  FERRO_DEVICE void receive(Range tiles) {
    received.each_tile(tiles, [&](uint32_t index) {
      const ColumnTile tile(call, index);
      SlotAddend mine = first_addend;
#pragma unroll 1
      for (uint32_t first = received.run.first;; mine = slot_addend(first)) {
        if (!is_active(mine.rank)) mine.addend.from = 0, mine.place = SlotAddend::kInRows;
        if (is_offering && mine.place == SlotAddend::kSingleOfPeer) {
          const uint64_t* offered = at<uint64_t>(call.window + ctx.list_offset(mine.rank));
          mine.addend.from = resolve(call, mine.rank, offered[first * call.plan.topk + lane()]);
          mine.place = SlotAddend::kInRows;
          remote_bytes += tile.bytes;
        }
        if (call.in_rank_order || call.biases[0]) {
          sum_with_extras<Sums>(call, index, mine.addend, mine.rank);
        } else {
          Sums::template sum<true>(call, index, mine.addend, 0);
        }
        if (call.ll_schedule.discards)
          tile.discard(mine.place == SlotAddend::kInRows ? 0 : mine.addend.from);
        if ((first += call.ll_schedule.warp_tokens) >= received.run.end) break;
      }
    });
  }

  // The last block tells all ranks that this one has pulled their rows, and waits to hear the same.
  // That takes no fence: it publishes nothing, and the loads have returned, as their sums are made.
  FERRO_DEVICE void close() const {
    if (!is_offering) return;
    __syncthreads();
    if (!ctx.signals()) return;
    const uint32_t last = gridDim.x - 1;
    if (!ballot(lane() == 0 && atomicInc(&control(call).departures, last) == last)) return;
    each_lane(call.ranks, [&](uint32_t rank) {
      block_state().peers[rank].signal(kClosed, call.rank, ctx.epoch());
    });
    // A peer that has given up may have reused its rows, but has first aborted this rank.
    if (wait_until_closed(call, ctx.epoch(), true)) return;
    find_missing_ranks(call, ctx.epoch());
    fill_outputs_with_nan(call, lane(), 32);
  }
};

// A small combine with so few tokens that each narrow tile of the output can have a worker. The
// blocks that have none end once they have sent, and leave their SMs to the next kernel.
struct TinyCombine : LowLatencyCombine<PlainSums<Scalar::Bf16>, true> {
  FERRO_DEVICE TinyCombine(const Call& call, const LowLatencyCtx& ctx)
      : LowLatencyCombine{call, ctx} {}

  FERRO_DEVICE bool is_receiver() const { return blockIdx.x < call.ll_schedule.receiving_blocks; }

  FERRO_DEVICE void prepare() {
    const LowLatencySchedule& schedule = call.ll_schedule;
    take_share(schedule.receivers, ctx.block_worker() * schedule.receiving_blocks + blockIdx.x);
  }

  FERRO_DEVICE void receive(Range) const {
    if (received.is_empty()) return;
    Addend mine = first_addend.addend;
    if (!is_active(first_addend.rank)) mine.from = 0;
    sum_narrow_tile<Scalar::Bf16>(call, NarrowTile(call, received.first_tile), mine);
  }
};

FERRO_LL_KERNEL(ll_combine_bf16, LowLatencyCombine<PlainSums<Scalar::Bf16>>)
FERRO_LL_KERNEL(ll_combine_small_bf16, LowLatencyCombine<PlainSums<Scalar::Bf16>, true>)
FERRO_LL_KERNEL(ll_combine_tiny_bf16, TinyCombine)
FERRO_LL_KERNEL(ll_combine_f16, LowLatencyCombine<PlainSums<Scalar::F16>>)
FERRO_LL_KERNEL(ll_combine_f32, LowLatencyCombine<PlainSums<Scalar::F32>>)
FERRO_LL_KERNEL(ll_combine_with_options, LowLatencyCombine<AnySums>)

}  // namespace ferro_ep
