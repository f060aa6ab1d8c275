// The sums of a low-latency combine. A worker takes one tile of the columns at a time.
#pragma once
#include "comm/peer.cuh"
#include "copy/fp8_sums.cuh"

namespace ferro_ep {

// The same columns of every row: some vectors for each lane.
template <uint32_t kBytes>
struct Tile {
  static constexpr uint32_t kVectors = kBytes / kWarpBytes;
  uint32_t start, bytes;

  FERRO_DEVICE Tile(const Call& call, uint32_t index)
      : start(index * kBytes), bytes(min(field(call, FIELD_ROW_BYTES) - start, kBytes)) {}

  FERRO_DEVICE uint32_t lane_offset() const { return start + lane() * kVectorBytes; }
  FERRO_DEVICE bool has(uint32_t v) const { return v * kWarpBytes + lane() * kVectorBytes < bytes; }

  // Drops an addend that has been summed from L2, which then need not write it to memory.
  FERRO_DEVICE void discard(uint64_t addend) const {
    __syncwarp();
#pragma unroll
    for (uint32_t byte = 0; byte < kBytes; byte += kLineBytes) {
      if (addend && byte < bytes) ptx::discard_line(addend + start + byte);
    }
  }
};

using ColumnTile = Tile<LL_TILE_BYTES>;
using NarrowTile = Tile<LL_NARROW_TILE_BYTES>;

// A slot without an addend loads zeros, and with this weight it adds -0. That changes no sum, not
// even the sign of a zero, and takes less time than a branch.
FERRO_DEVICE float weight_of(Addend addend) { return addend.from ? addend.weight : -0.0f; }

// As `sum_rows`, for one tile. An addend that is `copied` bit for bit is a group of its own.
// Sums that are `kOutputs` are the call's results, and if `kBiased` they begin with its biases.
template <Scalar kScalar, bool kOutputs, bool kBiased>
FERRO_DEVICE void sum_tile(const Call& call, ColumnTile tile, Addend mine, uint32_t copied) {
  constexpr uint32_t kVectors = ColumnTile::kVectors;
  if (kOutputs) mine.weight = weight_of(mine);
  const uint32_t addends = ballot(mine.from), leaders = ballot(mine.to);
  // A token's last slot may add nothing, and yet it ends the sum.
  uint32_t unloaded = addends | leaders, unused = unloaded;
  const auto request = [&](auto load) {
    const uint64_t row = shfl_from(lowest(unloaded), mine.from);
    unloaded &= unloaded - 1;
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v)
      load(v, (!kOutputs || row) && tile.has(v), row + tile.lane_offset() + v * kWarpBytes);
  };

  Vector<kScalar> sums[kVectors];
  const auto begin_sum = [&] {
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) sums[v] = {};
    if (!kBiased || !call.biases[0] || !unused) return;
    const uint64_t offset = shfl_from(lowest(leaders & unused), mine.to) - call.tokens;
#pragma unroll 1
    for (uint32_t i = 0; i < 2 && call.biases[i]; ++i) {
      const uint4* bias = at<uint4>(call.biases[i] + offset + tile.lane_offset());
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        if (tile.has(v)) sums[v].add(1, bias[v * 32]);
      }
    }
  };
  const auto use = [&](uint4(&vectors)[kVectors]) {
    const uint32_t next = lowest(unused);
    unused &= unused - 1;
    if (kOutputs || !(copied >> next & 1)) {
      const float weight = shfl_from(next, mine.weight);
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) sums[v].add(weight, vectors[v]);
      if (!(leaders >> next & 1)) return;
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) vectors[v] = sums[v].narrow();
    }
    const uint64_t to = shfl_from(next, mine.to) + tile.lane_offset();
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if constexpr (kOutputs) {
        if (tile.has(v)) *at<uint4>(to + v * kWarpBytes) = vectors[v];
      } else {
        remote::store_vector_if(tile.has(v), to + v * kWarpBytes, vectors[v], ptx::evict_last());
      }
    }
    begin_sum();
  };
  begin_sum();
  cp_async_pipeline<kVectors>(warp_memory<uint4>(), __popc(unused), request, use);
}

// Makes a tile of one token's output, whose slots are in the first lanes. A warp that runs alone
// takes about 200 ns for each addend in `sum_tile`, so this loads and adds several at once.
template <Scalar kScalar>
FERRO_DEVICE void sum_narrow_tile(const Call& call, NarrowTile tile, Addend mine) {
  static_assert(NarrowTile::kVectors == 1);
  constexpr uint32_t kAtOnce = 8;
  mine.weight = weight_of(mine);
  const uint64_t to = shfl_from(call.plan.topk - 1, mine.to);
  Vector<kScalar> sum{};
  uint32_t first = 0;
#pragma unroll 1
  do {
    uint64_t rows[kAtOnce];
    uint4 vectors[kAtOnce];
    float weights[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) rows[i] = shfl_from(first + i, mine.from);
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i)
      vectors[i] = remote::load_vector_if(rows[i] && tile.has(0), rows[i] + tile.lane_offset());
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) weights[i] = shfl_from(first + i, mine.weight);
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) sum.add(weights[i], vectors[i]);
  } while ((first += kAtOnce) < call.plan.topk);
  if (tile.has(0)) *at<uint4>(to + tile.lane_offset()) = sum.narrow();
}

// The sums of the usual kernels.
template <Scalar kScalar>
struct PlainSums {
  static constexpr bool kHasOptions = false;

  template <bool kOutputs, bool kBiased = false>
  FERRO_DEVICE static void sum(const Call& call, uint32_t tile, Addend mine, uint32_t copied) {
    sum_tile<kScalar, kOutputs, kBiased>(call, ColumnTile(call, tile), mine, copied);
  }

  // Those of one addend's tile, on its way.
  FERRO_DEVICE static uint32_t bytes(const Call& call, uint32_t tile) {
    return ColumnTile(call, tile).bytes;
  }
};

// The sums of the kernel for calls that have `RowCounters`, or whose addends travel as FP8.
struct AnySums {
  static constexpr bool kHasOptions = true;
  static_assert(LL_TILE_BYTES == 2 * QUANTIZED_TILE);

  // The output's sums always take any biases.
  template <bool kOutputs, bool = false>
  static __device__ __noinline__ void sum(const Call& call, uint32_t tile, Addend mine,
                                          uint32_t copied) {
    constexpr Fp8Side kSide = kOutputs ? Fp8Side::Addends : Fp8Side::Sums;
    if (travels_as_fp8(call))
      return sum_with_fp8<kSide>(call, warp_memory<uint4>(), mine, {tile, tile + 1});
    with_scalar(call.scalar, [&](auto scalar) {
      PlainSums<decltype(scalar)::value>::template sum<kOutputs, kOutputs>(call, tile, mine,
                                                                           copied);
    });
  }

  FERRO_DEVICE static uint32_t bytes(const Call& call, uint32_t tile) {
    const uint32_t plain = ColumnTile(call, tile).bytes;
    return travels_as_fp8(call) ? plain / 2 + kVectorBytes : plain;
  }
};

}  // namespace ferro_ep
