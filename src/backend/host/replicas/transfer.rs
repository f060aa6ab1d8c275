//! Copies weights and sums gradients, as `csrc/replicas/transfer.cu` describes.

use std::iter;
use std::mem::offset_of;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::{header_with_digest, may_proceed};
use crate::backend::host::codec::{self, Addend, Writer};
use crate::backend::host::comm::Comm;
use crate::backend::host::window::{TIMED_OUT_RANK, has_reached, wait_until};
use crate::kernel_args::{self, Fault, ReplicaArgs, ReplicaHeader, ReplicaStep, WindowState};
use crate::protocol::span::Span;

const ARRIVED: usize = offset_of!(WindowState, replicas.arrived);
const HEADERS: usize = offset_of!(WindowState, replicas.headers);
const BARRIERS: usize = offset_of!(WindowState, control.replica_barriers);

pub(super) struct Step<'a> {
    comm: &'a Comm<'a>,
    args: &'a ReplicaArgs,
    own: Span<'a>,
    spares: Span<'a>,
    mapping: Vec<i32>,
    /// The ranks of this domain, masked and absent ones included.
    members: Vec<usize>,
    flag: u64,
}

impl<'a> Step<'a> {
    /// # Safety
    /// As for [`Host::run`](crate::backend::host::Host::run), for a step of a transfer.
    pub(super) unsafe fn new(comm: &'a Comm<'a>) -> Self {
        let args = &comm.call.replicas;
        let expert_bytes = args.header.field(kernel_args::REPLICA_EXPERT_BYTES) as usize;
        let is_mapped = |&rank: &usize| !comm.own.window_of(rank).is_empty();
        let generation = u64::from(comm.check.membership.generation);
        let barriers = comm.own.own_word(BARRIERS, 0).load(Relaxed);
        // SAFETY: these are the sizes that `csrc/replica_args.h` gives.
        unsafe {
            Self {
                comm,
                args,
                own: Span::new(args.transfer.own, args.own_experts as usize * expert_bytes),
                spares: Span::new(args.transfer.spares, args.spares as usize * expert_bytes),
                mapping: Span::new(args.mapping, (args.members * args.spares) as usize).to_vec(),
                members: (0..comm.call.ranks as usize).filter(is_mapped).collect(),
                flag: (generation << kernel_args::GENERATION_SHIFT).wrapping_add(barriers + 1),
            }
        }
    }

    pub(super) fn run(&self) {
        let may_run = !self.comm.is_poisoned() && self.pass_barrier() && {
            let headers: Vec<_> = self.live_ranks().map(|rank| self.header_of(rank)).collect();
            may_proceed(self.comm, &headers, &self.mapping)
        };
        if !may_run {
            if self.args.step == ReplicaStep::End {
                self.comm.own.fill_outputs_with_nan();
            }
            return;
        }
        self.comm.own.own_word(BARRIERS, 0).fetch_add(1, Relaxed);
        match self.args.step {
            ReplicaStep::Push => self.each_replicated(|piece, cells| {
                cells.iter().for_each(|cell| cell.copy_from(piece));
            }),
            ReplicaStep::Sum => self.each_replicated(|piece, cells| {
                let rows = iter::once(piece).chain(cells.iter().copied());
                let addends: Vec<_> = rows.map(|row| Addend { row, weight: 1.0 }).collect();
                codec::sum(self.comm.call.scalar, &addends, piece, &Writer::CACHED);
            }),
            ReplicaStep::Stage => self.each_staged(|piece, cell| cell.copy_from(piece)),
            ReplicaStep::Unstage => self.each_staged(|piece, cell| piece.copy_from(cell)),
            _ => {}
        }
    }

