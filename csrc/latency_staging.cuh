// The send half of the latency protocol's dispatch. A home stages each token once in its own box,
// quantised if asked, and sends its ids and weights to all.
#pragma once
#include "bins.cuh"
#include "conveyor.cuh"
#include "latency.cuh"
#include "scales.cuh"

constexpr uint32_t kIdsPerVector = kVectorBytes / sizeof(uint16_t);
constexpr uint32_t kNoExpert = 0x7fff, kBadExpert = 0x8000;

// The ids and weights in a box. A token's slots are padded to `1 << shift`, a whole number of
// vectors, and the padding names no expert. A warp has a lane for each padded slot.
struct BoxedRouting {
  const Round round;
  const uint32_t shift = highest(2 * max(round.call.plan.topk, kIdsPerVector) - 1);

  DEVICE uint32_t index(uint32_t source, uint32_t token) const {
    return source * round.call.layout.boxes.slots + (token << shift);
  }

  DEVICE uint16_t* ids(uint64_t window) const {
    return at<uint16_t>(round.box(window) + round.call.layout.boxes.ids);
  }

  DEVICE float* weights(uint64_t window) const {
    return at<float>(round.box(window) + round.call.layout.boxes.weights);
  }

  DEVICE uint32_t slot() const { return lane() & lanes_below(shift); }

  DEVICE uint32_t token_lanes(uint32_t one_lane) const {
    return lanes_through(lanes_below(shift)) << (one_lane >> shift << shift);
  }
};

// Stages tokens of `kScalar` as FP8, or any bytes as they are if that is `SCALAR_U8`.
template <Scalar kScalar>
struct Staging {
  static constexpr bool kQuantizes = kScalar != SCALAR_U8;
  static constexpr uint32_t kVectors = Quantized<kScalar>::kVectors;  // of a strip, in each lane

  const Call& call;
  const Round round;
  const BoxedRouting routing{round};

  // The first warps take the rows, and the last ones the ids.
  DEVICE void send(uint32_t part) const {
    const uint32_t worker = grid_warp(part), tokens = call.greeting.tokens;
    const Share rows(worker, div_ceil(call.token_bytes, kVectors * kWarpBytes), tokens);
    const Share ids(grid_warps() - 1 - worker, div_ceil(tokens << routing.shift, 32), call.ranks);
    ids.each_strip([&](uint32_t strip) { send_ids(strip * 32 + lane(), ids.run); });
    rows.each_strip([&](uint32_t strip) { stage(strip, rows.run); });
    if (!kQuantizes && term(call, TERM_SCALE_BYTES) && !round.spent) {
      with_unit(call.scale_unit, [&](auto unit) { stage_scales(worker, unit); });
    }
  }

  // Rows and entries are known only to the receivers: `IDS_OF_PLAN` completes such a plan.
  DEVICE void record_slots() const {
    // The first warps poll, and the last one signals.
    const uint32_t worker = (warp() + warps() / 2) % warps() * gridDim.x + blockIdx.x;
    const uint32_t tokens = call.greeting.tokens;
#pragma unroll 1
    for (uint32_t first = worker * 32; first < tokens << routing.shift; first += grid_threads()) {
      const Choice choice = choice_at(first + lane());
      const Route route(Bins(call), choice.id, routing.token_lanes(lane()));
      if (choice.index == kNone) continue;
      at<Slot>(call.plan.slots)[choice.index] = {
          0, 0, choice.weight, uint16_t(route.expert), uint8_t(route.rank), route.flags};
    }
  }

 private:
  struct Choice {
    uint32_t index;  // among the caller's slots, or `kNone` for padding
    int64_t id;
    float weight;
  };

  DEVICE Choice choice_at(uint32_t padded) const {
    const uint32_t token = padded >> routing.shift, index = token * call.plan.topk + routing.slot();
    if (token >= call.greeting.tokens || routing.slot() >= call.plan.topk) return {kNone, -1, 0};
    return {index, given_expert_id(call, index), given_weight(call, index)};
  }

  DEVICE void send_ids(uint32_t padded, Range ranks) const {
    const Choice choice = choice_at(padded);
    const uint32_t to = routing.index(call.rank, 0) + padded;
#pragma unroll 1
    for (uint32_t i = call.rank + ranks.first; i < call.rank + ranks.end; ++i) {
      const uint64_t window = round.window(i < call.ranks ? i : i - call.ranks);
      if (padded >= call.greeting.tokens << routing.shift || round.spent || !window) continue;
      const bool valid = uint64_t(choice.id) < call.plan.experts;
      routing.ids(window)[to] = valid ? choice.id : choice.id == -1 ? kNoExpert : kBadExpert;
      routing.weights(window)[to] = choice.weight;
    }
  }

