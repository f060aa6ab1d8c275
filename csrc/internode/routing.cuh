// Routing across NVLink domains. A source numbers its slots within their bins, and sends the bins'
// totals with its opening. From the totals of all sources, each rank finds where a source's rows
// start, and adds that to the ordinals as they arrive. The leading block does both.
#pragma once
#include "comm/call_header.cuh"
#include "internode/context.cuh"
#include "routing/histogram.cuh"
#include "routing/padding.cuh"
#include "routing/plan.cuh"

namespace ferro_ep {

constexpr uint32_t kMostBins = MAX_EXPERTS + 2 * MAX_RANKS;

// The leading block's tables, in the shared memory of its first warps.
struct OpeningTables {
  CallHeader headers[MAX_RANKS];
  uint32_t totals[kMostBins];
  uint32_t first_rows[kMostBins];  // as in `InternodeState`, but from each expert's start
  uint32_t expert_starts[MAX_EXPERTS];
  uint32_t needed_rows[MAX_RANKS];
};

static_assert(sizeof(OpeningTables) <= uint32_t(MIN_INTERNODE_WARPS) * WARP_SMEM_BYTES);
// A warp holds all bins, and the first piece of a request reaches past them to its frame.
static_assert(sizeof(Opening) + kMostBins * sizeof(uint32_t) + 2 * kLineBytes <= WARP_SMEM_BYTES);

// The block fills the plan's slots with their ordinals, and calls `publish(bin, total)`.
template <class Publish>
FERRO_DEVICE void count_slots(const InternodeCtx& ctx, Publish publish) {
  const Call& call = ctx.call;
  const PlanRef& plan = call.plan;
  const RouteBins bins(call);
  const auto counts_of = [](uint32_t warp) {
    return reinterpret_cast<uint32_t*>(dynamic_shared() + warp * WARP_SMEM_BYTES);
  };
  const uint32_t share = max(div_ceil(call.header.tokens, warps()), 32 / plan.topk);
  const uint32_t busy_warps = div_ceil(call.header.tokens, share);
  const Range tokens = Range{0, call.header.tokens}.step(warp(), share);
  SendSlot* slots = at<SendSlot>(plan.slots);
  uint32_t* counts = counts_of(warp());
  uint32_t& first_bad_slot = control(call).first_bad_slot;
  each_lane(bins.size(), [&](uint32_t bin) { counts[bin] = 0; });
  __syncwarp();

  // 1. Each warp numbers its own slots.
  each_route(
      call, bins, ExpertMap(call), tokens,
      [&](uint32_t index, int64_t id, float weight, const Route& route) {
        const uint32_t bin = row_bin(plan, bins, route.expert, route.rank);
        const uint32_t row_lanes = lanes_of_row_bin(plan, route), below = lanes_below(lane());
        const SendSlot slot{counts[bin] + __popc(row_lanes & below),
                            counts[bins.slots_of(route.rank)] + __popc(route.rank_lanes & below),
                            weight,
                            uint16_t(route.expert),
                            uint8_t(route.rank),
                            route.flags};
        __syncwarp();
        if (index != kNone) slots[index] = route.flags ? slot : SendSlot{};
        if (route.flags) {
          atomicAdd(counts + route.expert, 1);
          atomicAdd(counts + bins.slots_of(route.rank), 1);
          if (route.flags & SLOT_LAST) atomicAdd(counts + bins.tokens_of(route.rank), 1);
        } else if (id != -1) {
          atomicMax(&first_bad_slot, ~index);
        }
        __syncwarp();
      });
  __syncthreads();

  // 2. Each warp's bins become the sums over the warps before it, which it adds to its slots.
  each_thread(bins.size(), [&](uint32_t bin) {
    uint32_t before = 0;
#pragma unroll 1
    for (uint32_t warp = 0; warp < busy_warps; ++warp) {
      const uint32_t counted = counts_of(warp)[bin];
      counts_of(warp)[bin] = before;
      before += counted;
    }
    publish(bin, before);
  });
  if (threadIdx.x == blockDim.x - 1 && first_bad_slot) {
    report_bad_slot(call, ctx.epoch, ~first_bad_slot);
    first_bad_slot = 0;
  }
  __syncthreads();
  const uint32_t end = warp() ? tokens.end * plan.topk : 0;
#pragma unroll 4
  for (uint32_t index = tokens.first * plan.topk + lane(); index < end; index += 32) {
    SendSlot slot = load_vector(slots + index);
    slot.row += counts[row_bin(plan, bins, slot.expert, slot.rank)];
    slot.entry += counts[bins.slots_of(slot.rank)];
    if (slot.flags) slots[index] = slot;
  }
}

// Sums one bin over the openings of all sources, and calls `visit(source, sum before it)`.
template <class Visit>
FERRO_DEVICE uint32_t sum_over_sources(const InternodeCtx& ctx, uint32_t bin, Visit visit) {
  constexpr uint32_t kInFlight = 8;
  uint32_t sum = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < ctx.call.ranks; first += kInFlight) {
    uint32_t counts[kInFlight] = {};
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (first + i >= ctx.call.ranks || !is_live(first + i)) continue;
      const Section section = rank_info(first + i).inlet.section;
      const uint32_t table = ctx.window_mailbox(section.index) + sizeof(Opening);
      counts[i] = rank_info(section.rank).peer.get<uint32_t>(table, bin);
    }
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (first + i < ctx.call.ranks) visit(first + i, sum);
      sum += counts[i];
    }
  }
  return sum;
}

