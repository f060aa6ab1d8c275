// In a low-latency dispatch, the source rank writes each token to a cell, quantized if asked. It
// pushes a few tokens into cells of the ranks that they name. More it stages once in its own
// window, from where those ranks pull them.
#pragma once
#include "copy/scales.cuh"
#include "low_latency/lists.cuh"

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
    const uint32_t first = tile * kVectors * 32 + lane();
    const auto inside = [&](uint32_t v) {
      return (first + v * 32) * kVectorBytes < call.token_bytes;
    };
    uint64_t from = row_at(call.tokens, tokens.first, call.token_bytes) + first * kVectorBytes;
    const auto request = [&](auto load) {
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) load(v, inside(v), from + v * kWarpBytes);
      from += call.token_bytes;
    };
    // Where this lane's vector and scale go in a quantized cell. A scale is a word or a byte.
    const uint32_t row_bytes = field(call, FIELD_ROW_BYTES), index = tile * 32 + lane();
    const bool has_channels = index * kVectorBytes < row_bytes;
    const uint32_t block = index / Lane::kBlockLanes;
    uint32_t scale_mask = 0, scale_bytes = 0;
    if (kQuantizes && lane() % Lane::kBlockLanes == 0) {
      store_scale(call.quantize, block, div_ceil(row_bytes, FP8_BLOCK), kNone,
                  [&](auto mask) { scale_mask = mask, scale_bytes = sizeof mask; });
    }
    const uint32_t scale_offset = row_bytes + block * scale_bytes;

    GivenId id = pushed_id(tokens.first);
    cp_async_pipeline<kVectors, kQuantizes>(
        tokens.end - tokens.first, request, [&](uint4(&vectors)[kVectors]) {
          if constexpr (kQuantizes) {
#pragma unroll
            for (uint32_t v = 0; v < kVectors; ++v) {
              if (!has_channels) vectors[v] = {};
            }
            const Lane output(vectors, call.quantize);
            each_cell(tokens.first, id, [&](uint64_t cell) {
              if (has_channels)
                remote::store_vector(row_at(cell, index, kVectorBytes), output.bytes);
              if (scale_bytes == 4) remote::store(cell + scale_offset, output.scale);
              if (scale_bytes == 1)
                remote::store(cell + scale_offset, uint8_t(output.scale & scale_mask));
            });
          } else {
            each_cell(tokens.first, id, [&](uint64_t cell) {
#pragma unroll
              for (uint32_t v = 0; v < kVectors; ++v) {
                if (inside(v))
                  remote::store_vector(row_at(cell, first + v * 32, kVectorBytes), vectors[v]);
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
        each_cell(token, id, [&](uint64_t cell) {
          const uint64_t to = row_at(cell + field(call, FIELD_ROW_BYTES), i, sizeof zero);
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

  // The whole warp visits the address of each cell that must get the token.
  template <class Visit>
  FERRO_DEVICE void each_cell(uint32_t token, GivenId id, Visit visit) const {
    if (ballot(ctx.is_poisoned())) return;
    if (!call.ll_schedule.pushes) return visit(call.window + ctx.token_cell(token));
    const bool is_routed = id.value() < call.plan.experts;
    const Peer peer = ctx.peer(is_routed ? ExpertMap(call).owner(id.value()) : 0);
    const uint64_t lane_cell = peer.address(ctx.pushed_cell(call.rank, token));
#pragma unroll 1
    for (uint32_t lanes = ballot(is_routed && peer.is_mapped()); lanes;) {
      const uint64_t cell = shfl_from(lowest(lanes), lane_cell);
      lanes &= ballot(lane_cell != cell);
      visit(cell);
    }
  }
};

}  // namespace ferro_ep
