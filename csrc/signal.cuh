// Opening and closing a call, and the one timed wait. A rank only ever polls its own memory.
#pragma once
#include "common.cuh"

constexpr uint64_t kGreeted = offsetof(WindowHeader, signals.greeted);
constexpr uint64_t kFinished = offsetof(WindowHeader, signals.finished);
constexpr uint64_t kSuspect = offsetof(WindowHeader, signals.suspect);

enum class Verdict : uint32_t {
  Proceed,
  Skip,   // nothing may move, but the call must still be closed
  Spent,  // the ranks disagree, and each knows it: nobody closes the call
};

DEVICE uint64_t flag_of(uint64_t flags, uint32_t rank) { return flags + rank * sizeof(uint64_t); }

DEVICE uint64_t current_epoch(const Call& call) { return control(call).completed_calls + 1; }

// The rank that some rank gave up on, or `kNone`.
DEVICE uint32_t suspect(const Call& call) { return ptx::load_relaxed(call.window + kSuspect) - 1; }

// Waits until the flag reaches `value`, `patience` has passed, or the word at `alarm` is set.
static __device__ __noinline__ bool poll(uint64_t flag, uint64_t value, uint64_t patience,
                                         uint64_t alarm) {
  constexpr uint32_t kPollsPerCheck = 16;
  const uint64_t start = ptx::now_ns();
  for (;;) {
    // Read the clock first: a block that was preempted must look once more.
    const bool late = int64_t(ptx::now_ns() - start) > int64_t(patience);
#pragma unroll 1
    for (uint32_t i = 0; i < kPollsPerCheck; ++i) {
      if (ptx::load_acquire(flag) >= value) return true;
      __nanosleep(40);
    }
    if (late || (alarm && ptx::load_relaxed(alarm))) return false;
  }
}

// Waits for one rank's flag. A timeout ends all of this rank's other waits too.
DEVICE bool await(const Call& call, uint64_t flags, uint32_t rank, uint64_t value) {
  const uint64_t flag = flag_of(call.window + flags, rank);
  if (ptx::load_acquire(flag) >= value) return true;
  if (poll(flag, value, call.timeout_ns, call.window + kSuspect)) return true;
  if (suspect(call) == kNone) ptx::store_relaxed(call.window + kSuspect, rank + 1);
  return false;
}

// A warp waits for the ranks that `wanted` selects. All its lanes then see their writes.
template <class Filter>
DEVICE bool await_ranks(const Call& call, uint64_t flags, uint64_t value, Filter wanted) {
  bool arrived = true;
#pragma unroll 1
  for (uint32_t rank = lane(); rank < call.ranks && arrived; rank += 32) {
    if (wanted(rank)) arrived = await(call, flags, rank, value);
  }
  __syncwarp();
  return __all_sync(kAllLanes, arrived);
}

// A warp publishes what it has seen to the ranks for which `window` is not 0.
template <class Windows>
DEVICE void signal_ranks(const Call& call, uint64_t flags, uint64_t value, Windows window) {
  uint64_t target = lane() < call.ranks ? window(lane()) : 0;
  __syncwarp();
  ptx::fence_system();
  each_lane(call.ranks, [&](uint32_t rank) {
    if (rank >= 32) target = window(rank);
    if (target) ptx::store_relaxed(flag_of(target + flags, call.rank), value);
  });
}

DEVICE bool await_all(const Call& call, uint64_t flags, uint64_t value) {
  return await_ranks(call, flags, value, [](uint32_t) { return true; });
}

DEVICE void signal_all(const Call& call, uint64_t flags, uint64_t value) {
  signal_ranks(call, flags, value, [&](uint32_t rank) { return window_of(call, rank); });
}

// One thread tells the host, which keeps the first report of each class.
DEVICE void report(const Call& call, Fault fault, uint32_t rank, int64_t first, int64_t second = 0,
                   int64_t third = 0, int64_t fourth = 0) {
  const bool fatal = fault == FAULT_TIMEOUT || fault == FAULT_MISMATCH;
  const Class kind = fatal ? CLASS_FATAL : fault == FAULT_BAD_EXPERT ? CLASS_SLOT : CLASS_CALL;
  const uint64_t address = call.reports + kind * sizeof(Report);
  if (fatal) control(call).spent = 1;
  if (ptx::load_acquire(address) != FAULT_NONE) return;
  Report& entry = *at<Report>(address);
  entry.epoch = current_epoch(call);
  entry.operation = term(call, TERM_OPERATION);
  entry.rank = rank;
  entry.details[0] = first;
  entry.details[1] = second;
  entry.details[2] = third;
  entry.details[3] = fourth;
  ptx::fence_system();
  ptx::store_relaxed(address, fault);
}

