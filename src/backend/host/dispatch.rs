//! Dispatch, and the backward pass of a weighted combine. Rows take the same ways as in
//! `csrc/throughput/dispatch.cu`.

use std::ops::Range;

use rayon::ThreadPool;
use rayon::prelude::*;

use super::codec::{self, Writer};
use super::comm::{Comm, has};
use super::tensors::{Matrix, PeerTensors, Row, Tensors, row_bytes, scale_bytes};
use super::weights;
use crate::kernel_args::{self, Call, Operation, Quantize, RecvEntry};
use crate::protocol::span::Span;

/// Rows or scales: each travels by its own addresses.
struct Plane<'a> {
    bytes: usize,
    output: Matrix<'a>,
    /// From the start of a token's ring cell.
    ring_offset: usize,
    /// A rank's output, if peers can write it.
    pushed_to: fn(&PeerTensors<'a>) -> Option<Matrix<'a>>,
    /// A rank's input, if peers can read it.
    pulled_from: fn(&PeerTensors<'a>) -> Option<Matrix<'a>>,
}

impl Plane<'_> {
    fn copy(&self, writer: &Writer, from: Row<'_>, to: Row<'_>) {
        // Over the group, the backward pass weighs rows where they lie.
        if from.bytes.as_ptr() != to.bytes.as_ptr() {
            to.copy_from(from, self.bytes, writer);
        }
    }
}

struct Dispatch<'a> {
    comm: &'a Comm<'a>,
    call: &'a Call,
    planes: Vec<Plane<'a>>,
    backward: bool,
}

pub(super) fn dispatch(comm: &Comm<'_>) {
    let call = comm.call;
    let rows = Plane {
        bytes: row_bytes(call),
        output: comm.own.rows,
        ring_offset: 0,
        pushed_to: |peer| peer.rows,
        pulled_from: |peer| peer.tokens,
    };
    let scales = Plane {
        bytes: scale_bytes(call),
        output: comm.own.row_scales,
        ring_offset: call.ring.row_pitch as usize,
        pushed_to: |peer| peer.scales,
        pulled_from: |_| None,
    };
    let planes = [rows, scales].into_iter().filter(|plane| plane.bytes > 0).collect();
    let backward = call.operation == Operation::CombineBackward;
    let dispatch = Dispatch { comm, call, planes, backward };

    zero_padding(comm.own, comm.pool);
    comm.in_rounds(
        comm.active().any(|rank| dispatch.receives(rank)),
        |chunks| comm.each_token(chunks, |tokens| dispatch.send(tokens)),
        |chunks| {
            if dispatch.receives(comm.me) {
                comm.each_peer_chunk(chunks, |src_rank, chunk| dispatch.receive(src_rank, chunk));
            }
        },
    );
}

impl<'a> Dispatch<'a> {
    /// Whether a rank has anything to do for the tokens that arrive.
    fn receives(&self, rank: usize) -> bool {
        self.call.plan.expert_major != 0
            || self.planes.iter().any(|plane| (plane.pushed_to)(&self.comm.peers[rank]).is_none())
    }

    /// Whether `rank`'s tokens go straight to all their rows here.
    fn is_direct(&self, rank: usize) -> bool {
        rank == self.comm.me && !self.backward
    }

