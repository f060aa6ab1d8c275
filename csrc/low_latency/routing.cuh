// Routing in the low-latency protocol. The source rank sends each receiver a list of the slots that
// name it, numbered within their experts, and the counts of that list. The receiver then finds a
// slot's row by a sum over the ranks' counts.
#pragma once
#include "low_latency/context.cuh"
#include "routing/expert_map.cuh"
#include "routing/ids.cuh"
#include "routing/plan.cuh"

namespace ferro_ep {

// One slot in a list. Group g starts at g * topk, so that it is found without a search.
struct alignas(16) ListedSlot {
  uint32_t token : LL_TOKEN_BITS;
  uint32_t is_pushed : 1;
  uint32_t entry : 31 - LL_TOKEN_BITS;  // among those of the list
  uint32_t ordinal;                     // among its expert's slots in the list
  float weight;
  uint16_t expert;  // local
  uint8_t slot, flags;
};

static_assert(sizeof(ListedSlot) == sizeof(RecvEntry) && MAX_TOPK << 2 * LL_TOKEN_BITS <= 1u << 31);

// The columns of a list's counts. The last is followed by those of the other local experts.
enum CountColumn : uint32_t { kGroups, kEntries, kFirstExpert };

// The offset, in a receiver's window, of the list that `source` sends it.
FERRO_DEVICE uint32_t list_offset(const LowLatencyCtx& ctx, uint32_t source) {
  const LowLatencyLayout& ll_buffers = ctx.call.layout.ll_buffers;
  return ctx.in_buffer(ll_buffers.lists + source * ll_buffers.slots * sizeof(ListedSlot));
}

// An expert id of either width, read without a branch so that several loads can be in flight.
class GivenId {
 public:
  FERRO_DEVICE GivenId(const Call& call, uint32_t index, bool exists) {
    const uint32_t wide = call.ids_kind == IdsKind::I64;
    const uint64_t address = call.ids + (index * 4 << wide);
    low_ = ptx::load_word_if(exists, address, kNone);
    high_ = ptx::load_word_if(exists && wide, address + 4, 0);
  }

  // `kNone` if it needs more than 32 bits.
  FERRO_DEVICE uint32_t value() const { return high_ ? kNone : low_; }

 private:
  uint32_t low_, high_;
};

// A worker writes what a range of tokens adds to one receiver's list, and records those slots in
// this rank's plan. It cannot know their rows, so the throughput protocol must first complete such
// a plan: see `IdsKind::OfPlan`.
class ListWriter {
 public:
  FERRO_DEVICE ListWriter(const LowLatencyCtx& ctx, uint32_t rank, Range tokens)
      : ctx_(ctx), call_(ctx.call), rank_(rank), tokens_(tokens) {}

  // The writer of the last tokens also sends the counts. It returns the groups that it has thereby
  // announced to another rank, and the others return 0.
  FERRO_DEVICE uint32_t send() {
    const uint32_t topk = call_.plan.topk, step = call_.ll_schedule.warp_tokens;
    Choice choice = choose(tokens_.first);
    const ExpertMap map(call_);
    first_expert_ = map.first_expert(rank_);
    experts_ = map.local_experts(rank_);
    each_lane(experts_, [&](uint32_t expert) { counts()[kFirstExpert + expert] = 0; });
    __syncwarp();
    if (tokens_.first) count_earlier_tokens();
    if (ballot(ctx_.is_poisoned())) return 0;
    peer_ = ctx_.peer(rank_);

    const uint32_t position = divide(lane(), call_.ll_schedule.topk),
                   slot = lane() - position * topk;
#pragma unroll 1
    for (uint32_t first = tokens_.first;; choice = choose(first)) {
      list(choice, first + position, slot);
      if ((first += step) >= tokens_.end) break;
    }
    if (tokens_.end != call_.header.tokens) return 0;

    const uint32_t columns = kFirstExpert + experts_;
    const uint32_t offset = ctx_.in_buffer(call_.layout.ll_buffers.counts);
    each_lane(columns, [&](uint32_t column) {
      const uint32_t size = column == kGroups ? groups_ : entries_;
      peer_.put(offset, call_.rank * columns + column,
                column < kFirstExpert ? size : counts()[column]);
    });
    __syncwarp();
    return rank_ != call_.rank && peer_.is_mapped() ? groups_ : 0;
  }

