// Routing: count, exchange the counts, give every slot its row, and collect the entries.
//
// The tokens are cut into a part for each block, but blocks claim parts as they start. So a block
// waits only for work that a running block holds, and never for a block that is not scheduled.
#include "routing/histogram.cuh"
#include "routing/ids.cuh"
#include "routing/plan.cuh"
#include "throughput/barrier.cuh"
#include "throughput/collect.cuh"

namespace ferro_ep {

// What a block's threads share, beside the bins in its dynamic memory.
struct RouteShared {
  Source sources[MAX_RANKS + 1];
  Peer peers[MAX_RANKS];
  uint32_t needed_rows[MAX_RANKS];
  uint32_t result;
};

static_assert(sizeof(RouteShared) <= ROUTE_STATIC_BYTES);

class Router {
 public:
  FERRO_DEVICE Router(const Call& call, RouteShared& shared)
      : call_(call),
        plan_(call.plan),
        shared_(shared),
        bins_(call),
        experts_(call),
        epoch_(current_epoch(call)),
        totals_(reinterpret_cast<uint32_t*>(dynamic_shared())),
        bases_(totals_ + bins_.size()),
        warp_counts_(bases_ + bins_.size()) {}

  FERRO_DEVICE void run() {
    Control& state = control(call_);
    each_thread(call_.ranks, [&](uint32_t rank) { shared_.peers[rank] = peer_of(call_, rank); });

    // 1. Claim parts and count their slots. The block that counts the last one opens the call.
    const auto claim = [&] {
      const uint32_t ticket = atomicAdd(&state.tickets, 1);  // in flight beside the check
      return is_poisoned(call_) ? kNone : ticket;
    };
    uint32_t parts = 0;
    for (uint32_t part = thread_result(claim); part < gridDim.x; part = thread_result(claim)) {
      parts |= 1u << part;
      count(part, true);
      if (thread_result([&] { return ptx::arrive(&state.parts_counted); }) == gridDim.x - 1) open();
    }
    if (!parts && thread_result([&] { return state.poisoned; })) {
      if (warp() == 0) record_no_rows(call_);
      if (is_last_block(call_) && lane() == 0) state.parts_counted = state.parts_assigned = 0;
      return;
    }

    // 2. With all ranks' counts, give each slot of those parts its row. The block that finishes the
    // last part closes the call, unless a dispatch is chained to it. Peers may overwrite their
    // counts from then on, so a block that holds no part must not read them.
    const bool is_reporter = parts & 1;
    if (parts && wait_for_counts(is_reporter)) {
      for (uint32_t left = parts; left; left &= ~(1u << highest(left))) {
        const uint32_t part = highest(left);
        if (left != parts) count(part, false);  // only the last part's are still here
        lay_out(part);
        assign_rows(part);
        if (part == 0 && warp() == 0) record();
        clear_tables(part);
        if (call_.is_chained) continue;
        const uint32_t assigned = thread_result([&] { return ptx::arrive(&state.parts_assigned); });
        if (assigned == gridDim.x - 1 && warp() == 0) signal_all(call_, kClosed, epoch_);
      }
    } else if (is_reporter && warp() == 0) {
      record_no_rows(call_);
    }

    // 3. Once all ranks have closed, their send entries are complete. Fetch this rank's.
    const auto is_closed = [&] { return wait_until_closed(call_, epoch_, is_reporter); };
    if (!call_.is_chained && warp_result(is_closed)) {
      const uint32_t grid_warps = gridDim.x * warps(), jobs = collect_jobs(call_, grid_warps);
#pragma unroll 1
      for (uint32_t job = grid_thread() / 32; job < jobs; job += grid_warps)
        collect(call_, job, jobs);
    }

    if (!is_last_block(call_)) return;
    if (lane() == 0) state.parts_counted = state.parts_assigned = 0;
    // A rank that was masked meanwhile may have fetched the entries of a later call.
    if (!ballot(lane() == 0 && is_poisoned(call_)))
      finish_call(call_, epoch_, no_rank_aborted(call_));
    if (call_.host_counts) tell_host(call_);
  }

 private:
  // Runs `compute` in the first warp, after a block barrier, and gives all threads its result.
  template <class Compute>
  FERRO_DEVICE uint32_t warp_result(Compute compute) {
    __syncthreads();
    if (warp() == 0) {
      const uint32_t result = compute();
      if (lane() == 0) shared_.result = result;
    }
    __syncthreads();
    return shared_.result;
  }

