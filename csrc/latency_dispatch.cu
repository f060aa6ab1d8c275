// Dispatch in one kernel, routing included. Each receiver finds its own rows from all ranks' ids,
// and pulls each token once from its home's box.
//
// All ranks' tokens, each rank padded to the longest, are shared among the warps in order. Every
// block counts all their slots into tallies: one for the tokens before its own, one for each of
// its warps, and one for those after. A tally has a bin for each local expert.
#include "latency_staging.cuh"

// A lane's slot among the tokens that arrive.
struct Arrival {
  uint32_t source, token, expert;
  float weight;
};

template <Scalar kScalar>
class LatencyDispatch {
 public:
  DEVICE LatencyDispatch(const Call& call, const Round& round)
      : call_(call), round_(round), routing_{round} {}

  uint64_t remote_bytes = 0;

  DEVICE const Greeting& greeting() const { return call_.greeting; }
  DEVICE void send(uint32_t part) const { Staging<kScalar>{call_, round_}.send(part); }

  DEVICE void prepare() {
    each_thread((warps() + 2) * call_.plan.local_experts, [&](uint32_t bin) { tally(0)[bin] = 0; });
    if (threadIdx.x == 0) first_bad_slot() = kNone;
    first_expert_ = Bins(call_).first_expert(call_.rank);
    if (call_.halves & HALF_SEND) Staging<kScalar>{call_, round_}.record_slots();
  }

  DEVICE void fail() const {
    if (round_.speaks()) record_no_rows(call_);
  }

  DEVICE void receive() {
    longest_ = 1;
    each_lane(call_.ranks,
              [&](uint32_t rank) { longest_ = max(longest_, round_.token_counts()[rank]); });
    longest_ = __reduce_max_sync(kAllLanes, longest_);
    const Range block = small_part({0, call_.ranks * longest_}, blockIdx.x, gridDim.x);
    Range own = small_part(block, warp(), warps());
    Arrival mine = fetch(own);
    const bool agreed = !round_.signals() || round_.judge().verdict() == Verdict::Proceed;
    count(block);

    // The first token is on its way while the block works out where it goes.
    Parcel parcel;
    uint32_t lanes = lanes_where(is_routed(mine));
    bool loaded = lanes;
    if (loaded) parcel.load(call_, staged(mine, lowest(lanes)), 0);
    if (!__syncthreads_and(agreed)) return fail();
    const bool pads = call_.plan.alignment != 1;
    if ((own.first == own.end && !round_.speaks() && !pads) || !lay_out()) return;

#pragma unroll 1
    while (own.first < own.end) {
      own.first += 32 >> routing_.shift;
      const Arrival next = fetch(own);
      const uint32_t row = place(mine, lanes);
#pragma unroll 1
      while (lanes) {
        const uint32_t first = lowest(lanes), group = lanes & routing_.token_lanes(first);
#pragma unroll 1
        for (uint32_t index = 0; index < Parcel::count(call_); ++index, loaded = false) {
          if (!loaded) parcel.load(call_, staged(mine, first), index);
#pragma unroll 1
          for (uint32_t rest = group; rest; rest &= rest - 1) {
            parcel.store(call_, from_lane(lowest(rest), row), index);
          }
        }
        if (lane() == first && mine.source != call_.rank) {
          remote_bytes += term(call_, TERM_ROW_BYTES) + term(call_, TERM_SCALE_BYTES);
        }
        lanes ^= group;
      }
      mine = next;
      lanes = lanes_where(is_routed(mine));
    }
    if (pads) pad();
  }

 private:
  // The conveyors are idle by now, and lend their memory.
  DEVICE uint32_t* tally(uint32_t index) const {
    return reinterpret_cast<uint32_t*>(dynamic_shared()) + index * call_.plan.local_experts;
  }

  // Each warp has its own copy of these.
  DEVICE uint32_t* totals() const { return tally(warps() + 2 + 2 * warp()); }
  DEVICE uint32_t* next_rows() const { return totals() + call_.plan.local_experts; }

  DEVICE static uint32_t& first_bad_slot() {
    __shared__ uint32_t index;
    return index;
  }

  DEVICE bool is_routed(const Arrival& mine) const {
    return mine.expert - first_expert_ < call_.plan.local_experts;
  }

  // Where the token of one lane lies.
  DEVICE uint64_t staged(const Arrival& mine, uint32_t one_lane) const {
    return round_.token_slot(round_.window(from_lane(one_lane, mine.source)),
                             from_lane(one_lane, mine.token));
  }

  // The slots of as many of `places` as the warp holds.
  DEVICE Arrival fetch(Range places) const {
    Arrival mine{0, 0, kNoExpert, 0};
    const uint32_t place = places.first + (lane() >> routing_.shift);
    if (place >= places.end) return mine;
    mine.source = small_div(place, longest_);
    mine.token = place - mine.source * longest_;
    if (mine.token < round_.token_counts()[mine.source]) {
      const uint32_t index = routing_.index(mine.source, mine.token) + routing_.slot();
      mine.expert = routing_.ids(call_.window)[index];
      mine.weight = routing_.weights(call_.window)[index];
    }
    return mine;
  }

