//! Routing on the host, step by step as `csrc/throughput/route.cu` does it. Between the steps the
//! caller exchanges counts and entries with the other ranks, in whatever way it reaches them.

use std::ops::Range;

use super::call_header::HeaderCheck;
use super::layout::bins;
use super::span::Span;
use crate::api::plan::first_expert;
use crate::kernel_args::{self, Call, Fault, IdsKind, PlanSummary, RecvEntry, SendSlot, Source};

/// The tables of a plan in host memory. `PlanRef` describes each.
#[derive(Clone, Copy)]
pub(crate) struct PlanTables<'a> {
    pub(crate) summary: Span<'a, PlanSummary>,
    pub(crate) sources: Span<'a, Source>,
    pub(crate) slots: Span<'a, SendSlot>,
    pub(crate) entries: Span<'a, RecvEntry>,
    pub(crate) chunk_entries: Span<'a, u32>,
    pub(crate) expert_counts: Span<'a, u32>,
    pub(crate) expert_offsets: Span<'a, u32>,
    row_ids: Span<'a, i32>,
    row_weights: Span<'a, f32>,
}

impl PlanTables<'_> {
    /// # Safety
    /// The call's plan must be in host memory, and be left to these tables while they live.
    pub(crate) unsafe fn new(call: &Call) -> Self {
        let (plan, ranks) = (call.plan, call.ranks as usize);
        let values = plan.budget as usize * plan.weights_per_row() as usize;
        // SAFETY: `PlanRef` gives its tables these lengths.
        unsafe {
            Self {
                summary: Span::new(plan.summary, 1),
                sources: Span::new(plan.sources, ranks + 1),
                slots: Span::new(plan.slots, call.slots()),
                entries: Span::new(plan.entries, plan.entry_capacity as usize),
                chunk_entries: Span::new(plan.chunk_entries, ranks * plan.chunk_stride as usize),
                expert_counts: Span::new(plan.expert_counts, plan.local_experts as usize),
                expert_offsets: Span::new(plan.expert_offsets, plan.local_experts as usize),
                row_ids: Span::new(plan.row_ids, if plan.expert_major == 0 { values } else { 0 }),
                row_weights: Span::new(plan.row_weights, values),
            }
        }
    }

    /// The entries that came from `source`.
    pub(crate) fn entries_of(&self, source: usize) -> Range<usize> {
        let first_entry = |rank| self.sources.get(rank).first_entry as usize;
        first_entry(source)..first_entry(source + 1)
    }
}

/// Routes one call. The public methods are its steps, in order.
pub(crate) struct Router<'a> {
    call: &'a Call,
    pub(crate) plan: PlanTables<'a>,
    ids: Span<'a>,
    weights: Span<'a, f32>,
    experts: usize,
    topk: usize,
    ranks: usize,
}

impl<'a> Router<'a> {
    /// # Safety
    /// The call's plan, ids and weights must be in host memory, and be left to the router.
    pub(crate) unsafe fn new(call: &'a Call) -> Self {
        // SAFETY: there is an id for each slot, and a weight if there are any.
        let (plan, ids, weights) = unsafe {
            let ids = Span::new(call.ids, id_bytes(call));
            (PlanTables::new(call), ids, Span::new(call.weights, call.slots()))
        };
        let (experts, topk) = (call.plan.experts as usize, call.plan.topk as usize);
        Self { call, plan, ids, weights, experts, topk, ranks: call.ranks as usize }
    }

    /// Leaves a plan without rows, so that whatever goes wrong later, its counts keep the caller's
    /// loops inside their tensors.
    pub(crate) fn clear(&self) {
        self.plan.expert_counts.fill(0);
        self.plan.expert_offsets.fill(0);
        self.plan.summary.set(0, PlanSummary::default());
        self.plan.sources.set(self.ranks, Source::default());
    }

