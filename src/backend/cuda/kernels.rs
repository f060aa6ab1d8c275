//! The embedded kernels.

use std::ffi::CString;

use super::ll_kernels::LowLatencyKernels;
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

pub(super) struct Kernels {
    pub(super) route: Kernel,
    pub(super) throughput: ThroughputKernels,
    pub(super) low_latency: LowLatencyKernels,
    pub(super) await_rows: Kernel,
    pub(super) combine_backward: Kernel,
    pub(super) send_weights: Kernel,
    pub(super) collect_weights: Kernel,
    pub(super) internode: Kernel,
    pub(super) tell_masked: Kernel,
    pub(super) replicas: ReplicaKernels,
}

/// The throughput protocol's dispatches and combines.
pub(super) struct ThroughputKernels {
    dispatch: Kernel,
    dispatch_quantized: Kernel,
    combine_bf16: Kernel,
    combine_f16: Kernel,
    combine_f32: Kernel,
    combine_fp8: Kernel,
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
        let throughput = ThroughputKernels {
            dispatch: with_copy_method(&dispatch, "dispatch")?,
            dispatch_quantized: with_copy_method(&dispatch, "dispatch_quantized")?,
            combine_bf16: with_copy_method(&combine, "combine_bf16")?,
            combine_f16: with_copy_method(&combine, "combine_f16")?,
            combine_f32: with_copy_method(&combine, "combine_f32")?,
            combine_fp8: kernel(&combine, "combine_fp8")?.overlapping()?,
        };
        let await_rows = sized(&combine, "await_rows", 0)?;
        let combine_backward = with_copy_method(&dispatch, "combine_backward")?;

        let low_latency = LowLatencyKernels::load(
            &module(fatbin!("low_latency_dispatch"))?,
            &module(fatbin!("low_latency_combine"))?,
            |module, name| kernel(module, name)?.overlapping(),
        )?;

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

impl ThroughputKernels {
    pub(super) fn dispatch(&self, call: &Call) -> &Kernel {
        if call.quantize == Quantize::Off { &self.dispatch } else { &self.dispatch_quantized }
    }

    pub(super) fn combine(&self, call: &Call) -> &Kernel {
        if call.travels_as_fp8() {
            return &self.combine_fp8;
        }
        match call.scalar {
            Scalar::Bf16 => &self.combine_bf16,
            Scalar::F16 => &self.combine_f16,
            Scalar::F32 => &self.combine_f32,
        }
    }
}
