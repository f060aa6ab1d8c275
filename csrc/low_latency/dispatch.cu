// Dispatch in one kernel, routing included. The source rank sends lists of slots, and stages or
// pushes its tokens. The receiver's workers share the groups of all lists evenly. A token crosses
// to a rank once, however many of that rank's experts it names.
#include "low_latency/counts.cuh"
#include "low_latency/fragment.cuh"
#include "low_latency/run.cuh"
#include "low_latency/staging.cuh"
#include "routing/plan.cuh"

namespace ferro_ep {

// This rank's expert-major rows, in the block's shared memory.
struct RowLayout {
  uint32_t rows, expert_starts[LL_MAX_EXPERTS];
};

FERRO_DEVICE RowLayout& row_layout() { return *reinterpret_cast<RowLayout*>(CountSums::end()); }

// The workers zero the padding rows and their weights.
static __device__ __noinline__ void pad(const Call& call, uint32_t worker) {
  const PlanRef& plan = call.plan;
  if (!plan.local_experts) return;
  const uint32_t workers = call.ll_schedule.workers;
  const uint32_t helpers = max(small_div(workers, plan.local_experts), 1u);
#pragma unroll 1
  for (uint32_t job = worker; job < plan.local_experts * helpers; job += workers) {
    const uint32_t expert = small_div(job, helpers), start = row_layout().expert_starts[expert];
    const uint32_t count = CountSums(call).totals()[kFirstExpert + expert];
    const Range rows = Range{start + count, start + aligned_count(plan, count)}.part(
        job - expert * helpers, helpers);
    each_lane(rows.end - rows.first,
              [&](uint32_t i) { at<float>(plan.row_weights)[rows.first + i] = 0; });
    if (!plan.leaves_padding) zero_rows(call, rows);
  }
}

static __device__ __noinline__ void fail_as_masked(const Call& call, uint64_t epoch) {
  if (lane() == 0) report(call, epoch, Fault::Masked, call.rank);
  record_no_rows(call);
}

// `kScalar` matters only for `Encoding::Fp8`.
template <Encoding kEncoding, Scalar kScalar = Scalar::Bf16>
class LowLatencyDispatch {
 public:
  static constexpr bool kHasSlices = false, kMayOffer = false;

  FERRO_DEVICE LowLatencyDispatch(const Call& call, const LowLatencyCtx& ctx)
      : call_(call), ctx_(ctx), sums_(call) {}

  uint64_t remote_bytes = 0;

  FERRO_DEVICE static void fail(const Call& call) {
    if (blockIdx.x == 0 && warp() == 0) record_no_rows(call);
  }

  FERRO_DEVICE bool is_ready() const { return has_counts_; }
  FERRO_DEVICE bool offers() const { return false; }
  FERRO_DEVICE bool has_given_up() const { return false; }
  FERRO_DEVICE bool has_part(uint32_t part) const { return part < call_.ll_schedule.parts; }
  FERRO_DEVICE bool is_receiver() const { return true; }
  FERRO_DEVICE uint32_t header_word(uint32_t i) const {
    return i < HEADER_FIELDS ? ctx_.argument.header.fields[i] : 0;
  }

  // Lists and tokens are the work of different blocks. In one SM, each would wait for the other's
  // instructions and loads.
  FERRO_DEVICE void send(uint32_t part, Range tiles) {
    const LowLatencySchedule& schedule = call_.ll_schedule;
    if (part == schedule.parts - 1) {
      const uint32_t groups = ListWriter(ctx_).send(part == blockIdx.x);
      if (schedule.pushes) remote_bytes += uint64_t(groups) * token_bytes();
      if (part >= schedule.staging_blocks) return;
      __syncthreads();
    }
    if (ctx_.signals()) return;

    const Staging staging{call_, ctx_};
    const uint32_t stager = ctx_.block_worker() * schedule.staging_blocks + part;
    const WorkPartition partition(schedule.senders, stager, call_.header.tokens);
    partition.each_tile(tiles, [&](uint32_t tile) {
      if constexpr (kEncoding == Encoding::Bytes) {
        staging.send_bytes(tile, partition.run);
      } else if constexpr (kEncoding == Encoding::Fp8) {
        staging.send_fp8<kScalar>(tile, partition.run);
      } else {
        with_scalar(call_.scalar, [&](auto scalar) {
          staging.send_microscaled<decltype(scalar)::value>(tile, partition.run);
        });
      }
    });
    if (kEncoding != Encoding::Bytes || !field(call_, FIELD_SCALE_BYTES)) return;
    const uint32_t stagers = (warps() - 1) * schedule.staging_blocks;
#pragma unroll 1
    for (uint32_t token = stagers - 1 - stager; token < call_.header.tokens; token += stagers)
      staging.send_scales(token);
  }

