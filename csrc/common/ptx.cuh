// All inline PTX, and every kind of access that may reach another rank's memory.
#pragma once
#include <stdint.h>

#define FERRO_DEVICE __device__ __forceinline__

namespace ferro_ep {

constexpr uint32_t kAllLanes = ~0u;

// A pointer to this rank's own global memory; comm/peer.cuh reaches that of others. With
// `__cvta_global_to_generic` here, nvcc 13.0 never finishes.
template <class T>
FERRO_DEVICE T* at(uint64_t address) {
  T* pointer = reinterpret_cast<T*>(address);
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

FERRO_DEVICE uint8_t* dynamic_shared() {
  extern __shared__ __align__(128) uint8_t memory[];
  return memory;
}

namespace ptx {

FERRO_DEVICE uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

FERRO_DEVICE uint64_t now_ns() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// An optimisation barrier: the value is computed before this point, and used only after it.
template <class T>
FERRO_DEVICE T opt_barrier(T value) {
  if constexpr (sizeof value == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Added to an address, it keeps ptxas from moving the loaded value to a uniform register, for which
// the warp would wait right after the load. All blocks have one dimension.
FERRO_DEVICE uint32_t lane_dependent_zero() { return threadIdx.y; }

FERRO_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// ---- Plain accesses ----

template <class T>
FERRO_DEVICE T load(uint64_t from) {
  return *at<T>(from);
}

template <class T>
FERRO_DEVICE void store(uint64_t to, const T& value) {
  *at<T>(to) = value;
}

// Vector `index` from that address on, past the L1 cache.
FERRO_DEVICE uint4 load_vector(uint64_t from, uint32_t index) {
  return __ldcg(at<uint4>(from) + index);
}

// One 16-byte store, even of a structure that the compiler would store field by field.
FERRO_DEVICE void store_vector(uint64_t to, uint4 value) { __stwb(at<uint4>(to), value); }

// ---- Flags. Another GPU may be at the other end, so both sides use system scope. ----

FERRO_DEVICE uint64_t load_acquire(uint64_t flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// A counter that another kernel, a copy or the host raises.
FERRO_DEVICE uint32_t load_counter(uint64_t counter) {
  uint32_t value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

FERRO_DEVICE uint64_t load_relaxed(uint64_t flag) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

// Reads flags that start on 16 bytes. `fence_acquire` then acquires what they publish. Before
// sm_90 there is no such fence that does not also wait for all stores, so the loads acquire.
constexpr uint32_t kFlagsAtOnce = 4;

FERRO_DEVICE void load_flags(uint64_t (&values)[kFlagsAtOnce], uint64_t flags) {
#pragma unroll
  for (uint32_t i = 0; i < kFlagsAtOnce; i += 2) {
    asm volatile(
#if __CUDA_ARCH__ >= 900
        "ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
#else
        "ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
#endif
        : "=l"(values[i]), "=l"(values[i + 1])
        : "l"(flags + i * 8)
        : "memory");
  }
}

FERRO_DEVICE void fence_acquire() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.acquire.sys;" ::: "memory");
#endif
}

FERRO_DEVICE void store_relaxed(uint64_t flag, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

// Two flags that start on 16 bytes. Each is accessed atomically, but the pair is not.
struct FlagPair {
  uint64_t first, second;
};

FERRO_DEVICE FlagPair load_pair(uint64_t flags) {
  FlagPair pair;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pair.first), "=l"(pair.second)
               : "l"(flags)
               : "memory");
  return pair;
}

FERRO_DEVICE void store_pair(uint64_t flags, FlagPair pair) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(flags), "l"(pair.first),
               "l"(pair.second)
               : "memory");
}

FERRO_DEVICE uint64_t fetch_max(uint64_t word, uint64_t value) {
  asm volatile("atom.relaxed.sys.global.max.u64 %0, [%1], %0;"
               : "+l"(value)
               : "l"(word)
               : "memory");
  return value;
}

// Returns the word's value before.
FERRO_DEVICE uint64_t compare_exchange(uint64_t word, uint64_t expected, uint64_t value) {
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %2, %0;"
               : "+l"(value)
               : "l"(word), "l"(expected)
               : "memory");
  return value;
}

// A relaxed store after this fence releases all that the thread has seen before it.
FERRO_DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same for a thread that acquires nothing by it. It leaves the SM's L1 cache valid.
FERRO_DEVICE void fence_release() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.release.sys;" ::: "memory");
#else
  fence_system();
#endif
}

// Adds to a counter of this GPU, and asks for no answer. If ptxas knew the address to be the same
// in all lanes, it would first merge their values, which takes ten more instructions.
FERRO_DEVICE void add(uint64_t* counter, uint64_t more) {
  const uint64_t address = __cvta_generic_to_global(counter) + lane_dependent_zero();
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(more) : "memory");
}

