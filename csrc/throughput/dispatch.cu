// Dispatch, and the backward pass of a weighted combine.
//
// A token crosses to each rank once. Where that rank's output is a shared tensor, the source rank
// pushes the token to the row of its group's last slot. Otherwise the receiver pulls it: from the
// source rank's input if that is shared, and else from its ring. The receiver then copies the token
// to the rows of the group's other slots. Those copies can keep an overloaded rank's SMs busy, so
// such a rank pushes nothing.
#include "copy/transform.cuh"
#include "routing/padding.cuh"
#include "throughput/pipeline.cuh"

namespace ferro_ep {

enum class Variant { Copy, Quantize, Backward };

// Rows or scales: each travels by its own addresses.
struct Plane {
  Scales output;
  uint32_t bytes, unit;
  uint32_t ring_offset;  // from the start of a token's ring cell
  bool is_scales;

  // A rank's output, if `source` writes it.
  FERRO_DEVICE uint64_t pushed_to(const Call& call, const PeerTensors& source,
                                  const PeerTensors& peer) const {
    if (call.plan.expert_major && source.is_overloaded) return 0;
    return is_scales ? peer.scales : peer.rows;
  }
  // A rank's input, if peers can read it.
  FERRO_DEVICE uint64_t pulled_from(const PeerTensors& peer) const {
    return is_scales ? 0 : peer.tokens;
  }

  FERRO_DEVICE Strided output_row(uint32_t row) const { return row_of(output, row); }
};

// One lane's part in copying a group's row.
struct Move {
  Strided from, to;
  uint64_t policy;  // of the store
};

template <bool kUseTma, Variant kVariant>
struct Dispatch {
  static constexpr bool kSourceProduces = true;
  static constexpr bool kBackward = kVariant == Variant::Backward;

  const Call& call;
  WarpSmem<kUseTma>& smem;
  uint64_t remote_bytes = 0;

  FERRO_DEVICE bool serves(const PeerTensors& peer) const {
    return call.plan.expert_major || !peer.rows || (scales().bytes && !peer.scales);
  }

  FERRO_DEVICE bool serves_itself() const { return kBackward; }

  FERRO_DEVICE bool is_staged(const SendSlot&) const { return false; }

  FERRO_DEVICE uint32_t local_jobs() const { return padding_jobs(call.plan); }
  FERRO_DEVICE void local(uint32_t job) { zero_rows(call, padding_rows(call.plan, job)); }

  // On the source rank: loads each token once, and stores it wherever `send` says.
  FERRO_DEVICE void tokens(const TokenLane& mine) {
    const uint32_t leader = highest(mine.position.token_lanes);
    const Move row = send(rows(), {call.tokens, call.token_bytes, 1}, mine);
    const Move scale = scales().bytes ? send(scales(), call.token_scales, mine) : Move{};
    if constexpr (kVariant == Variant::Quantize) {
      const bool wanted = ballot(row.to.address | scale.to.address) & mine.position.token_lanes;
      const uint64_t from = wanted ? row_at(call.tokens, mine.token, call.token_bytes) : 0;
      with_scalar(call.scalar, [&](auto scalar) {
        quantize_rows<decltype(scalar)::value>(call, smem, from, leader, row.to.address, scale.to,
                                               call.token_bytes, row.policy, input_policy());
      });
    } else {
      copy(row, scale, leader, input_policy());
    }
  }

  // On the experts' rank: fills the rows that the source rank has not.
  FERRO_DEVICE void entries(uint32_t src_rank, const EntryLane& mine) {
    const Move row = receive(rows(), src_rank, mine);
    if constexpr (kBackward) {
      with_scalar(call.scalar,
                  [&](auto scalar) { weigh<decltype(scalar)::value>(src_rank, mine, row); });
    } else {
      // Nobody reads a pushed row again, but other receivers may pull the same token.
      const bool pushed = rows().pushed_to(call, peer_table()[src_rank], own());
      copy(row, scales().bytes ? receive(scales(), src_rank, mine) : Move{}, mine.leader,
           pushed ? ptx::evict_first() : kWithoutTma);
    }
  }

  FERRO_DEVICE const PeerTensors& own() const { return peer_table()[call.rank]; }

  // If peer jobs read rows again, L2 should keep those rather than the input.
  FERRO_DEVICE uint64_t input_policy() const {
    return serves(own()) ? ptx::evict_first() : ptx::evict_normal();
  }

  FERRO_DEVICE Plane rows() const {
    const uint32_t bytes = field(call, FIELD_ROW_BYTES);
    return {{call.rows, bytes, 1}, bytes, 1, 0, false};
  }

