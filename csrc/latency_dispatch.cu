// Dispatch in one kernel, routing included. A home stages each token once, quantised if asked, and
// sends its ids to all. Each receiver finds its own rows from the ids, and pulls each token once.
#include "bins.cuh"
#include "latency.cuh"
#include "scales.cuh"

constexpr uint32_t kIdsPerVector = kVectorBytes / sizeof(uint16_t);
constexpr uint16_t kNoExpert = 0xffff, kBadExpert = 0xfffe;

template <bool kBulk, bool kQuantizes>
struct LatencyDispatch {
  const Call& call;
  const Round& round;
  Slab<kBulk>& slab;
  uint64_t remote_bytes = 0;

  DEVICE uint32_t row_bytes() const { return term(call, TERM_ROW_BYTES); }
  DEVICE uint32_t scale_bytes() const { return term(call, TERM_SCALE_BYTES); }

  // Where a slot's id and weight stand in a box.
  DEVICE uint32_t box_index(uint32_t source, uint32_t token, uint32_t slot) const {
    return source * call.layout.boxes.slots + token * round_up(call.plan.topk, kIdsPerVector) + slot;
  }

  DEVICE uint16_t* ids_in(uint64_t window) const {
    return at<uint16_t>(round.box(window) + call.layout.boxes.ids);
  }

  DEVICE float* weights_in(uint64_t window) const {
    return at<float>(round.box(window) + call.layout.boxes.weights);
  }

  // ---- The send half ----

  DEVICE void send(uint32_t part) {
    const Range tokens = Range{0, call.greeting.tokens}.part(part, gridDim.x);
    round.greet(part, call.greeting);
    // The last warps take the ids, and the first ones the rows.
    const uint32_t per_warp = 32 / call.plan.topk;
#pragma unroll 1
    for (uint32_t first = tokens.first + (warps() - 1 - warp()) * per_warp; first < tokens.end;
         first += warps() * per_warp) {
      send_ids({first, min(tokens.end, first + per_warp)});
    }
    if constexpr (kQuantizes) {
      with_scalar(call.token_scalar, [&](auto scalar) { stage_quantized<decltype(scalar)::value>(part); });
    } else {
      stage_rows(part);
      if (scale_bytes()) with_unit(call.scale_unit, [&](auto unit) { stage_scales(tokens, unit); });
    }
  }

  DEVICE void send_ids(Range tokens) {
    const SlotLane position(call.plan.topk);
    const uint32_t token = tokens.first + position.token, index = token * call.plan.topk + position.slot;
    const bool inside = token < tokens.end;
    const int64_t id = inside ? expert_id(call, index) : -1;
    const float weight = inside ? slot_weight(call, index) : 0;
    const uint16_t code = id == -1 ? kNoExpert : uint64_t(id) < call.plan.experts ? id : kBadExpert;
#pragma unroll 1
    for (uint32_t i = 0; inside && i < call.ranks; ++i) {
      const uint64_t window = round.window(i + call.rank - (i + call.rank < call.ranks ? 0 : call.ranks));
      ids_in(window)[box_index(call.rank, token, position.slot)] = code;
      weights_in(window)[box_index(call.rank, token, position.slot)] = weight;
    }
    // Rows and entries are known only to the receivers: `IDS_OF_PLAN` completes such a plan.
    const Route route(Bins(call), id, position.token_lanes);
    const Slot slot{0, 0, weight, uint16_t(route.expert), uint8_t(route.rank), route.flags};
    if (inside) at<Slot>(call.plan.slots)[index] = slot;
  }

