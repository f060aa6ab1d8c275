// A warp replaces `count` elements in shared memory by their quantized bytes, followed by their
// scales. `count` is a multiple of 16. The scales wait in registers until all elements are read.
#pragma once
#include "common/quantize.cuh"

namespace ferro_ep {

// Calls `visit(step, channels, is_inside)` for each tile. The visitor may overwrite all that has
// been read.
template <Scalar kScalar, class Visit>
FERRO_DEVICE void each_tile_in_place(const uint8_t* row, uint32_t count, Visit visit) {
  constexpr uint32_t kVectors = kLaneVectors<kScalar>;
  for (uint32_t step = 0; step * QUANTIZED_TILE < count; ++step) {
    const uint32_t index = step * 32 + lane();
    const bool is_inside = index * kLaneChannels < count;
    uint4 input[kVectors];
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v)
      input[v] = is_inside ? reinterpret_cast<const uint4*>(row)[index * kVectors + v] : uint4{};
    __syncwarp();
    visit(step, LaneChannels::widen<kScalar>(input), is_inside);
  }
}

template <Scalar kScalar>
FERRO_DEVICE void to_fp8_in_place(uint8_t* row, uint32_t count, Quantize format) {
  constexpr uint32_t kBlockLanes = Fp8::kBlockLanes, kStepBlocks = 32 / kBlockLanes;
  static_assert(WARP_SMEM_BYTES / 2 / FP8_BLOCK <= 2 * 32, "a lane keeps two scales");
  uint32_t kept[2] = {};
  each_tile_in_place<kScalar>(row, count, [&](uint32_t step, LaneChannels input, bool is_inside) {
    const Fp8 output(input, format);
    if (step % kBlockLanes == lane() % kBlockLanes) {
      if (step < kBlockLanes) kept[0] = output.scale;
      kept[1] = output.scale;
    }
    if (is_inside) reinterpret_cast<uint4*>(row)[step * 32 + lane()] = output.bytes;
  });

#pragma unroll
  for (uint32_t i = 0; i < 2; ++i) {
    const uint32_t block = i * 32 + lane() % kBlockLanes * kStepBlocks + lane() / kBlockLanes;
    store_scale(format, block, div_ceil(count, FP8_BLOCK), kept[i], [&](auto scale) {
      reinterpret_cast<decltype(scale)*>(row + count)[block] = scale;
    });
  }
}

template <Scalar kScalar>
FERRO_DEVICE void microscale_in_place(uint8_t* row, uint32_t count, Quantize format,
                                      float global_scale) {
  static_assert(WARP_SMEM_BYTES / 2 / QUANTIZED_TILE <= 16, "a lane keeps 16 scales");
  uint64_t first_scales = 0, last_scales = 0;
  each_tile_in_place<kScalar>(row, count, [&](uint32_t step, LaneChannels input, bool is_inside) {
    const Microscaled output(input, format, global_scale);
    const uint64_t scale = uint64_t(output.scale) << step % 8 * 8;
    first_scales |= step < 8 ? scale : 0;
    last_scales |= step < 8 ? 0 : scale;
    if (is_inside && format == Quantize::Nvfp4) {
      reinterpret_cast<uint2*>(row)[step * 32 + lane()] = {output.bytes.x, output.bytes.y};
    } else if (is_inside) {
      reinterpret_cast<uint4*>(row)[step * 32 + lane()] = output.bytes;
    }
  });

  each_lane(count / kLaneChannels, [&](uint32_t index) {
    const uint32_t step = index / 32, scale = Microscaled::stored_scale(format, index);
    if (scale != kNone)
      row[value_bytes(format, count) + scale] =
          (step < 8 ? first_scales : last_scales) >> step % 8 * 8;
  });
}

}  // namespace ferro_ep
