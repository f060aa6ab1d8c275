// Stands in for csrc/common/ptx.cuh, which says what each of these does on a GPU.
#pragma once
#include "builtins.h"

#define FERRO_DEVICE inline

namespace ferro_ep {

constexpr uint32_t kAllLanes = ~0u;

template <class T>
T* at(uint64_t address, CALLER) {
  return static_cast<T*>(simulator::local_pointer(address, site));
}

inline uint8_t* dynamic_shared() { return simulator::running->dynamic_shared; }

namespace ptx {

using simulator::now_ns;
auto opt_barrier(auto value) { return value; }
inline uint32_t lane_dependent_zero() { return 0; }
inline float reciprocal(float value) { return 1 / value; }

// ---- Plain accesses ----

template <class T>
T load(uint64_t from, CALLER) {
  T value;
  simulator::load(&value, from, sizeof value, alignof(T), site);
  return value;
}

template <class T>
void store(uint64_t to, const T& value, CALLER) {
  simulator::store(to, &value, sizeof value, alignof(T), site);
}

inline uint4 load_vector(uint64_t from, uint32_t index, CALLER) {
  return load<uint4>(from + index * sizeof(uint4), site);
}

inline void store_vector(uint64_t to, uint4 value, CALLER) { store(to, value, site); }

inline void store_vector_if(bool wanted, uint64_t to, uint4 value, uint64_t, CALLER) {
  if (wanted) store(to, value, site);
}

inline uint32_t load_word_if(bool wanted, uint64_t from, uint32_t otherwise, CALLER) {
  return wanted ? load<uint32_t>(from, site) : otherwise;
}

inline uint4 load_vector_if(bool wanted, uint64_t from, CALLER) {
  return wanted ? load<uint4>(from, site) : uint4{};
}

// ---- Flags ----

inline uint64_t load_acquire(uint64_t flag, CALLER) {
  return simulator::load_flag(flag, true, site);
}
inline uint32_t load_counter(uint64_t counter, CALLER) {
  return simulator::load_flag(counter & ~7ull, true, site) >> counter % 8 * 8;
}
inline uint64_t load_relaxed(uint64_t flag, CALLER) {
  return simulator::load_flag(flag, false, site);
}
constexpr uint32_t kFlagsAtOnce = 4;
inline void load_flags(uint64_t (&values)[kFlagsAtOnce], uint64_t flags, CALLER) {
  simulator::load_flags(values, flags, kFlagsAtOnce, site);
}
inline void fence_acquire() {}
inline void store_relaxed(uint64_t flag, uint64_t value, CALLER) {
  simulator::store_flags(flag, &value, 1, site);
}

struct FlagPair {
  uint64_t first, second;
};
inline FlagPair load_pair(uint64_t flags, CALLER) {
  uint64_t values[2];
  simulator::load_flags(values, flags, 2, site);
  return {values[0], values[1]};
}
inline void store_pair(uint64_t flags, FlagPair pair, CALLER) {
  const uint64_t values[] = {pair.first, pair.second};
  simulator::store_flags(flags, values, 2, site);
}

inline void add(uint64_t* counter, uint64_t more) { atomicAdd(counter, more); }

inline void publish(uint64_t flag, uint64_t value, CALLER) {
  simulator::store_flags(flag, &value, 1, site);
}

inline uint64_t fetch_max(uint64_t word, uint64_t value, CALLER) {
  const auto change = [](uint64_t old, uint64_t value, uint64_t) { return max(old, value); };
  return simulator::update(word, change, value, 0, site);
}

inline uint64_t compare_exchange(uint64_t word, uint64_t expected, uint64_t value, CALLER) {
  const auto change = [](uint64_t old, uint64_t expected, uint64_t value) {
    return old == expected ? value : old;
  };
  return simulator::update(word, change, expected, value, site);
}

using simulator::arrive;
using simulator::fence_system;
inline void fence_release() { fence_system(); }

// ---- There is no cache, so a policy need only differ from 0 ----

inline uint64_t evict_first() { return 1; }
inline uint64_t evict_normal() { return 2; }
inline uint64_t evict_last() { return 3; }
inline void prefetch_to_l2(uint64_t from, uint32_t bytes, uint64_t, CALLER) {
  simulator::prefetch_to_l2(from, bytes, site);
}
inline void discard_line(uint64_t line, CALLER) { simulator::discard_line(line, site); }

// ---- Launches ----

inline void wait_for_earlier_kernels(CALLER) { simulator::wait_for_earlier_kernels(site); }
using simulator::launch_dependents;

// ---- Asynchronous loads, and barriers within a block ----

inline void sync_later_warps(CALLER) { simulator::sync_later_warps(site); }

using simulator::barrier_init;
using simulator::commit_async_loads;

inline bool barrier_passed(uint64_t* barrier, uint32_t parity, CALLER) {
  return simulator::barrier_passed(barrier, parity, site);
}

inline void load_vector_async(void* to, uint64_t from, CALLER) {
  simulator::load_async(to, from, 16, site);
}
inline void load_vector_async_if(bool wanted, void* to, uint64_t from, uint64_t, CALLER) {
  if (wanted) return load_vector_async(to, from, site);
  *static_cast<uint4*>(to) = {};
}
inline void load_word_async(void* to, uint64_t from, CALLER) {
  simulator::load_async(to, from, 4, site);
}
inline void arrive_after_async_loads(uint64_t* barrier, CALLER) {
  simulator::arrive_after_async_loads(barrier, site);
}

template <uint32_t kCommits>
void wait_async_loads_but() {
  simulator::wait_async_loads(kCommits);
}

inline void wait_async_loads() {
  commit_async_loads();
  wait_async_loads_but<0>();
}

// ---- Bulk copies ----

inline void arrive_expecting(uint64_t* barrier, uint32_t bytes, CALLER) {
  simulator::arrive_expecting(barrier, bytes, site);
}
inline void bulk_load(void* to, uint64_t from, uint32_t bytes, uint64_t* barrier, uint64_t,
                      CALLER) {
  simulator::bulk_load(to, from, bytes, barrier, site);
}
inline void bulk_store(uint64_t to, const void* from, uint32_t bytes, uint64_t, CALLER) {
  simulator::bulk_store(to, from, bytes, site);
}

using simulator::bulk_commit;
using simulator::fence_global_proxy;
using simulator::fence_shared_proxy;
using simulator::wait_bulk_reads;
using simulator::wait_bulk_writes;

}  // namespace ptx

}  // namespace ferro_ep
