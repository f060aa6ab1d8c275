// How the warps of a grid share a table, in few instructions.
#pragma once
#include "common.cuh"

// A quarter of the instructions of `/`, and exact for dividends below 2^21.
DEVICE uint32_t small_div(uint32_t value, uint32_t by) { return __fdividef(value + 0.5f, by); }

DEVICE Range small_part(Range whole, uint32_t index, uint32_t parts) {
  return whole.step(index, small_div(whole.end - whole.first + parts - 1, parts));
}

// Neighbours are in different blocks, so that little work still spreads over all SMs.
DEVICE uint32_t grid_warp(uint32_t block) { return warp() * gridDim.x + block; }
DEVICE uint32_t grid_warps() { return warps() * gridDim.x; }

// A warp's share: one strip of the columns, in a run of the rows. Where strips outnumber warps, it
// takes several.
struct Share {
  uint32_t first_strip, strips;
  Range run;

  Share() = default;

  DEVICE Share(uint32_t worker, uint32_t strips, uint32_t rows) : strips(strips) {
    const uint32_t runs = max(small_div(grid_warps(), max(strips, 1u)), 1u);
    const uint32_t index = small_div(worker, max(strips, 1u));
    first_strip = worker - index * strips;
    run = rows < 1 << 20 ? small_part({0, rows}, index, runs) : Range{0, rows}.part(index, runs);
  }

  template <class Visit>
  DEVICE void each_strip(Visit visit) const {
    if (run.first == run.end) return;
#pragma unroll 1
    for (uint32_t strip = first_strip; strip < strips; strip += grid_warps()) visit(strip);
  }
};
