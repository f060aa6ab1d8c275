// The simulated machine: GPUs with one stream each, and the grids, blocks and warps on them.
#pragma once
#include <boost/context/detail/fcontext.hpp>
#include <deque>
#include <functional>
#include <memory>
#include <memory_resource>
#include <queue>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "api.h"
#include "chance.h"
#include "device.h"

namespace simulator {

// What memory holds when its contents are undefined. It is a NaN in every float type.
constexpr uint8_t kGarbage = 0xff;

using Context = boost::context::detail::fcontext_t;
struct Warp;
struct Block;
struct Launch;
struct Gpu;

// The remote stores that precede some point of a thread in causality order, and so the ones that a
// system fence there must land. A node adds one store to an earlier history, or joins two.
struct History {
  History* earlier[2];
  Time arrives_at;  // the latest of all its stores
  uint8_t* to;
  std::span<const uint8_t> late_bytes;  // empty unless this node's store is held back
  size_t serial;
  bool has_landed;
};

// An asynchronous or bulk copy that has not been waited for.
struct Copy {
  uint8_t* to;
  std::span<const uint8_t> from;  // the source itself, or what it held when it was read
  Time done_at;
  uint32_t commit;
  bool is_bulk, was_read;
  uint64_t remote_address;  // of a store that is delayed, else 0
};

// An mbarrier.
struct CopyBarrier {
  uint32_t arrivals, missing_arrivals, phase;
  int64_t missing_bytes;
  Time done_at;
  std::vector<Copy> loads;
};

// A CUDA thread.
struct Lane : Thread {
  Warp* warp;
  uint32_t bit;
  uint8_t* stack;
  Context context;
  Site site;  // where it last had to wait
  Collective collective;
  uint32_t collective_lanes;
  uint64_t brought;  // to the collective

  History* history;
  Time loads_done_at;
  uint32_t remote_accesses;  // in this round
  const uint64_t* polled;
  uint32_t polled_words;
  uint64_t polled_value;  // the sum of those words
  uint32_t equal_polls;

  std::vector<Copy> async_loads, bulk_stores;
  uint32_t async_commits, bulk_commits;
  Site bulk_site;
  uint32_t fenced_acquires;  // `Warp::acquires` at its last proxy fence
};

// What the scheduler runs. In a round, each ready lane in turn runs until it has to wait.
struct Warp {
  Block* block;
  // Sets of lanes. Every lane but the running one is in exactly one.
  uint32_t ready, paused, polling, in_collective, at_barrier, at_later_barrier, exited;
  Time busy_until;
  uint64_t turn;  // tells the event that will resume it from those that were overtaken
  uint32_t pace, naps, first_lane;
  bool runs_upwards;  // from `first_lane`, in this round
  bool is_jumpy;      // in this round, lanes pause wherever another thread could tell
  bool reads_early;   // its copies read their source when they are issued
  Meeting meeting;

  uint32_t acquires;
  std::vector<Copy> unfenced_loads;  // that have completed since the last proxy fence
  bool has_fenced;                   // in this round
  std::vector<std::pair<uint32_t, uint64_t>> packets;  // likewise
  Lane lanes[32];
};

// A shared object compiled from one `.cu` file. Its thread-local data is static shared memory.
struct Module {
  std::span<uint8_t> static_shared;
  Block* resident;  // whose values that holds
};

struct Block {
  Launch* launch;
  uint32_t index;
  Module* module;
  std::vector<Warp*> warps;
  uint32_t busy_warps;   // that have neither exited nor reached the barrier
  uint32_t later_warps;  // that wait in `sync_later_warps`
  bool barrier_vote, has_launched_dependents;
  Time stopped_until;
  std::vector<uint8_t> static_shared, dynamic_shared;
  std::unordered_map<const uint64_t*, CopyBarrier> barriers;
};

// A kernel on a stream, with the copies and fills that were enqueued behind it.
struct Launch {
  Gpu* gpu;
  const Kernel* kernel;
  Grid grid;
  ferro_ep::Call call;
  std::vector<Mapping> mappings;
  std::vector<std::function<void()>> followers;

