// Combine. A home pulls each term from where it lies if it can see it there. Every other term,
// and the sum of a rank's several rows for one token, is pushed into the home's ring first.
#include "rows.cuh"
#include "schedule.cuh"

template <bool kBulk, Scalar kScalar>
struct Combine {
  static constexpr bool kHomeProduces = false;

  const Call& call;
  Slab<kBulk>& slab;
  uint64_t remote_bytes = 0;

  DEVICE bool serves(const Peer& peer) const { return presums() || !peer.rows; }
  DEVICE bool serves_itself() const { return presums(); }
  DEVICE uint32_t local_jobs() const { return 0; }
  DEVICE void local(uint32_t) {}

  DEVICE void entries(uint32_t home, const EntryLane& mine) {
    const Entry& entry = mine.entry;
    const uint64_t row = row_at(call.rows, entry.row, row_bytes());
    const uint64_t to = staged(peer_table()[home].window, entry.token, entry.slot);
    const bool read_in_place = home == call.rank || peer_table()[call.rank].rows;
    const bool summed = is_presummed(entry.flags);
    const bool copied = is_term(entry.flags) && !summed && !read_in_place;
    const bool leads_sum = summed && (entry.flags & SLOT_LAST);
    if (home != call.rank && (copied || leads_sum)) remote_bytes += row_bytes();

    if (lanes_where(summed)) {
      const Addend addend{summed ? row : 0, weight(entry.weight), leads_sum ? to : 0};
      sum_rows<kScalar>(slab, addend, row_bytes(), nullptr, 0, ptx::evict_first(), ptx::evict_last());
    }
    copy_rows(slab, copied ? row : 0, lane(), to, row_bytes(), ptx::evict_first(), ptx::evict_last());
  }

  DEVICE void tokens(const TokenLane& mine) {
    const Slot& slot = mine.slot;
    Addend addend{0, 1, 0};
    bool in_ring = false;
    if (is_term(slot.flags)) {
      const uint64_t rows = slot.rank == call.rank ? call.rows : peer_table()[slot.rank].rows;
      if (rows && !is_presummed(slot.flags)) {
        addend.from = row_at(rows, slot.row, row_bytes());
        if (slot.rank != call.rank) remote_bytes += row_bytes();
      } else {
        addend.from = staged(call.window, mine.token, mine.position.slot);
        in_ring = true;
      }
      if (call.weights) {
        addend.weight = at<float>(call.weights)[mine.token * call.plan.topk + mine.position.slot];
      } else if (!is_presummed(slot.flags)) {
        addend.weight = weight(slot.weight);
      }
    }
    if (mine.has_token && lane() == highest(mine.position.token_lanes)) {
      addend.to = row_at(call.tokens, mine.token, row_bytes());
    }
    // Rows that pass through make way in L2 for those in the ring, if there are any.
    const uint64_t policy = serves(peer_table()[call.rank]) ? ptx::evict_first() : ptx::evict_normal();
    sum_rows<kScalar>(slab, addend, row_bytes(), call.biases, call.tokens, policy, ptx::evict_first());
    discard(lanes_where(in_ring), addend.from);
  }

  // Drops these lanes' spent rows of the ring from L2, which then need not write them to memory.
  DEVICE void discard(uint32_t lanes, uint64_t row) {
    if (lanes) slab.acquire();
    for (; lanes; lanes &= lanes - 1) {
      const uint64_t start = from_lane(lowest(lanes), row);
#pragma unroll 1
      for (uint32_t i = lane() * kLineBytes; i < row_bytes(); i += 32 * kLineBytes) {
        ptx::discard_line(start + i);
      }
    }
  }

  DEVICE uint32_t row_bytes() const { return term(call, TERM_ROW_BYTES); }
  DEVICE float weight(float routed) const { return term(call, TERM_WEIGHTED) ? routed : 1; }

  // Whether a rank sums its rows of one token before they travel.
  DEVICE bool presums() const { return call.plan.expert_major && !term(call, TERM_UNSUMMED); }

  DEVICE bool is_presummed(uint8_t flags) const {
    return presums() && (flags & (SLOT_ROUTED | SLOT_ALONE)) == SLOT_ROUTED;
  }

  DEVICE bool is_term(uint8_t flags) const {
    return flags & (term(call, TERM_UNSUMMED) ? SLOT_ROUTED : SLOT_LAST);
  }

  DEVICE uint64_t staged(uint64_t window, uint32_t token, uint32_t slot) const {
    return row_at(ring_slot(call, window, token), slot, call.ring.row_pitch);
  }
};

PIPELINE_KERNELS(combine_bf16, Combine, SCALAR_BF16)
PIPELINE_KERNELS(combine_f16, Combine, SCALAR_F16)
PIPELINE_KERNELS(combine_f32, Combine, SCALAR_F32)
