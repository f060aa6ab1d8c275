//! How a call opens: each rank sends its header and its counts, and waits for those of all others.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::context::{Context, Inlet};
use super::wait::{Lost, Outcome, SLICE};
use crate::backend::host::window::{WAITED_NS, has_reached};
use crate::kernel_args::{self, CallHeader, Fault, InternodeState, Opening};
use crate::protocol::call_header::Action;
use crate::protocol::layout::bins;

const LAST_WAIT_NS: usize = offset_of!(InternodeState, last_wait_ns);

impl Context<'_> {
    /// Writes the opening into the mailbox for every domain. It travels with the first request.
    pub(super) fn send_opening(&mut self) {
        let (mut header, counts) = match self.call.routes() {
            true => (self.call.header, self.router.count(&self.check)),
            false => (self.check.planned_header(&self.own.plan.summary.get(0)), Vec::new()),
        };
        header.set_field(kernel_args::FIELD_MASK, self.check.membership.mask);
        self.is_ready = header.unrouted == 0 && header.needed_rows <= header.capacity_rows;
        self.outlets = self.find_outlets();

        let last_wait = self.state(self.me, LAST_WAIT_NS, 0).load(Relaxed);
        for mailbox in (0..self.outlets.len()).map(|domain| self.own_mailbox(domain)) {
            mailbox.at(offset_of!(Opening, header)).set(0, header);
            mailbox.at(offset_of!(Opening, last_wait_ns)).set(0, last_wait);
            mailbox.at(offset_of!(Opening, in_rank_order)).set(0, self.call.in_rank_order);
            mailbox.at(size_of::<Opening>()).row(0, counts.len()).write(&counts);
        }
    }

    /// Waits for all openings, checks them, and lays out the rows if the call routes.
    pub(super) fn open(&mut self) -> Outcome<Action> {
        let start = Instant::now();
        self.wait_for_openings()?;
        self.read_openings(start.elapsed());
        // A rank that was masked meanwhile may have read the openings of a later call.
        let action = if self.is_poisoned() { Action::Poisoned } else { self.check.action() };
        if action == Action::Poisoned {
            return Ok(action);
        }
        let max_tokens = self.link.mailboxes.max_tokens;
        if let Some(rank) = self.check.headers.iter().position(|it| it.tokens as usize > max_tokens)
        {
            return Err(self.fail(Fault::Malformed, rank, [0; 4]));
        }
        if action == Action::Proceed && self.call.routes() { self.lay_out() } else { Ok(action) }
    }

    /// With `masks_missing`, a rank first waits briefly, and then announces that it has begun the
    /// call: its opening may be missing only because its forwarder is.
    fn wait_for_openings(&mut self) -> Outcome {
        let masks_missing = self.call.masks_missing != 0 && self.call.is_low_latency();
        if masks_missing && self.gather_openings(SLICE.min(self.timeout() / 4))?.is_some() {
            self.announce_entry();
        }
        while let Some(missing) = self.gather_openings(self.timeout())? {
            let is_absent = |&rank: &usize| !self.has_entered(rank) && !self.has_opened(rank);
            let absent: Vec<_> = self.active().filter(is_absent).collect();
            if !masks_missing || absent.is_empty() {
                return Err(Lost(missing));
            }
            absent.into_iter().for_each(|rank| self.mask(rank));
            self.redirect_requests();
        }
        Ok(())
    }

    /// Forwards the first chunk of each of this rank's sources as it comes, and waits for those of all
    /// ranks. Returns a rank that it waited for in vain.
    fn gather_openings(&mut self, timeout: Duration) -> Outcome<Option<usize>> {
        self.find_inlets()?;
        let mut missing: Vec<_> = self.active().collect();
        self.wait(timeout, || {
            missing.retain(|&source| {
                let is_own = self.inlets[source].forwarder == self.me;
                !(self.has_opened(source) || is_own && self.try_forward(source, 0))
            });
            missing.is_empty()
        })?;
        Ok(missing.first().copied())
    }

    fn has_opened(&self, source: usize) -> bool {
        has_reached(self.forwarded_flag(self.me, source, 0), self.tag(0))
    }

    fn find_outlets(&self) -> Vec<Option<Inlet>> {
        let domains = &self.map.outbound[..self.call.internode.domains as usize];
        domains.iter().map(|forwarders| self.choose(forwarders)).collect()
    }

    /// Fails if the masks leave a source without a forwarder here, or this rank without one there.
    fn find_inlets(&mut self) -> Outcome {
        for source in self.check.membership.active.clone() {
            let (inbound, domain) = (&self.map.inbound[source], self.domain_of(source));
            let cut_off = |rank, first: kernel_args::Section| {
                let details = [first.rank.into(), self.call.internode.forwarders.into(), 0, 0];
                self.fail(Fault::NoForwarder, rank, details)
            };
            let inlet = self.choose(inbound).ok_or_else(|| cut_off(source, inbound[0]))?;
            self.outlets[domain].ok_or_else(|| cut_off(self.me, self.map.outbound[domain][0]))?;
            self.inlets[source] = inlet;
        }
        Ok(())
    }

    /// Sends the first requests again where a mask has changed the forwarder.
    fn redirect_requests(&mut self) {
        let outlets = self.find_outlets();
        let earlier = std::mem::replace(&mut self.outlets, outlets);
        for (domain, outlet) in self.remote_outlets().filter(|&(at, it)| earlier[at] != Some(it)) {
            (0..self.first_chunks()).for_each(|chunk| self.post_request(domain, outlet, chunk));
        }
    }

    fn read_openings(&mut self, waited: Duration) {
        let last_wait =
            self.state(self.me, LAST_WAIT_NS, 0).swap(waited.as_nanos() as u64, Relaxed);
        self.check.headers = vec![CallHeader::default(); self.inlets.len()];
        for source in self.check.membership.active.clone() {
            let opening = self.window_mailbox(self.inlets[source]);
            self.check.headers[source] = opening.at(offset_of!(Opening, header)).get(0);
            self.sums_in_rank_order[source] =
                opening.at::<u32>(offset_of!(Opening, in_rank_order)).get(0) != 0;
            // The ranks leave an opening together, so one that waited less came that much later.
            let later =
                last_wait.saturating_sub(opening.at(offset_of!(Opening, last_wait_ns)).get(0));
            self.own.own_word(WAITED_NS, source).fetch_add(later, Relaxed);
        }
    }

    fn lay_out(&mut self) -> Outcome<Action> {
        let bins = bins(self.call.plan.experts as usize, self.inlets.len());
        let mut all = vec![0; self.inlets.len() * bins];
        for source in self.active() {
            let counts = &mut all[source * bins..][..bins];
            let mailbox = self.window_mailbox(self.inlets[source]);
            mailbox.at(size_of::<Opening>()).row(0, bins).read(counts);
            if !self.router.are_plausible(counts, self.check.headers[source].tokens as usize) {
                return Err(self.fail(Fault::Malformed, source, [0; 4]));
            }
        }
        let fits = self.router.lay_out(&mut self.check, &all).is_some();
        self.router.clear_row_tables();
        if !fits {
            return Ok(Action::Skip);
        }
        self.first_rows = self.router.first_rows(&all);
        self.own.count_rows();
        Ok(Action::Proceed)
    }
}
