// Which rows make the addends of a combine, and with what weights.
#pragma once
#include "copy/rows.cuh"
#include "routing/ids.cuh"
#include "routing/slots.cuh"

namespace ferro_ep {

struct CombineRule {
  const Call& call;

  FERRO_DEVICE uint32_t row_bytes() const { return field(call, FIELD_ROW_BYTES); }

  // Whether the experts' rank makes a partial sum of its rows of one token before they travel.
  FERRO_DEVICE bool presums() const {
    return call.plan.expert_major && !field(call, FIELD_UNSUMMED);
  }

  FERRO_DEVICE bool is_presummed(uint8_t flags) const {
    return presums() && flags && !is_alone(flags);
  }

  FERRO_DEVICE bool is_addend(uint8_t flags) const {
    return flags & (field(call, FIELD_UNSUMMED) ? SLOT_ROUTED : SLOT_LAST);
  }

  // Whether the addend is one of the experts' rows as it is.
  FERRO_DEVICE bool is_single(uint8_t flags) const {
    return is_addend(flags) && !is_presummed(flags);
  }

  // A slot as the source rank sums it: with the weight of its addend, and changed as
  // `Sum::topk_idx` says if the call has ids.
  FERRO_DEVICE SendSlot at_source(SendSlot slot, uint32_t index) const {
    const int64_t id = call.ids ? given_expert_id(call, index) : slot.expert;
    if (!field(call, FIELD_WEIGHTED) || is_presummed(slot.flags)) slot.weight = 1;
    if (call.weights) slot.weight = at<float>(call.weights)[index];
    if (id != slot.expert) slot.weight = __uint_as_float(kNone);  // NaN
    if (id < 0) slot.flags = 0;
    return slot;
  }

  // What the experts' rank multiplies a row by. The source rank weighs a row that travels alone.
  FERRO_DEVICE float expert_weight(const RecvEntry& entry) const {
    return field(call, FIELD_WEIGHTED) && is_presummed(entry.flags) ? entry.weight : 1;
  }
};

// Sorts each token's addends over its lanes.
FERRO_DEVICE Addend by_rank(const Call& call, Addend mine, uint32_t rank,
                            const SlotLane& position) {
  const uint32_t first = lane() - position.slot, key = rank * MAX_TOPK + position.slot;
  uint32_t order = 0, source = lane();
#pragma unroll 1
  for (uint32_t slot = 0; slot < call.plan.topk; ++slot)
    order += shfl_from(first + slot, key) < key;
#pragma unroll 1
  for (uint32_t slot = 0; slot < call.plan.topk; ++slot) {
    if (shfl_from(first + slot, order) == position.slot) source = first + slot;
  }
  const Addend sorted{shfl_from(source, mine.from), shfl_from(source, mine.weight)};
  // Lanes after the last whole token have wrapped around.
  return first + call.plan.topk <= 32 ? sorted : Addend{};
}

}  // namespace ferro_ep