DEVICE const Greeting& greeting_of(const Call& call, uint32_t rank) {
  return header_of(call.window).signals.greetings[rank];
}

// A greeting also says that this rank's earlier calls are over and its tensors ready.
DEVICE void greet(const Call& call, uint64_t epoch, const Greeting& greeting) {
  each_lane(call.ranks, [&](uint32_t rank) {
    header_of(window_of(call, rank)).signals.greetings[call.rank] = greeting;
  });
  signal_all(call, kGreeted, epoch);
}

// A warp waits for all greetings and compares their terms. Only the `speaker` reports.
DEVICE Verdict hear_greetings(const Call& call, uint64_t epoch, bool speaker) {
  if (!await_all(call, kGreeted, epoch)) return Verdict::Skip;
  uint32_t first = ~0u;
  each_lane(call.ranks, [&](uint32_t rank) {
    const Greeting theirs = greeting_of(call, rank), model = greeting_of(call, 0);
#pragma unroll
    for (uint32_t which = 0; which < TERMS; ++which) {
      if (theirs.terms[which] != model.terms[which]) first = min(first, rank * TERMS + which);
    }
  });
  first = __reduce_min_sync(kAllLanes, first);
  if (first == ~0u) return Verdict::Proceed;
  const uint32_t rank = first / TERMS, which = first % TERMS;
  if (speaker && lane() == 0) {
    report(call, FAULT_MISMATCH, rank, which, greeting_of(call, 0).terms[which],
           greeting_of(call, rank).terms[which]);
  }
  return Verdict::Spent;
}

// A warp finds the most rows that any rank lacks.
template <class Needs>
DEVICE uint32_t find_overflow(const Call& call, bool speaker, Needs needed) {
  uint32_t most = 0, worst = kNone;
  each_lane(call.ranks, [&](uint32_t rank) {
    const uint32_t lack = needed(rank) - min(needed(rank), greeting_of(call, rank).room_rows);
    if (lack > most) most = lack, worst = rank;
  });
  const uint32_t overflow = __reduce_max_sync(kAllLanes, most);
  worst = __reduce_min_sync(kAllLanes, most == overflow ? worst : kNone);
  if (overflow && speaker && lane() == 0) {
    report(call, FAULT_BUDGET, worst, needed(worst), greeting_of(call, worst).room_rows);
  }
  return overflow;
}

DEVICE uint64_t resolve(const Call& call, uint32_t rank, uint64_t place) {
  if (!place) return 0;
  const uint64_t offset = place & ((1ull << REGION_SHIFT) - 1);
  return header_of(call.window).directory.regions[(place >> REGION_SHIFT) - 1][rank] + offset;
}

// A warp of each block opens a call on a routed plan. Whichever block runs first greets.
DEVICE Verdict open_call(const Call& call, uint64_t epoch, Peer* peers) {
  const PlanHeader plan = *at<PlanHeader>(call.plan.header);
  const bool speaker = from_lane(0, lane() == 0 ? atomicAdd(&control(call).arrivals, 1) : 0) == 0;
  if (speaker) {
    Greeting greeting = call.greeting;
    greeting.terms[TERM_PLAN] = plan.id;
    greeting.needed_rows = plan.rows;
    greeting.unrouted = plan.id == 0 || plan.tokens != greeting.tokens;
    greet(call, epoch, greeting);
  }
  Verdict verdict = hear_greetings(call, epoch, speaker);
  if (verdict != Verdict::Proceed) return verdict;

  uint32_t unrouted = kNone;
  each_lane(call.ranks, [&](uint32_t rank) {
    const Greeting theirs = greeting_of(call, rank);
    peers[rank] = {window_of(call, rank), resolve(call, rank, theirs.rows_place),
                   resolve(call, rank, theirs.scales_place),
                   resolve(call, rank, theirs.tokens_place), theirs.tokens};
    if (theirs.unrouted) unrouted = min(unrouted, rank);
  });
  unrouted = __reduce_min_sync(kAllLanes, unrouted);
  const auto needed = [&](uint32_t rank) { return greeting_of(call, rank).needed_rows; };
  if (unrouted != kNone) {
    if (speaker && lane() == 0) report(call, FAULT_UNROUTED, unrouted, 0);
    verdict = Verdict::Skip;
  } else if (find_overflow(call, speaker, needed)) {
    verdict = Verdict::Skip;
  }
  if (speaker && lane() == 0) control(call).skipped = verdict == Verdict::Skip;
  return verdict;
}

