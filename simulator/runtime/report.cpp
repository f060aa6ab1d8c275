// Says where a thread is, and who waits for whom.
#include <map>
#include <sstream>

#include "internode/internode_args.h"
#include "state.h"

namespace simulator {
namespace {

using namespace ferro_ep;

constexpr size_t kMostLines = 40;

std::string describe(Site site) { return site.file_name() + (":" + std::to_string(site.line())); }

// Who is to set the word that a lane polls. Only this knows the layout of a window.
std::string awaited(const Lane& lane) {
  const Launch& launch = launch_of(lane);
  const Call& call = launch.call;
  if (!lane.polled) return "the kernel before";
  if (lane.warp->block->barriers.contains(lane.polled)) return "an mbarrier";

  const uint64_t counter = lane.polled - reinterpret_cast<const uint64_t*>(call.proxy.arrivals);
  if (counter < call.ranks * COUNTERS_PER_PEER) {
    return "rank " + std::to_string(counter / COUNTERS_PER_PEER) + " to raise counter " +
           std::to_string(counter % COUNTERS_PER_PEER);
  }

  const uint64_t offset = reinterpret_cast<const uint8_t*>(lane.polled) - window_of(launch);
  struct Flags {
    const char* name;
    uint64_t start, tables, table_bytes, per_rank;
  };
  const LowLatencyLayout& buffers = call.layout.ll_buffers;
  const InternodeLayout& internode = call.internode;
  const uint64_t rank_bytes = call.ranks * sizeof(uint64_t);
  for (const auto& [name, start, tables, table_bytes, per_rank] : {
           Flags{"open the call", offsetof(WindowState, signals.opened), 1, rank_bytes, 1},
           Flags{"close the call", offsetof(WindowState, signals.closed), 1, rank_bytes, 1},
           Flags{"finish its tokens", call.layout.src_flags, MAX_RING_CHUNKS, rank_bytes, 1},
           Flags{"finish its rows", call.layout.expert_flags, MAX_RING_CHUNKS, rank_bytes, 1},
           Flags{"send", buffers.flags, LL_BUFFERS, buffers.stride, LL_PARTS},
           Flags{"be forwarded", internode.forwarded, internode.buffers * internode.forwarders,
                 rank_bytes * MAX_FRAMES, MAX_FRAMES},
       }) {
    if (offset - start >= tables * table_bytes) continue;
    const uint64_t rank = (offset - start) % table_bytes / sizeof(uint64_t) / per_rank;
    return "rank " + std::to_string(rank) + " to " + name;
  }
  const uint64_t served = (offset - internode.served) / sizeof(uint64_t);
  if (served < internode.sections * MAX_FRAMES * internode.members)
    return "member " + std::to_string(served % internode.members) + " of its domain to serve";
  return "the word at offset " + std::to_string(offset) + " of its window";
}

// How many of a block's threads wait for each thing.
void count_waits(Block& block, std::map<std::string, uint32_t>& threads) {
  for (Warp* warp : block.warps) {
    const auto count = [&](uint32_t lanes, auto what) {
      for_each_lane(*warp, lanes, [&](const Lane& lane) {
        ++threads[what(lane) + std::string(" at ") + describe(lane.site)];
      });
    };
    // The other lanes of a warp that polls are only waiting for those.
    count(warp->polling, awaited);
    if (!warp->polling) count(warp->in_collective, [](const Lane&) { return "their warp"; });
    count(warp->at_barrier | warp->at_later_barrier, [](const Lane&) { return "their block"; });
  }
}

}  // namespace

std::string describe(const Lane& lane, Site site) {
  const Launch& launch = launch_of(lane);
  std::ostringstream text;
  text << "rank " << launch.gpu->index << ", " << launch.kernel->name << ", block "
       << lane.block_index.x << ", thread " << lane.index.x << ", at " << describe(site);
  return text.str();
}

std::string describe_waits() {
  std::ostringstream text;
  size_t lines = 0;
  for (const Gpu& gpu : machine->gpus) {
    if (++lines > kMostLines) return text.str() + "and so on\n";
    text << "rank " << gpu.index;
    if (gpu.stream.empty()) {
      text << " runs no kernel\n";
      continue;
    }
    const Launch& launch = *gpu.stream.front();
    text << (gpu.stopped_until > machine->now ? " is stopped in " : " runs ") << launch.kernel->name
         << ", with " << launch.unstarted_blocks.size() << " blocks yet to start\n";
    std::map<std::string, uint32_t> threads;
    for (const auto& block : launch.blocks) count_waits(*block, threads);
    for (const auto& [what, count] : threads)
      text << "  " << count << " threads wait for " << what << "\n";
    lines += threads.size();
  }
  return text.str();
}

}  // namespace simulator