    /// Fills the slots with their ordinals in their bins, and returns the bins' totals.
    pub(crate) fn count(&self, check: &HeaderCheck<'_>) -> Vec<u32> {
        let Self { experts, topk, ranks, .. } = *self;
        let owners: Vec<_> =
            (0..ranks).flat_map(|rank| self.local_experts(rank).map(move |_| rank)).collect();
        let mut counts = vec![0_u32; bins(experts, ranks)];
        let mut next = |bin: usize, step: bool| {
            let ordinal = counts[bin];
            counts[bin] += u32::from(step);
            ordinal
        };
        let mut routes = Vec::with_capacity(topk);
        for token in 0..self.call.header.tokens as usize {
            routes.clear();
            routes.extend((0..topk).map(|slot| {
                let id = self.expert_id(token * topk + slot);
                let expert = usize::try_from(id).ok().filter(|&expert| expert < experts);
                if expert.is_none() && id != -1 {
                    let details = [token as i64, slot as i64, id, experts as i64];
                    check.report(Fault::BadExpert, self.call.rank as usize, details);
                }
                expert.map(|expert| (expert, owners[expert]))
            }));
            for (slot, route) in routes.iter().enumerate() {
                let index = token * topk + slot;
                let routed = route.map(|(expert, rank)| {
                    let elsewhere = |others: &[Option<(usize, usize)>]| {
                        others.iter().flatten().all(|&(_, other)| other != rank)
                    };
                    let (first, last) =
                        (elsewhere(&routes[..slot]), elsewhere(&routes[slot + 1..]));
                    let rows = [next(self.tokens_bin(rank), last), next(expert, true)];
                    let flags = kernel_args::SLOT_ROUTED
                        | (u32::from(first) * kernel_args::SLOT_FIRST)
                        | (u32::from(last) * kernel_args::SLOT_LAST);
                    SendSlot {
                        row: rows[self.call.plan.expert_major as usize],
                        entry: next(self.slots_bin(rank), true),
                        weight: self.weight(index),
                        expert: expert as u16,
                        rank: rank as u8,
                        flags: flags as u8,
                    }
                });
                self.plan.slots.set(index, routed.unwrap_or_default());
            }
        }
        counts
    }

    /// Turns `all` ranks' counts into this rank's tables, and returns the number at which each of
    /// its bins starts. Returns `None` if any rank lacks the capacity for its rows.
    pub(crate) fn lay_out(&self, check: &mut HeaderCheck<'_>, all: &[u32]) -> Option<Vec<u32>> {
        let (plan, me, ranks) = (self.call.plan, self.call.rank as usize, self.ranks);
        let bins = bins(self.experts, ranks);
        let sum_below =
            |rank: usize, bin: usize| (0..rank).map(|from| all[from * bins + bin]).sum();
        let slots_below =
            |from: usize, to: usize| all[from * bins + self.slots_bin(0)..][..to].iter().sum();

        let mut bases: Vec<u32> = (0..bins).map(|bin| sum_below(me, bin)).collect();
        for rank in 0..ranks {
            let (mut end, mut tallest) = (0, plan.expert_capacity);
            for (local, expert) in self.local_experts(rank).enumerate() {
                let count: u32 = sum_below(ranks, expert);
                let aligned = count.next_multiple_of(plan.alignment);
                let spaced = local as u32 * plan.expert_capacity;
                let start = if plan.expert_capacity == 0 { end } else { spaced };
                (end, tallest) = (start + aligned, tallest.max(aligned));
                bases[expert] += start;
                if rank == me {
                    self.plan.expert_counts.set(local, count);
                    self.plan.expert_offsets.set(local, end);
                }
            }
            bases[self.slots_bin(rank)] = slots_below(me, rank);
            let experts = self.local_experts(rank).len() as u32;
            check.headers[rank].needed_rows = match (plan.expert_major, plan.expert_capacity) {
                (0, _) => sum_below(ranks, self.tokens_bin(rank)),
                (_, 0) => end,
                _ => tallest.saturating_mul(experts).min(i32::MAX as u32),
            };
        }
        for rank in 0..=ranks {
            let source = Source {
                first_entry: sum_below(rank, self.slots_bin(me)),
                first_send_entry: if rank < ranks { slots_below(rank, me) } else { 0 },
                tokens: check.headers.get(rank).map_or(0, |theirs| theirs.tokens),
            };
            self.plan.sources.set(rank, source);
        }

        let summary = PlanSummary {
            rows: check.headers[me].needed_rows,
            overflow: check.overflow(),
            dropped: 0,
            tokens: self.call.header.tokens,
            id: check.epoch as u32 | 1 << kernel_args::PLAN_ID_BITS,
            generation: check.membership.generation,
            mask: check.membership.mask,
            all_tokens: u32::MAX,
        };
        self.plan.summary.set(0, summary);
        if summary.overflow > 0 {
            self.plan.expert_counts.fill(0);
            self.plan.expert_offsets.fill(0);
        }
        (summary.overflow == 0).then_some(bases)
    }

