// Measures the link to one peer. The peer takes no part, so the kernel waits for nobody: each warp
// repeats one kind of access for a fixed time, and reports how often it did.
#include "comm/peer.cuh"
#include "probe/probe_args.h"

namespace ferro_ep {

constexpr uint32_t kStepVectors = PROBE_STEP_BYTES / kWarpBytes;

// Each loaded value chooses the word that is loaded next.
FERRO_DEVICE uint64_t load_in_turn(Peer peer, uint64_t area, uint64_t value) {
  constexpr uint32_t kWords = PROBE_STEP_BYTES / sizeof value;
#pragma unroll 1
  for (uint32_t i = 0; i < PROBE_STEP_LOADS; ++i)
    value = peer.get_flag(row_at(area, value % kWords, sizeof value));
  return value;
}

FERRO_DEVICE uint32_t read_area(Peer peer, uint64_t area) {
  uint32_t sum = 0;
#pragma unroll
  for (uint32_t i = 0; i < kStepVectors; ++i) {
    const uint4 vector = peer.get<uint4>(area, i * 32 + lane());
    sum += vector.x + vector.y + vector.z + vector.w;
  }
  return sum;
}

FERRO_DEVICE void write_area(Peer peer, uint64_t area, uint32_t value) {
#pragma unroll
  for (uint32_t i = 0; i < kStepVectors; ++i)
    peer.put_vector(area, i * 32 + lane(), uint4{value, value, value, value});
}

extern "C" __global__ void __launch_bounds__(PROBE_THREADS, 1)
    ferro_ep_probe_link(const ProbeArgs args) {
  const Peer peer(args.peer, 0);
  const uint32_t step = warp() == 0 ? args.first_warp : args.other_warps;
  const uint32_t own = grid_thread() / 32, all = grid_threads() / 32;
  ProbeSample sample{ptx::now_ns()};
  do {
    // The grid sweeps far more memory than an SM's cache holds.
    const uint64_t area =
        row_at(0, (own + uint32_t(sample.steps) * all) % args.areas, PROBE_STEP_BYTES);
    if (step == PROBE_LOAD) {
      sample.checksum = load_in_turn(peer, 0, sample.checksum);
    } else if (step == PROBE_READ) {
      sample.checksum += read_area(peer, area);
    } else if (step == PROBE_WRITE) {
      write_area(peer, area, sample.steps);
    } else {
      peer.put(area, lane(), lane());
      remote::fence_system();
    }
    ++sample.steps;
  } while (__all_sync(kAllLanes, ptx::now_ns() - sample.start_ns < args.duration_ns));

  if (step == PROBE_WRITE) remote::fence_system();
  sample.checksum = __reduce_add_sync(kAllLanes, uint32_t(sample.checksum));
  sample.end_ns = ptx::now_ns();
  if (lane() == 0) at<ProbeSample>(args.samples)[own] = sample;
}

}  // namespace ferro_ep
