//! The public operations. They validate once, then hand one [`kernel_args::Call`] to a backend.

mod calls;
mod carrier;
mod checks;
mod compat;
mod counters;
mod exact;
mod gathering;
mod heap;
mod masks;
mod operations;
mod peers;
mod profiler;
mod regroup;
mod replicas;
mod roster;
mod scales;
mod setup;
mod storage;
mod submit;
mod suspend;
#[cfg(test)]
mod tests;
mod windows;
mod wire;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use self::carrier::Carrier;
pub use self::compat::{DeepEpTables, PlanCopies};
pub use self::exact::Destination;
use self::exact::Sizing;
pub use self::heap::Region;
use self::roster::Roster;
pub use self::submit::Pending;
use self::submit::SplitCalls;
pub use self::wire::WireMark;
use crate::api::config::{Backend, Config, Mode};
use crate::api::on_failure::OnFailure;
use crate::backend::executor::Executor;
use crate::error::{Error, Result};
use crate::memory::{HandleKind, HeapBlock, Location, Registration, SymmetricHeap};
use crate::protocol::domains::Domains;
use crate::protocol::failures::Failures;
use crate::protocol::interrupt::Interrupt;
use crate::protocol::layout::Window;
use crate::protocol::mailboxes::Mailboxes;
use crate::sys::cuda::RawStream;

/// One rank's end of an expert group.
///
/// # Order
/// Methods that take a `group`, and those that route, dispatch or combine, are collective: all
/// ranks call them in the same order. On a GPU the latter only enqueue kernels on the buffer's
/// stream. They never allocate or wait, and CUDA graphs can capture them.
///
/// That also holds across [NVLink domains](Self::domains), unless the [network](Self::network) is the
/// group. The host then drives those calls: each waits until it is done, and none can be captured.
///
/// # Errors
/// A bad argument is refused before anything is sent, and the call can be repeated. What the
/// ranks find out while they work is returned by the call itself on the host backend. On a GPU
/// it is returned by the next call that waits, such as [`synchronize`](Self::synchronize).
/// After [`Error::Timeout`], [`Error::CallMismatch`] or [`Error::Masked`] the buffer is poisoned,
/// and repeats that error until the ranks [`regroup`](Self::regroup).
///
/// A failed call never looks like a success: a failed combine or backward pass fills its outputs with
/// NaN, and the failure is [logged](Self::set_on_failure) even if nobody calls again.
///
/// # Teardown
/// [`close`](Self::close) is collective. Dropping is local and waits only for this rank's stream.
pub struct Buffer {
    // First, so that it drains before the memory goes.
    executor: Executor,
    /// Present if the ranks are in several NVLink domains.
    carrier: Option<Carrier>,
    domains: Domains,
    id: u64,
    config: Config,
    layout: Window,
    /// Whether the layout is the one for ranks on several GPUs.
    has_links: bool,
    failures: Failures,
    /// By their row in the window's directory.
    regions: BTreeMap<usize, Registration>,
    window: HeapBlock,
    roster: Roster,
    heap: SymmetricHeap,
    is_callers_heap: bool,
    ranks_on_device: usize,
    warnings: Vec<String>,
    split_calls: SplitCalls,
    last_mode: Option<Mode>,
    sizing: Sizing,
    /// In any plan that has been routed.
    most_local_experts: usize,
}

impl Buffer {
    /// This rank.
    pub fn rank(&self) -> usize {
        self.heap.rank()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.heap.ranks()
    }

    /// Each rank's NVLink domain, numbered from 0. Rows between two domains travel by the
    /// [`network`](Self::network).
    pub fn domains(&self) -> &[usize] {
        &self.domains.of_rank
    }

    /// The backend in use.
    pub fn backend(&self) -> Backend {
        match self.executor {
            Executor::Cuda(_) => Backend::Cuda,
            Executor::Host(_) => Backend::Host,
        }
    }

    /// The protocol that the last call took. Before the first, it is that for calls of the buffer's
    /// `max_tokens`.
    pub fn mode(&self) -> Mode {
        self.last_mode.unwrap_or(self.layout.mode)
    }

