// In every job, each lane of a warp holds one slot of a few tokens.
#pragma once
#include "internode/context.cuh"
#include "routing/histogram.cuh"

namespace ferro_ep {

constexpr uint32_t kSlices = 4;

// A warp's part in one step of a chunk: some of its tokens, and a slice of their rows.
struct Job {
  uint32_t chunk, index, slice;
  uint32_t slices;  // 1 or `kSlices`

  FERRO_DEVICE Job(uint32_t chunk, uint32_t turn, uint32_t slices)
      : chunk(chunk),
        index(slices > 1 ? turn / kSlices : turn),
        slice(turn & slices - 1),
        slices(slices) {}

  FERRO_DEVICE bool is_first() const { return index == 0 && slice == 0; }

  // Its bytes of a row, which start at a multiple of `unit`. There may be none.
  FERRO_DEVICE Range bytes(uint32_t row_bytes, uint32_t unit) const {
    const uint32_t size = slices > 1 ? div_ceil(row_bytes, kSlices) : row_bytes;
    return Range{0, row_bytes}.step(slice, round_up(size, unit));
  }
};

// An address of 0 stands for none, and stays so.
FERRO_DEVICE uint64_t plus(uint64_t address, uint32_t bytes) {
  return address ? address + bytes : 0;
}

// A lane's slot among those of some tokens of a chunk.
struct ChunkLane : SlotLane {
  uint32_t in_chunk;  // its token, or 0 if it has none
  bool has_token;

  FERRO_DEVICE ChunkLane(const Call& call, Range tokens) : SlotLane(call.plan.topk) {
    has_token = tokens.first + token < tokens.end;
    in_chunk = has_token ? tokens.first + token : 0;
  }

  FERRO_DEVICE uint32_t leader() const { return highest(token_lanes); }
};

// The domain that a slot of this rank's own tokens names, or `NO_RANK` if it names no live rank. A
// call that routes reads the ids, so that it can pack its rows while the slots are being counted.
FERRO_DEVICE uint32_t domain_of_slot(const InternodeCtx& ctx, uint32_t index) {
  const Call& call = ctx.call;
  if (ctx.routes()) {
    const uint64_t id = given_expert_id(call, index);
    return id < call.plan.experts ? rank_info(ExpertMap(call).owner(id)).domain : NO_RANK;
  }
  const SendSlot slot = load_vector(at<SendSlot>(call.plan.slots) + index);
  return slot.flags ? rank_info(slot.rank).domain : NO_RANK;
}

// A lane's slot in a job on this rank's own tokens.
struct SourceLane : ChunkLane {
  uint32_t call_token, index;  // in the call
  uint32_t domain;             // as `domain_of_slot`
  bool has_row;                // a token's row for a domain stands at its last slot there

  // An unready plan may hold anything, and is not read.
  FERRO_DEVICE SourceLane(const InternodeCtx& ctx, uint32_t chunk, Range tokens, bool is_ready)
      : ChunkLane(ctx.call, tokens), call_token(chunk * ctx.call.chunk_tokens + in_chunk) {
    const Call& call = ctx.call;
    index = call_token * call.plan.topk + slot;
    domain = has_token && is_ready ? domain_of_slot(ctx, index) : NO_RANK;
    const uint32_t alike = lanes_equal(ballot(domain != NO_RANK), domain, call.internode.domains);
    has_row = domain != NO_RANK && lane() == highest(alike & token_lanes);
  }
};

// A lane's slot in a request. The addresses are in the forwarder's window.
struct ExpertLane : ChunkLane {
  RecvEntry entry;  // its flags are 0 unless the slot names this rank
  uint64_t row;     // the token's
  uint64_t addends;
  bool is_remote;  // the forwarder is another rank

  // Whether any slot of its token names this rank. The whole warp calls this.
  FERRO_DEVICE bool is_wanted() const { return ballot(entry.flags) & token_lanes; }
};

}  // namespace ferro_ep