  template <class Compute>
  FERRO_DEVICE uint32_t thread_result(Compute compute) {
    return warp_result([&] { return lane() == 0 ? compute() : 0; });
  }

  FERRO_DEVICE uint32_t* own_counts() const { return warp_counts_ + warp() * bins_.size(); }

  FERRO_DEVICE uint32_t* part_counts(uint32_t part) const {
    return at<uint32_t>(call_.window + call_.layout.part_counts) + part * bins_.size();
  }

  // A warp's share of a part.
  FERRO_DEVICE Range own_tokens(uint32_t part) const {
    return Range{0, call_.header.tokens}.part(part, gridDim.x).part(warp(), warps());
  }

  // Counts a part's slots, and leaves in each warp's bins the sum over the warps before it. If it
  // `publishes`, the part's totals go to the window for the other blocks.
  FERRO_DEVICE void count(uint32_t part, bool publishes) {
    uint32_t* counts = own_counts();
    each_lane(bins_.size(), [&](uint32_t bin) { counts[bin] = 0; });
    __syncwarp();
    each_route(call_, bins_, experts_, own_tokens(part),
               [&](uint32_t index, int64_t id, float weight, const Route& route) {
                 // The weights are loaded beside the ids, so that `assign_rows` finds them in L2.
                 ptx::opt_barrier(__float_as_uint(weight));
                 const uint32_t tokens = route.rank_lanes & ballot(route.flags & SLOT_LAST);
                 if (!route.flags) {
                   if (id != -1 && publishes) atomicMax(&control(call_).first_bad_slot, ~index);
                   return;
                 }
                 atomicAdd(counts + route.expert, 1);
                 if (lane() != highest(route.rank_lanes)) return;
                 atomicAdd(counts + bins_.slots_of(route.rank), __popc(route.rank_lanes));
                 atomicAdd(counts + bins_.tokens_of(route.rank), __popc(tokens));
               });
    __syncthreads();
    each_thread(bins_.size(), [&](uint32_t bin) {
      uint32_t before = 0;
#pragma unroll 4
      for (uint32_t* count = warp_counts_ + bin; count < warp_counts_ + warps() * bins_.size();
           count += bins_.size()) {
        const uint32_t counted = *count;
        *count = before;
        before += counted;
      }
      if (publishes) part_counts(part)[bin] = before;
    });
  }

  // Calls `visit(table, count)` with one bin's count in each of the first `size` of the `tables`.
  template <class Visit>
  FERRO_DEVICE void each_count(const uint32_t* tables, uint32_t size, uint32_t bin,
                               Visit visit) const {
    constexpr uint32_t kInFlight = 8;
#pragma unroll 1
    for (uint32_t first = 0; first < size; first += kInFlight) {
      uint32_t counts[kInFlight];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i)
        counts[i] = tables[min(first + i, size - 1) * bins_.size() + bin];
#pragma unroll
      for (uint32_t i = 0; i < kInFlight; ++i)
        if (first + i < size) visit(first + i, counts[i]);
    }
  }

  FERRO_DEVICE uint32_t sum_of_parts(uint32_t parts, uint32_t bin) const {
    uint32_t sum = 0;
    each_count(part_counts(0), parts, bin, [&](uint32_t, uint32_t count) { sum += count; });
    return sum;
  }

  FERRO_DEVICE bool is_active(uint32_t rank) const { return !shared_.peers[rank].is_masked(); }

  // Sends this rank's counts and header to all, and opens the call. A chained dispatch opens too,
  // with a header that lacks what depends on the counts: see `record`.
  FERRO_DEVICE void open() {
    // The last two warps, which mostly have no bins, send a header each.
    if (warp() == warps() - 1) {
      CallHeader header = call_.header;
      header.is_chained = call_.is_chained;
      send_header(call_, epoch_, header);
    } else if (warp() == warps() - 2 && call_.is_chained) {
      CallHeader header = call_.chained_header;
      header.fields[FIELD_PLAN] = plan_id(epoch_);
      send_header(call_, epoch_ + 1, header);
    }
    each_thread(bins_.size(), [&](uint32_t bin) {
      const uint32_t total = sum_of_parts(gridDim.x, bin);
#pragma unroll 1
      for (uint32_t rank = 0; rank < call_.ranks; ++rank) {
        shared_.peers[rank].put(call_.layout.counts, call_.rank * bins_.size() + bin, total);
      }
    });
    __syncthreads();
    if (warp() == 0) signal_all(call_, kOpened, call_.is_chained ? epoch_ + 1 : epoch_);
    uint32_t& first_bad_slot = control(call_).first_bad_slot;
    if (threadIdx.x == 32 && first_bad_slot) {
      report_bad_slot(call_, epoch_, ~first_bad_slot);
      first_bad_slot = 0;
    }
  }

