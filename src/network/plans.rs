//! Cuts a routed plan into chunks, each with a plan for the home and one for the domain.
//!
//! A chunk's staging memory has a region of rows for each source of this rank, then the rows for
//! other domains. A region holds the source's tokens that name this domain, in their order. The
//! regions are this rank's tokens in the call within the domain.

use std::ops::Range;

use super::memory::download;
use super::wire::Wire;
use super::{Domains, Outcome};
use crate::abi;
use crate::engine::Engine;
use crate::error::Result;

const WHOLE_GROUP: u8 = (abi::SLOT_ROUTED | abi::SLOT_ALONE) as u8;

/// A plan in host memory.
pub(super) struct Routed {
    pub(super) header: abi::PlanHeader,
    pub(super) slots: Vec<abi::Slot>,
    pub(super) entries: Vec<abi::Entry>,
    sources: Vec<abi::Source>,
}

impl Routed {
    /// # Safety
    /// The plan of `call` must be routed and without overflow, with this header.
    pub(super) unsafe fn download(
        engine: &mut Engine,
        call: &abi::Call,
        header: abi::PlanHeader,
    ) -> Result<Self> {
        let (plan, ranks) = (call.plan, call.ranks as usize);
        // SAFETY: the caller's contract.
        unsafe {
            let sources: Vec<abi::Source> = download(engine, plan.sources, ranks + 1)?;
            let slots = download(engine, plan.slots, header.tokens as usize * plan.topk as usize)?;
            let entries = download(engine, plan.entries, sources[ranks].first_entry as usize)?;
            Ok(Self { header, slots, entries, sources })
        }
    }

    pub(super) fn entries_of(&self, source: usize) -> &[abi::Entry] {
        let [first, end] = [source, source + 1].map(|rank| self.sources[rank].first_entry as usize);
        &self.entries[first..end]
    }
}

/// Plans that are built in host memory, to be uploaded together.
#[derive(Default)]
pub(super) struct Tables(pub(super) Vec<u128>);

impl Tables {
    /// Returns the offset of `items`, which are plain structures without padding.
    fn push<T: Copy>(&mut self, items: &[T]) -> u64 {
        let (start, bytes) = (self.0.len(), size_of_val(items));
        self.0.resize(start + bytes.div_ceil(size_of::<u128>()), 0);
        // SAFETY: the vector has just grown by at least `bytes`.
        unsafe {
            items
                .as_ptr()
                .cast::<u8>()
                .copy_to_nonoverlapping(self.0[start..].as_mut_ptr().cast(), bytes)
        };
        (start * size_of::<u128>()) as u64
    }

