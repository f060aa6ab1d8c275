//! Combine. Addends take the same ways as in `csrc/throughput/combine.cu`.

use std::ops::Range;

use super::codec::{self, Addend, Writer};
use super::comm::{Comm, has};
use super::quantize;
use super::tensors::{Tensors, row_bytes};
use crate::kernel_args::{self, Call, RecvEntry};
use crate::protocol::routing::slot_in_combine;
use crate::protocol::span::Span;

/// Which rows make the addends, and with what weights.
#[derive(Clone, Copy)]
pub(super) struct CombineRule {
    is_weighted: bool,
    is_unsummed: bool,
    /// The experts' rank makes a partial sum of its rows of one token before they travel.
    presums: bool,
}

impl CombineRule {
    pub(super) fn of(call: &Call) -> Self {
        let [is_weighted, is_unsummed] = [kernel_args::FIELD_WEIGHTED, kernel_args::FIELD_UNSUMMED]
            .map(|field| call.header.field(field) != 0);
        Self { is_weighted, is_unsummed, presums: call.plan.expert_major != 0 && !is_unsummed }
    }

    pub(super) fn is_addend(self, flags: u8) -> bool {
        has(flags, if self.is_unsummed { kernel_args::SLOT_ROUTED } else { kernel_args::SLOT_LAST })
    }

    pub(super) fn is_presummed(self, flags: u8) -> bool {
        self.presums && !has(flags, kernel_args::SLOT_ALONE)
    }

    pub(super) fn weight(self, of_slot: f32) -> f32 {
        if self.is_weighted { of_slot } else { 1.0 }
    }
}

/// Makes an addend that goes to its source rank.
pub(super) fn sum_for_source(call: &Call, addends: &[Addend<'_>], to: Span<'_>) {
    if call.travels_as_fp8() {
        quantize::sum_to_fp8(call.scalar, addends, row_bytes(call) / 2, to);
    } else {
        codec::sum(call.scalar, addends, to, &Writer::CACHED);
    }
}

/// Writes a token's output from its biases and `addends`, which it leaves empty.
pub(super) fn sum_at_source<'a>(
    own: &Tensors<'a>,
    token: usize,
    addends: &mut Vec<Addend<'a>>,
    writer: &Writer,
) {
    let (call, output, count) = (own.call, own.tokens.row(token).bytes, addends.len());
    let biases = own.biases.iter().filter(|bias| !bias.is_empty());
    addends.splice(..0, biases.map(|bias| Addend { row: bias.row(token).bytes, weight: 1.0 }));
    if call.travels_as_fp8() {
        let (biases, rows) = addends.split_at(addends.len() - count);
        quantize::sum_from_fp8(call.scalar, biases, rows, output);
    } else {
        codec::sum(call.scalar, addends, output, writer);
    }
    addends.clear();
}

struct Combine<'a> {
    comm: &'a Comm<'a>,
    call: &'a Call,
    bytes: usize,
    rule: CombineRule,
}

pub(super) fn combine(comm: &Comm<'_>) {
    let (call, rule) = (comm.call, CombineRule::of(comm.call));
    let combine = Combine { comm, call, bytes: call.addend_bytes(), rule };
    let stages = |rank: usize| rule.presums || comm.peers[rank].rows.is_none();
    comm.in_rounds(
        comm.active().any(stages),
        |chunks| {
            if stages(comm.me) {
                comm.each_peer_chunk(chunks, |src_rank, chunk| combine.stage(src_rank, chunk));
            }
        },
        |chunks| comm.each_token(chunks, |tokens| combine.reduce(tokens)),
    );
}

impl<'a> Combine<'a> {
    fn addend(&self, row: Span<'a>, weight: f32) -> Addend<'a> {
        Addend { row, weight: self.rule.weight(weight) }
    }

    /// A slot's addend in its source rank's ring.
    fn staged(&self, src_rank: usize, token: usize, slot: usize) -> Span<'a> {
        let cell = self.comm.ring_cell(src_rank, token);
        cell.row(slot, self.call.ring.row_pitch as usize).row(0, self.bytes)
    }

    /// On the experts' rank: writes the addends that cannot be read in place into the source's
    /// ring. Returns the bytes that crossed ranks.
    fn stage(&self, src_rank: usize, chunk: usize) -> usize {
        let Comm { me, own, ref peers, .. } = *self.comm;
        let read_in_place = src_rank == me || peers[me].rows.is_some();
        let addend =
            |entry: &RecvEntry| self.addend(own.rows.row(entry.row as usize).bytes, entry.weight);
        let (mut addends, mut rows) = (Vec::new(), 0);
        self.comm.each_group(src_rank, chunk, |_, group| {
            for entry in group.iter().filter(|entry| self.rule.is_addend(entry.flags)) {
                let staged = self.staged(src_rank, entry.token as usize, entry.slot.into());
                if self.rule.is_presummed(entry.flags) {
                    addends.clear();
                    addends.extend(group.iter().map(addend));
                    sum_for_source(self.call, &addends, staged);
                } else if self.call.travels_as_fp8() {
                    sum_for_source(self.call, &[Addend { weight: 1.0, ..addend(entry) }], staged);
                } else if read_in_place {
                    continue;
                } else {
                    staged.copy_from(addend(entry).row);
                }
                rows += usize::from(src_rank != me);
            }
        });
        rows * self.bytes
    }

    /// On the source rank: sums each token's addends. Returns the bytes that crossed ranks.
    fn reduce(&self, tokens: Range<usize>) -> usize {
        let Comm { me, own, ref peers, .. } = *self.comm;
        let writer = Writer::new(self.call);
        let (mut addends, mut slots, mut remote_rows) = (Vec::new(), Vec::new(), 0);
        for token in tokens {
            let first = token * self.call.plan.topk as usize;
            let all_slots = self.comm.slots(token).iter().enumerate().map(|(index, slot)| {
                (index, slot_in_combine(self.call, slot, first + index, own.weights, own.ids))
            });
            slots.clear();
            slots
                .extend(all_slots.filter(|(_, slot)| {
                    self.comm.is_live(slot) && self.rule.is_addend(slot.flags)
                }));
            if self.call.in_rank_order != 0 {
                slots.sort_by_key(|(_, slot)| slot.rank);
            }
            for &(index, slot) in &slots {
                let (rank, weight) = (usize::from(slot.rank), slot.weight);
                let is_at_hand = rank == me && !self.call.travels_as_fp8();
                addends.push(match if is_at_hand { Some(own.rows) } else { peers[rank].rows } {
                    _ if self.rule.is_presummed(slot.flags) => {
                        self.addend(self.staged(me, token, index), 1.0)
                    }
                    None => self.addend(self.staged(me, token, index), weight),
                    Some(rows) => {
                        remote_rows += usize::from(rank != me);
                        self.addend(rows.row(slot.row as usize).bytes, weight)
                    }
                });
            }
            sum_at_source(own, token, &mut addends, &writer);
        }
        remote_rows * self.bytes
    }
}
