// How tokens enter a request and leave it, in dispatch and in combine's backward pass.
#pragma once
#include "copy/transform.cuh"
#include "internode/lanes.cuh"
#include "routing/plan.cuh"

namespace ferro_ep {

// In a frame, a token's scales follow its row.
FERRO_DEVICE Strided scales_after(const Call& call, uint64_t row) {
  return {row ? row + call.ring.row_pitch : 0, call.scale_unit};
}

FERRO_DEVICE uint32_t payload_bytes(const Call& call) {
  return field(call, FIELD_ROW_BYTES) + field(call, FIELD_SCALE_BYTES);
}

// Loads each token once, and stores it at the `to` of each of its lanes that has one.
template <bool kUseTma>
FERRO_DEVICE void pack_token(InternodeWarp<kUseTma>& warp, const SourceLane& mine, Job job,
                             uint64_t to) {
  const Call& call = warp.call;
  const bool is_wanted = ballot(to) & mine.token_lanes;
  const uint64_t from = is_wanted ? row_at(call.tokens, mine.call_token, call.token_bytes) : 0;
  if (to && mine.domain != warp.own_domain && job.slice == 0)
    warp.network_bytes += payload_bytes(call);
  if (call.quantize != Quantize::Off) {
    with_scalar(call.scalar, [&](auto scalar) {
      constexpr uint32_t kElementBytes = kVectorBytes / Vector<decltype(scalar)::value>::kSize;
      // In every format, a tile's scales are whole words.
      const Range bytes = job.bytes(call.token_bytes, QUANTIZED_TILE * kElementBytes);
      if (bytes.first == bytes.end) return;
      const uint32_t channel = bytes.first / kElementBytes;
      quantize_rows<decltype(scalar)::value>(
          call, warp.smem, plus(from, bytes.first), mine.leader(),
          plus(to, value_bytes(call.quantize, channel)),
          scales_after(call, plus(to, scale_bytes(call.quantize, channel))),
          bytes.end - bytes.first, ptx::evict_normal());
    });
  } else {
    copy_row_scales(call, warp.smem,
                    is_wanted ? row_of(call.token_scales, mine.call_token) : Strided{},
                    mine.leader(), scales_after(call, to));
    copy_rows(warp.smem, from, mine.leader(), to, call.token_bytes, ptx::evict_first(),
              ptx::evict_normal());
  }
}

// The address of a lane's token, or 0 if this rank does not need it.
template <bool kUseTma>
FERRO_DEVICE uint64_t fetched_row(InternodeWarp<kUseTma>& warp, const ExpertLane& mine) {
  const bool is_wanted = mine.is_wanted();
  if (is_wanted && mine.is_remote && lane() == mine.leader())
    warp.remote_bytes += payload_bytes(warp.call);
  return is_wanted ? mine.row : 0;
}

// Dispatch: copies each token from the forwarder to its rows on this rank.
template <bool kUseTma>
FERRO_DEVICE void unpack_token(InternodeWarp<kUseTma>& warp, const ExpertLane& mine) {
  const Call& call = warp.call;
  const uint64_t from = fetched_row(warp, mine);
  const bool writes = has_row(call.plan, mine.entry.flags);
  const uint32_t row = mine.entry.row, bytes = field(call, FIELD_ROW_BYTES);
  copy_row_scales(call, warp.smem, scales_after(call, from), mine.leader(),
                  writes ? row_of(call.row_scales, row) : Strided{});
  copy_rows(warp.smem, from, mine.leader(), writes ? row_at(call.rows, row, bytes) : 0, bytes,
            kWithoutTma, ptx::evict_first());
}

// The value that goes back for a slot. The backward pass also writes the slot's row.
template <bool kUseTma>
FERRO_DEVICE float slot_value(InternodeWarp<kUseTma>& warp, const ExpertLane& mine) {
  const Call& call = warp.call;
  const RecvEntry& entry = mine.entry;
  if (call.operation == Operation::CombineWeights)
    return entry.flags ? at<float>(call.rows)[value_index(call, entry)] : 0;
  const uint64_t from = fetched_row(warp, mine);
  const uint64_t to = entry.flags ? row_at(call.rows, entry.row, call.token_bytes) : 0;
  float value = 0;
  with_scalar(call.scalar, [&](auto scalar) {
    value =
        weigh_rows<decltype(scalar)::value>(call, warp.smem, from, mine.leader(), to, entry.weight);
  });
  return value;
}

}  // namespace ferro_ep
