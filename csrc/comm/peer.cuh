// The one way to another rank's memory. No other code loads, stores, signals or fences remotely.
//
// `Peer` reaches a rank's window by offset. Rows are moved in bulk by code that treats local and
// remote addresses alike: it takes those from `Peer::address` or `PeerTensors`, and uses `remote`.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

// The accesses whose address may lie in a mapped peer's memory, or in the network's region.
namespace remote {
using ptx::bulk_load;
using ptx::bulk_store;
using ptx::load;
using ptx::load_vector;
using ptx::load_vector_async;
using ptx::load_vector_async_if;
using ptx::load_vector_if;
using ptx::load_word_async;
using ptx::store;
using ptx::store_relaxed;
using ptx::store_vector;
using ptx::store_vector_if;

// A `Peer::signal` after either fence publishes all that the thread has written or seen before it.
using ptx::fence_release;
using ptx::fence_system;
}  // namespace remote

// A rank, this one included, in one of three states:
//   mapped      alive, and its window is in this process's address space
//   not mapped  alive, and so awaited, but no load or store reaches it
//   masked      neither sent to nor awaited
//
// Writes to a rank that is not mapped do nothing. It is in another NVLink domain, and only `post`
// in internode/context.cuh reaches it.
class Peer {
 public:
  Peer() = default;

  // `window` is 0 if the rank is not mapped, and `masked` is 0 or 1. With a branch in place of the
  // arithmetic, the load of `window` would wait for that of `masked`.
  FERRO_DEVICE Peer(uint64_t window, uint32_t masked)
      : bits_((window & (masked - 1ull)) | masked * kMasked) {}

  FERRO_DEVICE bool is_masked() const { return bits_ == kMasked; }
  FERRO_DEVICE bool is_mapped() const { return bits_ > kMasked; }

  // The peer that lane `index` holds. The whole warp calls this.
  FERRO_DEVICE Peer from_lane(uint32_t index) const { return {shfl_from(index, bits_), 0}; }
  FERRO_DEVICE Peer opt_barrier() const { return {ptx::opt_barrier(bits_), 0}; }

  // ---- Writes ----

  // Stores element `index` of the array at `offset`.
  template <class T>
  FERRO_DEVICE void put(uint64_t offset, uint32_t index, const T& value) const {
    if (is_mapped()) ptx::store(row_at(address(offset), index, sizeof(T)), value);
  }

  // As `put`, in one 16-byte access.
  template <class T>
  FERRO_DEVICE void put_vector(uint64_t offset, uint32_t index, const T& value) const {
    if (is_mapped())
      ptx::store_vector(row_at(address(offset), index, sizeof(T)), bit_cast<uint4>(value));
  }

  // Sets flag `index` of the array at `offset`, which the peer polls.
  FERRO_DEVICE void signal(uint64_t offset, uint32_t index, uint64_t value) const {
    if (is_mapped()) ptx::store_relaxed(row_at(address(offset), index, sizeof value), value);
  }

  FERRO_DEVICE void signal(uint64_t offset, uint32_t index, ptx::FlagPair pair) const {
    if (is_mapped()) ptx::store_pair(row_at(address(offset), index, sizeof pair), pair);
  }

  // ---- These need a mapped peer ----

  FERRO_DEVICE uint64_t address(uint64_t offset) const { return bits_ + offset; }

  template <class T>
  FERRO_DEVICE T get(uint64_t offset, uint32_t index) const {
    return ptx::load<T>(row_at(address(offset), index, sizeof(T)));
  }

  // As `get`, in one 16-byte access.
  template <class T>
  FERRO_DEVICE T get_vector(uint64_t offset, uint32_t index) const {
    return bit_cast<T>(ptx::load_vector(address(offset), index));
  }

  FERRO_DEVICE uint64_t get_flag(uint64_t offset) const {
    return ptx::load_relaxed(address(offset));
  }

  // Returns the word's value before. The link must have native atomics, which set-up checks.
  FERRO_DEVICE uint64_t compare_exchange(uint64_t offset, uint64_t expected, uint64_t value) const {
    return ptx::compare_exchange(address(offset), expected, value);
  }

 private:
  static constexpr uint64_t kMasked = 1;  // no window has this address

  uint64_t bits_;
};

// A rank's tensors in one call. An address is 0 where the rank is masked or the memory ordinary.
struct PeerTensors {
  Peer peer;
  uint64_t rows, scales, tokens;
  uint32_t token_count;
  bool is_overloaded;  // it has over 1.5 times the mean of the ranks' rows
};

static_assert(sizeof(PeerTensors) == PEER_TENSORS_BYTES);

}  // namespace ferro_ep
