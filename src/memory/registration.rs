//! Sharing memory that the ranks already own.

use super::descriptor::Descriptor;
use super::exchange::{self, Views};
use super::segment::View;
use super::{HandleKind, SymmetricHeap, classify, export, offset_within};
use crate::Result;
use crate::group::{Bootstrap, agree};

/// One range of the caller's memory on each rank, mapped by all ranks of its memory domain.
///
/// It never frees that memory, and does not depend on the heap once made. Dropping it is local.
#[derive(Debug)]
pub struct Registration {
    views: Views,
    own: Option<View>,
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
        let own = heap.roster.check(group).and_then(|()| {
            (bytes > 0).then(|| classify::borrow(heap.location(), address, bytes)).transpose()
        });
        let offer = own.clone().and_then(|own| own.map(|own| describe(heap, &own)).transpose());
        let views = heap.roster.swap(group, &heap.domains, offer)??;
        let base = |(rank, view): (usize, &Option<View>)| {
            heap.base(rank).map(|_| view.as_ref().map_or(0, |view| view.address))
        };
        Ok(Self { bases: views.iter().enumerate().map(base).collect(), views, own: own? })
    }

    /// Where this process sees the range of `rank`, or `None` if that is in another memory domain.
    /// An empty range is at 0.
    pub fn base(&self, rank: usize) -> Option<u64> {
        *self.bases.get(rank)?
    }

    /// The length of the range of `rank`, or `None` if that is in another memory domain.
    pub fn bytes(&self, rank: usize) -> Option<usize> {
        self.base(rank).map(|_| self.views[rank].as_ref().map_or(0, |view| view.bytes))
    }

    /// The offset of a range, if it lies wholly within what this rank registered.
    pub fn offset_of(&self, address: u64, bytes: usize) -> Option<usize> {
        self.own.as_ref().and_then(|own| offset_within(own.address, own.bytes, address, bytes))
    }

    /// Waits for all ranks and unmaps their memory, after which each may free its own. Collective.
    pub fn close(self, group: &dyn Bootstrap) -> Result<()> {
        agree(group, "closing a registration", Ok(()))?;
        exchange::release(group, self.views, self.own)
    }
}

/// Prefers the heap's kind, which is known to work, to others that would reach as far.
fn describe(heap: &SymmetricHeap, own: &View) -> Result<Descriptor> {
    let SymmetricHeap { roster, domains, .. } = heap;
    if !roster.crosses_processes(domains) {
        return roster.describe(own, None);
    }
    let reaches = |&kind: &HandleKind| {
        let reach = roster.domains(kind);
        (0..heap.size()).all(|peer| heap.base(peer).is_none() || reach.joins(heap.rank(), peer))
    };
    let mut kinds: Vec<_> = HandleKind::ALL.into_iter().filter(reaches).collect();
    kinds.sort_by_key(|&kind| kind != heap.handle_kind());
    export::first_that_works(&export::permitted(own, &kinds)?, |kind| {
        roster.describe(own, Some(kind))
    })
}
