// The wait for rows that another kernel is still writing: see `RowCounters`.
#pragma once
#include "comm/signal.cuh"
#include "comm/status.cuh"

namespace ferro_ep {

class ProducerWait {
 public:
  FERRO_DEVICE explicit ProducerWait(const Call& call) : call_(call), start_(ptx::now_ns()) {}

  // If so, this thread has acquired the row.
  FERRO_DEVICE bool is_produced(uint32_t row) const {
    const RowCounters& counters = call_.row_counters;
    return ptx::load_counter(row_at(counters.address, counter_of(row), 4)) >= counters.threshold;
  }

  // The warp calls this between two looks at a `row` that it lacks. If it returns true, the call
  // has failed, and one warp of the grid has reported why.
  FERRO_DEVICE bool gives_up(uint64_t epoch, uint32_t row) {
    __nanosleep(100);
    if (++looks_ % kPollsPerCheck) return false;
    const uint64_t waited = max(int64_t(ptx::now_ns() - start_), int64_t(0));
    const uint32_t blamed = shfl_from(0, timed_out_rank(call_));
    const bool is_over =
        waited > call_.timeout_ns || blamed != kNone || interrupt_.ends(call_, waited);
    if (!ballot(is_over)) return false;
    if (ballot(lane() == 0 && atomicExch(&control(call_).poisoned, 1))) return true;
    if (blamed != kNone) {
      report_timeout(call_, epoch, blamed, [](uint32_t) { return false; });
    } else if (lane() == 0) {
      report(call_, epoch, Fault::Unproduced, call_.rank, counter_of(row),
             call_.row_counters.threshold);
    }
    return true;
  }

 private:
  FERRO_DEVICE uint32_t counter_of(uint32_t row) const {
    const RowCounters& counters = call_.row_counters;
    return row / counters.group_rows * counters.group_counters +
           row % counters.group_rows / counters.block_rows;
  }

  const Call& call_;
  const uint64_t start_;
  uint32_t looks_ = 0;
  InterruptCheck interrupt_;
};

}  // namespace ferro_ep
