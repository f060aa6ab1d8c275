// The sums on both ends of an FP8 combine, whose rows have a type of two bytes. On its way a row is
// its e4m3 bytes, and then four f32 scales for each tile.
#pragma once
#include "common/quantize.cuh"
#include "copy/prefetch.cuh"
#include "copy/rows.cuh"

namespace ferro_ep {

FERRO_DEVICE bool travels_as_fp8(const Call& call) { return field(call, FIELD_SCALE_BYTES); }
FERRO_DEVICE uint32_t fp8_channels(const Call& call) { return field(call, FIELD_ROW_BYTES) / 2; }

FERRO_DEVICE uint32_t fp8_row_bytes(const Call& call) {
  return fp8_channels(call) + field(call, FIELD_SCALE_BYTES);
}

FERRO_DEVICE Range fp8_tiles(const Call& call) {
  return {0, div_ceil(fp8_channels(call), QUANTIZED_TILE)};
}

// Which side of a sum is FP8. The sums from FP8 are the call's outputs, and begin with its biases.
enum class Fp8Side { Sums, Addends };

template <Scalar kScalar, Fp8Side kSide>
class Fp8Sum {
 public:
  FERRO_DEVICE Fp8Sum(const Call& call, Addend mine)
      : call_(call), mine_(mine), addends_(ballot(mine.from)), leaders_(ballot(mine.to)) {}

  FERRO_DEVICE void run(uint4* memory, Range tiles) {
    if (!leaders_) return;
    // A token's last slot may add nothing, and yet it ends the sum.
    const uint32_t lanes = (addends_ | leaders_) & lanes_through(highest(leaders_));
    Turn requested{tiles.first, lanes}, used = requested;
    bool begins = true;
    cp_async_pipeline<kVectors, kSide == Fp8Side::Sums>(
        memory, (tiles.end - tiles.first) * __popc(lanes),
        [&](auto load) {
          request(requested, load);
          requested.advance(lanes);
        },
        [&](uint4(&vectors)[kVectors]) {
          if (begins) begin(used);
          if (addends_ >> used.lane() & 1) add(used, vectors);
          if ((begins = leaders_ >> used.lane() & 1)) store(used);
          used.advance(lanes);
        });
  }

 private:
  static constexpr uint32_t kVectors = 2, kSize = Vector<kScalar>::kSize;
  static_assert(kLaneVectors<kScalar> == kVectors);

  // One tile of one lane's row. All lanes have their turn before the next tile.
  struct Turn {
    uint32_t tile, lanes_left;

    FERRO_DEVICE uint32_t lane() const { return lowest(lanes_left); }
    FERRO_DEVICE void advance(uint32_t lanes) {
      if (!(lanes_left &= lanes_left - 1)) ++tile, lanes_left = lanes;
    }
  };

  FERRO_DEVICE static uint32_t channel(Turn turn) {
    return turn.tile * QUANTIZED_TILE + lane() * kLaneChannels;
  }
  FERRO_DEVICE bool is_inside(Turn turn) const { return channel(turn) < fp8_channels(call_); }
  FERRO_DEVICE uint32_t scales_offset(Turn turn) const {
    return fp8_channels(call_) + turn.tile * kVectorBytes;
  }

  template <class Load>
  FERRO_DEVICE void request(Turn turn, Load load) const {
    const uint64_t row = shfl_from(turn.lane(), mine_.from);
    if constexpr (kSide == Fp8Side::Sums) {
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        const uint32_t offset = (turn.tile * kVectors + v) * kWarpBytes + lane() * kVectorBytes;
        load(v, row && offset < field(call_, FIELD_ROW_BYTES), row + offset);
      }
    } else {
      load(0, row && is_inside(turn), row + channel(turn));
      load(1, row, row + scales_offset(turn));
    }
  }

  FERRO_DEVICE void begin(Turn turn) {
    sums_[0] = sums_[1] = {};
    if (kSide == Fp8Side::Sums || !call_.biases[0]) return;
    const uint64_t offset = shfl_from(lowest(leaders_ & turn.lanes_left), mine_.to) - call_.tokens;
#pragma unroll 1
    for (uint32_t i = 0; i < 2 && call_.biases[i] && is_inside(turn); ++i) {
      const uint4* bias = at<uint4>(call_.biases[i] + offset + 2 * channel(turn));
      sums_[0].add(1, bias[0]);
      sums_[1].add(1, bias[1]);
    }
  }

  FERRO_DEVICE void add(Turn turn, const uint4 (&vectors)[kVectors]) {
    const float weight = shfl_from(turn.lane(), mine_.weight);
    if (!is_inside(turn)) return;
    if constexpr (kSide == Fp8Side::Sums) {
      sums_[0].add(weight, vectors[0]);
      sums_[1].add(weight, vectors[1]);
    } else {
      const uint32_t words[] = {vectors[0].x, vectors[0].y, vectors[0].z, vectors[0].w};
      const uint32_t block = lane() / Fp8::kBlockLanes;
      const uint4 scales = vectors[1];
      const float scale = __uint_as_float(block < 2 ? (block == 0 ? scales.x : scales.y)
                                                    : (block == 2 ? scales.z : scales.w));
#pragma unroll
      for (uint32_t i = 0; i < kLaneChannels; i += 2) {
        const float2 pair = from_e4m3(words[i / 4] >> i % 4 * 8);
        float* sums = sums_[i / kSize].values + i % kSize;
        sums[0] = __fmaf_rn(weight, __fmul_rn(pair.x, scale), sums[0]);
        sums[1] = __fmaf_rn(weight, __fmul_rn(pair.y, scale), sums[1]);
      }
    }
  }

  FERRO_DEVICE void store(Turn turn) const {
    const uint64_t to = shfl_from(turn.lane(), mine_.to);
    if constexpr (kSide == Fp8Side::Sums) {
      const Fp8 output(bit_cast<LaneChannels>(sums_), Quantize::F32);
      if (is_inside(turn)) remote::store_vector(to + channel(turn), output.bytes);
      if (lane() % Fp8::kBlockLanes == 0)
        remote::store(row_at(to + scales_offset(turn), lane() / Fp8::kBlockLanes, 4), output.scale);
    } else if (is_inside(turn)) {
      uint4* output = at<uint4>(to + 2 * channel(turn));
      output[0] = sums_[0].narrow();
      output[1] = sums_[1].narrow();
    }
  }

  const Call& call_;
  const Addend mine_;
  const uint32_t addends_, leaders_;
  Vector<kScalar> sums_[kVectors];
};

// As `sum_rows`, for some `tiles`. It prefetches into the warp's `memory`.
template <Fp8Side kSide>
FERRO_DEVICE void sum_with_fp8(const Call& call, uint4* memory, Addend mine, Range tiles) {
  if (call.scalar == Scalar::Bf16) {
    Fp8Sum<Scalar::Bf16, kSide>(call, mine).run(memory, tiles);
  } else {
    Fp8Sum<Scalar::F16, kSide>(call, mine).run(memory, tiles);
  }
}

}  // namespace ferro_ep
