// In a low-latency dispatch, the source rank writes each token to a cell, quantized if asked. It
// pushes a few tokens into cells of the ranks that they name. More it stages once in its own
// window, from where those ranks pull them.
#pragma once
#include "copy/scales.cuh"
#include "low_latency/routing.cuh"

namespace ferro_ep {

// Sends tokens of `kScalar` as FP8 if it `kQuantizes`, and otherwise any bytes as they are.
template <bool kQuantizes, Scalar kScalar>
struct Staging {
  using Lane = Quantized<kScalar>;
  // Those of a tile, in each lane.
  static constexpr uint32_t kVectors = kQuantizes ? Lane::kVectors : LL_TILE_BYTES / kWarpBytes;
  static_assert(LL_QUANTIZED_TILE == 32 * Lane::kChannels);

  const Call& call;
  const LowLatencyCtx& ctx;

  FERRO_DEVICE void send(uint32_t tile, Range tokens) const {
    // A lane quantizes neighbouring vectors, but copies those that make whole lines with its warp.
    constexpr uint32_t kStep = kQuantizes ? 1 : 32;
    const uint32_t first = tile * kVectors * 32 + lane() * (kQuantizes ? kVectors : 1);
    // A quantized row is a multiple of 16 channels, so a lane's vectors are all inside or none is.
    const auto inside = [&](uint32_t v) {
      return (first + (kQuantizes ? 0 : v * kStep)) * kVectorBytes < call.token_bytes;
    };
    uint64_t from = row_at(call.tokens, tokens.first, call.token_bytes) + first * kVectorBytes;
    const auto request = [&](auto load) {
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) load(v, inside(v), from + v * kStep * kVectorBytes);
      from += call.token_bytes;
    };
    GivenId id = pushed_id(tokens.first);
    cp_async_pipeline<kVectors>(tokens.end - tokens.first, request, [&](uint4(&vectors)[kVectors]) {
      const uint64_t cell = lane_cell(tokens.first, id);
      if constexpr (kQuantizes) {
#pragma unroll
        for (uint32_t v = 0; v < kVectors; ++v) {
          if (!inside(v)) vectors[v] = {};
        }
        store_quantized(Lane(vectors, call.quantize), first / kVectors, inside(0), cell);
      } else {
        each_cell(cell, [&](uint64_t row) {
#pragma unroll
          for (uint32_t v = 0; v < kVectors; ++v) {
            if (inside(v))
              remote::store_vector(row_at(row, first + v * 32, kVectorBytes), vectors[v]);
          }
        });
      }
      if (++tokens.first < tokens.end && call.ll_schedule.pushes) id = pushed_id(tokens.first);
    });
  }

  // A token's scales follow its row directly.
  FERRO_DEVICE void send_scales(uint32_t token) const {
    const GivenId id = pushed_id(token);
    const Strided from = row_of(call.token_scales, token);
    with_unit(call.scale_unit, [&](auto zero) {
      using Unit = decltype(zero);
      const uint32_t count = field(call, FIELD_SCALE_BYTES) / sizeof zero;
      const auto unit = [&](uint32_t i) {
        return i < count ? *at<Unit>(from.address + i * from.stride) : zero;
      };
#pragma unroll 1
      for (uint32_t i = lane(); i - lane() < count; i += 64) {
        const Unit low = unit(i), high = unit(i + 32);
        each_cell(lane_cell(token, id), [&](uint64_t row) {
          const uint64_t to = row_at(row + field(call, FIELD_ROW_BYTES), i, sizeof zero);
          if (i < count) remote::store(to, low);
          if (i + 32 < count) remote::store(to + 32 * sizeof zero, high);
        });
      }
    });
  }

 private:
  // The id of this lane's slot, which only a push needs.
  FERRO_DEVICE GivenId pushed_id(uint32_t token) const {
    const uint32_t topk = call.plan.topk;
    return {call, token * topk + lane(), call.ll_schedule.pushes && lane() < topk};
  }

  // The address of a cell that must get the token, or 0. Several lanes may have the same.
  FERRO_DEVICE uint64_t lane_cell(uint32_t token, GivenId id) const {
    if (ballot(ctx.is_poisoned())) return 0;
    if (!call.ll_schedule.pushes) return call.window + ctx.token_cell(token);
    const bool is_routed = id.value() < call.plan.experts;
    const Peer peer = ctx.peer(is_routed ? ExpertMap(call).owner(id.value()) : 0);
    return is_routed && peer.is_mapped() ? peer.address(ctx.pushed_cell(call.rank, token)) : 0;
  }