    fn staged(&self, plane: &Plane<'a>, src_rank: usize, token: usize) -> Row<'a> {
        Row::dense(self.comm.ring_cell(src_rank, token).at(plane.ring_offset).row(0, plane.bytes))
    }

    /// Returns the bytes that crossed ranks.
    fn send(&self, tokens: Range<usize>) -> usize {
        let (call, own, writer) = (self.call, self.comm.own, Writer::new(self.call));
        let quantizing = call.quantize != Quantize::Off;
        let mut quantized: Vec<_> =
            self.planes.iter().filter(|_| quantizing).map(|plane| vec![0; plane.bytes]).collect();
        let mut remote = 0;
        for token in tokens {
            if let [values, scales] = &mut quantized[..] {
                own.quantize(token, values, scales);
            }
            for (index, plane) in self.planes.iter().enumerate() {
                let input = match quantized.get_mut(index) {
                    // SAFETY: only this thread sees the span.
                    Some(bytes) => Row::dense(unsafe { Span::of(bytes) }),
                    None => [own.tokens, own.token_scales][index].row(token),
                };
                remote += self.send_row(&writer, plane, token, input);
            }
        }
        remote
    }

    fn send_row(&self, writer: &Writer, plane: &Plane<'a>, token: usize, input: Row<'_>) -> usize {
        let Comm { me, ref peers, .. } = *self.comm;
        let (mut remote, mut pulled) = (0, false);
        let slots = self.comm.slots(token).iter();
        for slot in slots.filter(|slot| self.comm.is_live(slot) && has_row(self.call, slot.flags)) {
            let (rank, row) = (usize::from(slot.rank), slot.row as usize);
            match (plane.pushed_to)(&peers[rank]) {
                _ if self.is_direct(rank) => plane.copy(writer, input, plane.output.row(row)),
                None => pulled = true,
                Some(output) if has(slot.flags, kernel_args::SLOT_LAST) => {
                    plane.copy(writer, input, output.row(row));
                    remote += usize::from(rank != me) * plane.bytes;
                }
                Some(_) => {}
            }
        }
        if pulled && (plane.pulled_from)(&peers[me]).is_none() {
            plane.copy(&Writer::CACHED, input, self.staged(plane, me, token));
        }
        remote
    }

    /// Fills the rows that the source rank has not, and returns the bytes that crossed ranks.
    fn receive(&self, src_rank: usize, chunk: usize) -> usize {
        if self.is_direct(src_rank) {
            return 0;
        }
        let Comm { me, ref peers, .. } = *self.comm;
        let (writer, mut remote) = (Writer::new(self.call), 0);
        self.comm.each_group(src_rank, chunk, |first, group| {
            let Some((last, others)) = group.split_last() else { return };
            for plane in &self.planes {
                let landed = plane.output.row(last.row as usize);
                if (plane.pushed_to)(&peers[me]).is_none() {
                    let from = match (plane.pulled_from)(&peers[src_rank]) {
                        Some(tokens) => tokens.row(last.token as usize),
                        None => self.staged(plane, src_rank, last.token as usize),
                    };
                    let is_copied = self.call.plan.expert_major != 0 && !others.is_empty();
                    let writer = if self.backward || is_copied { &Writer::CACHED } else { &writer };
                    plane.copy(writer, from, landed);
                    remote += usize::from(src_rank != me) * plane.bytes;
                }
                for entry in others.iter().filter(|entry| has_row(self.call, entry.flags)) {
                    let writer = if self.backward { &Writer::CACHED } else { &writer };
                    plane.copy(writer, landed, plane.output.row(entry.row as usize));
                }
            }
            for (index, entry) in (first..).zip(group).filter(|_| self.backward) {
                weights::send_one(self.comm, src_rank, index, self.weigh(entry));
            }
        });
        remote
    }

    /// Scales an arrived gradient by its weight, and returns the weight's own gradient.
    fn weigh(&self, entry: &RecvEntry) -> f32 {
        let [gradient, forward] = [self.comm.own.rows, self.comm.own.forward_rows]
            .map(|rows| rows.row(entry.row as usize).bytes);
        codec::weigh(self.call.scalar, gradient, forward, entry.weight)
    }
}

pub(super) fn zero_padding(own: &Tensors<'_>, pool: &ThreadPool) {
    let (plan, alignment) = (own.plan, own.call.plan.alignment);
    if alignment == 1 {
        return;
    }
    let planes = [(own.rows, row_bytes(own.call)), (own.row_scales, scale_bytes(own.call))];
    let mut zeros = vec![0_u8; planes[0].1.max(planes[1].1)];
    // SAFETY: nothing writes to the span.
    let zeros = unsafe { Span::of(&mut zeros) };
    let pad = |expert: usize| {
        let (count, end) = (plan.expert_counts.get(expert), plan.expert_offsets.get(expert));
        for row in end - (count.next_multiple_of(alignment) - count)..end {
            for (output, bytes) in planes.into_iter().filter(|&(_, bytes)| bytes > 0) {
                let zeros = Row::dense(zeros.row(0, bytes));
                output.row(row as usize).copy_from(zeros, bytes, &Writer::CACHED);
            }
        }
    };
    pool.install(|| (0..plan.expert_counts.len()).into_par_iter().for_each(pad));
}

/// Whether dispatch writes a row for a slot. A compact group's row stands at its last slot.
pub(super) fn has_row(call: &Call, flags: u8) -> bool {
    let is_compact = call.plan.expert_major == 0;
    has(flags, if is_compact { kernel_args::SLOT_LAST } else { kernel_args::SLOT_ROUTED })
}
