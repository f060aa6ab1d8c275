// In a low-latency dispatch, the source rank writes each token to a cell, quantized if asked. It
// pushes a few tokens into cells of the ranks that they name. More it stages once in its own
// window, from where those ranks pull them.
#pragma once
#include "common/quantize.cuh"
#include "copy/scales.cuh"
#include "low_latency/lists.cuh"

namespace ferro_ep {

// How tokens travel: as they are, or as one of the two types of common/quantize.cuh.
enum class Encoding { Bytes, Fp8, Microscaled };

struct Staging {
  const Call& call;
  const LowLatencyCtx& ctx;

  struct Token {
    uint32_t number;
    GivenId id;  // see `pushed_id`
  };

  FERRO_DEVICE void send_bytes(uint32_t tile, Range tokens) const {
    constexpr uint32_t kVectors = LL_TILE_BYTES / kWarpBytes;
    each_token<kVectors, false>(tile, tokens, [&](uint4(&vectors)[kVectors], Token token) {
      each_cell(token, [&](uint64_t cell) {
#pragma unroll
        for (uint32_t v = 0; v < kVectors; ++v) {
          const uint32_t offset = vector_offset<kVectors>(tile, v);
          if (offset < call.token_bytes) remote::store_vector(cell + offset, vectors[v]);
        }
      });
    });
  }

  template <Scalar kScalar>
  FERRO_DEVICE void send_fp8(uint32_t tile, Range tokens) const {
    // Where this lane's vector and scale go in a cell. A scale is a word or a byte.
    const uint32_t row_bytes = field(call, FIELD_ROW_BYTES), index = tile * 32 + lane();
    const uint32_t block = index / Fp8::kBlockLanes;
    uint32_t scale_mask = 0, scale_size = 0;
    if (lane() % Fp8::kBlockLanes == 0) {
      store_scale(call.quantize, block, div_ceil(row_bytes, FP8_BLOCK), kNone,
                  [&](auto mask) { scale_mask = mask, scale_size = sizeof mask; });
    }
    const uint32_t scale_offset = row_bytes + block * scale_size;
    each_token_widened<kScalar>(tile, tokens, [&](LaneChannels input, bool is_inside, Token token) {
      const Fp8 output(input, call.quantize);
      each_cell(token, [&](uint64_t cell) {
        if (is_inside) remote::store_vector(row_at(cell, index, kVectorBytes), output.bytes);
        if (scale_size == 4) remote::store(cell + scale_offset, output.scale);
        if (scale_size == 1) remote::store(cell + scale_offset, uint8_t(output.scale & scale_mask));
      });
    });
  }

  template <Scalar kScalar>
  FERRO_DEVICE void send_microscaled(uint32_t tile, Range tokens) const {
    const uint32_t index = tile * 32 + lane();
    const uint32_t scale = Microscaled::stored_scale(call.quantize, index);
    const float global_scale = global_scale_of(call);
    each_token_widened<kScalar>(tile, tokens, [&](LaneChannels input, bool is_inside, Token token) {
      const Microscaled output(input, call.quantize, global_scale);
      each_cell(token, [&](uint64_t cell) {
        if (!is_inside) return;
        if (call.quantize == Quantize::Nvfp4) {
          remote::store(row_at(cell, index, sizeof(uint2)), uint2{output.bytes.x, output.bytes.y});
        } else {
          remote::store_vector(row_at(cell, index, kVectorBytes), output.bytes);
        }
        if (scale != kNone)
          remote::store(cell + field(call, FIELD_ROW_BYTES) + scale, output.scale);
      });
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
        each_cell({token, id}, [&](uint64_t cell) {
          const uint64_t to = row_at(cell + field(call, FIELD_ROW_BYTES), i, sizeof zero);
          if (i < count) remote::store(to, low);
          if (i + 32 < count) remote::store(to + 32 * sizeof zero, high);
        });
      }
    });
  }

 private:
  // Where a lane loads its vector `v` of a tile, if each lane loads `kVectors`.
  template <uint32_t kVectors>
  FERRO_DEVICE static uint32_t vector_offset(uint32_t tile, uint32_t v) {
    return (tile * kVectors + v) * kWarpBytes + lane() * kVectorBytes;
  }

  // Calls `use(vectors, token)` with one tile of each token.
  template <uint32_t kVectors, bool kNeighbours, class Use>
  FERRO_DEVICE void each_token(uint32_t tile, Range tokens, Use use) const {
    uint64_t from = row_at(call.tokens, tokens.first, call.token_bytes);
    const auto request = [&](auto load) {
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        const uint32_t offset = vector_offset<kVectors>(tile, v);
        load(v, offset < call.token_bytes, from + offset);
      }
      from += call.token_bytes;
    };
    GivenId id = pushed_id(tokens.first);
    cp_async_pipeline<kVectors, kNeighbours>(
        warp_memory<uint4>(), tokens.end - tokens.first, request, [&](uint4(&vectors)[kVectors]) {
          use(vectors, Token{tokens.first, id});
          if (++tokens.first < tokens.end && call.ll_schedule.pushes) id = pushed_id(tokens.first);
        });
  }

  // The same with `use(channels, is_inside, token)`.
  template <Scalar kScalar, class Use>
  FERRO_DEVICE void each_token_widened(uint32_t tile, Range tokens, Use use) const {
    constexpr uint32_t kVectors = kLaneVectors<kScalar>;
    const bool is_inside = (tile * 32 + lane()) * kVectors * kVectorBytes < call.token_bytes;
    each_token<kVectors, true>(tile, tokens, [&](uint4(&vectors)[kVectors], Token token) {
      use(LaneChannels::widen<kScalar>(vectors), is_inside, token);
    });
  }

  // The id of this lane's slot, which only a push needs.
  FERRO_DEVICE GivenId pushed_id(uint32_t token) const {
    const uint32_t topk = call.plan.topk;
    return {call, token * topk + lane(), call.ll_schedule.pushes && lane() < topk};
  }

  // The whole warp visits the address of each cell that must get the token.
  template <class Visit>
  FERRO_DEVICE void each_cell(Token token, Visit visit) const {
    const auto [number, id] = token;
    if (ballot(ctx.is_poisoned())) return;
    if (!call.ll_schedule.pushes) return visit(call.window + ctx.token_cell(number));
    const bool is_routed = id.value() < call.plan.experts;
    const Peer peer = ctx.peer(is_routed ? ExpertMap(call).owner(id.value()) : 0);
    const uint64_t lane_cell = peer.address(ctx.pushed_cell(call.rank, number));
#pragma unroll 1
    for (uint32_t lanes = ballot(is_routed && peer.is_mapped()); lanes;) {
      const uint64_t cell = shfl_from(lowest(lanes), lane_cell);
      lanes &= ballot(lane_cell != cell);
      visit(cell);
    }
  }
};

}  // namespace ferro_ep
