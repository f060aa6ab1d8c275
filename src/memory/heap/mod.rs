//! The symmetric heap.

mod remap;

use std::sync::{Arc, Mutex};
use std::{fmt, mem};

use uuid::Uuid;

pub(crate) use self::remap::HeapShape;
use self::remap::Suspended;
use super::allocation::{Allocator, round_up};
use super::arena::{ALIGNMENT, Arena, HeapBlock};
use super::choice::{Choice, choose};
use super::exchange::{self, Attempt, Spans};
use super::peers::Peers;
use super::segment::{Extent, Span};
use super::topology::Partition;
use super::{HandleKind, HeapOptions, Location, classify, offset_within};
use crate::error::lock;
use crate::group::{Bootstrap, agree, compare, gather, try_gather};
use crate::{Error, Result};

/// Equal amounts of memory on every rank, each mapped by all ranks of its NVLink domain.
///
/// Offsets mean the same on every rank; addresses do not. A collective call that fails does so on
/// every rank. Ranks may be threads, processes, or both.
///
/// [`close`](Self::close) is the orderly end. Dropping is local and never waits for a peer, so with
/// legacy handles, which must not be freed under an importer, it leaves this rank's memory
/// allocated until the process exits.
pub struct SymmetricHeap {
    pub(super) peers: Peers,
    pub(super) domains: Partition,
    kind: HandleKind,
    bases: Vec<Option<u64>>,
    base: u64,
    bytes: usize,
    /// The size of one granule, unless the heap cannot grow.
    granularity: Option<usize>,
    /// All ranks' memory: one entry for the first mapping and one for each growth.
    mapped: Vec<Spans>,
    arena: Arc<Mutex<Arena>>,
    warnings: Vec<String>,
    suspended: Option<Suspended>,
}

impl SymmetricHeap {
    /// Allocates and shares the heap. Collective. The contents are unspecified.
    pub fn new(group: &dyn Bootstrap, location: &Location, options: &HeapOptions) -> Result<Self> {
        Self::allocate(group, location, options).inspect(Self::log_warnings)
    }

    /// Closes the heap, and makes a new one with the same NVLink domains. Collective.
    pub(crate) fn replace(self, group: &dyn Bootstrap, options: &HeapOptions) -> Result<Self> {
        let (location, domains) = (self.location().clone(), self.lowest_ranks().to_vec());
        let logged = self.warnings.clone();
        self.close(group)?;
        let heap = Self::allocate(group, &location, options)?;
        if heap.warnings != logged {
            heap.log_warnings();
        }
        if heap.lowest_ranks() == domains {
            return Ok(heap);
        }
        heap.close(group)?;
        Err(Error::unsupported(
            "the ranks that can map each other's memory have changed during set-up",
            "check the GPUs and IMEX with `ferro-ep doctor`, and try again",
        ))
    }

    fn log_warnings(&self) {
        if self.rank() == 0 {
            self.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        }
    }

    fn allocate(group: &dyn Bootstrap, location: &Location, options: &HeapOptions) -> Result<Self> {
        let peers = options.discover_peers(group, location, false)?;
        let (bytes, limit) = (options.bytes, options.limit());
        if limit < bytes {
            let cause = format!("the heap's {bytes} bytes exceed its max_bytes of {limit}");
            return Err(Error::invalid(cause, "raise max_bytes"));
        }
        let (choice, (own, spans, granularity)) =
            choose(&peers, options.handle, |kind, domains| {
                let allocator = Allocator::new(location, kind);
                let sizes =
                    allocator.granularity().map(|it| (it, options.affordable_limit(group.size())));
                let sizes = match try_gather(group, "sizing the heap", sizes)? {
                    Ok(sizes) => sizes,
                    Err(failure) => return Ok(Err(failure.into())),
                };
                let granularity =
                    sizes.iter().map(|&(granularity, _)| granularity).fold(1, usize::max);
                let limit =
                    sizes.iter().map(|&(_, limit)| limit).fold(limit, usize::min).max(bytes);
                let growth = (kind != HandleKind::Legacy).then_some(granularity);
                let capacity = round_up(growth.map_or(bytes, |_| limit), granularity)?;
                let own =
                    allocator.allocate(Extent::first(round_up(bytes, granularity)?, capacity));
                let shared = share(group, &peers, domains, Some(kind), own, &[])?;
                Ok(shared.map(|(own, spans)| (own, spans, growth)))
            })?;
        let mut warnings = choice.warnings(&peers);
        if choice.kind == HandleKind::Legacy
            && choice.failures.iter().any(|&(kind, _)| kind == HandleKind::Fd)
        {
            warnings.push(format!(
                "memory is shared by legacy handles, so the heap cannot grow: {}",
                choice.passed_over()
            ));
        }
        Ok(Self::assemble(peers, choice, warnings, granularity, own, spans))
    }

