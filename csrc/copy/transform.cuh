// Copies that change the rows on their way.
#pragma once
#include "copy/in_place.cuh"
#include "copy/scales.cuh"

namespace ferro_ep {

// As `copy_rows` for the call's tokens, but each piece is quantized while it is in shared memory.
template <Scalar kScalar, bool kUseTma>
FERRO_DEVICE void quantize_rows(const Call& call, WarpSmem<kUseTma>& smem, uint64_t from,
                                uint32_t leader, uint64_t to, Strided scale, uint32_t bytes,
                                uint64_t policy, uint64_t load_policy = ptx::evict_normal()) {
  constexpr uint32_t kElementBytes = kVectorBytes / Vector<kScalar>::kSize;
  const Quantize format = call.quantize;
  const float global_scale = global_scale_of(call);
  stream_rows(smem, from, leader, bytes, load_policy, [&](const Piece& piece) {
    const uint32_t first = piece.start / kElementBytes, count = piece.bytes / kElementBytes;
    for (uint32_t lanes = piece.leaders; lanes; lanes &= lanes - 1) {
      uint8_t* values = smem.data(shfl_from(lowest(lanes), piece.offset));
      if (is_microscaled(format)) {
        microscale_in_place<kScalar>(values, count, format, global_scale);
      } else {
        to_fp8_in_place<kScalar>(values, count, format);
      }
    }
    smem.sync_before_copy();
    smem.store(piece.present && to ? to + value_bytes(format, first) : 0, piece.offset,
               value_bytes(format, count), policy);
    with_unit(call.scale_unit, [&](auto unit) {
      const uint64_t start =
          scale.address + scale_bytes(format, first) / sizeof unit * scale.stride;
      scatter_scales<decltype(unit)>(smem.data(0), piece.offset + value_bytes(format, count),
                                     {piece.present && scale.address ? start : 0, scale.stride},
                                     scale_bytes(format, count) / sizeof unit);
    });
  });
}

// As `copy_rows` into the call's rows, but times each lane's weight. Returns the dot product of the
// lane's input with its row of `Call::forward_rows`.
template <Scalar kScalar, bool kUseTma>
FERRO_DEVICE float weigh_rows(const Call& call, WarpSmem<kUseTma>& smem, uint64_t from,
                              uint32_t leader, uint64_t row, float own_weight) {
  constexpr uint32_t kInFlight = 7;
  float total = 0;
  stream_rows(
      smem, from, leader, field(call, FIELD_ROW_BYTES), kWithoutTma, [&](const Piece& piece) {
        for (uint32_t lanes = ballot(piece.present && row); lanes; lanes &= lanes - 1) {
          const uint32_t offset = shfl_from(lowest(lanes), piece.offset);
          const uint64_t to = shfl_from(lowest(lanes), row) + piece.start;
          const uint64_t forward = to - call.rows + call.forward_rows;
          const float weight = shfl_from(lowest(lanes), own_weight);
          float dot = 0;
          for (uint32_t i = lane() * kVectorBytes; i < piece.bytes; i += kInFlight * kWarpBytes) {
            uint4 loaded[kInFlight];
#pragma unroll
            for (uint32_t v = 0; v < kInFlight; ++v) {
              if (i + v * kWarpBytes < piece.bytes)
                loaded[v] = *at<uint4>(forward + i + v * kWarpBytes);
            }
#pragma unroll
            for (uint32_t v = 0; v < kInFlight; ++v) {
              const uint32_t byte = i + v * kWarpBytes;
              if (byte >= piece.bytes) break;
              auto gradient = Vector<kScalar>::widen(*smem.template data<uint4>(offset + byte));
              const auto value = Vector<kScalar>::widen(loaded[v]);
#pragma unroll
              for (uint32_t e = 0; e < Vector<kScalar>::kSize; ++e) {
                dot = __fmaf_rn(gradient.values[e], value.values[e], dot);
                gradient.values[e] = __fmul_rn(gradient.values[e], weight);
              }
              *at<uint4>(to + byte) = gradient.narrow();
            }
          }
#pragma unroll
          for (uint32_t distance = 16; distance; distance /= 2) {
            dot += __shfl_xor_sync(kAllLanes, dot, distance);
          }
          if (lane() == lowest(lanes)) total += dot;
        }
      });
  return total;
}

}  // namespace ferro_ep
