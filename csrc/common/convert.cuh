// Conversions between 16-byte vectors and FP32, and FP8 quantization.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/warp.cuh"
#include "kernel_args.h"

namespace ferro_ep {

// The elements of one 16-byte vector, in FP32.
template <Scalar kScalar>
struct Vector {
  static constexpr uint32_t kSize = kScalar == Scalar::F32 ? 4 : 8;
  float values[kSize];

  FERRO_DEVICE static Vector widen(uint4 packed) {
    const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
    Vector wide;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      if constexpr (kScalar == Scalar::F32) {
        wide.values[i] = __uint_as_float(words[i]);
      } else if constexpr (kScalar == Scalar::Bf16) {
        wide.values[2 * i] = __uint_as_float(words[i] << 16);
        wide.values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
      } else {
        const float2 pair = __half22float2(reinterpret_cast<const __half2&>(words[i]));
        wide.values[2 * i] = pair.x;
        wide.values[2 * i + 1] = pair.y;
      }
    }
    return wide;
  }

  FERRO_DEVICE uint4 narrow() const {
    uint32_t words[4];
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      if constexpr (kScalar == Scalar::F32) {
        words[i] = __float_as_uint(values[i]);
      } else if constexpr (kScalar == Scalar::Bf16) {
        const __nv_bfloat162 pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        words[i] = reinterpret_cast<const uint32_t&>(pair);
      } else {
        const __half2 pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        words[i] = reinterpret_cast<const uint32_t&>(pair);
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  FERRO_DEVICE void add(float weight, uint4 packed) {
    const Vector other = widen(packed);
#pragma unroll
    for (uint32_t i = 0; i < kSize; ++i) values[i] = __fmaf_rn(weight, other.values[i], values[i]);
  }
};

template <Scalar kScalar>
struct ScalarTag {
  static constexpr Scalar value = kScalar;
};

// Turns a run-time scalar into a compile-time one: calls `visit` with its tag.
template <class Visit>
FERRO_DEVICE void with_scalar(Scalar scalar, Visit visit) {
  switch (scalar) {
    case Scalar::Bf16:
      return visit(ScalarTag<Scalar::Bf16>{});
    case Scalar::F16:
      return visit(ScalarTag<Scalar::F16>{});
    case Scalar::F32:
      return visit(ScalarTag<Scalar::F32>{});
  }
}

// The scale of one block of channels, given their largest magnitude.
struct BlockScale {
  uint32_t stored;  // the bits of an f32, or an exponent
  float multiplier;

  FERRO_DEVICE BlockScale(Quantize format, float amax) {
    constexpr float kFp8Max = 448;
    stored = __float_as_uint(__fmul_rn(amax, 1 / kFp8Max));
    if (format == Quantize::F32) {
      multiplier = __fdiv_rn(kFp8Max, amax);
    } else {
      const uint32_t exponent = (stored + 0x7fffff) >> 23;
      stored = format == Quantize::Ue8m0 ? exponent : exponent << 23;
      multiplier = __uint_as_float((254 - min(exponent, 254u)) << 23);
    }
  }
};

// A lane's 16 channels as e4m3, and the scale of the block that it shares with its neighbours.
template <Scalar kScalar>
struct Quantized {
  static constexpr uint32_t kChannels = 16, kSize = Vector<kScalar>::kSize;
  static constexpr uint32_t kVectors = kChannels / kSize, kBlockLanes = FP8_BLOCK / kChannels;

  uint4 bytes;
  uint32_t scale;

  // The whole warp calls this. Lanes past the end of the row give zeros.
  FERRO_DEVICE Quantized(const uint4 (&input)[kVectors], Quantize format) {
    constexpr float kLeastAmax = 1e-4f;
    float values[kChannels], amax = kLeastAmax;
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      const auto wide = Vector<kScalar>::widen(input[v]);
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) {
        values[v * kSize + i] = wide.values[i];
        amax = fmaxf(amax, fabsf(wide.values[i]));
      }
    }
#pragma unroll
    for (uint32_t distance = kBlockLanes / 2; distance; distance /= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    const BlockScale block(format, amax);
    uint32_t words[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < kChannels; i += 2) {
      const float2 pair = {__fmul_rn(values[i], block.multiplier),
                           __fmul_rn(values[i + 1], block.multiplier)};
      words[i / 4] |= uint32_t(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3))
                      << i % 4 * 8;
    }
    bytes = {words[0], words[1], words[2], words[3]};
    scale = block.stored;
  }
};

// Gives `store` one of the scales of `blocks` blocks, as a word or a byte. Bytes are padded to a
// word with zeros.
template <class Store>
FERRO_DEVICE void store_scale(Quantize format, uint32_t block, uint32_t blocks, uint32_t scale,
                              Store store) {
  if (format != Quantize::Ue8m0) {
    if (block < blocks) store(scale);
  } else if (block < round_up(blocks, 4)) {
    store(uint8_t(block < blocks ? scale : 0));
  }
}

// A warp replaces `count` elements in shared memory by their e4m3 bytes, followed by their scales,
// and returns the words that the scales take. `count` is a multiple of 16.
template <Scalar kScalar>
FERRO_DEVICE uint32_t quantize_in_place(uint8_t* row, uint32_t count, Quantize format) {
  using Lane = Quantized<kScalar>;
  constexpr uint32_t kBlockLanes = Lane::kBlockLanes, kStepBlocks = 32 / kBlockLanes;
  static_assert(WARP_SMEM_BYTES / 2 / FP8_BLOCK <= 2 * 32, "a lane keeps two scales");
  uint4* vectors = reinterpret_cast<uint4*>(row);
  uint32_t kept[2] = {};

  for (uint32_t step = 0; step * 32 * Lane::kChannels < count; ++step) {
    const uint32_t index = step * 32 + lane();
    const bool inside = index * Lane::kChannels < count;
    uint4 input[Lane::kVectors];
#pragma unroll
    for (uint32_t v = 0; v < Lane::kVectors; ++v) {
      input[v] = inside ? vectors[index * Lane::kVectors + v] : uint4{};
    }
    const Lane output(input, format);
    if (step % kBlockLanes == lane() % kBlockLanes) {
      if (step < kBlockLanes) kept[0] = output.scale;
      kept[1] = output.scale;
    }
    __syncwarp();  // the output overlaps the input of other lanes
    if (inside) vectors[index] = output.bytes;
  }

  const uint32_t blocks = div_ceil(count, FP8_BLOCK);
#pragma unroll
  for (uint32_t i = 0; i < 2; ++i) {
    const uint32_t block = i * 32 + lane() % kBlockLanes * kStepBlocks + lane() / kBlockLanes;
    store_scale(format, block, blocks, kept[i], [&](auto scale) {
      reinterpret_cast<decltype(scale)*>(row + count)[block] = scale;
    });
  }
  __syncwarp();
  return format == Quantize::Ue8m0 ? div_ceil(blocks, 4) : blocks;
}

}  // namespace ferro_ep