// The block lays out this rank's rows, and says whether every rank has the capacity for its own.
FERRO_DEVICE bool lay_out(const InternodeCtx& ctx, OpeningTables& tables) {
  const Call& call = ctx.call;
  const PlanRef& plan = call.plan;
  const RouteBins bins(call);
  const ExpertMap experts(call);
  const uint32_t me = call.rank, own_first = experts.first_expert(me);
  const uint32_t columns = plan.local_experts + 1;
  each_thread(bins.size(), [&](uint32_t bin) {
    const uint32_t column = bin - own_first < plan.local_experts ? bin - own_first
                            : bin == bins.tokens_of(me)          ? plan.local_experts
                                                                 : kNone;
    // Damaged counts must not place an entry outside the plan.
    const auto record_source = [&](uint32_t source, uint32_t entry, uint32_t tokens) {
      if (bin == bins.slots_of(me))
        at<Source>(plan.sources)[source] = {min(entry, plan.entry_capacity), 0, tokens};
    };
    tables.totals[bin] = sum_over_sources(ctx, bin, [&](uint32_t source, uint32_t before) {
      if (column != kNone) tables.first_rows[source * columns + column] = before;
      record_source(source, before, tables.headers[source].tokens);
    });
    record_source(call.ranks, tables.totals[bin], 0);
    if (bin < plan.experts) tables.expert_starts[bin] = 0;
  });
  __syncthreads();

#pragma unroll 1
  for (uint32_t rank = warp(); rank < call.ranks; rank += warps()) {
    const uint32_t first = experts.first_expert(rank);
    const uint32_t rows = lay_out_experts(
        plan, experts.local_experts(rank), tables.totals + first, rank == me,
        [&](uint32_t local, uint32_t start) { tables.expert_starts[first + local] += start; });
    if (lane() == 0)
      tables.needed_rows[rank] = plan.expert_major ? rows : tables.totals[bins.tokens_of(rank)];
  }
  __syncthreads();

  each_thread(call.ranks * columns, [&](uint32_t index) {
    const uint32_t column = index % columns;
    const uint32_t start =
        column < plan.local_experts ? tables.expert_starts[own_first + column] : 0;
    ctx.state().first_rows[index] = tables.first_rows[index] + start;
  });
  uint32_t overflow = 0;
  if (warp() == 0) {
    const auto needed = [&](uint32_t rank) { return tables.needed_rows[rank]; };
    overflow = HeaderCheck{call, tables.headers, ctx.epoch, true}.overflow(needed);
    const uint32_t mask = digest(call, [](uint32_t rank) { return uint32_t(!is_live(rank)); });
    record_outcome(call, {ctx.epoch, control(call).generation, mask}, needed(me), overflow,
                   tables.totals + own_first);
  }
  return !__syncthreads_or(overflow);
}

// ---- The values that the plan's tables have where no slot sets one ----

FERRO_DEVICE uint32_t clearing_jobs(const PlanRef& plan) {
  constexpr uint32_t kJobValues = 4096;
  if (!plan.expert_major) return div_ceil(plan.budget, kJobValues / plan.topk);
  return plan.alignment > 1 || plan.expert_capacity ? plan.local_experts : 0;
}

// A warp clears the ids of some unused compact rows, or the weights after one expert's rows.
FERRO_DEVICE void clear_unused_values(const PlanRef& plan, uint32_t job) {
  const PlanSummary summary = *at<PlanSummary>(plan.summary);
  if (!plan.expert_major) {
    const Range rows = Range{0, plan.budget}.part(job, clearing_jobs(plan));
    const uint32_t first = max(rows.first, summary.overflow ? 0 : min(summary.rows, rows.end));
    int32_t* ids = at<int32_t>(plan.row_ids) + uint64_t(first) * plan.topk;
    each_lane((rows.end - first) * plan.topk, [&](uint32_t i) { ids[i] = -1; });
  } else if (!summary.overflow) {
    const uint32_t count = at<uint32_t>(plan.expert_counts)[job];
    const uint32_t padded = at<uint32_t>(plan.expert_offsets)[job];
    const uint32_t end = min(max(padded, (job + 1) * plan.expert_capacity), plan.budget);
    const uint32_t first = min(padded - (aligned_count(plan, count) - count), end);
    each_lane(end - first, [&](uint32_t i) { at<float>(plan.row_weights)[first + i] = 0; });
  }
}

// ---- The jobs that wait for no other rank ----

FERRO_DEVICE uint32_t zeroing_jobs(const InternodeCtx& ctx) {
  return ctx.sends_rows() ? padding_jobs(ctx.call.plan) : 0;
}

FERRO_DEVICE uint32_t local_jobs(const InternodeCtx& ctx) {
  return zeroing_jobs(ctx) + (ctx.routes() ? clearing_jobs(ctx.call.plan) : 0);
}

FERRO_DEVICE void run_local_job(const InternodeCtx& ctx, uint32_t job, bool moves) {
  const Call& call = ctx.call;
  if (job >= zeroing_jobs(ctx)) return clear_unused_values(call.plan, job - zeroing_jobs(ctx));
  if (!moves) return;
  // The offsets were made from counts that came over the network, and so are held to the output.
  const Range rows = padding_rows(call.plan, job);
  zero_rows(call, {rows.first, min(rows.end, call.header.capacity_rows)});
}

}  // namespace ferro_ep