    /// The host, or this rank's GPU.
    pub fn location(&self) -> &Location {
        self.heap.location()
    }

    /// The handle kind that the ranks chose.
    pub fn handle_kind(&self) -> HandleKind {
        self.heap.handle_kind()
    }

    /// The SM budget, on a GPU.
    pub fn sms(&self) -> Option<usize> {
        match &self.executor {
            Executor::Cuda(cuda) => Some(cuda.sms()),
            Executor::Host(_) => None,
        }
    }

    /// Changes the SM budget of later calls, to at least 1 and at most what the other ranks on the
    /// GPU leave free. Returns the new [`sms`](Self::sms). Local.
    pub fn set_sms(&mut self, sms: usize) -> Option<usize> {
        if let Executor::Cuda(cuda) = &mut self.executor {
            cuda.set_sms(sms);
        }
        self.sms()
    }

    /// How many ranks, this one included, use this rank's GPU, or its host if that is the backend.
    pub fn ranks_on_device(&self) -> usize {
        self.ranks_on_device
    }

    /// The bytes that the buffer keeps for flags and staging. They lie in the heap, but for those
    /// that a network engine reads and writes.
    pub fn staging_bytes(&self) -> usize {
        self.mailboxes().map_or(self.layout.bytes, Mailboxes::staging_bytes)
    }

    /// Enqueues later calls on `stream`, after all earlier calls. Until then the buffer uses a
    /// stream of its own. To capture calls in a graph, set the stream before the capture begins.
    pub fn set_stream(&mut self, stream: &Arc<CudaStream>) -> Result<()> {
        let context = stream.context();
        if let Location::Cuda(device) = self.location()
            && !(context.is_primary() && context.ordinal() == device.ordinal())
        {
            return Err(Error::invalid(
                format!("the stream is of another context, on GPU {}", context.ordinal()),
                format!("use one of the primary context of the buffer's GPU, {}", device.ordinal()),
            ));
        }
        self.executor.set_stream(stream.as_ref().into(), Some(stream.clone()))
    }

    /// [`set_stream`](Self::set_stream) for a `CUstream` from elsewhere. When only one of the two
    /// streams is capturing, ordering them is left to whoever launches the graph.
    ///
    /// # Safety
    /// The stream must belong to the primary context of the buffer's GPU, and live until another
    /// is set or the buffer and all its tensors and plans are dropped.
    pub unsafe fn set_raw_stream(&mut self, stream: *mut std::ffi::c_void) -> Result<()> {
        self.executor.set_stream(RawStream(stream as usize), None)
    }

    /// Waits for this rank's calls, and returns the first error among them.
    pub fn synchronize(&mut self) -> Result<()> {
        self.executor.drain()?;
        self.poll()
    }

    /// Returns the first error among the calls that have run so far, and waits for none.
    pub fn poll(&mut self) -> Result<()> {
        self.failures.collect()
    }

    /// Sets what happens to a failure beside being returned. The default is [`OnFailure::Log`].
    /// Local.
    pub fn set_on_failure(&mut self, on_failure: OnFailure) {
        self.failures.set_on_failure(on_failure);
    }

    /// Lets `hook` end long waits for calls, as on Ctrl-C. The waiting thread calls it about every
    /// 50 ms. Once it returns true, the wait ends with [`Error::Interrupted`], this rank's kernels
    /// stop waiting for their peers, and the buffer is poisoned. Waits inside a
    /// [`Bootstrap`](crate::group::Bootstrap) or a transport are theirs to end. Local.
    pub fn set_interrupt(&mut self, hook: impl Fn() -> bool + Send + Sync + 'static) {
        let status = self.failures.status().clone();
        self.executor.set_interrupt(Interrupt { hook: Box::new(hook), status });
    }

    fn check_not_poisoned(&self) -> Result<()> {
        self.roster.check_running()?;
        self.failures.check_not_poisoned()
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .field("location", self.location())
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
