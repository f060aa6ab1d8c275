// The small tables of DeepEP's interface, in one launch each. As PyTorch operations they take a
// dozen, and the host then needs longer to enqueue a dispatch than the GPU to run it.
// They touch no other rank, and work with any number of blocks.
#include "common/warp.cuh"
#include "compat/table_args.h"

namespace ferro_ep {

// Counts the tokens that go to each rank, then the slots that name each expert. A thread takes a
// token, and a block sums its counts in shared memory, which has a word for each.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    ferro_ep_count_layout(const CountLayoutArgs args) {
  extern __shared__ int32_t block_counts[];
  const uint32_t bins = args.ranks + args.experts, local_experts = args.experts / args.ranks;
  for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x) block_counts[bin] = 0;
  __syncthreads();

  for (uint64_t token = grid_thread(); token < args.tokens; token += grid_threads()) {
    bool* is_in_rank = at<bool>(args.is_token_in_rank) + token * args.ranks;
    for (uint32_t rank = 0; rank < args.ranks; ++rank) is_in_rank[rank] = false;
    for (uint64_t slot = token * args.topk; slot < (token + 1) * args.topk; ++slot) {
      const int64_t id =
          args.id_bytes == 8 ? at<int64_t>(args.topk_idx)[slot] : at<int32_t>(args.topk_idx)[slot];
      // This skips -1, and also a bad id, which dispatch reports.
      if (uint64_t(id) >= args.experts) continue;
      const uint32_t rank = uint32_t(id) / local_experts;
      atomicAdd(block_counts + args.ranks + id, 1);
      if (!is_in_rank[rank]) atomicAdd(block_counts + rank, 1);
      is_in_rank[rank] = true;
    }
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < bins; bin += blockDim.x) {
    if (block_counts[bin]) atomicAdd(at<int32_t>(args.counts) + bin, block_counts[bin]);
  }
}

// The jobs of `ferro_ep_copy_tables` take turns at its blocks, so that none waits for another's
// loads. This calls `body` with this thread's share of its job's indices.
template <class Index, class Body>
FERRO_DEVICE void each_of_job(Index count, Body body) {
  const uint32_t threads = gridDim.x / TABLE_JOBS * blockDim.x;
  for (Index i = blockIdx.x / TABLE_JOBS * blockDim.x + threadIdx.x; i < count; i += threads)
    body(i);
}

template <class Element>
FERRO_DEVICE void copy_matrix(const MatrixCopy& copy) {
  each_of_job(copy.rows * copy.columns, [&](uint32_t i) {
    const uint32_t row = i / copy.columns, column = i % copy.columns;
    *at<Element>(copy.to + row * copy.to_strides[0] + column * copy.to_strides[1]) =
        *at<Element>(copy.from + row * copy.from_strides[0] + column * copy.from_strides[1]);
  });
}

// The received ids and weights. Values past the plan's are -1 and 0.
FERRO_DEVICE void copy_slots(const CopyTablesArgs& args) {
  each_of_job(args.values, [&](uint64_t i) {
    // Both loads come first, so that neither waits for a store that might alias it.
    const bool is_in_plan = i < args.plan_values;
    const int32_t id = args.ids && is_in_plan ? at<int32_t>(args.plan.row_ids)[i] : -1;
    const float weight = args.weights && is_in_plan ? at<float>(args.plan.row_weights)[i] : 0;
    if (args.ids) at<int64_t>(args.ids)[i] = id;
    if (args.weights) at<float>(args.weights)[i] = weight;
  });
}

// Where each expert's rows end, without their padding.
FERRO_DEVICE void write_expert_ends(const PlanRef& plan, int32_t* ends) {
  each_of_job(plan.local_experts, [&](uint32_t expert) {
    const uint32_t count = at<uint32_t>(plan.expert_counts)[expert];
    const uint32_t padding = round_up(count, plan.alignment) - count;
    ends[expert] = at<uint32_t>(plan.expert_offsets)[expert] - padding;
  });
}

// Where each source rank's compact rows end. Entries are sorted by source, so the gap between two
// of them ends the ranks from the first one's source up to the second one's.
FERRO_DEVICE void write_source_ends(const PlanRef& plan, uint32_t ranks, int32_t* ends) {
  const uint32_t listed = min(at<Source>(plan.sources)[ranks].first_entry, plan.entry_capacity);
  const uint32_t count = at<PlanSummary>(plan.summary)->overflow ? 0 : listed;
  const RecvEntry* entries = at<RecvEntry>(plan.entries);
  each_of_job(count + 1, [&](uint32_t gap) {
    const uint32_t first = gap ? entries[gap - 1].expert_or_rank : 0;
    const uint32_t rows = gap ? entries[gap - 1].row + 1 : 0;
    const uint32_t next = gap < count ? entries[gap].expert_or_rank : ranks;
    for (uint32_t rank = first; rank < min(next, ranks); ++rank) ends[rank] = rows;
  });
}

// All that a dispatch needs copied or computed beside its rows. The grid is a multiple of
// `TABLE_JOBS`.
extern "C" __global__ void __launch_bounds__(TABLE_THREADS)
    ferro_ep_copy_tables(const __grid_constant__ CopyTablesArgs args) {
  ptx::wait_for_earlier_kernels();
  ptx::launch_dependents();
  const uint32_t job = blockIdx.x % TABLE_JOBS;
  if (job < TABLE_COPIES) {
    const MatrixCopy& copy = args.copies[job];
    if (copy.element_bytes == 1) copy_matrix<uint8_t>(copy);
    if (copy.element_bytes == 2) copy_matrix<uint16_t>(copy);
    if (copy.element_bytes == 4) copy_matrix<uint32_t>(copy);
    if (copy.element_bytes == 8) copy_matrix<uint64_t>(copy);
  } else if (job == TABLE_COPIES) {
    copy_slots(args);
  } else if (args.ends && args.plan.expert_major) {
    write_expert_ends(args.plan, at<int32_t>(args.ends));
  } else if (args.ends) {
    write_source_ends(args.plan, args.ranks, at<int32_t>(args.ends));
  }
}

}  // namespace ferro_ep
