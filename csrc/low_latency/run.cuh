// The body of every low-latency kernel: send, wait, receive.
//
// A condition that is the same in all lanes goes through `ballot`, so that the compiler knows it to
// be. It would otherwise check for divergence at every later vote and shuffle. It also does that
// after a function that is not inlined, so the fast path never goes on after one.
#pragma once
#include "low_latency/slow_path.cuh"
#include "low_latency/specialized.cuh"

namespace ferro_ep {

// The block sends the slices after its first. After each it receives the one before, whose flags
// have been on their way meanwhile. Once a rank is late it only sends, so that this rank never
// seems to be missing. Returns the tiles that it has received.
template <class Work>
FERRO_DEVICE uint32_t exchange_slices(const LowLatencyCtx& ctx, Work& work) {
  const uint32_t tiles = ctx.call.ll_schedule.tiles, step = ctx.call.ll_schedule.slice_tiles;
  uint32_t received = 0;
  bool is_on_time = ballot(work.is_ready());
#pragma unroll 1
  for (uint32_t sent = step; sent < tiles; sent += step) {
    const Range slice{sent, min(sent + step, tiles)};
    work.send(blockIdx.x, slice);
    if (is_on_time && !ctx.signals()) is_on_time = wait_briefly(ctx, tiles - sent);
    is_on_time = ballot(__syncthreads_and(is_on_time));
    if (ctx.signals()) FlagWriter(ctx, blockIdx.x, slice.end).publish(ctx.call);
    if (!is_on_time) continue;
    work.receive({received, sent});
    received = sent;
  }
  return received;
}

// Waits briefly. Returns whether all ranks have sent, and their call headers agree.
template <class Work>
FERRO_DEVICE bool wait_for_peers(const LowLatencyCtx& ctx, const Work& work) {
  const bool is_ready = ptx::opt_barrier(uint32_t(work.is_ready()));
  if (!ballot(__syncthreads_and((ctx.signals() || wait_briefly(ctx, 0)) && is_ready))) return false;
  // Every rank has sent, so this kernel ends even if the next takes an SM that a peer waits for.
  ptx::launch_dependents();
  return true;
}

// `Work` has:
//   kHasSlices, kMayOffer   whether its tiles may be sent a few at a time, and peers may offer rows
//   header_word(i)          word i of the call header; those after the fields are 0 if it is ready
//   offers()                whether peers are to pull some of its rows
//   has_part(part)          whether the block of that number sends
//   send(part, tiles)       the block calls this; it makes the same writes if it is repeated
//   has_given_up()          whether this thread's `send` has failed, which is reported
//   is_receiver()           whether the block waits and receives, as the first always does
//   prepare()               does what it can while the flags are on their way
//   is_ready()              whether this thread then has all that it needs but the flags
//   finish(tiles)           the block receives the last tiles; false if an offer is late
//   fail(call)              the block calls this in place of `finish` if the call fails
//   remote_bytes            what this lane has moved between ranks, and not yet counted
// If it has slices:
//   receive(tiles)          the block receives earlier tiles
// If peers may offer rows:
//   withdraw_offers()       `send` then pushes just the offered rows, and `finish` pulls nothing
template <class Work>
FERRO_DEVICE void run_low_latency(const Call& call, const Call& argument) {
  LowLatencyCtx ctx(call, argument);
  Work work{call, ctx};
  const auto count_bytes = [&] {
    add_lanes_to(counters(call).remote_bytes, work.remote_bytes);
    work.remote_bytes = 0;
  };
  if (call.masks_missing) ctx.enter();

  if (!send_part(ctx, work, blockIdx.x, call.ll_schedule.slice_tiles))
    return refuse<Work>(argument, ctx.epoch());
  const EpochAdvance advance(ctx);
  // The kernel's end waits for its atomics, so what is known is counted now.
  count_bytes();

  if (ctx.receives() && work.is_receiver()) {
    work.prepare();
    Range tiles{0, call.ll_schedule.tiles};
    if constexpr (Work::kHasSlices) tiles.first = exchange_slices(ctx, work), count_bytes();
    if (!wait_for_peers(ctx, work) || !work.finish(tiles))
      return finish_slowly<Work>(argument, ctx.epoch(), tiles, advance);
  }
  advance.complete(ctx);
}

#define FERRO_LL_KERNEL(name, ...) \
  FERRO_KERNEL(name, MAX_WARPS * 32) { run_low_latency<__VA_ARGS__>(call, call); }

// One for each layout.
#define FERRO_SPECIALIZED_LL_KERNELS(name, specialize, ...)      \
  FERRO_KERNEL(name##_compact, MAX_WARPS * 32) {                 \
    run_low_latency<__VA_ARGS__>(specialize(call, false), call); \
  }                                                              \
  FERRO_KERNEL(name##_expert, MAX_WARPS * 32) {                  \
    run_low_latency<__VA_ARGS__>(specialize(call, true), call);  \
  }

}  // namespace ferro_ep
