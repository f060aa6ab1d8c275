//! The steps of a source rank: the first of a chunk, and the last.

use super::context::{Context, Frame, Inlet, Reply};
use super::wait::Outcome;
use crate::backend::host::codec::{Addend, Writer};
use crate::backend::host::combine::{CombineRule, sum_at_source};
use crate::backend::host::comm::has;
use crate::backend::host::tensors::{Row, row_bytes, scale_bytes};
use crate::backend::host::window::NETWORK_BYTES;
use crate::kernel_args::{self, COUNTER_REPLIES, COUNTER_REQUESTS, Quantize, SendSlot};
use crate::protocol::routing::slot_in_combine;
use crate::protocol::span::Span;

impl<'a> Context<'a> {
    /// Step 1: writes the chunk's tokens into the request for each domain that they name.
    pub(super) fn request(&mut self, chunk: usize) {
        // An unready plan may hold anything, and is not read.
        let tokens: Vec<_> = self.tokens_in(self.me, chunk).filter(|_| self.is_ready).collect();
        let mut bitmaps = vec![0; self.outlets.len()];
        for &(in_chunk, token) in &tokens {
            self.domains_of(token).into_iter().for_each(|domain| bitmaps[domain] |= 1 << in_chunk);
        }
        let frame = chunk % self.frames();
        self.sent[frame] = bitmaps;
        (0..self.outlets.len()).for_each(|domain| self.sent_frame(domain, chunk).write_bitmap());
        for (in_chunk, token) in tokens {
            self.pack(chunk, in_chunk, token);
        }
        self.remote_outlets().for_each(|(domain, outlet)| self.post_request(domain, outlet, chunk));
        self.signal_forwarded(self.me, chunk);
    }

    pub(super) fn post_request(&self, domain: usize, outlet: Inlet, chunk: usize) {
        let mailboxes = [self.source_mailbox(domain), self.region_mailbox(outlet.section)];
        let bytes = self.sent_frame(domain, chunk).request_bytes();
        self.post(outlet.forwarder, (COUNTER_REQUESTS, chunk), mailboxes, bytes);
    }

    fn pack(&self, chunk: usize, in_chunk: usize, token: usize) {
        let (call, own) = (self.call, self.own);
        let bytes = [row_bytes(call), scale_bytes(call)];
        let sends_rows = self.reply != Reply::Sums && bytes[0] > 0;
        let mut quantized = (call.quantize != Quantize::Off).then(|| bytes.map(|n| vec![0; n]));
        if let Some([values, scales]) = &mut quantized {
            own.quantize(token, values, scales);
        }
        for domain in self.domains_of(token) {
            let frame = self.sent_frame(domain, chunk);
            for (index, slot) in self.planned_slots(token).iter().enumerate() {
                let slot = Some(slot).filter(|slot| self.domain_of_slot(slot) == Some(domain));
                let slot = slot.map(|slot| self.as_sent(slot, token, index));
                frame.slots(in_chunk).set(index, slot.unwrap_or_default());
            }
            if !sends_rows {
                continue;
            }
            if let Some([values, scales]) = &quantized {
                frame.row(in_chunk).write(values);
                frame.scales(in_chunk).write(scales);
            } else {
                frame.row(in_chunk).copy_from(own.tokens.row(token).bytes);
                if bytes[1] > 0 {
                    let to = Row::dense(frame.scales(in_chunk));
                    to.copy_from(own.token_scales.row(token), bytes[1], &Writer::CACHED);
                }
            }
            if domain != self.domain_of(self.me) {
                self.count_bytes(NETWORK_BYTES, bytes[0] + bytes[1]);
            }
        }
    }

    /// In a combine, a slot travels with the weight of its addend, or empty if it has none.
    fn as_sent(&self, slot: SendSlot, token: usize, index: usize) -> SendSlot {
        if self.reply != Reply::Sums {
            return slot;
        }
        let (rule, index) =
            (CombineRule::of(self.call), token * self.call.plan.topk as usize + index);
        let weight = if rule.is_presummed(slot.flags) { 1.0 } else { rule.weight(slot.weight) };
        let slot = SendSlot { weight, ..slot };
        let slot = slot_in_combine(self.call, slot, index, self.own.weights, self.own.ids);
        if has(slot.flags, kernel_args::SLOT_ROUTED) { slot } else { SendSlot::default() }
    }

    /// Step 5: takes the chunk's replies from all domains, which frees its frame.
    pub(super) fn finish(&self, chunk: usize) -> Outcome {
        for (_, Inlet { forwarder, .. }) in self.remote_outlets() {
            self.wait_for(forwarder, || self.take_arrival(forwarder, COUNTER_REPLIES, chunk))?;
        }
        let writer = Writer::new(self.call);
        for (in_chunk, token) in self.tokens_in(self.me, chunk).filter(|_| self.moves) {
            match self.reply {
                Reply::Credit => {}
                Reply::Sums => self.sum_domains(chunk, in_chunk, token, &writer),
                Reply::Values => self.take_values(chunk, in_chunk, token),
            }
        }
        Ok(())
    }

    fn sum_domains(&self, chunk: usize, in_chunk: usize, token: usize, writer: &Writer) {
        let sum =
            |domain| Addend { row: self.sent_frame(domain, chunk).sum(in_chunk), weight: 1.0 };
        let mut addends = self.domains_of(token).into_iter().map(sum).collect();
        sum_at_source(self.own, token, &mut addends, writer);
    }

    fn take_values(&self, chunk: usize, in_chunk: usize, token: usize) {
        let values = self.own.weights.row(token, self.call.plan.topk as usize);
        for (index, slot) in self.planned_slots(token).iter().enumerate() {
            let value = |domain| self.sent_frame(domain, chunk).slots(in_chunk).get(index).weight;
            values.set(index, self.domain_of_slot(&slot).map_or(0.0, value));
        }
    }

    /// The domains that a token names, in the order of its last slot in each.
    fn domains_of(&self, token: usize) -> Vec<usize> {
        let mut domains = Vec::new();
        for domain in self.planned_slots(token).iter().filter_map(|it| self.domain_of_slot(&it)) {
            domains.retain(|&earlier| earlier != domain);
            domains.push(domain);
        }
        domains
    }

    fn planned_slots(&self, token: usize) -> Span<'a, SendSlot> {
        self.own.plan.slots.row(token, self.call.plan.topk as usize)
    }

    fn sent_frame(&self, domain: usize, chunk: usize) -> Frame<'a> {
        self.frame(self.own_mailbox(domain), chunk, self.sent[chunk % self.frames()][domain])
    }
}
