// The prefetch pipeline: loads that stay in flight while a warp works on earlier ones.
#pragma once
#include "comm/peer.cuh"

namespace ferro_ep {

template <class T>
FERRO_DEVICE T* warp_memory() {
  return reinterpret_cast<T*>(dynamic_shared() + warp() * PREFETCH_BYTES);
}

// For each item in turn, `request(load)` calls `load(v, wanted, address)` for each of its vectors,
// and later `use(vectors)` gets them. Those that were not wanted are zeros. Half of the warp's
// `memory`, of `PREFETCH_BYTES`, fills while the other half is used.
//
// A lane gets the vectors that it loaded itself, unless it wants `kNeighbours`. The warp's loads
// are then taken as one run, in which lane i loaded vector 32 v + i, and each lane gets a piece.
template <uint32_t kVectors, bool kNeighbours = false, class Request, class Use>
FERRO_DEVICE void cp_async_pipeline(uint4* memory, uint32_t items, Request request, Use use) {
  constexpr uint32_t kStages = PREFETCH_BYTES / (kVectors * kWarpBytes), kHalf = kStages / 2;
  uint4* const lane_memory = memory + lane();
  const auto stage = [&](uint32_t item) { return lane_memory + item % kStages * kVectors * 32; };
  uint32_t requested = 0, used = 0;
#pragma unroll 1
  for (uint32_t end = kHalf; used < items; end += kHalf) {
    const uint32_t awaited = requested;
#pragma unroll 1
    for (; requested < min(end, items); ++requested) {
      request([&](uint32_t v, bool wanted, uint64_t from) {
        remote::load_vector_async_if(wanted, stage(requested) + v * 32, from, ptx::evict_first());
      });
    }
    ptx::commit_async_loads();
    ptx::wait_async_loads_but<1>();
    if (kNeighbours) __syncwarp();
#pragma unroll 1
    for (; used < awaited; ++used) {
      uint4 vectors[kVectors];
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v)
        vectors[v] = stage(used)[kNeighbours ? lane() * (kVectors - 1) + v : v * 32];
      use(vectors);
    }
    if (kNeighbours) __syncwarp();
  }
}

}  // namespace ferro_ep
