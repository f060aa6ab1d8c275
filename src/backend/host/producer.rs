//! The wait for rows that another thread is still writing, as in `csrc/comm/producer.cuh`.

use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use super::tensors::Tensors;
use super::window::wait_until;
use crate::kernel_args::Fault;
use crate::protocol::interrupt::Interrupt;
use crate::protocol::status::StatusBuffer;

/// Waits for all rows of a combine, and poisons the buffer if one does not come.
pub(super) fn await_rows(own: &Tensors<'_>, status: &StatusBuffer, interrupt: Option<&Interrupt>) {
    let (call, summary) = (own.call, own.plan.summary.get(0));
    if summary.id == 0 || summary.overflow != 0 {
        return;
    }
    let deadline = Instant::now() + Duration::from_nanos(call.timeout_ns);
    let mut poller = interrupt.map(Interrupt::poller);
    let entries = own.plan.sources.get(call.ranks as usize).first_entry as usize;
    let rows = own.plan.entries.iter().take(entries).map(|entry| entry.row);
    for row in rows.filter(|&row| row < call.header.capacity_rows) {
        let (index, threshold) = (call.row_counters.of_row(row), call.row_counters.threshold);
        let is_produced = || own.row_counters.atomic(index as usize).load(Acquire) >= threshold;
        wait_until(deadline, || is_produced() || poller.as_mut().is_some_and(|poll| poll()));
        if !is_produced() {
            let details = [index.into(), threshold.into(), 0, 0];
            return own.header_check(status).report(Fault::Unproduced, call.rank as usize, details);
        }
    }
}
