// Conversions between 16-byte vectors and FP32.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>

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

}  // namespace ferro_ep