  // Cuts the tokens into steps of `kVectors` vectors a lane, and shares those among the grid's
  // warps. Calls `visit(token, index, inside, vectors)` with a lane's index in its token.
  template <uint32_t kVectors, class Visit>
  DEVICE void each_step(uint32_t part, Visit visit) const {
    constexpr uint32_t kInFlight = 8 / kVectors;
    const uint32_t token_lanes = call.token_bytes / (kVectors * kVectorBytes);
    const uint32_t token_steps = div_ceil(token_lanes, 32), steps = call.greeting.tokens * token_steps;
#pragma unroll 1
    for (uint32_t first = grid_warp(part); first < steps; first += kInFlight * grid_warps()) {
      uint4 vectors[kInFlight][kVectors] = {};
      const auto each = [&](auto action) {
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const uint32_t step = first + i * grid_warps();
          if (step >= steps) break;
          const uint32_t index = step % token_steps * 32 + lane();
          action(step / token_steps, index, index < token_lanes, vectors[i]);
        }
      };
      each([&](uint32_t token, uint32_t index, bool inside, uint4(&loaded)[kVectors]) {
        const uint4* row = at<uint4>(row_at(call.tokens, token, call.token_bytes));
#pragma unroll
        for (uint32_t v = 0; v < kVectors; ++v) {
          if (inside) loaded[v] = row[index * kVectors + v];
        }
      });
      each(visit);
    }
  }

  DEVICE void stage_rows(uint32_t part) const {
    each_step<1>(part, [&](uint32_t token, uint32_t index, bool inside, const uint4(&vectors)[1]) {
      if (inside) at<uint4>(round.token_slot(call.window, token))[index] = vectors[0];
    });
  }

  // A token's scales follow its row directly.
  template <class Unit>
  DEVICE void stage_scales(Range tokens, Unit) const {
#pragma unroll 1
    for (uint32_t token = tokens.first + warp(); token < tokens.end; token += warps()) {
      const Strided from = row_of(call.token_scales, token);
      Unit* to = at<Unit>(round.token_slot(call.window, token) + row_bytes());
      each_lane(scale_bytes() / sizeof(Unit),
                [&](uint32_t i) { to[i] = *at<Unit>(from.address + i * from.stride); });
    }
  }

  template <Scalar kScalar>
  DEVICE void stage_quantized(uint32_t part) const {
    using Lane = Quantized<kScalar>;
    each_step<Lane::kVectors>(part, [&](uint32_t token, uint32_t index, bool inside,
                                        const uint4(&vectors)[Lane::kVectors]) {
      const Lane output(vectors, call.quantize);
      uint8_t* row = at<uint8_t>(round.token_slot(call.window, token));
      if (inside) reinterpret_cast<uint4*>(row)[index] = output.bytes;
      if (lane() % Lane::kBlockLanes != 0) return;
      store_scale(row + row_bytes(), call.quantize, index / Lane::kBlockLanes,
                  div_ceil(row_bytes(), FP8_BLOCK), output.scale);
    });
  }

  // ---- The receive half ----
  //
  // All ranks' tokens, each rank padded to the longest, are shared among the warps in order. Every
  // block counts all their slots into tallies: one for the tokens before its own, one for each of
  // its warps, and one for those after. A tally has a bin for each local expert.

  DEVICE uint32_t* tally(uint32_t index) const {
    return reinterpret_cast<uint32_t*>(peer_table() + call.ranks) + index * call.plan.local_experts;
  }

  DEVICE uint32_t* totals() const { return tally(warps() + 1); }
  DEVICE uint32_t* first_rows() const { return tally(0); }

  DEVICE void prepare() {
    each_thread((warps() + 2) * call.plan.local_experts, [&](uint32_t bin) { tally(0)[bin] = 0; });
    if (threadIdx.x == 0) outcome() = {kNone, true};
  }

  struct Outcome {
    uint32_t first_bad_slot, proceeds;
  };

  DEVICE static Outcome& outcome() {
    __shared__ Outcome shared;
    return shared;
  }

  // A lane's slot among the tokens that arrive.
  struct Arrival {
    uint32_t source, token, local_expert;
    float weight;
  };

  DEVICE void receive() {
    uint32_t longest = 1;
    each_lane(call.ranks, [&](uint32_t rank) { longest = max(longest, peer_table()[rank].token_count); });
    longest = __reduce_max_sync(kAllLanes, longest);
    const uint32_t first_expert = Bins(call).first_expert(call.rank);
    const Range block = Range{0, call.ranks * longest}.part(blockIdx.x, gridDim.x);
    const Range own = block.part(warp(), warps());
    const SlotLane position(call.plan.topk);
    const uint32_t per_pass = 32 / call.plan.topk;
    const auto fetch = [&](uint32_t first) {
      const uint32_t place = first + position.token;
      Arrival mine{place / longest, place % longest, kNone, 0};
      if (position.token < per_pass && place < own.end && mine.token < peer_table()[mine.source].token_count) {
        const uint32_t index = box_index(mine.source, mine.token, position.slot);
        mine.local_expert = ids_in(call.window)[index];
        mine.weight = weights_in(call.window)[index];
      }
      return mine;
    };
    Arrival next = fetch(own.first);

    if (warp() == warps() - 1 && !round.judge().terms_agree()) outcome().proceeds = false;
    count(block, longest, first_expert);
    __syncthreads();
    if (warp() == 0 && outcome().proceeds) lay_out();
    __syncthreads();
    if (!outcome().proceeds) return;

#pragma unroll 1
    for (uint32_t first = own.first; first < own.end; first += per_pass) {
      Arrival mine = next;
      next = fetch(first + per_pass);
      mine.local_expert -= first_expert;
      pull(mine, position);
    }
    pad();
  }

  DEVICE void count(Range block, uint32_t longest, uint32_t first_expert) {
    constexpr uint32_t kInFlight = 3;
    const uint32_t topk = call.plan.topk, token_vectors = div_ceil(topk, kIdsPerVector);
    const uint32_t warp_tokens = max(div_ceil(block.end - block.first, warps()), 1u);
    const uint32_t places = call.ranks * longest;
#pragma unroll 1
    for (uint32_t slot = 0; slot < token_vectors * kIdsPerVector; slot += kIdsPerVector) {
#pragma unroll 1
      for (uint32_t first = threadIdx.x; first < places; first += kInFlight * blockDim.x) {
        uint4 vectors[kInFlight];
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const uint32_t place = first + i * blockDim.x, source = place / longest, token = place % longest;
          vectors[i] = {~0u, ~0u, ~0u, ~0u};
          if (place < places && token < peer_table()[source].token_count) {
            vectors[i] = *reinterpret_cast<uint4*>(ids_in(call.window) + box_index(source, token, slot));
          }
        }
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const uint32_t place = first + i * blockDim.x, own_token = place - call.rank * longest;
          if (place >= places) break;
          uint32_t* bins = tally(place < block.first ? 0
                                 : place < block.end ? 1 + (place - block.first) / warp_tokens
                                                     : warps() + 1);
          const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
          uint32_t bad = 0;
#pragma unroll
          for (uint32_t j = 0; j < kIdsPerVector; ++j) {
            const uint32_t id = slot + j < topk ? words[j / 2] >> j % 2 * 16 & 0xffff : kNoExpert;
            if (id - first_expert < call.plan.local_experts) atomicAdd(bins + id - first_expert, 1);
            bad |= (id == kBadExpert) << j;
          }
          if (bad && own_token < longest) {
            atomicMin(&outcome().first_bad_slot, own_token * topk + slot + lowest(bad));
          }
        }
      }
    }
  }

  // A warp leaves in each warp's tally what came before it, then the totals and the first rows.
  DEVICE void lay_out() {
    const PlanRef& plan = call.plan;
    const uint32_t experts = plan.local_experts;
    each_lane(experts, [&](uint32_t expert) {
      uint32_t before = 0;
#pragma unroll
      for (uint32_t index = 0; index < MAX_WARPS + 2; ++index) {
        if (index >= warps() + 2) break;
        uint32_t& count = tally(index)[expert];
        const uint32_t counted = count;
        count = index <= warps() ? before : before + counted;
        before += counted;
      }
    });
    const bool speaker = blockIdx.x == 0;
    const uint32_t rows = lay_out_experts(plan, experts, totals(), first_rows(), speaker);
    const uint32_t room = call.greeting.room_rows, overflow = rows - min(rows, room);
    if (overflow) outcome().proceeds = false;
    if (!speaker) return;

    record_outcome(call, round.epoch, rows, overflow);
    const uint32_t entries = sum_of(totals());
    if (lane() != 0) return;
    at<Source>(plan.sources)[call.ranks].first_entry = entries;
    if (overflow) report(call, round.epoch, FAULT_BUDGET, call.rank, rows, room);
    if (outcome().first_bad_slot != kNone) report_bad_slot(call, round.epoch, outcome().first_bad_slot);
  }

  DEVICE uint32_t sum_of(const uint32_t* bins) const {
    uint32_t sum = 0;
    each_lane(call.plan.local_experts, [&](uint32_t expert) { sum += bins[expert]; });
    return __reduce_add_sync(kAllLanes, sum);
  }

  // A warp places its next tokens, and pulls each of them once.
  DEVICE void pull(const Arrival& mine, const SlotLane& position) {
    const bool routed = mine.local_expert < call.plan.local_experts;
    const uint32_t lanes = lanes_where(routed), below = lanes_below(lane());
    if (!lanes) return;
    uint32_t* counts = tally(1 + warp());
    const uint32_t expert = routed ? mine.local_expert : 0;
    const uint32_t same = lanes_equal(lanes, expert, call.plan.local_experts);
    const uint32_t row = first_rows()[expert] + counts[expert] + __popc(same & below);
    const uint32_t index = sum_of(counts) + __popc(lanes & below);
    __syncwarp();
    if (routed && lane() == highest(same)) counts[expert] += __popc(same);

    const uint32_t group = lanes & position.token_lanes;
    const uint32_t leader = routed ? highest(group) : lane();
    if (routed) {
      const Entry entry{mine.token, row, mine.weight, 0, uint8_t(position.slot), group_flags(group)};
      record_entry(call, index, entry, mine.source);
      if (lane() == leader && mine.source != call.rank) remote_bytes += row_bytes() + scale_bytes();
    }
    const uint64_t from = routed ? round.token_slot(round.window(mine.source), mine.token) : 0;
    const uint32_t staged_bytes = round_up(row_bytes() + scale_bytes(), kVectorBytes);
    stream_rows(slab, from, leader, staged_bytes, ptx::evict_normal(), [&](const Piece& piece) {
      const uint32_t end = piece.start + piece.bytes;
      if (piece.start < row_bytes()) {
        const uint64_t to = piece.present ? row_at(call.rows, row, row_bytes()) + piece.start : 0;
        slab.store(to, piece.offset, min(end, row_bytes()) - piece.start, ptx::evict_first());
      }
      if (end <= row_bytes()) return;
      const Range scales{max(piece.start, row_bytes()), min(end, row_bytes() + scale_bytes())};
      const auto scatter = [&](auto unit) {
        Strided to = row_of(call.row_scales, row);
        to.address = piece.present ? to.address + (scales.first - row_bytes()) / sizeof unit * to.stride : 0;
        scatter_scales<decltype(unit)>(slab.data(0), piece.offset + scales.first - piece.start, to,
                                       (scales.end - scales.first) / sizeof unit);
      };
      with_unit(kQuantizes ? 4 : call.scale_unit, scatter);
    });
  }

  // Zeroes the weights between the experts, and the padding rows.
  DEVICE void pad() const {
    const PlanRef& plan = call.plan;
    if (plan.alignment == 1 && !plan.expert_capacity) return;
    const uint32_t helpers = max(grid_warps() / max(plan.local_experts, 1u), 1u);
#pragma unroll 1
    for (uint32_t job = grid_warps() - 1 - grid_warp(blockIdx.x); job < plan.local_experts * helpers;
         job += grid_warps()) {
      const uint32_t start = first_rows()[job / helpers], count = totals()[job / helpers];
      const uint32_t aligned = round_up(count, plan.alignment);
      const Range weights = Range{start + count, start + max(aligned, plan.expert_capacity)}.part(job % helpers, helpers);
      each_lane(weights.end - weights.first,
                [&](uint32_t i) { at<float>(plan.row_weights)[weights.first + i] = 0; });
      zero_rows(call, Range{start + count, start + aligned}.part(job % helpers, helpers));
    }
  }
};

SLAB_KERNELS(dispatch, run_round, LatencyDispatch, false)
SLAB_KERNELS(dispatch_quantized, run_round, LatencyDispatch, true)
