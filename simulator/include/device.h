// What a kernel's thread can ask of the simulator. Only the stand-in headers call this.
#pragma once
#include <stdint.h>

#include <source_location>

#pragma GCC visibility push(default)
namespace simulator {

using Site = std::source_location;

struct Thread {
  struct {
    uint32_t x;
  } index, block_index, block_size, grid_size;
  uint8_t* dynamic_shared;
};

[[gnu::tls_model("initial-exec")]] extern __thread Thread* running;

// ---- Threads ----

enum class Collective : uint8_t { Sync, Vote, Shuffle, Reduce, Match };

// What the lanes brought to their last collective.
struct Meeting {
  uint64_t values[32];
  uint32_t votes;  // the lanes whose value is not 0
};

// Waits until all of `lanes` that have not exited are in the same collective.
const Meeting& meet(Collective collective, uint32_t lanes, uint64_t value, Site site);
// Waits for the block. Says whether any thread's `vote` was true.
bool sync_block(bool vote, Site site);
// Waits for all of the block's warps but the first.
void sync_later_warps(Site site);
// Lets other threads run, sometimes.
void interleave();
void wait_for_earlier_kernels(Site site);
void launch_dependents();
uint64_t now_ns();

// ---- Global memory. Addresses are the device's, or pointers from `local_pointer`. ----

void* local_pointer(uint64_t address, Site site);
void load(void* to, uint64_t from, uint32_t bytes, uint32_t alignment, Site site);
void store(uint64_t to, const void* from, uint32_t bytes, uint32_t alignment, Site site);
uint64_t load_flag(uint64_t flag, bool acquires, Site site);
// Several of this GPU's own flags, relaxed.
void load_flags(uint64_t* values, uint64_t flags, uint32_t count, Site site);
// One access, whose words land one by one.
void store_flags(uint64_t flags, const uint64_t* values, uint32_t count, Site site);
// Replaces a word by `change(word, operands)` atomically, and returns what it was.
using Change = uint64_t (*)(uint64_t word, uint64_t first, uint64_t second);
uint64_t update(uint64_t word, Change change, uint64_t first, uint64_t second, Site site);
uint32_t arrive(uint32_t* counter);
void fence_system();
// There is no cache, so this only checks the address.
void prefetch_to_l2(uint64_t from, uint32_t bytes, Site site);
void discard_line(uint64_t line, Site site);

// ---- Asynchronous and bulk copies ----

void load_async(void* to, uint64_t from, uint32_t bytes, Site site);
void commit_async_loads();
void wait_async_loads(uint32_t newest_commits_left);
void barrier_init(uint64_t* barrier, uint32_t arrivals);
void arrive_expecting(uint64_t* barrier, uint32_t bytes, Site site);
void arrive_after_async_loads(uint64_t* barrier, Site site);
bool barrier_passed(uint64_t* barrier, uint32_t parity, Site site);
void bulk_load(void* to, uint64_t from, uint32_t bytes, uint64_t* barrier, Site site);
void bulk_store(uint64_t to, const void* from, uint32_t bytes, Site site);
void bulk_commit();
void wait_bulk_reads();
void wait_bulk_writes();
void fence_shared_proxy();
void fence_global_proxy();

}  // namespace simulator
#pragma GCC visibility pop

// A last parameter that gives the caller's place in the source.
#define CALLER ::simulator::Site site = ::simulator::Site::current()
