// When warps run, and how they wait for each other.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>

#include "state.h"

// The ELF ABI's way to the calling thread's copy of a module's thread-local data.
extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace simulator {
namespace {

// A warp that polls sleeps until its word changes, but looks at the clock after each nap. The first
// naps are short, so that a loop which counts its polls soon ends. They grow with the group, as do
// the waits and the number of warps that wait.
constexpr Time kShortNapPerGpu = 8'000, kLongNap = 2'000'000;
constexpr uint32_t kShortNaps = 640;

void run(Warp& warp);

void resume_at(Warp& warp, Time time) {
  schedule(time, [&warp, turn = ++warp.turn] {
    if (warp.turn == turn) run(warp);
  });
}

void resume_soon(Warp& warp) {
  const Time delay = machine->chance.between_turns(warp.pace);
  resume_at(warp, std::max(machine->now + delay, warp.busy_until));
}

// This thread's copy of a module's thread-local data.
std::span<uint8_t> thread_local_data(void* module) {
  struct Search {
    size_t id, offset, bytes;
  } search{};
  dlinfo(module, RTLD_DI_TLS_MODID, &search.id);
  if (!search.id) return {};
  const auto visit = [](dl_phdr_info* object, size_t, void* data) {
    Search& search = *static_cast<Search*>(data);
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (object->dlpi_tls_modid == search.id && segment.p_type == PT_TLS)
        search.bytes = segment.p_memsz;
    }
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return {static_cast<uint8_t*>(__tls_get_addr(&search.id)), search.bytes};
}

Module& module_of(const Kernel& kernel) {
  const auto [entry, is_new] = machine->modules.try_emplace(kernel.module);
  if (is_new) entry->second.static_shared = thread_local_data(kernel.module);
  return entry->second;
}

void make_resident(Block& block) {
  Module& module = *block.module;
  if (module.resident == &block) return;
  if (module.resident)
    std::ranges::copy(module.static_shared, module.resident->static_shared.begin());
  std::ranges::copy(block.static_shared, module.static_shared.begin());
  module.resident = &block;
}

// Completes the collectives that all their lanes have reached.
void complete_collectives(Warp& warp) {
  for (uint32_t unchecked = warp.in_collective; unchecked;) {
    const Lane& first = warp.lanes[std::countr_zero(unchecked)];
    const uint32_t lanes = first.collective_lanes & ~warp.exited;
    uint32_t present = 0;
    for_each_lane(warp, unchecked, [&](const Lane& lane) {
      if (lane.collective == first.collective && lane.collective_lanes == first.collective_lanes)
        present |= lane.bit;
    });
    unchecked &= ~present;
    if (present != lanes) continue;

    warp.in_collective &= ~lanes;
    warp.ready |= lanes;
    warp.meeting.votes &= ~first.collective_lanes;
    for_each_lane(warp, lanes, [&](const Lane& lane) {
      warp.meeting.values[&lane - warp.lanes] = lane.brought;
      warp.meeting.votes |= lane.brought ? lane.bit : 0;
    });
    // Votes and shuffles order no memory.
    if (first.collective != Collective::Sync) continue;
    History* all = nullptr;
    for_each_lane(warp, lanes,
                  [&](const Lane& lane) { all = join(*warp.block->launch, all, lane.history); });
    for_each_lane(warp, lanes, [&](Lane& lane) { lane.history = all; });
  }
}

// Lets the lanes in one of the warps' sets go on, each with the history of all. Returns the warps.
uint32_t release(Block& block, uint32_t Warp::* set) {
  History* all = nullptr;
  for (Warp* warp : block.warps) {
    for_each_lane(*warp, warp->*set,
                  [&](const Lane& lane) { all = join(*block.launch, all, lane.history); });
  }
  uint32_t released = 0;
  for (Warp* warp : block.warps) {
    if (!(warp->*set)) continue;
    for_each_lane(*warp, warp->*set, [&](Lane& lane) { lane.history = all; });
    warp->ready = std::exchange(warp->*set, 0);
    ++released;
    resume_soon(*warp);
  }
  return released;
}

// Every warp of the block has exited or reached the barrier.
void complete_barrier(Block& block) {
  block.barrier_vote = false;
  for (Warp* warp : block.warps) {
    for_each_lane(*warp, warp->at_barrier,
                  [&](const Lane& lane) { block.barrier_vote |= lane.brought; });
  }
  block.busy_warps = release(block, &Warp::at_barrier);
  if (block.busy_warps) return;
  if (block.module->resident == &block) block.module->resident = nullptr;
  machine->idle_warps.insert(machine->idle_warps.end(), block.warps.begin(), block.warps.end());
  end_block(block);
}

void nap(Warp& warp) {
  Sleeper sleeper{&warp};
  for_each_lane(warp, ~warp.exited, [&](const Lane& lane) {
    if (!lane.polled) return;
    sleeper.first = sleeper.first ? std::min(sleeper.first, lane.polled) : lane.polled;
    sleeper.last = std::max(sleeper.last, lane.polled + lane.polled_words - 1);
  });
  warp.block->launch->gpu->sleepers.push_back(sleeper);
  const Time short_nap = kShortNapPerGpu * machine->gpus.size();
  resume_at(warp, machine->now + (++warp.naps < kShortNaps ? short_nap : kLongNap));
}

// One turn of a warp.
void run(Warp& warp) {
  Chance& chance = machine->chance;
  Block& block = *warp.block;
  Gpu& gpu = *block.launch->gpu;
  if (!std::erase_if(gpu.sleepers, [&](const Sleeper& it) { return it.warp == &warp; })) {
    ++gpu.costs.turns;
    if (gpu.turns_until_stop && !--gpu.turns_until_stop)
      gpu.stopped_until = machine->now + gpu.stop_duration;
    if (chance.one_call_in(4096)) block.stopped_until = machine->now + chance.stop_duration();
  }
  const Time stopped_until = std::max(gpu.stopped_until, block.stopped_until);
  if (stopped_until > machine->now)
    return resume_at(warp, stopped_until + chance.between_turns(warp.pace));

  make_resident(block);
  // The lanes of a warp need not run together.
  const uint32_t resumed = warp.paused & (chance.one_in(8) ? chance.bits() : ~0u);
  warp.paused &= ~resumed;
  warp.ready |= resumed | std::exchange(warp.polling, 0);
  while (warp.ready) {
    run_round(warp);
    if (!machine->failure.empty()) return;
    count_round(warp);
    complete_collectives(warp);
    if (warp.busy_until > machine->now || chance.one_in(8)) return resume_soon(warp);
  }
  if (warp.paused) return resume_soon(warp);
  if (warp.polling) return nap(warp);
  // Lanes that are left in a collective wait for ever.
  if (warp.in_collective) return;
  if (!warp.at_later_barrier) {
    if (--block.busy_warps == 0) complete_barrier(block);
  } else if (++block.later_warps == block.warps.size() - 1) {
    block.later_warps -= release(block, &Warp::at_later_barrier);
  }
}

}  // namespace

void start_block(Launch& launch) {
  Chance& chance = machine->chance;
  const Grid& grid = launch.grid;
  Block& block = *launch.blocks.emplace_back(std::make_unique<Block>(&launch));
  block.index = launch.unstarted_blocks.back();
  launch.unstarted_blocks.pop_back();
  block.module = &module_of(*launch.kernel);
  block.static_shared.assign(block.module->static_shared.size(), kGarbage);
  block.dynamic_shared.assign(grid.shared_bytes, kGarbage);
  block.stopped_until = machine->now + chance.before_start();
  block.busy_warps = grid.threads / 32;

  for (uint32_t first = 0; first < grid.threads; first += 32) {
    Warp& warp = *block.warps.emplace_back(&idle_warp());
    warp.block = &block;
    warp.ready = std::exchange(warp.exited, 0);
    warp.pace = launch.pace * chance.pace();
    warp.reads_early = chance.one_in(2);
    warp.naps = warp.acquires = 0;
    warp.unfenced_loads.clear();
    for_each_lane(warp, warp.ready, [&](Lane& lane) {
      const uint32_t index = first + (&lane - warp.lanes);
      static_cast<Thread&>(lane) = {
          {index}, {block.index}, {grid.threads}, {grid.blocks}, block.dynamic_shared.data()};
    });
    resume_at(warp, block.stopped_until + chance.between_turns(warp.pace));
  }
}

void wake_sleepers(Gpu& gpu, const uint64_t* word) {
  machine->last_progress = machine->now;
  std::erase_if(gpu.sleepers, [&](const Sleeper& sleeper) {
    if (word < sleeper.first || word > sleeper.last) return false;
    sleeper.warp->naps = 0;
    resume_soon(*sleeper.warp);
    return true;
  });
}

}  // namespace simulator