// A block checks out. Its first warp learns whether it was the last, which has then seen the
// work of all. So no block ever waits for another of its grid.
DEVICE bool is_last_block(const Call& call) {
  __syncthreads();
  if (warp() != 0) return false;
  Control& state = control(call);
  const bool last = lanes_where(lane() == 0 && ptx::count_in(&state.departures) == gridDim.x - 1);
  __syncwarp();
  if (last && lane() == 0) state.arrivals = state.departures = state.tickets = 0;
  return last;
}

// After a timeout a warp finds out who is missing. Ranks that were only waiting for the lost one
// are alarmed, give up at once, and answer here.
static __device__ __noinline__ void roll_call(const Call& call, uint64_t epoch) {
  const uint32_t blamed = from_lane(0, suspect(call));
  each_lane(call.ranks, [&](uint32_t rank) {
    ptx::store_relaxed(window_of(call, rank) + kSuspect, blamed + 1);
  });
  signal_all(call, kFinished, epoch);
  const uint64_t patience = min(call.timeout_ns, uint64_t(ROLL_CALL_NS));
  const uint64_t deadline = ptx::now_ns() + patience;
  uint64_t missing[MAX_RANKS / 64] = {}, any = 0;
#pragma unroll
  for (uint32_t first = 0; first < MAX_RANKS; first += 32) {
    const uint64_t flag = flag_of(call.window + kFinished, first + lane());
    const uint64_t silent = lanes_where(first + lane() < call.ranks &&
                                        !poll(flag, epoch, deadline - ptx::now_ns(), 0));
    missing[first / 64] |= silent << first % 64;
    any |= silent;
  }
#pragma unroll
  for (uint32_t word = 0; word < MAX_RANKS / 64; ++word) {
    if (!any && word == blamed / 64) missing[word] = 1ull << blamed % 64;
  }
  if (lane() == 0) {
    report(call, FAULT_TIMEOUT, blamed, missing[0], missing[1], missing[2], missing[3]);
  }
}

DEVICE bool is_calm(const Call& call) { return !lanes_where(suspect(call) != kNone); }

// A warp waits until all ranks have finished. A rank that fails sets the alarm and then its flag,
// so the flags alone prove nothing.
DEVICE bool await_finish(const Call& call, uint64_t epoch) {
  return await_all(call, kFinished, epoch) && is_calm(call);
}

// The last warp of a grid ends the call.
DEVICE void conclude(const Call& call, uint64_t epoch, bool succeeded) {
  if (!succeeded) return roll_call(call, epoch);
  if (lane() == 0) control(call).completed_calls = epoch;
}

// Every thread closes the call. The kernel ends only when no peer still uses this rank's tensors.
DEVICE void close_call(const Call& call, uint64_t epoch) {
  if (!is_last_block(call)) return;
  const bool calm = is_calm(call);
  if (calm) signal_all(call, kFinished, epoch);
  conclude(call, epoch, calm && await_finish(call, epoch));
}

// Runs `work` in every thread between the opening and the close of a call on a routed plan.
template <class Work>
DEVICE void exchange(const Call& call, Peer* peers, Work work) {
  __shared__ Verdict verdict;
  const uint64_t epoch = current_epoch(call);
  if (warp() == 0) {
    const bool spent = from_lane(0, control(call).spent);
    const Verdict found = spent ? Verdict::Spent : open_call(call, epoch, peers);
    if (lane() == 0) verdict = found;
  }
  __syncthreads();
  if (verdict == Verdict::Proceed) work(epoch);
  if (verdict != Verdict::Spent) close_call(call, epoch);
}