    /// Gives every slot its final row. Returns the send entries, which are ordered by receiver.
    pub(crate) fn assign_rows(&self, bases: &[u32]) -> Vec<RecvEntry> {
        let routed = self.plan.slots.iter().enumerate().filter(|(_, slot)| slot.flags != 0);
        let mut send_entries = vec![RecvEntry::default(); routed.clone().count()];
        for (index, mut slot) in routed {
            let (expert, rank) = (usize::from(slot.expert), usize::from(slot.rank));
            let is_compact = self.call.plan.expert_major == 0;
            slot.row += bases[if is_compact { self.tokens_bin(rank) } else { expert }];
            slot.entry += bases[self.slots_bin(rank)];
            self.plan.slots.set(index, slot);
            send_entries[slot.entry as usize] = RecvEntry {
                token: (index / self.topk) as u32,
                row: slot.row,
                weight: slot.weight,
                expert_or_rank: (expert - self.local_experts(rank).start) as u16,
                slot: (index % self.topk) as u8,
                flags: slot.flags,
            };
        }
        send_entries
    }

    /// Gives the received ids and weights the values that they have where `collect` sets none.
    pub(crate) fn clear_row_tables(&self) {
        let plan = self.call.plan;
        let rows = self.plan.summary.get(0).rows.min(plan.budget) as usize;
        self.plan.row_weights.row(0, rows * plan.weights_per_row() as usize).fill(0.0);
        self.plan.row_ids.fill(-1);
    }

    /// Takes this rank's entries into the plan. `fetch` gives a range of one rank's send entries.
    ///
    /// If the others have masked this rank meanwhile, it may fetch the entries of a later call. So an
    /// entry is checked before it is used as an index.
    pub(crate) fn collect(&self, mut fetch: impl FnMut(usize, Range<usize>) -> Vec<RecvEntry>) {
        let (plan, chunk_tokens) = (self.call.plan, self.call.chunk_tokens);
        let rows = self.plan.summary.get(0).rows;
        for rank in 0..self.ranks {
            let (source, range) = (self.plan.sources.get(rank), self.plan.entries_of(rank));
            let from = source.first_send_entry as usize;
            let entries = fetch(rank, from..from + range.len());

            let bounds = self.plan.chunk_entries.row(rank, plan.chunk_stride as usize);
            for chunk in 0..=source.tokens.div_ceil(chunk_tokens) {
                let before = entries.partition_point(|entry| entry.token < chunk * chunk_tokens);
                bounds.set(chunk as usize, source.first_entry + before as u32);
            }
            for (index, entry) in range.zip(entries) {
                if entry.row < rows && u32::from(entry.slot) < plan.topk {
                    self.record(index, entry, rank);
                }
            }
        }
    }

    /// Takes an entry that `source` has sent into the plan.
    pub(crate) fn record(&self, index: usize, entry: RecvEntry, source: usize) {
        let value = self.call.plan.value_index(&entry);
        self.plan.row_weights.set(value, entry.weight);
        if self.call.plan.expert_major == 0 {
            self.plan.row_ids.set(value, entry.expert_or_rank.into());
        }
        self.plan.entries.set(index, RecvEntry { expert_or_rank: source as u16, ..entry });
    }

    /// For slots that arrive with their ordinals, in place of [`assign_rows`](Self::assign_rows): the
    /// row at which those start, by source and then by this rank's expert.
    pub(crate) fn first_rows(&self, all: &[u32]) -> Vec<Vec<u32>> {
        let (plan, me) = (self.call.plan, self.call.rank as usize);
        let is_compact = plan.expert_major == 0;
        let ends = self.plan.expert_offsets.iter().zip(self.plan.expert_counts.iter());
        let starts = ends.map(|(end, count)| end - count.next_multiple_of(plan.alignment));
        let mut next: Vec<_> = starts.map(|start| if is_compact { 0 } else { start }).collect();
        let of_source = |counts: &[u32]| {
            let first = next.clone();
            for (row, expert) in next.iter_mut().zip(self.local_experts(me)) {
                *row += counts[if is_compact { self.tokens_bin(me) } else { expert }];
            }
            first
        };
        all.chunks(bins(self.experts, self.ranks)).map(of_source).collect()
    }

    /// Whether `counts` could be those of so many tokens, as far as sums over them depend on it.
    pub(crate) fn are_plausible(&self, counts: &[u32], tokens: usize) -> bool {
        let (by_expert, by_rank) = counts.split_at(self.experts);
        let sum = |part: &[u32]| part.iter().map(|&count| count as usize).sum::<usize>();
        by_rank.chunks(self.ranks).chain([by_expert]).all(|part| sum(part) <= tokens * self.topk)
    }

