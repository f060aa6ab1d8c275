// What routing counts. A slot falls in up to three bins: its expert's slots, its rank's slots,
// and its rank's tokens. Its ordinal in a bin is the number of slots that came there before it.
#pragma once
#include "routing/expert_map.cuh"
#include "routing/ids.cuh"
#include "routing/slots.cuh"

namespace ferro_ep {

struct RouteBins {
  uint32_t experts, ranks;

  FERRO_DEVICE explicit RouteBins(const Call& call)
      : experts(call.plan.experts), ranks(call.ranks) {}
  FERRO_DEVICE uint32_t size() const { return experts + 2 * ranks; }
  FERRO_DEVICE uint32_t slots_of(uint32_t rank) const { return experts + rank; }
  FERRO_DEVICE uint32_t tokens_of(uint32_t rank) const { return experts + ranks + rank; }
};

// Those of `lanes` whose value, which is below `limit`, equals this lane's. For the few bits of
// an id, ballots are several times faster than `__match_any_sync`.
FERRO_DEVICE uint32_t lanes_equal(uint32_t lanes, uint32_t value, uint32_t limit) {
#pragma unroll 1
  for (uint32_t bit = 1; bit < limit; bit *= 2) {
    const uint32_t set = ballot(value & bit);
    lanes &= value & bit ? set : ~set;
  }
  return lanes;
}

// One lane's slot among those of a warp.
struct Route {
  uint32_t expert, rank;
  uint32_t routed_lanes;  // those that name any expert
  uint32_t rank_lanes;    // those that name this lane's rank
  uint8_t flags;

  FERRO_DEVICE Route(const RouteBins& bins, const ExpertMap& map, int64_t id,
                     uint32_t token_lanes) {
    const bool routed = id >= 0 && id < bins.experts;
    expert = routed ? id : 0;
    rank = map.owner(expert);
    routed_lanes = ballot(routed);
    rank_lanes = lanes_equal(routed_lanes, rank, bins.ranks);
    flags = routed ? group_flags(rank_lanes & token_lanes) : 0;
  }
};

// A warp visits the slots of some tokens, whole tokens at a time. The index is `kNone`
// on lanes that have no slot.
template <class Visit>
FERRO_DEVICE void each_route(const Call& call, const RouteBins& bins, const ExpertMap& experts,
                             Range tokens, Visit visit) {
  const uint32_t topk = call.plan.topk;
  const uint32_t step = 32 / topk * topk, end = tokens.end * topk;
  const uint32_t token_lanes = SlotLane(topk).token_lanes;
  const auto inside = [&](uint32_t index) { return lane() < step && index < end; };
  int64_t next_id;
  float next_weight;
  const auto fetch = [&](uint32_t index) {
    next_id = inside(index) ? expert_id(call, index) : -1;
    next_weight = inside(index) ? slot_weight(call, index) : 0;
  };
  fetch(tokens.first * topk + lane());
#pragma unroll 1
  for (uint32_t first = tokens.first * topk; first < end; first += step) {
    const uint32_t index = first + lane();
    const int64_t id = next_id;
    const float weight = next_weight;
    fetch(index + step);
    visit(inside(index) ? index : kNone, id, weight, Route(bins, experts, id, token_lanes));
  }
}

// The bin whose ordinals number a slot's row.
FERRO_DEVICE uint32_t row_bin(const PlanRef& plan, const RouteBins& bins, uint32_t expert,
                              uint32_t rank) {
  return plan.expert_major ? expert : bins.tokens_of(rank);
}

// The lanes that add to that bin. The whole warp calls this.
FERRO_DEVICE uint32_t lanes_of_row_bin(const PlanRef& plan, const Route& route) {
  return plan.expert_major ? lanes_equal(route.routed_lanes, route.expert, plan.experts)
                           : route.rank_lanes & ballot(route.flags & SLOT_LAST);
}

}  // namespace ferro_ep
