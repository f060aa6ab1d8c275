//! The embedded kernels.

use std::ffi::CString;

use super::ll_schedule::ShortCombine;
use super::replicas::ReplicaKernels;
use crate::error::Result;
use crate::kernel_args::{self, Call, Quantize, Scalar};
use crate::memory::Device;
use crate::sys::cuda::{Kernel, Module};

macro_rules! fatbin {
    ($module:literal) => {{
        #[repr(align(16))]
        struct Aligned<T: ?Sized>(T);
        static IMAGE: &Aligned<[u8]> =
            &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels/", $module, ".fatbin")));
        &IMAGE.0
    }};
}

/// Kernels for bf16, f16 and f32.
type ByFloat = [Kernel; 3];

pub(super) struct Kernels {
    pub(super) route: Kernel,
    pub(super) throughput: Protocol,
    pub(super) low_latency: Protocol,
    pub(super) await_rows: Kernel,
    pub(super) combine_backward: Kernel,
    pub(super) send_weights: Kernel,
    pub(super) collect_weights: Kernel,
    pub(super) internode: Kernel,
    pub(super) tell_masked: Kernel,
    pub(super) replicas: ReplicaKernels,
}

/// The kernels that each protocol has.
pub(super) struct Protocol {
    dispatch: Kernel,
    to_fp8: ByFloat,
    microscale: Kernel,
    combine: ByFloat,
    /// One for each [`ShortCombine`].
    short_combines: Option<[Kernel; 3]>,
    /// For addends that travel as FP8, and in the low-latency protocol for row counters too.
    combine_with_options: Kernel,
}

impl Kernels {
    /// Loads them all now. Loading waits for running kernels, so a later load could wait for another
    /// rank's kernel that waits for this rank.
    ///
    /// Only a rank that `has_own_gpu` takes SMs in pairs. Ranks that share one wait for each other,
    /// so each of them must be able to start on any free SM.
    pub(super) fn load(
        device: &Device,
        use_tma: bool,
        shared_bytes: usize,
        has_own_gpu: bool,
    ) -> Result<Self> {
        let module = |image| Module::load(device, image);
        let sized = |module: &Module, name: &str, shared_bytes| {
            let name = CString::new(format!("ferro_ep_{name}")).unwrap_or_default();
            module.kernel(&name, shared_bytes)?.remote()?.in_pairs(has_own_gpu)
        };
        let kernel = |module: &Module, name: &str| sized(module, name, shared_bytes);
        let with_copy_method = |module: &Module, name: &str| {
            kernel(module, &format!("{name}_{}", if use_tma { "tma" } else { "ldst" }))?
                .overlapping()
        };

        let (dispatch, combine) =
            (module(fatbin!("throughput_dispatch"))?, module(fatbin!("throughput_combine"))?);
        let quantize = with_copy_method(&dispatch, "dispatch_quantized")?;
        let throughput = Protocol {
            dispatch: with_copy_method(&dispatch, "dispatch")?,
            to_fp8: [quantize.clone(), quantize.clone(), quantize.clone()],
            microscale: quantize,
            short_combines: None,
            combine_with_options: kernel(&combine, "combine_fp8")?.overlapping()?,
            combine: by_float(|float| with_copy_method(&combine, &format!("combine_{float}")))?,
        };
        let await_rows = sized(&combine, "await_rows", 0)?;
        let combine_backward = with_copy_method(&dispatch, "combine_backward")?;

        let dispatch = module(fatbin!("low_latency_dispatch"))?;
        let combine = module(fatbin!("low_latency_combine"))?;
        let low_latency = Protocol {
            dispatch: kernel(&dispatch, "ll_dispatch")?.overlapping()?,
            microscale: kernel(&dispatch, "ll_dispatch_microscaled")?.overlapping()?,
            short_combines: Some([
                kernel(&combine, "ll_combine_offered_bf16")?.overlapping()?,
                kernel(&combine, "ll_combine_small_bf16")?.overlapping()?,
                kernel(&combine, "ll_combine_tiny_bf16")?.overlapping()?,
            ]),
            combine_with_options: kernel(&combine, "ll_combine_with_options")?.overlapping()?,
            to_fp8: by_float(|float| {
                kernel(&dispatch, &format!("ll_dispatch_fp8_{float}"))?.overlapping()
            })?,
            combine: by_float(|float| {
                kernel(&combine, &format!("ll_combine_{float}"))?.overlapping()
            })?,
        };

        let internode = module(fatbin!("internode_run"))?;
        let weights = module(fatbin!("throughput_weights"))?;
        let bin_bytes = shared_bytes - kernel_args::ROUTE_STATIC_BYTES as usize;
        Ok(Self {
            route: sized(&module(fatbin!("throughput_route"))?, "route", bin_bytes)?
                .overlapping()?,
            throughput,
            low_latency,
            await_rows,
            combine_backward,
            send_weights: sized(&weights, "send_weights", 0)?,
            collect_weights: sized(&weights, "collect_weights", 0)?,
            internode: with_copy_method(&internode, "internode")?,
            tell_masked: sized(&internode, "internode_tell_masked", 0)?,
            replicas: ReplicaKernels::load(
                &module(fatbin!("replicas_balance"))?,
                &module(fatbin!("replicas_transfer"))?,
                shared_bytes,
                sized,
            )?,
        })
    }
}

/// The kernels of `csrc/compat/tables.cu`, which belong to no buffer.
pub(crate) struct TableKernels {
    pub(crate) count_layout: Kernel,
    pub(crate) copy_tables: Kernel,
}

impl TableKernels {
    pub(crate) fn load(device: &Device) -> Result<Self> {
        let module = Module::load(device, fatbin!("compat_tables"))?;
        let counts = (kernel_args::MAX_RANKS + kernel_args::MAX_EXPERTS) as usize;
        Ok(Self {
            count_layout: module.kernel(c"ferro_ep_count_layout", counts * size_of::<i32>())?,
            copy_tables: module.kernel(c"ferro_ep_copy_tables", 0)?.overlapping()?,
        })
    }
}

/// The kernel of `csrc/probe/links.cu`, which belongs to no buffer.
pub(super) fn load_probe(device: &Device) -> Result<Kernel> {
    Module::load(device, fatbin!("probe_links"))?.kernel(c"ferro_ep_probe_link", 0)
}

fn by_float(load: impl Fn(&str) -> Result<Kernel>) -> Result<ByFloat> {
    Ok([load("bf16")?, load("f16")?, load("f32")?])
}

fn for_scalar([bf16, f16, f32]: &ByFloat, scalar: Scalar) -> &Kernel {
    match scalar {
        Scalar::Bf16 => bf16,
        Scalar::F16 => f16,
        Scalar::F32 => f32,
    }
}

impl Protocol {
    pub(super) fn dispatch(&self, call: &Call) -> &Kernel {
        match call.quantize {
            Quantize::Off => &self.dispatch,
            Quantize::F32 | Quantize::PowerOfTwo | Quantize::Ue8m0 => {
                for_scalar(&self.to_fp8, call.scalar)
            }
            Quantize::Mxfp8 | Quantize::Nvfp4 => &self.microscale,
        }
    }

    pub(super) fn combine(&self, call: &Call) -> &Kernel {
        if call.travels_as_fp8() || (call.is_low_latency() && call.row_counters.address != 0) {
            return &self.combine_with_options;
        }
        match (&self.short_combines, ShortCombine::of(call, &call.ll_schedule)) {
            (Some(kernels), Some(short)) => &kernels[short as usize],
            _ => for_scalar(&self.combine, call.scalar),
        }
    }
}