    /// The bin that counts the slots for `rank`.
    pub(crate) fn slots_bin(&self, rank: usize) -> usize {
        self.experts + rank
    }

    /// The bin that counts the tokens for `rank`.
    fn tokens_bin(&self, rank: usize) -> usize {
        self.experts + self.ranks + rank
    }

    pub(crate) fn local_experts(&self, rank: usize) -> Range<usize> {
        let first = |rank| first_expert(self.experts, rank, self.ranks);
        first(rank)..first(rank + 1)
    }

    fn expert_id(&self, index: usize) -> i64 {
        match self.call.ids_kind {
            IdsKind::I32 | IdsKind::I64 => given_id(self.call, self.ids, index),
            IdsKind::OfPlan => {
                let slot = self.plan.slots.get(index);
                if slot.flags == 0 { -1 } else { slot.expert.into() }
            }
        }
    }

    fn weight(&self, index: usize) -> f32 {
        match self.call.ids_kind {
            IdsKind::OfPlan => self.plan.slots.get(index).weight,
            IdsKind::I32 | IdsKind::I64 if self.weights.is_empty() => 1.0,
            IdsKind::I32 | IdsKind::I64 => self.weights.get(index),
        }
    }
}

/// Element `index` of the caller's `ids`, which are i32 or i64 as the call says.
pub(crate) fn given_id(call: &Call, ids: Span<'_>, index: usize) -> i64 {
    match call.ids_kind == IdsKind::I64 {
        true => ids.at::<i64>(0).get(index),
        false => ids.at::<i32>(0).get(index).into(),
    }
}

/// Slot `index` under the `weights` and `ids` that a combine was given, of which either may be empty.
/// `CombineRule::at_source` does the same on a GPU.
pub(crate) fn slot_in_combine(
    call: &Call,
    mut slot: SendSlot,
    index: usize,
    weights: Span<'_, f32>,
    ids: Span<'_>,
) -> SendSlot {
    let id = if ids.is_empty() { slot.expert.into() } else { given_id(call, ids, index) };
    if id < 0 {
        // Without `SLOT_ROUTED` it is no addend. A flag stays set, since its row still travels.
        slot.flags = if slot.flags == 0 { 0 } else { kernel_args::SLOT_FIRST as u8 };
    } else if id != i64::from(slot.expert) {
        slot.weight = f32::NAN;
    } else if !weights.is_empty() {
        slot.weight = weights.get(index);
    }
    slot
}

/// The size of the tensor at `call.ids`.
pub(crate) fn id_bytes(call: &Call) -> usize {
    match call.ids_kind {
        IdsKind::I32 => call.slots() * size_of::<i32>(),
        IdsKind::I64 => call.slots() * size_of::<i64>(),
        IdsKind::OfPlan => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::config::Config;
    use crate::api::plan::PlanSpec;
    use crate::kernel_args::CallHeader;
    use crate::memory::Location;
    use crate::protocol::call_header::Membership;
    use crate::protocol::layout::{PlanSizes, Window};
    use crate::protocol::status::StatusBuffer;

    #[test]
    fn entries_of_a_later_call_are_not_used_as_indices() {
        let config = Config::builder(2, 8, 2).build().unwrap();
        let window = Window::new(&config, 1).unwrap();
        let layout = PlanSizes::new(&PlanSpec::compact(2, 2), &config, &window, 0, 1).unwrap();
        let (mut memory, ids) = (vec![0_u128; layout.bytes() / 16], [0_i32, 1, 1, -1]);
        let header = CallHeader { tokens: 2, capacity_rows: 2, ..CallHeader::default() };
        let call = Call {
            plan: layout.at(memory.as_mut_ptr() as u64),
            ids: ids.as_ptr() as u64,
            ranks: 1,
            chunk_tokens: window.chunk_tokens as u32,
            header,
            ..Call::default()
        };
        let status = StatusBuffer::new(&Location::Host).unwrap();
        let mut check = HeaderCheck::new(&call, &status, 1, Membership::new(0, 1, |_| false));
        check.headers = vec![header];
        // SAFETY: the plan and the ids are locals that outlive the router.
        let router = unsafe { Router::new(&call) };
        let counts = router.count(&check);
        let mut entries = router.assign_rows(&router.lay_out(&mut check, &counts).unwrap());
        router.clear_row_tables();

        (entries[0].row, entries[2].slot) = (2, 31);
        router.collect(|_, range| entries[range].to_vec());
        assert_eq!(router.plan.row_ids.to_vec(), [-1, 1, -1, -1]);
    }
}
