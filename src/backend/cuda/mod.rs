//! Launches the kernels.

mod grid;
mod kernels;
mod ll_kernels;
mod ll_schedule;
mod probe;
mod queue;
mod replicas;
mod sm_budget;

use self::grid::{Budget, Grid};
use self::kernels::Kernels;
pub(crate) use self::kernels::TableKernels;
pub use self::probe::PeerLink;
use self::queue::Queue;
pub(crate) use self::sm_budget::SmRequest;
use crate::api::config::Config;
use crate::error::{Error, Result};
use crate::kernel_args::{Call, Operation, PHASE_RECV};
use crate::memory::Device;
use crate::protocol::interrupt::Interrupt;
use crate::protocol::status::StatusBuffer;
use crate::sys::cuda::Kernel;

/// Left for the kernels' own `__shared__` variables, beside their dynamic memory.
const STATIC_SHARED_BYTES: usize = 1536;

pub(crate) struct Cuda {
    // First, so that it drains before the kernels are unloaded.
    pub(crate) queue: Queue,
    kernels: Kernels,
    budget: Budget,
    /// What `budget` may rise to while all ranks' kernels on the GPU still fit at once.
    most_sms: usize,
    launches: u64,
    interrupt: Option<Interrupt>,
}

impl Cuda {
    /// `budgets_on_device` has the SM budget of each rank on this GPU, this one included.
    pub(crate) fn new(
        device: &Device,
        config: &Config,
        budgets_on_device: &[SmRequest],
    ) -> Result<Self> {
        let (major, minor) = device.compute_capability();
        if major < 8 {
            return Err(Error::invalid(
                format!("{} has compute capability {major}.{minor}", device.name()),
                "use a GPU of 8.0 or later, or the host backend",
            ));
        }
        let (sms, most_sms) = sm_budget::divide(device, config.sms, budgets_on_device)?;
        let shared_bytes = device.max_shared_bytes_per_block().saturating_sub(STATIC_SHARED_BYTES);
        let (use_tma, has_own_gpu) =
            (major >= 9 && !config.plain_loads, budgets_on_device.len() == 1);
        let kernels = Kernels::load(device, use_tma, shared_bytes, has_own_gpu)?;
        let narrow_row_bytes = if config.chunk_tokens.is_none() { config.max_hidden } else { 0 };
        let (warps, lag) = (config.warps, config.lag);
        Ok(Self {
            queue: Queue::new(device)?,
            kernels,
            budget: Budget { sms, shared_bytes, has_own_gpu, warps, lag, narrow_row_bytes },
            most_sms,
            launches: 0,
            interrupt: None,
        })
    }

    pub(crate) fn sms(&self) -> usize {
        self.budget.sms
    }

    pub(crate) fn set_sms(&mut self, sms: usize) {
        self.budget.sms = sms.clamp(1, self.most_sms);
    }

    pub(super) fn set_interrupt(&mut self, interrupt: Interrupt) {
        self.interrupt = Some(interrupt);
    }

    pub(super) fn drain(&self) -> Result<()> {
        match &self.interrupt {
            Some(interrupt) => self.queue.wait_until(|| false, interrupt.poller()),
            None => self.queue.drain(),
        }
    }

    pub(super) fn wait_until(&self, is_done: impl Fn() -> bool) -> Result<()> {
        let mut poller = self.interrupt.as_ref().map(Interrupt::poller);
        self.queue.wait_until(is_done, || poller.as_mut().is_some_and(|poll| poll()))
    }

    /// # Safety
    /// As for [`Executor::run`](super::executor::Executor::run).
    pub(super) unsafe fn run(&mut self, call: &Call, status: &StatusBuffer) -> Result<()> {
        self.launches += 1;
        let mut call = Call { reports: status.reports_address(), launch: self.launches, ..*call };
        let (kernels, budget) = (&self.kernels, self.budget);
        let collect = (&kernels.collect_weights, budget.slots(&call));
        let replica_step = kernels.replicas.for_step(&call, budget);
        let launches: &[(&Kernel, Grid)] = match call.operation {
            _ if replica_step.is_some() => replica_step.as_slice(),
            _ if call.internode.domains > 1 => &[(&kernels.internode, budget.pipeline(&mut call))],
            Operation::Route => &[(&kernels.route, budget.routing(&call))],
            Operation::Dispatch if call.is_low_latency() => {
                let grid = budget.low_latency(&mut call);
                &[(kernels.low_latency.dispatch(&call), grid)]
            }
            Operation::Combine if call.is_low_latency() => {
                let grid = budget.low_latency(&mut call);
                &[(kernels.low_latency.combine(&call), grid)]
            }
            Operation::Dispatch => {
                &[(kernels.throughput.dispatch(&call), budget.pipeline(&mut call))]
            }
            Operation::Combine => {
                &[(kernels.throughput.combine(&call), budget.pipeline(&mut call))]
            }
            Operation::CombineBackward => {
                &[(&kernels.combine_backward, budget.pipeline(&mut call)), collect]
            }
            Operation::CombineWeights => &[(&kernels.send_weights, budget.slots(&call)), collect],
        };
        // Only the low-latency kernels of one domain await a producer's rows themselves.
        let is_awaited_first = call.row_counters.address != 0
            && call.phases != PHASE_RECV
            && (!call.is_low_latency() || call.internode.domains > 1);
        let one_warp = Grid { blocks: 1, threads: 32, shared_bytes: 0 };
        let wait = is_awaited_first.then_some((&kernels.await_rows, one_warp));
        let stream = self.queue.stream();
        wait.iter().chain(launches).try_for_each(|(kernel, grid)| {
            let [blocks, threads, shared] =
                [grid.blocks, grid.threads, grid.shared_bytes].map(|n| n as u32);
            // SAFETY: every kernel takes one `Call`, whose addresses the caller vouches for.
            unsafe { kernel.launch(stream, blocks, threads, shared, &call) }
        })
    }

    /// Tells `rank`, of another domain, that this one has masked it.
    ///
    /// # Safety
    /// The window, layouts and proxy of `call` must be this buffer's.
    pub(crate) unsafe fn tell_masked(&self, call: &Call, rank: usize) -> Result<()> {
        let call = Call { masked_rank: rank as u32, ..*call };
        // SAFETY: the kernel takes one `Call`, and uses only what the caller vouches for.
        unsafe { self.kernels.tell_masked.launch(self.queue.stream(), 1, 32, 0, &call) }
    }
}
