// Global memory, and the links to the memory of other GPUs.
//
// A GPU's own memory is coherent at once. A store to a peer is held back until a system fence
// covers it or its kernel ends, but for those to some random cache lines, which land at once.
// A flag lands after a random delay, and so overtakes whatever no fence has put before it.
// The network's region counts as a peer's memory for stores, and each word of a command as a flag.
#include <string.h>

#include <algorithm>
#include <numeric>

#include "state.h"

namespace simulator {
namespace {

constexpr uint64_t kLineBytes = 128;

const Mapping* find_mapping(const Launch& launch, uint64_t address) {
  const auto next = std::ranges::upper_bound(launch.mappings, address, {}, &Mapping::address);
  if (next == launch.mappings.begin()) return nullptr;
  return address - next[-1].address < next[-1].bytes ? &next[-1] : nullptr;
}

// The fake driver's addresses lie above these, and a null pointer's offsets below.
bool is_host_pointer(uint64_t address) { return address >> 32 && !(address >> 56); }

History* add_history(Launch& launch, History history) {
  for (const History* earlier : history.earlier)
    history.arrives_at = std::max(history.arrives_at, earlier ? earlier->arrives_at : 0);
  history.serial = launch.histories.size();
  launch.stores_arrive_at = std::max(launch.stores_arrive_at, history.arrives_at);
  return &launch.histories.emplace_back(history);
}

bool is_pending(const History* history) { return history && !history->has_landed; }

// Stores land oldest first, since a later one may overwrite an earlier one.
void land(History* history) {
  std::vector<History*> found;
  const auto take = [&](History* node) {
    if (is_pending(node)) found.emplace_back(node)->has_landed = true;
  };
  take(history);
  for (size_t next = 0; next < found.size(); ++next)
    std::ranges::for_each(found[next]->earlier, take);
  std::ranges::sort(found, {}, &History::serial);
  for (const History* node : found) std::ranges::copy(node->late_bytes, node->to);
}

// A store may depend on the loads before it, so it is issued only when they have returned.
void wait_for_loads() {
  if (this_lane().loads_done_at > machine->now) pause_until(this_lane().loads_done_at);
}

void cross_link() { pause_until(machine->now + machine->chance.link_latency()); }

}  // namespace

uint8_t* window_of(const Launch& launch) {
  const Mapping& mapping = *find_mapping(launch, launch.call.window);
  return mapping.host_address + (launch.call.window - mapping.address);
}

Target access(uint64_t address, uint32_t bytes, uint32_t alignment, Site site) {
  Lane& lane = this_lane();
  Launch& launch = launch_of(lane);
  if ((address | bytes) & (alignment - 1)) fail("misaligned address", site);
  const bool is_for_network = is_in_region(launch, address) || is_in_ring(launch, address);
  if (is_host_pointer(address))
    return {reinterpret_cast<uint8_t*>(address), launch.gpu, false, is_for_network};
  const Mapping* mapping = find_mapping(launch, address);
  if (!mapping || address + bytes > mapping->address + mapping->bytes)
    fail("illegal address", site);
  if (mapping->address == launch.call.proxy.region && !is_in_region(launch, address + bytes - 1))
    fail("an address past the mailboxes of the network's region", site);

  Gpu* owner = &machine->gpus[mapping->owner];
  if (owner != launch.gpu && machine->chance.is_steady()) {
    launch.gpu->costs.remote_bytes += bytes;
    // The lanes' n-th accesses of a round are one instruction, which sends a packet for each line.
    for (uint64_t line = address / kLineBytes; line * kLineBytes < address + bytes; ++line)
      lane.warp->packets.emplace_back(lane.remote_accesses, line);
    ++lane.remote_accesses;
  }
  return {mapping->host_address + (address - mapping->address), owner, owner != launch.gpu,
          owner != launch.gpu || is_for_network};
}

void count_round(Warp& warp) {
  Costs& costs = warp.block->launch->gpu->costs;
  costs.fences += std::exchange(warp.has_fenced, false);
  if (warp.packets.empty()) return;
  std::ranges::sort(warp.packets);
  costs.packets += std::ranges::unique(warp.packets).begin() - warp.packets.begin();
  warp.packets.clear();
}

std::span<const uint8_t> snapshot(std::span<const uint8_t> bytes) {
  void* kept = launch_of(this_lane()).bytes_in_flight.allocate(bytes.size());
  return {static_cast<uint8_t*>(memcpy(kept, bytes.data(), bytes.size())), bytes.size()};
}

void send(uint8_t* to, std::span<const uint8_t> bytes, uint64_t address, Time arrives_at) {
  Lane& lane = this_lane();
  Launch& launch = launch_of(lane);
  if (launch.late_lines.contains(address / kLineBytes)) {
    lane.history = add_history(launch, {{lane.history}, arrives_at, to, snapshot(bytes)});
    return;
  }
  // It lands at once, but a fence still takes its time.
  std::ranges::copy(bytes, to);
  if (!is_pending(lane.history) || lane.history->arrives_at < arrives_at)
    lane.history = add_history(launch, {{lane.history}, arrives_at});
}

History* join(Launch& launch, History* first, History* second) {
  if (!is_pending(first)) return second;
  if (!is_pending(second) || first == second) return first;
  return add_history(launch, {.earlier = {first, second}});
}

void land_all(Launch& launch) {
  for (const History& node : launch.histories) {
    if (!node.has_landed) std::ranges::copy(node.late_bytes, node.to);
  }
}

void* local_pointer(uint64_t address, Site site) {
  const Launch& launch = launch_of(this_lane());
  const Mapping* mapping = find_mapping(launch, address);
  // A kernel may form a pointer to nothing, as long as it does not follow it.
  if (!mapping) return reinterpret_cast<void*>(address);
  if (mapping->owner != launch.gpu->index || is_in_region(launch, address))
    fail("a pointer to a peer's or the network's memory, which only comm/peer.cuh may reach", site);
  return mapping->host_address + (address - mapping->address);
}

void load(void* to, uint64_t from, uint32_t bytes, uint32_t alignment, Site site) {
  const Target target = access(from, bytes, alignment, site);
  memcpy(to, target.bytes, bytes);
  if (!target.is_remote) return;
  Time& done_at = this_lane().loads_done_at;
  done_at = std::max(done_at, machine->now + 2 * machine->chance.link_latency());
}

void store(uint64_t to, const void* from, uint32_t bytes, uint32_t alignment, Site site) {
  wait_for_loads();
  const Target target = access(to, bytes, alignment, site);
  if (!target.is_delayed) return void(memcpy(target.bytes, from, bytes));
  send(target.bytes, {static_cast<const uint8_t*>(from), bytes}, to,
       machine->now + machine->chance.link_latency());
}

uint64_t load_flag(uint64_t flag, bool acquires, Site site) {
  const Target target = access(flag, 8, 8, site);
  const auto* word = reinterpret_cast<const uint64_t*>(target.bytes);
  if (target.is_remote) {
    cross_link();
  } else if (!poll(word, *word, site)) {
    interleave();
  }
  const uint64_t value = *word;
  if (target.is_remote) cross_link();
  this_lane().warp->acquires += acquires;
  return value;
}

void load_flags(uint64_t* values, uint64_t flags, uint32_t count, Site site) {
  const auto* words = reinterpret_cast<const uint64_t*>(access(flags, count * 8, 16, site).bytes);
  if (!poll(words, std::accumulate(words, words + count, uint64_t{}), site, count)) interleave();
  std::copy_n(words, count, values);
}

void store_flags(uint64_t flags, const uint64_t* values, uint32_t count, Site site) {
  wait_for_loads();
  const Target target = access(flags, count * 8, count * 8, site);
  Lane& lane = this_lane();
  const bool is_command = is_in_ring(launch_of(lane), flags);
  for (uint32_t index = 0; index < count; ++index) {
    uint64_t* word = reinterpret_cast<uint64_t*>(target.bytes) + index;
    const auto write = [word, value = values[index], is_command, owner = target.owner] {
      *word = value;
      is_command ? notice_command(*owner) : wake_sleepers(*owner, word);
    };
    if (!target.is_delayed) {
      write();
      continue;
    }
    // Two stores to one word stay in order.
    Time& arrives_at = launch_of(lane).flag_arrivals[word];
    arrives_at = std::max(arrives_at, machine->now + machine->chance.flag_latency());
    schedule(arrives_at, write);
    lane.history = add_history(launch_of(lane), {{lane.history}, arrives_at});
  }
}

uint64_t update(uint64_t address, Change change, uint64_t first, uint64_t second, Site site) {
  const Target target = access(address, 8, 8, site);
  auto* word = reinterpret_cast<uint64_t*>(target.bytes);
  target.is_remote ? cross_link() : interleave();
  const uint64_t before = std::exchange(*word, change(*word, first, second));
  wake_sleepers(*target.owner, word);
  if (target.is_remote) cross_link();
  return before;
}

uint32_t arrive(uint32_t* counter) {
  wait_for_loads();
  interleave();
  Lane& lane = this_lane();
  History*& released = launch_of(lane).released[counter];
  lane.history = released = join(launch_of(lane), *counter ? released : nullptr, lane.history);
  return (*counter)++;
}

void fence_system() {
  Lane& lane = this_lane();
  Chance& chance = machine->chance;
  lane.warp->has_fenced = true;
  pause_until(machine->now + chance.local_latency());
  // Lanes with no store to wait for go on meanwhile.
  if (!is_pending(lane.history)) return;
  const bool straggles = lane.warp->is_jumpy;
  pause_until(lane.history->arrives_at + chance.link_latency());
  // Nor need the others leave the fence together.
  while (straggles && chance.one_in(2)) cross_link();
  land(lane.history);
}

void prefetch_to_l2(uint64_t from, uint32_t bytes, Site site) { access(from, bytes, 16, site); }

void discard_line(uint64_t line, Site site) {
  memset(access(line, kLineBytes, kLineBytes, site).bytes, kGarbage, kLineBytes);
}

}  // namespace simulator
