// How a worker of a low-latency dispatch copies a token from a cell to its rows.
#pragma once
#include "comm/peer.cuh"

namespace ferro_ep {

// Part of a token, in a warp's registers.
class TokenFragment {
 public:
  FERRO_DEVICE static uint32_t count(const Call& call) {
    return max(div_ceil(field(call, FIELD_ROW_BYTES), kVectors * kWarpBytes),
               div_ceil(field(call, FIELD_SCALE_BYTES), kWords * kLineBytes));
  }

  // Fetches fragment `index` of the token in that `cell`.
  FERRO_DEVICE TokenFragment(const Call& call, uint64_t cell, uint32_t index)
      : call_(call),
        start_((index * kVectors * 32 + lane()) * kVectorBytes),
        word_(index * kWords * 32 + lane()) {
    const uint64_t from = ptx::opt_barrier(cell + start_);
    const int32_t left = bytes_left();
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (int32_t(v * kWarpBytes) < left) vectors_[v] = remote::load_vector(from, v * 32);
    }
    const uint64_t scales = row_at(cell + field(call_, FIELD_ROW_BYTES), word_, 4);
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      if (has_word(w)) words_[w] = remote::load<uint32_t>(scales + w * kLineBytes);
    }
  }

  FERRO_DEVICE void store_vectors(uint32_t row) const {
    uint4* to = at<uint4>(row_at(call_.rows, row, field(call_, FIELD_ROW_BYTES)) + start_);
    const int32_t left = bytes_left();
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (int32_t(v * kWarpBytes) < left) __stcs(to + v * 32, vectors_[v]);
    }
  }

  FERRO_DEVICE void store_scales(uint64_t to) const {
    if (call_.scale_unit != 4) {
      const NarrowScales row{to, call_.row_scales.column_stride, call_.scale_unit,
                             field(call_, FIELD_SCALE_BYTES)};
      if (has_word(0)) store_narrow_scales(row, word_, words_[0], words_[1]);
      return;
    }
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      if (has_word(w))
        *at<uint32_t>(to + (word_ + w * 32) * call_.row_scales.column_stride) = words_[w];
    }
  }

 private:
  static constexpr uint32_t kVectors = 14, kWords = 2;

  // A row of scales whose units are one or two bytes.
  struct NarrowScales {
    uint64_t address, stride;
    uint32_t unit, bytes;
  };

  static __device__ __noinline__ void store_narrow_scales(NarrowScales row, uint32_t word,
                                                          uint32_t first, uint32_t second) {
    const uint32_t pairs = row.unit == 2;
#pragma unroll 1
    for (uint32_t i = 0; i < 4 * kWords; ++i) {
      const uint32_t byte = (word + i / 4 * 32) * 4 + i % 4;
      if (byte >= row.bytes) break;
      *at<uint8_t>(row.address + (byte >> pairs) * row.stride + (byte & pairs)) =
          (i < 4 ? first : second) >> i % 4 * 8;
    }
  }

  // Without the barrier, the compiler would keep the loads' predicates for the stores, in three
  // times the instructions that it takes to compare again.
  FERRO_DEVICE int32_t bytes_left() const {
    return ptx::opt_barrier(field(call_, FIELD_ROW_BYTES) - start_);
  }

  FERRO_DEVICE bool has_word(uint32_t w) const {
    return (word_ + w * 32) * 4 < field(call_, FIELD_SCALE_BYTES);
  }

  const Call& call_;
  const uint32_t start_, word_;  // this lane's first byte of the row, and word of the scales
  uint4 vectors_[kVectors];
  uint32_t words_[kWords];
};

}  // namespace ferro_ep