    /// A routed plan, at offsets from the start of the tables. Every source has as many tokens as
    /// `slots`, and its `entries` are in their order.
    pub(super) fn plan(
        &mut self,
        call: &abi::Call,
        topk: u32,
        slots: &[abi::Slot],
        entries: &[Vec<abi::Entry>],
    ) -> Subplan {
        let tokens = slots.len() as u32 / topk;
        let chunk_stride = tokens.div_ceil(call.chunk_tokens) + 1;
        let (mut sources, mut bounds, mut first_entry) = (Vec::new(), Vec::new(), 0);
        for entries in entries {
            sources.push(abi::Source { first_entry, outbox_entry: 0, tokens });
            let before =
                |chunk| entries.partition_point(|entry| entry.token < chunk * call.chunk_tokens);
            bounds.extend((0..chunk_stride).map(|chunk| first_entry + before(chunk) as u32));
            first_entry += entries.len() as u32;
        }
        sources.push(abi::Source { first_entry, ..Default::default() });
        let plan = abi::PlanRef {
            header: self.push(&[abi::PlanHeader { tokens, id: 1, ..Default::default() }]),
            sources: self.push(&sources),
            slots: self.push(slots),
            entries: self.push(&entries.concat()),
            chunk_entries: self.push(&bounds),
            topk,
            chunk_stride,
            alignment: 1,
            ..call.plan
        };
        Subplan { plan, tokens }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Subplan {
    plan: abi::PlanRef,
    pub(super) tokens: u32,
}

impl Subplan {
    /// `call` on this plan, once the tables lie at `base`.
    pub(super) fn apply(&self, base: u64, mut call: abi::Call) -> abi::Call {
        call.plan = self.plan;
        let abi::PlanRef { header, sources, slots, entries, chunk_entries, .. } = &mut call.plan;
        [header, sources, slots, entries, chunk_entries]
            .into_iter()
            .for_each(|offset| *offset += base);
        call.greeting.tokens = self.tokens;
        call
    }
}

/// Staged rows that travel to or from one rank.
pub(super) struct Batch {
    pub(super) peer: usize,
    pub(super) rows: Range<usize>,
}

pub(super) struct Chunk {
    pub(super) first_token: usize,
    /// Between this rank's tokens and the staged rows: a row for each token and domain.
    pub(super) home: Subplan,
    /// Between the regions and the experts' rows.
    pub(super) domain: Subplan,
    pub(super) with_proxies: Vec<Batch>,
    pub(super) with_sources: Vec<Batch>,
}

/// Which tokens travel where in one call.
pub(super) struct Traffic<'a> {
    domains: &'a Domains,
    plan: &'a Routed,
    topk: usize,
    /// By domain: this rank's tokens that name it.
    outgoing: Vec<Vec<u32>>,
    /// By source: its tokens that name this rank's domain.
    incoming: Vec<Vec<u32>>,
    /// By source, for this rank's own sources: the slots of those tokens.
    slots: Vec<Vec<abi::Slot>>,
}

impl<'a> Traffic<'a> {
    /// Collective.
    pub(super) fn exchange(
        wire: &mut Wire,
        domains: &'a Domains,
        plan: &'a Routed,
        topk: usize,
    ) -> Outcome<Self> {
        let mut outgoing = vec![Vec::new(); domains.count()];
        for (token, slots) in (0..).zip(plan.slots.chunks(topk)) {
            for slot in slots.iter().filter(|slot| slot.flags != 0) {
                let tokens: &mut Vec<u32> = &mut outgoing[domains.of_rank[usize::from(slot.rank)]];
                tokens.extend((tokens.last() != Some(&token)).then_some(token));
            }
        }
        let bitmap = |tokens: &Vec<u32>| {
            let mut bits = vec![0_u8; (plan.header.tokens as usize).div_ceil(8)];
            tokens.iter().for_each(|&token| bits[token as usize / 8] |= 1 << (token % 8));
            bits
        };
        let bitmaps: Vec<_> = outgoing.iter().map(bitmap).collect();
        let bitmaps = domains.of_rank.iter().map(|&domain| bitmaps[domain].clone()).collect();
        let bitmaps =
            wire.exchange(bitmaps, |source| (plan.sources[source].tokens as usize).div_ceil(8))?;
        let tokens_in = |bits: &Vec<u8>| -> Vec<u32> {
            (0..8 * bits.len() as u32)
                .filter(|token| bits[*token as usize / 8] >> (token % 8) & 1 != 0)
                .collect()
        };
        let incoming: Vec<_> = bitmaps.iter().map(tokens_in).collect();

        let mut slots = vec![Vec::new(); domains.ranks()];
        for (domain, tokens) in outgoing.iter().enumerate() {
            let of_tokens =
                tokens.iter().flat_map(|&token| &plan.slots[token as usize * topk..][..topk]);
            let elsewhere = |slot: &abi::Slot| domains.of_rank[usize::from(slot.rank)] != domain;
            slots[domains.proxy_in(domain)] = of_tokens
                .map(|slot| if elsewhere(slot) { abi::Slot::default() } else { *slot })
                .collect();
        }
        let me = domains.entrance(domains.rank).member;
        let expected = |source: usize| {
            usize::from(domains.entrance(source).member == me) * incoming[source].len() * topk
        };
        let slots = wire.exchange(slots, expected)?;
        Ok(Self { domains, plan, topk, outgoing, incoming, slots })
    }

