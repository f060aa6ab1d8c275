//! The calls on replicas. Routing knows only physical experts, so none of this is in its way.

mod balance;
mod transfer;

use super::Buffer;
use super::checks::{has_dtype, has_shape};
use crate::api::config::within;
use crate::api::plan::PlanSpec;
use crate::api::view::{DType, View};
use crate::error::Result;
use crate::kernel_args::{self, Call, ReplicaArgs, ReplicaCall, ReplicaHeader, ReplicaStep};

impl Buffer {
    /// What all steps of a call have in common.
    fn replica_call(&self, which: ReplicaCall, experts: usize, physical: usize) -> Result<Call> {
        self.check_not_poisoned()?;
        within("the number of physical experts", physical, 1, PlanSpec::MAX_EXPERTS)?;
        let mut header = ReplicaHeader { rank: self.rank() as u32, ..Default::default() };
        header.set_field(kernel_args::REPLICA_CALL, which as u32);
        header.set_field(kernel_args::REPLICA_EXPERTS, experts as u32);
        header.set_field(kernel_args::REPLICA_PHYSICAL_EXPERTS, physical as u32);
        let members = self.domains.own().len() as u32;
        Ok(Call {
            replicas: ReplicaArgs { header, members, ..Default::default() },
            ..self.bare_call()
        })
    }

    fn check_mapping(&self, mapping: &View<'_>, spares: usize) -> Result<()> {
        has_dtype("the mapping", mapping, &[DType::I32])?;
        has_shape("the mapping", mapping, [self.domains.own().len(), spares])?;
        self.check_dense("the mapping", mapping)
    }
}

fn at_step(mut call: Call, step: ReplicaStep) -> Call {
    call.replicas.step = step;
    call
}
