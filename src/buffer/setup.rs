//! Creating and closing a buffer. Each stage succeeds on all ranks or fails on all.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use uuid::Uuid;

use super::Buffer;
use super::carrier::{Choice, with_warnings};
use super::exact::Sizing;
use super::peers::{
    PeerInfo, are_on_several_gpus, check_masking_hardware, check_masking_protocol, sm_requests,
};
use super::roster::Roster;
use super::submit::SplitCalls;
use crate::api::config::{Backend, Config};
use crate::backend::executor::Executor;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Failure, agree, compare, report_failure, try_agree, try_gather};
use crate::kernel_args;
use crate::memory::{ALIGNMENT, HeapBlock, HeapOptions, Location, SymmetricHeap};
use crate::protocol::domains::Domains;
use crate::protocol::failures::Failures;
use crate::protocol::layout::Window;
use crate::protocol::status::StatusBuffer;

const FIRST_STAGE: &str = "checking the configuration";

/// What each rank starts by itself, once it knows where its peers run.
pub(super) struct Parts {
    pub(super) executor: Executor,
    failures: Failures,
    sizing: Sizing,
    roster: Roster,
    ranks_on_device: usize,
}

impl Parts {
    pub(super) fn start(
        group: &dyn Bootstrap,
        config: &Config,
        heap: &SymmetricHeap,
        peers: &[PeerInfo],
    ) -> Result<Self> {
        let (rank, budgets) = (heap.rank(), sm_requests(peers, group));
        check_masking_hardware(config, heap, peers)?;
        let executor = Executor::new(heap.location(), config, &budgets)?;
        let failures = Failures::new(StatusBuffer::new(heap.location())?, rank, config.timeout);
        // On the host every call returns its own failure.
        if matches!(executor, Executor::Cuda(_)) {
            failures.watch()?;
        }
        Ok(Self {
            executor,
            failures,
            sizing: Sizing::new(heap.location())?,
            roster: Roster::new(rank, heap.ranks(), peers[rank].instance),
            ranks_on_device: budgets.len(),
        })
    }
}

impl Buffer {
    /// Creates the buffer and its symmetric heap, and loads every kernel.
    pub fn new(group: &dyn Bootstrap, config: &Config) -> Result<Self> {
        compare(group, FIRST_STAGE, config.common_fields())?;
        let layout = lay_out(config, group.size())?;
        let location = locate(group, config)?;
        let heap = SymmetricHeap::new(group, &location, &heap_options(config, &layout))?;
        Self::set_up_on(group, config, layout, heap, false)
    }

    /// Takes the place of [`new`](Self::new) on a rank that has no valid configuration. The ranks
    /// that call `new` then fail at once, with an [`Error::Peer`] that gives this rank and `reason`.
    ///
    /// Collective. It fails only if the group does, and otherwise the group can be used again.
    pub fn refuse(group: &dyn Bootstrap, reason: &str) -> Result<()> {
        report_failure(group, FIRST_STAGE, reason)
    }

    /// Creates the buffer on an existing heap, which may lie in the caller's own memory. The heap
    /// decides the backend, device, handle kind, topology and size, whatever `config` says.
    /// A failure closes it.
    pub fn with_heap(group: &dyn Bootstrap, config: &Config, heap: SymmetricHeap) -> Result<Self> {
        heap.check_group(group, "making a buffer")?;
        let layout = match compare(group, FIRST_STAGE, config.common_fields()) {
            Err(mismatch @ Error::ConfigMismatch { .. }) => Err(mismatch),
            compared => compared.map(|()| lay_out(config, group.size()))?,
        };
        let layout = try_agree(group, "laying out the buffer", layout)?;
        let (heap, layout) = or_close(group, heap, layout)?;
        Self::set_up_on(group, config, layout, heap, true)
    }

    /// `layout` is the one for a single NVLink domain.
    fn set_up_on(
        group: &dyn Bootstrap,
        config: &Config,
        layout: Window,
        heap: SymmetricHeap,
        is_callers_heap: bool,
    ) -> Result<Self> {
        let domains = Domains::new(heap.rank(), heap.lowest_ranks());
        let choice = Choice::make(group, config, layout, &heap, is_callers_heap, &domains)?;
        let (mut heap, choice) = or_close(group, heap, choice)?;
        let layout = choice.layout;
        // The window's size depends on the domains, which only a heap can find.
        if choice.over_proxy.is_some() && !is_callers_heap {
            heap = heap.replace(group, &heap_options(config, &layout))?;
        }

        let window = try_agree(group, "reserving the staging memory", heap.alloc(layout.bytes))?;
        let (heap, window) = or_close(group, heap, window)?;
        let own = PeerInfo::new(heap.location(), Uuid::new_v4(), window.offset(), config);
        let (heap, peers) = or_close(group, heap, try_gather(group, "exchanging windows", own)?)?;
        let has_links = domains.count() == 1 && are_on_several_gpus(&peers);

        let parts = check_masking_protocol(config, layout.mode)
            .and_then(|()| Parts::start(group, config, &heap, &peers));
        let parts = with_warnings(parts, &[heap.warnings(), &choice.warnings].concat());
        let parts = try_agree(group, "starting the backend", parts)?;
        let (heap, mut parts) = or_close(group, heap, parts)?;
        let connected = choice.start(group, config, &heap, &domains, &mut parts.executor)?;
        let (heap, (carrier, warnings)) = or_close(group, heap, connected)?;
        if group.rank() == 0 {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }

        let mut buffer = Self::assemble(config, heap, window, layout, has_links, parts);
        buffer.warnings.extend(warnings);
        (buffer.carrier, buffer.is_callers_heap) = (carrier, is_callers_heap);
        if let Err(failure) = buffer.open_windows(group, &peers, kernel_args::CALLS_AT_START)? {
            return Err(undone(failure, buffer.close_among(group)));
        }
        buffer.roster.run();
        Ok(buffer)
    }