  // The counts come about a fence before the flags. In that time the workers lay out the rows, and
  // each finds its first group.
  FERRO_DEVICE void prepare() {
    const uint64_t generation = reinterpret_cast<uint64_t>(&control(call_).generation);
    generation_ = ptx::load_word_if(ctx_.is_reporter(), generation, 0);
    if (ctx_.signals()) return;
    has_counts_ = sums_.add_up(ctx_);
    // The first workers go on to wait for the flags, and the last ones have the first jobs.
    if (ctx_.block_worker() == (warps() - 1) / 2) lay_out();
    if (first_job() < sums_.totals()[kGroups]) arrival_ = find(first_job());
  }

  FERRO_DEVICE bool finish(Range) {
    load_slots();
    const uint32_t groups = sums_.totals()[kGroups];
    const uint32_t rows = call_.plan.expert_major ? row_layout().rows : groups;
    if (ctx_.signals()) {
      if (ctx_.is_reporter()) record(rows);
      return true;
    }

    const bool fits = ballot(rows <= call_.header.capacity_rows);
    bool has_pulled = false;
#pragma unroll 1
    for (uint32_t job = first_job(); fits && job < groups;) {
      job += call_.ll_schedule.workers;
      has_pulled |= deliver(arrival_, [&] {
        if (job < groups) arrival_ = find(job), load_slots();
      });
    }

    // A rank that stalls after its wait can be masked, and the buffer that it pulls from is reused
    // four calls later. So a warp looks again once it has stored, and hence received, all that it
    // pulled. The answer is on its way while the warp finishes.
    if (has_pulled && call_.masks_missing) remote::fence_system();
    const bool was_masked = has_pulled && is_masked_by_peers(call_);
    if (!call_.plan.expert_major) clear_unused_ids(fits ? groups : 0);
    if (call_.plan.alignment != 1 && fits) pad(ctx_.argument, ctx_.worker());
    if (ballot(was_masked)) fail_as_masked(ctx_.argument, ctx_.epoch());
    return true;
  }

 private:
  // A group, with a lane for each of its slots.
  struct Arrival {
    uint32_t group, source;
    uint64_t pushed_cells, staged_cells;  // where that source's token 0 would lie
    uint32_t slot_offset;                 // in this rank's window
    uint4 listed;                         // the slot, once it is loaded
  };

  // The first block, which also reports, is the last to get a job.
  FERRO_DEVICE uint32_t first_job() const { return call_.ll_schedule.workers - 1 - ctx_.worker(); }

  FERRO_DEVICE uint32_t token_bytes() const {
    return field(call_, FIELD_ROW_BYTES) + field(call_, FIELD_SCALE_BYTES);
  }

  // A warp fills `row_layout`. For compact rows, only the plan's counts are needed.
  FERRO_DEVICE void lay_out() const {
    const PlanRef& plan = call_.plan;
    // With a plain 0, the compiler would make a copy of the loop for each case.
    const bool records = blockIdx.x == ptx::lane_dependent_zero();
    if (!plan.expert_major && blockIdx.x != 0) return;
    const uint32_t rows = lay_out_experts(
        plan, plan.local_experts, sums_.totals() + kFirstExpert, records,
        [](uint32_t expert, uint32_t start) { row_layout().expert_starts[expert] = start; });
    if (lane() == 0) row_layout().rows = rows;
  }

  // The reporting warp writes the plan's summary.
  FERRO_DEVICE void record(uint32_t rows) const {
    const uint32_t* totals = sums_.totals();
    at<Source>(call_.plan.sources)[call_.ranks].first_entry = totals[kEntries];
    const uint32_t capacity = call_.header.capacity_rows, overflow = rows - min(rows, capacity);
    const uint32_t mask = digest(call_, [](uint32_t rank) { return !is_active(rank); });
    record_outcome(call_, {ctx_.epoch(), generation_, mask, totals[kTokens]}, rows, overflow,
                   totals + kFirstExpert);
    if (overflow && lane() == 0)
      report(ctx_.argument, ctx_.epoch(), Fault::Overflow, call_.rank, rows, capacity);
  }

  // Each rank starts with its own list, so that they do not all pull from one source at a time.
  FERRO_DEVICE Arrival find(uint32_t job) const {
    const uint32_t topk = call_.plan.topk, turn = sums_.before(call_.rank)[kGroups] + job;
    const uint32_t group = min(turn, turn - sums_.totals()[kGroups]);
    const uint32_t source = sums_.source_of(group);
    const uint32_t slot = (group - sums_.before(source)[kGroups]) * topk + min(lane(), topk - 1);
    return {group, source, ptx::opt_barrier(call_.window + ctx_.pushed_cell(source, 0)),
            ptx::opt_barrier(block_state().peers[source].address(ctx_.token_cell(0))),
            ptx::opt_barrier(ctx_.list_offset(source) + slot * kVectorBytes)};
  }

  FERRO_DEVICE void load_slots() {
    arrival_.listed = load_vector(at<uint4>(call_.window + arrival_.slot_offset));
  }

