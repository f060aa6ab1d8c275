// A specialized kernel serves only calls with certain settings, which the host has checked. It
// works on a copy of its argument in which those are constants, so it has no code for any others.
//
// The compiler removes that copy only if its address is never needed. So a function that is not
// inlined, or an index that varies, takes `LowLatencyCtx::argument`.
#pragma once
#include "common/call.cuh"

namespace ferro_ep {

FERRO_DEVICE void fix_unsplit_and_unmasked(Call& call) {
  call.phases = PHASE_SEND | PHASE_RECV;
  call.masks_missing = false;
}

template <bool kPushes>
FERRO_DEVICE Call specialized_dispatch(const Call& argument) {
  Call call = argument;
  fix_unsplit_and_unmasked(call);
  call.ll_schedule.pushes = kPushes;
  return call;
}

// The sum is the plan's own, with no options.
template <bool kExpertMajor>
FERRO_DEVICE Call specialized_combine(const Call& argument) {
  Call call = argument;
  fix_unsplit_and_unmasked(call);
  call.plan.expert_major = kExpertMajor;
  call.header.fields[FIELD_UNSUMMED] = false;
  call.in_rank_order = false;
  call.ids = call.weights = call.biases[0] = 0;
  return call;
}

}  // namespace ferro_ep
