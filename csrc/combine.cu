// Combine. A home pulls each term from where it lies if it can see it there. Every other term,
// and the sum of a rank's several rows for one token, is pushed into the home's ring first.
#include "schedule.cuh"
#include "terms.cuh"

template <bool kBulk, Scalar kScalar>
struct Combine {
  static constexpr bool kHomeProduces = false;

  const Call& call;
  Slab<kBulk>& slab;
  uint64_t remote_bytes = 0;

  DEVICE bool serves(const Peer& peer) const { return Terms{call}.presums() || !peer.rows; }
  DEVICE bool serves_itself() const { return Terms{call}.presums(); }
  DEVICE uint32_t local_jobs() const { return 0; }
  DEVICE void local(uint32_t) {}

  DEVICE void entries(uint32_t home, const EntryLane& mine) {
    const Terms terms{call};
    const uint64_t to = staged(peer_table()[home].window, mine.entry.token, mine.entry.slot);
    const bool read_in_place = home == call.rank || peer_table()[call.rank].rows;
    const bool sent = terms.stage<kScalar>(slab, mine.entry, to, {0, terms.row_bytes()}, !read_in_place);
    if (sent && home != call.rank) remote_bytes += terms.row_bytes();
  }

  DEVICE void tokens(const TokenLane& mine) {
    const Terms terms{call};
    const Slot& slot = mine.slot;
    const uint32_t bytes = terms.row_bytes();
    const uint64_t rows = slot.rank == call.rank ? call.rows : peer_table()[slot.rank].rows;
    const bool in_ring = terms.is_term(slot.flags) && (!rows || terms.is_presummed(slot.flags));
    Addend addend{};
    if (terms.is_term(slot.flags)) {
      addend.from = in_ring ? staged(call.window, mine.token, mine.position.slot)
                            : row_at(rows, slot.row, bytes);
      addend.weight = terms.home_weight(slot, mine.token * call.plan.topk + mine.position.slot);
      if (!in_ring && slot.rank != call.rank) remote_bytes += bytes;
    }
    if (mine.has_token && lane() == highest(mine.position.token_lanes)) {
      addend.to = row_at(call.tokens, mine.token, bytes);
    }
    // Rows that pass through make way in L2 for those in the ring, if there are any.
    const uint64_t policy = serves(peer_table()[call.rank]) ? ptx::evict_first() : ptx::evict_normal();
    sum_rows<kScalar>(slab, addend, bytes, call.biases, call.tokens, policy, ptx::evict_first());
    discard_terms(slab, lanes_where(in_ring), addend.from, bytes);
  }

  DEVICE uint64_t staged(uint64_t window, uint32_t token, uint32_t slot) const {
    return row_at(ring_slot(call, window, token), slot, call.ring.row_pitch);
  }
};

SLAB_KERNELS(combine_bf16, run_pipeline, Combine, SCALAR_BF16)
SLAB_KERNELS(combine_f16, run_pipeline, Combine, SCALAR_F16)
SLAB_KERNELS(combine_f32, run_pipeline, Combine, SCALAR_F32)
