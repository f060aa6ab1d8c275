//! Plans: where every row goes.

use std::ops::Range;

use crate::api::config::{Config, within};
use crate::api::plan_layout::{PlanLayout, PlanTable};
use crate::api::tensor::Tensor;
use crate::api::view::View;
use crate::error::{Error, Result};
use crate::kernel_args;

const MAX_ALIGNMENT: usize = 1 << 16;
/// Row numbers are i32, as grouped GEMMs take them. Padding cannot take this limit past i32.
pub(crate) const MAX_ROWS: usize = 1 << 30;

/// The shape of a [`Plan`]. The ranks agree on all of it but
/// [`max_tokens`](Self::max_tokens) and the row budget.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct PlanSpec {
    pub(crate) experts: usize,
    pub(crate) topk: usize,
    pub(crate) expert_major: bool,
    pub(crate) alignment: usize,
    pub(crate) zeroes_padding: bool,
    pub(crate) expert_capacity: Option<usize>,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) common_max_tokens: Option<usize>,
    pub(crate) row_budget: Option<usize>,
}

impl PlanSpec {
    /// The most experts of all ranks together.
    pub const MAX_EXPERTS: usize = kernel_args::MAX_EXPERTS as usize;

    /// One row for each token and rank, ordered by source rank, then token.
    #[doc(alias = "deduplicated")]
    pub fn compact(experts: usize, topk: usize) -> Self {
        Self {
            experts,
            topk,
            expert_major: false,
            alignment: 1,
            zeroes_padding: true,
            expert_capacity: None,
            max_tokens: None,
            common_max_tokens: None,
            row_budget: None,
        }
    }

    /// One row for each slot, ordered by expert, source rank, token, then slot.
    #[doc(alias = "do_expand")]
    pub fn expert_major(experts: usize, topk: usize) -> Self {
        Self { expert_major: true, ..Self::compact(experts, topk) }
    }

    /// Pads each expert's rows with zeros to a multiple of `rows`. Expert-major only.
    pub fn expert_alignment(self, rows: usize) -> Self {
        Self { alignment: rows, ..self }
    }

    /// With `false`, the padding rows and their scales are undefined, and only their weights are 0.
    /// That speeds up decoding, where padding can far outnumber the rows. Ranks need not agree on it.
    pub fn zero_padding(self, zeroes: bool) -> Self {
        Self { zeroes_padding: zeroes, ..self }
    }

    /// Starts local expert `e` at row `e * rows`, for a `[local experts, rows, hidden]` output.
    /// Rows past an expert's aligned count are left alone. Expert-major only.
    pub fn expert_capacity(self, rows: usize) -> Self {
        Self { expert_capacity: Some(rows), ..self }
    }

    /// The most tokens that this rank routes with the plan. The default is the common limit.
    pub fn max_tokens(self, tokens: usize) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// The most tokens that any rank routes with the plan. All ranks must give the same number. The
    /// default is the buffer's limit.
    ///
    /// Unless the buffer was given a [`Mode`](crate::Mode), this chooses the protocol of the plan's
    /// calls, so a buffer that is sized for prefill also decodes fast.
    pub fn common_max_tokens(self, tokens: usize) -> Self {
        Self { common_max_tokens: Some(tokens), ..self }
    }

    /// The most rows that this rank receives. The default is the worst case. Past the budget this
    /// rank receives nothing, and all ranks get [`Error::RowBudget`]. In the low-latency protocol the
    /// others may get it only from the next call on the plan.
    #[doc(alias("max_rows", "num_worst_tokens"))]
    pub fn row_budget(self, rows: usize) -> Self {
        Self { row_budget: Some(rows), ..self }
    }

    /// The experts of `rank`: consecutive, with one more on the first ranks if they do not divide.
    pub fn local_experts(&self, rank: usize, ranks: usize) -> Range<usize> {
        let first = |rank| first_expert(self.experts, rank, ranks.max(1));
        first(rank.min(ranks))..first(rank.saturating_add(1).min(ranks))
    }

    /// The most rows that any of `ranks` ranks can receive if each sends `tokens` tokens.
    pub fn worst_case_rows(&self, ranks: usize, tokens: usize) -> usize {
        let senders = ranks.saturating_mul(tokens);
        let local_experts = self.local_experts(0, ranks).len();
        match self.expert_capacity {
            _ if !self.expert_major => senders,
            Some(capacity) => local_experts.saturating_mul(capacity),
            None => {
                let alignment = self.alignment.max(1);
                let slots = senders.saturating_mul(self.topk);
                let padding = local_experts.min(slots).saturating_mul(alignment - 1);
                slots.saturating_add(padding) / alignment * alignment
            }
        }
    }

