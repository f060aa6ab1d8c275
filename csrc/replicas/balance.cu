// Turns logical expert ids into physical ones, in three kernels that wait for no other rank.
//
//   count    gives each slot its ordinal among this rank's slots of its expert, and writes the
//            totals to a message. A dispatch then brings every rank's message to all.
//   share    finds the rows of each physical expert. All ranks do so, from the same messages.
//   rewrite  gives each slot the copy whose share holds its ordinal.
//
// An expert's slots are numbered by source rank, token and slot. Its copies take consecutive ranges
// of those numbers, in the order of their physical ids.
#include "replicas/planner.cuh"

namespace ferro_ep {

constexpr uint32_t kHeaderWords = sizeof(ReplicaHeader) / sizeof(uint32_t);
constexpr uint32_t kIdsInFlight = 8;  // of one lane

FERRO_DEVICE BalanceTables& tables(const Call& call) {
  return *at<BalanceTables>(call.replicas.balance.tables);
}

FERRO_DEVICE uint32_t* message(const Call& call, uint64_t messages, uint32_t index) {
  return at<uint32_t>(messages) + index * call.replicas.balance.message_words;
}

FERRO_DEVICE ReplicaHeader& header_of(uint32_t* message) {
  return *reinterpret_cast<ReplicaHeader*>(message);
}

FERRO_DEVICE int64_t logical_id(const Call& call, uint32_t slot) {
  const uint64_t ids = call.replicas.balance.ids;
  return call.ids_kind == IdsKind::I64 ? at<int64_t>(ids)[slot] : at<int32_t>(ids)[slot];
}

FERRO_DEVICE bool is_expert(const Call& call, int64_t id) {
  return id >= 0 && id < replica_field(call, REPLICA_EXPERTS);
}

// A warp visits consecutive slots with their ids, which are -1 past the end.
template <class Visit>
FERRO_DEVICE void each_id(const Call& call, Range slots, Visit visit) {
#pragma unroll 1
  for (uint32_t first = slots.first; first < slots.end; first += 32 * kIdsInFlight) {
    int64_t ids[kIdsInFlight];
#pragma unroll
    for (uint32_t i = 0; i < kIdsInFlight; ++i) {
      const uint32_t slot = first + 32 * i + lane();
      ids[i] = slot < slots.end ? logical_id(call, slot) : -1;
    }
#pragma unroll
    for (uint32_t i = 0; i < kIdsInFlight; ++i) {
      if (first + 32 * i < slots.end) visit(first + 32 * i + lane(), ids[i]);
    }
  }
}

// One block. Each warp has a part of the slots, and a bin for each expert. The ordinals wait in
// `physical_ids` until they are rewritten.
FERRO_KERNEL(replicas_count, 1024) {
  __shared__ uint32_t first_bad_slot;  // complemented, so that 0 means none
  const BalanceArgs& args = call.replicas.balance;
  const uint32_t experts = replica_field(call, REPLICA_EXPERTS);
  uint32_t *all_bins = reinterpret_cast<uint32_t*>(dynamic_shared()),
           *bins = all_bins + warp() * experts;
  const Range part = Range{0, args.slots}.part(warp(), warps());
  each_lane(experts, [&](uint32_t expert) { bins[expert] = 0; });
  if (threadIdx.x == 0) first_bad_slot = 0;
  __syncthreads();

  each_id(call, part, [&](uint32_t slot, int64_t id) {
    if (is_expert(call, id)) {
      atomicAdd(&bins[id], 1u);
    } else if (id != -1) {
      atomicMax(&first_bad_slot, ~slot);
    }
  });
  __syncthreads();

  each_thread(experts, [&](uint32_t expert) {
    uint32_t total = 0;
    for (uint32_t bin = expert; bin < warps() * experts; bin += experts) {
      const uint32_t count = all_bins[bin];
      all_bins[bin] = total;
      total += count;
    }
    for (uint32_t i = 0; i < args.sent_messages; ++i)
      message(call, args.sent, i)[kHeaderWords + expert] = total;
  });
  if (warp() == warps() - 1) {
    const uint32_t placed = args.placement ? replica_field(call, REPLICA_PHYSICAL_EXPERTS) : 0;
    const ReplicaHeader header = header_with_digest(call, args.placement, placed);
    each_lane(args.sent_messages,
              [&](uint32_t i) { header_of(message(call, args.sent, i)) = header; });
    if (lane() == 0 && first_bad_slot) {
      const uint32_t slot = ~first_bad_slot;
      report(call, current_epoch(call), Fault::BadExpert, call.rank, slot / args.topk,
             slot % args.topk, logical_id(call, slot), experts);
    }
  }
  __syncthreads();

  each_id(call, part, [&](uint32_t slot, int64_t id) {
    const bool counts = is_expert(call, id);
    const uint32_t same = __match_any_sync(kAllLanes, counts ? uint32_t(id) : kNone);
    const uint32_t ordinal = counts ? bins[id] + __popc(same & lanes_below(lane())) : 0;
    __syncwarp();
    if (counts) at<uint32_t>(args.physical_ids)[slot] = ordinal;
    if (counts && lane() == highest(same)) bins[id] = ordinal + 1;
    __syncwarp();
  });
}

// A warp checks the messages, and notes which ranks sent one. Returns how many did, or 0 if the
// call has failed.
FERRO_DEVICE uint32_t check_messages(const Call& call, Placement& placement) {
  const BalanceArgs& args = call.replicas.balance;
  if (ballot(lane() == 0 && is_poisoned(call))) return 0;
  const uint32_t rows = *at<uint32_t>(args.received_rows), senders = rows / args.message_rows;
  // The dispatch has counted the messages as rows of the first expert.
  if (lane() == 0) counters(call).expert_rows[0] -= rows;

  const auto header = [&](uint32_t i) -> const ReplicaHeader& {
    return header_of(message(call, args.received, i));
  };
  bool is_damaged = senders == 0 || senders > call.ranks;
  each_lane(is_damaged ? 0 : senders, [&](uint32_t i) {
    const uint32_t rank = header(i).rank;
    if (rank < call.ranks) placement.domain_of[rank] = tables(call).domain_of[rank];
    is_damaged |= rank >= call.ranks;
  });
  if (ballot(is_damaged)) {
    if (lane() == 0) report(call, current_epoch(call), Fault::Malformed, call.rank);
    return 0;
  }
  const uint32_t placed = args.placement ? replica_field(call, REPLICA_PHYSICAL_EXPERTS) : 0;
  const bool is_valid = headers_agree(call, senders, true, header) &&
                        ids_are_valid(call, args.placement, placed, true);
  return is_valid ? senders : 0;
}

// The slots that name an expert: on all ranks, and on those before this one.
struct Demand {
  uint32_t total, before;
};

FERRO_DEVICE Demand demand_for(const Call& call, uint32_t senders, uint32_t expert) {
  Demand demand{};
#pragma unroll 4
  for (uint32_t i = 0; i < senders; ++i) {
    uint32_t* theirs = message(call, call.replicas.balance.received, i);
    demand.total += theirs[kHeaderWords + expert];
    if (header_of(theirs).rank < call.rank) demand.before += theirs[kHeaderWords + expert];
  }
  return demand;
}

// The block takes the caller's placement, and splits each expert's rows evenly among those of its
// copies whose ranks are not masked. Returns whether every expert has a copy.
FERRO_DEVICE bool split_evenly(const Call& call, uint32_t senders, Placement& placement) {
  __shared__ uint32_t first_absent;  // complemented, so that 0 means none
  const uint32_t experts = replica_field(call, REPLICA_EXPERTS),
                 physical = replica_field(call, REPLICA_PHYSICAL_EXPERTS);
  each_thread(physical, [&](uint32_t copy) {
    placement.logical[copy] = at<uint32_t>(call.replicas.balance.placement)[copy];
  });
  if (threadIdx.x == 0) first_absent = 0;
  __syncthreads();

  const uint32_t per_rank = physical / call.ranks;
  const auto is_live = [&](uint32_t copy) { return placement.domain_of[copy / per_rank] != kNone; };
  each_thread(experts, [&](uint32_t expert) {
    uint32_t copies = 0, live = 0;
    for (uint32_t copy = 0; copy < physical; ++copy) {
      if (placement.logical[copy] == expert) ++copies, live += is_live(copy);
    }
    if (!copies) atomicMax(&first_absent, ~expert);
    uint32_t left = demand_for(call, senders, expert).total;
    for (uint32_t copy = 0; copy < physical; ++copy) {
      if (placement.logical[copy] != expert) continue;
      placement.rows[copy] = is_live(copy) ? div_ceil(left, live--) : 0;
      left -= placement.rows[copy];
    }
  });
  __syncthreads();
  if (threadIdx.x == 0 && first_absent)
    report(call, current_epoch(call), Fault::BadPlacement, call.rank, -1, ~first_absent, experts);
  return !first_absent;
}

// The block plans every domain, since this rank's slots may name the experts of any.
FERRO_DEVICE void plan(const Call& call, uint32_t senders, Placement& placement) {
  const uint32_t own = call.replicas.own_experts, per_rank = own + call.replicas.spares;
  each_thread(call.ranks * per_rank, [&](uint32_t copy) {
    const uint32_t rank = copy / per_rank, index = copy % per_rank, expert = rank * own + index;
    placement.logical[copy] = index < own ? expert : kNone;
    placement.rows[copy] = index < own ? demand_for(call, senders, expert).total : 0;
    atomicAdd(&placement.loads[rank], placement.rows[copy]);
  });
  __syncthreads();
  for (uint32_t domain = warp(); domain < call.ranks; domain += warps())
    plan_domain(call, placement, domain);
  __syncthreads();
}

// Writes the replicas of this rank's domain, whose experts count from 0 there. All spares are
// empty if the call has failed.
FERRO_DEVICE void write_mapping(const Call& call, const Placement& placement, bool succeeded) {
  const BalanceTables& map = tables(call);
  const uint32_t own = call.replicas.own_experts, spares = call.replicas.spares;
  each_thread(call.ranks * spares, [&](uint32_t i) {
    const uint32_t rank = i / spares, spare = i % spares;
    if (map.domain_of[rank] != map.domain_of[call.rank]) return;
    const uint32_t expert =
        succeeded ? placement.logical[rank * (own + spares) + own + spare] : kNone;
    at<uint32_t>(call.replicas.mapping)[map.member_of[rank] * spares + spare] =
        expert == kNone ? kNone : map.member_of[expert / own] * own + expert % own;
  });
}

// Links the copies of each expert that have rows, and gives each its range of this rank's ordinals.
FERRO_DEVICE void link_shares(const Call& call, uint32_t senders, const Placement& placement) {
  const uint32_t physical = replica_field(call, REPLICA_PHYSICAL_EXPERTS);
  each_thread(replica_field(call, REPLICA_EXPERTS), [&](uint32_t expert) {
    const uint32_t before = demand_for(call, senders, expert).before;
    uint32_t end = 0, *link = &tables(call).first_copy[expert];
    for (uint32_t copy = 0; copy < physical; ++copy) {
      if (placement.logical[copy] != expert || !placement.rows[copy]) continue;
      end += placement.rows[copy];
      tables(call).shares[copy].end = end - min(end, before);
      *link = copy;
      link = &tables(call).shares[copy].next;
    }
    *link = kNone;
  });
}

// One block.
FERRO_KERNEL(replicas_share, 1024) {
  __shared__ Placement placement;
  __shared__ uint32_t senders;
  each_thread(call.ranks, [&](uint32_t rank) {
    placement.loads[rank] = placement.used_spares[rank] = 0;
    placement.domain_of[rank] = kNone;
  });
  __syncthreads();
  if (warp() == 0) {
    const uint32_t found = check_messages(call, placement);
    if (lane() == 0) senders = found;
  }
  __syncthreads();

  if (call.replicas.balance.placement) {
    if (!senders || !split_evenly(call, senders, placement)) return;
  } else {
    if (senders) plan(call, senders, placement);
    write_mapping(call, placement, senders);
  }
  if (senders) link_shares(call, senders, placement);
}

// A slot gets -1 if it names no expert, if all copies of its expert are masked, or if the call has
// failed.
FERRO_KERNEL(replicas_rewrite, 1024) {
  const bool has_failed = control(call).poisoned;
  uint32_t* physical_ids = at<uint32_t>(call.replicas.balance.physical_ids);
  for (uint32_t slot = grid_thread(); slot < call.replicas.balance.slots; slot += grid_threads()) {
    const int64_t id = logical_id(call, slot);
    const uint32_t ordinal = physical_ids[slot];
    uint32_t copy = !has_failed && is_expert(call, id) ? tables(call).first_copy[id] : kNone;
    while (copy != kNone) {
      const Share share = tables(call).shares[copy];
      if (ordinal < share.end) break;
      copy = share.next;
    }
    physical_ids[slot] = copy;
  }
}

}  // namespace ferro_ep
