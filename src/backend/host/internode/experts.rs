//! The step of an experts' rank: it serves the slots of a request that name it.

use std::sync::atomic::Ordering::Release;

use super::context::{Context, Frame, Inlet};
use super::wait::Outcome;
use crate::backend::host::codec::{self, Addend, Writer};
use crate::backend::host::combine::CombineRule;
use crate::backend::host::dispatch::has_row;
use crate::backend::host::tensors::{Row, row_bytes, scale_bytes};
use crate::backend::host::window::{REMOTE_BYTES, has_reached};
use crate::kernel_args::{Fault, Operation, RecvEntry, SendSlot};
use crate::protocol::span::Span;

/// One token of a request, and the entries of its slots that name this rank.
struct Group<'a> {
    inlet: Inlet,
    chunk: usize,
    frame: Frame<'a>,
    in_chunk: usize,
    entries: Vec<RecvEntry>,
}

impl Context<'_> {
    /// Step 3.
    pub(super) fn serve(&self, source: usize, chunk: usize) -> Outcome {
        let (inlet, flag) = (self.inlets[source], self.forwarded_flag(self.me, source, chunk));
        self.wait_for(source, || has_reached(flag, self.tag(chunk)))?;
        let frame = self.read_frame(self.window_mailbox(inlet), chunk);
        let writer = Writer::new(self.call);
        let tokens = self.tokens_in(source, chunk);
        for (in_chunk, token) in tokens.filter(|&(it, _)| self.moves && frame.has(it)) {
            let slots = frame.slots(in_chunk).iter().enumerate();
            let own = slots.filter(|(_, it)| it.flags != 0 && usize::from(it.rank) == self.me);
            let entries = own.map(|(index, slot)| self.entry_of(source, token, index, slot));
            let entries: Option<Vec<_>> = entries.collect();
            let entries = entries.ok_or_else(|| self.fail(Fault::Malformed, source, [0; 4]))?;
            if !entries.is_empty() {
                self.serve_group(&Group { inlet, chunk, frame, in_chunk, entries }, &writer);
            }
        }
        if self.is_reply_due(source, chunk) {
            self.served_flag(inlet, chunk, self.me).store(self.tag(chunk), Release);
        }
        Ok(())
    }

    /// A slot's entry, which a call that routes takes into the plan. The slot came over the network,
    /// and gets none if anything in it is out of range.
    fn entry_of(
        &self,
        source: usize,
        token: usize,
        index: usize,
        slot: SendSlot,
    ) -> Option<RecvEntry> {
        let plan = &self.own.plan;
        let at = plan.entries_of(source).nth(slot.entry as usize);
        let at = at.filter(|&at| at < plan.entries.len())?;
        let fits = |entry: &RecvEntry| {
            entry.row < self.call.header.capacity_rows && usize::from(entry.slot) == index
        };
        if !self.call.routes() {
            return Some(plan.entries.get(at)).filter(fits);
        }
        let local =
            usize::from(slot.expert).checked_sub(self.router.local_experts(self.me).start)?;
        let entry = RecvEntry {
            token: token as u32,
            row: self.first_rows[source].get(local)?.checked_add(slot.row)?,
            weight: slot.weight,
            expert_or_rank: local as u16,
            slot: index as u8,
            flags: slot.flags,
        };
        Some(entry).filter(fits).inspect(|&entry| self.router.record(at, entry, source))
    }

    fn serve_group(&self, group: &Group<'_>, writer: &Writer) {
        let (call, own, Group { frame, in_chunk, entries, .. }) = (self.call, self.own, group);
        match call.operation {
            Operation::Route => {}
            Operation::Dispatch => {
                for entry in entries.iter().filter(|entry| has_row(call, entry.flags)) {
                    writer.copy(frame.row(*in_chunk), self.row_of(entry));
                    if scale_bytes(call) > 0 {
                        let (from, to) = (frame.scales(*in_chunk), entry.row as usize);
                        own.row_scales.row(to).copy_from(Row::dense(from), from.len(), writer);
                    }
                }
                self.count_row(group);
            }
            Operation::Combine => self.write_addends(group),
            Operation::CombineBackward => {
                for entry in entries {
                    let forward = own.forward_rows.row(entry.row as usize).bytes;
                    self.row_of(entry).copy_from(frame.row(*in_chunk));
                    let value =
                        codec::weigh(call.scalar, self.row_of(entry), forward, entry.weight);
                    group.set_value(entry, value);
                }
                self.count_row(group);
            }
            Operation::CombineWeights => {
                for entry in entries {
                    group.set_value(entry, own.row_values.get(call.plan.value_index(entry)));
                }
            }
        }
    }

    fn write_addends(&self, group: &Group<'_>) {
        let rule = CombineRule::of(self.call);
        for entry in group.entries.iter().filter(|entry| rule.is_addend(entry.flags)) {
            let to = self.addend(group.inlet, group.chunk, group.in_chunk, entry.slot.into());
            if rule.is_presummed(entry.flags) {
                let addend = |it| Addend { row: self.row_of(it), weight: rule.weight(it.weight) };
                let addends: Vec<_> = group.entries.iter().map(addend).collect();
                codec::sum(self.call.scalar, &addends, to, &Writer::CACHED);
            } else {
                to.copy_from(self.row_of(entry));
            }
            self.count_row(group);
        }
    }

    fn row_of(&self, entry: &RecvEntry) -> Span<'_> {
        self.own.rows.row(entry.row as usize).bytes
    }

    /// Counts a row that this rank has read from the forwarder's window, or written there.
    fn count_row(&self, group: &Group<'_>) {
        if group.inlet.forwarder != self.me {
            self.count_bytes(REMOTE_BYTES, row_bytes(self.call) + scale_bytes(self.call));
        }
    }
}

impl Group<'_> {
    /// Other ranks are reading the slot, so only its weight is written.
    fn set_value(&self, entry: &RecvEntry, value: f32) {
        let slot = self.frame.slots(self.in_chunk).row(entry.slot.into(), 1);
        slot.at(std::mem::offset_of!(SendSlot, weight)).set(0, value);
    }
}
