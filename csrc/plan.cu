// Routing, in three kernels so that no block waits for another of its grid.
//
// A slot counts in up to three bins: its expert's slots, its rank's slots, and its rank's tokens.
// Its ordinal in a bin, plus what earlier blocks and ranks counted there, is its final place.
#include "signal.cuh"

struct Bins {
  uint32_t experts, ranks;

  DEVICE explicit Bins(const Call& call) : experts(call.plan.experts), ranks(call.ranks) {}
  DEVICE uint32_t size() const { return experts + 2 * ranks; }
  DEVICE uint32_t slots_of(uint32_t rank) const { return experts + rank; }
  DEVICE uint32_t tokens_of(uint32_t rank) const { return experts + ranks + rank; }

  DEVICE uint32_t first_expert(uint32_t rank) const {
    return rank * (experts / ranks) + min(rank, experts % ranks);
  }

  DEVICE uint32_t owner(uint32_t expert) const {
    const uint32_t share = experts / ranks, larger = experts % ranks;
    return expert < larger * (share + 1) ? expert / (share + 1) : (expert - larger) / share;
  }
};

struct Range {
  uint32_t first, end;

  DEVICE Range part(uint32_t index, uint32_t parts) const {
    const uint32_t size = div_ceil(end - first, parts);
    return {min(end, first + index * size), min(end, first + (index + 1) * size)};
  }
};

DEVICE Range block_tokens(const Call& call) {
  return Range{0, call.greeting.tokens}.part(blockIdx.x, gridDim.x);
}

DEVICE int64_t expert_id(const Call& call, uint32_t index) {
  return call.wide_ids ? at<int64_t>(call.ids)[index] : at<int32_t>(call.ids)[index];
}

// Adds the starts of a slot's bins to its ordinals.
DEVICE Slot shifted(const Call& call, Slot slot, const uint32_t* starts) {
  const Bins bins(call);
  slot.row += starts[call.plan.expert_major ? slot.expert : bins.tokens_of(slot.rank)];
  slot.entry += starts[bins.slots_of(slot.rank)];
  return slot;
}

DEVICE uint32_t sum_of(const uint32_t* values, uint32_t count, uint32_t stride) {
  uint32_t sum = 0;
#pragma unroll 8
  for (uint32_t i = 0; i < count; ++i) sum += values[i * stride];
  return sum;
}

// A warp gives the slots of its tokens their ordinals among those tokens.
DEVICE void count_slots(const Call& call, Range tokens, uint32_t* counts) {
  const Bins bins(call);
  const uint32_t topk = call.plan.topk, step = 32 / topk * topk, end = tokens.end * topk;
  const uint32_t token_lanes = SlotLane(topk).token_lanes, below = lanes_below(lane());
  int64_t next_id;
  float next_weight;
  const auto fetch = [&](uint32_t index) {
    const bool inside = lane() < step && index < end;
    next_id = inside ? expert_id(call, index) : -1;
    next_weight = inside && call.weights ? at<float>(call.weights)[index] : 1;
  };
  fetch(tokens.first * topk + lane());
  for (uint32_t first = tokens.first * topk; first < end; first += step) {
    const uint32_t index = first + lane();
    const int64_t id = next_id;
    const float weight = next_weight;
    fetch(index + step);

    const bool routed = id >= 0 && id < bins.experts;
    if (!routed && id != -1) atomicMax(&control(call).first_bad_slot, ~index);
    const uint32_t expert = routed ? id : 0, rank = bins.owner(expert);
    const uint32_t routed_lanes = lanes_where(routed);
    const uint32_t same_expert = __match_any_sync(kAllLanes, expert) & routed_lanes;
    const uint32_t same_rank = __match_any_sync(kAllLanes, rank) & routed_lanes;
    const uint32_t group = same_rank & token_lanes;
    const bool last = routed && lane() == highest(group);
    const uint32_t same_rank_tokens = same_rank & lanes_where(last);

    Slot slot{};
    if (routed) {
      slot.row = __popc((call.plan.expert_major ? same_expert : same_rank_tokens) & below);
      slot.entry = __popc(same_rank & below);
      slot.weight = weight;
      slot.expert = expert;
      slot.rank = rank;
      slot.flags = SLOT_ROUTED | (last ? SLOT_LAST : 0) | (__popc(group) == 1 ? SLOT_ALONE : 0);
      slot = shifted(call, slot, counts);
    }
    if (lane() < step && index < end) at<Slot>(call.plan.slots)[index] = slot;
    __syncwarp();
    if (routed && lane() == highest(same_expert)) counts[expert] += __popc(same_expert);
    if (routed && lane() == highest(same_rank)) {
      counts[bins.slots_of(rank)] += __popc(same_rank);
      counts[bins.tokens_of(rank)] += __popc(same_rank_tokens);
    }
    __syncwarp();
  }
}

