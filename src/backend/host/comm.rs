//! Opening and closing a call in one NVLink domain.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use rayon::ThreadPool;
use rayon::prelude::*;

use super::tensors::{PeerTensors, Tensors};
use super::window::{
    COMPLETED_CALLS, ENTERED_EPOCH, MASKED_BIT, REMOTE_BYTES, TIMED_OUT_RANK, WAITED_NS,
    has_reached, wait_until,
};
use crate::kernel_args::{self, Call, CallHeader, Fault, RecvEntry, SendSlot, WindowState};
use crate::protocol::call_header::{Action, HeaderCheck};
use crate::protocol::interrupt::Interrupt;
use crate::protocol::span::Span;
use crate::protocol::status::StatusBuffer;

const HEADERS: usize = offset_of!(WindowState, signals.headers);
const OPENED: usize = offset_of!(WindowState, signals.opened);
const CLOSED: usize = offset_of!(WindowState, signals.closed);

/// One call's connection to the other ranks.
pub(super) struct Comm<'a> {
    pub(super) call: &'a Call,
    pub(super) own: &'a Tensors<'a>,
    pub(super) me: usize,
    pub(super) check: HeaderCheck<'a>,
    /// By rank, once the call is open.
    pub(super) peers: Vec<PeerTensors<'a>>,
    pub(super) pool: &'a ThreadPool,
    status: &'a StatusBuffer,
    interrupt: Option<&'a Interrupt>,
    epoch: u64,
}

impl<'a> Comm<'a> {
    pub(super) fn new(
        call: &'a Call,
        own: &'a Tensors<'a>,
        status: &'a StatusBuffer,
        pool: &'a ThreadPool,
        interrupt: Option<&'a Interrupt>,
    ) -> Self {
        let check = own.header_check(status);
        let epoch = check.epoch;
        let me = call.rank as usize;
        Self { call, own, me, check, peers: Vec::new(), pool, status, interrupt, epoch }
    }

    /// The ranks that are not masked.
    pub(super) fn active(&self) -> impl Iterator<Item = usize> {
        self.check.membership.active.iter().copied()
    }

    /// Whether a slot names an expert of a rank that is not masked.
    pub(super) fn is_live(&self, slot: &SendSlot) -> bool {
        slot.flags != 0 && !self.own.is_masked(slot.rank.into())
    }

