// Combine in one kernel. Each experts' rank writes its addends into the source ranks' windows. Each
// source rank then sums those and its own rows. A worker takes one tile of the columns at a time.
#include "copy/rows.cuh"
#include "low_latency/run.cuh"
#include "routing/combine_rule.cuh"

namespace ferro_ep {

// The same columns of every row: some vectors for each lane.
struct ColumnTile {
  static constexpr uint32_t kVectors = LL_TILE_BYTES / kWarpBytes;
  uint32_t start, bytes;

  FERRO_DEVICE ColumnTile(const Call& call, uint32_t index)
      : start(index * LL_TILE_BYTES),
        bytes(min(field(call, FIELD_ROW_BYTES) - start, uint32_t(LL_TILE_BYTES))) {}

  FERRO_DEVICE uint32_t lane_offset() const { return start + lane() * kVectorBytes; }
  FERRO_DEVICE bool has(uint32_t v) const { return v * kWarpBytes + lane() * kVectorBytes < bytes; }

  // Drops an addend that has been summed from L2, which then need not write it to memory.
  FERRO_DEVICE void discard(uint64_t addend) const {
    __syncwarp();
#pragma unroll
    for (uint32_t byte = 0; byte < LL_TILE_BYTES; byte += kLineBytes) {
      if (addend && byte < bytes) ptx::discard_line(addend + start + byte);
    }
  }
};

// As `sum_rows`, for one tile. An addend that is `copied` bit for bit is a group of its own. If
// they are `kOutputs`, the sums begin with the call's biases.
template <Scalar kScalar, bool kOutputs>
FERRO_DEVICE void sum_tile(const Call& call, ColumnTile tile, Addend mine, uint32_t copied) {
  constexpr uint32_t kVectors = ColumnTile::kVectors;
  const uint32_t addends = ballot(mine.from), leaders = ballot(mine.to);
  // A token's last slot may add nothing, and yet it ends the sum.
  uint32_t unloaded = addends | leaders, unused = unloaded;
  const auto request = [&](auto load) {
    const uint64_t row = shfl_from(lowest(unloaded), mine.from);
    unloaded &= unloaded - 1;
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v)
      load(v, (!kOutputs || row) && tile.has(v), row + tile.lane_offset() + v * kWarpBytes);
  };

  Vector<kScalar> sums[kVectors];
  const auto begin_sum = [&] {
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v) sums[v] = {};
    if (!kOutputs || !call.biases[0] || !unused) return;
    const uint64_t offset = shfl_from(lowest(leaders & unused), mine.to) - call.tokens;
#pragma unroll 1
    for (uint32_t i = 0; i < 2 && call.biases[i]; ++i) {
      const uint4* bias = at<uint4>(call.biases[i] + offset + tile.lane_offset());
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) {
        if (tile.has(v)) sums[v].add(1, bias[v * 32]);
      }
    }
  };
  begin_sum();
  cp_async_pipeline<kVectors>(__popc(unused), request, [&](uint4(&vectors)[kVectors]) {
    const uint32_t next = lowest(unused);
    unused &= unused - 1;
    const bool is_summed = kOutputs || !(copied >> next & 1);
    if (is_summed) {
      const float weight = shfl_from(next, mine.weight);
      if (!kOutputs || addends >> next & 1) {
#pragma unroll
        for (uint32_t v = 0; v < kVectors; ++v) sums[v].add(weight, vectors[v]);
      }
      if (!(leaders >> next & 1)) return;
#pragma unroll
      for (uint32_t v = 0; v < kVectors; ++v) vectors[v] = sums[v].narrow();
    }
    const uint64_t to = shfl_from(next, mine.to) + tile.lane_offset();
    const uint64_t policy = kOutputs ? ptx::evict_normal() : ptx::evict_last();
#pragma unroll
    for (uint32_t v = 0; v < kVectors; ++v)
      remote::store_vector_if(tile.has(v), to + v * kWarpBytes, vectors[v], policy);
    if (is_summed) begin_sum();
  });
}

// What one lane's slot adds to its token's sum.
struct SlotAddend {
  Addend addend;
  uint32_t rank;
  bool is_staged;
};

template <Scalar kScalar>
struct LowLatencyCombine {
  static constexpr bool kHasSlices = true;

  const Call& call;
  const LowLatencyCtx& ctx;
  // These loads are in flight together with those of `ctx`.
  const PlanSummary summary = *at<PlanSummary>(call.plan.summary);
  const uint32_t entry_count = at<Source>(call.plan.sources)[call.ranks].first_entry;
  const CallHeader header = planned_header(call, summary, control(call).generation);
  uint64_t remote_bytes = 0;
  WorkPartition received;
  SlotAddend first_addend;

  // Each block that fails fills the whole output, since another block may have succeeded.
  FERRO_DEVICE static void fail(const Call& call) {
    fill_outputs_with_nan(call, threadIdx.x, blockDim.x);
  }

  FERRO_DEVICE bool is_ready() const { return ferro_ep::is_ready(header); }