// A warp lays out one rank's experts, and returns the rows that the rank needs.
DEVICE uint32_t lay_out_experts(const Call& call, uint32_t rank, const uint32_t* totals,
                                uint32_t* bases) {
  const Bins bins(call);
  const PlanRef& plan = call.plan;
  const uint32_t first = bins.first_expert(rank), experts = bins.first_expert(rank + 1) - first;
  uint32_t packed = 0, tallest = plan.expert_capacity;
  for (uint32_t done = 0; done < experts; done += 32) {
    const uint32_t local = done + lane();
    const uint32_t count = local < experts ? totals[first + local] : 0;
    const uint32_t aligned = round_up(count, plan.alignment);
    uint32_t end = aligned;
#pragma unroll
    for (uint32_t distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kAllLanes, end, distance);
      if (lane() >= distance) end += earlier;
    }
    end += packed;
    packed = from_lane(31, end);
    tallest = max(tallest, __reduce_max_sync(kAllLanes, aligned));
    if (plan.expert_capacity) end = local * plan.expert_capacity + aligned;
    if (local >= experts) continue;
    bases[first + local] += end - aligned;
    if (rank == call.rank) {
      at<uint32_t>(plan.expert_counts)[local] = count;
      at<uint32_t>(plan.expert_offsets)[local] = end;
    }
  }
  if (!plan.expert_major) return totals[bins.tokens_of(rank)];
  return plan.expert_capacity ? min(uint64_t(tallest) * experts, uint64_t(INT32_MAX)) : packed;
}

// A block turns all ranks' counts into this rank's tables, and into the start of each of its bins.
DEVICE void lay_out(const Call& call, uint64_t epoch, uint32_t* scratch) {
  const Bins bins(call);
  const PlanRef& plan = call.plan;
  const uint32_t* counts = at<uint32_t>(call.window + call.layout.counts);
  uint32_t *totals = scratch, *bases = totals + bins.size(), *needed = bases + bins.size();

  for (uint32_t bin = threadIdx.x; bin < bins.size(); bin += blockDim.x) {
    uint32_t total = 0, before = 0;
#pragma unroll 8
    for (uint32_t rank = 0; rank < call.ranks; ++rank) {
      if (rank == call.rank) before = total;
      total += counts[rank * bins.size() + bin];
    }
    totals[bin] = total;
    bases[bin] = before;
  }
  __syncthreads();
  for (uint32_t rank = warp(); rank <= call.ranks; rank += blockDim.x / 32) {
    uint32_t first_entry = 0, outbox_entry = 0, outbox_start = 0;
    for (uint32_t other = lane(); other < call.ranks; other += 32) {
      const uint32_t* slots = counts + bins.slots_of(0);
      if (other < rank) first_entry += slots[other * bins.size() + call.rank];
      if (other < rank) outbox_start += slots[call.rank * bins.size() + other];
      if (other < call.rank && rank < call.ranks) outbox_entry += slots[rank * bins.size() + other];
    }
    const Source source{__reduce_add_sync(kAllLanes, first_entry),
                        __reduce_add_sync(kAllLanes, outbox_entry),
                        rank < call.ranks ? greeting_of(call, rank).tokens : 0};
    if (lane() == 0) at<Source>(plan.sources)[rank] = source;
    if (rank == call.ranks) break;
    outbox_start = __reduce_add_sync(kAllLanes, outbox_start);
    const uint32_t rows = lay_out_experts(call, rank, totals, bases);
    if (lane() == 0) bases[bins.slots_of(rank)] = outbox_start, needed[rank] = rows;
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < bins.size(); bin += blockDim.x) {
    at<uint32_t>(call.window + call.layout.bases)[bin] = bases[bin];
  }
  if (warp() != 0) return;

  const uint32_t overflow = find_overflow(call, true, [&](uint32_t rank) { return needed[rank]; });
  for (uint32_t local = lane(); overflow && local < plan.local_experts; local += 32) {
    at<uint32_t>(plan.expert_counts)[local] = at<uint32_t>(plan.expert_offsets)[local] = 0;
  }
  if (lane() == 0) {
    const uint32_t id = max(uint32_t(epoch), 1u);
    *at<PlanHeader>(plan.header) = {needed[call.rank], overflow, call.greeting.tokens, id};
    control(call).skipped = overflow != 0;
  }
}

