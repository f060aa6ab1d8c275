//! Loads the kernels and launches them.

mod queue;

use std::ffi::CString;

pub(crate) use self::queue::Queue;
use crate::abi;
use crate::config::Config;
use crate::driver::{Kernel, Module};
use crate::error::{Error, Result};
use crate::layout::bins;
use crate::memory::Device;

const DEFAULT_SMS: usize = 16;
const WARP: usize = 32;
const FULL_BLOCK: usize = 1024;
/// Room for the kernels' own `__shared__` variables beside their dynamic memory.
const STATIC_SHARED_BYTES: usize = 256;

macro_rules! fatbin {
    ($module:literal) => {{
        #[repr(align(16))]
        struct Aligned<T: ?Sized>(T);
        static IMAGE: &Aligned<[u8]> =
            &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/", $module, ".fatbin")));
        &IMAGE.0
    }};
}

struct Kernels {
    route: Kernel,
    dispatch: Kernel,
    dispatch_quantized: Kernel,
    combine_backward: Kernel,
    combine_bf16: Kernel,
    combine_f16: Kernel,
    combine_f32: Kernel,
    send_weights: Kernel,
    collect_weights: Kernel,
}

impl Kernels {
    /// Loads them all now: a load beside a kernel that waits for this rank could wait for it too.
    fn load(device: &Device, bulk: bool, shared_bytes: usize) -> Result<Self> {
        let plan = Module::load(device, fatbin!("plan"))?;
        let dispatch = Module::load(device, fatbin!("dispatch"))?;
        let combine = Module::load(device, fatbin!("combine"))?;
        let weights = Module::load(device, fatbin!("weights"))?;
        let pipeline = |module: &Module, name: &str| {
            let name = format!("{name}_{}", if bulk { "bulk" } else { "plain" });
            module.kernel(&CString::new(name).unwrap_or_default(), shared_bytes)
        };
        Ok(Self {
            route: plan.kernel(c"route", shared_bytes - abi::ROUTE_STATIC_BYTES as usize)?,
            dispatch: pipeline(&dispatch, "dispatch")?,
            dispatch_quantized: pipeline(&dispatch, "dispatch_quantized")?,
            combine_backward: pipeline(&dispatch, "combine_backward")?,
            combine_bf16: pipeline(&combine, "combine_bf16")?,
            combine_f16: pipeline(&combine, "combine_f16")?,
            combine_f32: pipeline(&combine, "combine_f32")?,
            send_weights: weights.kernel(c"send_weights", 0)?,
            collect_weights: weights.kernel(c"collect_weights", 0)?,
        })
    }
}

/// A grid never has more blocks than the SM budget.
#[derive(Clone, Copy)]
struct Grid {
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
}

pub(crate) struct Cuda {
    // First, so that it drains before the kernels are unloaded.
    pub(crate) queue: Queue,
    kernels: Kernels,
    sms: usize,
    ranks: usize,
    shared_bytes: usize,
}

fn tunable(name: &str) -> Option<usize> {
    std::env::var(name).ok()?.parse().ok()
}

impl Cuda {
    /// `budgets_on_device` has the SM budget of each rank on this GPU, this one included.
    pub(crate) fn new(
        device: &Device,
        config: &Config,
        ranks: usize,
        budgets_on_device: &[Option<usize>],
    ) -> Result<Self> {
        let (major, minor) = device.compute_capability();
        if major < 8 {
            return Err(Error::invalid(
                format!("{} has compute capability {major}.{minor}", device.name()),
                "use a GPU of 8.0 or later, or the host backend",
            ));
        }
        let sms = sm_budget(config.sms, budgets_on_device, device.sm_count())?;
        let shared_bytes = device.max_shared_bytes_per_block().saturating_sub(STATIC_SHARED_BYTES);
        let kernels = Kernels::load(device, major >= 9 && !config.plain_loads, shared_bytes)?;
        Ok(Self { queue: Queue::new(device)?, kernels, sms, ranks, shared_bytes })
    }

    pub(crate) fn sms(&self) -> usize {
        self.sms
    }