  // A worker copies a group's token to its rows, and does something `meanwhile`. Returns whether
  // the token came from another rank's cell.
  template <class Meanwhile>
  FERRO_DEVICE bool deliver(Arrival arrival, Meanwhile meanwhile) {
    const PlanRef& plan = call_.plan;
    const uint32_t source = arrival.source;
    const ListedSlot mine = bit_cast<ListedSlot>(arrival.listed);
    const uint32_t token = shfl_from(0, uint32_t(mine.token));
    const bool is_pushed = ballot(mine.is_pushed) & 1, pulls = !is_pushed && source != call_.rank;
    const uint64_t cell =
        (is_pushed ? arrival.pushed_cells : arrival.staged_cells) + token * call_.ring.cell_bytes;
    const uint32_t slots = __ffs(ballot(mine.flags & SLOT_LAST));
    const uint32_t copies = plan.expert_major ? slots : 1;
    uint32_t row = arrival.group, part = 0;
    uint64_t scales = 0;
#pragma unroll 1
    do {
      const TokenFragment fragment(call_, cell, part);
      // The warp writes the plan's tables while the token is on its way.
      if (part == 0) {
        if (lane() < slots) row = record_slot(mine, source, row);
        if (!plan.expert_major) clear_other_slots(row, lane() < slots ? 1u << mine.slot : 0);
        scales = row_start(call_.row_scales, mine.expert, row);
        if (pulls && lane() == 0) add_to(counters(call_).remote_bytes, token_bytes());
        meanwhile();
      }
#pragma unroll 1
      for (uint32_t i = 0; i < copies; ++i) fragment.store_vectors(shfl_from(i, row));
#pragma unroll 1
      for (uint32_t i = 0; i < copies; ++i) fragment.store_scales(shfl_from(i, scales));
    } while (++part < TokenFragment::count(call_));
    return pulls;
  }

  // Takes a slot of the `group` into the plan, and returns its row.
  FERRO_DEVICE uint32_t record_slot(const ListedSlot& slot, uint32_t source, uint32_t group) const {
    const PlanRef& plan = call_.plan;
    const uint32_t* before = sums_.before(source);
    uint32_t row = group;
    if (plan.expert_major) {
      row = row_layout().expert_starts[slot.expert] + before[kFirstExpert + slot.expert] +
            slot.ordinal;
    }
    record_entry(call_, before[kEntries] + slot.entry,
                 {slot.token, row, slot.weight, slot.expert, slot.slot, slot.flags}, source);
    if (source == call_.rank)
      at<SendSlot>(plan.slots)[slot.token * plan.topk + slot.slot].row = row;
    return row;
  }

  // Gives the slots of a compact row that name other ranks the id -1 and the weight 0.
  FERRO_DEVICE void clear_other_slots(uint32_t row, uint32_t lane_slot_bit) const {
    const PlanRef& plan = call_.plan;
    if (is_among(__reduce_add_sync(kAllLanes, lane_slot_bit)) || lane() >= plan.topk) return;
    at<int32_t>(plan.row_ids)[row * plan.topk + lane()] = -1;
    at<float>(plan.row_weights)[row * plan.topk + lane()] = 0;
  }

  // The workers give the compact rows that are not in use the id -1.
  FERRO_DEVICE void clear_unused_ids(uint32_t rows) const {
    const PlanRef& plan = call_.plan;
    const uint32_t first = rows * plan.topk;
#pragma unroll 1
    for (uint32_t i = first + ctx_.worker() * 32 + lane(); i < plan.budget * plan.topk;
         i += call_.ll_schedule.workers * 32) {
      at<int32_t>(plan.row_ids)[i] = -1;
    }
  }

  const Call& call_;
  const LowLatencyCtx& ctx_;
  const CountSums sums_;
  uint32_t generation_ = 0;
  bool has_counts_ = true;
  Arrival arrival_{};  // of the worker's next job
};

#define FERRO_LL_DISPATCHES(name, ...)                                                \
  FERRO_LL_KERNEL(name, __VA_ARGS__)                                                  \
  FERRO_SPECIALIZED_LL_KERNELS(name##_pull, specialized_dispatch<false>, __VA_ARGS__) \
  FERRO_SPECIALIZED_LL_KERNELS(name##_push, specialized_dispatch<true>, __VA_ARGS__)

FERRO_LL_DISPATCHES(ll_dispatch, LowLatencyDispatch<Encoding::Bytes>)
FERRO_LL_DISPATCHES(ll_dispatch_fp8_bf16, LowLatencyDispatch<Encoding::Fp8, Scalar::Bf16>)
FERRO_LL_KERNEL(ll_dispatch_fp8_f16, LowLatencyDispatch<Encoding::Fp8, Scalar::F16>)
FERRO_LL_KERNEL(ll_dispatch_fp8_f32, LowLatencyDispatch<Encoding::Fp8, Scalar::F32>)
FERRO_LL_KERNEL(ll_dispatch_microscaled, LowLatencyDispatch<Encoding::Microscaled>)

}  // namespace ferro_ep
