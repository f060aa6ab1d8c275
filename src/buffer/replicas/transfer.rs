//! Copies weights to replicas, and sums their gradients: see `csrc/replicas/transfer.cu`.

use std::iter;

use super::at_step;
use crate::api::config::within;
use crate::api::plan::PlanSpec;
use crate::api::tracking::SliceUses;
use crate::api::view::{View, ViewMut};
use crate::buffer::Buffer;
use crate::buffer::calls::{bytes_of, scalar_of};
use crate::buffer::carrier::Carrier;
use crate::buffer::checks::{ROW_ALIGNMENT, disjoint, has_dtype, has_shape};
use crate::buffer::profiler::Range;
use crate::error::{Error, Result};
use crate::kernel_args::{self, Call, ReplicaCall, ReplicaStep, TransferArgs};
use crate::protocol::layout::LINE;

impl Buffer {
    /// Fills this rank's `spares`, `[spares, elements]`, from the `weights` of the experts' owners,
    /// `[own experts, elements]` of the same type. Call it once for each tensor of an expert.
    ///
    /// `mapping` is i32 `[ranks of this domain, spares]`, and equal on those ranks. It has the expert
    /// of each spare, counted from 0 within the domain, or -1 for a spare that is left alone. The
    /// call joins only those ranks. It stages the rows of ordinary `spares`, and writes shared ones
    /// in place. If it fails, it fills them with NaN.
    #[doc(alias = "lb_prefetch_weights")]
    pub fn copy_weights(
        &mut self,
        weights: View<'_>,
        spares: ViewMut<'_>,
        mapping: View<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::copy_weights");
        let (uses, spares) = (SliceUses::of(&weights).and(&spares).and(&mapping), spares.0);
        let mut call =
            self.transfer_call(ReplicaCall::CopyWeights, "the weights", weights, spares, mapping)?;
        disjoint(&[Some(spares)], &[Some(weights), Some(mapping)])?;
        call.nan_outputs[0] = bytes_of(&spares);
        uses.record_after(|| {
            self.submit_transfer(call, [ReplicaStep::Push, ReplicaStep::Unstage])
        })?;
        self.settle()
    }

    /// The backward pass of [`copy_weights`](Self::copy_weights): adds the gradients in all ranks'
    /// `spares` to the `gradients` of their experts' owners.
    ///
    /// A sum is taken in f32 and rounded once. It starts with the owner's gradient, and goes on in
    /// the order of the mapping. `spares` are not changed. If the call fails, it fills `gradients`
    /// with NaN.
    #[doc(alias = "lb_reduce_grads")]
    pub fn sum_gradients(
        &mut self,
        gradients: ViewMut<'_>,
        spares: View<'_>,
        mapping: View<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::sum_gradients");
        let (uses, own) = (SliceUses::of(&gradients).and(&spares).and(&mapping), gradients.0);
        let name = "the gradients";
        let mut call = self.transfer_call(ReplicaCall::SumGradients, name, own, spares, mapping)?;
        call.scalar = scalar_of(name, &own)?;
        disjoint(&[Some(own)], &[Some(spares), Some(mapping)])?;
        call.nan_outputs[0] = bytes_of(&own);
        uses.record_after(|| self.submit_transfer(call, [ReplicaStep::Stage, ReplicaStep::Sum]))?;
        self.settle()
    }

    fn transfer_call(
        &self,
        which: ReplicaCall,
        name: &str,
        own: View<'_>,
        spares: View<'_>,
        mapping: View<'_>,
    ) -> Result<Call> {
        self.check_dense(name, &own)?;
        within("the number of a rank's own experts", own.rows, 1, PlanSpec::MAX_EXPERTS)?;
        within("an expert's size in bytes", own.row_bytes(), 0, u32::MAX as usize)?;
        self.check_dense("the spares", &spares)?;
        has_dtype("the spares", &spares, &[own.dtype])?;
        has_shape("the spares", &spares, [spares.rows, own.columns])?;
        self.check_mapping(&mapping, spares.rows)?;

        let physical = mapping.rows.saturating_mul(own.rows.saturating_add(spares.rows));
        let mut call = self.replica_call(which, mapping.rows * own.rows, physical)?;
        let args = &mut call.replicas;
        args.header.set_field(kernel_args::REPLICA_DTYPE, own.dtype as u32);
        args.header.set_field(kernel_args::REPLICA_EXPERT_BYTES, own.row_bytes() as u32);
        if !spares.is_empty() && spares.address.is_multiple_of(ROW_ALIGNMENT as u64) {
            args.header.spares_sym_offset = self.sym_offset(&spares);
        }
        args.mapping = mapping.address;
        (args.own_experts, args.spares) = (own.rows as u32, spares.rows as u32);
        args.transfer = TransferArgs {
            own: own.address,
            spares: spares.address,
            cell_bytes: self.cell_bytes(spares.rows)? as u32,
            ..Default::default()
        };
        Ok(call)
    }

    /// What each of so many spares has of the staging ring. It is the same on all ranks.
    fn cell_bytes(&self, spares: usize) -> Result<usize> {
        let ring_bytes = self.mailboxes().map_or(self.layout.ring_bytes, |it| it.all_rings_bytes());
        match ring_bytes / spares.max(1) / LINE * LINE {
            0 => Err(Error::invalid(
                format!("the staging ring of {ring_bytes} bytes is too small for {spares} spares"),
                format!("raise ring_bytes to {} or more", spares * LINE),
            )),
            bytes => Ok(bytes),
        }
    }

    /// Submits both `steps` for each piece of the experts that fits the ring.
    fn submit_transfer(&mut self, call: Call, steps: [ReplicaStep; 2]) -> Result<()> {
        if !self.split_calls.are_all_finished() {
            return Err(Error::invalid(
                "this call needs the staging ring, but an earlier one is unfinished",
                "finish that first, or regroup to abandon it",
            ));
        }
        let expert_bytes = match call.replicas.spares {
            0 => 0,
            _ => call.replicas.header.field(kernel_args::REPLICA_EXPERT_BYTES),
        };
        let cell_bytes = call.replicas.transfer.cell_bytes;
        let pieces = (0..expert_bytes).step_by(cell_bytes as usize).flat_map(|start| {
            let mut piece = call;
            piece.replicas.transfer.start = start;
            piece.replicas.transfer.bytes = cell_bytes.min(expert_bytes - start);
            steps.map(|step| at_step(piece, step))
        });
        let mut calls = pieces.chain(iter::once(at_step(call, ReplicaStep::End)));
        let (executor, status) = (&mut self.executor, self.failures.status());
        // SAFETY: the call was built from checked views, whose contracts cover its run.
        unsafe {
            match &mut self.carrier {
                Some(Carrier::Group(over_group)) => over_group.transfer(executor, calls, status),
                Some(Carrier::Proxy(_)) | None => {
                    calls.try_for_each(|call| executor.run(&call, status))
                }
            }
        }
    }
}
