// How the workers of a low-latency kernel share a table, in few instructions.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

// Exact while `value * divisor.by` is below 2^31, and never too low.
FERRO_DEVICE uint32_t divide(uint32_t value, Divisor divisor) {
  return uint64_t(value) * divisor.reciprocal >> DIVISOR_SHIFT;
}

// A worker's share of a table: a run of the rows, in one of every few column tiles.
struct WorkPartition {
  uint32_t first_tile, tile_step;
  Range run;

  WorkPartition() = default;

  FERRO_DEVICE WorkPartition(WorkerTable table, uint32_t worker, uint32_t rows) {
    const auto [tiles, runs] = table;
    const uint32_t index = divide(worker, tiles);
    first_tile = worker - index * tiles.by;
    tile_step = tiles.by;
    run = Range{0, rows}.step(index, divide(rows + runs.by - 1, runs));
  }

  FERRO_DEVICE bool is_empty() const { return run.first == run.end; }

  template <class Visit>
  FERRO_DEVICE void each_tile(Range tiles, Visit visit) const {
    if (is_empty()) return;
#pragma unroll 1
    for (uint32_t tile = tiles.first + first_tile; tile < tiles.end; tile += tile_step) visit(tile);
  }
};

}  // namespace ferro_ep
