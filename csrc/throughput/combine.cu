// Combine. A token's source rank sums its addends. It reads one in place if the experts' rows are
// in shared tensors. Otherwise the experts' rank writes it into the source rank's ring first, and
// so it does with its partial sum of several rows for one token, and with every addend that
// travels as FP8.
#include "comm/producer.cuh"
#include "copy/fp8_sums.cuh"
#include "routing/combine_rule.cuh"
#include "throughput/pipeline.cuh"

namespace ferro_ep {

// The type of the rows, or any of two bytes if the addends travel as FP8.
enum class Rows { Bf16, F16, F32, ViaFp8 };

// Few calls have biases, so their code stays out of the pipeline's loop. Returns the new parities.
template <Scalar kScalar, bool kUseTma>
__device__ __noinline__ uint32_t sum_with_biases(const Call& call, uint32_t parities, Addend addend,
                                                 uint64_t load_policy) {
  WarpSmem<kUseTma> smem(parities);
  sum_rows<kScalar>(smem, addend, field(call, FIELD_ROW_BYTES), call.biases, call.tokens,
                    load_policy, ptx::evict_first());
  return smem.parities();
}

template <bool kUseTma, Rows kRows>
struct Combine {
  static constexpr bool kSourceProduces = false, kIsFp8 = kRows == Rows::ViaFp8;
  static constexpr Scalar kScalar = kRows == Rows::F32   ? Scalar::F32
                                    : kRows == Rows::F16 ? Scalar::F16
                                                         : Scalar::Bf16;

  const Call& call;
  WarpSmem<kUseTma>& smem;
  uint64_t remote_bytes = 0;

  FERRO_DEVICE bool serves(const PeerTensors& peer) const {
    return CombineRule{call}.presums() || !peer.rows;
  }
  FERRO_DEVICE bool serves_itself() const { return kIsFp8 || CombineRule{call}.presums(); }
  FERRO_DEVICE uint32_t local_jobs() const { return 0; }
  FERRO_DEVICE void local(uint32_t) {}

  FERRO_DEVICE uint64_t rows_of(uint32_t rank) const {
    return rank == call.rank ? call.rows : peer_table()[rank].rows;
  }

  FERRO_DEVICE bool is_staged(const SendSlot& slot) const {
    const CombineRule rule{call};
    return rule.is_addend(slot.flags) &&
           (kIsFp8 || !rows_of(slot.rank) || rule.is_presummed(slot.flags));
  }

  // On the experts' rank: writes the addends that cannot be read in place into the source's ring.
  FERRO_DEVICE void entries(uint32_t src_rank, const EntryLane& mine) {
    const CombineRule rule{call};
    const RecvEntry& entry = mine.entry;
    const uint32_t bytes = rule.row_bytes();
    const uint64_t to = peer_table()[src_rank].peer.address(staged(mine.cell, entry.slot));
    const bool read_in_place = src_rank == call.rank || peer_table()[call.rank].rows;
    const uint64_t row = row_at(call.rows, entry.row, bytes);
    const bool summed = rule.is_presummed(entry.flags),
               leads_sum = summed && (entry.flags & SLOT_LAST);
    if constexpr (kIsFp8) {
      const bool leads = rule.is_addend(entry.flags);
      const Addend addend{leads || summed ? row : 0, rule.expert_weight(entry), leads ? to : 0};
      sum_with_fp8<Fp8Side::Sums>(call, smem.template data<uint4>(0), addend, fp8_tiles(call));
      if (leads && src_rank != call.rank) remote_bytes += fp8_row_bytes(call);
      return;
    }
    const bool copied = !read_in_place && rule.is_addend(entry.flags) && !summed;
    if (ballot(summed)) {
      sum_rows<kScalar>(smem, {summed ? row : 0, rule.expert_weight(entry), leads_sum ? to : 0},
                        bytes, nullptr, 0, ptx::evict_first(), ptx::evict_last());
    }
    copy_rows(smem, copied ? row : 0, lane(), to, bytes, ptx::evict_first(), ptx::evict_last());
    if ((copied || leads_sum) && src_rank != call.rank) remote_bytes += bytes;
  }

