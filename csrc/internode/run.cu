// The one kernel for every call across NVLink domains.
//
// Each chunk of a source's tokens takes five steps, of several jobs each:
//   1. request  the source packs the tokens for each domain, and posts them to its forwarder there
//   2. forward  the forwarder copies them to its window
//   3. serve    each rank of that domain takes the slots that name it
//   4. reply    the forwarder posts back what those ranks have left
//   5. finish   the source takes the replies, which frees the chunk's frame at every step
//
// The first requests wait for no other rank. The other jobs, but for those of early.cuh, wait until
// the call is open. Warps draw them in an order that all ranks share, and in which every wait is
// for an earlier job. So the call completes if any one block of each rank runs.
//
// No rank touches another's tensors, so there is no closing barrier. A call's mailboxes are free by
// the rule of low_latency/context.cuh, since every rank waits for every opening.
#include "comm/last_block.cuh"
#include "internode/opening.cuh"
#include "internode/schedule.cuh"

namespace ferro_ep {

// The leading block, which is the first to run, gives the others a word that is not 0.
FERRO_DEVICE uint32_t from_leader(bool leads, uint64_t word, uint32_t value) {
  __shared__ uint32_t found;
  __syncthreads();
  if (leads) {
    if (threadIdx.x == blockDim.x - 1) ptx::publish(word, value);
    return value;
  }
  if (threadIdx.x == 0) {
    while (!(found = ptx::load_acquire(word))) __nanosleep(20);
  }
  __syncthreads();
  return found;
}

template <bool kUseTma>
class InternodeKernel {
 public:
  FERRO_DEVICE InternodeKernel(const Call& call, WarpSmem<kUseTma>& smem)
      : call_(call), self_{{call}, smem} {
    const Control& state = control(call);
    self_.epoch = (self_.sends() ? state.completed_calls : state.pending_calls[call.pending]) + 1;
    self_.own_domain = domain_map(call).domain_of[call.rank];
  }

  FERRO_DEVICE void run() {
    __shared__ CallHeader header;
    __shared__ bool leads, is_refused;
    if (threadIdx.x == blockDim.x - 1) {
      leads = atomicAdd(&control(call_).arrivals, 1) == 0;
      is_refused = is_masked_by_peers(call_) | control(call_).poisoned;
    } else if (warp() == 1 && self_.sends()) {
      CallHeader own = self_.routes() ? call_.header : planned_header_under_mask(call_);
      own.fields[FIELD_MASK] = mask_digest(call_);
      if (lane() == 0) header = own;
    }
    if (threadIdx.x == 2 * 32) kept_requests() = self_.state().kept;
    load_findings();

    const bool is_ready_here = self_.sends() && is_ready(header);
    const bool begins = self_.sends() && !is_refused;
    if (begins && leads) begin(header);
    const Early early = begins && is_ready_here ? early_steps(self_, header) : Early::Nothing;
    uint32_t verdict = VERDICT_PROCEED;
    // One loop, so that the long code of the jobs exists once.
#pragma unroll 1
    for (uint32_t round = 0; round < kRounds; ++round) {
      // The early jobs wait for other ranks, which must not delay the check of the headers.
      if (opens() && round == (leads && early != Early::Nothing ? kEarlyJobs : kOtherJobs)) {
        verdict = open(leads, is_refused);
        if (verdict == VERDICT_STOP) break;
      }
      Schedule schedule{};
      if (round == kFirstRequests) {
        if (!begins) continue;
        schedule = first_requests(self_);
        if (leads && warp() == 1) end_request_job(self_, 0, schedule.slices);
      } else if (round == kEarlyJobs) {
        if (early == Early::Nothing) continue;
        schedule = early_jobs(self_, early);
      } else if (opens()) {
        schedule = all_steps(self_, early);
      } else if (self_.receives() && !is_refused) {
        verdict = self_.sent().skipped ? VERDICT_SKIP : VERDICT_PROCEED;
        schedule = last_finishes(self_);
      }
      self_.is_early = round == kEarlyJobs;
      run_jobs(self_, schedule, is_ready_here, verdict == VERDICT_PROCEED);
    }
    self_.is_early = false;
    self_.smem.flush();
    add_to(counters(call_).remote_bytes, self_.remote_bytes);
    add_to(counters(call_).network_bytes, self_.network_bytes);
    const bool is_last = is_last_block(call_);
    // This block waits for no other from here on, so the next kernel may start to occupy SMs.
    ptx::launch_dependents();
    if (is_last) end_call(verdict);
  }

 private:
  enum Round : uint32_t { kFirstRequests, kEarlyJobs, kOtherJobs, kRounds };

