// The closing flags. By its flag a rank says that it no longer uses any peer's tensors in a call,
// and after a timeout that it is alive.
#pragma once
#include "comm/signal.cuh"
#include "comm/status.cuh"

namespace ferro_ep {

constexpr uint64_t kClosed = offsetof(WindowState, signals.closed);

// After a timeout a warp finds out which of the ranks that it `awaits` are missing. It aborts all
// ranks, so that those that were only waiting for the lost one come here too, and each sets its
// closing flag. A rank whose flag stays unset is missing. The flag is `epoch + 1`, since another
// rank may be one call ahead.
template <class Filter>
FERRO_DEVICE void find_missing_ranks(const Call& call, uint64_t epoch, uint32_t blamed,
                                     Filter awaits) {
  abort_all_ranks(call, blamed);
  if (!ballot(is_masked_by_peers(call))) signal_all(call, kClosed, epoch + 1);
  const uint64_t deadline = ptx::now_ns() + min(call.timeout_ns, uint64_t(GRACE_NS));
  report_timeout(call, epoch, blamed, [&](uint32_t rank) {
    const uint64_t flag = flag_of(call.window + kClosed, rank);
    return awaits(rank) && !poll(call, flag, epoch, deadline - ptx::now_ns(), false);
  });
}

// The same for a call that waits for all ranks to close it.
static __device__ __noinline__ void find_missing_ranks(const Call& call, uint64_t epoch) {
  find_missing_ranks(call, epoch, shfl_from(0, timed_out_rank(call)),
                     [](uint32_t) { return true; });
}

FERRO_DEVICE bool no_rank_aborted(const Call& call) {
  return !ballot(timed_out_rank(call) != kNone);
}

// A warp waits until all ranks have finished. A rank that fails aborts all ranks and then sets its
// closing flag too, so the flags alone do not prove success.
FERRO_DEVICE bool wait_until_closed(const Call& call, uint64_t epoch, bool timed) {
  return wait_for_all(call, kClosed, epoch, timed) && no_rank_aborted(call);
}

}  // namespace ferro_ep
