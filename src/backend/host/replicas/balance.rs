//! Turns logical expert ids into physical ones, as `csrc/replicas/balance.cu` describes.

use std::mem::offset_of;
use std::sync::atomic::Ordering::Relaxed;

use super::planner::{Held, plan_domain};
use super::{header_with_digest, may_proceed};
use crate::backend::host::comm::Comm;
use crate::backend::host::window::EXPERT_ROWS;
use crate::kernel_args::{self, BalanceTables, Fault, IdsKind, ReplicaArgs, ReplicaHeader, Share};
use crate::protocol::routing::given_id;
use crate::protocol::span::Span;

const NONE: u32 = u32::MAX;
const HEADER_WORDS: usize = size_of::<ReplicaHeader>() / size_of::<u32>();

pub(super) struct Step<'a> {
    comm: &'a Comm<'a>,
    args: &'a ReplicaArgs,
    experts: usize,
    physical: usize,
    ids: Span<'a>,
    physical_ids: Span<'a, u32>,
    /// The caller's, or empty for the planner.
    placement: Vec<i32>,
    mapping: Span<'a, u32>,
    tables: Span<'a>,
    sent: Span<'a, u32>,
    received: Span<'a, u32>,
    received_rows: Span<'a, u32>,
}

/// What one rank has sent.
struct Message {
    header: ReplicaHeader,
    counts: Vec<u32>,
}

impl<'a> Step<'a> {
    /// # Safety
    /// As for [`Host::run`](crate::backend::host::Host::run), for a step of a balancer.
    pub(super) unsafe fn new(comm: &'a Comm<'a>) -> Self {
        let (args, balance) = (&comm.call.replicas, &comm.call.replicas.balance);
        let physical = args.header.field(kernel_args::REPLICA_PHYSICAL_EXPERTS) as usize;
        let (slots, words) = (balance.slots as usize, balance.message_words as usize);
        let id_bytes = if comm.call.ids_kind == IdsKind::I64 { 8 } else { 4 };
        // SAFETY: these are the sizes that `csrc/replica_args.h` gives.
        unsafe {
            Self {
                comm,
                args,
                experts: args.header.field(kernel_args::REPLICA_EXPERTS) as usize,
                physical,
                ids: Span::new(balance.ids, slots * id_bytes),
                physical_ids: Span::new(balance.physical_ids, slots),
                placement: Span::new(balance.placement, physical).to_vec(),
                mapping: Span::new(args.mapping, (args.members * args.spares) as usize),
                tables: Span::new(balance.tables, size_of::<BalanceTables>()),
                sent: Span::new(balance.sent, balance.sent_messages as usize * words),
                received: Span::new(balance.received, comm.call.ranks as usize * words),
                received_rows: Span::new(balance.received_rows, 1),
            }
        }
    }

    pub(super) fn count(&self) {
        let mut counts = vec![0; self.experts];
        for slot in 0..self.physical_ids.len() {
            if let Some(expert) = self.expert_of(slot) {
                self.physical_ids.set(slot, counts[expert]);
                counts[expert] += 1;
            }
        }
        let header = header_with_digest(self.comm, &self.placement);
        for index in 0..self.args.balance.sent_messages as usize {
            let message = self.sent.row(index, self.args.balance.message_words as usize);
            message.at(0).set(0, header);
            message.slice(HEADER_WORDS..HEADER_WORDS + self.experts).write(&counts);
        }
    }

    pub(super) fn share(&self) {
        self.mapping.fill(NONE);
        let Some(messages) = self.checked_messages() else { return };
        let slots_of = |expert: usize, ranks: u32| -> u64 {
            let senders = messages.iter().filter(|message| message.header.rank < ranks);
            senders.map(|message| u64::from(message.counts[expert])).sum()
        };
        let totals: Vec<_> = (0..self.experts).map(|expert| slots_of(expert, NONE)).collect();
        let live: Vec<_> = messages.iter().map(|message| message.header.rank as usize).collect();
        let placement = match self.placement.is_empty() {
            true => self.plan(&totals, &live),
            false => self.split_evenly(&totals, &live),
        };

        // From the last copy to the first, so that each is put at the head of its list.
        let (mut first_copy, mut ends) = (vec![NONE; self.experts], totals.clone());
        for (copy, held) in placement.iter().enumerate().rev() {
            let Some(Held { expert, rows: rows @ 1.. }) = *held else { continue };
            let end = ends[expert].saturating_sub(slots_of(expert, self.comm.call.rank)) as u32;
            self.shares().set(copy, Share { end, next: first_copy[expert] });
            (first_copy[expert], ends[expert]) = (copy as u32, ends[expert] - rows);
        }
        self.first_copy().row(0, self.experts).write(&first_copy);
    }