// Increments a counter of this GPU, and returns its value before. The last thread to arrive has
// seen the work of all, and may publish it.
FERRO_DEVICE uint32_t arrive(uint32_t* counter) {
  uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter))
               : "memory");
  return before;
}

// Sets a flag that only this GPU polls, and releases to it all that the thread has seen. Unlike a
// system fence, it does not wait for the stores of other SMs to cross their links.
FERRO_DEVICE void publish(uint64_t flag, uint64_t value) {
  asm volatile("atom.release.gpu.global.exch.b64 _, [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

// ---- L2 eviction policies ----

FERRO_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

FERRO_DEVICE uint64_t evict_normal() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

FERRO_DEVICE uint64_t evict_last() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

FERRO_DEVICE void store_vector_if(bool wanted, uint64_t to, uint4 value, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.ne.u32 p, %6, 0;\n"
      "@p st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5; }" ::"l"(to),
      "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "l"(policy), "r"(uint32_t(wanted))
      : "memory");
}

// Predicated rather than branching, so that several loads can be in flight.
FERRO_DEVICE uint32_t load_word_if(bool wanted, uint64_t from, uint32_t otherwise) {
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.ne.u32 p, %2, 0;\n"
      "@p ld.global.u32 %0, [%1]; }"
      : "+r"(otherwise)
      : "l"(from), "r"(uint32_t(wanted))
      : "memory");
  return otherwise;
}

// Zeros unless it is `wanted`. The caches take it for the last read of its line.
FERRO_DEVICE uint4 load_vector_if(bool wanted, uint64_t from) {
  return wanted ? __ldcs(at<uint4>(from)) : uint4{};
}

// A hint, which does nothing before sm_90. The address and `bytes` are multiples of 16.
FERRO_DEVICE void prefetch_to_l2(uint64_t from, uint32_t bytes, uint64_t policy) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
               "r"(bytes), "l"(policy));
#endif
}

FERRO_DEVICE void discard_line(uint64_t line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

// ---- A kernel's launch may overlap the end of the one before, from sm_90 on ----

// Comes before any access to global memory that a kernel may write.
FERRO_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

FERRO_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Barriers within a block ----

// As `__syncthreads`, for all warps but the first.
FERRO_DEVICE void sync_later_warps() {
  asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - 32) : "memory");
}

FERRO_DEVICE void barrier_init(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

FERRO_DEVICE bool barrier_passed(uint64_t* barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{ .reg .pred p;\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 p, [%1], %2;\n"
#else
      "mbarrier.test_wait.parity.shared.b64 p, [%1], %2;\n"
#endif
      "selp.u32 %0, 1, 0, p; }"
      : "=r"(passed)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return passed;
}

// ---- Asynchronous loads by each thread ----

FERRO_DEVICE void load_vector_async(void* to, uint64_t from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

// Zeros unless it is `wanted`, and `from` is then not read.
FERRO_DEVICE void load_vector_async_if(bool wanted, void* to, uint64_t from, uint64_t policy) {
  asm volatile(
      "{ .reg .pred p;\n"
      "setp.eq.u32 p, %3, 0;\n"
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %2; }" ::"r"(shared_address(to)),
      "l"(from), "l"(policy), "r"(uint32_t(wanted))
      : "memory");
}

FERRO_DEVICE void load_word_async(void* to, uint64_t from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}

FERRO_DEVICE void arrive_after_async_loads(uint64_t* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

FERRO_DEVICE void commit_async_loads() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last `kCommits`.
template <uint32_t kCommits>
FERRO_DEVICE void wait_async_loads_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kCommits) : "memory");
}

FERRO_DEVICE void wait_async_loads() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// ---- Bulk copies (TMA), from sm_90 on ----

FERRO_DEVICE void arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// With `.shared::cluster`, ptxas would turn each such load into a system call on sm_120.
FERRO_DEVICE void bulk_load(void* to, uint64_t from, uint32_t bytes, uint64_t* barrier,
                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
      : "memory");
}

FERRO_DEVICE void bulk_store(uint64_t to, const void* from, uint32_t bytes, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes), "l"(policy)
      : "memory");
}

FERRO_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Their source may be reused, but the data may not have arrived.
FERRO_DEVICE void wait_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

FERRO_DEVICE void wait_bulk_writes() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Bulk copies use another proxy. These order them against ordinary accesses to the same bytes.
FERRO_DEVICE void fence_shared_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

FERRO_DEVICE void fence_global_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

}  // namespace ptx

}  // namespace ferro_ep
