//! A buffer's tensors, plans, heap and registered memory.

use std::mem::offset_of;

use super::Buffer;
use super::checks::{disjoint, has_dtype, has_shape, is_contiguous};
use crate::abi;
use crate::config::Backend;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree, compare};
use crate::layout::PlanLayout;
use crate::memory::Registration;
use crate::plan::{Plan, PlanSpec};
use crate::tensor::{Memory, Tensor, stored};
use crate::view::{DType, Element, Owner, View, ViewMut};

/// Memory that [`Buffer::register`] has made visible to all ranks.
#[derive(Debug)]
#[must_use = "without it the memory stays registered until the buffer closes"]
pub struct Region {
    buffer: u64,
    index: usize,
}

impl Buffer {
    /// Allocates a `[rows, columns]` tensor of unspecified contents. Local.
    pub fn alloc(&mut self, shape: [usize; 2], dtype: DType, memory: Memory) -> Result<Tensor> {
        let bytes = shape[0].checked_mul(shape[1]).and_then(|n| n.checked_mul(dtype.size()));
        let bytes = bytes.filter(|&bytes| bytes < 1 << abi::REGION_SHIFT).ok_or_else(|| {
            Error::invalid(format!("{shape:?} of {dtype} fits no memory"), "check the shape")
        })?;
        let (address, storage) = match memory {
            Memory::Ordinary => self.engine.alloc(bytes)?,
            // A freed range is safe to reuse at once: peers touch it only during this rank's calls.
            Memory::Shared => {
                self.heap.alloc(bytes).map(|block| (block.address(), stored(block)))?
            }
        };
        let view = View::new(address, dtype, shape, self.backend(), Owner::Buffer(self.id));
        Ok(Tensor::new(view, storage))
    }

    /// Allocates a plan. Local.
    pub fn plan(&mut self, spec: PlanSpec) -> Result<Plan> {
        let layout = PlanLayout::new(&spec, &self.config, &self.layout, self.rank(), self.ranks())?;
        let memory = self.alloc([layout.bytes(), 1], DType::U8, Memory::Ordinary)?;
        let raw = layout.at(memory.view().address);
        // SAFETY: the header, counts and offsets lie before the sources in the new allocation.
        unsafe { self.engine.zero(raw.header, (raw.sources - raw.header) as usize) }?;
        Ok(Plan { memory, raw, max_tokens: layout.max_tokens, tokens: None, partial: false })
    }

    /// Copies a contiguous tensor in stream order. If either side is host memory, it waits like
    /// [`synchronize`](Self::synchronize). Local.
    pub fn copy(&mut self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let to = to.0;
        has_dtype("the copy's target", &to, &[from.dtype])?;
        has_shape("the copy's target", &to, from.shape())?;
        disjoint(&[Some(to)], &[Some(from)])?;
        for (name, view) in [("the copy's source", &from), ("the copy's target", &to)] {
            is_contiguous(name, view)?;
            match view.backend {
                Backend::Host => self.check_owner(name, view)?,
                Backend::Cuda => self.check_usable(name, view)?,
            }
        }
        if from.backend == Backend::Cuda && to.backend == Backend::Cuda {
            // SAFETY: both views are contiguous, equally long and released in stream order.
            return unsafe { self.engine.copy(to.address, from.address, from.extent()) };
        }
        // SAFETY: as above, and the copy ends within the borrow of the host memory.
        unsafe { self.engine.copy_now(to.address, from.address, from.extent()) }?;
        self.take_report()
    }

    /// [`copy`](Self::copy) into a new vector.
    pub fn read<T: Element>(&mut self, from: View<'_>) -> Result<Vec<T>> {
        has_dtype("the tensor to read", &from, &[T::DTYPE])?;
        let count = from.rows.saturating_mul(from.columns);
        let mut elements = bytemuck::try_zeroed_vec::<T>(count).map_err(|()| {
            Error::invalid(format!("no host memory for {:?}", from.shape()), "read fewer rows")
        })?;
        let address = elements.as_mut_ptr() as u64;
        let to = View::new(address, T::DTYPE, from.shape(), Backend::Host, Owner::Caller);
        self.copy(from, ViewMut(to)).map(|()| elements)
    }

    /// Adds room for shared tensors. Existing ones stay where they are.
    pub fn grow_heap(&mut self, group: &dyn Bootstrap, extra_bytes: usize) -> Result<()> {
        self.quiesce(group)?;
        self.heap.grow(group, extra_bytes)
    }

    /// Gives back the added room that no rank uses.
    pub fn shrink_heap(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.quiesce(group)?;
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
        self.quiesce(group)?;
        let index = self.regions.iter().position(Option::is_none).ok_or_else(|| {
            Error::invalid(
                format!("{} ranges are registered already", self.regions.len()),
                "unregister one, or register fewer and larger ranges",
            )
        })?;
        // SAFETY: the caller keeps the range allocated.
        let registration = unsafe { Registration::new(group, &self.heap, address, bytes) }?;
        let bases = (0..self.ranks()).map(|rank| registration.base(rank).unwrap_or(0));
        agree(group, "register memory", self.publish_region(index + 1, bases.collect()))?;
        self.regions[index] = Some(registration);
        Ok(Region { buffer: self.id, index })
    }

    /// Makes registered memory ordinary again. Graphs that use it must not be replayed.
    pub fn unregister(&mut self, group: &dyn Bootstrap, region: Region) -> Result<()> {
        let name =
            if region.buffer == self.id { region.index.to_string() } else { "foreign".into() };
        self.quiesce(group)?;
        compare(group, vec![("region", name)])?;
        let registration = self.regions.get_mut(region.index).filter(|_| region.buffer == self.id);
        registration.and_then(Option::take).map_or_else(
            || Err(Error::invalid("the region belongs to another buffer", "unregister it there")),
            |registration| registration.close(group),
        )
    }

    /// Tells the backend where this process sees each rank's part of a region; 0 is the heap.
    pub(super) fn publish_region(&mut self, region: usize, bases: Vec<u64>) -> Result<()> {
        let row = size_of::<[u64; abi::MAX_RANKS as usize]>();
        self.publish(offset_of!(abi::WindowHeader, directory.regions) + region * row, &bases)
    }

    pub(super) fn publish(&mut self, offset: usize, addresses: &[u64]) -> Result<()> {
        let to = self.window.address() + offset as u64;
        // SAFETY: a row of the directory holds an address for every rank.
        unsafe { self.engine.copy_now(to, addresses.as_ptr() as u64, size_of_val(addresses)) }
    }

    /// How peers find `view`, or 0 if they cannot.
    pub(super) fn place(&self, view: &View<'_>) -> u64 {
        let (address, bytes) = (view.address, view.extent());
        let in_heap = self.heap.offset_of(address, bytes).map(|offset| (0, offset));
        let found = in_heap.or_else(|| {
            let mut regions = self.regions.iter().zip(1_u64..);
            regions.find_map(|(held, region)| {
                Some((region, held.as_ref()?.offset_of(address, bytes)?))
            })
        });
        found.map_or(0, |(region, offset)| (region + 1) << abi::REGION_SHIFT | offset as u64)
    }

    /// Waits until no rank has a call in flight.
    pub(super) fn quiesce(&mut self, group: &dyn Bootstrap) -> Result<()> {
        agree(group, "finish earlier calls", self.engine.drain())
    }
}
