// Quantization, as `ScaleFormat` in src/api/arguments.rs defines it. Each lane of a warp holds 16
// consecutive channels, and lanes past the end of a row hold zeros.
#pragma once
#include <cuda_fp8.h>

#include "common/convert.cuh"

namespace ferro_ep {

constexpr uint32_t kLaneChannels = 16;
constexpr float kE4m3Max = 448;

static_assert(QUANTIZED_TILE == 32 * kLaneChannels);

// The vectors that a lane's channels take before they are quantized.
template <Scalar kScalar>
constexpr uint32_t kLaneVectors = kLaneChannels / Vector<kScalar>::kSize;

FERRO_DEVICE bool is_microscaled(Quantize format) {
  return format == Quantize::Mxfp8 || format == Quantize::Nvfp4;
}

// The bytes that so many channels take once they are quantized.
FERRO_DEVICE uint32_t value_bytes(Quantize format, uint32_t channels) {
  return format == Quantize::Nvfp4 ? channels / 2 : channels;
}

// The same for their scales.
FERRO_DEVICE uint32_t scale_bytes(Quantize format, uint32_t channels) {
  if (format == Quantize::Nvfp4) return channels / NVFP4_BLOCK;
  if (format == Quantize::Mxfp8) return div_ceil(channels, MXFP8_BLOCK);
  return 4 * div_ceil(channels, format == Quantize::Ue8m0 ? 4 * FP8_BLOCK : FP8_BLOCK);
}

FERRO_DEVICE uint16_t to_e4m3(float2 pair) {
  return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
}

FERRO_DEVICE float2 from_e4m3(uint16_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
}

// To nearest and saturating. A NaN gives 6, since e2m1 has none.
FERRO_DEVICE uint32_t to_e2m1(float value) {
  // Its last place is worth e2m1's one subnormal, so adding it rounds to that.
  constexpr float kSubnormalRounder = 1 << 22;
  const uint32_t bits = min(__float_as_uint(value) & 0x7fffffff, __float_as_uint(6.f));
  const uint32_t normal = ((bits + 0x1fffff + (bits >> 22 & 1)) >> 22) - (126 << 1);
  const uint32_t subnormal = __float_as_uint(__uint_as_float(bits) + kSubnormalRounder);
  return __float_as_uint(value) >> 31 << 3 |
         ((bits < __float_as_uint(1.f) ? subnormal : normal) & 7);
}

struct LaneChannels {
  float values[kLaneChannels];

  template <Scalar kScalar>
  FERRO_DEVICE static LaneChannels widen(const uint4 (&input)[kLaneVectors<kScalar>]) {
    constexpr uint32_t kSize = Vector<kScalar>::kSize;
    LaneChannels channels;
#pragma unroll
    for (uint32_t v = 0; v < kLaneVectors<kScalar>; ++v) {
      const auto wide = Vector<kScalar>::widen(input[v]);
#pragma unroll
      for (uint32_t i = 0; i < kSize; ++i) channels.values[v * kSize + i] = wide.values[i];
    }
    return channels;
  }

  FERRO_DEVICE uint4 as_e4m3(float multiplier) const {
    uint32_t words[4] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLaneChannels; i += 2) {
      const float2 pair = {__fmul_rn(values[i], multiplier), __fmul_rn(values[i + 1], multiplier)};
      words[i / 4] |= uint32_t(to_e4m3(pair)) << i % 4 * 8;
    }
    return {words[0], words[1], words[2], words[3]};
  }

  // In the first two words.
  FERRO_DEVICE uint4 as_e2m1(float multiplier) const {
    uint32_t words[2] = {};
#pragma unroll
    for (uint32_t i = 0; i < kLaneChannels; ++i)
      words[i / 8] |= to_e2m1(__fmul_rn(values[i], multiplier)) << i % 8 * 4;
    return {words[0], words[1], 0, 0};
  }
};

