// Every delay and every random choice of a simulation.
#pragma once
#include <stdint.h>

namespace simulator {

// Nanoseconds of simulated time.
using Time = uint64_t;

// The one-way latency of a link when nothing is random. It dwarfs all other delays, so that the
// time of a call counts its trips over links.
constexpr Time kSteadyLatency = 20'000;

// SplitMix64.
inline uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// A random set of one in `period` of all numbers.
struct Sample {
  uint64_t salt, period;

  bool contains(uint64_t number) const { return mix(number + salt) % period == 0; }
};

class Chance {
 public:
  // With seed 0 nothing is random: see `kSteadyLatency`.
  Chance(uint64_t seed, uint32_t gpus) : state_(seed), is_steady_(!seed), gpus_(gpus) {}

  bool is_steady() const { return is_steady_; }
  uint64_t bits() { return is_steady_ ? 0 : mix(state_ += 0x9e3779b97f4a7c15); }
  uint64_t below(uint64_t limit) { return bits() % limit; }
  bool one_in(uint64_t times) { return !is_steady_ && below(times) == 0; }
  // For what holds up all ranks, so that it is as frequent in a large group as in a small one.
  bool one_call_in(uint64_t calls) { return one_in(calls * gpus_); }

  // All or half of the lines in a small group. A large one makes too many stores to keep them all.
  Sample late_lines() { return {bits(), (1 + below(2)) * (1 + gpus_ / 9)}; }

  Time link_latency() { return is_steady_ ? kSteadyLatency : 200 + spread(15); }
  // Now and then a flag lands long after those that were stored later.
  Time flag_latency() { return one_call_in(512) ? spread(1) << 20 : link_latency(); }
  Time local_latency() { return spread(12); }
  // A factor on all delays of a kernel or of a warp, so that some stay far behind the others.
  uint32_t pace() { return spread(4); }
  Time between_turns(uint32_t pace) { return one_in(64) ? spread(19) : pace * spread(8); }
  Time before_start() { return spread(17); }
  // The longest stops outlast the fast path of the low-latency kernels, but no timeout.
  Time stop_duration() { return spread(one_in(4) ? 4 : 0) << 20; }

 private:
  // From 1 to below 2^`most_bits`. Each order of magnitude is as likely as any other.
  uint64_t spread(uint32_t most_bits) {
    const uint64_t least = 1ull << (most_bits ? below(most_bits) : 0);
    return least + below(least);
  }

  uint64_t state_;
  bool is_steady_;
  uint32_t gpus_;
};

}  // namespace simulator
