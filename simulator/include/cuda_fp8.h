// Stands in for the toolkit's header.
#pragma once
#include <cuda_fp16.h>

enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3 };

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t,
                                         __nv_fp8_interpretation_t) {
  const auto narrow = [](float value) -> uint32_t {
    if (value != value) return 0x7f;
    const float magnitude = min(fabsf(value), 448.f);
    // The values of e4m3 are 2^(exponent - 3) apart, and those below 2^-6 as far as the next ones.
    const int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, -6);
    const int steps = nearbyintf(magnitude * __uint_as_float((127 + 3 - exponent) << 23));
    return __float_as_uint(value) >> 31 << 7 | ((exponent + 6) * 8 + steps);
  };
  return narrow(pair.x) | narrow(pair.y) << 8;
}

inline __half2 __nv_cvt_fp8x2_to_halfraw2(uint16_t pair, __nv_fp8_interpretation_t) {
  const auto widen = [](uint32_t code) {
    if ((code & 0x7f) == 0x7f) return __uint_as_float(0x7fffffff);
    // In an f32 these bits are worth 2^-120 times as much, if they are subnormal too.
    return __uint_as_float((code & 0x80) << 24 | (code & 0x7f) << 20) * 0x1p120f;
  };
  return __floats2half2_rn(widen(pair & 0xff), widen(pair >> 8));
}