DEVICE void report_bad_slot(const Call& call) {
  const uint32_t complement = control(call).first_bad_slot, index = ~complement;
  if (!complement) return;
  control(call).first_bad_slot = 0;
  report(call, FAULT_BAD_EXPERT, call.rank, index / call.plan.topk, index % call.plan.topk,
         expert_id(call, index), call.plan.experts);
}

// Counts. The last block exchanges the counts, which opens the call, and lays out all ranks' rows.
KERNEL(count_routes, 1024) {
  __shared__ bool proceed;
  if (control(call).spent) return;
  const uint64_t epoch = current_epoch(call);
  const uint32_t bins = Bins(call).size(), warps = blockDim.x / 32, topk = call.plan.topk;
  uint32_t* counts = reinterpret_cast<uint32_t*>(dynamic_shared());  // [warps][bins]
  uint32_t* own_counts = counts + warp() * bins;
  uint32_t* block_counts = at<uint32_t>(call.window + call.layout.block_counts);
  const Range tokens = block_tokens(call).part(warp(), warps);

  for (uint32_t bin = lane(); bin < bins; bin += 32) own_counts[bin] = 0;
  __syncwarp();
  count_slots(call, tokens, own_counts);
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    uint32_t before = 0;
    for (uint32_t i = bin; i < warps * bins; i += bins) {
      const uint32_t count = counts[i];
      counts[i] = before;
      before += count;
    }
    block_counts[blockIdx.x * bins + bin] = before;
  }
  __syncthreads();
  Slot* slots = at<Slot>(call.plan.slots);
  for (uint32_t i = tokens.first * topk + lane(); i < tokens.end * topk; i += 32) {
    slots[i] = shifted(call, slots[i], own_counts);
  }

  const bool last = is_last_block(call);
  if (threadIdx.x == 0) proceed = last;
  __syncthreads();
  if (!proceed) return;
  for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    counts[bin] = sum_of(block_counts + bin, gridDim.x, bins);
  }
  __syncthreads();
  for (uint32_t rank = warp(); rank < call.ranks; rank += warps) {
    uint32_t* theirs = at<uint32_t>(window_of(call, rank) + call.layout.counts) + call.rank * bins;
    for (uint32_t bin = lane(); bin < bins; bin += 32) theirs[bin] = counts[bin];
  }
  __syncthreads();
  if (warp() == 0) {
    greet(call, epoch, call.greeting);
    if (lane() == 0) report_bad_slot(call);
    const bool agreed = hear_greetings(call, epoch, true) == Verdict::Proceed;
    if (lane() == 0) proceed = agreed, control(call).skipped = !agreed;
  }
  __syncthreads();
  if (proceed) lay_out(call, epoch, counts);
}

// The grid fills `count` words. A plan's parts are aligned, and padded to whole vectors.
DEVICE void fill(uint64_t address, uint64_t count, uint32_t word) {
  for (uint64_t i = grid_thread(); i * 4 < count; i += grid_threads()) {
    at<uint4>(address)[i] = {word, word, word, word};
  }
}

