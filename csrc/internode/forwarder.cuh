// The jobs of a forwarder: it brings a source's requests into its domain, and sends the replies.
#pragma once
#include "internode/source.cuh"

namespace ferro_ep {

// The frame at `address`. Its bitmap came over the network, and is cut to what a frame can hold.
FERRO_DEVICE Frame read_frame(const Call& call, uint64_t address) {
  return {call, remote::load<uint32_t>(address) & lanes_through(call.chunk_tokens - 1)};
}

// Copies one of the `pieces` of a request from the region to the window, and says whether it came
// by the deadline. The first piece polls for it. That piece has a fixed size, since the request's
// own size is among its bytes.
template <bool kUseTma>
FERRO_DEVICE bool copy_request(InternodeWarp<kUseTma>& warp, uint32_t source, uint32_t chunk,
                               uint32_t piece, uint32_t pieces, uint64_t deadline) {
  const Call& call = warp.call;
  const uint32_t section = rank_info(source).inlet.section.index, frame = warp.frame(chunk);
  const uint64_t from = call.proxy.region + warp.region_mailbox(section);
  const uint64_t to = call.window + warp.window_mailbox(section);
  const uint32_t start = warp.request_start(chunk);
  const uint32_t most = frame + Frame{call, lanes_through(call.chunk_tokens - 1)}.request_bytes();
  const Range first{start, warp.sends_rows() ? min(start + WARP_SMEM_BYTES, most) : most};
  const auto copy = [&](Range bytes) {
    warp.smem.acquire();
    copy_rows(warp.smem, from + bytes.first, 0, lane() == 0 ? to + bytes.first : 0,
              bytes.end - bytes.first, ptx::evict_first(), ptx::evict_normal());
  };

  const uint64_t flag = warp.requested_flag(source);
  const Awaited requested = warp.chunk_awaited(flag, chunk);
  // The flag must not fall if the step is repeated after `PHASE_FORWARD`.
  if (piece == 0 && ballot(!has_reached(requested.flag, requested.value))) {
    if (chunk > 1 && wait_until(call, warp.chunk_awaited(flag, chunk - 1), deadline)) return false;
    if (wait_until(call, warp.arrival(source, COUNTER_REQUESTS, chunk), deadline)) return false;
    copy(first);
    warp.smem.flush();
    if (chunk || pieces > 1) warp.publish(flag, chunk);
  } else if (wait_until(call, requested, deadline)) {
    return false;
  }
  if (first.end == most) return true;

  const uint32_t end = max(frame + read_frame(call, to + frame).request_bytes(), first.end);
  const uint32_t size = round_up(div_ceil(end - first.end, pieces), kWarpBytes);
  const Range rest = Range{first.end, end}.step(piece, size);
  if (rest.first != rest.end) copy(rest);
  return true;
}

// Step 2, for a chunk after the first. Returns false if the call is lost.
template <bool kUseTma>
FERRO_DEVICE bool forward(InternodeWarp<kUseTma>& warp, uint32_t source, uint32_t chunk,
                          uint32_t job) {
  const Inlet& inlet = rank_info(source).inlet;
  const uint32_t jobs = warp.forward_jobs(warp.chunk_size(inlet.tokens, chunk));
  if (chunk >= warp.chunks(inlet.tokens) || job >= jobs) return true;
  if (!copy_request(warp, source, chunk, job, jobs, ptx::now_ns() + warp.call.timeout_ns)) {
    blame(warp.call, source);
    return false;
  }
  if (warp.is_last_job(warp.state().forward_jobs[source][warp.frame_index(chunk)], jobs)) {
    remote::fence_system();
    warp.signal_forwarded(source, inlet.choice, chunk);
  }
  return true;
}

FERRO_DEVICE bool wait_until_served(const InternodeCtx& ctx, uint32_t section, uint32_t chunk) {
#pragma unroll 1
  for (uint32_t rank = lane(); rank - lane() < ctx.call.ranks; rank += 32) {
    const bool serves = rank < ctx.call.ranks && ctx.is_in_own_domain(rank);
    const Awaited served =
        serves ? ctx.chunk_awaited(ctx.served_flag(section, chunk, rank), chunk) : Awaited{};
    if (!wait_for(ctx.call, served, rank)) return false;
  }
  return true;
}

// Step 4: writes some tokens' reply, once all ranks of the domain have served them.
template <bool kUseTma>
FERRO_DEVICE bool reply(InternodeWarp<kUseTma>& warp, uint32_t source, Job job) {
  const Call& call = warp.call;
  const uint32_t chunk = job.chunk, batch = warp.tokens_of(source);
  const Inlet& inlet = rank_info(source).inlet;
  const uint32_t section = inlet.section.index, size = warp.chunk_size(batch, chunk);
  const uint32_t jobs = warp.reply_jobs(size);
  if (!warp.is_reply_due(batch, chunk) || job.index >= jobs) return true;
  const bool is_own = source == call.rank;
  if (!is_own && warp.reply() == Reply::Sums && warp.is_paced(chunk)) {
    const Awaited earlier = warp.chunk_awaited(warp.reply_sent_flag(source, chunk / 2), chunk / 2);
    if (!wait_for(call, earlier, call.rank)) return false;
  }

  // The request is read while the ranks serve it, since that keeps it off the critical path.
  const Awaited forwarded =
      warp.chunk_awaited(warp.forwarded_flag(source, inlet.choice, chunk), chunk);
  if (chunk && !wait_for(call, forwarded, source)) return false;
  const uint64_t request = call.window + warp.request_frame(section, chunk);
  const Frame frame = read_frame(call, request);
  const ChunkLane mine(call, Range{0, size}.step(job.index, call.job_tokens));
  const bool is_there = mine.has_token && frame.has(mine.in_chunk);
  const uint32_t offset = frame.slot(mine.in_chunk, mine.slot);
  SendSlot slot = is_there ? load_vector(at<SendSlot>(request + offset)) : SendSlot{};
  if (warp.is_early) slot = CombineRule{call}.at_source(slot, 0);
  if (!wait_until_served(warp, section, chunk)) return false;
  warp.smem.acquire();

  const uint32_t in_region = warp.region_mailbox(section) + warp.frame(chunk);
  const uint64_t to =
      is_own ? warp.own_frame(warp.own_domain, chunk) : call.proxy.region + in_region;
  Range bytes{};
  if (warp.reply() == Reply::Sums) {
    const bool leads = is_there && lane() == mine.leader();
    sum_addends(warp, mine, job, slot, call.window + warp.addends(section, chunk, mine.in_chunk),
                leads ? to + frame.row(mine.in_chunk) : 0, source);
    if (leads && !is_own && job.slice == 0)
      warp.network_bytes +=
          travels_as_fp8(call) ? fp8_row_bytes(call) : field(call, FIELD_ROW_BYTES);
    bytes = frame.rows();
  } else if (warp.reply() == Reply::Values) {
    if (is_there && !is_own)
      remote::store_vector(to + offset, load_vector(at<uint4>(request + offset)));
    bytes = frame.slots();
  }

  if (!warp.is_last_job(warp.state().reply_jobs[source][warp.frame_index(chunk)],
                        jobs * job.slices))
    return true;
  if (!is_own && lane() == 0) {
    const uint32_t target = warp.source_mailbox(warp.own_domain) + warp.frame(chunk);
    remote::fence_system();
    post(call, source, warp.counter(COUNTER_REPLIES, chunk),
         {in_region + bytes.first, target + bytes.first, bytes.end - bytes.first});
  }
  warp.publish(is_own ? warp.replied_flag(chunk) : warp.reply_sent_flag(source, chunk), chunk);
  return true;
}

}  // namespace ferro_ep
