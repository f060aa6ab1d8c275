// Combine in one kernel. Each experts' rank pushes its addends into the source ranks' windows, and
// each source rank then sums those and its own rows.
//
// In a larger batch, a rank whose rows are shared pushes only its partial sums. Its single rows it
// offers: it tells their source ranks where they are, and those pull them as they sum. Such a call
// ends only when all ranks have closed it.
#include "comm/producer.cuh"
#include "low_latency/offers.cuh"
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

// What a kernel has code for. Each takes about half a microsecond less than the one before.
enum class Features {
  All,
  Offers,  // no slices, biases or order of the ranks
  Pushes,  // nor offers, and a worker calls `sum_outputs` at most once
};

template <class Sums, Features kFeatures = Features::All>
struct LowLatencyCombine {
  static constexpr bool kHasSlices = kFeatures == Features::All, kMayOffer = true;

  const Call& call;
  const LowLatencyCtx& ctx;
  // These loads are in flight together with those of `ctx`.
  const PlanSummary summary = *at<PlanSummary>(call.plan.summary);
  const uint32_t entry_count = at<Source>(call.plan.sources)[call.ranks].first_entry;
  const CallHeader header = planned_header(call, summary, control(call).generation);
  bool is_offering =
      kFeatures != Features::Pushes && ballot(summary.all_tokens > call.ll_schedule.offers_above);
  bool has_withdrawn = false, lacks_rows = false, lacks_offer = false;
  uint64_t remote_bytes = 0;
  WorkPartition received{};
  SlotAddend first_addend{};

  FERRO_DEVICE LowLatencyCombine(const Call& call, const LowLatencyCtx& ctx)
      : call(call), ctx(ctx) {
    if (ctx.sends() && !ctx.signals() && !awaits_producer()) prefetch_rows_to_l2();
  }

  // If each row can have a worker, all are fetched while the plan's entries are still on their way.
  // More rows would push the addends out of L2.
  FERRO_DEVICE void prefetch_rows_to_l2() const {
    const uint32_t row = ctx.worker(), bytes = CombineRule{call}.row_bytes();
    const uint32_t rows = summary.rows <= call.ll_schedule.workers ? summary.rows : 0;
    if (row < min(rows, call.header.capacity_rows) && lane() == 0)
      ptx::prefetch_to_l2(row_at(call.rows, row, bytes), bytes, ptx::evict_first());
  }

  // Each block that fails fills the whole output, since another block may have succeeded.
  FERRO_DEVICE static void fail(const Call& call) {
    fill_outputs_with_nan(call, threadIdx.x, blockDim.x);
  }

  FERRO_DEVICE bool is_ready() const { return ferro_ep::is_ready(header); }

  FERRO_DEVICE bool awaits_producer() const {
    return Sums::kHasOptions && call.row_counters.address;
  }
  FERRO_DEVICE bool offers() const { return is_offering; }
  FERRO_DEVICE bool only_offers() const { return is_offering && !CombineRule{call}.presums(); }
  FERRO_DEVICE void withdraw_offers() { is_offering = false, has_withdrawn = true; }
  FERRO_DEVICE bool has_given_up() const { return lacks_rows; }
  FERRO_DEVICE bool has_part(uint32_t) const { return true; }
  FERRO_DEVICE bool is_receiver() const { return true; }