  DEVICE void count(Range block) const {
    const uint32_t warp_tokens = small_div(block.end - block.first + warps() - 1, warps());
    const uint32_t slots = call_.ranks * longest_ << routing_.shift;
    // With few tokens, the warps that have their own to fetch count none.
    const uint32_t counter =
        threadIdx.x + (threadIdx.x < blockDim.x / 2 ? blockDim.x / 2 : -(blockDim.x / 2));
#pragma unroll 1
    for (uint32_t first = counter * kIdsPerVector; first < slots;
         first += blockDim.x * kIdsPerVector) {
      const uint32_t place = first >> routing_.shift, slot = first & lanes_below(routing_.shift);
      const uint32_t source = small_div(place, longest_), token = place - source * longest_;
      if (token >= round_.token_counts()[source]) continue;
      const uint16_t* ids = routing_.ids(call_.window) + routing_.index(source, token) + slot;
      const uint4 vector = *reinterpret_cast<const uint4*>(ids);
      uint32_t* bins = tally(place < block.first ? 0
                             : place < block.end ? 1 + small_div(place - block.first, warp_tokens)
                                                 : warps() + 1);
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (uint32_t i = 0; i < kIdsPerVector; ++i) {
        const uint32_t expert = (words[i / 2] >> i % 2 * 16 & 0xffff) - first_expert_;
        if (expert < call_.plan.local_experts) atomicAdd(bins + expert, 1);
      }
      if ((vector.x | vector.y | vector.z | vector.w) & kBadExpert * 0x10001 &&
          source == call_.rank) {
        uint32_t bad = 0;
#pragma unroll 1
        while (ids[bad] != kBadExpert) ++bad;
        atomicMin(&first_bad_slot(), token * call_.plan.topk + slot + bad);
      }
    }
  }

  // A warp finds its first row for each expert and its first entry, and says whether all rows fit.
  DEVICE bool lay_out() {
    const PlanRef& plan = call_.plan;
    uint32_t entries = 0;
    next_entry_ = 0;
    each_lane(plan.local_experts, [&](uint32_t expert) {
      uint32_t before = 0, total = 0;
#pragma unroll
      for (uint32_t index = 0; index < MAX_WARPS + 2; ++index) {
        total += index < warps() + 2 ? tally(index)[expert] : 0;
        if (index <= warp()) before = total;
      }
      next_rows()[expert] = before;
      totals()[expert] = total;
      next_entry_ += before;
      entries += total;
    });
    next_entry_ = __reduce_add_sync(kAllLanes, next_entry_);
    const uint32_t rows =
        lay_out_experts(plan, plan.local_experts, totals(), next_rows(), round_.speaks());
    const uint32_t room = call_.greeting.room_rows, overflow = rows - min(rows, room);
    if (round_.speaks()) {
      record_outcome(call_, round_.epoch, rows, overflow);
      entries = __reduce_add_sync(kAllLanes, entries);
      if (lane() == 0) {
        at<Source>(plan.sources)[call_.ranks].first_entry = entries;
        if (overflow) report(call_, round_.epoch, FAULT_BUDGET, call_.rank, rows, room);
        if (first_bad_slot() != kNone) report_bad_slot(call_, round_.epoch, first_bad_slot());
      }
    }
    __syncwarp();
    return !overflow;
  }

  // A warp gives each of `lanes` its row, and records its entry.
  DEVICE uint32_t place(const Arrival& mine, uint32_t lanes) {
    const uint32_t expert = is_routed(mine) ? mine.expert - first_expert_ : 0,
                   below = lanes_below(lane());
    const uint32_t same = lanes_equal(lanes, expert, call_.plan.local_experts);
    const uint32_t row = next_rows()[expert] + __popc(same & below);
    __syncwarp();
    if (is_routed(mine)) {
      if (lane() == highest(same)) next_rows()[expert] = row + 1;
      const uint8_t flags = group_flags(lanes & routing_.token_lanes(lane()));
      const Entry entry{mine.token, row, mine.weight, uint16_t(expert), uint8_t(routing_.slot()),
                        flags};
      record_entry(call_, next_entry_ + __popc(lanes & below), entry, mine.source);
    }
    next_entry_ += __popc(lanes);
    __syncwarp();
    return row;
  }

  // Zeroes the padding rows and their weights.
  DEVICE void pad() const {
    const PlanRef& plan = call_.plan;
    uint32_t* first_rows = next_rows();
    each_lane(plan.local_experts, [&](uint32_t expert) { first_rows[expert] = 0; });
    lay_out_experts(plan, plan.local_experts, totals(), first_rows, false);
    __syncwarp();
    const uint32_t helpers = max(small_div(grid_warps(), max(plan.local_experts, 1u)), 1u);
    const Share share(grid_warps() - 1 - grid_warp(blockIdx.x), plan.local_experts, helpers);
    share.each_strip([&](uint32_t expert) {
      const uint32_t start = first_rows[expert], count = totals()[expert];
      const Range rows =
          Range{start + count, start + aligned_count(plan, count)}.part(share.run.first, helpers);
      each_lane(rows.end - rows.first,
                [&](uint32_t i) { at<float>(plan.row_weights)[rows.first + i] = 0; });
      zero_rows(call_, rows);
    });
  }

  const Call& call_;
  const Round round_;
  const BoxedRouting routing_;
  uint32_t first_expert_, longest_, next_entry_;
};

ROUND_KERNEL(dispatch, LatencyDispatch<SCALAR_U8>)
ROUND_KERNEL(quantize_bf16, LatencyDispatch<SCALAR_BF16>)
ROUND_KERNEL(quantize_f16, LatencyDispatch<SCALAR_F16>)
ROUND_KERNEL(quantize_f32, LatencyDispatch<SCALAR_F32>)
