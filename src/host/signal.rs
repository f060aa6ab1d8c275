//! Opening and closing a call, and the one timed wait.

use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::Job;
use crate::abi::{self, WindowHeader};

/// Waits shorter than this yield the core rather than sleep.
const EAGER_WAIT: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

const GREETINGS: usize = offset_of!(WindowHeader, signals.greetings);
const GREETED: usize = offset_of!(WindowHeader, signals.greeted);
const FINISHED: usize = offset_of!(WindowHeader, signals.finished);
const SUSPECT: usize = offset_of!(WindowHeader, signals.suspect);
const COMPLETED_CALLS: usize = offset_of!(WindowHeader, control.completed_calls);
const REMOTE_BYTES: usize = offset_of!(WindowHeader, control.remote_bytes);
const WINDOWS: usize = offset_of!(WindowHeader, directory.windows);
const REGIONS: usize = offset_of!(WindowHeader, directory.regions);

/// One call's connection to the other ranks.
pub(super) struct Link<'a> {
    pub(super) job: Job<'a>,
    pub(super) epoch: u64,
    pub(super) peers: Vec<abi::Peer>,
    pub(super) greetings: Vec<abi::Greeting>,
}

pub(super) enum Verdict {
    Proceed,
    /// Nothing may move, but the call must still be closed.
    Skip,
    /// The ranks disagree, and each knows it: nobody closes the call.
    Spent,
}

impl<'a> Link<'a> {
    pub(super) fn new(job: Job<'a>) -> Self {
        let windows = job.read::<u64>(job.window + WINDOWS as u64, 0..job.ranks as usize);
        let peers = windows.iter().map(|&window| abi::Peer { window, ..Default::default() });
        let mut link = Self { job, epoch: 0, peers: peers.collect(), greetings: Vec::new() };
        link.epoch = link.word(job.me(), COMPLETED_CALLS, 0).load(Relaxed) + 1;
        link
    }

    /// Runs `work` between the opening and the close of a call on a routed plan, and says
    /// whether all ranks completed it.
    pub(super) fn exchange(mut self, work: impl FnOnce(&Self)) -> bool {
        if self.is_spent() {
            return false;
        }
        let header: abi::PlanHeader = self.job.get(self.job.plan.header, 0);
        let mut greeting = self.job.greeting;
        greeting.set_term(abi::TERM_PLAN, header.id);
        greeting.needed_rows = header.rows;
        match self.open(greeting) {
            Verdict::Proceed => {
                work(&self);
                self.close()
            }
            Verdict::Skip => {
                self.close();
                false
            }
            Verdict::Spent => false,
        }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.job.get::<abi::Report>(self.job.reports, abi::CLASS_FATAL as usize).fault != 0
    }

    pub(super) fn open(&mut self, greeting: abi::Greeting) -> Verdict {
        let job = self.job;
        for peer in &self.peers {
            job.set(peer.window + GREETINGS as u64, job.me(), greeting);
        }
        if !self.meet(GREETED, self.epoch) {
            return Verdict::Skip;
        }
        self.greetings = job.read(job.window + GREETINGS as u64, 0..self.peers.len()).to_vec();
        if let Some((rank, term)) = self.first_disagreement() {
            let [expected, found] = [0, rank].map(|rank| self.greetings[rank].terms[term].into());
            self.report(abi::FAULT_MISMATCH, rank, [term as i64, expected, found, 0]);
            return Verdict::Spent;
        }
        for (rank, (peer, theirs)) in self.peers.iter_mut().zip(&self.greetings).enumerate() {
            peer.rows = resolve(job, rank, theirs.rows_place);
            peer.scales = resolve(job, rank, theirs.scales_place);
            peer.tokens = resolve(job, rank, theirs.tokens_place);
            peer.token_count = theirs.tokens;
        }
        if self.overflow() == 0 { Verdict::Proceed } else { Verdict::Skip }
    }

    fn first_disagreement(&self) -> Option<(usize, usize)> {
        self.greetings.iter().enumerate().find_map(|(rank, theirs)| {
            let mut terms = theirs.terms.iter().zip(self.greetings[0].terms);
            Some((rank, terms.position(|(&theirs, ours)| theirs != ours)?))
        })
    }

