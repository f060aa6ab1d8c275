// How a call of the throughput protocol opens and closes: with a barrier over all ranks each time.
#pragma once
#include "comm/call_header.cuh"
#include "comm/closing.cuh"
#include "comm/last_block.cuh"

namespace ferro_ep {

constexpr uint64_t kOpened = offsetof(WindowState, signals.opened);
constexpr uint64_t kHeaders = offsetof(WindowState, signals.headers);

FERRO_DEVICE CallHeader* received_headers(const Call& call, uint64_t epoch) {
  return own_state(call).signals.headers[epoch % 2];
}

// A warp sends this rank's header to all. The opening flag then publishes it, and also says that
// this rank's earlier calls are over and that its tensors are ready.
FERRO_DEVICE void send_header(const Call& call, uint64_t epoch, CallHeader header) {
  header.fields[FIELD_MASK] = mask_digest(call);
  const uint32_t index = epoch % 2 * MAX_RANKS + call.rank;
  each_active_rank(call, [&](uint32_t rank) { peer_of(call, rank).put(kHeaders, index, header); });
}

// A warp of each block opens a call on a routed plan, and fills the block's `peers`. Whichever
// block runs first signals and reports.
FERRO_DEVICE Action open_call(const Call& call, uint64_t epoch, PeerTensors* peers) {
  const bool is_reporter = ballot(lane() == 0 && atomicAdd(&control(call).arrivals, 1) == 0);
  if (is_reporter && call.is_chained) {
    // The routing has opened this call already. Closing the routing publishes its send entries.
    signal_all(call, kClosed, epoch - 1);
  } else if (is_reporter) {
    send_header(call, epoch, planned_header_under_mask(call));
    signal_all(call, kOpened, epoch);
  }
  if (!wait_for_all(call, kOpened, epoch, is_reporter)) return Action::Skip;

  const HeaderCheck check{call, received_headers(call, epoch), epoch, is_reporter};
  const Action action = check.action();
  if (check.is_reporting_lane()) control(call).skipped = action == Action::Skip;
  uint32_t mean_rows = 0;
  each_active_rank(call, [&](uint32_t rank) {
    mean_rows += div_ceil(check.headers[rank].needed_rows, call.ranks);
  });
  mean_rows = __reduce_add_sync(kAllLanes, mean_rows);
  each_lane(call.ranks, [&](uint32_t rank) {
    const CallHeader theirs = is_masked(call, rank) ? CallHeader{} : check.headers[rank];
    peers[rank] = {peer_of(call, rank),
                   resolve(call, rank, theirs.rows_sym_offset),
                   resolve(call, rank, theirs.scales_sym_offset),
                   resolve(call, rank, theirs.tokens_sym_offset),
                   theirs.tokens,
                   theirs.needed_rows > mean_rows + mean_rows / 2};
  });
  return action;
}

// The last warp of a grid ends the call.
FERRO_DEVICE void finish_call(const Call& call, uint64_t epoch, bool succeeded) {
  if (!succeeded) return find_missing_ranks(call, epoch);
  if (lane() == 0) control(call).completed_calls = epoch;
}

// The last warp of a grid waits until no peer uses this rank's tensors any more. Returns whether
// all ranks have completed the call.
FERRO_DEVICE bool close_call(const Call& call, uint64_t epoch) {
  const bool poisoned = control(call).poisoned, healthy = no_rank_aborted(call);
  if (ballot(poisoned)) return false;
  if (healthy) signal_all(call, kClosed, epoch);
  const bool closed = healthy && wait_until_closed(call, epoch, true);
  finish_call(call, epoch, closed);
  return closed;
}

// Runs `work(epoch, action)` in every thread between the opening and the close of a call on a
// routed plan.
template <class Work>
FERRO_DEVICE void run_between_barriers(const Call& call, PeerTensors* peers, Work work) {
  __shared__ Action action;
  const uint64_t epoch = current_epoch(call);
  if (warp() == 0) {
    const bool poisoned = ballot(lane() == 0 && is_poisoned(call));
    const Action found = poisoned ? Action::Poisoned : open_call(call, epoch, peers);
    if (lane() == 0) action = found;
  }
  __syncthreads();
  work(epoch, action);
  if (!is_last_block(call)) return;
  if (!close_call(call, epoch) || action != Action::Proceed)
    fill_outputs_with_nan(call, lane(), 32);
}

}  // namespace ferro_ep