// A lane's channels as e4m3, and the scale of the block of 128 that it shares with its neighbours.
struct Fp8 {
  static constexpr uint32_t kBlockLanes = FP8_BLOCK / kLaneChannels;

  uint4 bytes;
  uint32_t scale;  // the bits of an f32, or an exponent

  // The whole warp calls this.
  FERRO_DEVICE Fp8(const LaneChannels& channels, Quantize format) {
    constexpr float kLeastAmax = 1e-4f;
    float amax = kLeastAmax, multiplier;
#pragma unroll
    for (const float value : channels.values) amax = fmaxf(amax, fabsf(value));
#pragma unroll
    for (uint32_t distance = kBlockLanes / 2; distance; distance /= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    }
    scale = __float_as_uint(__fmul_rn(amax, 1 / kE4m3Max));
    if (format == Quantize::F32) {
      multiplier = __fdiv_rn(kE4m3Max, amax);
    } else {
      const uint32_t exponent = (scale + 0x7fffff) >> 23;
      scale = format == Quantize::Ue8m0 ? exponent : exponent << 23;
      multiplier = __uint_as_float((254 - min(exponent, 254u)) << 23);
    }
    bytes = channels.as_e4m3(multiplier);
  }
};

// Gives `store` one of the `Fp8` scales of `blocks` blocks, as a word or a byte. Bytes are padded
// to a word with zeros.
template <class Store>
FERRO_DEVICE void store_scale(Quantize format, uint32_t block, uint32_t blocks, uint32_t scale,
                              Store store) {
  if (format != Quantize::Ue8m0) {
    if (block < blocks) store(scale);
  } else if (block < round_up(blocks, 4)) {
    store(uint8_t(block < blocks ? scale : 0));
  }
}

// A lane's channels as MXFP8 or NVFP4, and the scale of their block.
struct Microscaled {
  uint4 bytes;  // NVFP4 takes the first two words
  uint8_t scale;

  // The whole warp calls this.
  FERRO_DEVICE Microscaled(const LaneChannels& channels, Quantize format, float global_scale) {
    constexpr uint32_t kInfinity = 0x7f800000;
    uint32_t amax = 0;  // as bits, by which a NaN is the largest
#pragma unroll
    for (const float value : channels.values) amax = max(amax, __float_as_uint(value) & 0x7fffffff);

    if (format == Quantize::Nvfp4) {
      constexpr float kLeastScale = 1.f / 64;
      const float tensor_scale = __fdiv_rn(1, global_scale);
      const float exact = __fdiv_rn(__fdiv_rn(__uint_as_float(amax), 6), tensor_scale);
      scale = to_e4m3({exact < kLeastScale ? kLeastScale : exact, 0});
      bytes = channels.as_e2m1(__fdiv_rn(__fdiv_rn(1, tensor_scale), from_e4m3(scale).x));
      return;
    }
    amax = max(amax, __shfl_xor_sync(kAllLanes, amax, 1));
    // 448 is 1.75 times 2^8, so the sum carries into the exponent if the mantissa is larger.
    scale = max((amax + 0x1fffff) >> 23, 8u) - 8;
    float multiplier = scale ? __uint_as_float((254 - scale) << 23) : 1;
    if (amax == kInfinity) scale = 254, multiplier = 0x1p-127f;
    if (amax > kInfinity) scale = 255, multiplier = __uint_as_float(amax);
    bytes = channels.as_e4m3(multiplier);
  }

  // Which of a row's scales the lane with channels `16 * index` and up stores, or `kNone`.
  FERRO_DEVICE static uint32_t stored_scale(Quantize format, uint32_t index) {
    return format == Quantize::Nvfp4 ? index : index % 2 ? kNone : index / 2;
  }
};

FERRO_DEVICE float global_scale_of(const Call& call) {
  return __uint_as_float(
      ptx::load_word_if(call.global_scale, call.global_scale, __float_as_uint(1)));
}

}  // namespace ferro_ep
