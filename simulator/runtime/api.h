// The simulator's C interface, which tests/conformance/harness/simulator/library.rs mirrors.
//
// Calls on one machine must not overlap, and one thread must make all calls of `advance`.
#pragma once
#include <stddef.h>

#include "chance.h"
#include "kernel_args.h"

namespace simulator {

struct Machine;

struct Kernel {
  void (*entry)(ferro_ep::Call);
  void* module;  // from `dlopen`
  const char* name;
};

struct Grid {
  uint32_t blocks, threads, shared_bytes;
  bool overlaps;
};

struct Mapping {
  uint64_t address, bytes;
  uint8_t* host_address;
  uint64_t owner;
};

// What one GPU has done so far. Bytes and packets are counted only with seed 0.
struct Costs {
  uint64_t fences, remote_bytes, packets, turns;
  Time last_exit;
};

// The proxies and their links, which run in the machine's time. Each function returns the time of
// their next event, which is `UINT64_MAX` if there is none.
struct Network {
  void* context;
  Time due_at;  // the same, at the start
  // A word has landed in that GPU's ring of commands.
  Time (*notice_command)(void* context, Time now, uint32_t gpu);
  // Sets `gpu` if the event may have raised that one's counters.
  Time (*run_next)(void* context, Time now, uint32_t* gpu);
};

#pragma GCC visibility push(default)
extern "C" {

Machine* simulator_create(uint64_t seed, uint32_t gpus);
void simulator_destroy(Machine*);

// These enqueue. They draw no random number, so their order between GPUs does not matter.
void simulator_launch(Machine*, uint32_t gpu, const Kernel*, Grid, const void* argument,
                      const Mapping* mappings, size_t mapping_count);
void simulator_copy(Machine*, uint32_t gpu, void* to, const void* from, size_t bytes);
void simulator_fill(Machine*, uint32_t gpu, void* to, uint8_t byte, size_t bytes);
// Stops a GPU for a while, once its warps have had so many more turns.
void simulator_stop(Machine*, uint32_t gpu, uint64_t turns, Time duration);
// From now on the kernels of `gpu` find that `peer` is not mapped, and fail if they touch it.
void simulator_unmap(Machine*, uint32_t gpu, uint32_t peer);

// Runs until a stream goes idle or `deadline` comes. Returns null, or else why it cannot go on.
const char* simulator_advance(Machine*, Time deadline, const Network*);
bool simulator_is_idle(const Machine*, uint32_t gpu);
Time simulator_now(const Machine*);
Costs simulator_costs(const Machine*, uint32_t gpu);
// Who waited for whom when the GPUs last made no progress for long. It may be empty.
const char* simulator_last_standstill(const Machine*);
}
#pragma GCC visibility pop

}  // namespace simulator