  DEVICE void stage(uint32_t strip, Range tokens) const {
    // A lane quantises neighbouring vectors, but copies those that make whole lines with its warp.
    constexpr uint32_t kStep = kQuantizes ? 1 : 32;
    const uint32_t first = strip * kVectors * 32 + lane() * (kQuantizes ? kVectors : 1);
    const auto inside = [&](uint32_t v) {
      return (first + v * kStep) * kVectorBytes < call.token_bytes;
    };
    uint32_t unloaded = tokens.first;
    const auto next = [&](auto load) {
      const uint64_t from = row_at(call.tokens, unloaded, call.token_bytes) + first * kVectorBytes;
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        load(v, unloaded < tokens.end && inside(v), from + v * kStep * kVectorBytes);
      }
      ++unloaded;
    };
    Conveyor<kVectors> conveyor(next);
    if (round.spent) return ptx::await_async_loads();

#pragma unroll 1
    for (uint32_t token = tokens.first; token < tokens.end; ++token) {
      uint4 vectors[kVectors];
      conveyor.take(vectors, next);
      uint4* row = at<uint4>(round.token_slot(call.window, token));
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        if (!inside(v)) vectors[v] = {};
        if (!kQuantizes && inside(v)) row[first + v * kStep] = vectors[v];
      }
      if constexpr (kQuantizes) {
        using Lane = Quantized<kScalar>;
        const Lane output(vectors, call.quantize);
        const uint32_t index = first / kVectors, row_bytes = term(call, TERM_ROW_BYTES);
        if (inside(0)) row[index] = output.bytes;
        if (lane() % Lane::kBlockLanes != 0) continue;
        store_scale(reinterpret_cast<uint8_t*>(row) + row_bytes, call.quantize,
                    index / Lane::kBlockLanes, div_ceil(row_bytes, FP8_BLOCK), output.scale);
      }
    }
  }

  // A token's scales follow its row directly.
  template <class Unit>
  DEVICE void stage_scales(uint32_t worker, Unit) const {
#pragma unroll 1
    for (uint32_t token = worker; token < call.greeting.tokens; token += grid_warps()) {
      const Strided from = row_of(call.token_scales, token);
      Unit* to = at<Unit>(round.token_slot(call.window, token) + term(call, TERM_ROW_BYTES));
      each_lane(term(call, TERM_SCALE_BYTES) / sizeof(Unit),
                [&](uint32_t i) { to[i] = *at<Unit>(from.address + i * from.stride); });
    }
  }
};

// Part of a staged token, in a warp's registers.
struct Parcel {
  static constexpr uint32_t kVectors = 16, kWords = 2;
  uint4 vectors[kVectors];
  uint32_t words[kWords];  // of scales

  DEVICE static uint32_t count(const Call& call) {
    return max(div_ceil(term(call, TERM_ROW_BYTES), kVectors * kWarpBytes),
               div_ceil(term(call, TERM_SCALE_BYTES), kWords * kLineBytes));
  }

  DEVICE void load(const Call& call, uint64_t staged, uint32_t index) {
    const uint32_t* scales = at<uint32_t>(staged + term(call, TERM_ROW_BYTES));
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      if (inside(call, index, v)) vectors[v] = at<uint4>(staged + start(index))[v * 32];
    }
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      if (word(index, w) * 4 < term(call, TERM_SCALE_BYTES)) words[w] = scales[word(index, w)];
    }
  }

  DEVICE void store(const Call& call, uint32_t row, uint32_t index) const {
    const uint64_t to = row_at(call.rows, row, term(call, TERM_ROW_BYTES)) + start(index);
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) {
      ptx::store_vector_if(inside(call, index, v), to + v * kWarpBytes, vectors[v],
                           ptx::evict_first());
    }
    const uint32_t scale_bytes = term(call, TERM_SCALE_BYTES);
    const Strided scales = row_of(call.row_scales, row);
#pragma unroll
    for (uint32_t w = 0; w < kWords; ++w) {
      const uint32_t first = word(index, w) * 4, pairs = call.scale_unit == 2;
      if (first >= scale_bytes) break;
      if (call.scale_unit == 4) {
        *at<uint32_t>(scales.address + word(index, w) * scales.stride) = words[w];
        continue;
      }
#pragma unroll 1
      for (uint32_t byte = first; byte < min(first + 4, scale_bytes); ++byte) {
        *at<uint8_t>(scales.address + (byte >> pairs) * scales.stride + (byte & pairs)) =
            words[w] >> byte % 4 * 8;
      }
    }
  }

 private:
  DEVICE static uint32_t start(uint32_t index) {
    return (index * kVectors * 32 + lane()) * kVectorBytes;
  }
  DEVICE static uint32_t word(uint32_t index, uint32_t w) {
    return (index * kWords + w) * 32 + lane();
  }

  DEVICE static bool inside(const Call& call, uint32_t index, uint32_t vector) {
    return int32_t(vector * kWarpBytes) < int32_t(term(call, TERM_ROW_BYTES) - start(index));
  }
};
