//! The memory that peers can reach: the heap, and registered ranges.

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