  FERRO_DEVICE uint32_t header_word(uint32_t i) const {
    if (i < HEADER_FIELDS) return i == FIELD_PLAN ? summary.id : call.header.fields[i];
    if (is_ready()) return 0;
    return i == HEADER_FIELDS       ? header.needed_rows
           : i == HEADER_FIELDS + 1 ? header.capacity_rows
                                    : header.unrouted;
  }

  // The offset of a slot's addend in its source rank's window.
  FERRO_DEVICE uint32_t staged(uint32_t token, uint32_t slot) const {
    return ctx.token_cell(token) + slot * call.ring.row_pitch;
  }

  // A split call stages this rank's own rows too, since the caller may reuse them between the
  // phases.
  FERRO_DEVICE bool is_read_in_place(uint32_t rank, uint8_t flags) const {
    return rank == call.rank && ctx.sends() && ctx.receives() &&
           !CombineRule{call}.is_presummed(flags);
  }

  // A worker sends the groups that start in its run of the entries.
  FERRO_DEVICE void send(uint32_t worker, Range tiles) {
    const bool sends = ballot(!ctx.is_poisoned() && is_ready());
    const CombineRule rule{call};
    const WorkPartition partition(call, worker, sends ? entry_count : 0);
    partition.each_tile(tiles, [&](uint32_t index) {
      const ColumnTile tile(call, index);
#pragma unroll 1
      for (uint32_t first = partition.run.first; first < partition.run.end;) {
        const uint32_t position = first + lane();
        RecvEntry entry = position < entry_count
                              ? load_vector(at<RecvEntry>(call.plan.entries) + position)
                              : RecvEntry{};
        if (!rule.presums()) entry.flags = rule.is_addend(entry.flags) ? SLOT_ALONE : 0;
        const uint32_t leaders = ballot(entry.flags & SLOT_LAST), group = group_of(leaders);
        const uint32_t starts = ballot((entry.flags & SLOT_FIRST) && position < partition.run.end);
        const Peer peer = ctx.peer(entry.expert_or_rank);
        Addend addend{0, rule.expert_weight(entry)};
        if (entry.flags && (group & starts) && (group & leaders) && peer.is_mapped() &&
            !is_read_in_place(entry.expert_or_rank, entry.flags)) {
          addend.from = row_at(call.rows, entry.row, rule.row_bytes());
          if (entry.flags & SLOT_LAST) addend.to = peer.address(staged(entry.token, entry.slot));
        }
        sum_tile<kScalar, false>(call, tile, addend, ballot(is_alone(entry.flags)));
        if (addend.to && entry.expert_or_rank != call.rank) remote_bytes += tile.bytes;
        first += highest(leaders) + 1;
      }
    });
  }

  // A lane's slot among those of as many tokens as the warp holds, from `first` on.
  FERRO_DEVICE SlotAddend slot_addend(uint32_t first) const {
    const CombineRule rule{call};
    const uint32_t topk = call.plan.topk, position = divide(lane(), call.ll_schedule.topk);
    const uint32_t token = first + position, index = first * topk + lane();
    SlotAddend mine{{}, call.rank, false};
    if (token >= min(first + call.ll_schedule.warp_tokens, received.run.end)) return mine;
    const SendSlot slot = rule.at_source(load_vector(at<SendSlot>(call.plan.slots) + index), index);
    const uint32_t choice = lane() - position * topk;
    mine.addend.weight = slot.weight;
    if (choice == topk - 1) mine.addend.to = row_at(call.tokens, token, rule.row_bytes());
    if (!rule.is_addend(slot.flags)) return mine;
    mine.rank = slot.rank;
    mine.is_staged = !is_read_in_place(slot.rank, slot.flags);
    mine.addend.from = mine.is_staged ? call.window + staged(token, choice)
                                      : row_at(call.rows, slot.row, rule.row_bytes());
    return mine;
  }

  FERRO_DEVICE void prepare() {
    received = WorkPartition(call, ctx.worker(),
                             ctx.signals() || !ctx.receives() ? 0 : call.header.tokens);
    first_addend = slot_addend(received.run.first);
    first_addend.addend.from = ptx::opt_barrier(first_addend.addend.from);
  }

  FERRO_DEVICE void receive(Range tiles) {
    received.each_tile(tiles, [&](uint32_t index) {
      const ColumnTile tile(call, index);
      SlotAddend mine = first_addend;
#pragma unroll 1
      for (uint32_t first = received.run.first;; mine = slot_addend(first)) {
        if (!is_active(mine.rank)) mine.addend.from = 0;
        Addend addend = mine.addend;
        if (call.in_rank_order) {
          addend = by_rank(call, addend, mine.rank, SlotLane(call.plan.topk));
          addend.to = mine.addend.to;
        }
        sum_tile<kScalar, true>(call, tile, addend, 0);
        if (call.ll_schedule.discards) tile.discard(mine.is_staged ? mine.addend.from : 0);
        if ((first += call.ll_schedule.warp_tokens) >= received.run.end) break;
      }
    });
  }
};

FERRO_LL_KERNEL(ll_combine_bf16, LowLatencyCombine<Scalar::Bf16>)
FERRO_LL_KERNEL(ll_combine_f16, LowLatencyCombine<Scalar::F16>)
FERRO_LL_KERNEL(ll_combine_f32, LowLatencyCombine<Scalar::F32>)

}  // namespace ferro_ep
