// DeepEP's get_dispatch_layout in one launch. As PyTorch operations it takes ten, and the host then
// needs longer to enqueue a dispatch than the GPU to run it.
#include <stdint.h>

// A thread takes a token. `counts` is zero at first: tokens by rank, then slots by expert.
extern "C" __global__ void count_layout(const void* ids, int32_t* counts, bool* in_rank,
                                        uint32_t id_bytes, uint32_t tokens, uint32_t topk,
                                        uint32_t ranks, uint32_t experts) {
  extern __shared__ int32_t bins[];
  for (uint32_t bin = threadIdx.x; bin < ranks + experts; bin += blockDim.x) bins[bin] = 0;
  __syncthreads();

  const uint64_t token = blockIdx.x * blockDim.x + threadIdx.x;
  if (token < tokens) {
    bool* goes_to = in_rank + token * ranks;
    for (uint32_t rank = 0; rank < ranks; ++rank) goes_to[rank] = false;
    for (uint64_t slot = token * topk; slot < (token + 1) * topk; ++slot) {
      const int64_t id = id_bytes == 8 ? static_cast<const int64_t*>(ids)[slot]
                                       : static_cast<const int32_t*>(ids)[slot];
      // Dispatch reports an id that is neither an expert nor -1.
      if (uint64_t(id) >= experts) continue;
      const uint32_t rank = uint32_t(id) / (experts / ranks);
      atomicAdd(bins + ranks + id, 1);
      if (!goes_to[rank]) atomicAdd(bins + rank, 1);
      goes_to[rank] = true;
    }
  }
  __syncthreads();
  for (uint32_t bin = threadIdx.x; bin < ranks + experts; bin += blockDim.x) {
    if (bins[bin]) atomicAdd(counts + bin, bins[bin]);
  }
}