 private:
  // A lane's slot among those of as many tokens as the warp holds.
  struct Choice {
    uint32_t index;
    GivenId id;
    uint32_t weight;
  };

  FERRO_DEVICE static uint32_t* counts() { return warp_memory<uint32_t>(); }

  FERRO_DEVICE Choice choose(uint32_t first_token) const {
    const uint32_t topk = call_.plan.topk, index = first_token * topk + lane();
    const bool exists =
        index < min(first_token + call_.ll_schedule.warp_tokens, tokens_.end) * topk;
    const uint32_t weight =
        ptx::load_word_if(exists && call_.weights, call_.weights + index * 4, __float_as_uint(1));
    return {index, GivenId(call_, index, exists), weight};
  }

  // Counts what the other writers list before this one, with a lane for each token. That is quicker
  // than waiting for them.
  FERRO_DEVICE void count_earlier_tokens() {
    constexpr uint32_t kInFlight = 8;
    const uint32_t topk = call_.plan.topk;
    each_lane(tokens_.first, [&](uint32_t token) {
      const uint32_t before = entries_;
#pragma unroll 1
      for (uint32_t first = 0; first < topk; first += kInFlight) {
        uint32_t experts[kInFlight];
#pragma unroll
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const GivenId id(call_, token * topk + first + i, first + i < topk);
          experts[i] = id.value() - first_expert_;
        }
#pragma unroll
        for (const uint32_t expert : experts) {
          if (expert < experts_) atomicAdd(counts() + kFirstExpert + expert, 1), ++entries_;
        }
      }
      groups_ += entries_ != before;
    });
    groups_ = __reduce_add_sync(kAllLanes, groups_);
    entries_ = __reduce_add_sync(kAllLanes, entries_);
    __syncwarp();
  }

  FERRO_DEVICE void list(const Choice& choice, uint32_t token, uint32_t slot) {
    const uint32_t topk = call_.plan.topk, id = choice.id.value(), expert = id - first_expert_;
    const uint32_t named = ballot(expert < experts_), below = lanes_below(lane());
    const uint32_t group = named & lanes_through(topk - 1) << (lane() - slot);
    const uint32_t leaders = ballot(is_among(named) && group >> lane() == 1);
    if (is_among(named)) {
      const uint8_t flags = group_flags(group);
      const uint32_t same = __match_any_sync(named, expert);
      const uint32_t ordinal = counts()[kFirstExpert + expert] + __popc(same & below);
      __syncwarp(named);
      if (lane() == highest(same)) counts()[kFirstExpert + expert] = ordinal + 1;
      const uint32_t start = (groups_ + __popc(leaders & below)) * topk;
      const float weight = __uint_as_float(choice.weight);
      peer_.put_vector(list_offset(ctx_, call_.rank), start + __popc(group & below),
                       ListedSlot{token, call_.ll_schedule.pushes, entries_ + __popc(named & below),
                                  ordinal, weight, uint16_t(expert), uint8_t(slot), flags});
      record(choice.index, {0, 0, weight, uint16_t(id), uint8_t(rank_), flags});
    }
    __syncwarp();
    groups_ += __popc(leaders);
    entries_ += __popc(named);
  }

  // Writes only the slot's last 8 bytes. When a part is sent twice, another block may already have
  // received the token and written its row.
  FERRO_DEVICE void record(uint32_t index, const SendSlot& slot) const {
    const uint4 words = bit_cast<uint4>(slot);
    at<uint2>(call_.plan.slots)[2 * index + 1] = {words.z, words.w};
  }