    pub(super) fn rewrite(&self) {
        let has_failed = self.comm.is_poisoned();
        for slot in 0..self.physical_ids.len() {
            let expert = self.expert_of(slot).filter(|_| !has_failed);
            let mut copy = expert.map_or(NONE, |expert| self.first_copy().get(expert));
            while copy != NONE && self.physical_ids.get(slot) >= self.shares().get(copy as _).end {
                copy = self.shares().get(copy as _).next;
            }
            self.physical_ids.set(slot, copy);
        }
        // Only now, since on this backend the dispatch of the messages would have returned it.
        let is_bad = |&slot: &usize| self.id(slot) != -1 && self.expert_of(slot).is_none();
        if let Some(slot) = (0..self.physical_ids.len()).find(is_bad) {
            let (topk, experts) = (self.args.balance.topk as usize, self.experts as i64);
            let details = [(slot / topk) as i64, (slot % topk) as i64, self.id(slot), experts];
            self.comm.check.report(Fault::BadExpert, self.comm.me, details);
        }
    }

    fn checked_messages(&self) -> Option<Vec<Message>> {
        let (comm, balance) = (self.comm, &self.args.balance);
        if comm.is_poisoned() {
            return None;
        }
        // The dispatch has counted the messages as rows of the first expert.
        let rows = self.received_rows.get(0);
        comm.own.own_word(EXPERT_ROWS, 0).fetch_sub(rows.into(), Relaxed);

        let read = |index: u32| {
            let words = self.received.row(index as usize, balance.message_words as usize);
            let counts = words.slice(HEADER_WORDS..HEADER_WORDS + self.experts).to_vec();
            Message { header: words.at(0).get(0), counts }
        };
        let senders = (rows / balance.message_rows).min(comm.call.ranks);
        let messages: Vec<_> = (0..senders).map(read).collect();
        let headers: Vec<_> = messages.iter().map(|message| message.header).collect();
        if headers.is_empty() || headers.iter().any(|header| header.rank >= comm.call.ranks) {
            comm.check.report(Fault::Malformed, comm.me, [0; 4]);
            return None;
        }
        may_proceed(comm, &headers, &self.placement).then_some(messages)
    }

    /// Plans every domain, and writes the mapping of this rank's.
    fn plan(&self, totals: &[u64], live: &[usize]) -> Vec<Option<Held>> {
        let (own, spares) = (self.args.own_experts as usize, self.args.spares as usize);
        let at_home = |copy: usize| {
            let (rank, index) = (copy / (own + spares), copy % (own + spares));
            let expert = rank * own + index;
            (index < own).then(|| Held { expert, rows: totals[expert] })
        };
        let mut placement: Vec<_> = (0..self.physical).map(at_home).collect();
        let [domain_of, member_of] =
            [offset_of!(BalanceTables, domain_of), offset_of!(BalanceTables, member_of)]
                .map(|table| move |rank: usize| self.tables.at::<u32>(table).get(rank) as usize);
        let members_of = |domain: usize| -> Vec<_> {
            live.iter().copied().filter(|&rank| domain_of(rank) == domain).collect()
        };
        for domain in 0..self.comm.call.ranks as usize {
            plan_domain(self.args, &members_of(domain), &mut placement);
        }
        for rank in members_of(domain_of(self.comm.me)) {
            for spare in 0..spares {
                if let Some(Held { expert, .. }) = placement[rank * (own + spares) + own + spare] {
                    let in_domain = member_of(expert / own) * own + expert % own;
                    self.mapping.set(member_of(rank) * spares + spare, in_domain as u32);
                }
            }
        }
        placement
    }

    /// Splits each expert's rows among those of its copies whose ranks are not masked.
    fn split_evenly(&self, totals: &[u64], live: &[usize]) -> Vec<Option<Held>> {
        let mut copies_of = vec![Vec::new(); self.experts];
        for (copy, &id) in self.placement.iter().enumerate().filter(|(_, id)| **id >= 0) {
            copies_of[id as usize].push(copy);
        }
        if let Some(absent) = copies_of.iter().position(Vec::is_empty) {
            let details = [-1, absent as i64, self.experts as i64, 0];
            self.comm.check.report(Fault::BadPlacement, self.comm.me, details);
        }
        let per_rank = self.physical / self.comm.call.ranks as usize;
        let mut placement = vec![None; self.physical];
        for (expert, mut copies) in copies_of.into_iter().enumerate() {
            copies.retain(|copy| live.contains(&(copy / per_rank)));
            let mut left = totals[expert];
            for (served, &copy) in copies.iter().enumerate() {
                let rows = left.div_ceil((copies.len() - served) as u64);
                placement[copy] = Some(Held { expert, rows });
                left -= rows;
            }
        }
        placement
    }

    fn id(&self, slot: usize) -> i64 {
        given_id(self.comm.call, self.ids, slot)
    }

    fn expert_of(&self, slot: usize) -> Option<usize> {
        usize::try_from(self.id(slot)).ok().filter(|&expert| expert < self.experts)
    }

    fn first_copy(&self) -> Span<'a, u32> {
        self.tables.at(offset_of!(BalanceTables, first_copy))
    }

    fn shares(&self) -> Span<'a, Share> {
        self.tables.at(offset_of!(BalanceTables, shares))
    }
}
