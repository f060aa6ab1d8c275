// The low-latency protocol: a rank sends without a handshake, and waits once, for all ranks' flags.
//
// Every window has four low-latency buffers, and call n uses buffer n % 4. A rank sends call n only
// after it has received call n - 2. So every peer has sent n - 2, and by the same rule has received
// n - 4. The buffer is thus free, and nothing is ever acknowledged or cleaned.
//
// The first warp of each block is its signaller, which sets the block's flags. The others are its
// workers. What a rank sends is cut into parts, each of which is one block's. A rank with few
// tokens uses few blocks to send them, and to sum them. Its experts' side uses all, since the host
// does not know how many tokens the other ranks have.
//
// With a few tokens a warp runs most instructions once, at about 3 ns each, so the length of its
// code decides the time. Hence the host works out the schedule, and the kernels use no bulk copies,
// which cost more to set up and fence than they save here.
#pragma once
#include "comm/call_header.cuh"
#include "copy/prefetch.cuh"
#include "low_latency/partition.cuh"

namespace ferro_ep {

static_assert(LL_BUFFERS == 2 * LL_MAX_PENDING && LL_PARTS == 32);

// What the signaller tells its block. It lies in that warp's shared memory, and may be read after
// the first block barrier.
struct BlockState {
  uint64_t flags[LL_PARTS];  // the last values of this rank's flags
  Peer peers[MAX_RANKS];     // up to the next multiple of 32, where they count as masked
};

static_assert(sizeof(BlockState) <= PREFETCH_BYTES);

FERRO_DEVICE BlockState& block_state() { return *reinterpret_cast<BlockState*>(dynamic_shared()); }
FERRO_DEVICE bool is_active(uint32_t rank) { return !block_state().peers[rank].is_masked(); }

// The shared memory of all workers, which the block may use as one while none of them prefetches.
template <class T>
FERRO_DEVICE T* workers_memory() {
  return reinterpret_cast<T*>(dynamic_shared() + PREFETCH_BYTES);
}

// One thread's view of a call.
class LowLatencyCtx {
 public:
  const Call& call;
  const Call& argument;  // the kernel's own; `call` is this, or a specialized copy

  // Waits for the kernel before. It then starts the loads of the window's state, but waits for
  // none: the optimisation barriers at their uses let a warp start loading its rows first.
  FERRO_DEVICE LowLatencyCtx(const Call& call, const Call& argument)
      : call(call), argument(argument) {
    const uint64_t window = call.window + ptx::lane_dependent_zero();
    const WindowState& own = *at<WindowState>(window);
    const Control& state = own.control;
    lane_window_ = own.directory.windows[lane()];  // no kernel writes it
    ptx::wait_for_earlier_kernels();
    calls_before_ = ptx::load_relaxed(reinterpret_cast<uint64_t>(
        sends() ? &state.completed_calls : state.pending_calls + call.pending));
    lane_masked_ = state.masked[lane()];
    was_poisoned_ = state.poisoned;
    entered_epoch_ = ptx::load_relaxed(window + kEnteredEpoch);
  }

  // For a block that has begun the call before.
  FERRO_DEVICE LowLatencyCtx(const Call& call, uint64_t epoch) : LowLatencyCtx(call, call) {
    calls_before_ = epoch - 1;
  }

  // Records that this rank has begun the call, after which no peer can mask it for this call.
  FERRO_DEVICE void enter() {
    entered_epoch_ =
        shfl_from(0, lane() == 0 ? ptx::fetch_max(call.window + kEnteredEpoch, epoch()) : 0);
  }

  FERRO_DEVICE bool sends() const { return call.phases & PHASE_SEND; }
  FERRO_DEVICE bool receives() const { return call.phases & PHASE_RECV; }
  FERRO_DEVICE uint64_t epoch() const { return ptx::opt_barrier(calls_before_) + 1; }

  // If so, nothing may be sent.
  FERRO_DEVICE bool is_poisoned() const {
    return ptx::opt_barrier(was_poisoned_) | ptx::opt_barrier(entered_epoch_) >> MASKED_SHIFT;
  }

  FERRO_DEVICE bool signals() const { return warp_ == 0; }
  FERRO_DEVICE bool is_reporter() const { return signals() && blockIdx.x == 0; }