    /// # Safety
    /// Every address in `call` must stay valid for what its operation does, until that ends.
    pub(crate) unsafe fn run(&self, call: &abi::Call) -> Result<()> {
        let (kernels, mut call) = (&self.kernels, *call);
        let slots = call.greeting.tokens as usize * call.plan.topk as usize;
        let flat = |items: usize| Grid {
            blocks: items.div_ceil(FULL_BLOCK).clamp(1, self.sms),
            threads: FULL_BLOCK,
            shared_bytes: 0,
        };
        // This rank may receive far more than it sends.
        let entries = flat(call.plan.budget as usize * call.plan.weights_per_row() as usize);
        let launches: &[(&Kernel, Grid)] = match call.greeting.term(abi::TERM_OPERATION) {
            abi::OP_ROUTE => &[(
                &kernels.route,
                self.routing_grid(&call, entries.blocks.max(flat(slots).blocks)),
            )],
            abi::OP_DISPATCH if call.quantize == abi::QUANTIZE_NONE => {
                &[(&kernels.dispatch, self.schedule(&mut call))]
            }
            abi::OP_DISPATCH => &[(&kernels.dispatch_quantized, self.schedule(&mut call))],
            abi::OP_COMBINE => {
                let kernel = match call.token_scalar {
                    abi::SCALAR_BF16 => &kernels.combine_bf16,
                    abi::SCALAR_F16 => &kernels.combine_f16,
                    _ => &kernels.combine_f32,
                };
                &[(kernel, self.schedule(&mut call))]
            }
            abi::OP_COMBINE_BACKWARD => &[
                (&kernels.combine_backward, self.schedule(&mut call)),
                (&kernels.collect_weights, flat(slots)),
            ],
            _ => &[(&kernels.send_weights, entries), (&kernels.collect_weights, flat(slots))],
        };
        let stream = self.queue.stream();
        launches.iter().try_for_each(|(kernel, grid)| {
            let [blocks, threads, shared] =
                [grid.blocks, grid.threads, grid.shared_bytes].map(|n| n as u32);
            // SAFETY: every kernel takes one `Call`, whose addresses the caller vouches for.
            unsafe { kernel.launch(stream, blocks, threads, shared, &call) }
        })
    }

    /// Each warp counts into bins of its own, and the block has two more sets.
    fn routing_grid(&self, call: &abi::Call, blocks: usize) -> Grid {
        let set_bytes = bins(call.plan.experts as usize, self.ranks) * size_of::<u32>();
        let sets = (self.shared_bytes - abi::ROUTE_STATIC_BYTES as usize) / set_bytes;
        let warps = (sets - 2).min(FULL_BLOCK / WARP);
        let blocks = blocks.min(abi::MAX_ROUTE_BLOCKS as usize);
        Grid { blocks, threads: warps * WARP, shared_bytes: (warps + 2) * set_bytes }
    }

    /// Sizes the jobs and the grid of a pipeline kernel.
    fn schedule(&self, call: &mut abi::Call) -> Grid {
        let slab = abi::SLAB_BYTES as usize;
        let warp_bytes = slab + abi::SLAB_STAGES as usize * size_of::<u64>();
        let peer_bytes = self.ranks * size_of::<abi::Peer>();
        let warps = (self.shared_bytes.saturating_sub(peer_bytes) / warp_bytes)
            .clamp(1, abi::MAX_WARPS as usize);
        let warps = tunable("FERRO_WARPS").unwrap_or(warps.min(4 + 64 / self.sms));

        let chunk_tokens = call.chunk_tokens as usize;
        let fitting = (slab / call.token_bytes as usize).min(WARP / call.plan.topk as usize);
        let job_tokens = 1 << fitting.clamp(1, chunk_tokens).ilog2();
        // Consumers start when the jobs that were running beside their producers have ended.
        let stage_jobs = chunk_tokens / job_tokens + self.ranks;
        let lag =
            (tunable("FERRO_LAG").unwrap_or(75) * self.sms * warps).div_ceil(100 * stage_jobs);
        let lag = tunable("FERRO_L").unwrap_or(lag);
        if let Some(ring) = tunable("FERRO_R") {
            call.ring.chunks = call.ring.chunks.min(ring as u32);
        }
        call.job_tokens = job_tokens as u32;
        call.lag = (lag as u32).min(call.ring.chunks * 2 / 3);
        call.tune = tunable("FERRO_TUNE").unwrap_or(0) as u32;
        Grid {
            blocks: self.sms,
            threads: warps * WARP,
            shared_bytes: warps * warp_bytes + peer_bytes,
        }
    }
}

/// Kernels wait for each other, so those of all ranks on a GPU must fit at once.
fn sm_budget(own: Option<usize>, budgets: &[Option<usize>], sm_count: usize) -> Result<usize> {
    let share = (sm_count / budgets.len().max(1)).max(1);
    let resolve = |budget: Option<usize>| budget.unwrap_or(share.min(DEFAULT_SMS));
    let total =
        budgets.iter().fold(0_usize, |total, &budget| total.saturating_add(resolve(budget)));
    if total > sm_count {
        return Err(Error::invalid(
            format!("{} ranks ask for {total} SMs of a GPU that has {sm_count}", budgets.len()),
            format!("give each at most {share}, or spread the ranks over more GPUs"),
        ));
    }
    Ok(resolve(own))
}
