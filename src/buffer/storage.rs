//! A buffer's tensors and plans.

use super::Buffer;
use super::checks::{ROW_ALIGNMENT, disjoint, has_dtype, has_shape, is_contiguous};
use crate::api::config::{Backend, within};
use crate::api::plan::{Plan, PlanSpec};
use crate::api::plan_layout::PlanLayout;
use crate::api::tensor::{Memory, Tensor, stored};
use crate::api::tracking::SliceUses;
use crate::api::view::{DType, Element, Owner, View, ViewMut};
use crate::error::{Error, Result};
use crate::kernel_args;
use crate::protocol::layout::PlanSizes;

impl Buffer {
    /// Allocates a `[rows, columns]` tensor of unspecified contents. Local.
    pub fn alloc(&mut self, shape: [usize; 2], dtype: DType, memory: Memory) -> Result<Tensor> {
        let bytes = shape[0].checked_mul(shape[1]).and_then(|n| n.checked_mul(dtype.size()));
        let bytes =
            bytes.filter(|&bytes| bytes < 1 << kernel_args::REGION_SHIFT).ok_or_else(|| {
                Error::invalid(format!("{shape:?} of {dtype} fits no memory"), "check the shape")
            })?;
        let (address, storage) = match memory {
            Memory::Ordinary => self.executor.alloc(bytes)?,
            // A freed range is safe to reuse at once: peers touch it only during this rank's calls.
            Memory::Shared => {
                self.roster.check_running()?;
                self.heap.alloc(bytes).map(|block| (block.address(), stored(block)))?
            }
        };
        let view = View::new(address, dtype, shape, self.backend(), Owner::Buffer(self.id));
        Ok(Tensor::new(view, storage))
    }

    /// Allocates a plan. Local.
    pub fn plan(&mut self, spec: PlanSpec) -> Result<Plan> {
        let sizes = self.plan_sizes(&spec)?;
        let memory = self.alloc([sizes.bytes(), 1], DType::U8, Memory::Ordinary)?;
        let plan = self.plan_in(&sizes, memory);
        // SAFETY: the summary, counts and offsets lie before the sources in the new allocation.
        unsafe {
            self.executor.zero(plan.raw.summary, (plan.raw.sources - plan.raw.summary) as usize)
        }?;
        Ok(plan)
    }

    /// The size of this rank's plans of a shape, and where their tables lie. Local.
    pub fn plan_layout(&self, spec: PlanSpec) -> Result<PlanLayout> {
        let sizes = self.plan_sizes(&spec)?;
        Ok(PlanLayout::of(&sizes.at(0), self.ranks(), sizes.bytes()))
    }

    /// Short for the `bytes` of [`plan_layout`](Self::plan_layout).
    pub fn plan_bytes(&self, spec: PlanSpec) -> Result<usize> {
        self.plan_layout(spec).map(|layout| layout.bytes)
    }

    /// A plan in the caller's memory. It touches no memory and makes no driver call, so it suits
    /// a framework's allocator and graph capture. Its tensors are undefined until it is routed.
    ///
    /// A plan's bytes hold no address. With `routed_tokens`, this takes up those of a plan that
    /// was routed with so many tokens, wherever they have been copied since.
    ///
    /// # Safety
    /// [`plan_bytes`](Self::plan_bytes) at `address` must be the backend's memory, and be left to
    /// the plan until its calls have finished on their stream. With `routed_tokens`, they must be
    /// those of a plan of the same `spec` that this buffer routed.
    pub unsafe fn plan_at(
        &self,
        spec: PlanSpec,
        address: u64,
        routed_tokens: Option<usize>,
    ) -> Result<Plan> {
        let sizes = self.plan_sizes(&spec)?;
        within("the routed token count", routed_tokens.unwrap_or(0), 0, sizes.max_tokens)?;
        if address == 0 || !address.is_multiple_of(ROW_ALIGNMENT as u64) {
            return Err(Error::invalid(
                format!("the plan starts at address {address:#x}"),
                format!("use memory that is aligned to {ROW_ALIGNMENT} bytes"),
            ));
        }
        let (shape, owner) = ([sizes.bytes(), 1], Owner::Buffer(self.id));
        let view = View::new(address, DType::U8, shape, self.backend(), owner);
        let plan = self.plan_in(&sizes, Tensor::new(view, stored(())));
        Ok(Plan { tokens: routed_tokens, ..plan })
    }

