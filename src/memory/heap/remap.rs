//! Changing the memory behind a heap: that of a rank which is replaced, or all of it for a while.
//!
//! This rank's own addresses never change. Those of its peers may, so only a buffer does this, whose
//! kernels look them up in each call.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{SymmetricHeap, addresses, ends, share};
use crate::error::lock;
use crate::group::Bootstrap;
use crate::memory::allocation::Allocator;
use crate::memory::arena::Arena;
use crate::memory::cache::Shared;
use crate::memory::group_id::GroupId;
use crate::memory::peers::{Peer, Peers};
use crate::memory::segment::{Extent, Holding, Space, Span};
use crate::memory::topology::{Partition, limit_of};
use crate::memory::{HandleKind, Location};
use crate::{Error, Result};

/// All that the ranks of a heap have in common.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct HeapShape {
    pub id: Uuid,
    pub node_size: usize,
    kind: String,
    domains: Vec<usize>,
    granularity: Option<usize>,
    /// The bytes of the first mapping and of each growth, and of the addresses that they lie in.
    parts: Vec<usize>,
    capacity: usize,
}

/// What is left of a rank's own memory while it has none.
pub(super) struct Suspended {
    _space: Shared<Space>,
    extents: Vec<Extent>,
}

impl SymmetricHeap {
    pub(crate) fn shape(&self) -> HeapShape {
        let (parts, capacity) = match self.granularity {
            Some(_) => {
                let extents = self.extents();
                (extents.iter().map(|it| it.bytes).collect(), extents[0].capacity)
            }
            None => (vec![self.bytes], self.bytes),
        };
        HeapShape {
            id: self.id(),
            node_size: self.peers.node_size,
            kind: self.kind.to_string(),
            domains: self.domains.0.clone(),
            granularity: self.granularity,
            parts,
            capacity,
        }
    }

    /// Allocates the memory of a `rank` that is new to a heap, and maps no peer's. Local.
    pub(crate) fn joining(
        shape: &HeapShape,
        rank: usize,
        location: &Location,
        timeout: Duration,
    ) -> Result<Self> {
        let (ranks, kind) = (shape.domains.len(), shape.kind.parse()?);
        let mut extent = Extent::first(0, shape.capacity);
        let next = |&bytes: &usize| {
            extent = Extent { offset: extent.end(), bytes, ..extent };
            extent
        };
        let mut arena = Arena::default();
        allocate(location, kind, shape.parts.iter().map(next))?
            .into_iter()
            .for_each(|it| arena.push(it));
        let peers = Peers {
            group_id: GroupId::joining(shape.id, rank, ranks),
            rank,
            ranks: vec![Peer::new(location, false)?; ranks],
            location: location.clone(),
            node_size: shape.node_size,
            timeout,
        };
        Ok(Self {
            peers,
            domains: Partition(shape.domains.clone()),
            kind,
            bases: vec![None; ranks],
            base: arena.first().ok_or_else(Error::corrupt_descriptor)?.address,
            bytes: arena.bytes(),
            granularity: shape.granularity,
            mapped: Vec::new(),
            arena: Arc::new(Mutex::new(arena)),
            warnings: Vec::new(),
            suspended: None,
        })
    }

    /// Maps the memory that the present ranks have now, and no other. Collective.
    ///
    /// What was mapped already stays where it is. After a failure the mappings are as they were.
    pub(crate) fn remap(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.peers.ranks = Peer::all(group, self.location())?;
        self.check_reach(group)?;
        let (parts, mut mapped) = (lock(&self.arena).parts().clone(), Vec::new());
        for own in parts {
            let (kind, ends) = (Some(self.kind), ends(&mapped));
            mapped.push(share(group, &self.peers, &self.domains, kind, Ok(own), &ends)??.1);
        }
        (self.bases, self.mapped) = (addresses(&mapped[0]), mapped);
        Ok(())
    }

    /// Its inputs are equal on all ranks, so it fails on all of them or on none.
    fn check_reach(&self, group: &dyn Bootstrap) -> Result<()> {
        let present = || (0..self.ranks()).filter(|&rank| group.is_present(rank));
        let reach = self.peers.domains(self.kind);
        let mut pairs = present().flat_map(|a| present().map(move |b| (a, b)));
        let Some((a, b)) = pairs.find(|&(a, b)| self.domains.joins(a, b) && !reach.joins(a, b))
        else {
            return Ok(());
        };
        Err(Error::invalid(
            format!(
                "{} and {} are of one NVLink domain, but its {} handles stay within {}",
                self.peers.name(a),
                self.peers.name(b),
                self.kind,
                limit_of(self.kind)
            ),
            "start a new rank beside the others of its domain",
        ))
    }

    /// Unmaps another rank's memory. If that rank `may_be_alive`, it may still map this one's.
    pub(crate) fn forget(&mut self, rank: usize, may_be_alive: bool) {
        if self.bases[rank].take().is_some() && may_be_alive {
            lock(&self.arena).first().iter().for_each(|own| self.peers.abandon(&self.domains, own));
        }
        self.mapped.iter_mut().for_each(|spans| spans[rank] = None);
    }

    /// The bytes that its blocks take.
    pub(crate) fn used_bytes(&self) -> usize {
        lock(&self.arena).used_bytes()
    }

    /// Makes this rank's addresses outlive its memory, as [`suspend`](Self::suspend) needs.
    pub(crate) fn keep_addresses(&mut self) -> Result<()> {
        if self.granularity.is_none() {
            return Err(Error::invalid(
                "memory on legacy handles, or the caller's, cannot be given back under its addresses",
                "use fd or fabric handles, and let the buffer allocate its heap",
            ));
        }
        let (extents, own) = (self.extents(), Holding::own(self.location())?);
        let _space = Space::reserve(self.location(), own, extents[0])?;
        self.suspended = Some(Suspended { _space, extents });
        Ok(())
    }

    /// Gives back this rank's memory and unmaps all other, but keeps its addresses and its blocks.
    /// Local. No rank may be using the heap.
    pub(crate) fn suspend(&mut self) {
        self.bases.fill(None);
        self.mapped.clear();
        lock(&self.arena).parts().clear();
    }

    /// Maps new memory at this rank's own addresses. Local; [`remap`](Self::remap) shares it.
    pub(crate) fn resume(&mut self) -> Result<()> {
        let parts = allocate(self.location(), self.kind, self.extents())?;
        *lock(&self.arena).parts() = parts;
        Ok(())
    }

    /// Those of a heap that can grow.
    fn extents(&self) -> Vec<Extent> {
        let mut arena = lock(&self.arena);
        match &self.suspended {
            Some(suspended) if arena.parts().is_empty() => suspended.extents.clone(),
            _ => arena.parts().iter().map(|part| part.first().id.extent).collect(),
        }
    }
}

fn allocate(
    location: &Location,
    kind: HandleKind,
    extents: impl IntoIterator<Item = Extent>,
) -> Result<Vec<Span>> {
    extents.into_iter().map(|extent| Allocator::new(location, kind).allocate(extent)).collect()
}
