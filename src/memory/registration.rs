//! Sharing memory that the ranks already own.

use uuid::Uuid;

use super::descriptor::Descriptor;
use super::exchange::{self, Spans};
use super::group_id::GroupId;
use super::segment::Span;
use super::{HandleKind, SymmetricHeap, classify, export, offset_within};
use crate::Result;
use crate::group::Bootstrap;

/// One range of the caller's memory on each rank, mapped by all ranks of its NVLink domain.
///
/// It never frees that memory, and does not depend on the heap once made. Dropping it is local.
#[derive(Debug)]
pub struct Registration {
    group_id: GroupId,
    /// This rank's address and bytes.
    range: (u64, usize),
    spans: Spans,
    own: Option<Span>,
    bases: Vec<Option<u64>>,
}

impl Registration {
    /// Shares `bytes` at `address` with the ranks that map this rank's `heap`. Collective.
    ///
    /// Sizes and kinds of memory may differ between ranks, and a size may be 0. Ranks that are
    /// threads of one process need no handle, so they can share ordinary host memory or that of
    /// the default pool. Between processes, those give [`crate::Error::NotShareable`].
    ///
    /// # Safety
    /// The range must be valid at the heap's location until the registration has gone on every
    /// rank, as it has when [`close`](Self::close) returns.
    pub unsafe fn new(
        group: &dyn Bootstrap,
        heap: &SymmetricHeap,
        address: u64,
        bytes: usize,
    ) -> Result<Self> {
        heap.check_group(group, "registering memory")?;
        let mut registration = Self::unmapped(GroupId::new(group)?, heap, (address, bytes));
        registration.remap(group, heap).map(|()| registration)
    }

    /// The part of a rank that is new to `heap` in the registration `id`. Its range is empty.
    pub(crate) fn joining(id: Uuid, heap: &SymmetricHeap) -> Self {
        Self::unmapped(GroupId::joining(id, heap.rank(), heap.ranks()), heap, (0, 0))
    }

    fn unmapped(group_id: GroupId, heap: &SymmetricHeap, range: (u64, usize)) -> Self {
        let (spans, bases) = (vec![None; heap.ranks()], vec![None; heap.ranks()]);
        Self { group_id, range, spans, own: None, bases }
    }

    /// Equal on all ranks of this registration, and on no other.
    pub(crate) fn id(&self) -> Uuid {
        self.group_id.id
    }

    /// Maps the ranges of the ranks that `heap` maps now. Collective.
    pub(crate) fn remap(&mut self, group: &dyn Bootstrap, heap: &SymmetricHeap) -> Result<()> {
        let (address, bytes) = self.range;
        let borrow = || classify::borrow(heap.location(), address, bytes);
        let own = (bytes > 0).then(|| self.own.clone().map_or_else(borrow, Ok)).transpose();
        let offer = own.clone().and_then(|own| own.map(|own| describe(heap, &own)).transpose());
        let spans = heap.peers.exchange(group, &heap.domains, offer, |_, _| true)??;
        let base = |(rank, span): (usize, &Option<Span>)| {
            heap.base(rank).map(|_| span.as_ref().map_or(0, |span| span.address))
        };
        self.bases = spans.iter().enumerate().map(base).collect();
        (self.spans, self.own) = (spans, own?);
        Ok(())
    }

    /// Unmaps another rank's range.
    pub(crate) fn forget(&mut self, rank: usize) {
        (self.spans[rank], self.bases[rank]) = (None, None);
    }

    /// Lets go of all ranges, so that the caller can give back the memory behind its own.
    pub(crate) fn suspend(&mut self) {
        (0..self.spans.len()).for_each(|rank| self.forget(rank));
        self.own = None;
    }

    /// Where this process sees the range of `rank`, or `None` if that is in another NVLink domain.
    /// An empty range is at 0.
    pub fn base(&self, rank: usize) -> Option<u64> {
        *self.bases.get(rank)?
    }

    /// The length of the range of `rank`, or `None` if that is in another NVLink domain.
    pub fn bytes(&self, rank: usize) -> Option<usize> {
        self.base(rank).map(|_| self.spans[rank].as_ref().map_or(0, |span| span.bytes))
    }

    /// The offset of a range, if it lies wholly within what this rank registered.
    pub fn offset_of(&self, address: u64, bytes: usize) -> Option<usize> {
        self.own.as_ref().and_then(|own| offset_within(own.address, own.bytes, address, bytes))
    }

    /// Waits for all ranks and unmaps their memory, after which each may free its own. Collective.
    pub fn close(self, group: &dyn Bootstrap) -> Result<()> {
        self.group_id.check(group, "closing a registration")?;
        exchange::release(group, self.spans, || self.own)
    }
}

/// Prefers the heap's kind, which is known to work, to others that would reach as far.
fn describe(heap: &SymmetricHeap, own: &Span) -> Result<Descriptor> {
    let SymmetricHeap { peers, domains, .. } = heap;
    if !peers.crosses_processes(domains) {
        return peers.describe(own, None);
    }
    let reaches = |&kind: &HandleKind| {
        let reach = peers.domains(kind);
        (0..heap.ranks()).all(|peer| heap.base(peer).is_none() || reach.joins(heap.rank(), peer))
    };
    let mut kinds: Vec<_> = HandleKind::ALL.into_iter().filter(reaches).collect();
    kinds.sort_by_key(|&kind| kind != heap.handle_kind());
    export::first_that_works(&export::permitted(own, &kinds)?, |kind| {
        peers.describe(own, Some(kind))
    })
}