// Gives every slot its final row and leaves its entry in the outbox, which closes the call. Has
// the same blocks as `count_routes`.
KERNEL(place_routes, 1024) {
  __shared__ uint32_t starts[MAX_EXPERTS + 2 * MAX_RANKS];
  if (control(call).spent) return;
  const uint64_t epoch = current_epoch(call);
  const Bins bins(call);
  const PlanRef& plan = call.plan;

  if (!control(call).skipped) {
    const uint32_t* block_counts = at<uint32_t>(call.window + call.layout.block_counts);
    for (uint32_t bin = threadIdx.x; bin < bins.size(); bin += blockDim.x) {
      starts[bin] = at<uint32_t>(call.window + call.layout.bases)[bin] +
                    sum_of(block_counts + bin, blockIdx.x, bins.size());
    }
    __syncthreads();
    const Range tokens = block_tokens(call);
    for (uint32_t i = tokens.first * plan.topk + threadIdx.x; i < tokens.end * plan.topk;
         i += blockDim.x) {
      Slot slot = at<Slot>(plan.slots)[i];
      if (!slot.flags) continue;
      at<Slot>(plan.slots)[i] = slot = shifted(call, slot, starts);
      const uint16_t local_expert = slot.expert - bins.first_expert(slot.rank);
      at<Entry>(call.window + call.layout.outbox)[slot.entry] = {
          i / plan.topk, slot.row, slot.weight, local_expert, uint8_t(i % plan.topk), slot.flags};
    }
    // Chunks after a source's last entry start at its end; `collect_routes` sets the others.
    const Source* sources = at<Source>(plan.sources);
    for (uint32_t rank = grid_thread() / 32; rank < call.ranks; rank += grid_threads() / 32) {
      uint32_t* chunk_entries = at<uint32_t>(plan.chunk_entries) + rank * plan.chunk_stride;
      const uint32_t chunks = div_ceil(sources[rank].tokens, call.chunk_tokens);
      const uint32_t end = sources[rank + 1].first_entry;
      for (uint32_t chunk = lane(); chunk <= chunks; chunk += 32) chunk_entries[chunk] = end;
    }
  }
  const uint64_t rows = min(at<PlanHeader>(plan.header)->rows, plan.budget);
  fill(plan.row_weights, plan.expert_major ? rows : rows * plan.topk, 0);
  if (!plan.expert_major) fill(plan.row_ids, uint64_t(plan.budget) * plan.topk, ~0u);
  close_call(call, epoch);
}

// Fetches this rank's entries from all outboxes. They stay until this rank opens its next call.
KERNEL(collect_routes, 1024) {
  __shared__ Source sources[MAX_RANKS + 1];
  __shared__ uint64_t outboxes[MAX_RANKS];
  const PlanRef& plan = call.plan;
  if (threadIdx.x <= call.ranks) sources[threadIdx.x] = at<Source>(plan.sources)[threadIdx.x];
  if (threadIdx.x < call.ranks) outboxes[threadIdx.x] = window_of(call, threadIdx.x) + call.layout.outbox;
  if (control(call).spent || control(call).skipped) return;
  __syncthreads();

  const uint32_t entries = sources[call.ranks].first_entry;
  for (uint32_t i = grid_thread(); i - lane() < entries; i += grid_threads()) {
    const uint32_t rank = source_of(sources, call.ranks, i);
    const Entry* theirs = at<Entry>(outboxes[rank]) + outbox_index(sources[rank], i);
    const bool follows = i < entries && i > sources[rank].first_entry;
    const Entry entry = i < entries ? *theirs : Entry{};
    const uint32_t edge = lane() == 0 && follows ? theirs[-1].token : 0;
    const uint32_t neighbour = __shfl_up_sync(kAllLanes, entry.token, 1);
    if (i >= entries) continue;

    at<Entry>(plan.entries)[i] = entry;
    at<float>(plan.row_weights)[value_index(call, entry)] = entry.weight;
    if (!plan.expert_major) at<int32_t>(plan.row_ids)[value_index(call, entry)] = entry.local_expert;
    uint32_t* chunk_entries = at<uint32_t>(plan.chunk_entries) + rank * plan.chunk_stride;
    const uint32_t first = follows ? (lane() ? neighbour : edge) / call.chunk_tokens + 1 : 0;
    for (uint32_t chunk = first; chunk <= entry.token / call.chunk_tokens; ++chunk) {
      chunk_entries[chunk] = i;
    }
  }
}