  const LowLatencyCtx& ctx_;
  const Call& call_;
  const uint32_t rank_;
  const Range tokens_;
  Peer peer_;
  uint32_t first_expert_, experts_, groups_ = 0, entries_ = 0;
};

// The grid clears the plan's slots that name no expert, and reports the first bad id.
FERRO_DEVICE void clear_unrouted_slots(const LowLatencyCtx& ctx) {
  const Call& call = ctx.call;
  const auto is_bad = [&](int64_t id) { return id < -1 || id >= call.plan.experts; };
  const uint32_t slots = call.header.tokens * call.plan.topk;
  uint32_t bad = kNone;
  // The last warps go first, since the first ones set and poll flags.
#pragma unroll 1
  for (uint32_t slot = (blockDim.x - 1 - threadIdx.x) + blockIdx.x * blockDim.x; slot < slots;
       slot += grid_threads()) {
    const int64_t id = given_expert_id(call, slot);
    if (uint64_t(id) >= call.plan.experts) at<SendSlot>(call.plan.slots)[slot] = {};
    if (is_bad(id)) bad = min(bad, slot);
  }
  bad = __reduce_min_sync(kAllLanes, bad);
  if (bad == kNone) return;
  bool is_later = false;
  each_lane(bad, [&](uint32_t slot) { is_later |= is_bad(given_expert_id(call, slot)); });
  if (!ballot(is_later) && lane() == 0) report_bad_slot(call, ctx.epoch(), bad);
}

// For each column, the sums of the counts of the first 0, 1, 2 and up to all source ranks.
class CountSums {
 public:
  FERRO_DEVICE explicit CountSums(const Call& call)
      : call_(call), columns_(kFirstExpert + call.plan.local_experts) {}

  // The block makes them, with a lane for each rank.
  FERRO_DEVICE void add_up(const LowLatencyCtx& ctx) const {
    const uint32_t bits = call_.ll_schedule.rank_lanes_log2, position = lane() & lanes_below(bits);
    const uint32_t* counts =
        at<uint32_t>(call_.window + ctx.in_buffer(call_.layout.ll_buffers.counts));
#pragma unroll 1
    for (uint32_t column = threadIdx.x >> bits; ballot(column < columns_);
         column += blockDim.x >> bits) {
      const auto exists = [&](uint32_t rank) { return column < columns_ && rank < call_.ranks; };
      const auto count = [&](uint32_t rank) {
        return exists(rank) && is_active(rank) ? counts[rank * columns_ + column] : 0;
      };
      uint32_t next = count(position), sum = 0;
      if (exists(position) && position == 0) before(0)[column] = 0;
#pragma unroll 1
      for (uint32_t rank = position; ballot(rank < call_.ranks); rank += 32) {
        const uint32_t own = next;
        next = count(rank + 32);
        sum = shfl_from(31, sum) + inclusive_sum(own, 1u << bits);
        if (exists(rank)) before(rank + 1)[column] = sum;
      }
    }
    __syncthreads();
  }

  FERRO_DEVICE uint32_t* before(uint32_t rank) const {
    return workers_memory<uint32_t>() + rank * columns_;
  }

  FERRO_DEVICE const uint32_t* totals() const { return before(call_.ranks); }

  // The source rank of a group, which is counted among those of all lists.
  FERRO_DEVICE uint32_t source_of(uint32_t group) const {
    uint32_t source = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < call_.ranks; first += 32)
      source += __popc(ballot(before(min(first + lane() + 1, call_.ranks))[kGroups] <= group));
    return source;
  }

  // The workers' shared memory that follows the sums.
  FERRO_DEVICE static uint32_t* end() {
    return workers_memory<uint32_t>() + LL_COUNTS + kFirstExpert + LL_MAX_EXPERTS;
  }

 private:
  const Call& call_;
  const uint32_t columns_;
};

}  // namespace ferro_ep
