// Which rank owns which expert. Rust has the same rule.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

// Each rank owns consecutive experts. If they do not divide evenly, the first ranks have one more.
class ExpertMap {
 public:
  FERRO_DEVICE explicit ExpertMap(const Call& call)
      : share_(small_div(call.plan.experts, call.ranks)),
        larger_ranks_(call.plan.experts - share_ * call.ranks) {}

  FERRO_DEVICE uint32_t first_expert(uint32_t rank) const {
    return rank * share_ + min(rank, larger_ranks_);
  }

  FERRO_DEVICE uint32_t local_experts(uint32_t rank) const {
    return share_ + (rank < larger_ranks_);
  }

  FERRO_DEVICE uint32_t owner(uint32_t expert) const {
    const bool is_on_larger = expert < larger_ranks_ * (share_ + 1);
    return small_div(is_on_larger ? expert : expert - larger_ranks_, share_ + is_on_larger);
  }

 private:
  uint32_t share_, larger_ranks_;
};

}  // namespace ferro_ep
