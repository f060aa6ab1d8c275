// What a low-latency kernel does if flags are slow to come or disagree. This is rare, and so kept
// out of the kernels' fast path.
#pragma once
#include "low_latency/flags.cuh"

namespace ferro_ep {

// The block waits for all flags, whatever they say.
FERRO_DEVICE bool wait_for_flags(const LowLatencyCtx& ctx, uint64_t timeout) {
  const Call& call = ctx.call;
  bool arrived = true;
#pragma unroll 1
  for (uint32_t rank = warp(); rank < call.ranks && arrived; rank += warps()) {
    if (is_masked(call, rank)) continue;
    const uint64_t start = ptx::now_ns(), flag = flag_address(ctx, rank, lane());
    arrived = !ballot(!poll(call, flag, flag_tag(ctx), timeout, true));
    if (lane() == 0) count_wait(call, rank, ptx::now_ns() - start);
  }
  return __syncthreads_and(arrived);
}

// This rank's parts that nobody has sent yet.
FERRO_DEVICE uint32_t unsent_parts(const LowLatencyCtx& ctx) {
  __shared__ uint32_t unsent;
  if (warp() == 0) {
    const uint32_t parts = ballot(lane() < gridDim.x && !has_arrived(ctx, ctx.call.rank, lane()));
    if (lane() == 0) unsent = parts;
  }
  __syncthreads();
  return unsent;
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

// Sends wait only briefly, so a missing flag is its sender's fault, unless a peer has given up
// first.
FERRO_DEVICE void report_timeout_and_abort(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  if (warp() != 0 || ballot(lane() == 0 && atomicExch(&control(call).poisoned, 1))) return;
  const auto is_missing = [&](uint32_t rank) {
    uint32_t part = 0;
#pragma unroll 1
    while (part < LL_PARTS && has_arrived(ctx, rank, part)) ++part;
    return part < LL_PARTS;
  };
  uint32_t first = call.ranks - 1;
  each_active_rank(call,
                   [&](uint32_t rank) { first = is_missing(rank) ? min(first, rank) : first; });
  first = __reduce_min_sync(kAllLanes, first);
  const uint32_t abort_rank = shfl_from(0, timed_out_rank(call)),
                 blamed = abort_rank == kNone ? first : abort_rank;
  abort_all_ranks(call, blamed);
  report_timeout(call, ctx.epoch(), blamed,
                 [&](uint32_t rank) { return abort_rank == kNone && is_missing(rank); });
}

// The block puts each rank's header together from its flags, and checks them.
FERRO_DEVICE bool all_agree(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  CallHeader* headers = workers_memory<CallHeader>();
  each_thread(call.ranks * LL_PARTS, [&](uint32_t index) {
    const uint32_t rank = index / LL_PARTS;
    reinterpret_cast<uint16_t*>(headers + rank)[lane()] =
        ptx::load_relaxed(flag_address(ctx, rank, lane()));
  });
  __syncthreads();
  const HeaderCheck check{call, headers, ctx.epoch(), ctx.is_reporter()};
  return __syncthreads_and(check.action() == Action::Proceed);
}

// Waits with the full timeout, and returns whether all ranks that are left have sent and agree. If
// not, it has reported why.
template <class Work>
__device__ __noinline__ bool wait_slow_path(const Call& call, uint64_t epoch) {
  const LowLatencyCtx ctx(call, epoch);
  Work work{call, ctx};
  // Other blocks of this grid may not be scheduled until this one ends, so it sends their parts.
#pragma unroll 1
  for (uint32_t parts = ctx.sends() ? unsent_parts(ctx) : 0; parts; parts &= parts - 1) {
    send_part(ctx, work, lowest(parts), call.ll_schedule.tiles);
  }
  bool arrived = wait_for_flags(ctx, call.timeout_ns);
  if (!arrived && call.masks_missing) {
    mask_missing_ranks(call, epoch);
    arrived = wait_for_flags(ctx, GRACE_NS);
  }
  each_thread(call.ranks, [&](uint32_t rank) { block_state().peers[rank] = peer_of(call, rank); });
  if (arrived && all_agree(ctx)) return true;
  if (!arrived) report_timeout_and_abort(ctx);
  Work::fail(call);
  return false;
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