    /// Visits the piece of each of this rank's experts that has replicas, with their cells.
    fn each_replicated(&self, visit: impl Fn(Span<'a>, &[Span<'a>])) {
        let (own, spares) = (self.args.own_experts as usize, self.args.spares as usize);
        for expert in 0..own {
            let id = (self.own_member() * own + expert) as i32;
            let held = (0..self.mapping.len()).filter(|&index| self.mapping[index] == id);
            let held = held.map(|index| (self.members[index / spares], index % spares));
            let live = held.filter(|&(rank, _)| !self.comm.own.is_masked(rank));
            let cells: Vec<_> = live.map(|(rank, spare)| self.cell(rank, spare)).collect();
            if !cells.is_empty() {
                visit(self.piece(self.own, expert), &cells);
            }
        }
    }

    /// Visits the piece and the cell of each of this rank's spares that goes through its ring.
    fn each_staged(&self, visit: impl Fn(Span<'a>, Span<'a>)) {
        let (own, spares) = (self.args.own_experts as usize, self.args.spares as usize);
        if self.args.header.spares_sym_offset != 0 {
            return;
        }
        for (spare, &id) in self.mapping[self.own_member() * spares..][..spares].iter().enumerate()
        {
            if id >= 0 && !self.comm.own.is_masked(self.members[id as usize / own]) {
                visit(self.piece(self.spares, spare), self.cell(self.comm.me, spare));
            }
        }
    }

    fn piece(&self, tensor: Span<'a>, expert: usize) -> Span<'a> {
        let expert_bytes = self.args.header.field(kernel_args::REPLICA_EXPERT_BYTES) as usize;
        let start = expert * expert_bytes + self.args.transfer.start as usize;
        tensor.slice(start..start + self.args.transfer.bytes as usize)
    }

    fn cell(&self, rank: usize, spare: usize) -> Span<'a> {
        let (own, transfer) = (self.comm.own, &self.args.transfer);
        if let Some(address) = own.resolve(rank, self.header_of(rank).spares_sym_offset) {
            // SAFETY: a rank sends a symmetric offset only for spares that lie whole in that region,
            // and all ranks agree on their size.
            return self.piece(unsafe { Span::new(address, self.spares.len()) }, spare);
        }
        let ring = own.window_of(rank).at(self.comm.call.layout.ring as usize);
        ring.row(spare, transfer.cell_bytes as usize).row(0, transfer.bytes as usize)
    }

    /// Exchanges headers, as `pass_barrier` in `csrc/replicas/barrier.cuh` does.
    fn pass_barrier(&self) -> bool {
        let (comm, header) = (self.comm, header_with_digest(self.comm, &self.mapping));
        for rank in self.live_ranks() {
            self.headers_in(rank).set(comm.me, header);
            comm.own.word(rank, ARRIVED, comm.me).store(self.flag, Release);
        }
        let has_arrived = |rank| has_reached(comm.own.own_word(ARRIVED, rank), self.flag);
        let deadline = Instant::now() + Duration::from_nanos(comm.call.timeout_ns);
        let late = self.live_ranks().find(|&rank| {
            !comm.wait_for(rank, deadline, || has_arrived(rank) || comm.timed_out_rank().is_some())
        });
        let Some(blamed) = comm.timed_out_rank().or(late) else { return true };

        // A masked rank must not abort the others, which carry on without it.
        if comm.own.is_masked_by_peers() {
            comm.check.report(Fault::Masked, comm.me, [0; 4]);
            return false;
        }
        for rank in self.live_ranks() {
            comm.own.word(rank, TIMED_OUT_RANK, 0).store(blamed as u64 + 1, Relaxed);
        }
        let grace = comm.call.timeout_ns.min(kernel_args::GRACE_NS.into());
        let deadline = Instant::now() + Duration::from_nanos(grace);
        let is_missing = |&rank: &usize| !wait_until(deadline, || has_arrived(rank));
        comm.check.report_silent(self.live_ranks().filter(is_missing), blamed);
        false
    }

    fn headers_in(&self, rank: usize) -> Span<'a, ReplicaHeader> {
        let headers = self.comm.own.window_of(rank).at(HEADERS);
        headers.row((self.flag % 2) as usize, kernel_args::MAX_RANKS as usize)
    }

    fn header_of(&self, rank: usize) -> ReplicaHeader {
        self.headers_in(self.comm.me).get(rank)
    }

    fn live_ranks(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|&rank| !self.comm.own.is_masked(rank))
    }

    fn own_member(&self) -> usize {
        self.members.partition_point(|&rank| rank < self.comm.me)
    }
}
