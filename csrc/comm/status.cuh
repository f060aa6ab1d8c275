// How a kernel fails: it tells the host and the other ranks, and returns. It never traps.
#pragma once
#include "comm/window.cuh"

namespace ferro_ep {

FERRO_DEVICE Severity severity_of(Fault fault) {
  switch (fault) {
    case Fault::Timeout:
    case Fault::Mismatch:
    case Fault::Masked:
    case Fault::NoForwarder:
    case Fault::Malformed:
    case Fault::BadPlacement:
    case Fault::Unproduced:
      return SEVERITY_FATAL;
    case Fault::Overflow:
    case Fault::Unrouted:
      return SEVERITY_CALL;
    case Fault::BadExpert:
      return SEVERITY_SLOT;
  }
  __builtin_unreachable();
}

FERRO_DEVICE uint64_t report_address(const Call& call, Severity severity) {
  return row_at(call.reports, severity, sizeof(Report));
}

FERRO_DEVICE bool is_uncollected(uint64_t report) {
  return ptx::load_acquire(report + offsetof(Report, is_written));
}

// One thread tells the host. An uncollected report of the same severity is kept instead.
static __device__ __noinline__ void report(const Call& call, uint64_t epoch, Fault fault,
                                           uint32_t rank, int64_t first = 0, int64_t second = 0,
                                           int64_t third = 0, int64_t fourth = 0) {
  const Severity severity = severity_of(fault);
  const uint64_t address = report_address(call, severity);
  if (severity == SEVERITY_FATAL) control(call).poisoned = 1;
  if (is_uncollected(address)) return;
  if (severity != SEVERITY_SLOT) {
    control(call).reported = 1;
    control(call).latest_launch = call.launch - 1;
  }
  Report& entry = *at<Report>(address);
  entry.is_replayed = 0;
  entry.epoch = epoch;
  entry.fault = fault;
  entry.operation = call.operation;
  entry.replica_call = ReplicaCall(call.replicas.header.fields[REPLICA_CALL]);
  entry.rank = rank;
  entry.details[0] = first;
  entry.details[1] = second;
  entry.details[2] = third;
  entry.details[3] = fourth;
  ptx::fence_system();
  ptx::store_relaxed(address + offsetof(Report, is_written), 1);
}

// While `Control::reported` is set, one thread of each kernel calls this. It tells the host when
// graph replays go on past a failure, which the host cannot see: eager launches run in the order of
// their numbers, so a number that does not rise is a replay.
static __device__ __noinline__ void note_launch_after_failure(const Call& call) {
  Control& state = control(call);
  const bool is_replay = call.launch <= state.latest_launch;
  state.latest_launch = max(state.latest_launch, call.launch);
  bool any_uncollected = false;
#pragma unroll 1
  for (uint32_t severity = 0; severity < SEVERITY_SLOT; ++severity) {
    const uint64_t address = report_address(call, Severity(severity));
    if (!is_uncollected(address)) continue;
    any_uncollected = true;
    if (is_replay) ptx::store_relaxed(address + offsetof(Report, is_replayed), 1);
  }
  state.reported = any_uncollected;
}

// `threads` threads make sure that nobody takes a failed call's outputs for results. All ones is a
// NaN in every float type.
static __device__ __noinline__ void fill_outputs_with_nan(const Call& call, uint32_t thread,
                                                          uint32_t threads) {
  for (const ByteRange& output : call.nan_outputs) {
    uint32_t* words = at<uint32_t>(output.address);
    for (uint64_t i = thread; i < output.bytes / sizeof *words; i += threads) words[i] = ~0u;
  }
}

// Whether this rank makes no more calls, which is reported if its peers have masked it. One thread
// calls this.
FERRO_DEVICE bool is_poisoned(const Call& call) {
  const bool masked_by_peers = is_masked_by_peers(call), poisoned = control(call).poisoned;
  if (masked_by_peers && !poisoned) report(call, current_epoch(call), Fault::Masked, call.rank);
  return masked_by_peers || poisoned;
}

// A warp ends the waits of all ranks. A masked rank must not: the others carry on without it.
FERRO_DEVICE void abort_all_ranks(const Call& call, uint32_t blamed) {
  if (is_masked_by_peers(call)) return;
  each_active_rank(
      call, [&](uint32_t rank) { peer_of(call, rank).signal(kTimedOutRank, 0, blamed + 1); });
}

// A warp reports a timeout, naming the ranks that `is_missing` selects, or else the `blamed` one.
template <class Filter>
FERRO_DEVICE void report_timeout(const Call& call, uint64_t epoch, uint32_t blamed,
                                 Filter is_missing) {
  uint32_t word = 0;  // lane i keeps the bits of ranks 32 i and up
#pragma unroll 1
  for (uint32_t first = 0; first < call.ranks; first += 32) {
    const uint32_t rank = first + lane();
    const uint32_t missing =
        ballot(rank < call.ranks && !is_masked(call, rank) && is_missing(rank));
    if (lane() == first / 32) word = missing;
  }
  if (!ballot(word) && lane() == blamed / 32) word = 1u << blamed % 32;
  const uint64_t pair = word | uint64_t(__shfl_xor_sync(kAllLanes, word, 1)) << 32;
  const uint64_t bits[] = {pair, shfl_from(2, pair), shfl_from(4, pair), shfl_from(6, pair)};
  if (lane() != 0) return;
  report(call, epoch, is_masked_by_peers(call) ? Fault::Masked : Fault::Timeout, blamed, bits[0],
         bits[1], bits[2], bits[3]);
}

}  // namespace ferro_ep
