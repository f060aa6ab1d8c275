// A combine that directly follows its dispatch need not wait for the network to begin: its requests
// will name the same slots as those of the dispatch, which the forwarders still hold.
//
// So the first chunk is served from those, while the leading block opens the call. Unless the
// sources may change the weights, it is also replied to, which saves a trip across the network.
// These early jobs write none of the caller's memory, and they leave the same flags and messages as
// the usual ones. So each rank decides for itself, and the headers are still checked in time.
#pragma once
#include "comm/call_header.cuh"
#include "internode/context.cuh"
#include "routing/combine_rule.cuh"

namespace ferro_ep {

// The last step of the first chunk that is done early.
enum class Early { Nothing, Serves, Replies };

// One thread of a dispatch that has moved its rows calls this.
FERRO_DEVICE void keep_requests(const InternodeCtx& ctx) {
  const Call& call = ctx.call;
  const PlanSummary plan = *at<PlanSummary>(call.plan.summary);
  if (ctx.is_reused(longest_batch(), 0)) return;
  ctx.state().kept = {ctx.epoch,         plan.id,        plan.mask, ctx.request_frame(0, 0),
                      call.chunk_tokens, longest_batch()};
}

FERRO_DEVICE Early early_steps(const InternodeCtx& ctx, const CallHeader& header) {
  const Call& call = ctx.call;
  const KeptRequests& kept = kept_requests();
  // With `masks_missing`, the opening may yet choose other forwarders.
  if (call.operation != Operation::Combine || call.masks_missing || kept.epoch != ctx.epoch - 1 ||
      kept.plan != header.fields[FIELD_PLAN] || kept.mask != header.fields[FIELD_MASK] ||
      kept.chunk_tokens != call.chunk_tokens) {
    return Early::Nothing;
  }
  // A combine can have fewer frames than its dispatch. An early reply would then let the source
  // reuse a frame whose first request is still on its way.
  if (ctx.is_reused(kept.longest_batch, 0)) return Early::Nothing;
  // The ranks agree on whether they presum, and no source then gives weights or an order.
  return CombineRule{call}.presums() ? Early::Replies : Early::Serves;
}

}  // namespace ferro_ep
