// Lanes, warps and ranges, and the loops that share work among them.
#pragma once
#include <stddef.h>

#include "common/ptx.cuh"

namespace ferro_ep {

constexpr uint32_t kNone = ~0u;
constexpr uint32_t kVectorBytes = 16;
constexpr uint32_t kLineBytes = 128;
constexpr uint32_t kWarpBytes = 32 * kVectorBytes;

FERRO_DEVICE uint32_t lane() { return threadIdx.x % 32; }
FERRO_DEVICE uint32_t warp() { return threadIdx.x / 32; }
FERRO_DEVICE uint32_t warps() { return blockDim.x / 32; }
FERRO_DEVICE uint32_t grid_thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
FERRO_DEVICE uint32_t grid_threads() { return gridDim.x * blockDim.x; }
FERRO_DEVICE uint32_t lanes_below(uint32_t index) { return (1u << index) - 1; }
FERRO_DEVICE uint32_t lanes_through(uint32_t index) { return (2u << index) - 1; }
FERRO_DEVICE uint32_t lowest(uint32_t lanes) { return __ffs(lanes) - 1; }
FERRO_DEVICE uint32_t highest(uint32_t lanes) { return 31 - __clz(lanes); }
FERRO_DEVICE bool is_among(uint32_t lanes) { return lanes >> lane() & 1; }
FERRO_DEVICE uint32_t ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }

// Consecutive lanes form groups, and `leaders` has the last lane of each. Returns the lanes of this
// lane's group. The lanes after the last leader form one more group.
FERRO_DEVICE uint32_t group_of(uint32_t leaders) {
  const uint32_t earlier = leaders & lanes_below(lane()), later = leaders ^ earlier;
  return (later ^ (later - 1)) & ~(earlier ? lanes_through(highest(earlier)) : 0);
}

template <class T>
FERRO_DEVICE T shfl_from(uint32_t index, T value) {
  return __shfl_sync(kAllLanes, value, index);
}

// Sums over the lanes up to this one, in each group of `width` lanes. That is a power of two.
FERRO_DEVICE uint32_t inclusive_sum(uint32_t value, uint32_t width = 32) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    if (distance == width) break;
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if ((lane() & (width - 1)) >= distance) value += earlier;
  }
  return value;
}

FERRO_DEVICE uint32_t div_ceil(uint32_t value, uint32_t by) { return (value + by - 1) / by; }
FERRO_DEVICE uint32_t round_up(uint32_t value, uint32_t to) { return div_ceil(value, to) * to; }

// A quarter of the instructions of `/`, and exact for dividends below 2^21.
FERRO_DEVICE uint32_t small_div(uint32_t value, uint32_t by) {
  return (value + 0.5f) * ptx::reciprocal(by);
}

struct Range {
  uint32_t first, end;

  // Piece `index`, when the range is cut into pieces of `size`.
  FERRO_DEVICE Range step(uint32_t index, uint32_t size) const {
    return {min(end, first + index * size), min(end, first + (index + 1) * size)};
  }

  // Piece `index`, when the range is cut into `parts` pieces.
  FERRO_DEVICE Range part(uint32_t index, uint32_t parts) const {
    return step(index, div_ceil(end - first, parts));
  }
};

// The block's threads, or the warp's lanes, share the indices below `count`. These loops mostly
// run once, so unrolling them would only add code to fetch.
template <class Visit>
FERRO_DEVICE void each_thread(uint32_t count, Visit visit) {
#pragma unroll 1
  for (uint32_t index = threadIdx.x; index < count; index += blockDim.x) visit(index);
}

template <class Visit>
FERRO_DEVICE void each_lane(uint32_t count, Visit visit) {
#pragma unroll 1
  for (uint32_t index = lane(); index < count; index += 32) visit(index);
}

FERRO_DEVICE uint64_t row_at(uint64_t base, uint32_t row, uint64_t bytes) {
  return base + row * bytes;
}

template <class To, class From>
FERRO_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// One 16-byte load, even of a structure that the compiler would load field by field.
template <class T>
FERRO_DEVICE T load_vector(const T* from) {
  return bit_cast<T>(__ldca(reinterpret_cast<const uint4*>(from)));
}

// Likewise one store, of element `index` of the array at `to`.
template <class T>
FERRO_DEVICE void store_vector(uint64_t to, uint32_t index, const T& value) {
  ptx::store_vector(row_at(to, index, sizeof value), bit_cast<uint4>(value));
}

}  // namespace ferro_ep
