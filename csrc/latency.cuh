// The latency protocol: a rank sends without asking, and waits once, for all ranks' flags.
//
// Call n uses box n % 4 of every window. A rank sends call n only after it has received call
// n - 2, so every peer has sent n - 2, and by the same rule has received n - 4. The box is thus
// free, and nothing is ever acknowledged or cleaned. A flag holds its call's epoch.
//
// These kernels run most instructions once, so their time is the length of their code. They use no
// bulk copies, which cost more to set up and fence than they save here.
#pragma once
#include "greeting.cuh"
#include "share.cuh"

static_assert(LATENCY_BOXES == 2 * LATENCY_PENDING && LATENCY_PARTS == 32);

// One call. A part is what one block sends.
struct Round {
  const Call& call;
  uint64_t epoch;
  uint64_t lane_window;  // of the rank with this lane's number; 0 if that is masked
  bool spent;            // if so, nothing may be sent

  // The whole warp calls this.
  DEVICE uint64_t window(uint32_t rank) const {
    const uint64_t near = from_lane(rank, lane_window);
    return rank < 32 ? near : window_of(call, rank);
  }

  DEVICE uint64_t box(uint64_t window) const {
    return window + uint32_t(epoch) % LATENCY_BOXES * call.layout.boxes.stride;
  }

  // Where a token's rows are staged in a rank's box.
  DEVICE uint64_t token_slot(uint64_t window, uint32_t token) const {
    const uint64_t rows = uint32_t(epoch) % LATENCY_BOXES * call.layout.boxes.rows_stride;
    return row_at(window + call.layout.ring + rows, token, call.ring.slot_bytes);
  }

  DEVICE Greeting* greetings(uint64_t window) const {
    return at<Greeting>(box(window) + call.layout.boxes.greetings);
  }

  // The first block's last warp signals, and speaks for the grid. It has the least else to do.
  DEVICE static bool signals() { return warp() == warps() - 1; }
  DEVICE static bool speaks() { return signals() && blockIdx.x == 0; }
  DEVICE Judge judge() const { return {call, greetings(call.window), epoch, speaks()}; }

  DEVICE uint64_t flag(uint64_t window, uint32_t source, uint32_t part) const {
    return flag_of(box(window) + call.layout.boxes.flags, source * LATENCY_PARTS + part);
  }

  DEVICE uint64_t tag() const { return epoch << LATENCY_TOKEN_BITS; }

  DEVICE bool has_arrived(uint32_t source, uint32_t part) const {
    return ptx::load_acquire(flag(call.window, source, part)) >= tag();
  }

  // Each rank's token count, once `await` has succeeded.
  DEVICE static uint32_t* token_counts() {
    __shared__ uint32_t counts[MAX_RANKS];
    return counts;
  }

  template <class Visit>
  DEVICE void each_window(Visit visit) const {
    each_lane(call.ranks, [&](uint32_t rank) {
      if (const uint64_t window = rank < 32 ? lane_window : window_of(call, rank)) visit(window);
    });
  }

  DEVICE void greet(const Greeting& greeting) const {
    each_window([&](uint64_t window) { greetings(window)[call.rank] = greeting; });
  }

  // The grid's parts share all flags, so that no rank needs to know another's SM budget.
  DEVICE void publish(uint32_t part) const {
    ptx::fence_system();
    each_window([&](uint64_t window) {
#pragma unroll 1
      for (uint32_t share = part; share < LATENCY_PARTS; share += gridDim.x) {
        ptx::store_relaxed(flag(window, call.rank, share), tag() | call.greeting.tokens);
      }
    });
  }

  // The block waits for all flags.
  DEVICE bool await(uint64_t patience) const {
    constexpr uint32_t kEagerPolls = 64;
    uint64_t found = tag();
#pragma unroll 1
    for (uint32_t rank = warp(); rank < call.ranks && found; rank += warps()) {
      const uint64_t address = flag(call.window, rank, lane());
      const bool masked = is_masked(call, rank);
      uint32_t polls = 0;
#pragma unroll 1
      do found = ptx::load_acquire(address);
      while (found < tag() && !masked && ++polls < kEagerPolls);
      if (masked) found = tag();
      if (found < tag()) found = poll(address, tag(), patience, call.window + kSuspect);
      if (lane() == 0) token_counts()[rank] = found % (1 << LATENCY_TOKEN_BITS);
    }
    return __syncthreads_and(found != 0);
  }
};

// This rank's parts that nobody has sent yet.
static __device__ __noinline__ uint32_t unsent_parts(const Call& call, uint64_t epoch) {
  __shared__ uint32_t unsent;
  if (warp() == 0) {
    const bool missing = lane() < gridDim.x && !Round{call, epoch}.has_arrived(call.rank, lane());
    const uint32_t parts = lanes_where(missing);
    if (lane() == 0) unsent = parts;
  }
  __syncthreads();
  return unsent;
}

