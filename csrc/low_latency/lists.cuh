// Routing in the low-latency protocol. The source rank sends each receiver a list of the slots that
// name it, numbered within their experts, and the counts of that list. The receiver then finds a
// slot's row by a sum over the ranks' counts.
#pragma once
#include "low_latency/context.cuh"
#include "routing/histogram.cuh"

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
enum CountColumn : uint32_t { kGroups, kEntries, kTokens, kFirstExpert };

// A count travels in the low bits of a word whose other bits name the call. So it can be used
// before the flags come, which the sender's fence holds back.
constexpr uint32_t kCountBits = 24;
static_assert(MAX_TOPK << LL_TOKEN_BITS < 1 << kCountBits);

FERRO_DEVICE uint64_t count_tag(const LowLatencyCtx& ctx) {
  return (2 * ctx.epoch() + 1) << kCountBits;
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

// A block writes all lists, and records their slots in this rank's plan. It cannot know their rows,
// so the throughput protocol must first complete such a plan: see `IdsKind::OfPlan`.
//
// In each round, a worker takes as many tokens as have slots in its lanes. There is a bin for each
// expert, and then `kRankBins` for each rank, in the order of the columns.
class ListWriter {
 public:
  FERRO_DEVICE explicit ListWriter(const LowLatencyCtx& ctx)
      : ctx_(ctx), call_(ctx.call), map_(call_), bins_(rank_bin(call_.ranks, 0)) {}

  // Returns this thread's share of the groups that it has announced to other ranks.
  FERRO_DEVICE uint32_t send(bool reports) const {
    const uint32_t tokens = call_.header.tokens, step = call_.ll_schedule.warp_tokens;
    const uint32_t own_start = ctx_.signals() ? tokens : ctx_.block_worker() * step;
    Choice choice = choose(own_start);
    each_thread(bins_, [&](uint32_t bin) { in_round()[bin] = {}, in_earlier_rounds()[bin] = 0; });
#pragma unroll 1
    for (uint32_t round = 0;;) {
      list(choice, round + own_start, reports);
      if ((round += (warps() - 1) * step) >= tokens) break;
      choice = choose(round + own_start);
      __syncthreads();
      each_thread(bins_, [&](uint32_t bin) {
        in_earlier_rounds()[bin] = count(bin, kAllWarps), in_round()[bin] = {};
      });
    }
    return send_counts();
  }

 private:
  static constexpr uint32_t kRankBins = 4;
  static constexpr uint32_t kOnes = 0x01010101;
  static constexpr uint4 kAllWarps = {kOnes, kOnes, kOnes, kOnes};

  // A lane's slot.
  struct Choice {
    bool exists;
    GivenId id;
    uint32_t weight;
  };

  // For each bin, a byte for each warp's count in this round, and the count of the rounds before.
  FERRO_DEVICE static uint4* in_round() { return workers_memory<uint4>(); }
  FERRO_DEVICE uint32_t* in_earlier_rounds() const {
    return reinterpret_cast<uint32_t*>(in_round() + bins_);
  }
  static_assert(MAX_WARPS == sizeof(uint4));

  FERRO_DEVICE uint32_t rank_bin(uint32_t rank, uint32_t column) const {
    return call_.plan.experts + rank * kRankBins + column;
  }

  // A bin's count from the earlier rounds, and from the warps whose byte of `warps` is 1.
  FERRO_DEVICE uint32_t count(uint32_t bin, uint4 warps) const {
    const uint4 counts = in_round()[bin];
    return __dp4a(counts.x, warps.x, __dp4a(counts.y, warps.y, in_earlier_rounds()[bin])) +
           __dp4a(counts.z, warps.z, __dp4a(counts.w, warps.w, 0u));
  }

  FERRO_DEVICE static uint4 earlier_warps() {
    const auto word = [](int32_t first) {
      const int32_t earlier = min(max(int32_t(warp()) - first, 0), 4);
      return uint32_t(uint64_t(kOnes) >> (4 - earlier) * 8);
    };
    return {word(0), word(4), word(8), word(12)};
  }

  FERRO_DEVICE Choice choose(uint32_t first_token) const {
    const uint32_t topk = call_.plan.topk, index = first_token * topk + lane();
    const bool exists =
        index < min(first_token + call_.ll_schedule.warp_tokens, call_.header.tokens) * topk;
    const uint32_t weight =
        ptx::load_word_if(exists && call_.weights, call_.weights + index * 4, __float_as_uint(1));
    return {exists, GivenId(call_, index, exists), weight};
  }

  // One round, with two block barriers.
  FERRO_DEVICE void list(const Choice& choice, uint32_t first_token, bool reports) const {
    const uint32_t topk = call_.plan.topk, index = first_token * topk + lane();
    const uint32_t position = divide(lane(), call_.ll_schedule.topk),
                   slot = lane() - position * topk;
    const bool is_live = !ctx_.is_poisoned(),
               is_routed = is_live && choice.id.value() < call_.plan.experts;
    const uint32_t expert = is_routed ? choice.id.value() : 0;
    uint32_t rank = 0, local = 0, rank_lanes = 0, expert_lanes = 0;
    if (const uint32_t routed = ballot(is_routed)) {
      rank = map_.owner(expert);
      local = expert - map_.first_expert(rank);
      rank_lanes = lanes_equal(routed, rank, call_.ranks);
      expert_lanes = lanes_equal(rank_lanes, local, map_.local_experts(0));
    }
    const uint32_t group = rank_lanes & lanes_through(topk - 1) << (lane() - slot);
    const uint32_t leaders = rank_lanes & ballot(is_routed && group >> lane() == 1);
    const uint32_t groups_bin = rank_bin(rank, kGroups), entries_bin = rank_bin(rank, kEntries);

    __syncthreads();
    const auto set_count = [&](uint32_t bin, uint32_t lanes) {
      if (is_routed) reinterpret_cast<uint8_t*>(in_round() + bin)[warp()] = __popc(lanes);
    };
    set_count(expert, expert_lanes);
    set_count(groups_bin, leaders);
    set_count(entries_bin, rank_lanes);
    __syncthreads();

    if (is_routed) {
      const uint4 earlier = earlier_warps();
      const auto ordinal = [&](uint32_t bin, uint32_t lanes) {
        return count(bin, earlier) + __popc(lanes & lanes_below(lane()));
      };
      const uint8_t flags = group_flags(group);
      const float weight = __uint_as_float(choice.weight);
      block_state().peers[rank].put_vector(
          ctx_.list_offset(call_.rank),
          ordinal(groups_bin, leaders) * topk + __popc(group & lanes_below(lane())),
          ListedSlot{first_token + position, call_.ll_schedule.pushes,
                     ordinal(entries_bin, rank_lanes), ordinal(expert, expert_lanes), weight,
                     uint16_t(local), uint8_t(slot), flags});
      record(index, {0, 0, weight, uint16_t(expert), uint8_t(rank), flags});
    }
    const bool is_unrouted = is_live && choice.exists && !is_routed;
    if (ballot(is_unrouted)) clear_unrouted(is_unrouted ? index : kNone, reports);
  }

  // Writes only the slot's last 8 bytes. When a part is sent twice, another block may already have
  // received the token and written its row.
  FERRO_DEVICE void record(uint32_t index, const SendSlot& slot) const {
    const uint4 words = bit_cast<uint4>(slot);
    at<uint2>(call_.plan.slots)[2 * index + 1] = {words.z, words.w};
  }

  // Clears each lane's slot that names no expert. If the call's first bad id is among them, it
  // `reports` that.
  FERRO_DEVICE void clear_unrouted(uint32_t index, bool reports) const {
    const auto is_bad = [&](uint32_t slot) {
      const int64_t id = given_expert_id(call_, slot);
      return id < -1 || id >= call_.plan.experts;
    };
    if (index != kNone) at<SendSlot>(call_.plan.slots)[index] = {};
    const uint32_t bad =
        __reduce_min_sync(kAllLanes, index != kNone && is_bad(index) ? index : kNone);
    if (bad == kNone || !reports) return;
    bool is_later = false;
    each_lane(bad, [&](uint32_t slot) { is_later |= is_bad(slot); });
    if (!ballot(is_later) && lane() == 0) report_bad_slot(ctx_.argument, ctx_.epoch(), bad);
  }

  // The last threads go first, since the first workers still write their slots.
  FERRO_DEVICE uint32_t send_counts() const {
    if (ctx_.is_poisoned()) return 0;
    const LowLatencyLayout& ll_buffers = call_.layout.ll_buffers;
    const uint32_t offset =
        ctx_.in_buffer(ll_buffers.counts) + call_.rank * ll_buffers.count_stride * 8;
    uint32_t remote_groups = 0;
#pragma unroll 1
    for (uint32_t bin = blockDim.x - 1 - threadIdx.x; bin < bins_; bin += blockDim.x) {
      const uint32_t of_ranks = bin - call_.plan.experts;
      const bool is_expert = bin < call_.plan.experts;
      const uint32_t rank = is_expert ? map_.owner(bin) : of_ranks / kRankBins;
      const uint32_t column =
          is_expert ? kFirstExpert + bin - map_.first_expert(rank) : of_ranks % kRankBins;
      if (!is_expert && column >= kFirstExpert) continue;
      const uint32_t value = column == kTokens ? call_.header.tokens : count(bin, kAllWarps);
      const Peer peer = block_state().peers[rank];
      peer.signal(offset, column, count_tag(ctx_) | value);
      if (column == kGroups && rank != call_.rank && peer.is_mapped()) remote_groups += value;
    }
    return remote_groups;
  }

  const LowLatencyCtx& ctx_;
  const Call& call_;
  const ExpertMap map_;
  const uint32_t bins_;
};

}  // namespace ferro_ep