    fn plan_sizes(&self, spec: &PlanSpec) -> Result<PlanSizes> {
        PlanSizes::new(spec, &self.config, &self.layout, self.rank(), self.ranks())
    }

    fn plan_in(&self, sizes: &PlanSizes, memory: Tensor) -> Plan {
        let (raw, max_tokens) = (sizes.at(memory.view().address), sizes.max_tokens);
        Plan { memory, raw, ranks: self.ranks(), max_tokens, tokens: None }
    }

    /// Copies a contiguous tensor in stream order. If either side is host memory, it waits like
    /// [`synchronize`](Self::synchronize). Local.
    pub fn copy(&mut self, from: View<'_>, to: ViewMut<'_>) -> Result<()> {
        let (uses, to) = (SliceUses::of(&from).and(&to), to.0);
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
            let copy = || unsafe { self.executor.copy(to.address, from.address, from.extent()) };
            return uses.record_after(copy);
        }
        // SAFETY: as above, and the copy ends within the borrow of the host memory.
        unsafe { self.executor.copy_now(to.address, from.address, from.extent()) }?;
        self.poll()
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
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::group::{Bootstrap, ThreadGroup};
    use crate::{Config, PlanTable, Routing};

    /// The first `count` rows of a one-column table.
    fn column<T: Element>(plan: &[u128], table: PlanTable, count: usize) -> Vec<T> {
        assert_eq!(table.dtype, T::DTYPE);
        let elements: &[T] = bytemuck::cast_slice(plan);
        let from = &elements[table.offset / size_of::<T>()..];
        from.iter().step_by(table.row_stride).take(count).copied().collect()
    }

    fn rank(group: &dyn Bootstrap) -> Result<()> {
        let config = Config::builder(2, 8, 2).backend(Backend::Host).build()?;
        let (mut buffer, spec) = (Buffer::new(group, &config)?, PlanSpec::expert_major(4, 2));
        let mut first = vec![u128::MAX; buffer.plan_bytes(spec)? / 16];
        let address = first.as_mut_ptr() as u64;
        // SAFETY: the vector is long enough, and the two refused plans never exist.
        let mut plan = unsafe {
            assert!(buffer.plan_at(spec, address + 8, None).is_err());
            assert!(buffer.plan_at(spec, address, Some(3)).is_err());
            buffer.plan_at(spec, address, None)
        }?;
        let ids = [[1, 0, 3, -1], [2, 3, 2, 0]][group.rank()];
        buffer.route(&mut plan, Routing::new(View::from_slice(&ids, 2)?))?;

        let mut second = [&[0], &first[..]].concat();
        first.fill(0);
        // SAFETY: these are the bytes of the plan above.
        let plan = unsafe { buffer.plan_at(spec, second[1..].as_mut_ptr() as u64, Some(2)) }?;
        let (at, memory) = (buffer.plan_layout(spec)?, &second[1..]);
        let count = column::<i32>(memory, at.arrival_count, 1)[0] as usize;
        let bytes = [at.arrival_ranks, at.arrival_slots].map(|it| column::<u8>(memory, it, count));
        let words = [at.arrival_tokens, at.arrival_rows].map(|it| column::<i32>(memory, it, count));
        if group.rank() == 0 {
            assert_eq!(bytes, [[0, 0, 1], [0, 1, 1]]);
            assert_eq!(words, [[0, 0, 1], [2, 0, 1]]);
        } else {
            assert_eq!(bytes, [[0, 1, 1, 1], [0, 0, 1, 0]]);
            assert_eq!(words, [[1, 0, 0, 1], [2, 0, 3, 1]]);
        }

        let (rows, mut sums) = (vec![1.0_f32; 8 * count], vec![0.0_f32; 16]);
        buffer.combine(&plan, View::from_slice(&rows, 8)?, ViewMut::from_slice(&mut sums, 8)?)?;
        assert_eq!([sums[0], sums[8]], [[2.0, 1.0], [2.0, 2.0]][group.rank()]);
        buffer.close(group)
    }

    #[test]
    fn a_plan_in_the_callers_memory_can_be_moved_and_lists_its_arrivals() {
        std::thread::scope(|scope| {
            for group in ThreadGroup::create(2, Duration::from_secs(60)) {
                scope.spawn(move || rank(&group).unwrap());
            }
        });
    }
}
