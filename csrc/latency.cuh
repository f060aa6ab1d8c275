// The latency protocol: a rank sends without asking, and waits once, for all ranks' flags.
//
// Call n uses box n % 4 of every window. A rank sends call n only after it has received call
// n - 2, so every peer has sent n - 2, and by the same rule has received n - 4. The box is thus
// free, and nothing is ever acknowledged or cleaned. A flag holds its call's epoch.
#pragma once
#include "greeting.cuh"
#include "slab.cuh"

static_assert(LATENCY_BOXES == 2 * LATENCY_PENDING);

// What a block knows of one call. `peer_table` has each rank's window, and after the wait its
// token count.
struct Round {
  const Call& call;
  uint64_t epoch;

  DEVICE uint64_t window(uint32_t rank) const { return peer_table()[rank].window; }

  DEVICE uint64_t box(uint64_t window) const {
    return window + epoch % LATENCY_BOXES * call.layout.boxes.stride;
  }

  // Where a token's rows are staged in a rank's box.
  DEVICE uint64_t token_slot(uint64_t window, uint32_t token) const {
    const uint64_t rows = call.layout.ring + epoch % LATENCY_BOXES * call.layout.boxes.rows_stride;
    return row_at(window + rows, token, call.ring.slot_bytes);
  }

  DEVICE Greeting* greetings(uint64_t window) const {
    return at<Greeting>(box(window) + call.layout.boxes.greetings);
  }

  DEVICE uint64_t flag(uint64_t window, uint32_t source, uint32_t part) const {
    return flag_of(box(window) + call.layout.boxes.flags, source * LATENCY_PARTS + part);
  }

  DEVICE uint64_t tag() const { return epoch << LATENCY_TOKEN_BITS; }

  DEVICE bool has_arrived(uint32_t source, uint32_t part) const {
    return ptx::load_acquire(flag(call.window, source, part)) >= tag();
  }

  DEVICE Judge judge() const { return {call, greetings(call.window), epoch, blockIdx.x == 0}; }

  // The block's last warp sends the greeting with the first part.
  DEVICE void greet(uint32_t part, const Greeting& greeting) const {
    if (part != 0 || warp() != warps() - 1) return;
    each_lane(call.ranks, [&](uint32_t rank) { greetings(window(rank))[call.rank] = greeting; });
  }

  // Publishes a part. The grid's parts share all flags, so that no rank needs another's SM budget.
  DEVICE void publish(uint32_t part) const {
    __syncthreads();
    if (warp() != 0) return;
    ptx::fence_system();
    const uint32_t shares = div_ceil(LATENCY_PARTS - part, gridDim.x);
    each_lane(shares * call.ranks, [&](uint32_t i) {
      const uint64_t target = window((call.rank + i) % call.ranks);
      ptx::store_relaxed(flag(target, call.rank, part + i / call.ranks * gridDim.x),
                         tag() | call.greeting.tokens);
    });
  }

  // The block waits for all flags.
  DEVICE bool await(uint64_t patience) const {
    bool arrived = true;
    each_thread(call.ranks * LATENCY_PARTS, [&](uint32_t i) {
      const uint64_t address = flag(call.window, 0, i);
      const uint64_t value = arrived ? poll(address, tag(), patience, call.window + kSuspect) : 0;
      arrived = value;
      if (i % LATENCY_PARTS == 0) {
        peer_table()[i / LATENCY_PARTS].token_count = value % (1 << LATENCY_TOKEN_BITS);
      }
    });
    return __syncthreads_and(arrived);
  }

  // This rank's parts that nobody has sent yet.
  DEVICE uint32_t unsent_parts() const {
    __shared__ uint32_t unsent;
    if (warp() == 0) {
      const uint32_t parts = lanes_where(lane() < gridDim.x && !has_arrived(call.rank, lane()));
      if (lane() == 0) unsent = parts;
    }
    __syncthreads();
    return unsent;
  }

  // Sends never wait, so a missing flag is its sender's fault, unless a peer has given up first.
  __device__ __noinline__ void give_up() const {
    if (warp() != 0 || lanes_where(lane() == 0 && atomicExch(&control(call).spent, 1))) return;
    const auto is_missing = [&](uint32_t rank) {
      uint32_t part = 0;
      while (part < LATENCY_PARTS && has_arrived(rank, part)) ++part;
      return part < LATENCY_PARTS;
    };
    uint32_t first = kNone;
    each_lane(call.ranks, [&](uint32_t rank) { first = is_missing(rank) ? min(first, rank) : first; });
    first = min(__reduce_min_sync(kAllLanes, first), call.ranks - 1);
    const uint32_t alarm = from_lane(0, suspect(call)), blamed = alarm == kNone ? first : alarm;
    raise_alarm(call, blamed);
    report_timeout(call, epoch, blamed, [&](uint32_t rank) { return alarm == kNone && is_missing(rank); });
  }
};

// `Work` has `send(part)`, which gives the same writes if it is repeated, `prepare()`, which may
// load what `receive()` needs from the plan while flags are on their way, and `remote_bytes`.
template <bool kBulk, class Work>
DEVICE void run_round(const Call& call) {
  // After this long, a block sends the parts of blocks that may never be scheduled beside it.
  constexpr uint64_t kHelpAfterNs = 200'000;
  Control& state = control(call);
  const bool sends = call.halves & HALF_SEND;
  const Round round{call, sends ? current_epoch(call) : state.pending_epochs[call.pending]};
  const bool spent = state.spent;
  each_thread(call.ranks, [&](uint32_t rank) { peer_table()[rank].window = window_of(call, rank); });
  Slab<kBulk> slab;
  Work work{call, round, slab};
  if (!__syncthreads_and(!spent)) return;

  // The last block to have read the epoch advances it. The answer is not needed until the end.
  const bool counts_in = sends && threadIdx.x == blockDim.x - 1;
  const uint32_t arrivals = counts_in ? atomicAdd(&state.arrivals, 1) : 0;

  uint32_t parts = sends ? 1u << blockIdx.x : 0;
  for (bool helping = false;; helping = true) {
    const uint64_t counted = work.remote_bytes;
    for (; parts; parts &= parts - 1) {
      work.send(lowest(parts));
      round.publish(lowest(parts));
    }
    if (helping) work.remote_bytes = counted;
    if (!(call.halves & HALF_RECEIVE)) break;
    work.prepare();
    if (round.await(helping ? call.timeout_ns : kHelpAfterNs)) {
      slab.acquire();
      work.receive();
      break;
    }
    if (helping) {
      round.give_up();
      break;
    }
    if (sends) parts = round.unsent_parts();
  }

  count_remote_bytes(call, work.remote_bytes);
  if (counts_in && arrivals == gridDim.x - 1) {
    state.arrivals = 0;
    state.completed_calls = state.pending_epochs[call.pending] = round.epoch;
  }
  slab.flush();
}

// This warp's place among all of a grid's. Neighbours are in different blocks, so that little work
// still spreads over all SMs.
DEVICE uint32_t grid_warp(uint32_t block) { return warp() * gridDim.x + block; }
DEVICE uint32_t grid_warps() { return warps() * gridDim.x; }