  bool has_started, has_ended;
  uint32_t pace, dependents_launched;
  std::vector<uint32_t> unstarted_blocks;
  std::vector<std::unique_ptr<Block>> blocks;

  Sample late_lines;  // the cache lines whose stores are held back
  std::deque<History> histories;
  std::unordered_map<const uint32_t*, History*> released;  // to each counter
  std::unordered_map<const uint64_t*, Time> flag_arrivals;
  Time stores_arrive_at;
  std::pmr::monotonic_buffer_resource bytes_in_flight;
};

// A warp that sleeps until a word in this range changes.
struct Sleeper {
  Warp* warp;
  const uint64_t *first, *last;
};

struct Gpu {
  uint32_t index;
  std::deque<std::unique_ptr<Launch>> stream;
  std::vector<Sleeper> sleepers;
  std::vector<uint32_t> unmapped_peers;
  Time stopped_until;
  uint64_t turns_until_stop;
  Time stop_duration;
  Costs costs;
};

struct Event {
  Time time;
  uint64_t serial;
  mutable std::function<void()> action;

  bool operator<(const Event& other) const {
    return time != other.time ? time > other.time : serial > other.serial;
  }
};

struct Machine {
  Chance chance;
  std::vector<Gpu> gpus;
  Network network;
  Time now, last_progress;
  std::priority_queue<Event> events;
  uint64_t scheduled_events;
  bool a_stream_went_idle;
  std::string failure, last_standstill;

  Context scheduler;
  std::deque<Warp> warps;
  std::vector<Warp*> idle_warps;
  std::vector<std::unique_ptr<void, void (*)(void*)>> stacks;
  std::unordered_map<void*, Module> modules;
};

// The machine that this thread of the host is advancing.
[[gnu::tls_model("initial-exec")]] extern __thread Machine* machine;

inline Lane& this_lane() { return static_cast<Lane&>(*running); }
inline Launch& launch_of(const Lane& lane) { return *lane.warp->block->launch; }

inline void schedule(Time time, std::function<void()> action) {
  machine->events.push({time, machine->scheduled_events++, std::move(action)});
}

void for_each_lane(Warp& warp, uint32_t lanes, auto visit) {
  for (; lanes; lanes &= lanes - 1) visit(warp.lanes[std::countr_zero(lanes)]);
}

// ---- lanes.cpp ----
Warp& idle_warp();
void run_round(Warp& warp);
// The running lane waits. Its warp's other lanes get their turn even if that time has passed.
void pause_until(Time time);
// The running lane is about to read `word`. If that would tell it nothing new, it first sleeps
// and returns true.
bool poll(const uint64_t* word, uint64_t value, Site site, uint32_t words = 1);
// Ends the simulation, from the running lane.
[[noreturn]] void fail(const char* what, Site site);

// ---- warps.cpp ----
void start_block(Launch& launch);
void wake_sleepers(Gpu& gpu, const uint64_t* word);

// ---- streams.cpp ----
void advance_stream(Gpu& gpu);
void end_block(Block& block);

// ---- links.cpp ----
struct Target {
  uint8_t* bytes;
  Gpu* owner;
  bool is_remote;
  bool is_delayed;  // a store there takes a link, to a peer or to what the network reads
};
uint8_t* window_of(const Launch& launch);
// Finds and counts an access by the running lane.
Target access(uint64_t address, uint32_t bytes, uint32_t alignment, Site site);
std::span<const uint8_t> snapshot(std::span<const uint8_t> bytes);
void send(uint8_t* to, std::span<const uint8_t> bytes, uint64_t address, Time arrives_at);
History* join(Launch& launch, History* first, History* second);
void land_all(Launch& launch);
void count_round(Warp& warp);

// ---- network.cpp ----
// The mailboxes in the memory that the network reads and writes, and what comes before them.
bool is_in_region(const Launch& launch, uint64_t address);
bool is_in_ring(const Launch& launch, uint64_t address);
void notice_command(const Gpu& gpu);
void run_network();

// ---- copies.cpp ----
// The running lane is about to exit.
void finish_copies();

// ---- report.cpp ----
std::string describe(const Lane& lane, Site site);
std::string describe_waits();

}  // namespace simulator
