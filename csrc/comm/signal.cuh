// Flags, and the one timed wait. A rank only ever polls its own memory.
#pragma once
#include "comm/window.cuh"

namespace ferro_ep {

// A wait looks for a reason to end after so many polls.
constexpr uint32_t kPollsPerCheck = 16;

// One wait's view of the caller's interrupt. Reads of host memory queue up in L2 and slow down
// every kernel on the GPU, so they are rare, and a usual wait makes none.
class InterruptCheck {
 public:
  FERRO_DEVICE bool ends(const Call& call, uint64_t waited_ns) {
    if (waited_ns < next_ns_) return false;
    next_ns_ = waited_ns + kPeriodNs;
    return is_interrupted(call);
  }

 private:
  static constexpr uint64_t kPeriodNs = 10'000'000;
  uint64_t next_ns_ = kPeriodNs;
};

FERRO_DEVICE uint64_t flag_of(uint64_t flags, uint32_t rank) {
  return flags + rank * sizeof(uint64_t);
}

// The value of a chunk's flag. It is never 0, which a flag is until its first use.
FERRO_DEVICE uint64_t chunk_flag(uint64_t epoch, uint32_t chunk) {
  return epoch << CHUNK_BITS | chunk + 1;
}

// Flags may wrap around, so one that is `lead` or more ahead is taken for an old one.
FERRO_DEVICE bool has_reached(uint64_t flag, uint64_t value, uint32_t lead = FLAG_LEAD) {
  return ptx::load_acquire(flag) - value < lead;
}

// Waits until `has_arrived()`, and returns 1 more than the nanoseconds that it took. Returns 0 once
// `timeout` has passed. An `abortable` wait also does when any rank has timed out or the caller
// interrupts.
template <class Condition>
FERRO_DEVICE uint64_t wait_until_true(const Call& call, uint64_t timeout, bool abortable,
                                      Condition has_arrived) {
  const uint64_t start = ptx::now_ns();
  uint64_t waited = 0;
  InterruptCheck interrupt;
  for (bool backs_off = false;; backs_off = true) {
    // Read the clock first: a block that was preempted must look once more.
    const bool late = int64_t(waited) > int64_t(timeout);
#pragma unroll 1
    for (uint32_t i = 0; i < kPollsPerCheck; ++i) {
      if (has_arrived()) return waited + 1;
      if (backs_off) __nanosleep(40);
      waited = max(int64_t(ptx::now_ns() - start), int64_t(0));
    }
    if (late) return 0;
    if (!abortable) continue;
    if (timed_out_rank(call) != kNone) return 0;
    if (interrupt.ends(call, waited)) return 0;
  }
}

// The same until the flag has reached `value`.
static __device__ __noinline__ uint64_t poll(const Call& call, uint64_t flag, uint64_t value,
                                             uint64_t timeout, bool abortable,
                                             uint32_t lead = FLAG_LEAD) {
  return wait_until_true(call, timeout, abortable, [=] { return has_reached(flag, value, lead); });
}

// Ends all of this rank's waits, and blames `rank` unless another is blamed already.
FERRO_DEVICE void give_up_on(const Call& call, uint32_t rank) {
  if (timed_out_rank(call) == kNone) ptx::store_relaxed(call.window + kTimedOutRank, rank + 1);
}

// Waits for one rank's flag in the array at offset `flags`. A `timed` wait is counted.
FERRO_DEVICE bool wait_for_flag(const Call& call, uint64_t flags, uint32_t rank, uint64_t value,
                                bool timed = false) {
  const uint64_t flag = flag_of(call.window + flags, rank);
  if (has_reached(flag, value)) return true;
  if (const uint64_t waited = poll(call, flag, value, call.timeout_ns, true)) {
    if (timed && rank != call.rank) add_to(counters(call).waited_ns[rank], waited);
    return true;
  }
  give_up_on(call, rank);
  return false;
}

// A warp waits for the ranks that `wanted` selects. All its lanes then see their writes.
template <class Filter>
FERRO_DEVICE bool wait_for_ranks(const Call& call, uint64_t flags, uint64_t value, Filter wanted,
                                 bool timed = false) {
  bool arrived = true;
#pragma unroll 1
  for (uint32_t rank = lane(); rank < call.ranks && arrived; rank += 32) {
    if (wanted(rank)) arrived = wait_for_flag(call, flags, rank, value, timed);
  }
  __syncwarp();
  return __all_sync(kAllLanes, arrived);
}

// A warp publishes what it has seen, by setting this rank's flag at `target(rank)` for each rank.
template <class Target>
FERRO_DEVICE void signal_ranks(const Call& call, uint64_t flags, uint64_t value, Target target) {
  Peer peer = lane() < call.ranks ? target(lane()) : Peer{};  // loaded while the fence waits
  __syncwarp();
  remote::fence_system();
  each_lane(call.ranks, [&](uint32_t rank) {
    if (rank >= 32) peer = target(rank);
    peer.signal(flags, call.rank, value);
  });
}

// Of the warps that make the same wait, one is `timed`.
FERRO_DEVICE bool wait_for_all(const Call& call, uint64_t flags, uint64_t value, bool timed) {
  const auto is_active = [&](uint32_t rank) { return !is_masked(call, rank); };
  return wait_for_ranks(call, flags, value, is_active, timed);
}

FERRO_DEVICE void signal_all(const Call& call, uint64_t flags, uint64_t value) {
  signal_ranks(call, flags, value, [&](uint32_t rank) { return peer_of(call, rank); });
}

}  // namespace ferro_ep