  // On the source rank: each lane finds its slot's addend, and the warp sums them by token.
  FERRO_DEVICE void tokens(const TokenLane& mine) {
    const CombineRule rule{call};
    const uint32_t index = mine.token * call.plan.topk + mine.position.slot;
    const SendSlot slot = mine.has_token ? rule.at_source(mine.slot, index) : mine.slot;
    const uint32_t bytes = rule.row_bytes();
    const bool in_ring = is_staged(slot);
    Addend addend{};
    if (rule.is_addend(slot.flags)) {
      addend.from = in_ring ? call.window + staged(mine.cell, mine.position.slot)
                            : row_at(rows_of(slot.rank), slot.row, bytes);
      addend.weight = slot.weight;
      if (!in_ring && slot.rank != call.rank) remote_bytes += bytes;
    }
    const uint64_t consumed = in_ring ? addend.from : 0;
    if (call.in_rank_order) addend = by_rank(call, addend, slot.rank, mine.position);
    if (mine.has_token && lane() == highest(mine.position.token_lanes)) {
      addend.to = row_at(call.tokens, mine.token, bytes);
    }
    if constexpr (kIsFp8) {
      sum_with_fp8<Fp8Side::Addends>(call, smem.template data<uint4>(0), addend, fp8_tiles(call));
      __syncwarp();
      return discard_addends(consumed, fp8_row_bytes(call));
    }
    // If the ring is in use, L2 should keep its rows rather than those that are read only once.
    const uint64_t policy =
        serves(peer_table()[call.rank]) ? ptx::evict_first() : ptx::evict_normal();
    if (call.biases[0]) {
      smem = WarpSmem<kUseTma>(
          sum_with_biases<kScalar, kUseTma>(call, smem.parities(), addend, policy));
    } else {
      sum_rows<kScalar>(smem, addend, bytes, nullptr, 0, policy, ptx::evict_first());
    }
    discard_addends(consumed, bytes);
  }

  // Drops the addends that were just summed from L2, which then need not write them to memory. Each
  // starts on a cache line, and shares its last line with no other.
  FERRO_DEVICE void discard_addends(uint64_t address, uint32_t bytes) {
    uint32_t lanes = ballot(address);
    if (lanes) smem.acquire();
    for (; lanes; lanes &= lanes - 1) {
      const uint64_t start = shfl_from(lowest(lanes), address);
      each_lane(div_ceil(bytes, kLineBytes),
                [&](uint32_t line) { ptx::discard_line(start + line * kLineBytes); });
    }
  }

  // The offset of a slot's addend in its source rank's window.
  FERRO_DEVICE uint64_t staged(uint64_t cell, uint32_t slot) const {
    return row_at(cell, slot, call.ring.row_pitch);
  }
};

FERRO_COPY_KERNELS(combine_bf16, run_pipeline, Combine, Rows::Bf16)
FERRO_COPY_KERNELS(combine_f16, run_pipeline, Combine, Rows::F16)
FERRO_COPY_KERNELS(combine_f32, run_pipeline, Combine, Rows::F32)
FERRO_COPY_KERNEL(combine_fp8, false, run_pipeline, Combine, Rows::ViaFp8)

// Comes before a combine that cannot wait for its `RowCounters` row by row.
FERRO_KERNEL(await_rows, 32) {
  const PlanSummary plan = *at<PlanSummary>(call.plan.summary);
  if (ballot(control(call).poisoned || !plan.id || plan.overflow)) return;
  const uint32_t entries =
      min(at<Source>(call.plan.sources)[call.ranks].first_entry, call.plan.entry_capacity);
  ProducerWait wait(call);
#pragma unroll 1
  for (uint32_t first = 0; first < entries; first += 32) {
    const uint32_t row =
        first + lane() < entries ? at<RecvEntry>(call.plan.entries)[first + lane()].row : kNone;
    while (const uint32_t lanes =
               ballot(row < call.header.capacity_rows && !wait.is_produced(row))) {
      if (wait.gives_up(current_epoch(call), shfl_from(lowest(lanes), row))) return;
    }
  }
}

}  // namespace ferro_ep