  FERRO_DEVICE Plane scales() const {
    const uint32_t bytes = kBackward ? 0 : field(call, FIELD_SCALE_BYTES);
    return {call.row_scales, bytes, call.scale_unit, call.ring.row_pitch, true};
  }

  // Decides where this lane's slot stores its token:
  //   the slot names this rank             straight to its row
  //   it can be pushed to the receiver     the group's last slot pushes it to its row there
  //   else, if this rank's input is shared nowhere, since the receiver pulls it from the input
  //   else                                 to this rank's ring, once for all such receivers
  // The backward pass treats this rank as any other, because only peer jobs weigh the rows.
  FERRO_DEVICE Move send(const Plane& plane, const Scales& input, const TokenLane& mine) {
    const SendSlot& slot = mine.slot;
    const uint64_t output = plane.pushed_to(call, own(), peer_table()[slot.rank]);
    Move move{{}, {}, ptx::evict_first()};
    bool pulled = false;
    if (slot.rank == call.rank && !kBackward) {
      if (has_row(call.plan, slot.flags)) move.to = plane.output_row(slot.row);
    } else if ((slot.flags & SLOT_LAST) && output) {
      move.to = {row_at(output, slot.row, plane.bytes), plane.unit};
      const bool read_again = kBackward || (call.plan.expert_major && !is_alone(slot.flags));
      if (read_again) move.policy = ptx::evict_normal();
      if (slot.rank != call.rank) remote_bytes += plane.bytes;
    } else if (slot.flags & SLOT_LAST) {
      pulled = !plane.pulled_from(own());
    }
    // One of the lanes that have nothing to push stages the token.
    if (lane() == lowest(ballot(pulled) & mine.position.token_lanes)) {
      move.to = {call.window + mine.cell + plane.ring_offset, plane.unit};
      move.policy = ptx::evict_normal();
    }
    if (ballot(move.to.address) & mine.position.token_lanes) {
      move.from = row_of(input, mine.token);
    }
    return move;
  }

  // The other side of `send`. The group's last entry names where the token is: in its own row if it
  // was pushed, and else on the source rank. Every entry whose row still lacks it names that row.
  FERRO_DEVICE Move receive(const Plane& plane, uint32_t src_rank, const EntryLane& mine) {
    const RecvEntry& entry = mine.entry;
    const PeerTensors& source = peer_table()[src_rank];
    const bool pushed = plane.pushed_to(call, source, own()), last = entry.flags & SLOT_LAST;
    Move move{{}, {}, ptx::evict_first()};
    if (has_row(call.plan, entry.flags) && (kBackward || !(pushed && last))) {
      move.to = plane.output_row(entry.row);
    }
    if (!(ballot(move.to.address) & mine.group_lanes) || !last) return move;
    if (pushed) {
      move.from = plane.output_row(entry.row);
    } else {
      const uint64_t input = plane.pulled_from(source);
      const uint64_t staged = source.peer.address(mine.cell + plane.ring_offset);
      move.from = {input ? row_at(input, entry.token, plane.bytes) : staged, plane.unit};
      if (src_rank != call.rank) remote_bytes += plane.bytes;
    }
    return move;
  }

  FERRO_DEVICE void copy(const Move& row, const Move& scale, uint32_t leader,
                         uint64_t load_policy) {
    copy_row_scales(call, smem, scale.from, leader, scale.to);
    copy_rows(smem, row.from.address, leader, row.to.address, rows().bytes, load_policy,
              row.policy);
  }

  // Writes each entry's weighted gradient, and sends its weight's gradient to the source rank.
  template <Scalar kScalar>
  FERRO_DEVICE void weigh(uint32_t src_rank, const EntryLane& mine, const Move& row) {
    const float total = weigh_rows<kScalar>(call, smem, row.from.address, mine.leader,
                                            row.to.address, mine.entry.weight);
    if (mine.entry.flags) {
      const uint32_t index = send_entry_index(at<Source>(call.plan.sources)[src_rank], mine.index);
      peer_table()[src_rank].peer.put(call.layout.send_entries, index, total);
    }
  }
};

FERRO_COPY_KERNELS(dispatch, run_pipeline, Dispatch, Variant::Copy)
FERRO_COPY_KERNELS(dispatch_quantized, run_pipeline, Dispatch, Variant::Quantize)
FERRO_COPY_KERNELS(combine_backward, run_pipeline, Dispatch, Variant::Backward)

}  // namespace ferro_ep