  FERRO_DEVICE HeaderCheck check(bool is_reporter) const {
    return {call_, received_headers(call_, epoch_), epoch_, is_reporter};
  }

  FERRO_DEVICE bool wait_for_counts(bool is_reporter) {
    return warp_result([&] {
      if (!wait_for_all(call_, kOpened, epoch_, is_reporter)) return false;
      if (check(is_reporter).action() == Action::Proceed) return true;
      // Blocks without a part learn of a mismatch as they would of a timeout.
      ptx::store_relaxed(call_.window + kTimedOutRank, call_.rank + 1);
      return false;
    });
  }

  // Turns all ranks' counts into the start of each of a part's bins. With the first part, it also
  // writes the plan's tables.
  FERRO_DEVICE void lay_out(uint32_t part) {
    const bool is_reporter = part == 0;
    const uint32_t* counts = at<uint32_t>(call_.window + call_.layout.counts);
    const uint32_t me = call_.rank, ranks = call_.ranks;
    each_thread(bins_.size(), [&](uint32_t bin) {
      uint32_t total = 0, before = 0;
      each_count(counts, ranks, bin, [&](uint32_t rank, uint32_t count) {
        if (rank == me) before = total;
        if (is_active(rank)) total += count;
      });
      totals_[bin] = total;
      // Send entries stay on this rank, so other ranks' slots do not come before them.
      const bool numbers_entries = bin >= bins_.slots_of(0) && bin < bins_.slots_of(ranks);
      bases_[bin] = (numbers_entries ? 0 : before) + sum_of_parts(part, bin);
    });
    // Where each source's entries start. The last warps go first, as they had no bins above.
#pragma unroll 1
    for (uint32_t rank = warps() - 1 - warp(); rank <= ranks; rank += warps()) {
      const uint32_t* slots = counts + bins_.slots_of(0);
      const CallHeader* headers = received_headers(call_, epoch_);
      Source source{0, 0, rank < ranks && is_active(rank) ? headers[rank].tokens : 0};
      each_lane(ranks, [&](uint32_t other) {
        if (other < rank && is_active(other))
          source.first_entry += slots[other * bins_.size() + me];
        if (other < me && rank < ranks)
          source.first_send_entry += slots[rank * bins_.size() + other];
      });
      source.first_entry = __reduce_add_sync(kAllLanes, source.first_entry);
      source.first_send_entry = __reduce_add_sync(kAllLanes, source.first_send_entry);
      if (lane() == 0) shared_.sources[rank] = source;
      if (lane() == 0 && is_reporter) at<Source>(plan_.sources)[rank] = source;
    }
    __syncthreads();
    // Where each rank's experts start in its output, and its entries among this rank's send
    // entries.
#pragma unroll 1
    for (uint32_t rank = warp(); rank < ranks; rank += warps()) {
      uint32_t first_sent = 0;
      each_lane(rank, [&](uint32_t other) {
        first_sent += counts[me * bins_.size() + bins_.slots_of(other)];
      });
      const uint32_t first = experts_.first_expert(rank);
      const uint32_t rows = lay_out_experts(
          plan_, experts_.local_experts(rank), totals_ + first, is_reporter && rank == me,
          [&](uint32_t local, uint32_t start) { bases_[first + local] += start; });
      first_sent = __reduce_add_sync(kAllLanes, first_sent);
      if (lane() != 0) continue;
      bases_[bins_.slots_of(rank)] += first_sent;
      shared_.needed_rows[rank] = plan_.expert_major ? rows : totals_[bins_.tokens_of(rank)];
    }
    __syncthreads();
  }

