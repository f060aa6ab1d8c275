// The last step of routing: a rank fetches its entries from the send entries of all ranks.
#pragma once
#include "routing/plan.cuh"

namespace ferro_ep {

FERRO_DEVICE uint32_t* chunk_entries(const PlanRef& plan, uint32_t src_rank) {
  return at<uint32_t>(plan.chunk_entries) + src_rank * plan.chunk_stride;
}

// The jobs that cut each source's entries into equal parts, for about so many warps.
FERRO_DEVICE uint32_t collect_jobs(const Call& call, uint32_t warps) {
  return max(warps / call.ranks, 1u) * call.ranks;
}

FERRO_DEVICE uint32_t collected_rank(const Call& call, uint32_t job) {
  return (call.rank + job) % call.ranks;
}

// A warp does one of those jobs, once its source has closed the routing. The send entries stay
// unchanged until this rank takes part in a later call, unless the source has masked it. It may
// then fetch anything, so an entry is checked before it is used as an index.
FERRO_DEVICE void collect(const Call& call, uint32_t job, uint32_t jobs) {
  constexpr uint32_t kInFlight = 4;
  const PlanRef& plan = call.plan;
  const uint32_t src_rank = collected_rank(call, job);
  const Peer peer = peer_of(call, src_rank);
  const PlanSummary summary = *at<PlanSummary>(plan.summary);
  const Source source = at<Source>(plan.sources)[src_rank];
  const Range all{source.first_entry, at<Source>(plan.sources)[src_rank + 1].first_entry};
  const uint32_t part_entries = round_up(div_ceil(all.end - all.first, jobs / call.ranks), 32);
  const Range part = all.step(job / call.ranks, part_entries);
  if (summary.overflow || part.first == part.end) return;

  const auto fetch = [&](uint32_t index) {
    return peer.get_vector<RecvEntry>(call.layout.send_entries, send_entry_index(source, index));
  };
  // The token of the entry before the warp's next.
  uint32_t edge = lane() == 0 && part.first > all.first ? fetch(part.first - 1).token : 0;
#pragma unroll 1
  for (uint32_t first = part.first; first < part.end; first += 32 * kInFlight) {
    RecvEntry entries[kInFlight] = {};
#pragma unroll
    for (uint32_t i = 0; i < kInFlight; ++i) {
      if (first + 32 * i + lane() < part.end) entries[i] = fetch(first + 32 * i + lane());
    }
#pragma unroll 1
    for (uint32_t next = first; next < min(part.end, first + 32 * kInFlight); next += 32) {
      const RecvEntry entry = entries[0];
#pragma unroll
      for (uint32_t i = 1; i < kInFlight; ++i) entries[i - 1] = entries[i];
      const uint32_t neighbour = __shfl_up_sync(kAllLanes, entry.token, 1);
      const uint32_t index = next + lane(), previous = lane() ? neighbour : edge;
      edge = shfl_from(31, entry.token);
      if (index >= part.end || entry.row >= summary.rows || entry.token >= source.tokens ||
          entry.slot >= plan.topk)
        continue;

      record_entry(call, index, entry, src_rank);
      // This entry is the first of every chunk that starts after the entry before it.
      const uint32_t shift = highest(call.chunk_tokens);
#pragma unroll 1
      for (uint32_t chunk = index > all.first ? (previous >> shift) + 1 : 0;
           chunk <= entry.token >> shift; ++chunk) {
        chunk_entries(plan, src_rank)[chunk] = index;
      }
    }
  }
}

}  // namespace ferro_ep
