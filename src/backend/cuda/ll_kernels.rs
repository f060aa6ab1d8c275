//! The low-latency kernels. A short call's time depends on the length of its kernel's code, so each
//! call takes the one with the least.

use super::ll_schedule::{ShortCombine, is_unsplit_without_mask_missing};
use crate::error::Result;
use crate::kernel_args::{Call, FIELD_UNSUMMED, Quantize, Scalar};
use crate::sys::cuda::{Kernel, Module};

pub(super) struct LowLatencyKernels {
    dispatch: Dispatches,
    fp8_from_bf16: Dispatches,
    fp8_from_f16: Kernel,
    fp8_from_f32: Kernel,
    microscale: Kernel,
    combine_bf16: Combines,
    offered_combine: Combines,
    small_combine: Combines,
    tiny_combine: Combines,
    combine_f16: Kernel,
    combine_f32: Kernel,
    /// For addends that travel as FP8, and for row counters.
    combine_with_options: Kernel,
}

/// A general kernel, and those that `csrc/low_latency/specialized.cuh` makes of it.
struct Dispatches {
    general: Kernel,
    pull: ByLayout,
    push: ByLayout,
}

/// The same for a combine.
struct Combines {
    general: Kernel,
    specialized: ByLayout,
}

struct ByLayout {
    compact: Kernel,
    expert: Kernel,
}

impl ByLayout {
    fn of(&self, call: &Call) -> &Kernel {
        if call.plan.expert_major == 0 { &self.compact } else { &self.expert }
    }
}

impl LowLatencyKernels {
    pub(super) fn load(
        dispatch: &Module,
        combine: &Module,
        kernel: impl Fn(&Module, &str) -> Result<Kernel>,
    ) -> Result<Self> {
        let by_layout = |module, name: &str| -> Result<_> {
            let compact = kernel(module, &format!("{name}_compact"))?;
            Ok(ByLayout { compact, expert: kernel(module, &format!("{name}_expert"))? })
        };
        let dispatches = |name| -> Result<_> {
            Ok(Dispatches {
                general: kernel(dispatch, name)?,
                pull: by_layout(dispatch, &format!("{name}_pull"))?,
                push: by_layout(dispatch, &format!("{name}_push"))?,
            })
        };
        let combines = |name| -> Result<_> {
            Ok(Combines { general: kernel(combine, name)?, specialized: by_layout(combine, name)? })
        };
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
        let kernels = match call.quantize {
            Quantize::Off => &self.dispatch,
            Quantize::F32 | Quantize::PowerOfTwo | Quantize::Ue8m0 => match call.scalar {
                Scalar::Bf16 => &self.fp8_from_bf16,
                Scalar::F16 => return &self.fp8_from_f16,
                Scalar::F32 => return &self.fp8_from_f32,
            },
            Quantize::Mxfp8 | Quantize::Nvfp4 => return &self.microscale,
        };
        if !is_unsplit_without_mask_missing(call) {
            return &kernels.general;
        }
        if call.ll_schedule.pushes == 0 { kernels.pull.of(call) } else { kernels.push.of(call) }
    }

    /// The call must have its schedule.
    pub(super) fn combine(&self, call: &Call) -> &Kernel {
        if call.travels_as_fp8() || call.row_counters.address != 0 {
            return &self.combine_with_options;
        }
        let kernels = match call.scalar {
            Scalar::Bf16 => match ShortCombine::of(call, &call.ll_schedule) {
                None => &self.combine_bf16,
                Some(ShortCombine::Offered) => &self.offered_combine,
                Some(ShortCombine::Small) => &self.small_combine,
                Some(ShortCombine::Tiny) => &self.tiny_combine,
            },
            Scalar::F16 => return &self.combine_f16,
            Scalar::F32 => return &self.combine_f32,
        };
        if !is_unsplit_without_mask_missing(call) || has_sum_options(call) {
            return &kernels.general;
        }
        kernels.specialized.of(call)
    }
}

/// Those that `specialized_combine` leaves out. The plan's own weights are not among them.
fn has_sum_options(call: &Call) -> bool {
    call.header.field(FIELD_UNSUMMED) != 0
        || call.in_rank_order != 0
        || [call.ids, call.weights, call.biases[0]] != [0; 3]
}
