// Returns one f32 for each slot to its source rank. The values travel in the order of the entries,
// so that the remote stores are contiguous. A second kernel puts them in the order of the slots.
#include "routing/slots.cuh"
#include "throughput/barrier.cuh"

namespace ferro_ep {

FERRO_KERNEL(send_weights, 1024) {
  __shared__ PeerTensors peers[MAX_RANKS];
  run_between_barriers(call, peers, [&](uint64_t, Action action) {
    if (action != Action::Proceed) return;
    const Source* sources = at<Source>(call.plan.sources);
    const uint32_t entries = sources[call.ranks].first_entry;
    for (uint32_t i = grid_thread(); i < entries; i += grid_threads()) {
      const RecvEntry entry = at<RecvEntry>(call.plan.entries)[i];
      const uint32_t src_rank = entry.expert_or_rank;
      peers[src_rank].peer.put(call.layout.send_entries, send_entry_index(sources[src_rank], i),
                               at<float>(call.rows)[value_index(call, entry)]);
    }
  });
}

FERRO_KERNEL(collect_weights, 1024) {
  if (control(call).poisoned || control(call).skipped) return;
  const float* arrived = at<float>(call.window + call.layout.send_entries);
  for (uint32_t i = grid_thread(); i < call.header.tokens * call.plan.topk; i += grid_threads()) {
    const SendSlot slot = at<SendSlot>(call.plan.slots)[i];
    at<float>(call.weights)[i] =
        slot.flags && !is_masked(call, slot.rank) ? arrived[slot.entry] : 0;
  }
}

}  // namespace ferro_ep
