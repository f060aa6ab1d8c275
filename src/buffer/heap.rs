//! The memory that peers can reach: the heap, registered ranges, and the window's state.

use std::mem::offset_of;

use super::Buffer;
use crate::api::view::View;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree, compare};
use crate::kernel_args;
use crate::memory::Registration;

/// Memory that [`Buffer::register`] has made visible to all ranks.
#[derive(Debug)]
#[must_use = "without it the memory stays registered until the buffer closes"]
pub struct Region {
    buffer: u64,
    index: usize,
}

impl Buffer {
    /// Adds memory for shared tensors. Existing ones stay where they are.
    ///
    /// As in all calls that change the buffer's memory, the group may lack ranks that are masked.
    /// Their memory is then unmapped, and they come back only as [newcomers](Self::join).
    pub fn grow_heap(&mut self, group: &dyn Bootstrap, extra_bytes: usize) -> Result<()> {
        let group = &self.quiesce(group)?;
        self.heap.grow(group, extra_bytes)
    }

    /// Gives back the added memory that no rank uses.
    pub fn shrink_heap(&mut self, group: &dyn Bootstrap) -> Result<()> {
        let group = &self.quiesce(group)?;
        self.heap.shrink(group)
    }

    /// Lets peers read and write rows in place in memory that the caller owns. Each rank gives
    /// its own range, which may be empty.
    ///
    /// # Safety
    /// The range must stay allocated until [`unregister`](Self::unregister) or
    /// [`close`](Self::close) has succeeded.
    pub unsafe fn register(
        &mut self,
        group: &dyn Bootstrap,
        address: u64,
        bytes: usize,
    ) -> Result<Region> {
        let group = &self.quiesce(group)?;
        // Region 0 is the heap.
        let mut indices = 1..kernel_args::MAX_REGIONS as usize;
        let index = indices.find(|index| !self.regions.contains_key(index)).ok_or_else(|| {
            Error::invalid(
                format!("{} ranges are registered already", self.regions.len()),
                "unregister one, or register fewer and larger ranges",
            )
        })?;
        // SAFETY: the caller keeps the range allocated.
        let registration = unsafe { Registration::new(group, &self.heap, address, bytes) }?;
        self.regions.insert(index, registration);
        let published = agree(group, "register memory", self.publish_region(index));
        published.inspect_err(|_| drop(self.regions.remove(&index)))?;
        Ok(Region { buffer: self.id, index })
    }

    /// All regions, in an order that is the same on every rank. A newcomer needs them to unregister.
    pub fn regions(&self) -> Vec<Region> {
        self.regions.keys().map(|&index| Region { buffer: self.id, index }).collect()
    }

    /// Makes registered memory ordinary again. Graphs that use it must not be replayed.
    pub fn unregister(&mut self, group: &dyn Bootstrap, region: Region) -> Result<()> {
        let name =
            if region.buffer == self.id { region.index.to_string() } else { "foreign".into() };
        let group = &self.quiesce(group)?;
        compare(group, "comparing regions", vec![("region", name)])?;
        let registration = (region.buffer == self.id).then(|| self.regions.remove(&region.index));
        registration.flatten().map_or_else(
            || {
                Err(Error::invalid(
                    "the region belongs to another buffer, or is gone",
                    "unregister it there, and once",
                ))
            },
            |registration| registration.close(group),
        )
    }

    /// Tells the backend where this process sees each rank's part of a region; 0 is the heap.
    pub(super) fn publish_region(&mut self, region: usize) -> Result<()> {
        let row = size_of::<[u64; kernel_args::MAX_RANKS as usize]>();
        let base = |rank| match self.regions.get(&region) {
            Some(registration) => registration.base(rank),
            None => self.heap.base(rank),
        };
        let bases = (0..self.ranks()).map(|rank| base(rank).unwrap_or(0)).collect();
        let bases = self.directory_row(bases);
        let offset = offset_of!(kernel_args::WindowState, directory.regions) + region * row;
        // SAFETY: a row of the directory holds an address for every rank.
        unsafe { self.write_state(offset, &bases) }
    }

    /// Orders addresses `by_rank` as the backend numbers the ranks. If the group carries the rows, the
    /// backend sees only this rank's domain.
    pub(super) fn directory_row(&self, by_rank: Vec<u64>) -> Vec<u64> {
        match self.is_over_group() {
            true => self.domains.own().iter().map(|&rank| by_rank[rank]).collect(),
            false => by_rank,
        }
    }

    /// Waits for this rank's calls first.
    ///
    /// # Safety
    /// The window's state must have such values at `offset`, which no peer is writing.
    pub(super) unsafe fn write_state<T: Copy>(
        &mut self,
        offset: usize,
        values: &[T],
    ) -> Result<()> {
        let to = self.window.address() + offset as u64;
        // SAFETY: the caller's contract.
        unsafe { self.executor.copy_now(to, values.as_ptr() as u64, size_of_val(values)) }
    }

    /// # Safety
    /// As for [`write_state`](Self::write_state).
    pub(super) unsafe fn read_state<T: Default>(&mut self, offset: usize) -> Result<T> {
        let (mut value, from) = (T::default(), self.window.address() + offset as u64);
        // SAFETY: the caller's contract, and the copy ends before this returns.
        unsafe { self.executor.copy_now(&raw mut value as u64, from, size_of::<T>()) }?;
        Ok(value)
    }

    /// How peers find `view`, or 0 if they cannot.
    pub(super) fn sym_offset(&self, view: &View<'_>) -> u64 {
        let (address, bytes) = (view.address, view.extent());
        let in_heap = self.heap.offset_of(address, bytes).map(|offset| (0, offset));
        let found = in_heap.or_else(|| {
            let mut regions = self.regions.iter();
            regions.find_map(|(&index, held)| Some((index as u64, held.offset_of(address, bytes)?)))
        });
        found
            .map_or(0, |(region, offset)| (region + 1) << kernel_args::REGION_SHIFT | offset as u64)
    }
}