    /// Makes a heap of `options.bytes` of the caller's memory at `address`. Collective.
    ///
    /// Both must be multiples of 512. The memory must permit one kind of handle on all ranks,
    /// unless they are threads of one process. The heap cannot grow, and never frees the memory.
    ///
    /// # Safety
    /// The range must be valid at `location`, and left to the heap, until the heap has gone on
    /// every rank and so have this rank's blocks.
    pub unsafe fn over(
        group: &dyn Bootstrap,
        location: &Location,
        address: u64,
        options: &HeapOptions,
    ) -> Result<Self> {
        let peers = options.discover_peers(group, location, true)?;
        let bytes = options.bytes;
        let own = if address.is_multiple_of(ALIGNMENT as u64) && bytes.is_multiple_of(ALIGNMENT) {
            classify::borrow(location, address, bytes)
        } else {
            let cause = format!("a heap of {bytes} bytes at {address:#x} is not aligned");
            Err(Error::invalid(cause, format!("make both multiples of {ALIGNMENT}")))
        };
        let own = agree(group, "inspecting the caller's memory", own)?;
        let (choice, (own, spans)) = choose(&peers, options.handle, |kind, domains| {
            let needs_handle = peers.crosses_processes(domains) || !own.exportable().is_empty();
            share(group, &peers, domains, needs_handle.then_some(kind), Ok(own.clone()), &[])
        })?;
        let warnings = choice.warnings(&peers);
        Ok(Self::assemble(peers, choice, warnings, None, own, spans)).inspect(Self::log_warnings)
    }

    fn assemble(
        peers: Peers,
        choice: Choice,
        warnings: Vec<String>,
        granularity: Option<usize>,
        own: Span,
        spans: Spans,
    ) -> Self {
        let passed_over = (!choice.failures.is_empty()).then(|| choice.passed_over());
        let Choice { kind, domains, .. } = choice;
        if peers.rank == 0 {
            let (ranks, domains) = (spans.len(), domains.count());
            tracing::info!(ranks, domains, passed_over, "sharing memory by {kind} handle");
        }
        let bases = addresses(&spans);
        let (base, bytes, mapped) = (own.address, own.bytes, vec![spans]);
        let mut arena = Arena::default();
        arena.push(own);
        let arena = Arc::new(Mutex::new(arena));
        Self {
            peers,
            domains,
            kind,
            bases,
            base,
            bytes,
            granularity,
            mapped,
            arena,
            warnings,
            suspended: None,
        }
    }

    /// Maps at least `extra_bytes` more behind the same addresses. Collective, with equal sizes.
    ///
    /// After a failure the heap is as it was. A heap on legacy handles cannot grow.
    pub fn grow(&mut self, group: &dyn Bootstrap, extra_bytes: usize) -> Result<()> {
        self.check_group(group, "growing the heap")?;
        compare(group, "comparing growths", vec![("extra_bytes", extra_bytes.to_string())])?;
        if extra_bytes == 0 {
            return Ok(());
        }
        let extent = self.next_extent(extra_bytes)?;
        let own = Allocator::new(self.location(), self.kind).allocate(extent);
        let ends = ends(&self.mapped);
        let (own, spans) = share(group, &self.peers, &self.domains, Some(self.kind), own, &ends)??;
        self.bytes += own.bytes;
        self.mapped.push(spans);
        lock(&self.arena).push(own);
        Ok(())
    }

    /// Its inputs are equal on all ranks, so it fails on all of them or on none.
    fn next_extent(&self, extra_bytes: usize) -> Result<Extent> {
        let first = lock(&self.arena).first().map(|span| span.first().id.extent);
        let (Some(granularity), Some(first)) = (self.granularity, first) else {
            let cause = "a heap on legacy handles or over the caller's memory cannot grow";
            return Err(Error::invalid(cause, "create it at its full size"));
        };
        let (offset, bytes, capacity) =
            (self.bytes, round_up(extra_bytes, granularity)?, first.capacity);
        if bytes > capacity - offset {
            let cause =
                format!("a heap of {offset} bytes cannot grow by {bytes} within {capacity}");
            let remedy = "create it with a larger max_bytes, or its buffer with a larger \
                          heap_bytes, and raise any limit on address space (ulimit -v)";
            return Err(Error::invalid(cause, remedy));
        }
        Ok(Extent { offset, bytes, ..first })
    }

    /// Undoes the latest growths, as far as no rank has a block in them. Collective.
    ///
    /// No work that touches that memory may be under way.
    pub fn shrink(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.check_group(group, "shrinking the heap")?;
        let in_use = lock(&self.arena).parts_in_use();
        let keep = gather(group, "finding unused memory", Ok(in_use))?
            .into_iter()
            .fold(in_use, usize::max);
        let imports = self.mapped.split_off(keep.min(self.mapped.len()));
        let own = lock(&self.arena).truncate(keep);
        self.bytes = lock(&self.arena).bytes();
        exchange::release(group, imports, || own)
    }

