// An offer tells a token's source rank where an addend lies on the experts' rank, so that it can
// read it in place. The flags say that the row is written, and the call's closing that it is read.
#pragma once
#include "comm/closing.cuh"
#include "low_latency/context.cuh"
#include "routing/combine_rule.cuh"

namespace ferro_ep {

// An offer lies in its sender's list on the source rank, at the index of the slot. It shows by
// itself that it is of this call, so it needs no fence.
//
// Its words are the row's symmetric offset, and the XOR of that and the call's tag. If only one has
// arrived, they match only where the first is right already.
class Offer {
 public:
  FERRO_DEVICE static void make(const LowLatencyCtx& ctx, Peer source, uint32_t slot,
                                uint64_t sym_offset) {
    source.signal(ctx.list_offset(ctx.call.rank), slot, {sym_offset, sym_offset ^ tag(ctx)});
  }

  FERRO_DEVICE Offer(const LowLatencyCtx& ctx, uint32_t rank, uint32_t slot) {
    const uint64_t list = ctx.call.window + ctx.list_offset(rank);
    const auto [first, second] = ptx::load_pair(row_at(list, slot, sizeof(ptx::FlagPair)));
    sym_offset_ = (first ^ second) == tag(ctx) ? first : 0;
  }

  FERRO_DEVICE bool has_arrived() const { return sym_offset_; }

  // The row's address, or 0. The offer's region is usually that of this rank's own rows, so its
  // base is loaded without waiting for the offer.
  FERRO_DEVICE uint64_t row(const Call& call, uint32_t rank) const {
    const uint64_t region = call.header.rows_sym_offset >> REGION_SHIFT << REGION_SHIFT;
    const uint64_t base = ptx::opt_barrier(region_base(call, rank, region));
    const uint64_t offset = sym_offset_ ^ region;
    return offset >> REGION_SHIFT ? resolve(call, rank, sym_offset_) : base + offset;
  }

 private:
  // A `ListedSlot` that a dispatch has left in the list has the top bit clear in both words.
  FERRO_DEVICE static uint64_t tag(const LowLatencyCtx& ctx) { return ctx.epoch() | 1ull << 63; }

  uint64_t sym_offset_;
};

// The block waits for the offers for all of this rank's tokens.
FERRO_DEVICE bool wait_for_offers(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  bool arrived = true;
  each_thread(call.header.tokens * call.plan.topk, [&](uint32_t index) {
    const SendSlot slot = at<SendSlot>(call.plan.slots)[index];
    if (!arrived || !CombineRule{call}.is_single(slot.flags) || !is_active(slot.rank)) return;
    const auto has_arrived = [&] { return Offer(ctx, slot.rank, index).has_arrived(); };
    arrived = wait_until_true(call, call.timeout_ns, true, has_arrived);
    if (!arrived) give_up_on(call, slot.rank);
  });
  return __syncthreads_and(arrived);
}

// Whether all ranks close the call within a few polls. A rank that fails sets a later epoch, so
// exactly this one proves success.
FERRO_DEVICE bool wait_briefly_until_closed(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  uint32_t first = 0;
#pragma unroll 1
  for (uint32_t polls = 0; polls < kPollsPerCheck; ++polls) {
    const uint32_t rank = is_active(first + lane()) ? first + lane() : call.rank;
    if (ballot(ptx::load_relaxed(flag_of(call.window + kClosed, rank)) != ctx.epoch())) continue;
    if ((first += 32) >= call.ranks) return true;
  }
  return false;
}

// Each signaller calls this once its block has pulled its rows. The last one tells all ranks, and
// waits to hear the same. That takes no fence: it publishes nothing, and the loads have returned,
// as their sums are made.
FERRO_DEVICE void close_offers(const LowLatencyCtx& ctx) {
  const Call& call = ctx.argument;
  const uint32_t last = gridDim.x - 1;
  if (!ballot(lane() == 0 && atomicInc(&control(call).departures, last) == last)) return;
  each_lane(call.ranks, [&](uint32_t rank) {
    block_state().peers[rank].signal(kClosed, call.rank, ctx.epoch());
  });
  // A peer that has given up may have reused its rows, but has first aborted this rank.
  if (wait_briefly_until_closed(ctx) || wait_until_closed(call, ctx.epoch(), true)) return;
  find_missing_ranks(call, ctx.epoch());
  fill_outputs_with_nan(call, lane(), 32);
}

}  // namespace ferro_ep
