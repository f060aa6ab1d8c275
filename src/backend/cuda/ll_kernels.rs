//! The low-latency kernels. A short call's time depends on the length of its kernel's code, so each
//! call takes the one with the least.

use super::ll_schedule::{ShortCombine, is_unsplit_and_unmasked};
use crate::error::Result;
use crate::kernel_args::{Call, FIELD_UNSUMMED, Quantize, Scalar};
use crate::sys::cuda::{Kernel, Module};

pub(super) struct LowLatencyKernels {
    dispatch: Family,
    fp8_from_bf16: Family,
    fp8_from_f16: Kernel,
    fp8_from_f32: Kernel,
    microscale: Kernel,
    combine_bf16: Family,
    offered_combine: Family,
    small_combine: Family,
    tiny_combine: Family,
    combine_f16: Kernel,
    combine_f32: Kernel,
    /// For addends that travel as FP8, and for row counters.
    combine_with_options: Kernel,
}

/// A general kernel, and the two that `csrc/low_latency/specialized.cuh` makes of it.
struct Family {
    general: Kernel,
    /// For each value of that file's template argument.
    specialized: [Kernel; 2],
}

impl LowLatencyKernels {
    pub(super) fn load(
        dispatch: &Module,
        combine: &Module,
        kernel: impl Fn(&Module, &str) -> Result<Kernel>,
    ) -> Result<Self> {
        let family = |module, name: &str, suffixes: [&str; 2]| -> Result<Family> {
            let [first, second] = suffixes.map(|it| kernel(module, &format!("{name}_{it}")));
            Ok(Family { general: kernel(module, name)?, specialized: [first?, second?] })
        };
        let dispatches = |name| family(dispatch, name, ["pull", "push"]);
        let combines = |name| family(combine, name, ["compact", "expert"]);
        Ok(Self {
            dispatch: dispatches("ll_dispatch")?,
            fp8_from_bf16: dispatches("ll_dispatch_fp8_bf16")?,
            fp8_from_f16: kernel(dispatch, "ll_dispatch_fp8_f16")?,
            fp8_from_f32: kernel(dispatch, "ll_dispatch_fp8_f32")?,
            microscale: kernel(dispatch, "ll_dispatch_microscaled")?,
            combine_bf16: combines("ll_combine_bf16")?,
            offered_combine: combines("ll_combine_offered_bf16")?,
            small_combine: combines("ll_combine_small_bf16")?,
            tiny_combine: combines("ll_combine_tiny_bf16")?,
            combine_f16: kernel(combine, "ll_combine_f16")?,
            combine_f32: kernel(combine, "ll_combine_f32")?,
            combine_with_options: kernel(combine, "ll_combine_with_options")?,
        })
    }

    /// The call must have its schedule.
    pub(super) fn dispatch(&self, call: &Call) -> &Kernel {
        let family = match call.quantize {
            Quantize::Off => &self.dispatch,
            Quantize::F32 | Quantize::PowerOfTwo | Quantize::Ue8m0 => match call.scalar {
                Scalar::Bf16 => &self.fp8_from_bf16,
                Scalar::F16 => return &self.fp8_from_f16,
                Scalar::F32 => return &self.fp8_from_f32,
            },
            Quantize::Mxfp8 | Quantize::Nvfp4 => return &self.microscale,
        };
        if !is_unsplit_and_unmasked(call) {
            return &family.general;
        }
        &family.specialized[usize::from(call.ll_schedule.pushes != 0)]
    }

    /// The call must have its schedule.
    pub(super) fn combine(&self, call: &Call) -> &Kernel {
        if call.travels_as_fp8() || call.row_counters.address != 0 {
            return &self.combine_with_options;
        }
        let family = match call.scalar {
            Scalar::Bf16 => match ShortCombine::of(call, &call.ll_schedule) {
                None => &self.combine_bf16,
                Some(ShortCombine::Offered) => &self.offered_combine,
                Some(ShortCombine::Small) => &self.small_combine,
                Some(ShortCombine::Tiny) => &self.tiny_combine,
            },
            Scalar::F16 => return &self.combine_f16,
            Scalar::F32 => return &self.combine_f32,
        };
        if !is_unsplit_and_unmasked(call) || !is_the_plans_own_sum(call) {
            return &family.general;
        }
        &family.specialized[usize::from(call.plan.expert_major != 0)]
    }
}

fn is_the_plans_own_sum(call: &Call) -> bool {
    call.header.field(FIELD_UNSUMMED) == 0
        && call.in_rank_order == 0
        && [call.ids, call.weights, call.biases[0]] == [0; 3]
}
