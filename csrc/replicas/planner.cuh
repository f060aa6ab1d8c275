// Chooses the replicas of one NVLink domain, and the rows of each.
//
// The target is the domain's mean load, rounded up. The rank that is furthest above it, the donor,
// gives rows of its largest expert to the rank that is furthest below, until that has the target or
// the expert has no rows left. The donor may fall below the target, and is then filled in turn.
//
// An exact plan keeps a pair until the receiver has the target. The receiver's rows then come from
// one rank, so as many spares as a rank has experts always suffice.
#pragma once
#include "replicas/agreement.cuh"
#include "replicas/balance_args.h"

namespace ferro_ep {

// The state of the step `Share`, in shared memory.
struct Placement {
  uint32_t logical[MAX_EXPERTS];  // by physical expert, or `kNone`
  uint32_t rows[MAX_EXPERTS];     // by physical expert
  uint32_t loads[MAX_RANKS], used_spares[MAX_RANKS];
  uint32_t domain_of[MAX_RANKS];  // `kNone` for a masked rank
};

// The first index below `count` with the highest score, or `kNone` if all scores are 0.
template <class Score>
FERRO_DEVICE uint32_t best_of(uint32_t count, Score score) {
  uint32_t best = 0, index = kNone;
  each_lane(count, [&](uint32_t i) {
    const uint32_t found = score(i);
    if (found > best) best = found, index = i;
  });
  const uint32_t highest = __reduce_max_sync(kAllLanes, best);
  return __reduce_min_sync(kAllLanes, best == highest ? index : kNone);
}

// A warp levels a domain whose experts still have all their rows on their owners.
FERRO_DEVICE void plan_domain(const Call& call, Placement& placement, uint32_t domain) {
  const uint32_t own = call.replicas.own_experts, spares = call.replicas.spares;
  const auto is_member = [&](uint32_t rank) { return placement.domain_of[rank] == domain; };
  uint32_t total = 0, members = 0;
  each_lane(call.ranks, [&](uint32_t rank) {
    if (is_member(rank)) total += placement.loads[rank], ++members;
  });
  total = __reduce_add_sync(kAllLanes, total);
  members = __reduce_add_sync(kAllLanes, members);
  if (!members) return;

  const bool is_exact = ReplicaCall(replica_field(call, REPLICA_CALL)) == ReplicaCall::PlanExact;
  const uint32_t target = div_ceil(total, members), asked = replica_field(call, REPLICA_MIN_ROWS);
  const uint32_t min_rows = asked ? asked : target / MIN_ROWS_DIVISOR;
  const auto surplus = [&](uint32_t rank) {
    return is_member(rank) ? max(placement.loads[rank], target) - target : 0;
  };
  const auto room = [&](uint32_t rank) {
    const bool has_spare = is_member(rank) && placement.used_spares[rank] < spares;
    return has_spare ? target - min(placement.loads[rank], target) : 0;
  };
  // Each turn fills a spare, so the loop ends whatever the counts are.
  for (uint32_t donor = kNone, receiver = kNone;;) {
    if (!is_exact || receiver == kNone || !room(receiver)) {
      donor = best_of(call.ranks, surplus);
      receiver = best_of(call.ranks, room);
      if (donor == kNone || receiver == kNone) return;
    }
    const uint32_t first = donor * (own + spares);
    const uint32_t largest = best_of(own, [&](uint32_t i) { return placement.rows[first + i]; });
    if (largest == kNone) return;
    const uint32_t expert = first + largest, moved = min(room(receiver), placement.rows[expert]);
    if (!is_exact && min(moved, surplus(donor)) < min_rows) return;
    __syncwarp();
    if (lane() == 0) {
      const uint32_t spare = receiver * (own + spares) + own + placement.used_spares[receiver]++;
      placement.logical[spare] = placement.logical[expert];
      placement.rows[spare] = moved;
      placement.rows[expert] -= moved;
      placement.loads[receiver] += moved;
      placement.loads[donor] -= moved;
    }
    __syncwarp();
  }
}

}  // namespace ferro_ep
