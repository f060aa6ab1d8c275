// Which rows make the terms of a combine, and how a term reaches its home's staging memory.
#pragma once
#include "rows.cuh"

struct Terms {
  const Call& call;

  DEVICE uint32_t row_bytes() const { return term(call, TERM_ROW_BYTES); }

  // Whether a rank sums its rows of one token before they travel.
  DEVICE bool presums() const { return call.plan.expert_major && !term(call, TERM_UNSUMMED); }

  DEVICE bool is_presummed(uint8_t flags) const { return presums() && flags && !is_alone(flags); }

  DEVICE bool is_term(uint8_t flags) const {
    return flags & (term(call, TERM_UNSUMMED) ? SLOT_ROUTED : SLOT_LAST);
  }

  // What the home multiplies a slot's term by.
  DEVICE float home_weight(const Slot& slot, uint32_t index) const {
    if (call.weights) return at<float>(call.weights)[index];
    return term(call, TERM_WEIGHTED) && !is_presummed(slot.flags) ? slot.weight : 1;
  }

  // A warp writes some columns of its entries' terms, each to `to`: the sums, and also the single
  // rows if it `copies`. Returns whether this lane's entry was one.
  template <Scalar kScalar, bool kBulk>
  DEVICE bool stage(Slab<kBulk>& slab, const Entry& entry, uint64_t to, Range columns,
                    bool copies) const {
    const uint64_t row = row_at(call.rows, entry.row, row_bytes()) + columns.first;
    const uint32_t bytes = columns.end - columns.first;
    const bool summed = is_presummed(entry.flags), leads_sum = summed && (entry.flags & SLOT_LAST);
    const bool copied = copies && is_term(entry.flags) && !summed;
    to += columns.first;
    if (lanes_where(summed)) {
      const float weight = term(call, TERM_WEIGHTED) ? entry.weight : 1;
      sum_rows<kScalar>(slab, {summed ? row : 0, weight, leads_sum ? to : 0}, bytes, nullptr, 0,
                        ptx::evict_first(), ptx::evict_last());
    }
    copy_rows(slab, copied ? row : 0, lane(), to, bytes, ptx::evict_first(), ptx::evict_last());
    return copied || leads_sum;
  }
};

// Drops these lanes' spent terms from L2, which then need not write them to memory. Each starts on
// a line, and owns the rest of its last.
template <bool kBulk>
DEVICE void discard_terms(Slab<kBulk>& slab, uint32_t lanes, uint64_t address, uint32_t bytes) {
  if (lanes) slab.acquire();
  for (; lanes; lanes &= lanes - 1) {
    const uint64_t start = from_lane(lowest(lanes), address);
    each_lane(div_ceil(bytes, kLineBytes),
              [&](uint32_t line) { ptx::discard_line(start + line * kLineBytes); });
  }
}
