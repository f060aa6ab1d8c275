// What the receiver of a low-latency dispatch makes of the counts of its lists.
#pragma once
#include "low_latency/flags.cuh"
#include "low_latency/lists.cuh"

namespace ferro_ep {

// For each column, the sums of the counts of the first 0, 1, 2 and up to all source ranks.
class CountSums {
 public:
  FERRO_DEVICE explicit CountSums(const Call& call)
      : call_(call), columns_(kFirstExpert + call.plan.local_experts) {}

  // The block's workers make them, with a lane for each rank. A count that is late is taken for 0,
  // and the thread that lacks it returns false.
  FERRO_DEVICE bool add_up(const LowLatencyCtx& ctx) const {
    const uint32_t bits = call_.ll_schedule.rank_lanes_log2, position = lane() & lanes_below(bits);
    const uint32_t start = ptx::now_ns();
    bool has_all = true;
#pragma unroll 1
    for (uint32_t column = (threadIdx.x - 32) >> bits; ballot(column < columns_);
         column += (blockDim.x - 32) >> bits) {
      uint32_t sum = 0;
#pragma unroll 1
      for (uint32_t rank = position; ballot(rank < call_.ranks); rank += 32) {
        const bool exists = column < columns_ && rank < call_.ranks;
        uint64_t count =
            wait_for_count(ctx, exists && is_active(rank % MAX_RANKS), rank, column, start);
        if (count >> kCountBits) count = 0, has_all = false;
        sum = shfl_from(31, sum) + inclusive_sum(count, 1u << bits);
        if (exists && rank == 0) before(0)[column] = 0;
        if (exists) before(rank + 1)[column] = sum;
      }
    }
    ptx::sync_later_warps();
    return has_all;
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
  // A warp waits briefly for its lanes' counts. One that has not come has bits above `kCountBits`.
  FERRO_DEVICE uint64_t wait_for_count(const LowLatencyCtx& ctx, bool is_wanted, uint32_t rank,
                                       uint32_t column, uint32_t start) const {
    const LowLatencyLayout& ll_buffers = call_.layout.ll_buffers;
    const uint64_t address = row_at(call_.window + ctx.in_buffer(ll_buffers.counts),
                                    rank * ll_buffers.count_stride + column, 8);
    const uint32_t limit = rank == call_.rank ? kOwnBlocksNs : kPeersNs;
    uint64_t count = is_wanted ? ~0ull : 0;
    uint32_t waited = 0;
#pragma unroll 1
    do {
      if (count >> kCountBits) count = ptx::load_relaxed(address) ^ count_tag(ctx);
      if (count >> kCountBits) waited = uint32_t(ptx::now_ns()) - start;
    } while (ballot(count >> kCountBits) && !ballot(waited > limit));
    if (column == 0) count_wait(call_, rank, waited);
    return count;
  }

  const Call& call_;
  const uint32_t columns_;
};

}  // namespace ferro_ep
