// The barrier that starts each step of a transfer. It joins the ranks of one NVLink domain.
//
// A rank arrives when its kernel starts, and so when all its earlier kernels have ended. Passing
// the barrier therefore means that the step before is complete on every rank, and that no earlier
// call still uses a ring.
#pragma once
#include "comm/last_block.cuh"
#include "comm/signal.cuh"
#include "replicas/agreement.cuh"

namespace ferro_ep {

constexpr uint64_t kArrived = offsetof(WindowState, replicas.arrived);
constexpr uint64_t kReplicaHeaders = offsetof(WindowState, replicas.headers);

// Where a rank has the step's bytes of its first spare, and how far on those of the next are. That
// is in its tensor if this is shared, and else in its ring.
struct Cells {
  uint64_t first;  // 0 if the rank is masked
  uint32_t stride;
};

// In shared memory.
struct Domain {
  uint32_t own_member;            // this rank's position
  Cells cells[MAX_RANKS];         // by member
  uint8_t live_ranks[MAX_RANKS];  // those that are not masked, in order
};

// It grows with each barrier, and jumps when the ranks regroup.
FERRO_DEVICE uint64_t barrier_flag(const Call& call) {
  const Control& state = control(call);
  return (uint64_t(state.generation) << GENERATION_SHIFT) + state.replica_barriers + 1;
}

FERRO_DEVICE bool takes_part(const Call& call, uint32_t rank) {
  return peer_of(call, rank).is_mapped();
}

FERRO_DEVICE uint32_t mapping_size(const Call& call) {
  return call.replicas.members * call.replicas.spares;
}

FERRO_DEVICE Cells cells_of(const Call& call, uint32_t rank, uint64_t sym_offset) {
  const TransferArgs& args = call.replicas.transfer;
  if (!sym_offset) return {peer_of(call, rank).address(call.layout.ring), args.cell_bytes};
  return {resolve(call, rank, sym_offset) + args.start, replica_field(call, REPLICA_EXPERT_BYTES)};
}

// A warp fills `domain`, and returns the number of its live ranks. The directory lists a window for
// every rank of the domain, even an absent one, so counting those gives each rank its position.
FERRO_DEVICE uint32_t list_members(const Call& call, const ReplicaHeader* headers, Domain& domain) {
  uint32_t members = 0, live = 0;
#pragma unroll 1
  for (uint32_t rank = lane(); rank - lane() < call.ranks; rank += 32) {
    const bool is_member = rank < call.ranks && own_state(call).directory.windows[rank];
    const bool is_live = is_member && !is_masked(call, rank);
    const uint32_t member_lanes = ballot(is_member), live_lanes = ballot(is_live);
    const uint32_t member = members + __popc(member_lanes & lanes_below(lane()));
    if (is_member)
      domain.cells[member] =
          is_live ? cells_of(call, rank, headers[rank].spares_sym_offset) : Cells{};
    if (is_live) domain.live_ranks[live + __popc(live_lanes & lanes_below(lane()))] = rank;
    if (rank == call.rank) domain.own_member = member;
    members += __popc(member_lanes);
    live += __popc(live_lanes);
  }
  __syncwarp();
  return live;
}

// A warp of each block passes the barrier, and says whether the step may run. Whichever block runs
// first sends the header and reports.
FERRO_DEVICE bool pass_barrier(const Call& call, Domain& domain) {
  if (ballot(lane() == 0 && is_poisoned(call))) return false;
  const uint64_t flag = barrier_flag(call), mapping = call.replicas.mapping;
  const bool is_reporter = ballot(lane() == 0 && atomicAdd(&control(call).arrivals, 1) == 0);
  if (is_reporter) {
    const ReplicaHeader own = header_with_digest(call, mapping, mapping_size(call));
    each_lane(call.ranks, [&](uint32_t rank) {
      peer_of(call, rank).put(kReplicaHeaders, flag % 2 * MAX_RANKS + call.rank, own);
    });
    signal_all(call, kArrived, flag);
  }
  const auto is_awaited = [&](uint32_t rank) { return takes_part(call, rank); };
  if (!wait_for_ranks(call, kArrived, flag, is_awaited, is_reporter)) return false;
  if (ballot(timed_out_rank(call) != kNone)) return false;

  const ReplicaHeader* headers = own_state(call).replicas.headers[flag % 2];
  const auto header = [&](uint32_t i) -> const ReplicaHeader& {
    return headers[domain.live_ranks[i]];
  };
  return headers_agree(call, list_members(call, headers, domain), is_reporter, header) &&
         ids_are_valid(call, mapping, mapping_size(call), is_reporter);
}

// The last warp of the grid ends the step. Arriving waits for nobody, so after a timeout a rank
// whose flag stays unset is missing.
FERRO_DEVICE void end_step(const Call& call) {
  if (ballot(control(call).poisoned)) return;
  const uint32_t blamed = shfl_from(0, timed_out_rank(call));
  if (blamed == kNone) {
    if (lane() == 0) ++control(call).replica_barriers;
    return;
  }
  abort_all_ranks(call, blamed);
  const uint64_t flag = barrier_flag(call);
  const uint64_t deadline = ptx::now_ns() + min(call.timeout_ns, uint64_t(GRACE_NS));
  report_timeout(call, current_epoch(call), blamed, [&](uint32_t rank) {
    const uint64_t arrived = flag_of(call.window + kArrived, rank);
    return takes_part(call, rank) && !poll(call, arrived, flag, deadline - ptx::now_ns(), false);
  });
}

// Runs `work(domain)` in every thread, once the ranks have met and found that they agree.
template <class Work>
FERRO_DEVICE void run_step(const Call& call, Work work) {
  __shared__ Domain domain;
  __shared__ bool proceeds;
  if (warp() == 0) {
    const bool passed = pass_barrier(call, domain);
    if (lane() == 0) proceeds = passed;
  }
  __syncthreads();
  if (proceeds) work(domain);
  if (is_last_block(call)) end_step(call);
}

}  // namespace ferro_ep
