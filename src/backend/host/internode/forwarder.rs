//! The steps of a forwarder: it brings a source's requests into its domain, and sends the replies.

use super::context::{Context, Frame, Reply};
use super::wait::Outcome;
use crate::backend::host::codec::Addend;
use crate::backend::host::combine::{CombineRule, sum_for_source};
use crate::backend::host::window::{NETWORK_BYTES, has_reached};
use crate::kernel_args::{COUNTER_REPLIES, COUNTER_REQUESTS};

impl Context<'_> {
    /// Step 2: copies a request from the region to the window, and says so, if it has arrived.
    pub(super) fn try_forward(&self, source: usize, chunk: usize) -> bool {
        if !self.take_arrival(source, COUNTER_REQUESTS, chunk) {
            return false;
        }
        let inlet = self.inlets[source];
        let arrived = self.region.at(self.region_mailbox(inlet.section));
        let bytes = self.read_frame(arrived, chunk).request_bytes();
        self.window_mailbox(inlet).slice(bytes.clone()).copy_from(arrived.slice(bytes));
        self.signal_forwarded(source, chunk);
        true
    }

    /// Step 4: sends the reply, once all ranks of the domain have served the request. That to this rank
    /// itself stays in the request's frame.
    pub(super) fn reply(&self, source: usize, chunk: usize) -> Outcome {
        let inlet = self.inlets[source];
        for rank in self.neighbours() {
            let flag = self.served_flag(inlet, chunk, rank);
            self.wait_for(rank, || has_reached(flag, self.tag(chunk)))?;
        }
        let (in_window, in_region) =
            (self.window_mailbox(inlet), self.region_mailbox(inlet.section));
        let request = self.read_frame(in_window, chunk);
        let to = if source == self.me { in_window } else { self.region.at(in_region) };
        let bytes = match self.reply {
            Reply::Credit => 0..0,
            Reply::Sums => {
                self.sum_addends(source, chunk, request, self.frame(to, chunk, request.bitmap));
                request.row_bytes()
            }
            Reply::Values => {
                to.slice(request.slot_bytes()).copy_from(in_window.slice(request.slot_bytes()));
                request.slot_bytes()
            }
        };
        if source != self.me {
            let mailboxes = [in_region, self.source_mailbox(self.domain_of(self.me))];
            self.post(source, (COUNTER_REPLIES, chunk), mailboxes, bytes);
        }
        Ok(())
    }

    /// The source has already given each slot the weight of its addend.
    fn sum_addends(&self, source: usize, chunk: usize, request: Frame<'_>, reply: Frame<'_>) {
        let (rule, inlet) = (CombineRule::of(self.call), self.inlets[source]);
        let tokens = self.tokens_in(source, chunk).map(|(in_chunk, _)| in_chunk);
        for token in tokens.filter(|&token| self.moves && request.has(token)) {
            let mut slots: Vec<_> = request.slots(token).iter().enumerate().collect();
            slots.retain(|(_, it)| rule.is_addend(it.flags) && self.domain_of_slot(it).is_some());
            if self.sums_in_rank_order[source] {
                slots.sort_by_key(|(_, slot)| slot.rank);
            }
            let addends = slots.iter().map(|&(index, slot)| Addend {
                row: self.addend(inlet, chunk, token, index),
                weight: slot.weight,
            });
            let addends: Vec<_> = addends.collect();
            sum_for_source(self.call, &addends, reply.sum(token));
            if source != self.me {
                self.count_bytes(NETWORK_BYTES, self.call.addend_bytes());
            }
        }
    }
}