// Masks the ranks that have not begun this call. One word of each settles the race with its start,
// for all blocks of all ranks: a rank that is masked here has sent nothing, and never will.
static __device__ __noinline__ void mask_absentees(const Call& call, uint64_t epoch) {
  constexpr uint64_t kExpelled = 1ull << EXPELLED_SHIFT;
  each_thread(call.ranks, [&](uint32_t rank) {
    const uint64_t window = window_of(call, rank);
    if (!window || suspect(call) != kNone || is_expelled(call)) return;
    uint64_t seen = ptx::load_relaxed(window + kAttendance);
#pragma unroll 1
    while (seen < epoch) seen = ptx::compare_exchange(window + kAttendance, seen, seen | kExpelled);
    if ((seen & ~kExpelled) < epoch) control(call).masked[rank] = 1;
  });
  __syncthreads();
}

// Sends never wait, so a missing flag is its sender's fault, unless a peer has given up first.
static __device__ __noinline__ void give_up(const Call& call, uint64_t epoch) {
  if (warp() != 0 || lanes_where(lane() == 0 && atomicExch(&control(call).spent, 1))) return;
  const auto is_missing = [&](uint32_t rank) {
    uint32_t part = 0;
#pragma unroll 1
    while (part < LATENCY_PARTS && Round{call, epoch}.has_arrived(rank, part)) ++part;
    return part < LATENCY_PARTS;
  };
  uint32_t first = call.ranks - 1;
  each_present(call, [&](uint32_t rank) { first = is_missing(rank) ? min(first, rank) : first; });
  first = __reduce_min_sync(kAllLanes, first);
  const uint32_t alarm = from_lane(0, suspect(call)), blamed = alarm == kNone ? first : alarm;
  raise_alarm(call, blamed);
  report_timeout(call, epoch, blamed,
                 [&](uint32_t rank) { return alarm == kNone && is_missing(rank); });
}

// `Work` has:
//   greeting()
//   send(part)     gives the same writes if it is repeated
//   prepare()      what can be done while the flags are on their way
//   receive()
//   fail()         takes its place in a call that cannot be received
//   remote_bytes   what this lane has moved between ranks
template <class Work>
DEVICE void run_round(const Call& call) {
  // After this long, a block sends the parts of blocks that may never be scheduled beside it.
  constexpr uint64_t kHelpAfterNs = 200'000;
  ptx::await_earlier_kernels();
  Control& state = control(call);
  const bool sends = call.halves & HALF_SEND;
  const uint64_t epoch =
      *(sends ? &state.completed_calls : state.pending_epochs + call.pending) + sends;
  const uint64_t lane_window = window_of(call, lane());
  const bool was_spent = state.spent;
  uint64_t attendance = ptx::load_relaxed(call.window + kAttendance);
  if (call.masks_missing) {
    attendance = from_lane(0, lane() == 0 ? ptx::fetch_max(call.window + kAttendance, epoch) : 0);
  }
  const Round round{call, epoch, lane_window, was_spent || attendance >> EXPELLED_SHIFT};
  Work work{call, round};

  uint32_t parts = sends ? 1u << blockIdx.x : 0, arrivals = kNone;
  uint64_t patience = kHelpAfterNs;
#pragma unroll 1
  for (uint32_t attempt = 0;; ++attempt) {
    const bool helping = attempt > 0;
    const uint64_t counted = work.remote_bytes;
    do {
      if (parts) work.send(lowest(parts));
      if ((parts & 1) && round.signals() && !round.spent) round.greet(work.greeting());
      if (__syncthreads_or(round.spent)) {
        if (threadIdx.x == 0 && is_expelled(call)) report(call, epoch, FAULT_MASKED, call.rank);
        return work.fail();
      }
      if (parts && round.signals()) round.publish(lowest(parts));
    } while (parts &= parts - 1);
    if (helping) work.remote_bytes = counted;
    // The last block to have read the epoch advances it. The answer is not needed until the end.
    if (sends && !helping && threadIdx.x == blockDim.x - 1)
      arrivals = atomicAdd(&state.arrivals, 1);

    work.prepare();
    if (!(call.halves & HALF_RECEIVE)) break;
    if (round.await(patience)) {
      // From here on this kernel needs no other, so the next one may take its place in the queue.
      ptx::admit_next_kernel();
      work.receive();
      break;
    }
    if (attempt == 0) {
      if (sends) parts = unsent_parts(call, epoch);
      patience = call.timeout_ns;
    } else if (attempt == 1 && call.masks_missing) {
      mask_absentees(call, epoch);
      patience = ROLL_CALL_NS;
    } else {
      give_up(call, epoch);
      work.fail();
      break;
    }
  }

  count_remote_bytes(call, work.remote_bytes);
  if (arrivals == gridDim.x - 1) {
    state.arrivals = 0;
    state.completed_calls = epoch;
    // A whole call from a graph may have the index of one that is unfinished.
    if (!(call.halves & HALF_RECEIVE)) state.pending_epochs[call.pending] = epoch;
  }
}

#define ROUND_KERNEL(name, Work) \
  KERNEL(name, MAX_WARPS * 32) { run_round<Work>(call); }