    /// A buffer that has no carrier, and knows no rank.
    pub(super) fn assemble(
        config: &Config,
        heap: SymmetricHeap,
        window: HeapBlock,
        layout: Window,
        has_links: bool,
        Parts { executor, failures, sizing, roster, ranks_on_device }: Parts,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            warnings: heap.warnings().into(),
            carrier: None,
            executor,
            domains: Domains::new(heap.rank(), heap.lowest_ranks()),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            config: config.clone(),
            layout: if has_links { layout.over_links(config) } else { layout },
            has_links,
            failures,
            roster,
            regions: BTreeMap::new(),
            window,
            heap,
            is_callers_heap: false,
            ranks_on_device,
            last_mode: None,
            split_calls: SplitCalls::default(),
            sizing,
            most_local_experts: 0,
        }
    }

    /// Each way in which set-up fell back to a slower path, with the cause and the remedy. The list
    /// is the same on every rank, and rank 0 also logs it through `tracing` at warn level.
    ///
    /// More are added, and written to stderr, if a call cannot take the low-latency protocol that
    /// the configuration asked for, or cannot be split.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Waits for all ranks' calls, then releases the memory in an order that is safe for every
    /// handle kind. Returns the first error, which may be one that an earlier call left uncollected.
    /// If the group fails, this rank's part is dropped and the group's error is returned.
    ///
    /// The group may lack ranks that are lost.
    pub fn close(mut self, group: &dyn Bootstrap) -> Result<()> {
        let (gathering, members) = self.hold_gathering(group, "finish earlier calls", Ok(()))?;
        self.disconnect_others(&gathering);
        self.close_among(&members)
    }

    /// No rank may have a call in flight.
    fn close_among(mut self, group: &dyn Bootstrap) -> Result<()> {
        let notice = if self.failures.check_not_poisoned().is_ok() { self.poll() } else { Ok(()) };
        let Self { executor, carrier, regions, window, heap, .. } = self;
        drop(executor);
        let mut outcome = notice.and(carrier.map_or(Ok(Ok(())), |carrier| carrier.close(group))?);
        drop(window);
        for registration in regions.into_values() {
            outcome = outcome.and(unless_group_broke(registration.close(group))?);
        }
        outcome.and(unless_group_broke(heap.close(group))?)
    }
}

fn heap_options(config: &Config, layout: &Window) -> HeapOptions {
    HeapOptions {
        bytes: layout.bytes.next_multiple_of(ALIGNMENT).saturating_add(config.heap_bytes),
        handle: config.handle,
        topology: config.topology,
        timeout: config.timeout,
        ..HeapOptions::default()
    }
}

/// Returns a failure of the group as the outer error. Another collective call would wait again.
fn unless_group_broke(outcome: Result<()>) -> Result<Result<()>> {
    match outcome {
        Err(error) if error.breaks_group() => Err(error),
        outcome => Ok(outcome),
    }
}

pub(super) fn lay_out(config: &Config, ranks: usize) -> Result<Window> {
    let layout = Window::new(config, ranks)?;
    check_masking_protocol(config, layout.mode).map(|()| layout)
}

pub(super) fn locate(group: &dyn Bootstrap, config: &Config) -> Result<Location> {
    if config.backend == Some(Backend::Host) {
        return Ok(Location::Host);
    }
    let location = match Location::for_rank(group, config.device)? {
        Location::Host if config.backend.is_some() => Err(Error::invalid(
            "the CUDA backend needs a GPU, and none is visible",
            "check the NVIDIA driver and CUDA_VISIBLE_DEVICES, or use the host backend",
        )),
        location => Ok(location),
    };
    agree(group, "choosing a backend", location)
}

/// Closes the heap after a failure that all ranks know of. Dropping it could leak its memory.
fn or_close<T>(
    group: &dyn Bootstrap,
    heap: SymmetricHeap,
    outcome: Result<T, Failure>,
) -> Result<(SymmetricHeap, T)> {
    match outcome {
        Ok(value) => Ok((heap, value)),
        Err(failure) => Err(undone(failure, heap.close(group))),
    }
}

/// The error for a failed set-up that has been closed. The first failure is the more useful one,
/// but an interrupt must reach the caller.
fn undone(failure: Failure, closed: Result<()>) -> Error {
    match closed {
        Err(Error::Interrupted) => return Error::Interrupted,
        Err(error) => tracing::warn!(%error, "a failed set-up was not fully undone"),
        Ok(()) => {}
    }
    failure.into()
}
