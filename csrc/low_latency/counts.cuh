// What the receiver of a low-latency dispatch makes of the counts of its lists.
#pragma once
#include "low_latency/lists.cuh"

namespace ferro_ep {

// For each column, the sums of the counts of the first 0, 1, 2 and up to all source ranks.
class CountSums {
 public:
  FERRO_DEVICE explicit CountSums(const Call& call)
      : call_(call), columns_(kFirstExpert + call.plan.local_experts) {}

  // The block makes them, with a lane for each rank.
  FERRO_DEVICE void add_up(const LowLatencyCtx& ctx) const {
    const uint32_t bits = call_.ll_schedule.rank_lanes_log2, position = lane() & lanes_below(bits);
    const uint64_t counts = call_.window + ctx.in_buffer(call_.layout.ll_buffers.counts);
#pragma unroll 1
    for (uint32_t column = threadIdx.x >> bits; ballot(column < columns_);
         column += blockDim.x >> bits) {
      const auto exists = [&](uint32_t rank) { return column < columns_ && rank < call_.ranks; };
      const auto count = [&](uint32_t rank) {
        return ptx::load_word_if(
            exists(rank) && is_active(rank % MAX_RANKS),
            row_at(counts, rank * call_.layout.ll_buffers.count_stride + column, 4), 0);
      };
      uint32_t next = count(position), sum = 0;
      if (exists(position) && position == 0) before(0)[column] = 0;
#pragma unroll 1
      for (uint32_t rank = position; ballot(rank < call_.ranks); rank += 32) {
        const uint32_t own = next;
        next = count(rank + 32);
        sum = shfl_from(31, sum) + inclusive_sum(own, 1u << bits);
        if (exists(rank)) before(rank + 1)[column] = sum;
      }
    }
    __syncthreads();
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
  const Call& call_;
  const uint32_t columns_;
};

}  // namespace ferro_ep
