//! The steps of the calls on replicas, with the same results as the kernels of `csrc/replicas`.

mod balance;
mod planner;
mod transfer;

use super::comm::Comm;
use crate::kernel_args::{self, Fault, ReplicaHeader, ReplicaStep};
use crate::protocol::call_header::rank_digest;

/// # Safety
/// As for [`Host::run`](super::Host::run).
pub(super) unsafe fn run(comm: &Comm<'_>) {
    // SAFETY: passed on, and each takes the addresses of its own steps.
    unsafe {
        match comm.call.replicas.step {
            ReplicaStep::None => {}
            ReplicaStep::Count => balance::Step::new(comm).count(),
            ReplicaStep::Share => balance::Step::new(comm).share(),
            ReplicaStep::Rewrite => balance::Step::new(comm).rewrite(),
            ReplicaStep::Push
            | ReplicaStep::Unstage
            | ReplicaStep::Stage
            | ReplicaStep::Sum
            | ReplicaStep::End => transfer::Step::new(comm).run(),
        }
    }
}

/// This rank's header, for a call whose placement or mapping is `table`.
fn header_with_digest(comm: &Comm<'_>, table: &[i32]) -> ReplicaHeader {
    let digests = (0..)
        .zip(table)
        .map(|(index, &id)| rank_digest(rank_digest(rank_digest(index).wrapping_add_signed(id))));
    let mut header = comm.call.replicas.header;
    header.set_field(kernel_args::REPLICA_DIGEST, digests.fold(0, u32::wrapping_add));
    header
}

/// Whether the ranks agree on the call and its `table` is valid. If not, the reason is reported.
fn may_proceed(comm: &Comm<'_>, headers: &[ReplicaHeader], table: &[i32]) -> bool {
    for theirs in headers {
        let mut fields = (0..).zip(headers[0].fields.into_iter().zip(theirs.fields));
        if let Some((which, (expected, found))) = fields.find(|(_, (a, b))| a != b) {
            let details = [which, expected, found, headers[0].rank].map(i64::from);
            comm.check.report(Fault::Mismatch, theirs.rank as usize, details);
            return false;
        }
    }
    let experts = comm.call.replicas.header.field(kernel_args::REPLICA_EXPERTS) as i32;
    let bad = (0..).zip(table).find(|(_, id)| !(-1..experts).contains(id));
    if let Some((index, &id)) = bad {
        comm.check.report(Fault::BadPlacement, comm.me, [index, id, experts, 0].map(i64::from));
    }
    bad.is_none()
}
