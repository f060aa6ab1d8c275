//! Handing out blocks of a rank's own heap.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use super::segment::Span;
use crate::error::lock;
use crate::{Error, Result};

/// Every block starts at a multiple of this.
pub(crate) const ALIGNMENT: usize = 512;

/// A rank's own memory, and which of it is in use.
#[derive(Default)]
pub(super) struct Arena {
    /// In address order, one for the first mapping and one for each growth.
    parts: Vec<Span>,
    /// The start and end of each free range. No two are adjacent.
    free: BTreeMap<usize, usize>,
    bytes: usize,
}

impl Arena {
    pub(super) fn push(&mut self, part: Span) {
        let start = self.bytes;
        self.bytes += part.bytes;
        self.parts.push(part);
        self.give_back(start, self.bytes);
    }

    pub(super) fn first(&self) -> Option<&Span> {
        self.parts.first()
    }

    /// Their memory may be replaced by other memory of the same extents.
    pub(super) fn parts(&mut self) -> &mut Vec<Span> {
        &mut self.parts
    }

    /// The bytes of all blocks, each rounded up to [`ALIGNMENT`].
    pub(super) fn used_bytes(&self) -> usize {
        self.bytes - self.free.iter().map(|(start, end)| end - start).sum::<usize>()
    }

    /// How many leading parts it takes to hold all blocks in use. At least one.
    pub(super) fn parts_in_use(&self) -> usize {
        let used = self.free_tail();
        self.parts
            .iter()
            .filter(|part| part.address - self.parts[0].address < used as u64)
            .count()
            .max(1)
    }

    /// Removes the parts after the first `keep`, which is at least [`Self::parts_in_use`].
    pub(super) fn truncate(&mut self, keep: usize) -> Vec<Span> {
        let tail = self.free_tail();
        let removed = self.parts.split_off(keep.min(self.parts.len()));
        self.bytes -= removed.iter().map(|part| part.bytes).sum::<usize>();
        self.free.remove(&tail);
        self.give_back(tail, self.bytes);
        removed
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where the free range at the end of the heap starts.
    fn free_tail(&self) -> usize {
        match self.free.last_key_value() {
            Some((&start, &end)) if end == self.bytes => start,
            _ => self.bytes,
        }
    }

    /// First fit keeps blocks low, so that the heap can shrink.
    fn take(&mut self, requested: usize) -> Result<(usize, usize)> {
        let needed = requested.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        if needed == 0 {
            return Ok((0, 0));
        }
        let Some((&start, &end)) = self.free.iter().find(|&(start, end)| end - start >= needed)
        else {
            let largest_free = self.free.iter().map(|(start, end)| end - start).max().unwrap_or(0);
            return Err(Error::HeapFull { requested, largest_free, bytes: self.bytes });
        };
        self.free.remove(&start);
        self.give_back(start + needed, end);
        Ok((start, start + needed))
    }

    fn give_back(&mut self, start: usize, end: usize) {
        if start == end {
            return;
        }
        let end = self.free.remove(&end).unwrap_or(end);
        match self.free.range_mut(..start).next_back() {
            Some((_, before)) if *before == start => *before = end,
            _ => drop(self.free.insert(start, end)),
        }
    }
}

/// A range of this rank's [`SymmetricHeap`](super::SymmetricHeap), given back on drop.
///
/// It keeps this rank's memory mapped even after the heap is closed. Finish all work that uses it,
/// on every rank, before dropping it.
pub struct HeapBlock {
    arena: Arc<Mutex<Arena>>,
    base: u64,
    offset: usize,
    end: usize,
    bytes: usize,
}

impl HeapBlock {
    pub(super) fn take(arena: &Arc<Mutex<Arena>>, base: u64, bytes: usize) -> Result<Self> {
        let (offset, end) = lock(arena).take(bytes)?;
        Ok(Self { arena: arena.clone(), base, offset, end, bytes })
    }

    /// Where it starts in this process. A multiple of 512.
    pub fn address(&self) -> u64 {
        self.base + self.offset as u64
    }

    /// Where it starts in the heap. A peer finds it at this offset from this rank's base.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The size that was asked for. A block of no bytes takes no space.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for HeapBlock {
    fn drop(&mut self) {
        lock(&self.arena).give_back(self.offset, self.end);
    }
}

impl fmt::Debug for HeapBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HeapBlock({} bytes at offset {})", self.bytes, self.offset)
    }
}