    /// The chunk of all ranks' `tokens`. A region has as many rows as the range is long.
    pub(super) fn chunk(
        &self,
        call: &abi::Call,
        tables: &mut Tables,
        tokens: Range<usize>,
    ) -> Chunk {
        let (home_slots, with_proxies) = self.home_slots(&tokens);
        let mut home = tables.plan(call, call.plan.topk, &home_slots, &[Vec::new()]);
        (home.plan.expert_major, home.plan.local_experts) = (0, 0);

        let mut slots =
            vec![abi::Slot::default(); self.domains.regions() * tokens.len() * self.topk];
        let mut with_sources = Vec::new();
        let me = self.domains.entrance(self.domains.rank).member;
        for (region, source) in self.domains.sources_of(me).into_iter().enumerate() {
            let (taken, first_row) =
                (within(&self.incoming[source], &tokens), region * tokens.len());
            let theirs = &self.slots[source][taken.start * self.topk..taken.end * self.topk];
            for (to, slot) in slots[first_row * self.topk..]
                .iter_mut()
                .zip(theirs)
                .filter(|(_, slot)| slot.flags != 0)
            {
                *to = abi::Slot {
                    rank: self.domains.entrance(slot.rank.into()).member as u8,
                    ..*slot
                };
            }
            if region > 0 {
                with_sources.push(Batch { peer: source, rows: first_row..first_row + taken.len() });
            }
        }
        let entries: Vec<_> = (0..self.domains.own().len())
            .map(|member| self.entries_from(member, &tokens))
            .collect();
        let domain = tables.plan(call, call.plan.topk, &slots, &entries);
        Chunk { first_token: tokens.start, home, domain, with_proxies, with_sources }
    }

    /// A token's row for a domain stands at its last slot that names that domain.
    fn home_slots(&self, tokens: &Range<usize>) -> (Vec<abi::Slot>, Vec<Batch>) {
        let own = self.plan.header.tokens as usize;
        let mut slots =
            vec![abi::Slot::default(); (tokens.end.min(own) - tokens.start.min(own)) * self.topk];
        let (mut batches, mut next_row) = (Vec::new(), self.domains.regions() * tokens.len());
        for (domain, all) in self.outgoing.iter().enumerate() {
            let (sent, mut first_row) = (&all[within(all, tokens)], 0);
            if domain != self.domains.own_domain() {
                (first_row, next_row) = (next_row, next_row + sent.len());
                batches
                    .push(Batch { peer: self.domains.proxy_in(domain), rows: first_row..next_row });
            }
            for (row, &token) in (first_row as u32..).zip(sent) {
                let names_domain = |slot: &abi::Slot| {
                    slot.flags != 0 && self.domains.of_rank[usize::from(slot.rank)] == domain
                };
                let routed = &self.plan.slots[token as usize * self.topk..][..self.topk];
                let last = routed.iter().rposition(names_domain).unwrap_or(0);
                slots[(token as usize - tokens.start) * self.topk + last] = lone_slot(row, 0, 1.0);
            }
        }
        (slots, batches)
    }

    /// This rank's entries whose tokens come through `member`, numbered as they lie there.
    fn entries_from(&self, member: usize, tokens: &Range<usize>) -> Vec<abi::Entry> {
        let mut entries = Vec::new();
        for (region, source) in self.domains.sources_of(member).into_iter().enumerate() {
            let (all, sent) = (self.plan.entries_of(source), &self.incoming[source]);
            let [first, end] = [tokens.start, tokens.end]
                .map(|token| all.partition_point(|entry| (entry.token as usize) < token));
            let sent = &sent[within(sent, tokens)];
            entries.extend(all[first..end].iter().map(|entry| {
                let position = sent.partition_point(|&token| token < entry.token);
                abi::Entry {
                    token: (region * tokens.len() + position) as u32,
                    label: member as u16,
                    ..*entry
                }
            }));
        }
        entries
    }
}

/// A plan in which each of some rows is a token of its own, with the row's weight.
pub(super) fn rows_as_tokens(
    call: &abi::Call,
    tables: &mut Tables,
    weights: &[Option<f32>],
) -> Subplan {
    let (mut slots, mut entries) = (vec![abi::Slot::default(); weights.len()], Vec::new());
    for (row, weight) in (0..).zip(weights).filter_map(|(row, weight)| Some((row, (*weight)?))) {
        slots[row as usize] = lone_slot(row, entries.len() as u32, weight);
        entries.push(abi::Entry {
            token: row,
            row,
            weight,
            flags: WHOLE_GROUP,
            ..Default::default()
        });
    }
    tables.plan(call, 1, &slots, &[entries])
}

fn lone_slot(row: u32, entry: u32, weight: f32) -> abi::Slot {
    abi::Slot { row, entry, weight, flags: WHOLE_GROUP, ..Default::default() }
}

/// The part of a sorted list that lies in `tokens`.
fn within(sorted: &[u32], tokens: &Range<usize>) -> Range<usize> {
    let below = |bound: usize| sorted.partition_point(|&token| (token as usize) < bound);
    below(tokens.start)..below(tokens.end)
}