  // A warp of the reporting block checks that every rank has the capacity for its rows. It also
  // completes this rank's copy of each chained dispatch's header, as `planned_header` would have.
  FERRO_DEVICE void record() const {
    const auto needed = [&](uint32_t rank) { return shared_.needed_rows[rank]; };
    const uint32_t overflow = check(true).overflow(needed);
    each_active_rank(call_, [&](uint32_t rank) {
      if (!received_headers(call_, epoch_)[rank].is_chained) return;
      CallHeader& header = received_headers(call_, epoch_ + 1)[rank];
      header.needed_rows = needed(rank);
      header.unrouted = overflow ? UNROUTED_OVERFLOW : 0;
    });
    record_outcome(call_, {epoch_, control(call_).generation, mask_digest(call_)},
                   needed(call_.rank), overflow, totals_ + experts_.first_expert(call_.rank));
  }

  // Gives every slot of a part its final row, and writes its send entry. The row may lie past its
  // rank's capacity, but no call follows a plan that has overflowed.
  FERRO_DEVICE void assign_rows(uint32_t part) {
    uint32_t* counts = own_counts();
    each_route(call_, bins_, experts_, own_tokens(part),
               [&](uint32_t index, int64_t, float weight, const Route& route) {
                 const uint32_t row_bin = ferro_ep::row_bin(plan_, bins_, route.expert, route.rank);
                 const uint32_t entry_bin = bins_.slots_of(route.rank), below = lanes_below(lane());
                 const uint32_t row_lanes = lanes_of_row_bin(plan_, route);
                 const SendSlot slot{
                     bases_[row_bin] + counts[row_bin] + __popc(row_lanes & below),
                     bases_[entry_bin] + counts[entry_bin] + __popc(route.rank_lanes & below),
                     weight,
                     uint16_t(route.expert),
                     uint8_t(route.rank),
                     route.flags};
                 __syncwarp();
                 if (index != kNone)
                   store_vector(plan_.slots, index, route.flags ? slot : SendSlot{});
                 if (route.flags) {
                   if (lane() == highest(row_lanes)) counts[row_bin] += __popc(row_lanes);
                   if (lane() == highest(route.rank_lanes))
                     counts[entry_bin] += __popc(route.rank_lanes);
                   const uint16_t local_expert = route.expert - experts_.first_expert(route.rank);
                   const RecvEntry entry{
                       index / plan_.topk,          slot.row,   weight, local_expert,
                       uint8_t(index % plan_.topk), route.flags};
                   store_vector(call_.window + call_.layout.send_entries, slot.entry, entry);
                 }
                 __syncwarp();
               });
  }

  // Gives a part of the plan's tables the values that they have where `collect` sets none.
  FERRO_DEVICE void clear_tables(uint32_t part) {
    // A plan's tables are aligned, and padded to whole vectors.
    const auto fill = [&](uint64_t table, uint32_t words, uint32_t word) {
      const Range vectors = Range{0, div_ceil(words, 4)}.part(part, gridDim.x);
#pragma unroll 1
      for (uint32_t i = vectors.first + threadIdx.x; i < vectors.end; i += blockDim.x) {
        at<uint4>(table)[i] = {word, word, word, word};
      }
    };
    const uint32_t rows = min(shared_.needed_rows[call_.rank], plan_.budget);
    fill(plan_.row_weights, plan_.expert_major ? rows : rows * plan_.topk, 0);
    if (!plan_.expert_major) fill(plan_.row_ids, plan_.budget * plan_.topk, ~0u);

    // Chunks after a source's last entry start at its end.
#pragma unroll 1
    for (uint32_t rank = part; rank < call_.ranks; rank += gridDim.x) {
      const uint32_t chunks = div_ceil(shared_.sources[rank].tokens, call_.chunk_tokens);
#pragma unroll 1
      for (uint32_t chunk = threadIdx.x; chunk <= chunks; chunk += blockDim.x) {
        chunk_entries(plan_, rank)[chunk] = shared_.sources[rank + 1].first_entry;
      }
    }
  }

  const Call& call_;
  const PlanRef& plan_;
  RouteShared& shared_;
  const RouteBins bins_;
  const ExpertMap experts_;
  const uint64_t epoch_;
  uint32_t* const totals_;
  uint32_t* const bases_;
  uint32_t* const warp_counts_;  // [warps][bins]
};

FERRO_KERNEL(route, 1024) {
  __shared__ RouteShared shared;
  ptx::wait_for_earlier_kernels();
  Router(call, shared).run();
}

}  // namespace ferro_ep
