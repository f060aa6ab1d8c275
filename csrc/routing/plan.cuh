// Writes a plan's tables. Both protocols route with these.
#pragma once
#include "comm/window.cuh"
#include "routing/slots.cuh"

namespace ferro_ep {

FERRO_DEVICE uint32_t aligned_count(const PlanRef& plan, uint32_t count) {
  const uint32_t spare = plan.alignment - 1;
  return plan.alignment & spare ? round_up(count, plan.alignment) : (count + spare) & ~spare;
}

// A warp lays out one rank's experts from their `totals`, calls `place(expert, first_row)` for
// each, and returns the rows that the rank needs. It `records` the layout in the plan if asked to.
template <class Place>
FERRO_DEVICE uint32_t lay_out_experts(const PlanRef& plan, uint32_t experts, const uint32_t* totals,
                                      bool records, Place place) {
  uint32_t packed = 0, tallest = plan.expert_capacity;
#pragma unroll 1
  for (uint32_t done = 0; done < experts; done += 32) {
    const uint32_t local = done + lane();
    const uint32_t count = local < experts ? totals[local] : 0;
    const uint32_t aligned = aligned_count(plan, count);
    uint32_t end = local * plan.expert_capacity + aligned;
    if (plan.expert_capacity) {
      tallest = max(tallest, __reduce_max_sync(kAllLanes, aligned));
    } else {
      end = packed + inclusive_sum(aligned);
      packed = shfl_from(31, end);
    }
    if (local >= experts) continue;
    place(local, end - aligned);
    if (records) {
      at<uint32_t>(plan.expert_counts)[local] = count;
      at<uint32_t>(plan.expert_offsets)[local] = end;
    }
  }
  return plan.expert_capacity ? min(uint64_t(tallest) * experts, uint64_t(INT32_MAX)) : packed;
}

// Whatever went wrong, a warp leaves counts that keep the caller's kernels inside their tensors.
FERRO_DEVICE void clear_counts(const PlanRef& plan) {
  each_lane(plan.local_experts, [&](uint32_t local) {
    at<uint32_t>(plan.expert_counts)[local] = at<uint32_t>(plan.expert_offsets)[local] = 0;
  });
}

FERRO_DEVICE void record_no_rows(const Call& call) {
  clear_counts(call.plan);
  *at<PlanSummary>(call.plan.summary) = {};
  at<Source>(call.plan.sources)[call.ranks] = {};
}

FERRO_DEVICE uint32_t plan_id(uint64_t epoch) { return uint32_t(epoch) | 1u << PLAN_ID_BITS; }

// When a plan was routed, and among which ranks.
struct PlanStamp {
  uint64_t epoch;
  uint32_t generation, mask;
  uint32_t all_tokens = kNone;
};

// A warp writes the plan's summary, and adds the `totals` of its experts to the counters.
FERRO_DEVICE void record_outcome(const Call& call, PlanStamp stamp, uint32_t rows,
                                 uint32_t overflow, const uint32_t* totals) {
  const PlanRef& plan = call.plan;
  const auto [epoch, generation, mask, all_tokens] = stamp;
  if (overflow) {
    clear_counts(plan);
  } else if (call.ids_kind != IdsKind::OfPlan) {
    each_lane(plan.local_experts,
              [&](uint32_t local) { add_to(counters(call).expert_rows[local], totals[local]); });
  }
  if (lane() != 0) return;
  PlanSummary& summary = *at<PlanSummary>(plan.summary);
  summary.rows = rows;
  summary.overflow = overflow;
  summary.dropped = rows - min(rows, call.header.capacity_rows);
  if (call.ids_kind == IdsKind::OfPlan) {
    // Under another mask the rows would not be where dispatch put them.
    if (summary.mask != mask) summary.id = 0;
    return;
  }
  summary.generation = generation;
  summary.mask = mask;
  summary.all_tokens = all_tokens;
  summary.tokens = call.header.tokens;
  summary.id = plan_id(epoch);
}

// Takes an entry that `src_rank` has sent into the plan.
FERRO_DEVICE void record_entry(const Call& call, uint32_t index, RecvEntry entry,
                               uint32_t src_rank) {
  const PlanRef& plan = call.plan;
  at<float>(plan.row_weights)[value_index(call, entry)] = entry.weight;
  if (!plan.expert_major)
    at<int32_t>(plan.row_ids)[value_index(call, entry)] = entry.expert_or_rank;
  entry.expert_or_rank = src_rank;
  store_vector(plan.entries, index, entry);
}

// The last warp of a grid copies the counts to the host, which polls `ready`.
FERRO_DEVICE void tell_host(const Call& call) {
  const PlanRef& plan = call.plan;
  HostCounts& host = *at<HostCounts>(call.host_counts);
  each_lane(plan.local_experts, [&](uint32_t local) {
    host.expert_counts[local] = at<uint32_t>(plan.expert_counts)[local];
  });
  __syncwarp();
  if (lane() != 0) return;
  const PlanSummary summary = *at<PlanSummary>(plan.summary);
  host.rows = summary.rows;
  host.overflow = summary.overflow;
  ptx::fence_system();
  ptx::store_relaxed(call.host_counts + offsetof(HostCounts, ready), 1);
}

}  // namespace ferro_ep
