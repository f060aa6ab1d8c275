// A rank has 32 flags in each low-latency buffer of each rank. From the top, a flag holds
//    8 bits  the column tiles that its part has yet to send
//   40 bits  the call's epoch
//   16 bits  two bytes of the call header
// so one comparison finds both that a rank has sent and that it agrees. The flags are dealt out
// among the sender's parts, so a receiver waits for all 32 and need not know the sender's grid.
#pragma once
#include "low_latency/context.cuh"

namespace ferro_ep {

constexpr uint32_t kUnsentShift = 56;

static_assert(offsetof(CallHeader, rows_sym_offset) == LL_PARTS * sizeof(uint16_t));
static_assert(LL_MAX_SLICED_TILES < 1 << (64 - kUnsentShift));

FERRO_DEVICE uint32_t flag_offset(const LowLatencyCtx& ctx, uint32_t source, uint32_t index) {
  return ctx.in_buffer(ctx.call.layout.ll_buffers.flags + (source * LL_PARTS + index) * 8);
}

FERRO_DEVICE uint64_t flag_address(const LowLatencyCtx& ctx, uint32_t source, uint32_t index) {
  return ctx.call.window + flag_offset(ctx, source, index);
}

// The epoch's bits of a flag. They are never 0, which a flag is until its first use.
FERRO_DEVICE uint64_t flag_tag(const LowLatencyCtx& ctx) {
  return (2 * ctx.epoch() + 1) * FLAG_LEAD % (1ull << kUnsentShift);
}

// Whether a flag says that all of its part is sent.
FERRO_DEVICE bool has_arrived(const LowLatencyCtx& ctx, uint32_t source, uint32_t index) {
  return has_reached(flag_address(ctx, source, index), flag_tag(ctx));
}

// The signaller fills `BlockState`.
template <class Work>
FERRO_DEVICE void describe_call(const LowLatencyCtx& ctx, const Work& work) {
  ctx.list_peers();
  const uint16_t header_bytes = work.header_word(lane() / 2) >> lane() % 2 * 16;
  block_state().flags[lane()] = flag_tag(ctx) | header_bytes;
  __syncwarp();
}

// The signaller announces a part to all ranks, with a lane for each flag of each of a few ranks. It
// makes this object while the workers send, so that only the fence and the stores are left.
class FlagWriter {
 public:
  FlagWriter() = default;

  FERRO_DEVICE FlagWriter(const LowLatencyCtx& ctx, uint32_t part) {
    const uint32_t bits = ctx.call.ll_schedule.part_flags_log2;
    const uint32_t index = part + (lane() & lanes_below(bits)) * gridDim.x;
    rank_ = ptx::opt_barrier(index < LL_PARTS ? lane() >> bits : MAX_RANKS);
    peer_ = block_state().peers[rank_ % MAX_RANKS].opt_barrier();
    offset_ = ptx::opt_barrier(flag_offset(ctx, ctx.call.rank, index));
    value_ = ptx::opt_barrier(block_state().flags[index % LL_PARTS]);
  }

  FERRO_DEVICE void publish(const Call& call, uint32_t unsent_tiles) const {
    Peer peer = peer_;
    remote::fence_release();
#pragma unroll 1
    for (uint32_t rank = rank_; rank < call.ranks;) {
      peer.signal(offset_, 0, value_ | uint64_t(unsent_tiles) << kUnsentShift);
      rank += 32 >> call.ll_schedule.part_flags_log2;
      peer = block_state().peers[rank % MAX_RANKS];
    }
  }

 private:
  Peer peer_;
  uint64_t value_;
  uint32_t rank_, offset_;
};

// The block sends some tiles of a part and announces them, unless this rank makes no more calls.
template <class Work>
FERRO_DEVICE bool send_part(const LowLatencyCtx& ctx, Work& work, uint32_t part, uint32_t tiles) {
  FlagWriter flags;
  if (ctx.signals()) {
    describe_call(ctx, work);
    flags = FlagWriter(ctx, part);
  } else if (ctx.sends()) {
    work.send(ctx.worker(part), {0, tiles});
  }
  if (__syncthreads_or(ctx.is_poisoned())) return false;
  if (ctx.signals() && ctx.sends()) flags.publish(ctx.call, ctx.call.ll_schedule.tiles - tiles);
  return true;
}

// One block counts for the grid.
FERRO_DEVICE void count_wait(const Call& call, uint32_t rank, uint64_t ns) {
  if (blockIdx.x == 0 && rank != call.rank) add_to(counters(call).waited_ns[rank], ns);
}

// A worker waits, for a few milliseconds at most, until the flags of its ranks equal this rank's
// own and have at most `unsent_tiles` left. If they do not, a rank is slow or disagrees.
FERRO_DEVICE bool wait_briefly(const LowLatencyCtx& ctx, uint32_t unsent_tiles) {
  constexpr uint32_t kRankLanes = LL_PARTS / ptx::kFlagsAtOnce, kRanks = 32 / kRankLanes;
  // A block of this grid that has not sent by then may be unable to start until this one ends.
  constexpr uint32_t kOwnBlocksNs = 250'000, kPeersNs = 4'000'000;
  const Call& call = ctx.call;
  const uint32_t first_flag = lane() % kRankLanes * ptx::kFlagsAtOnce;
  uint64_t own[ptx::kFlagsAtOnce];
#pragma unroll
  for (uint32_t i = 0; i < ptx::kFlagsAtOnce; ++i) own[i] = block_state().flags[first_flag + i];
  const auto late_lanes = [&](uint64_t address) {
    uint64_t flags[ptx::kFlagsAtOnce];
    ptx::load_flags(flags, address);
    bool is_late = false;
#pragma unroll
    for (uint32_t i = 0; i < ptx::kFlagsAtOnce; ++i) {
      const uint64_t changed = flags[i] ^ own[i];
      is_late |= (changed << (64 - kUnsentShift) | changed >> kUnsentShift) > unsent_tiles;
    }
    return ballot(is_late);
  };

#pragma unroll 1
  for (uint32_t first = ctx.block_worker() * kRanks; first < call.ranks;
       first += (warps() - 1) * kRanks) {
    const uint32_t named = first + lane() / kRankLanes, rank = is_active(named) ? named : call.rank;
    const uint64_t address = flag_address(ctx, rank, first_flag);
    const uint32_t start = ptx::now_ns();
    uint32_t limit = kOwnBlocksNs, waited = 0, late = 0;
    for (;;) {
      const bool was_late = late >> lane() & lanes_below(kRankLanes);
      late = late_lanes(address);
      const uint32_t elapsed = uint32_t(ptx::now_ns()) - start;
      if (was_late) waited = elapsed;
      if (!late) break;
      if (!ballot(elapsed > limit)) continue;
      if (limit == kPeersNs || late_lanes(flag_address(ctx, call.rank, first_flag))) break;
      limit = kPeersNs;
    }
    ptx::fence_acquire();
    if (first_flag == 0) count_wait(call, rank, waited);
    if (late) return false;
  }
  return true;
}

}  // namespace ferro_ep