  // The phase that waits for the openings is a split combine's first, and a split dispatch's
  // second.
  FERRO_DEVICE bool opens() const {
    return self_.reply() == Reply::Sums ? self_.sends() : self_.receives() || self_.only_forwards();
  }

  // The leading block writes the opening.
  FERRO_DEVICE void begin(const CallHeader& header) {
    write_opening(self_, header);
    self_.smem.sync_before_copy();
    __syncthreads();
    if (self_.routes() && warp() == warps() - 1) self_.publish(self_.counted_flag(), 0);
  }

  // Every block then has the verdict, and unless that is to stop, all that the leader has found.
  FERRO_DEVICE uint32_t open(bool leads, bool is_refused) {
    uint32_t verdict = VERDICT_STOP;
    if (leads && !is_refused) {
      const uint64_t start = ptx::now_ns();
      if (wait_for_openings(self_)) verdict = judge_openings(self_, ptx::now_ns() - start);
      self_.smem.sync_before_copy();
    }
    verdict = from_leader(leads, call_.window + FERRO_STATE_OFFSET(call_, verdict), verdict);
    if (!leads && verdict != VERDICT_STOP) load_findings();
    return verdict;
  }

  // The block loads what the last opening has found.
  FERRO_DEVICE void load_findings() {
    const InternodeState& state = self_.state();
    each_thread(call_.ranks, [&](uint32_t rank) {
      load_rank_info(call_, rank);
      own_sources()[rank] = state.own_sources[rank];
    });
    if (threadIdx.x == 3 * 32) {
      own_source_count() = state.own_source_count;
      longest_batch() = state.longest_batch;
    }
    __syncthreads();
  }

  // The last warp of the grid.
  FERRO_DEVICE void end_call(uint32_t verdict) {
    InternodeState& state = self_.state();
    if (lane() == 0) state.verdict = state.first_tickets = state.early_tickets = 0;
    // A rank that was masked meanwhile may have read the mailboxes of a later call.
    const bool has_timed_out = timed_out_rank(call_) != kNone;
    bool failed = ballot(has_timed_out | is_masked_by_peers(call_) | control(call_).poisoned);
    if (failed) {
      if (ballot(has_timed_out)) give_up(call_, self_.epoch);
      __syncwarp();
      failed = ballot(lane() == 0 && is_poisoned(call_));
    }
    if (self_.only_forwards()) return;
    if (failed || verdict != VERDICT_PROCEED) fill_outputs_with_nan(call_, lane(), 32);
    if (failed) {
      if (self_.routes()) record_no_rows(call_);
      return;
    }

    each_lane(opens() ? own_source_count() - 1 : 0, [&](uint32_t i) {
      const uint32_t source = own_sources()[1 + i];
      self_.note_arrivals(source, COUNTER_REQUESTS, self_.chunks(rank_info(source).inlet.tokens));
    });
    const uint32_t replies = self_.chunks(call_.header.tokens) -
                             (self_.reply() == Reply::Credit ? self_.first_chunks() : 0);
    each_lane(self_.receives() && replies ? call_.internode.domains : 0, [&](uint32_t domain) {
      const uint32_t forwarder = self_.sent().forwarders[domain].rank;
      if (domain != self_.own_domain && forwarder != NO_RANK)
        self_.note_arrivals(forwarder, COUNTER_REPLIES, replies);
    });
    if (lane() == 0 && self_.sends()) {
      control(call_).completed_calls = self_.epoch;
      self_.sent().skipped = verdict != VERDICT_PROCEED;
      if (!self_.receives()) control(call_).pending_calls[call_.pending] = self_.epoch - 1;
    }
    const bool has_dispatched = call_.operation == Operation::Dispatch && self_.receives();
    if (lane() == 0 && has_dispatched && verdict == VERDICT_PROCEED) keep_requests(self_);
    if (call_.host_counts) tell_host(call_);
  }

  const Call& call_;
  InternodeWarp<kUseTma> self_;
};

template <bool kUseTma>
FERRO_DEVICE void run_internode(const Call& call) {
  ptx::wait_for_earlier_kernels();
  if (call.speculative && call.operation == Operation::Dispatch && guess_is_too_small(call)) return;
  WarpSmem<kUseTma> smem;
  InternodeKernel<kUseTma>(call, smem).run();
}

FERRO_KERNEL(internode_ldst, MAX_INTERNODE_WARPS * 32) { run_internode<false>(call); }
#if __CUDA_ARCH__ >= 900
FERRO_KERNEL(internode_tma, MAX_INTERNODE_WARPS * 32) { run_internode<true>(call); }
#endif

// Tells the rank `Call::masked_rank`, of another domain, that this one has masked it.
FERRO_KERNEL(internode_tell_masked, 32) {
  if (threadIdx.x == 0) post(call, call.masked_rank, COUNTER_MASKED);
}

}  // namespace ferro_ep