  // A worker's number in its block, and in the grid. Neighbours in the grid are in different
  // blocks, so that little work still spreads over all SMs.
  FERRO_DEVICE uint32_t block_worker() const { return warp_ - 1; }
  FERRO_DEVICE uint32_t worker(uint32_t part = blockIdx.x) const {
    return block_worker() * gridDim.x + part;
  }

  // The whole warp calls this. It needs no `BlockState`: the first 32 ranks are in registers.
  FERRO_DEVICE Peer peer(uint32_t rank) const {
    const Peer held = lane_peer().from_lane(rank);
    return rank < 32 ? held : peer_of(call, rank);
  }

  // The signaller fills `BlockState::peers`.
  FERRO_DEVICE void list_peers() const {
#pragma unroll 1
    for (uint32_t rank = lane(); rank - lane() < call.ranks; rank += 32) {
      const Peer peer = rank < 32 ? lane_peer() : peer_of(call, rank);
      block_state().peers[rank] = rank < call.ranks ? peer : Peer{0, 1};
    }
  }

  // Turns an offset in the first low-latency buffer into one in this call's.
  FERRO_DEVICE uint32_t in_buffer(uint32_t offset) const {
    return offset + buffer_index() * call.layout.ll_buffers.stride;
  }

  // The offset of the list that `sender` writes, in the window of the rank that reads it.
  FERRO_DEVICE uint32_t list_offset(uint32_t sender) const {
    const LowLatencyLayout& ll_buffers = call.layout.ll_buffers;
    return in_buffer(ll_buffers.lists + sender * ll_buffers.slots * kVectorBytes);
  }

  // The offset of the cell in which a token, or its addends, are staged on its source rank.
  FERRO_DEVICE uint32_t token_cell(uint32_t token) const {
    const LowLatencyLayout& ll_buffers = call.layout.ll_buffers;
    return ll_buffers.rows + buffer_index() * ll_buffers.rows_stride + token * call.ring.cell_bytes;
  }

  // The offset of the cell into which `source` pushes a token, on each rank that the token names.
  FERRO_DEVICE uint32_t pushed_cell(uint32_t source, uint32_t token) const {
    return token_cell(call.layout.ll_buffers.tokens + source * call.ll_schedule.push_cells + token);
  }

 private:
  FERRO_DEVICE uint32_t buffer_index() const { return uint32_t(epoch()) % LL_BUFFERS; }
  FERRO_DEVICE Peer lane_peer() const { return {lane_window_, ptx::opt_barrier(lane_masked_)}; }

  uint64_t calls_before_, entered_epoch_;
  uint64_t lane_window_;  // of the rank with this lane's number
  uint32_t lane_masked_, was_poisoned_;
  // Through the shuffle the compiler knows it to be the same in all lanes.
  const uint32_t warp_ = shfl_from(0, warp());
};

// The last block to have read the epoch advances it. Each makes one of these after its first
// barrier. A relaxed count will do, as its flags were made from the epoch before that barrier.
class EpochAdvance {
 public:
  // It waits for no answer.
  FERRO_DEVICE explicit EpochAdvance(const LowLatencyCtx& ctx) {
    Control& state = control(ctx.call);
    const bool arrives = ctx.sends() && threadIdx.x == 0;
    arrivals_ = arrives ? atomicInc(&state.arrivals, gridDim.x - 1) : kNone;
    follows_failure_ = ptx::load_word_if(arrives, reinterpret_cast<uint64_t>(&state.reported), 0);
  }

  // The block calls this last.
  FERRO_DEVICE void complete(const LowLatencyCtx& ctx) const {
    if (arrivals_ != gridDim.x - 1) return;
    Control& state = control(ctx.call);
    state.completed_calls = ctx.epoch();
    // Only a split call writes this: an unsplit call that a graph replays may have the same index
    // as a split call in flight.
    if (!ctx.receives()) state.pending_calls[ctx.call.pending] = ctx.epoch() - 1;
    if (follows_failure_) note_launch_after_failure(ctx.argument);
  }

 private:
  uint32_t arrivals_, follows_failure_;
};

}  // namespace ferro_ep
