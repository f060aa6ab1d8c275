// Combine's three sums. The experts' ranks write their addends into the forwarder's ring. It sums
// them as a source in one domain would, one row for each token crosses back, and the source adds
// those of all domains. In an FP8 combine, only that row is FP8.
#pragma once
#include "copy/fp8_sums.cuh"
#include "internode/lanes.cuh"
#include "routing/combine_rule.cuh"

namespace ferro_ep {

// As `sum_rows`. One copy of this long code serves all three sums, so it is fetched once.
template <bool kUseTma>
static __device__ __noinline__ uint32_t sum_out_of_line(const Call& call, uint32_t parities,
                                                        Addend mine, uint32_t bytes,
                                                        bool has_biases) {
  WarpSmem<kUseTma> smem(parities);
  // An addend after the last leader, which only a damaged request has, would never be waited for.
  if (!(ballot(mine.to) >> lane())) mine.from = 0;
  with_scalar(call.scalar, [&](auto scalar) {
    sum_rows<decltype(scalar)::value>(smem, mine, bytes, has_biases ? call.biases : nullptr,
                                      call.tokens, ptx::evict_first(), ptx::evict_normal());
  });
  return smem.parities();
}

template <bool kUseTma>
FERRO_DEVICE void sum(InternodeWarp<kUseTma>& warp, Job job, Addend mine, bool has_biases = false) {
  const Range bytes = job.bytes(field(warp.call, FIELD_ROW_BYTES), kWarpBytes);
  if (bytes.first == bytes.end) return;
  mine = {plus(mine.from, bytes.first), mine.weight, plus(mine.to, bytes.first)};
  warp.smem = WarpSmem<kUseTma>(sum_out_of_line<kUseTma>(warp.call, warp.smem.parities(), mine,
                                                         bytes.end - bytes.first, has_biases));
}

template <bool kUseTma, Fp8Side kSide>
static __device__ __noinline__ void sum_fp8(const Call& call, Job job, Addend mine) {
  WarpSmem<kUseTma> smem(0);
  smem.wait_until_free();
  sum_with_fp8<kSide>(call, smem.template data<uint4>(0), mine,
                      fp8_tiles(call).part(job.slice, job.slices));
}

FERRO_DEVICE uint64_t addend_of(const Call& call, const SlotLane& mine, uint64_t addends) {
  return row_at(addends, mine.slot, call.ring.row_pitch);
}

// On the experts' rank.
template <bool kUseTma>
FERRO_DEVICE void send_addends(InternodeWarp<kUseTma>& warp, const ExpertLane& mine, Job job) {
  const Call& call = warp.call;
  const CombineRule rule{call};
  const RecvEntry& entry = mine.entry;
  const Range slice = job.bytes(rule.row_bytes(), kWarpBytes);
  const uint32_t bytes = slice.end - slice.first;
  if (!bytes) return;
  const uint64_t row = row_at(call.rows, entry.row, rule.row_bytes());
  const uint64_t to = rule.is_addend(entry.flags) ? addend_of(call, mine, mine.addends) : 0;
  const bool summed = rule.is_presummed(entry.flags);
  if (ballot(summed))
    sum(warp, job, {summed ? row : 0, rule.expert_weight(entry), summed ? to : 0});
  copy_rows(warp.smem, to && !summed ? row + slice.first : 0, lane(), plus(to, slice.first), bytes,
            ptx::evict_first(), ptx::evict_last());
  if (to && mine.is_remote) warp.remote_bytes += bytes;
}

// On the forwarder. The source rank has already given each slot the weight of its addend.
template <bool kUseTma>
FERRO_DEVICE void sum_addends(InternodeWarp<kUseTma>& warp, const ChunkLane& mine, Job job,
                              const SendSlot& slot, uint64_t addends, uint64_t to,
                              uint32_t source) {
  const Call& call = warp.call;
  const bool is_addend =
      CombineRule{call}.is_addend(slot.flags) && slot.rank < call.ranks && is_live(slot.rank);
  Addend addend{is_addend ? addend_of(call, mine, addends) : 0, slot.weight};
  if (rank_info(source).inlet.in_rank_order) addend = by_rank(call, addend, slot.rank, mine);
  addend.to = to;
  if (travels_as_fp8(call)) return sum_fp8<kUseTma, Fp8Side::Sums>(call, job, addend);
  sum(warp, job, addend);
}

// On the source rank.
template <bool kUseTma>
FERRO_DEVICE void sum_domains(InternodeWarp<kUseTma>& warp, const SourceLane& mine, Job job,
                              uint64_t from) {
  const Call& call = warp.call;
  const bool leads = mine.has_token && lane() == mine.leader();
  const Addend addend{from, 1, leads ? row_at(call.tokens, mine.call_token, call.token_bytes) : 0};
  if (travels_as_fp8(call)) return sum_fp8<kUseTma, Fp8Side::Addends>(call, job, addend);
  sum(warp, job, addend, true);
}

}  // namespace ferro_ep
