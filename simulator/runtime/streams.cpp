// When kernels and their blocks start and end.
#include <algorithm>

#include "state.h"

namespace simulator {
namespace {

void unmap(Launch& launch, uint32_t peer) {
  auto& directory = reinterpret_cast<ferro_ep::WindowState*>(window_of(launch))->directory;
  directory.windows[peer] = 0;
  for (auto& region : directory.regions) region[peer] = 0;
  std::erase_if(launch.mappings, [&](const Mapping& mapping) { return mapping.owner == peer; });
}

void start(Launch& launch) {
  for (const uint32_t peer : launch.gpu->unmapped_peers) unmap(launch, peer);
  Chance& chance = machine->chance;
  const uint32_t blocks = launch.grid.blocks;
  launch.has_started = true;
  launch.pace = chance.pace();
  launch.late_lines = chance.late_lines();
  for (uint32_t index = blocks; index--;) {
    auto& order = launch.unstarted_blocks;
    order.insert(order.end() - chance.below(order.size() + 1), index);
  }
  // Other work may hold some SMs. Then a block starts only when another has ended.
  const uint32_t resident = chance.one_call_in(8) ? 1 + chance.below(blocks) : blocks;
  for (uint32_t block = 0; block < resident; ++block) start_block(launch);

  Gpu& gpu = *launch.gpu;
  if (chance.one_call_in(4) && !gpu.turns_until_stop) {
    gpu.turns_until_stop = 1 + chance.below(blocks * launch.grid.threads / 4);
    gpu.stop_duration = chance.stop_duration();
  }
}

// A kernel has ended once its stores have landed and the links have said so.
void end(Launch& launch) {
  launch.gpu->costs.last_exit = machine->now;
  const Time acknowledged_at =
      launch.stores_arrive_at ? launch.stores_arrive_at + machine->chance.link_latency() : 0;
  schedule(std::max(machine->now + machine->chance.local_latency(), acknowledged_at), [&launch] {
    land_all(launch);
    launch.has_ended = true;
    machine->last_progress = machine->now;
    advance_stream(*launch.gpu);
  });
}

void let_dependents_launch(Block& block) {
  if (std::exchange(block.has_launched_dependents, true)) return;
  Launch& launch = *block.launch;
  if (++launch.dependents_launched < launch.grid.blocks) return;
  const auto& stream = launch.gpu->stream;
  if (stream.size() < 2 || stream[0].get() != &launch || !launch.followers.empty()) return;
  if (stream[1]->grid.overlaps && machine->chance.one_in(2)) {
    // Starting takes more stack than a lane has.
    stream[1]->has_started = true;
    schedule(machine->now, [&next = *stream[1]] { start(next); });
  }
}

}  // namespace

void advance_stream(Gpu& gpu) {
  while (!gpu.stream.empty() && gpu.stream.front()->has_ended) {
    for (const auto& action : gpu.stream.front()->followers) action();
    gpu.stream.pop_front();
    machine->a_stream_went_idle |= gpu.stream.empty();
  }
  if (!gpu.stream.empty() && !gpu.stream.front()->has_started) start(*gpu.stream.front());
}

void end_block(Block& block) {
  Launch& launch = *block.launch;
  let_dependents_launch(block);
  std::erase_if(launch.blocks, [&](const auto& other) { return other.get() == &block; });
  if (!launch.unstarted_blocks.empty()) return start_block(launch);
  if (launch.blocks.empty()) end(launch);
}

void launch_dependents() { let_dependents_launch(*this_lane().warp->block); }

void wait_for_earlier_kernels(Site site) {
  const Launch& launch = launch_of(this_lane());
  while (launch.gpu->stream.front().get() != &launch) poll(nullptr, 0, site);
}

}  // namespace simulator
