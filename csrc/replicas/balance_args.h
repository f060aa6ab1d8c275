// The private memory of a balancer, which Rust allocates.
#pragma once
#include "kernel_args.h"

namespace ferro_ep {

// What one physical expert takes of this rank's slots that name its logical expert.
struct alignas(8) Share {
  uint32_t end;   // it takes the ordinals below this that no earlier copy takes
  uint32_t next;  // the next copy of the logical expert, or ~0
};

struct BalanceTables {
  // Only the host writes these.
  uint32_t domain_of[MAX_RANKS];
  uint32_t member_of[MAX_RANKS];  // a rank's position in its domain

  uint32_t first_copy[MAX_EXPERTS];  // by logical expert: its first physical one, or ~0
  Share shares[MAX_EXPERTS];         // by physical expert
};

}  // namespace ferro_ep