  // The whole warp visits each of its lanes' cells once.
  template <class Visit>
  FERRO_DEVICE static void each_cell(uint64_t lane_cell, Visit visit) {
#pragma unroll 1
    for (uint32_t lanes = ballot(lane_cell); lanes;) {
      const uint64_t cell = shfl_from(lowest(lanes), lane_cell);
      visit(cell);
      lanes &= ballot(lane_cell != cell);
    }
  }

  // `index` counts the vectors of the quantized row.
  FERRO_DEVICE void store_quantized(const Lane& output, uint32_t index, bool inside,
                                    uint64_t cell) const {
    const uint32_t row_bytes = field(call, FIELD_ROW_BYTES),
                   blocks = div_ceil(row_bytes, FP8_BLOCK);
    const uint32_t block = index / Lane::kBlockLanes;
    uint32_t scale = 0, scale_bytes = 0;
    if (lane() % Lane::kBlockLanes == 0) {
      store_scale(call.quantize, block, blocks, output.scale,
                  [&](auto value) { scale = value, scale_bytes = sizeof value; });
    }
    const uint32_t scale_offset = ptx::opt_barrier(row_bytes + block * scale_bytes);
    each_cell(cell, [&](uint64_t row) {
      if (inside) remote::store_vector(row_at(row, index, kVectorBytes), output.bytes);
      if (scale_bytes == 4) remote::store(row + scale_offset, scale);
      if (scale_bytes == 1) remote::store(row + scale_offset, uint8_t(scale));
    });
  }
};

// Part of a token, in a warp's registers.
struct TokenFragment {
  static constexpr uint32_t kVectors = 14, kWords = 2;
  uint4 vectors[kVectors];
  uint32_t words[kWords];  // of scales

  FERRO_DEVICE static uint32_t count(const Call& call) {
    return max(div_ceil(field(call, FIELD_ROW_BYTES), kVectors * kWarpBytes),
               div_ceil(field(call, FIELD_SCALE_BYTES), kWords * kLineBytes));
  }

  // Fetches fragment `index` of the token in `holder`'s `cell`.
  FERRO_DEVICE void load(const Call& call, Peer holder, uint64_t cell, uint32_t index) {
    const uint64_t scales = cell + field(call, FIELD_ROW_BYTES);
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (inside(call, index, v)) vectors[v] = holder.get<uint4>(cell + start(index), v * 32);
    }
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      if (word(index, w) * 4 < field(call, FIELD_SCALE_BYTES))
        words[w] = holder.get<uint32_t>(scales, word(index, w));
    }
  }

  FERRO_DEVICE void store_vectors(const Call& call, uint32_t row, uint32_t index) const {
    uint4* to = at<uint4>(row_at(call.rows, row, field(call, FIELD_ROW_BYTES)) + start(index));
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (inside(call, index, v)) __stcs(to + v * 32, vectors[v]);
    }
  }

  FERRO_DEVICE void store_scales(const Call& call, uint64_t to, uint32_t index) const {
    if (call.scale_unit != 4) return store_narrow_scales(call, to, index, words[0], words[1]);
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      if (word(index, w) * 4 >= field(call, FIELD_SCALE_BYTES)) continue;
      *at<uint32_t>(to + word(index, w) * call.row_scales.column_stride) = words[w];
    }
  }

 private:
  static __device__ __noinline__ void store_narrow_scales(const Call& call, uint64_t to,
                                                          uint32_t index, uint32_t first,
                                                          uint32_t second) {
    const uint32_t pairs = call.scale_unit == 2;
#pragma unroll 1
    for (uint32_t i = 0; i < 4 * kWords; ++i) {
      const uint32_t byte = word(index, i / 4) * 4 + i % 4;
      if (byte >= field(call, FIELD_SCALE_BYTES)) break;
      *at<uint8_t>(to + (byte >> pairs) * call.row_scales.column_stride + (byte & pairs)) =
          (i < 4 ? first : second) >> i % 4 * 8;
    }
  }

  FERRO_DEVICE static uint32_t start(uint32_t index) {
    return (index * kVectors * 32 + lane()) * kVectorBytes;
  }
  FERRO_DEVICE static uint32_t word(uint32_t index, uint32_t w) {
    return (index * kWords + w) * 32 + lane();
  }

  FERRO_DEVICE static bool inside(const Call& call, uint32_t index, uint32_t vector) {
    return int32_t(vector * kWarpBytes) < int32_t(field(call, FIELD_ROW_BYTES) - start(index));
  }
};

}  // namespace ferro_ep
