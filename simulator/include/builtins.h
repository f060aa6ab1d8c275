// Stands in for what nvcc gives every source file, as far as the kernels use it.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <bit>

#include "device.h"

#define __CUDA_ARCH__ 900
#define __device__
#define __global__ [[gnu::visibility("default")]]
#define __noinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// A module has no other thread-local data, so the scheduler can swap all of it with the block.
#define __shared__ static thread_local

#define threadIdx (::simulator::running->index)
#define blockIdx (::simulator::running->block_index)
#define blockDim (::simulator::running->block_size)
#define gridDim (::simulator::running->grid_size)

struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};

// ---- Arithmetic ----

auto min(auto a, auto b) -> decltype(a + b) { return a < b ? a : b; }
auto max(auto a, auto b) -> decltype(a + b) { return a < b ? b : a; }
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(uint32_t bits) { return std::countl_zero(bits); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline uint32_t __dp4a(uint32_t a, uint32_t b, uint32_t sum) {
  for (; a; a >>= 8, b >>= 8) sum += (a & 0xff) * (b & 0xff);
  return sum;
}
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }

// A GPU's arithmetic gives one NaN, whatever its operands.
inline float canonical(float value) { return value == value ? value : __uint_as_float(0x7fffffff); }
// The C library's gives NaN if one operand is a signalling NaN.
#define fmaxf(a, b) larger(a, b)
inline float larger(float a, float b) { return a < b || a != a ? b : a; }
inline float __fmul_rn(float a, float b) { return canonical(a * b); }
inline float __fdiv_rn(float a, float b) { return canonical(a / b); }
inline float __fmaf_rn(float a, float b, float c) { return canonical(fmaf(a, b, c)); }

// ---- Warps and blocks ----

inline void __syncwarp(uint32_t lanes = ~0u, CALLER) {
  meet(simulator::Collective::Sync, lanes, 0, site);
}
inline void __syncthreads(CALLER) { simulator::sync_block(false, site); }
inline bool __syncthreads_or(bool vote, CALLER) { return simulator::sync_block(vote, site); }
inline bool __syncthreads_and(bool vote, CALLER) { return !simulator::sync_block(!vote, site); }
// The scheduler decides how long a thread that polls sleeps.
inline void __nanosleep(uint32_t) {}

inline uint32_t __ballot_sync(uint32_t lanes, bool vote, CALLER) {
  return meet(simulator::Collective::Vote, lanes, vote, site).votes & lanes;
}
inline bool __all_sync(uint32_t lanes, bool vote, CALLER) {
  return !__ballot_sync(lanes, !vote, site);
}

template <class T>
T __shfl_sync(uint32_t lanes, T value, uint32_t source, CALLER) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = meet(simulator::Collective::Shuffle, lanes, bits, site).values[source % 32];
  memcpy(&value, &bits, sizeof value);
  return value;
}
auto __shfl_up_sync(uint32_t lanes, auto value, uint32_t distance, CALLER) {
  const uint32_t lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane < distance ? lane : lane - distance, site);
}
auto __shfl_xor_sync(uint32_t lanes, auto value, uint32_t flipped, CALLER) {
  return __shfl_sync(lanes, value, threadIdx.x ^ flipped, site);
}

inline uint32_t __match_any_sync(uint32_t lanes, uint32_t value, CALLER) {
  const auto& meeting = meet(simulator::Collective::Match, lanes, value, site);
  uint32_t equal = 0;
  for (uint32_t lane = 0; lane < 32; ++lane) equal |= (meeting.values[lane] == value) << lane;
  return equal & lanes;
}

uint32_t reduce(uint32_t lanes, uint32_t value, uint32_t result, auto fold, simulator::Site site) {
  const auto& meeting = meet(simulator::Collective::Reduce, lanes, value, site);
  for (; lanes; lanes &= lanes - 1) result = fold(result, meeting.values[__ffs(lanes) - 1]);
  return result;
}
inline uint32_t __reduce_add_sync(uint32_t lanes, uint32_t value, CALLER) {
  return reduce(lanes, value, 0, [](uint32_t a, uint32_t b) { return a + b; }, site);
}
inline uint32_t __reduce_min_sync(uint32_t lanes, uint32_t value, CALLER) {
  return reduce(lanes, value, ~0u, min<uint32_t, uint32_t>, site);
}
inline uint32_t __reduce_max_sync(uint32_t lanes, uint32_t value, CALLER) {
  return reduce(lanes, value, 0, max<uint32_t, uint32_t>, site);
}

// ---- This GPU's memory. One thread runs at a time, so any access is atomic. ----

template <class T>
T atomically(T* word, auto change) {
  simulator::interleave();
  const T before = *word;
  *word = change(before);
  return before;
}
auto atomicAdd(auto* word, auto more) {
  return atomically(word, [=](auto old) { return old + more; });
}
auto atomicOr(auto* word, auto bits) {
  return atomically(word, [=](auto old) { return old | bits; });
}
auto atomicMax(auto* word, auto value) {
  return atomically(word, [=](auto old) { return max(old, value); });
}
auto atomicExch(auto* word, auto value) {
  return atomically(word, [=](auto) { return value; });
}
inline uint32_t atomicInc(uint32_t* word, uint32_t last) {
  return atomically(word, [=](uint32_t old) { return old >= last ? 0 : old + 1; });
}

inline uint4 __ldca(const uint4* from) { return *from; }
inline void __stcs(uint4* to, uint4 value) { *to = value; }
inline void __stwb(uint4* to, uint4 value) { *to = value; }