    pub(super) fn slots(&self, token: usize) -> Span<'a, SendSlot> {
        self.own.plan.slots.row(token, self.call.plan.topk as usize)
    }

    /// Calls `visit` with each group of entries that `source`'s tokens of one chunk made here, and
    /// with the index of the group's first.
    pub(super) fn each_group(
        &self,
        source: usize,
        chunk: usize,
        mut visit: impl FnMut(usize, &[RecvEntry]),
    ) {
        let bounds = self.own.plan.chunk_entries.row(source, self.call.plan.chunk_stride as usize);
        let mut first = bounds.get(chunk) as usize;
        let entries = self.own.plan.entries.slice(first..bounds.get(chunk + 1) as usize).to_vec();
        for group in entries.chunk_by(|a, b| a.token == b.token) {
            visit(first, group);
            first += group.len();
        }
    }

    /// A token's cell of the staging ring, in the window of `rank`.
    pub(super) fn ring_cell(&self, rank: usize, token: usize) -> Span<'a> {
        let cell = token % (self.call.ring.chunks * self.call.chunk_tokens) as usize;
        let ring = self.own.window_of(rank).at(self.call.layout.ring as usize);
        ring.row(cell, self.call.ring.cell_bytes as usize)
    }

    /// Masks the ranks that do not begin this call in time. A late rank's start and its peers'
    /// attempts to mask it are atomics on one word, so all ranks agree on which came first.
    pub(super) fn mask_missing_ranks(self) {
        self.word(self.me, ENTERED_EPOCH, 0).fetch_max(self.epoch, Relaxed);
        let deadline = Instant::now() + Duration::from_nanos(self.call.timeout_ns);
        let gives_up = || self.timed_out_rank().is_some() || self.is_poisoned();
        for rank in self.active() {
            let entered_epoch = self.word(rank, ENTERED_EPOCH, 0);
            self.wait_for(rank, deadline, || {
                entered_epoch.load(Relaxed) >= self.epoch || gives_up()
            });
            if gives_up() {
                return;
            }
            let set_masked_bit = |seen| (seen < self.epoch).then_some(seen | MASKED_BIT);
            let (Ok(seen) | Err(seen)) =
                entered_epoch.fetch_update(Relaxed, Relaxed, set_masked_bit);
            if seen & !MASKED_BIT < self.epoch {
                self.own.mask(rank);
            }
        }
    }

    /// Runs `work` between the opening and the close of a call on a routed plan, and says
    /// whether all ranks completed it.
    pub(super) fn run_between_barriers(mut self, work: impl FnOnce(&Self)) -> bool {
        if self.is_poisoned() {
            return false;
        }
        let action = self.open(self.check.planned_header(&self.own.plan.summary.get(0)));
        if action == Action::Proceed {
            work(&self);
        }
        action != Action::Poisoned && self.close() && action == Action::Proceed
    }

    /// Whether this rank makes no more calls, which is reported if its peers have masked it.
    pub(super) fn is_poisoned(&self) -> bool {
        if self.own.is_masked_by_peers() {
            self.check.report(Fault::Masked, self.me, [0; 4]);
        }
        self.status.is_poisoned()
    }

    /// Exchanges headers with all ranks.
    pub(super) fn open(&mut self, mut header: CallHeader) -> Action {
        header.set_field(kernel_args::FIELD_MASK, self.check.membership.mask);
        self.active().for_each(|rank| self.own.window_of(rank).at(HEADERS).set(self.me, header));
        if !self.barrier(OPENED, self.epoch) {
            return Action::Skip;
        }
        let mut headers = vec![CallHeader::default(); self.call.ranks as usize];
        self.active().for_each(|rank| headers[rank] = self.own.window.at(HEADERS).get(rank));
        self.check.headers = headers;
        let action = self.check.action();
        if action == Action::Proceed {
            // SAFETY: these are this call's headers, and the check found that they agree.
            let of_peer = |(rank, header)| unsafe { self.own.of_peer(rank, header) };
            self.peers = self.check.headers.iter().enumerate().map(of_peer).collect();
        }
        action
    }

    /// Runs `produce`, then `consume`, over the chunks that fit the ring at once. Without
    /// `staged`, neither depends on another rank's.
    pub(super) fn in_rounds(
        &self,
        staged: bool,
        produce: impl Fn(Range<usize>),
        consume: impl Fn(Range<usize>),
    ) {
        let tokens = self.peers.iter().map(|peer| peer.token_count).max().unwrap_or(0);
        let chunks = tokens.div_ceil(self.call.chunk_tokens as usize);
        let per_round = if staged { self.call.ring.chunks as usize } else { chunks.max(1) };
        for (round, first) in (0..chunks).step_by(per_round).enumerate() {
            let flag = self.epoch << kernel_args::CHUNK_BITS | (round as u64 + 1);
            let barrier = |flags: u64| !staged || self.barrier(flags as usize, flag);
            if round > 0 && !barrier(self.call.layout.expert_flags) {
                return;
            }
            produce(first..first + per_round);
            if !barrier(self.call.layout.src_flags) {
                return;
            }
            consume(first..first + per_round);
        }
    }

    /// Runs `work` on this rank's tokens in `chunks`. It returns the bytes that crossed ranks.
    pub(super) fn each_token(
        &self,
        chunks: Range<usize>,
        work: impl Fn(Range<usize>) -> usize + Sync,
    ) {
        let (size, tokens) = (self.call.chunk_tokens as usize, self.call.header.tokens as usize);
        let chunks = chunks.start..chunks.end.min(tokens.div_ceil(size));
        self.run_jobs(chunks, |chunk| work(chunk * size..tokens.min((chunk + 1) * size)));
    }

    /// Runs `work` on each rank and each of its chunks in `chunks`. It returns the bytes that
    /// crossed ranks.
    pub(super) fn each_peer_chunk(
        &self,
        chunks: Range<usize>,
        work: impl Fn(usize, usize) -> usize + Sync,
    ) {
        let (ranks, size) = (self.peers.len(), self.call.chunk_tokens as usize);
        self.run_jobs(chunks.start * ranks..chunks.end * ranks, |job| {
            let (rank, chunk) = ((job + self.me) % ranks, job / ranks);
            if chunk * size < self.peers[rank].token_count { work(rank, chunk) } else { 0 }
        });
    }

    fn run_jobs(&self, jobs: Range<usize>, job: impl Fn(usize) -> usize + Sync) {
        let bytes: usize = match jobs.len() {
            // Waking the pool would take longer than one small job.
            0 | 1 => jobs.map(job).sum(),
            _ => self.pool.install(|| jobs.into_par_iter().map(&job).sum()),
        };
        self.word(self.me, REMOTE_BYTES, 0).fetch_add(bytes as u64, Relaxed);
    }

    /// Says whether every rank completed the call. If not, it finds out who is missing, as
    /// `find_missing_ranks` in `csrc/throughput/barrier.cuh` does.
    pub(super) fn close(&self) -> bool {
        if self.timed_out_rank().is_none()
            && self.barrier(CLOSED, self.epoch)
            && self.timed_out_rank().is_none()
        {
            self.word(self.me, COMPLETED_CALLS, 0).store(self.epoch, Relaxed);
            return true;
        }
        // A masked rank must not abort the others, which carry on without it.
        if self.own.is_masked_by_peers() {
            self.check.report(Fault::Masked, self.me, [0; 4]);
            return false;
        }
        let timed_out_rank = self.timed_out_rank().unwrap_or(self.me);
        for rank in self.active() {
            self.word(rank, TIMED_OUT_RANK, 0).store(timed_out_rank as u64 + 1, Relaxed);
            self.word(rank, CLOSED, self.me).store(self.epoch + 1, Release);
        }
        let timeout = self.call.timeout_ns.min(kernel_args::GRACE_NS.into());
        let deadline = Instant::now() + Duration::from_nanos(timeout);
        let answers =
            |&rank: &usize| wait_until(deadline, || self.has_reached(CLOSED, rank, self.epoch));
        self.check.report_silent(self.active().filter(|rank| !answers(rank)), timed_out_rank);
        false
    }

    /// Sets this rank's flag at every rank, and waits for all of theirs.
    fn barrier(&self, flags: usize, value: u64) -> bool {
        self.active().for_each(|rank| self.word(rank, flags, self.me).store(value, Release));
        let deadline = Instant::now() + Duration::from_nanos(self.call.timeout_ns);
        self.active().all(|rank| {
            let done = || self.has_reached(flags, rank, value) || self.timed_out_rank().is_some();
            if !self.wait_for(rank, deadline, done) {
                self.word(self.me, TIMED_OUT_RANK, 0).store(rank as u64 + 1, Relaxed);
            }
            self.timed_out_rank().is_none()
        })
    }

    fn has_reached(&self, flags: usize, rank: usize, value: u64) -> bool {
        has_reached(self.word(self.me, flags, rank), value)
    }

    /// Returns false at the deadline, or when the caller interrupts.
    pub(super) fn wait_for(&self, rank: usize, deadline: Instant, done: impl Fn() -> bool) -> bool {
        if done() {
            return true;
        }
        let (start, mut poller) = (Instant::now(), self.interrupt.map(Interrupt::poller));
        let ended = wait_until(deadline, || done() || poller.as_mut().is_some_and(|poll| poll()));
        let waited = start.elapsed().as_nanos() as u64;
        self.word(self.me, WAITED_NS, rank).fetch_add(waited, Relaxed);
        ended && done()
    }

    pub(super) fn timed_out_rank(&self) -> Option<usize> {
        (self.word(self.me, TIMED_OUT_RANK, 0).load(Relaxed) as usize).checked_sub(1)
    }

    fn word(&self, rank: usize, offset: usize, index: usize) -> &AtomicU64 {
        self.own.word(rank, offset, index)
    }
}

pub(super) fn has(flags: u8, flag: kernel_args::SlotFlag) -> bool {
    u32::from(flags) & flag == flag
}
