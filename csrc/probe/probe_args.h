// The arguments of the kernel in links.cu. bindgen reads this file, as it does kernel_args.h.
#pragma once
#include <stdint.h>

namespace ferro_ep {

enum ProbeLimit {
  PROBE_THREADS = 1024,
  PROBE_STEP_BYTES = 4096,  // what a warp writes or reads in one step
  PROBE_STEP_LOADS = 32,    // the dependent loads of one step
};

// What a warp repeats.
enum ProbeStep {
  PROBE_LOAD,   // loads, each of which waits for the one before
  PROBE_READ,   // independent loads
  PROBE_WRITE,  // stores
  PROBE_FENCE,  // one store and a system fence
};

// What a warp did. Its stores have arrived by `end_ns`.
struct ProbeSample {
  uint64_t start_ns, end_ns, steps;
  uint64_t checksum;  // of what it loaded, so that the compiler keeps the loads
};

struct ProbeArgs {
  uint64_t peer;     // a mapped rank's memory, of `areas` times PROBE_STEP_BYTES
  uint64_t samples;  // ProbeSample[blocks][warps]
  uint64_t duration_ns;
  uint32_t areas;
  uint32_t first_warp, other_warps;  // the ProbeStep of each block's warps
};

}  // namespace ferro_ep
