// A warp's share of shared memory, and the copies into and out of it: by TMA if `kUseTma`,
// otherwise by the warp's own loads and stores. Every method is called by the whole warp.
#pragma once
#include "comm/peer.cuh"

namespace ferro_ep {

// A block's shared memory holds each warp's share, then their barriers, then a `PeerTensors` for
// each rank.
FERRO_DEVICE uint64_t* smem_barriers() {
  return reinterpret_cast<uint64_t*>(dynamic_shared() + warps() * WARP_SMEM_BYTES);
}

FERRO_DEVICE PeerTensors* peer_table() {
  return reinterpret_cast<PeerTensors*>(smem_barriers() + warps() * WARP_SMEM_STAGES);
}

template <bool kUseTma>
class WarpSmem {
 public:
  FERRO_DEVICE WarpSmem() : WarpSmem(0) {
    if (lane() < WARP_SMEM_STAGES) ptx::barrier_init(barriers_ + lane(), kUseTma ? 1 : 32);
    sync_before_copy();
  }

  // Carries on where another left off, across a call that is not inlined. A pointer that crossed
  // such a call would no longer be known to point to shared memory.
  FERRO_DEVICE explicit WarpSmem(uint32_t parities)
      : data_(dynamic_shared() + warp() * WARP_SMEM_BYTES),
        barriers_(smem_barriers() + warp() * WARP_SMEM_STAGES),
        parities_(parities) {}

  FERRO_DEVICE uint32_t parities() const { return parities_; }

  template <class T = uint8_t>
  FERRO_DEVICE T* data(uint32_t offset) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

  // Each of `lanes` starts a load from its own address to its own offset.
  FERRO_DEVICE void load(uint32_t stage, uint32_t lanes, uint64_t from, uint32_t offset,
                         uint32_t bytes, uint64_t policy) {
    if constexpr (kUseTma) {
      if (lane() == lowest(lanes)) ptx::arrive_expecting(barriers_ + stage, __popc(lanes) * bytes);
      if (is_among(lanes)) remote::bulk_load(data(offset), from, bytes, barriers_ + stage, policy);
    } else {
      load_vectors(lanes, from, offset, bytes);
      ptx::arrive_after_async_loads(barriers_ + stage);
    }
  }

  // As `load` and `wait_load`, but not behind the bulk stores that other warps have queued.
  FERRO_DEVICE void load_without_tma(uint32_t lanes, uint64_t from, uint32_t offset,
                                     uint32_t bytes) {
    load_vectors(lanes, from, offset, bytes);
    ptx::wait_async_loads();
    sync_before_copy();
  }

  // As `load`, for at most one lane.
  FERRO_DEVICE void load_one(uint32_t stage, bool mine, uint64_t from, uint32_t offset,
                             uint32_t bytes, uint64_t policy) {
    if constexpr (kUseTma) {
      if (!mine) return;
      ptx::arrive_expecting(barriers_ + stage, bytes);
      remote::bulk_load(data(offset), from, bytes, barriers_ + stage, policy);
    } else if (const uint32_t lanes = ballot(mine)) {
      load(stage, lanes, from, offset, shfl_from(lowest(lanes), bytes), policy);
    }
  }

  FERRO_DEVICE void wait_load(uint32_t stage) {
    while (!ptx::barrier_passed(barriers_ + stage, parities_ >> stage & 1)) {
    }
    parities_ ^= 1 << stage;
  }

  // Each lane whose address is not 0 starts a store there from its own offset. The policies must be
  // `evict_first` and at most one other.
  FERRO_DEVICE void store(uint64_t to, uint32_t offset, uint32_t bytes, uint64_t policy) {
    if constexpr (kUseTma) {
      // The lanes of one instruction all get the policy of one of them. Rows that L2 should keep go
      // last, so that they wait there for less time.
      const bool is_kept = to && policy != ptx::evict_first();
#pragma unroll 1
      for (uint32_t done = 0; done < bytes; done += kTurnBytes) {
        if (!to || is_kept) continue;
        remote::bulk_store(to + done, data(offset + done), min(kTurnBytes, bytes - done),
                           ptx::evict_first());
      }
      if (ballot(is_kept) && is_kept) remote::bulk_store(to, data(offset), bytes, policy);
      ptx::bulk_commit();
    } else {
      each_vector(ballot(to), to, offset, bytes,
                  [](uint64_t address, uint4* vector) { remote::store(address, *vector); });
    }
  }

  // Orders the lanes' own accesses to this memory before the next load or store.
  FERRO_DEVICE void sync_before_copy() {
    if constexpr (kUseTma) ptx::fence_shared_proxy();
    __syncwarp();
  }

  // Waits until this memory may be overwritten.
  FERRO_DEVICE void wait_until_free() {
    if constexpr (kUseTma) ptx::wait_bulk_reads();
    sync_before_copy();
  }

  // Orders later loads and stores after the flags that the warp has acquired.
  FERRO_DEVICE void acquire() {
    if constexpr (kUseTma) ptx::fence_global_proxy();
  }

  // Waits until all stores have arrived, so that a release covers them.
  FERRO_DEVICE void flush() {
    if constexpr (kUseTma) {
      ptx::wait_bulk_writes();
      ptx::fence_global_proxy();
    }
    __syncwarp();
  }

 private:
  // The lanes take turns at bulk stores of so many bytes, so that a warp writes to all its
  // destinations at once and not to one after the other.
  static constexpr uint32_t kTurnBytes = 28 * kLineBytes;

  FERRO_DEVICE void load_vectors(uint32_t lanes, uint64_t from, uint32_t offset, uint32_t bytes) {
    each_vector(lanes, from, offset, bytes, [](uint64_t address, uint4* vector) {
      remote::load_vector_async(vector, address);
    });
  }

  template <class Visit>
  FERRO_DEVICE void each_vector(uint32_t lanes, uint64_t address, uint32_t offset, uint32_t bytes,
                                Visit visit) {
    for (; lanes; lanes &= lanes - 1) {
      const uint64_t row = shfl_from(lowest(lanes), address);
      const uint32_t start = shfl_from(lowest(lanes), offset);
#pragma unroll 4
      for (uint32_t i = lane() * kVectorBytes; i < bytes; i += kWarpBytes) {
        visit(row + i, data<uint4>(start + i));
      }
    }
  }

  uint8_t* data_;
  uint64_t* barriers_;
  uint32_t parities_;
};

// Defines the kernels `name_ldst`, and `name_tma` where there is TMA, which `run` a `Work`.
#define FERRO_COPY_KERNEL(name, use_tma, run, Work, variant) \
  FERRO_KERNEL(name, MAX_WARPS * 32) { run<use_tma, Work<use_tma, variant>>(call); }
#if __CUDA_ARCH__ >= 900
#define FERRO_COPY_KERNELS(name, ...)                \
  FERRO_COPY_KERNEL(name##_ldst, false, __VA_ARGS__) \
  FERRO_COPY_KERNEL(name##_tma, true, __VA_ARGS__)
#else
#define FERRO_COPY_KERNELS(name, ...) FERRO_COPY_KERNEL(name##_ldst, false, __VA_ARGS__)
#endif

}  // namespace ferro_ep