    /// Refuses a shape that a buffer of `ranks` ranks with `config` would refuse.
    pub fn check(&self, config: &Config, ranks: usize) -> Result<()> {
        within("the rank count", ranks, 1, Config::MAX_RANKS)?;
        within("the expert count", self.experts, 1, Self::MAX_EXPERTS)?;
        within("the plan's top-k", self.topk, 1, config.max_topk)?;
        let common = self.common_max_tokens.unwrap_or(config.max_tokens);
        within("the plan's common token limit", common, 0, config.max_tokens)?;
        within("the plan's token limit", self.max_tokens.unwrap_or(0), 0, common)?;
        within("the expert alignment", self.alignment, 1, MAX_ALIGNMENT)?;
        if !self.expert_major && (self.alignment != 1 || self.expert_capacity.is_some()) {
            return Err(Error::invalid(
                "a compact plan does not group rows by expert, so it cannot align or space them",
                "use PlanSpec::expert_major",
            ));
        }
        if let Some(capacity) = self.expert_capacity {
            let most = MAX_ROWS / self.local_experts(0, ranks).len();
            within("the expert capacity", capacity, 1, most)?;
            if !capacity.is_multiple_of(self.alignment) {
                return Err(Error::invalid(
                    format!("the expert capacity {capacity} is not aligned to {}", self.alignment),
                    "use a multiple of the alignment",
                ));
            }
        }
        Ok(())
    }
}

pub(crate) fn first_expert(experts: usize, rank: usize, ranks: usize) -> usize {
    rank * (experts / ranks) + rank.min(experts % ranks)
}

/// Where every row of one routing goes, from [`Buffer::plan`](crate::Buffer::plan).
///
/// A plan owns its data, so any number can wait for their backward pass, and it can be routed
/// again. Its tensors are on the buffer's device and are ready in stream order.
#[derive(Debug)]
pub struct Plan {
    pub(crate) memory: Tensor,
    pub(crate) raw: kernel_args::PlanRef,
    pub(crate) ranks: usize,
    pub(crate) max_tokens: usize,
    /// How many tokens the last route had.
    pub(crate) tokens: Option<usize>,
}

impl Plan {
    /// The most rows that this rank can receive with the plan.
    pub fn row_budget(&self) -> usize {
        self.raw.budget as usize
    }

    /// i32 `[1, 1]`: the rows routed to this rank, padding included, even past the budget.
    pub fn row_count(&self) -> View<'_> {
        self.table(self.layout().row_count)
    }

    /// i32 `[1, 1]`: 0, or the most rows that any rank's budget lacks. In the low-latency protocol
    /// it may cover only this rank.
    pub fn overflow(&self) -> View<'_> {
        self.table(self.layout().overflow)
    }

    /// i32 `[local experts, 1]`: the slots that name each expert. Zeros after an overflow.
    pub fn expert_counts(&self) -> View<'_> {
        self.table(self.layout().expert_counts)
    }

    /// i32 `[local experts, 1]`: the row at which each expert's aligned rows end in expert-major
    /// order, as grouped GEMMs take it. Zeros after an overflow.
    pub fn expert_offsets(&self) -> View<'_> {
        self.table(self.layout().expert_offsets)
    }

    /// For a compact plan, i32 `[row budget, topk]`: each slot's local expert, and -1 for slots
    /// of other ranks and in unused rows.
    pub fn topk_idx(&self) -> Option<View<'_>> {
        self.layout().topk_idx.map(|table| self.table(table))
    }

    /// The received weights: f32 `[row budget, topk]` if compact, else `[row budget, 1]`. Slots
    /// of other ranks and padding hold 0. Rows past [`row_count`](Self::row_count) are undefined.
    pub fn weights(&self) -> View<'_> {
        self.table(self.layout().weights)
    }

    fn layout(&self) -> PlanLayout {
        PlanLayout::of(&self.raw, self.ranks, self.memory.view().extent())
    }

    fn table(&self, table: PlanTable) -> View<'_> {
        let mut view = self.memory.view();
        view.address += table.offset as u64;
        (view.dtype, [view.rows, view.columns]) = (table.dtype, table.shape);
        view.strides = [table.row_stride, 1];
        view
    }
}

/// What a routed plan brings to this rank, from [`Buffer::counts`](crate::Buffer::counts).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The rows that an output needs, padding included.
    pub rows: usize,
    /// The slots that name each local expert.
    pub per_expert: Vec<usize>,
}
