//! Waiting across NVLink domains, giving up, and masking the ranks that stay away.

use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::context::Context;
use crate::backend::host::window::{ENTERED_EPOCH, MASKED_BIT, has_reached, wait_until};
use crate::kernel_args::{
    self, COUNTER_ENTERED, COUNTER_GAVE_UP, COUNTER_MASKED, Counter, Entered, Fault, InternodeState,
};
use crate::network::Write;
use crate::protocol::interrupt::Interrupt;

/// A wait looks this often for signs that the call cannot succeed.
pub(super) const SLICE: Duration = Duration::from_millis(20);
/// Twice the kernels', since ranks and proxies may have to wait for a core.
const GRACE: Duration = Duration::from_nanos(2 * kernel_args::GRACE_NS as u64);
const GAVE_UP: usize = offset_of!(InternodeState, gave_up);
const ENTERED: usize = offset_of!(InternodeState, entered);

/// The call cannot succeed because of this rank, which may itself only have been waiting.
pub(super) struct Lost(pub(super) usize);

pub(super) type Outcome<T = ()> = Result<T, Lost>;

impl Context<'_> {
    pub(super) fn timeout(&self) -> Duration {
        Duration::from_nanos(self.call.timeout_ns)
    }

    /// Says whether `is_done` held in time, after which it is not called again.
    pub(super) fn wait(
        &self,
        timeout: Duration,
        mut is_done: impl FnMut() -> bool,
    ) -> Outcome<bool> {
        let deadline = Instant::now() + timeout;
        let mut poller = self.host.interrupt.as_ref().map(Interrupt::poller);
        while !wait_until(deadline.min(Instant::now() + SLICE), &mut is_done) {
            if poller.as_mut().is_some_and(|poll| poll()) || self.is_poisoned() {
                return Err(Lost(self.me));
            }
            if let Some(rank) = self.active().find(|&rank| self.has_given_up(rank)) {
                return Err(Lost(rank));
            }
            if Instant::now() > deadline {
                return Ok(is_done());
            }
        }
        Ok(true)
    }

    /// The same with the call's timeout, after which it blames `rank`.
    pub(super) fn wait_for(&self, rank: usize, is_done: impl FnMut() -> bool) -> Outcome {
        self.wait(self.timeout(), is_done)?.then_some(()).ok_or(Lost(rank))
    }

    /// Poisons the buffer. What a masked rank finds wrong may only be a later call's message.
    pub(super) fn fail(&self, fault: Fault, rank: usize, details: [i64; 4]) -> Lost {
        if !self.is_poisoned() {
            self.check.report(fault, rank, details);
        }
        Lost(rank)
    }

    /// Whether this rank makes no more calls, which is reported if its peers have masked it.
    pub(super) fn is_poisoned(&self) -> bool {
        if self.is_masked_by_peers() {
            self.check.report(Fault::Masked, self.me, [0; 4]);
        }
        self.status.is_poisoned()
    }

    /// Tells all ranks, which then fail too and say the same. A rank that stays silent is missing. A
    /// masked rank says nothing: the others carry on without it.
    pub(super) fn give_up(&self, Lost(blamed): Lost) {
        if self.is_masked_by_peers() {
            return;
        }
        for rank in self.active() {
            match self.is_mapped(rank) {
                true => self.state(rank, GAVE_UP, self.me).store(1, Relaxed),
                false => self.link.notify(rank, COUNTER_GAVE_UP),
            }
        }
        let silent = || self.active().filter(|&rank| !self.has_given_up(rank));
        wait_until(Instant::now() + GRACE, || self.is_poisoned() || silent().next().is_none());
        if !self.is_poisoned() {
            self.check.report_silent(silent(), blamed);
        }
    }

    fn has_given_up(&self, rank: usize) -> bool {
        match self.is_mapped(rank) {
            true => self.state(self.me, GAVE_UP, rank).load(Relaxed) != 0,
            false => self.has_notified(rank, COUNTER_GAVE_UP),
        }
    }

    fn is_masked_by_peers(&self) -> bool {
        self.own.is_masked_by_peers()
            || self.active().any(|rank| self.has_notified(rank, COUNTER_MASKED))
    }

    fn has_notified(&self, rank: usize, counter: Counter) -> bool {
        self.link.port.arrivals(rank, counter as usize) != 0
    }

    /// Tells all ranks that this one has begun the call.
    pub(super) fn announce_entry(&self) {
        let (epoch, bytes) = (self.check.epoch, size_of::<Entered>());
        let (counter, own) = (COUNTER_ENTERED as usize, self.me * bytes);
        self.region.at(own).set(0, epoch);
        for peer in self.active() {
            match self.is_mapped(peer) {
                true => self.state(peer, ENTERED, self.me).store(epoch, Release),
                false => {
                    self.link.port.post(Write { peer, counter, source: own, target: own, bytes })
                }
            }
        }
    }

    pub(super) fn has_entered(&self, rank: usize) -> bool {
        let epoch = match self.is_mapped(rank) {
            true => self.state(self.me, ENTERED, rank),
            false => self.region.at::<u64>(rank * size_of::<Entered>()).atomic(0),
        };
        has_reached(epoch, self.check.epoch)
    }

    /// Masks a rank, and tells it.
    pub(super) fn mask(&mut self, rank: usize) {
        match self.is_mapped(rank) {
            true => self.own.word(rank, ENTERED_EPOCH, 0).store(MASKED_BIT, Relaxed),
            false => self.link.notify(rank, COUNTER_MASKED),
        }
        self.own.mask(rank);
        self.check = self.own.header_check(self.status);
    }
}