  FERRO_DEVICE uint32_t header_word(uint32_t i) const {
    if (i < HEADER_FIELDS) return i == FIELD_PLAN ? summary.id : ctx.argument.header.fields[i];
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

  // The workers offer a part's single rows. The last go first, since they have the least else to
  // do.
  FERRO_DEVICE void offer(uint32_t part) const {
    const CombineRule rule{call};
    const uint32_t workers = call.ll_schedule.workers;
#pragma unroll 1
    for (uint32_t first = (workers - 1 - ctx.worker(part)) * 32; first < entry_count;
         first += workers * 32) {
      const RecvEntry entry = entry_at(first + lane());
      const Peer peer = ctx.peer(entry.expert_or_rank);
      if (!rule.is_single(entry.flags)) continue;
      Offer::make(ctx, peer, entry.token * call.plan.topk + entry.slot,
                  row_at(call.header.rows_sym_offset, entry.row, rule.row_bytes()));
    }
  }

  FERRO_DEVICE bool is_pushed(const RecvEntry& entry) const {
    const bool is_presummed = CombineRule{call}.is_presummed(entry.flags);
    const bool stays = is_offering | is_read_in_place(entry.expert_or_rank, entry.flags);
    return bool(entry.flags) & (is_presummed ? !has_withdrawn : !stays);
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
    // The barriers and each `&`, here and in `is_pushed`, keep the compiler from branching.
    const uint64_t from = ptx::opt_barrier(row_at(call.rows, entry.row, rule.row_bytes()));
    const uint64_t to = ptx::opt_barrier(peer.address(staged(entry.token, entry.slot)));
    const bool is_in_batch = bool(group & starts) & bool(group & leaders);
    const bool goes = is_in_batch & peer.is_mapped() & is_pushed(entry);
    return {{goes ? from : 0, rule.expert_weight(entry), goes & is_among(leaders) ? to : 0},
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

  // A worker sends the groups that start in its run of the entries. A block that has only offers
  // makes them in `prepare`, while its signaller's fence waits.
  FERRO_DEVICE void send(uint32_t part, Range tiles) {
    if (ctx.signals() || ballot(ctx.is_poisoned() || !is_ready())) return;
    if (only_offers() && part == blockIdx.x) return;
    if (is_offering && tiles.first == 0) offer(part);
    if (only_offers()) return;
    const WorkPartition partition(call.ll_schedule.senders, ctx.worker(part), entry_count);
    if (awaits_producer()) return send_as_produced(partition, tiles);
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
    const uint32_t choice = lane() - position * topk;
    const bool exists = token < min(first + call.ll_schedule.warp_tokens, received.run.end);
    SendSlot slot{};
    if (exists) slot = rule.at_source(load_vector(at<SendSlot>(call.plan.slots) + index), index);
    const bool adds = rule.is_addend(slot.flags) && is_active(slot.rank),
               in_place = is_read_in_place(slot.rank, slot.flags);
    const uint64_t from = in_place ? row_at(call.rows, slot.row, rule.row_bytes())
                                   : call.window + staged(token, choice);
    const uint64_t to = row_at(call.tokens, token, rule.row_bytes());
    const SlotAddend mine{{adds ? from : 0, slot.weight, exists && choice == topk - 1 ? to : 0},
                          adds ? slot.rank : call.rank,
                          !adds || in_place               ? SlotAddend::kInRows
                          : rule.is_presummed(slot.flags) ? SlotAddend::kInWindow
                                                          : SlotAddend::kSingleOfPeer};
    // The compiler would otherwise let the lanes start the caller's next round apart.
    __syncwarp();
    return mine;
  }

  FERRO_DEVICE void prepare() {
    if (ctx.signals()) return;
    if (only_offers() && ballot(is_ready())) offer(blockIdx.x);
    take_share(call.ll_schedule.senders, ctx.worker());
  }

  FERRO_DEVICE void take_share(WorkerTable table, uint32_t worker) {
    received = WorkPartition(table, worker, call.header.tokens);
    first_addend = slot_addend(received.run.first);
    first_addend.addend.from = ptx::opt_barrier(first_addend.addend.from);
  }

  // Makes one tile of the outputs of as many tokens as the warp holds, from `first` on.
  FERRO_DEVICE void sum_outputs(uint32_t index, uint32_t first, SlotAddend mine) {
    const ColumnTile tile(call, index);
    if (is_offering && mine.place == SlotAddend::kSingleOfPeer) {
      const Offer offer(ctx, mine.rank, first * call.plan.topk + lane());
      mine.addend.from = offer.row(call, mine.rank);
      lacks_offer |= !offer.has_arrived();
      mine.place = SlotAddend::kInRows;
      remote_bytes += tile.bytes;
    }
    if (kFeatures == Features::All && (call.in_rank_order || call.biases[0])) {
      sum_with_extras<Sums>(ctx.argument, index, mine.addend, mine.rank);
    } else {
      Sums::template sum<true>(call, index, mine.addend, 0);
    }
    if (call.ll_schedule.discards)
      tile.discard(mine.place == SlotAddend::kInRows ? 0 : mine.addend.from);
  }

  FERRO_DEVICE void receive(Range tiles) {
    if constexpr (kFeatures == Features::Pushes) {
      if (!received.is_empty()) sum_outputs(received.first_tile, received.run.first, first_addend);
    } else {
      received.each_tile(tiles, [&](uint32_t index) {
        SlotAddend mine = first_addend;
#pragma unroll 1
        for (uint32_t first = received.run.first;; mine = slot_addend(first)) {
          sum_outputs(index, first, mine);
          if ((first += call.ll_schedule.warp_tokens) >= received.run.end) break;
        }
      });
    }
  }

  // Only a call without partial sums can lack an offer here, and such a call has no slices.
  FERRO_DEVICE bool finish(Range tiles) {
    receive(tiles);
    if (!is_offering) return true;
    if (ballot(__syncthreads_or(lacks_offer))) return false;
    if (ctx.signals()) {
      close_offers(ctx);
    } else {
      add_lanes_to(counters(call).remote_bytes, remote_bytes);
    }
    return true;
  }
};

template <Features kFeatures>
using Bf16Combine = LowLatencyCombine<PlainSums<Scalar::Bf16>, kFeatures>;

// A combine with so few tokens that each narrow tile of the output can have a worker. The
// blocks that have none end once they have sent, and leave their SMs to the next kernel.
struct TinyCombine : Bf16Combine<Features::Pushes> {
  using LowLatencyCombine::LowLatencyCombine;

  FERRO_DEVICE bool is_receiver() const { return blockIdx.x < call.ll_schedule.receiving_blocks; }

  FERRO_DEVICE void prepare() {
    if (ctx.signals()) return;
    const LowLatencySchedule& schedule = call.ll_schedule;
    take_share(schedule.receivers, ctx.block_worker() * schedule.receiving_blocks + blockIdx.x);
  }

  FERRO_DEVICE bool finish(Range) const {
    if (received.is_empty()) return true;
    sum_narrow_tile<Scalar::Bf16>(call, NarrowTile(call, received.first_tile), first_addend.addend);
    return true;
  }
};

#define FERRO_LL_COMBINES(name, ...) \
  FERRO_LL_KERNEL(name, __VA_ARGS__) \
  FERRO_SPECIALIZED_LL_KERNELS(name, specialized_combine, __VA_ARGS__)

FERRO_LL_COMBINES(ll_combine_bf16, Bf16Combine<Features::All>)
FERRO_LL_COMBINES(ll_combine_offered_bf16, Bf16Combine<Features::Offers>)
FERRO_LL_COMBINES(ll_combine_small_bf16, Bf16Combine<Features::Pushes>)
FERRO_LL_COMBINES(ll_combine_tiny_bf16, TinyCombine)
FERRO_LL_KERNEL(ll_combine_f16, LowLatencyCombine<PlainSums<Scalar::F16>>)
FERRO_LL_KERNEL(ll_combine_f32, LowLatencyCombine<PlainSums<Scalar::F32>>)
FERRO_LL_KERNEL(ll_combine_with_options, LowLatencyCombine<AnySums>)

}  // namespace ferro_ep
