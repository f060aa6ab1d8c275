//! The embedded kernels.

use std::ffi::CString;

use crate::abi;
use crate::driver::{Kernel, Module};
use crate::error::Result;
use crate::memory::Device;

macro_rules! fatbin {
    ($module:literal) => {{
        #[repr(align(16))]
        struct Aligned<T: ?Sized>(T);
        static IMAGE: &Aligned<[u8]> =
            &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels/", $module, ".fatbin")));
        &IMAGE.0
    }};
}

pub(super) struct Kernels {
    pub(super) route: Kernel,
    pub(super) throughput: Protocol,
    pub(super) latency: Protocol,
    pub(super) combine_backward: Kernel,
    pub(super) send_weights: Kernel,
    pub(super) collect_weights: Kernel,
}

/// The kernels that each protocol has.
pub(super) struct Protocol {
    dispatch: Kernel,
    dispatch_quantized: Kernel,
    combine_bf16: Kernel,
    combine_f16: Kernel,
    combine_f32: Kernel,
}

impl Kernels {
    /// Loads them all now: a load beside a kernel that waits for this rank could wait for it too.
    pub(super) fn load(device: &Device, bulk: bool, shared_bytes: usize) -> Result<Self> {
        let module = |image| Module::load(device, image);
        let with_slabs = |module: &Module, name: &str| {
            let name = format!("{name}_{}", if bulk { "bulk" } else { "plain" });
            module.kernel(&CString::new(name).unwrap_or_default(), shared_bytes)
        };
        let protocol = |dispatch: &Module, combine: &Module| -> Result<Protocol> {
            Ok(Protocol {
                dispatch: with_slabs(dispatch, "dispatch")?,
                dispatch_quantized: with_slabs(dispatch, "dispatch_quantized")?,
                combine_bf16: with_slabs(combine, "combine_bf16")?,
                combine_f16: with_slabs(combine, "combine_f16")?,
                combine_f32: with_slabs(combine, "combine_f32")?,
            })
        };
        let (dispatch, weights) = (module(fatbin!("dispatch"))?, module(fatbin!("weights"))?);
        let bin_bytes = shared_bytes - abi::ROUTE_STATIC_BYTES as usize;
        Ok(Self {
            route: module(fatbin!("plan"))?.kernel(c"route", bin_bytes)?,
            throughput: protocol(&dispatch, &module(fatbin!("combine"))?)?,
            latency: protocol(
                &module(fatbin!("latency_dispatch"))?,
                &module(fatbin!("latency_combine"))?,
            )?,
            combine_backward: with_slabs(&dispatch, "combine_backward")?,
            send_weights: weights.kernel(c"send_weights", 0)?,
            collect_weights: weights.kernel(c"collect_weights", 0)?,
        })
    }
}

impl Protocol {
    /// The kernel for a dispatch or a combine.
    pub(super) fn kernel(&self, call: &abi::Call) -> &Kernel {
        match (call.greeting.term(abi::TERM_OPERATION), call.token_scalar) {
            (abi::OP_DISPATCH, _) if call.quantize == abi::QUANTIZE_NONE => &self.dispatch,
            (abi::OP_DISPATCH, _) => &self.dispatch_quantized,
            (_, abi::SCALAR_BF16) => &self.combine_bf16,
            (_, abi::SCALAR_F16) => &self.combine_f16,
            _ => &self.combine_f32,
        }
    }
}
