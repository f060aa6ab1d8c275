// Top-k slots, as the lanes of a warp hold them.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

FERRO_DEVICE bool is_alone(uint8_t flags) { return (flags & SLOT_ALONE) == SLOT_ALONE; }

// The flags of this lane's slot, given the lanes of its group.
FERRO_DEVICE uint8_t group_flags(uint32_t group) {
  return SLOT_ROUTED | (lane() == lowest(group) ? SLOT_FIRST : 0) |
         (lane() == highest(group) ? SLOT_LAST : 0);
}

// Whether dispatch writes a row for the slot. A compact group's row stands at its last slot.
FERRO_DEVICE bool has_row(const PlanRef& plan, uint8_t flags) {
  return flags & (plan.expert_major ? SLOT_ROUTED : SLOT_LAST);
}

// A warp takes whole tokens at a time, with a lane for each top-k slot.
struct SlotLane {
  uint32_t token;  // among the warp's
  uint32_t slot;
  uint32_t token_lanes;

  FERRO_DEVICE explicit SlotLane(uint32_t topk)
      : token(lane() / topk),
        slot(lane() % topk),
        token_lanes(lanes_through(topk - 1) << (lane() - slot)) {}
};

// Where an entry's id and weight stand in the tables of received rows.
FERRO_DEVICE uint64_t value_index(const Call& call, const RecvEntry& entry) {
  return call.plan.expert_major ? entry.row : row_at(entry.slot, entry.row, call.plan.topk);
}

// Where a plan's entry stands among the send entries of its source rank.
FERRO_DEVICE uint32_t send_entry_index(const Source& source, uint32_t entry) {
  return entry - source.first_entry + source.first_send_entry;
}

}  // namespace ferro_ep
