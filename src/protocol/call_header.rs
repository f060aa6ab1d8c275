//! Checks the call headers of all ranks on the host, as `csrc/comm/call_header.cuh` does on a GPU.
//! Every rank sees the same headers, and so takes the same action and makes the same report.

use super::status::StatusBuffer;
use crate::kernel_args::{self, Call, CallHeader, Fault, Operation, PlanSummary, Report};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Proceed,
    /// Nothing may move, but the call must still be closed.
    Skip,
    /// The ranks disagree, and each knows it: nobody closes the call.
    Poisoned,
}

/// Which ranks take part in a call.
pub(crate) struct Membership {
    /// `Control::generation`.
    pub(crate) generation: u32,
    /// The digest of the masked ranks.
    pub(crate) mask: u32,
    /// The ranks that are not masked.
    pub(crate) active: Vec<usize>,
}

impl Membership {
    pub(crate) fn new(generation: u32, ranks: usize, is_masked: impl Fn(usize) -> bool) -> Self {
        let (masked, active): (Vec<_>, _) = (0..ranks).partition(|&rank| is_masked(rank));
        let digests = masked.iter().map(|&rank| rank_digest(rank as u32));
        Self { generation, mask: digests.fold(0, u32::wrapping_add), active }
    }
}

/// As in `csrc/comm/window.cuh`.
pub(crate) fn rank_digest(rank: u32) -> u32 {
    let spread = rank.wrapping_add(1).wrapping_mul(kernel_args::DIGEST_FACTOR);
    (spread ^ spread >> 15).wrapping_mul(kernel_args::DIGEST_FACTOR)
}

/// One call, and what the ranks have said about it. It follows none of the call's addresses.
pub(crate) struct HeaderCheck<'a> {
    pub(crate) call: &'a Call,
    pub(crate) epoch: u64,
    pub(crate) membership: Membership,
    /// Empty until the ranks have exchanged them. A masked rank's is all zeros.
    pub(crate) headers: Vec<CallHeader>,
    status: &'a StatusBuffer,
}

impl<'a> HeaderCheck<'a> {
    pub(crate) fn new(
        call: &'a Call,
        status: &'a StatusBuffer,
        epoch: u64,
        membership: Membership,
    ) -> Self {
        Self { call, epoch, membership, headers: Vec::new(), status }
    }

    /// The header of a call on a routed plan.
    pub(crate) fn planned_header(&self, summary: &PlanSummary) -> CallHeader {
        let (mut header, Membership { generation, mask, .. }) =
            (self.call.header, &self.membership);
        header.set_field(kernel_args::FIELD_PLAN, summary.id);
        header.needed_rows = summary.rows;
        // A sum can do without a masked rank's addends, but nothing could fill that rank's rows.
        let sums = self.call.operation == Operation::Combine;
        let outdated = summary.generation != *generation || summary.mask != *mask && !sums;
        let stale = summary.id == 0 || summary.tokens != header.tokens || outdated;
        header.unrouted = (u32::from(stale) * kernel_args::UNROUTED_STALE)
            | (summary.overflow.min(1) * kernel_args::UNROUTED_OVERFLOW);
        header
    }

    /// What the call does next. Unless it proceeds, the reason is reported.
    pub(crate) fn action(&self) -> Action {
        if let Some((first, rank, field)) = self.first_disagreement() {
            let [expected, found] =
                [first, rank].map(|rank| self.headers[rank].fields[field].into());
            self.report(Fault::Mismatch, rank, [field as i64, expected, found, first as i64]);
            return Action::Poisoned;
        }
        let first_with =
            |cause| self.headers.iter().position(|theirs| theirs.unrouted & cause != 0);
        let stale = first_with(kernel_args::UNROUTED_STALE);
        if stale.is_none() && self.overflow() != 0 {
            return Action::Skip;
        }
        let Some(rank) = stale.or(first_with(kernel_args::UNROUTED_OVERFLOW)) else {
            return Action::Proceed;
        };
        self.report(Fault::Unrouted, rank, [0; 4]);
        Action::Skip
    }

    /// The lowest rank, the first that differs from it, and the field in which it does.
    fn first_disagreement(&self) -> Option<(usize, usize, usize)> {
        let first = *self.membership.active.first()?;
        self.membership.active.iter().find_map(|&rank| {
            let mut fields = self.headers[rank].fields.iter().zip(self.headers[first].fields);
            Some((first, rank, fields.position(|(&theirs, ours)| theirs != ours)?))
        })
    }

    /// The most rows that any rank lacks, which is reported unless it is 0.
    pub(super) fn overflow(&self) -> u32 {
        let lack = |theirs: &CallHeader| theirs.needed_rows.saturating_sub(theirs.capacity_rows);
        let worst = self.membership.active.iter().rev().map(|&rank| (rank, &self.headers[rank]));
        let worst = worst.max_by_key(|(_, theirs)| lack(theirs));
        let Some((rank, theirs)) = worst.filter(|(_, theirs)| lack(theirs) > 0) else { return 0 };
        let details = [theirs.needed_rows.into(), theirs.capacity_rows.into(), 0, 0];
        if self.call.speculative == 0 {
            self.report(Fault::Overflow, rank, details);
        }
        lack(theirs)
    }

    pub(crate) fn report_timeout(&self, missing: &[usize]) {
        let first = missing.first().copied().unwrap_or(0);
        self.report(Fault::Timeout, first, Report::missing_as_details(missing));
    }

    /// Reports a timeout of the ranks that stayed `silent` after the call was given up. If all have
    /// answered by then, it names the one that was `awaited`.
    pub(crate) fn report_silent(&self, silent: impl Iterator<Item = usize>, awaited: usize) {
        let silent: Vec<_> = silent.collect();
        self.report_timeout(&if silent.is_empty() { vec![awaited] } else { silent });
    }

    pub(crate) fn report(&self, fault: Fault, rank: usize, details: [i64; 4]) {
        let (epoch, operation, rank) = (self.epoch, self.call.operation, rank as u32);
        let report = Report { epoch, fault, operation, rank, details, ..Report::default() };
        self.status.write(Report { replica_call: self.call.replicas.header.call(), ..report });
    }
}
