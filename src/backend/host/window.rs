//! The state at the start of a window, and the one timed wait.

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::{Duration, Instant};

use super::tensors::Tensors;
use crate::kernel_args::{self, WindowState};
use crate::protocol::call_header::{HeaderCheck, Membership};
use crate::protocol::status::StatusBuffer;

/// Waits shorter than this yield the core rather than sleep.
const EAGER_WAIT: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);
pub(super) const MASKED_BIT: u64 = 1 << kernel_args::MASKED_SHIFT;

pub(super) const ENTERED_EPOCH: usize = offset_of!(WindowState, signals.entered_epoch);
pub(super) const TIMED_OUT_RANK: usize = offset_of!(WindowState, signals.timed_out_rank);
pub(super) const COMPLETED_CALLS: usize = offset_of!(WindowState, control.completed_calls);
pub(super) const REMOTE_BYTES: usize = offset_of!(WindowState, counters.remote_bytes);
pub(super) const NETWORK_BYTES: usize = offset_of!(WindowState, counters.network_bytes);
pub(super) const WAITED_NS: usize = offset_of!(WindowState, counters.waited_ns);
pub(super) const EXPERT_ROWS: usize = offset_of!(WindowState, counters.expert_rows);
const GENERATION: usize = offset_of!(WindowState, control.generation);
const MASKED: usize = offset_of!(WindowState, control.masked);

impl<'a> Tensors<'a> {
    /// An element of the array at `offset` in the window of `rank`.
    pub(super) fn word(&self, rank: usize, offset: usize, index: usize) -> &'a AtomicU64 {
        self.window_of(rank).at::<u64>(offset).atomic(index)
    }

    /// The same in this rank's window.
    pub(super) fn own_word(&self, offset: usize, index: usize) -> &'a AtomicU64 {
        self.window.at::<u64>(offset).atomic(index)
    }

    /// For the call that is about to run, among the ranks that are not masked now.
    pub(super) fn header_check(&self, status: &'a StatusBuffer) -> HeaderCheck<'a> {
        let (generation, ranks) = (self.window.at(GENERATION).get(0), self.call.ranks as usize);
        let membership = Membership::new(generation, ranks, |rank| self.is_masked(rank));
        let epoch = self.own_word(COMPLETED_CALLS, 0).load(Relaxed) + 1;
        HeaderCheck::new(self.call, status, epoch, membership)
    }

    pub(super) fn is_masked(&self, rank: usize) -> bool {
        self.window.at::<u32>(MASKED).get(rank) != 0
    }

    pub(super) fn mask(&self, rank: usize) {
        self.window.at(MASKED).set(rank, 1_u32);
    }

    pub(super) fn is_masked_by_peers(&self) -> bool {
        self.own_word(ENTERED_EPOCH, 0).load(Relaxed) & MASKED_BIT != 0
    }

    /// Counts the rows of a plan that has just been routed.
    pub(super) fn count_rows(&self) {
        for (expert, rows) in self.plan.expert_counts.iter().enumerate() {
            self.own_word(EXPERT_ROWS, expert).fetch_add(rows.into(), Relaxed);
        }
    }
}

/// Flags may wrap around.
pub(super) fn has_reached(flag: &AtomicU64, value: u64) -> bool {
    flag.load(Acquire).wrapping_sub(value) < kernel_args::FLAG_LEAD.into()
}

pub(super) fn wait_until(deadline: Instant, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    loop {
        // Read the clock first: a thread that was descheduled must look once more.
        let now = Instant::now();
        if done() {
            return true;
        } else if now > deadline {
            return false;
        } else if now - start < EAGER_WAIT {
            std::thread::yield_now();
        } else {
            std::thread::sleep(NAP);
        }
    }
}
