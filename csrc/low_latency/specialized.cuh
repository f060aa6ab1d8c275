// A specialized kernel serves only calls with certain settings, which the host has checked. It
// works on a copy of its argument in which those are constants, so it has no code for any others.
//
// The compiler removes that copy only if its address is never needed. So a function that is not
// inlined, or an index that varies, takes `LowLatencyCtx::argument`.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

// The call is not split, and its buffer does not have `mask_missing`.
FERRO_DEVICE Call specialized(const Call& argument, bool is_expert_major) {
  Call call = argument;
  call.phases = PHASE_SEND | PHASE_RECV;
  call.masks_missing = false;
  call.plan.expert_major = is_expert_major;
  return call;
}

template <bool kPushes>
FERRO_DEVICE Call specialized_dispatch(const Call& argument, bool is_expert_major) {
  Call call = specialized(argument, is_expert_major);
  call.ll_schedule.pushes = kPushes;
  return call;
}

// The sum has no options, except that it may apply the plan's weights.
FERRO_DEVICE Call specialized_combine(const Call& argument, bool is_expert_major) {
  Call call = specialized(argument, is_expert_major);
  call.header.fields[FIELD_UNSUMMED] = false;
  call.in_rank_order = false;
  call.ids = call.weights = call.biases[0] = 0;
  return call;
}

}  // namespace ferro_ep
