// What a low-latency kernel does if flags or offers are slow to come, or ranks disagree. This is
// rare, and so kept out of the kernels' fast path.
#pragma once
#include "low_latency/flags.cuh"
#include "low_latency/offers.cuh"

namespace ferro_ep {

// What a flag of this call must say, as a bound on its bits below the epoch.
enum class Awaited : uint32_t { Pushed = kOffered, PushedOrOffered = kUnsentTile };

FERRO_DEVICE bool has_arrived(const LowLatencyCtx& ctx, uint32_t source, uint32_t index,
                              Awaited awaited) {
  return has_reached(flag_address(ctx, source, index), flag_tag(ctx), uint32_t(awaited));
}

// The block waits for all flags, whatever headers they hold.
FERRO_DEVICE bool wait_for_flags(const LowLatencyCtx& ctx, Awaited awaited, uint64_t timeout) {
  const Call& call = ctx.call;
  bool arrived = true;
#pragma unroll 1
  for (uint32_t rank = warp(); rank < call.ranks && arrived; rank += warps()) {
    if (is_masked(call, rank)) continue;
    const uint64_t start = ptx::now_ns(), flag = flag_address(ctx, rank, lane());
    arrived = !ballot(!poll(call, flag, flag_tag(ctx), timeout, true, uint32_t(awaited)));
    if (lane() == 0) count_wait(call, rank, ptx::now_ns() - start);
  }
  return __syncthreads_and(arrived);
}

// This rank's parts that nobody has sent yet. The block's own is never among them.
FERRO_DEVICE uint32_t unsent_parts(const LowLatencyCtx& ctx) {
  __shared__ uint32_t unsent;
  if (warp() == 0) {
    const uint32_t parts =
        ballot(lane() < ctx.call.ll_schedule.parts && lane() != blockIdx.x &&
               !has_arrived(ctx, ctx.call.rank, lane(), Awaited::PushedOrOffered));
    if (lane() == 0) unsent = parts;
  }
  __syncthreads();
  return unsent;
}

template <class Work>
FERRO_DEVICE void send_parts(const LowLatencyCtx& ctx, Work& work, uint32_t parts) {
#pragma unroll 1
  for (; parts; parts &= parts - 1) {
    work.remote_bytes = 0;
    send_part(ctx, work, lowest(parts), ctx.call.ll_schedule.tiles);
    // A part's own block counts its bytes.
    if (lowest(parts) == blockIdx.x) add_to(counters(ctx.call).remote_bytes, work.remote_bytes);
  }
}

// Masks the ranks that have not begun this call. A late rank's `enter` and its peers' attempts to
// mask it are atomics on one word, so all blocks of all ranks agree on which came first. A rank
// that is masked here has sent nothing of this call, and never will.
FERRO_DEVICE void mask_missing_ranks(const Call& call, uint64_t epoch) {
  constexpr uint64_t kMaskedBit = 1ull << MASKED_SHIFT;
  each_thread(call.ranks, [&](uint32_t rank) {
    const Peer peer = peer_of(call, rank);
    if (!peer.is_mapped() || timed_out_rank(call) != kNone) return;
    if (is_masked_by_peers(call) || is_interrupted(call)) return;
    uint64_t seen = peer.get_flag(kEnteredEpoch);
#pragma unroll 1
    while (seen < epoch) seen = peer.compare_exchange(kEnteredEpoch, seen, seen | kMaskedBit);
    if ((seen & ~kMaskedBit) < epoch) control(call).masked[rank] = 1;
  });
  __syncthreads();
}

// One warp of the grid reports a timeout.
FERRO_DEVICE void report_timeout_and_abort(const LowLatencyCtx& ctx, Awaited awaited) {
  const Call& call = ctx.call;
  if (warp() != 0 || ballot(lane() == 0 && atomicExch(&control(call).poisoned, 1))) return;
  const auto is_late = [&](uint32_t rank) {
    uint32_t index = 0;
#pragma unroll 1
    while (index < LL_PARTS && has_arrived(ctx, rank, index, awaited)) ++index;
    return index < LL_PARTS;
  };
  uint32_t first = call.ranks - 1;
  each_active_rank(call, [&](uint32_t rank) { first = is_late(rank) ? min(first, rank) : first; });
  first = __reduce_min_sync(kAllLanes, first);
  const uint32_t abort_rank = shfl_from(0, timed_out_rank(call));
  find_missing_ranks(call, ctx.epoch(), abort_rank == kNone ? first : abort_rank, is_late);
}

// How the ranks have sent their rows.
enum class Delivery : uint32_t { Failed, Pushed, Offered };

// The block puts each rank's header together from its flags, and checks them. The rows count as
// offered only if all ranks offer theirs.
FERRO_DEVICE Delivery check_flags(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  CallHeader* headers = workers_memory<CallHeader>();
  bool all_offer = true;
  each_thread(call.ranks * LL_PARTS, [&](uint32_t index) {
    const uint32_t rank = index / LL_PARTS;
    const uint64_t flag = ptx::load_relaxed(flag_address(ctx, rank, lane()));
    reinterpret_cast<uint16_t*>(headers + rank)[lane()] = flag;
    all_offer &= (flag & kOffered) || is_masked(call, rank);
  });
  all_offer = __syncthreads_and(all_offer);
  const HeaderCheck check{call, headers, ctx.epoch(), ctx.is_reporter()};
  if (!__syncthreads_and(check.action() == Action::Proceed)) return Delivery::Failed;
  return all_offer ? Delivery::Offered : Delivery::Pushed;
}

// Waits with the full timeout until all ranks that are left have sent, and checks that they agree.
// If it fails, it has reported why.
template <class Work>
FERRO_DEVICE bool wait_in_full(const LowLatencyCtx& ctx, Work& work) {
  const Call& call = ctx.call;
  // Other blocks of this grid may not be scheduled until this one ends, so it sends their parts.
  const uint32_t helped = ctx.sends() ? unsent_parts(ctx) : 0;
  send_parts(ctx, work, helped);
  Awaited awaited = Awaited::PushedOrOffered;
  bool arrived = wait_for_flags(ctx, awaited, call.timeout_ns);
  if (!arrived && call.masks_missing) {
    mask_missing_ranks(call, ctx.epoch());
    arrived = wait_for_flags(ctx, awaited, GRACE_NS);
  }
  each_thread(call.ranks, [&](uint32_t rank) { block_state().peers[rank] = peer_of(call, rank); });
  const Delivery delivery = arrived ? check_flags(ctx) : Delivery::Failed;

  if constexpr (Work::kMayOffer) {
    if (delivery == Delivery::Offered) arrived = wait_for_offers(ctx);
    if (delivery == Delivery::Pushed) {
      // A rank that offers nothing may be in a split call, and then could not close it in time. So
      // those that have offered rows push them after all.
      if (work.offers()) {
        work.withdraw_offers();
        send_parts(ctx, work, helped | 1u << blockIdx.x);
      }
      awaited = Awaited::Pushed;
      arrived = wait_for_flags(ctx, awaited, call.timeout_ns);
    }
  }
  if (!arrived) report_timeout_and_abort(ctx, awaited);
  return arrived && delivery != Delivery::Failed;
}

// The rest of a block's call, in which it has yet to receive the `tiles`.
template <class Work>
__device__ __noinline__ void finish_slowly(const Call& call, uint64_t epoch, Range tiles,
                                           EpochAdvance advance) {
  const LowLatencyCtx ctx(call, epoch);
  Work work{call, ctx};
  if (wait_in_full(ctx, work)) {
    work.remote_bytes = 0;
    work.prepare();
    __syncthreads();
    work.finish(tiles);
  } else {
    Work::fail(call);
  }
  advance.complete(ctx);
}

// What a block does in place of a call on a poisoned buffer.
template <class Work>
__device__ __noinline__ void refuse(const Call& call, uint64_t epoch) {
  if (threadIdx.x == 0) {
    if (is_masked_by_peers(call)) report(call, epoch, Fault::Masked, call.rank);
    if (blockIdx.x == 0 && control(call).reported) note_launch_after_failure(call);
  }
  Work::fail(call);
}

}  // namespace ferro_ep
