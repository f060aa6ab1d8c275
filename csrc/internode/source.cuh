// The jobs of a source rank: the first step of a chunk, and the last.
#pragma once
#include "internode/rows.cuh"
#include "internode/sums.cuh"
#include "internode/wait.cuh"

namespace ferro_ep {

FERRO_DEVICE void post_request(const InternodeCtx& ctx, uint32_t domain, Section forwarder,
                               uint32_t chunk) {
  const Frame frame{ctx.call, ctx.sent().tokens[ctx.frame_index(chunk)][domain]};
  const uint32_t start = ctx.request_start(chunk);
  post(ctx.call, forwarder.rank, ctx.counter(COUNTER_REQUESTS, chunk),
       {ctx.source_mailbox(domain) + start, ctx.region_mailbox(forwarder.index) + start,
        ctx.frame(chunk) + frame.request_bytes() - start});
}

// Ends a job of a chunk's requests, and the last sends them. Chunk 0 has one more: the opening.
template <bool kUseTma>
FERRO_DEVICE void end_request_job(InternodeWarp<kUseTma>& warp, uint32_t chunk, uint32_t slices) {
  const Call& call = warp.call;
  const uint32_t jobs =
      warp.jobs(warp.chunk_size(call.header.tokens, chunk)) * slices + (chunk == 0);
  if (!warp.is_last_job(warp.state().request_jobs[warp.frame_index(chunk)], jobs)) return;
  remote::fence_system();
  each_lane(call.internode.domains, [&](uint32_t domain) {
    const Section forwarder = forwarder_in(call, domain);
    if (domain != warp.own_domain && forwarder.rank != NO_RANK)
      post_request(warp, domain, forwarder, chunk);
  });
  warp.signal_forwarded(call.rank, 0, chunk);
}

// Returns, for each domain, the bitmap of the chunk's tokens that name it. They lie in the warp's
// shared memory.
template <bool kUseTma>
FERRO_DEVICE const uint32_t* find_tokens(InternodeWarp<kUseTma>& warp, uint32_t chunk,
                                         uint32_t size) {
  const Call& call = warp.call;
  const uint32_t topk = call.plan.topk, first = chunk * call.chunk_tokens * topk;
  uint32_t* bitmaps = warp.smem.template data<uint32_t>(0);
  warp.smem.wait_until_free();
  each_lane(call.internode.domains, [&](uint32_t domain) { bitmaps[domain] = 0; });
  __syncwarp();
#pragma unroll 4
  for (uint32_t index = lane(); index < size * topk; index += 32) {
    const uint32_t domain = domain_of_slot(warp, first + index);
    if (domain != NO_RANK) atomicOr(bitmaps + domain, 1u << small_div(index, topk));
  }
  __syncwarp();
  return bitmaps;
}

// Writes a job's slots into the requests. Each lane that has a row brings its domain's `own_frame`.
// Returns false if the call is lost.
FERRO_DEVICE bool write_slots(const InternodeCtx& ctx, uint32_t chunk, const SourceLane& mine,
                              Frame own_frame) {
  const Call& call = ctx.call;
  __syncwarp();  // every lane starts its copies before any acquires another flag
  if (ctx.routes() && !wait_for(call, ctx.chunk_awaited(ctx.counted_flag(), 0), call.rank))
    return false;
  SendSlot slot{};
  if (mine.domain != NO_RANK) slot = load_vector(at<SendSlot>(call.plan.slots) + mine.index);
  if (ctx.reply() == Reply::Sums && slot.flags)
    slot = CombineRule{call}.at_source(slot, mine.index);
  for (uint32_t lanes = ballot(mine.has_row); lanes;) {
    const uint32_t domain = shfl_from(lowest(lanes), mine.domain);
    const Frame frame{call, shfl_from(lowest(lanes), own_frame.tokens)};
    if (mine.has_token && frame.has(mine.in_chunk)) {
      remote::store_vector(ctx.own_frame(domain, chunk) + frame.slot(mine.in_chunk, mine.slot),
                           mine.domain == domain ? bit_cast<uint4>(slot) : uint4{});
    }
    lanes &= ~ballot(mine.domain == domain);
  }
  return true;
}

// Step 1: writes some tokens into the request for each domain that they name. Returns false if the
// call is lost.
template <bool kUseTma>
FERRO_DEVICE bool request(InternodeWarp<kUseTma>& warp, Job job, bool is_ready) {
  const Call& call = warp.call;
  const uint32_t chunk = job.chunk, size = warp.chunk_size(call.header.tokens, chunk);
  if (chunk >= warp.chunks(call.header.tokens) || job.index >= warp.jobs(size)) return true;
  if (chunk >= call.ring.chunks) {
    const Awaited freed = warp.chunk_awaited(warp.finished_flag(chunk), chunk - call.ring.chunks);
    if (!wait_for(call, freed, call.rank)) return false;
  }
  const SourceLane mine(warp, chunk, Range{0, size}.step(job.index, call.job_tokens), is_ready);
  const uint32_t* bitmaps = find_tokens(warp, chunk, is_ready ? size : 0);
  each_lane(job.is_first() ? call.internode.domains : 0, [&](uint32_t domain) {
    warp.sent().tokens[warp.frame_index(chunk)][domain] = bitmaps[domain];
    remote::store(warp.own_frame(domain, chunk), bitmaps[domain]);
  });

  // Packing overwrites the bitmaps.
  const Frame frame{call, mine.has_row ? bitmaps[mine.domain] : 0};
  if (warp.sends_rows()) {
    const uint64_t row =
        mine.has_row ? warp.own_frame(mine.domain, chunk) + frame.row(mine.in_chunk) : 0;
    const Awaited earlier =
        warp.chunk_awaited(warp.forwarded_flag(call.rank, 0, chunk / 2), chunk / 2);
    if (warp.is_paced(chunk) && !wait_for(call, earlier, call.rank)) return false;
    warp.smem.acquire();
    pack_token(warp, mine, job, row);
  }
  if (job.slice == 0 && !write_slots(warp, chunk, mine, frame)) return false;
  end_request_job(warp, chunk, job.slices);
  return true;
}

// The first job of step 5 waits for the replies of the other domains.
template <bool kUseTma>
FERRO_DEVICE bool poll_replies(InternodeWarp<kUseTma>& warp, uint32_t chunk) {
  const Call& call = warp.call;
#pragma unroll 1
  for (uint32_t domain = lane(); domain - lane() < call.internode.domains; domain += 32) {
    Awaited reply{};
    uint32_t forwarder = call.rank;
    if (domain < call.internode.domains && domain != warp.own_domain &&
        forwarder_in(call, domain).rank != NO_RANK) {
      // A mask between the phases of a split call does not move its replies.
      forwarder = warp.sent().forwarders[domain].rank;
      reply = warp.arrival(forwarder, COUNTER_REPLIES, chunk);
    }
    if (!wait_for(call, reply, forwarder)) return false;
  }
  warp.publish(warp.answered_flag(), chunk);
  return true;
}

// Step 5: takes some tokens' replies from all domains. Unless it `moves`, it only frees the frame.
template <bool kUseTma>
FERRO_DEVICE bool finish(InternodeWarp<kUseTma>& warp, Job job, bool moves) {
  const Call& call = warp.call;
  const uint32_t chunk = job.chunk, size = warp.chunk_size(call.header.tokens, chunk);
  const uint32_t jobs = warp.reply_jobs(size);
  if (job.index >= jobs) return true;
  const SourceLane mine(warp, chunk, Range{0, size}.step(job.index, call.job_tokens),
                        moves && warp.reply() != Reply::Credit);
  if (!wait_for(call, warp.chunk_awaited(warp.replied_flag(chunk), chunk), call.rank)) return false;
  const bool is_sent = mine.domain != NO_RANK;
  const Frame frame{call, is_sent ? warp.sent().tokens[warp.frame_index(chunk)][mine.domain] : 0};
  const Awaited answered = warp.chunk_awaited(warp.answered_flag(), chunk - job.is_first());
  if ((chunk || !job.is_first()) && !wait_for(call, answered, call.rank)) return false;
  if (job.is_first() && !poll_replies(warp, chunk)) return false;
  warp.smem.acquire();

  if (warp.reply() != Reply::Credit && moves) {
    const uint64_t start = warp.own_frame(mine.domain, chunk);
    if (warp.reply() == Reply::Sums) {
      sum_domains(warp, mine, job, mine.has_row ? start + frame.row(mine.in_chunk) : 0);
    } else if (mine.has_token) {
      const uint64_t slot = start + frame.slot(mine.in_chunk, mine.slot);
      at<float>(call.weights)[mine.index] =
          is_sent ? remote::load<float>(slot + offsetof(SendSlot, weight)) : 0;
    }
  }
  if (warp.is_reused(call.header.tokens, chunk) &&
      warp.is_last_job(warp.state().finish_jobs[warp.frame_index(chunk)], jobs * job.slices)) {
    warp.publish(warp.finished_flag(chunk), chunk);
  }
  return true;
}

}  // namespace ferro_ep