    /// The most rows that any rank lacks, which is reported unless it is 0.
    pub(super) fn overflow(&self) -> u32 {
        let lack = |theirs: &abi::Greeting| theirs.needed_rows.saturating_sub(theirs.room_rows);
        let worst = self.greetings.iter().enumerate().rev().max_by_key(|(_, theirs)| lack(theirs));
        let Some((rank, theirs)) = worst.filter(|(_, theirs)| lack(theirs) > 0) else { return 0 };
        let details = [theirs.needed_rows.into(), theirs.room_rows.into(), 0, 0];
        self.report(abi::FAULT_BUDGET, rank, details);
        lack(theirs)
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
        let chunks = tokens.div_ceil(self.job.chunk_tokens) as usize;
        let per_round = if staged { self.job.ring.chunks as usize } else { chunks.max(1) };
        for (round, first) in (0..chunks).step_by(per_round).enumerate() {
            let flag = self.epoch << abi::CHUNK_BITS | round as u64;
            let meet = |flags: u64| !staged || self.meet(flags as usize, flag);
            if round > 0 && !meet(self.job.layout.from_experts) {
                return;
            }
            produce(first..first + per_round);
            if !meet(self.job.layout.from_homes) {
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
        let (size, tokens) = (self.job.chunk_tokens as usize, self.job.greeting.tokens as usize);
        let chunks = chunks.start..chunks.end.min(tokens.div_ceil(size));
        let tokens_of = |chunk: usize| chunk * size..tokens.min((chunk + 1) * size);
        self.count_remote(chunks.into_par_iter().map(|chunk| work(tokens_of(chunk))).sum());
    }

    /// Runs `work` on each rank and each of its chunks in `chunks`, likewise.
    pub(super) fn each_peer_chunk(
        &self,
        chunks: Range<usize>,
        work: impl Fn(usize, usize) -> usize + Sync,
    ) {
        let ranks = self.peers.len();
        let jobs = (chunks.start * ranks..chunks.end * ranks).into_par_iter();
        let remote = jobs.map(|job| ((job + self.job.me()) % ranks, job / ranks)).filter_map(
            |(rank, chunk)| {
                let tokens = self.peers[rank].token_count;
                (chunk < tokens.div_ceil(self.job.chunk_tokens) as usize).then(|| work(rank, chunk))
            },
        );
        self.count_remote(remote.sum());
    }

    fn count_remote(&self, bytes: usize) {
        self.word(self.job.me(), REMOTE_BYTES, 0).fetch_add(bytes as u64, Relaxed);
    }

    /// Says whether every rank completed the call. If not, it finds out who is missing: ranks
    /// that were only waiting for a lost one give up at once and answer here.
    pub(super) fn close(&self) -> bool {
        let me = self.job.me();
        if self.suspect().is_none() && self.meet(FINISHED, self.epoch) && self.suspect().is_none() {
            self.word(me, COMPLETED_CALLS, 0).store(self.epoch, Relaxed);
            return true;
        }
        let suspect = self.suspect().unwrap_or(me);
        for rank in 0..self.peers.len() {
            self.word(rank, SUSPECT, 0).store(suspect as u64 + 1, Relaxed);
            self.word(rank, FINISHED, me).store(self.epoch, Release);
        }
        let patience = self.job.timeout_ns.min(abi::ROLL_CALL_NS.into());
        let deadline = Instant::now() + Duration::from_nanos(patience);
        let answers = |&rank: &usize| {
            wait_until(deadline, || self.word(me, FINISHED, rank).load(Acquire) >= self.epoch)
        };
        let silent: Vec<_> = (0..self.peers.len()).filter(|rank| !answers(rank)).collect();
        let mut missing = [0; 4];
        for rank in if silent.is_empty() { vec![suspect] } else { silent } {
            missing[rank / 64] |= 1 << (rank % 64);
        }
        self.report(abi::FAULT_TIMEOUT, suspect, missing);
        false
    }

    /// Sets this rank's flag at every rank, and waits for all of theirs.
    fn meet(&self, flags: usize, value: u64) -> bool {
        let me = self.job.me();
        for rank in 0..self.peers.len() {
            self.word(rank, flags, me).store(value, Release);
        }
        let deadline = Instant::now() + Duration::from_nanos(self.job.timeout_ns);
        (0..self.peers.len()).all(|rank| {
            let arrived = || self.word(me, flags, rank).load(Acquire) >= value;
            if !wait_until(deadline, || arrived() || self.suspect().is_some()) {
                self.word(me, SUSPECT, 0).store(rank as u64 + 1, Relaxed);
            }
            self.suspect().is_none()
        })
    }

    fn suspect(&self) -> Option<usize> {
        (self.word(self.job.me(), SUSPECT, 0).load(Relaxed) as usize).checked_sub(1)
    }

    /// Keeps the first report of its class.
    pub(super) fn report(&self, fault: abi::Fault, rank: usize, details: [i64; 4]) {
        let class = match fault {
            abi::FAULT_TIMEOUT | abi::FAULT_MISMATCH => abi::CLASS_FATAL,
            abi::FAULT_BAD_EXPERT => abi::CLASS_SLOT,
            _ => abi::CLASS_CALL,
        } as usize;
        let report = &mut self.job.write::<abi::Report>(self.job.reports, class..class + 1)[0];
        if report.fault == 0 {
            let operation = self.job.greeting.term(abi::TERM_OPERATION);
            let (fault, rank) = (fault.into(), rank as u32);
            *report = abi::Report { fault, epoch: self.epoch, operation, rank, details };
        }
    }

    fn word(&self, rank: usize, offset: usize, index: usize) -> &AtomicU64 {
        let address = self.peers[rank].window as usize + offset;
        // SAFETY: these are aligned words of a mapped window, which all ranks use atomically.
        unsafe { AtomicU64::from_ptr((address as *mut u64).add(index)) }
    }
}

fn resolve(job: Job<'_>, rank: usize, place: u64) -> u64 {
    let Some(region) = (place >> abi::REGION_SHIFT).checked_sub(1) else { return 0 };
    let index = region as usize * abi::MAX_RANKS as usize + rank;
    job.get::<u64>(job.window + REGIONS as u64, index) + place % (1 << abi::REGION_SHIFT)
}

fn wait_until(deadline: Instant, done: impl Fn() -> bool) -> bool {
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
