// Each CUDA thread is a fiber, which runs until it has to wait and then hands over to the next.
#include <sys/mman.h>

#include <algorithm>

#include "state.h"

namespace simulator {

__thread Thread* running;

namespace {

using boost::context::detail::transfer_t;

// The odd size spreads the stacks over the cache's sets.
constexpr size_t kStackBytes = (9 << 10) - 64;
// Stacks have no guard pages, of which a process can have too few. Instead a kernel must leave so
// much to the runtime whenever it waits, and the Makefile bounds each frame.
constexpr size_t kSpareStackBytes = 3 << 10;

// A jump tells the fiber that it resumes where to keep the context of the one that it leaves.
void arrive_from(transfer_t transfer) { *static_cast<Context*>(transfer.data) = transfer.fctx; }
void jump(Context& from, Context to) {
  arrive_from(boost::context::detail::jump_fcontext(to, &from));
}

// Runs the next lane of this round, or else the scheduler.
void hand_over(Warp& warp, Context& from) {
  if (!warp.ready) return jump(from, machine->scheduler);
  const uint32_t rotated = std::rotr(warp.ready, warp.first_lane);
  const uint32_t step = warp.runs_upwards ? std::countr_zero(rotated) : std::bit_width(rotated) - 1;
  Lane& next = warp.lanes[(warp.first_lane + step) % 32];
  warp.ready &= ~next.bit;
  running = &next;
  jump(from, next.context);
}

// The running lane joins one of its warp's sets, and waits there.
void wait_in(uint32_t Warp::* set) {
  Lane& lane = this_lane();
  Warp& warp = *lane.warp;
  if (__builtin_frame_address(0) < lane.stack + kSpareStackBytes)
    fail("the kernel needs a larger `kStackBytes`", lane.site);
  warp.*set |= lane.bit;
  // Whatever it does next may depend on the remote loads that it has issued.
  warp.busy_until = std::max(warp.busy_until, lane.loads_done_at);
  lane.remote_accesses = 0;
  hand_over(warp, lane.context);
}

// A fiber runs one thread of one kernel after another.
[[noreturn]] void run_threads(transfer_t transfer) {
  arrive_from(transfer);
  for (Lane& lane = this_lane();;) {
    const Launch& launch = launch_of(lane);
    launch.kernel->entry(launch.call);
    finish_copies();
    lane.history = nullptr;
    lane.polled = nullptr;
    lane.equal_polls = lane.fenced_acquires = 0;
    wait_in(&Warp::exited);
  }
}

}  // namespace

Warp& idle_warp() {
  if (!machine->idle_warps.empty()) {
    Warp& warp = *machine->idle_warps.back();
    machine->idle_warps.pop_back();
    return warp;
  }
  // Large pages spare a switch between fibers its misses in the TLB.
  constexpr size_t kPageBytes = 2 << 20, kPageWarps = kPageBytes / (32 * kStackBytes);
  const size_t position = machine->warps.size() % kPageWarps;
  if (position == 0) {
    machine->stacks.emplace_back(aligned_alloc(kPageBytes, kPageBytes), free);
    madvise(machine->stacks.back().get(), kPageBytes, MADV_HUGEPAGE);
  }
  auto* stacks = static_cast<uint8_t*>(machine->stacks.back().get()) + position * 32 * kStackBytes;
  Warp& warp = machine->warps.emplace_back();
  warp.exited = ~0u;
  for (uint32_t index = 0; index < 32; ++index) {
    Lane& lane = warp.lanes[index];
    lane.warp = &warp;
    lane.bit = 1u << index;
    lane.stack = stacks + index * kStackBytes;
    lane.context =
        boost::context::detail::make_fcontext(lane.stack + kStackBytes, kStackBytes, run_threads);
  }
  return warp;
}

void run_round(Warp& warp) {
  const uint64_t order = machine->chance.bits();
  warp.first_lane = order % 32;
  warp.runs_upwards = order & 32;
  warp.is_jumpy = machine->chance.one_in(4);
  hand_over(warp, machine->scheduler);
}

void pause_until(Time time) {
  Warp& warp = *this_lane().warp;
  warp.busy_until = std::max(warp.busy_until, time);
  wait_in(&Warp::paused);
}

void interleave() {
  if (this_lane().warp->is_jumpy) pause_until(0);
}

bool poll(const uint64_t* word, uint64_t value, Site site, uint32_t words) {
  Lane& lane = this_lane();
  const bool is_equal = lane.polled == word && lane.polled_value == value;
  lane.equal_polls = is_equal ? lane.equal_polls + 1 : 0;
  lane.polled = word;
  lane.polled_words = words;
  lane.polled_value = value;
  lane.site = site;
  // Code that is no loop may well read a word twice.
  if (lane.equal_polls < 2) return false;
  wait_in(&Warp::polling);
  return true;
}

const Meeting& meet(Collective collective, uint32_t lanes, uint64_t value, Site site) {
  Lane& lane = this_lane();
  lane.collective = collective;
  lane.collective_lanes = lanes;
  lane.brought = value;
  lane.site = site;
  wait_in(&Warp::in_collective);
  return lane.warp->meeting;
}

bool sync_block(bool vote, Site site) {
  Lane& lane = this_lane();
  lane.brought = vote;
  lane.site = site;
  wait_in(&Warp::at_barrier);
  return lane.warp->block->barrier_vote;
}

void sync_later_warps(Site site) {
  this_lane().site = site;
  wait_in(&Warp::at_later_barrier);
}

uint64_t now_ns() { return machine->now; }

void fail(const char* what, Site site) {
  machine->failure = describe(this_lane(), site) + ": " + what;
  for (;;) jump(this_lane().context, machine->scheduler);
}

}  // namespace simulator
