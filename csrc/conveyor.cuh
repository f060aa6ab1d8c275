// Loads that stay in flight while a warp works on earlier ones. Every lane reads only the vectors
// that it loaded itself, so lanes never wait for each other.
#pragma once
#include "common.cuh"

template <uint32_t kVectors>
class Conveyor {
 public:
  // `next(load)` calls `load(v, wanted, address)` for each vector of the next item, which is read
  // only once. It is also asked for items past the last.
  template <class Next>
  DEVICE explicit Conveyor(Next next) {
#pragma unroll
    for (uint32_t stage = 0; stage < kStages; ++stage) fill(stage, next);
  }

  // Vectors that were not wanted hold stale bytes.
  template <class Next>
  DEVICE void take(uint4 (&vectors)[kVectors], Next next) {
    ptx::await_async_loads_but<kStages - 1>();
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) vectors[v] = *place(stage_, v);
    fill(stage_, next);
    stage_ = stage_ + 1 < kStages ? stage_ + 1 : 0;
  }

 private:
  static constexpr uint32_t kStages = CONVEYOR_BYTES / (kVectors * kWarpBytes);

  template <class Next>
  DEVICE static void fill(uint32_t stage, Next next) {
    next([&](uint32_t v, bool wanted, uint64_t from) {
      ptx::load_vector_async_if(wanted, place(stage, v), from, ptx::evict_first());
    });
    ptx::commit_async_loads();
  }

  DEVICE static uint4* place(uint32_t stage, uint32_t vector) {
    uint4* own = reinterpret_cast<uint4*>(dynamic_shared() + warp() * CONVEYOR_BYTES) + lane();
    return own + (stage * kVectors + vector) * 32;
  }

  uint32_t stage_ = 0;
};
