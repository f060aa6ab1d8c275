// The state at the start of this rank's own window: its epoch, its masks and its counters.
#pragma once
#include "comm/peer.cuh"

namespace ferro_ep {

constexpr uint64_t kTimedOutRank = offsetof(WindowState, signals.timed_out_rank);
constexpr uint64_t kEnteredEpoch = offsetof(WindowState, signals.entered_epoch);

FERRO_DEVICE WindowState& own_state(const Call& call) { return *at<WindowState>(call.window); }
FERRO_DEVICE Control& control(const Call& call) { return own_state(call).control; }
FERRO_DEVICE Counters& counters(const Call& call) { return own_state(call).counters; }

FERRO_DEVICE void add_to(uint64_t& counter, uint64_t more) {
  if (more) ptx::add(&counter, more);
}

// The same for all lanes' values, with one atomic. Atomics on one word run one after the other.
FERRO_DEVICE void add_lanes_to(uint64_t& counter, uint64_t more) {
  constexpr uint32_t kLowBits = 24;
  const uint64_t low = __reduce_add_sync(kAllLanes, uint32_t(more) & lanes_below(kLowBits));
  const uint64_t high = __reduce_add_sync(kAllLanes, uint32_t(more >> kLowBits));
  if (lane() == 0) add_to(counter, (high << kLowBits) + low);
}

FERRO_DEVICE bool is_masked(const Call& call, uint32_t rank) { return control(call).masked[rank]; }

FERRO_DEVICE Peer peer_of(const Call& call, uint32_t rank) {
  return {own_state(call).directory.windows[rank], control(call).masked[rank]};
}

// Where this process sees the region of a symmetric offset on `rank`.
FERRO_DEVICE uint64_t region_base(const Call& call, uint32_t rank, uint64_t sym_offset) {
  return own_state(call).directory.regions[(sym_offset >> REGION_SHIFT) - 1][rank];
}

// This process's address for a symmetric offset on `rank`, or 0 for ordinary memory.
FERRO_DEVICE uint64_t resolve(const Call& call, uint32_t rank, uint64_t sym_offset) {
  if (!sym_offset) return 0;
  return region_base(call, rank, sym_offset) + (sym_offset & ((1ull << REGION_SHIFT) - 1));
}

// The lanes of a warp share out the ranks that are not masked.
template <class Visit>
FERRO_DEVICE void each_active_rank(const Call& call, Visit visit) {
  each_lane(call.ranks, [&](uint32_t rank) {
    if (!is_masked(call, rank)) visit(rank);
  });
}

// The digest of a set of ranks is the sum of these. Rust has the same function.
FERRO_DEVICE uint32_t rank_digest(uint32_t rank) {
  const uint32_t spread = (rank + 1) * DIGEST_FACTOR;
  return (spread ^ spread >> 15) * DIGEST_FACTOR;
}

// The whole warp calls this. `masked` gives 1 or 0, and the digest is 0 if no rank is masked.
template <class Masked>
FERRO_DEVICE uint32_t digest(const Call& call, Masked masked) {
  uint32_t sum = 0;
  each_lane(call.ranks, [&](uint32_t rank) { sum += masked(rank) * rank_digest(rank); });
  return __reduce_add_sync(kAllLanes, sum);
}

FERRO_DEVICE uint32_t mask_digest(const Call& call) {
  return digest(call, [&](uint32_t rank) { return control(call).masked[rank]; });
}

FERRO_DEVICE uint64_t current_epoch(const Call& call) { return control(call).completed_calls + 1; }

// The rank that some rank gave up on, or `kNone`.
FERRO_DEVICE uint32_t timed_out_rank(const Call& call) {
  return ptx::load_relaxed(call.window + kTimedOutRank) - 1;
}

// Whether the caller has asked for all waits to end. The word is in host memory, so this is slow.
FERRO_DEVICE bool is_interrupted(const Call& call) { return ptx::load_relaxed(call.interrupted); }

// Whether the other ranks have masked this one.
FERRO_DEVICE bool is_masked_by_peers(const Call& call) {
  return ptx::load_relaxed(call.window + kEnteredEpoch) >> MASKED_SHIFT;
}

}  // namespace ferro_ep
