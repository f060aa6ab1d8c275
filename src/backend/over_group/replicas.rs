//! The calls on replicas, where the backend sees only the ranks of this domain.

use super::OverGroup;
use crate::backend::executor::Executor;
use crate::error::Result;
use crate::kernel_args::{self, Call, Fault, Report};
use crate::protocol::status::StatusBuffer;

impl OverGroup {
    /// Takes a balancer's messages out of the rows that the first expert has received.
    pub(crate) fn uncount_rows(&mut self, rows: usize) {
        self.counters.rows_by_expert[0] -= rows as u64;
    }

    /// Runs the steps of a transfer to their end. It reports to `status` as [`Executor::run`] does.
    ///
    /// # Safety
    /// As for [`Executor::run`], for each step.
    pub(crate) unsafe fn transfer(
        &mut self,
        executor: &mut Executor,
        steps: impl Iterator<Item = Call>,
        status: &StatusBuffer,
    ) -> Result<()> {
        super::refuse_capture(executor)?;
        let members = self.domains.own();
        let rank = self.domains.forwarder(self.domains.rank).member as u32;
        for mut call in steps {
            (call.rank, call.ranks, call.replicas.header.rank) = (rank, members.len() as u32, rank);
            // SAFETY: passed on.
            unsafe { executor.run(&call, &self.status) }?;
        }
        executor.drain()?;
        if let Some(report) = self.status.read(kernel_args::SEVERITY_FATAL) {
            status.write(Report { epoch: self.calls + 1, ..renumbered(report, members) });
        }
        Ok(())
    }
}

/// The report with ranks of the buffer in place of positions among `members`.
fn renumbered(mut report: Report, members: &[usize]) -> Report {
    let rank_of = |member: usize| members.get(member).copied().unwrap_or(member);
    report.rank = rank_of(report.rank as usize) as u32;
    if report.fault == Fault::Mismatch {
        report.details[3] = rank_of(report.details[3] as usize) as i64;
    } else if report.fault == Fault::Timeout {
        let missing: Vec<_> = report.missing().map(rank_of).collect();
        report.details = Report::missing_as_details(&missing);
    }
    report
}