    /// Waits for all ranks, unmaps their memory, and then frees this rank's. Collective.
    ///
    /// Finish this rank's work on the heap first. All is released even if a step fails, and the
    /// first error is returned.
    pub fn close(mut self, group: &dyn Bootstrap) -> Result<()> {
        self.check_group(group, "closing the heap")?;
        exchange::release(group, mem::take(&mut self.mapped), || mem::take(&mut self.arena))
    }

    /// Takes `bytes` from this rank's heap. Local, with no driver call.
    ///
    /// Ranks that allocate and drop in the same order get the same offsets.
    pub fn alloc(&self, bytes: usize) -> Result<HeapBlock> {
        HeapBlock::take(&self.arena, self.base, bytes)
    }

    /// Where this process sees the heap of `rank`, or `None` if that is in another NVLink domain.
    /// It never changes.
    pub fn base(&self, rank: usize) -> Option<u64> {
        *self.bases.get(rank)?
    }

    /// The offset of a range, if it lies wholly within this rank's heap.
    pub fn offset_of(&self, address: u64, bytes: usize) -> Option<usize> {
        offset_within(self.base, self.bytes, address, bytes)
    }

    /// How much each rank has mapped.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.peers.rank
    }

    /// How many ranks there are, in all NVLink domains together.
    pub fn ranks(&self) -> usize {
        self.bases.len()
    }

    /// Where this rank's memory lives.
    pub fn location(&self) -> &Location {
        &self.peers.location
    }

    /// The kind of handle that the ranks agreed on.
    pub fn handle_kind(&self) -> HandleKind {
        self.kind
    }

    /// Each way in which set-up fell back to something slower or more limited, with the cause and
    /// the remedy. The list is the same on every rank, and rank 0 also logs it at warn level.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Equal on all ranks of this heap, and on no other.
    pub(crate) fn id(&self) -> Uuid {
        self.peers.group_id.id
    }

    /// The lowest rank of each rank's NVLink domain.
    pub(crate) fn lowest_ranks(&self) -> &[usize] {
        &self.domains.0
    }

    /// A barrier that fails unless all ranks pass this heap, and the group that created it.
    pub(crate) fn check_group(&self, group: &dyn Bootstrap, stage: &'static str) -> Result<()> {
        self.peers.group_id.check(group, stage)
    }
}

fn addresses(spans: &Spans) -> Vec<Option<u64>> {
    spans.iter().map(|span| span.as_ref().map(|span| span.address)).collect()
}

/// Where each rank's next part must be mapped. Empty if nothing is mapped yet.
fn ends(mapped: &[Spans]) -> Vec<Option<u64>> {
    let end = |span: &Option<Span>| span.as_ref().map(|span| span.address + span.bytes as u64);
    mapped.last().into_iter().flatten().map(end).collect()
}

/// Offers `own` and maps what the others offer, which must be as large. If `addresses` is not
/// empty, each rank's memory must be mapped at the one given for it.
fn share(
    group: &dyn Bootstrap,
    peers: &Peers,
    domains: &Partition,
    kind: Option<HandleKind>,
    own: Result<Span>,
    addresses: &[Option<u64>],
) -> Attempt<(Span, Spans)> {
    let offer = own.clone().and_then(|own| peers.describe(&own, kind)).map(Some);
    let expected = |rank: usize, theirs: Option<&Span>| {
        theirs.zip(own.as_ref().ok()).is_some_and(|(theirs, own)| {
            theirs.bytes == own.bytes
                && theirs.address.is_multiple_of(ALIGNMENT as u64)
                && addresses.get(rank).is_none_or(|&address| address == Some(theirs.address))
        })
    };
    let exchanged = peers.exchange(group, domains, offer, expected);
    match exchanged.inspect_err(|_| own.iter().for_each(|own| peers.abandon(domains, own)))? {
        Ok(spans) => Ok(Ok((own?, spans))),
        Err(failure) => Ok(Err(failure)),
    }
}

impl Drop for SymmetricHeap {
    fn drop(&mut self) {
        if let Some(own) = lock(&self.arena).first() {
            self.peers.abandon(&self.domains, own);
        }
    }
}

impl fmt::Debug for SymmetricHeap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SymmetricHeap")
            .field("id", &self.id())
            .field("rank", &self.rank())
            .field("location", self.location())
            .field("handle_kind", &self.kind)
            .field("bytes", &self.bytes)
            .field("bases", &self.bases)
            .finish_non_exhaustive()
    }
}
