//! Sizes and offsets of windows and plans. Kernels are given these and never recompute them.

use crate::api::config::{CHUNK_TOKENS, Config, MAX_RING_BYTES, Mode, within};
use crate::api::plan::{MAX_ROWS, PlanSpec};
use crate::error::{Error, Result};
use crate::kernel_args;

/// Parts start on their own cache lines, and so do staged rows.
pub(crate) const LINE: usize = 128;
/// BF16 bytes that one rank should send another between two signals.
const CHUNK_BYTES: usize = 112 << 10;
/// Over a link, a signal's fence waits for microseconds, so a chunk has at least so many tokens.
const LINK_CHUNK_TOKENS: usize = 32;
const DEFAULT_RING_CHUNKS: usize = 64;
const DEFAULT_RING_BYTES: usize = 128 << 20;
const MAX_LATENCY_TOKENS: usize = 1 << kernel_args::LL_TOKEN_BITS;
const MAX_LATENCY_BYTES: usize = 496 << 20;
/// A low-latency buffer has room for so many pushed BF16 tokens from each rank, up to so many bytes.
const PUSHED_TOKENS: usize = 4;
const PUSHED_BYTES: usize = 4 << 20;
const LL_BUFFERS: usize = kernel_args::LL_BUFFERS as usize;

/// Hands out consecutive ranges. The limits in `Config` and `PlanSpec` keep them under 2^48.
pub(super) struct Cursor(pub(super) usize);

impl Cursor {
    pub(super) fn take<T>(&mut self, count: usize) -> u64 {
        let start = self.0;
        self.0 = (start + count * size_of::<T>()).next_multiple_of(LINE);
        start as u64
    }
}

/// Counters that routing keeps: slots by expert, then slots by rank, then tokens by rank.
pub(crate) fn bins(experts: usize, ranks: usize) -> usize {
    experts + 2 * ranks
}

/// The most bytes that dispatch stages for a token: its row, and its scales.
pub(crate) fn widest_token(config: &Config) -> usize {
    (4 * config.max_hidden).next_multiple_of(LINE) + kernel_args::WARP_SMEM_BYTES as usize
}

/// The largest cell of the ring: that of an f32 combine, or of a dispatch with scales.
fn widest_cell(config: &Config) -> usize {
    (config.max_topk * (4 * config.max_hidden).next_multiple_of(LINE)).max(widest_token(config))
}

/// The part of each rank's heap that the protocol owns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub(crate) offsets: kernel_args::WindowLayout,
    /// The leading bytes that must start as zeros.
    pub(crate) flag_bytes: usize,
    pub(crate) bytes: usize,
    /// Tokens between two signals; a power of two.
    pub(crate) chunk_tokens: usize,
    /// Whether the chunks were sized for few fences: see `Call::merges_signals`.
    pub(crate) merges_signals: bool,
    pub(crate) mode: Mode,
    pub(crate) ring_bytes: usize,
    /// The highest common token limit with which a plan takes the low-latency protocol, if any does.
    pub(crate) ll_tokens: Option<usize>,
    /// The bytes that a low-latency buffer has for each token.
    ll_cell_bytes: usize,
}

impl Window {
    pub(crate) fn new(config: &Config, ranks: usize) -> Result<Self> {
        let Config { max_tokens, max_hidden, max_topk, .. } = *config;
        within("the rank count", ranks, 1, Config::MAX_RANKS)?;
        within("tokens a rank", max_tokens, 0, MAX_ROWS / ranks / max_topk)?;

        let pitch = |element_bytes: usize| (max_hidden * element_bytes).next_multiple_of(LINE);
        // By default the ring holds a batch of BF16 combine cells, up to its limits. It always
        // holds one chunk of the widest cell.
        let widest_cell = widest_cell(config);
        let chunk_tokens = choose_chunk(config, ranks, widest_cell)?;
        let chunks = max_tokens.div_ceil(chunk_tokens).min(DEFAULT_RING_CHUNKS);
        let usual = (chunks * chunk_tokens * max_topk * pitch(2)).min(DEFAULT_RING_BYTES);
        let ring_bytes = config.ring_bytes.unwrap_or(usual).max(chunk_tokens * widest_cell);

        // A low-latency buffer holds a cell for each token, and each source rank's receive list
        // with its counts by expert.
        let ll_cell_bytes = (max_topk * pitch(2)).max(widest_token(config));
        let list_bytes = ranks * max_topk * size_of::<kernel_args::RecvEntry>();
        let mode = choose_mode(config, max_tokens * (ll_cell_bytes + list_bytes))?;
        // A buffer for prefill also decodes, with as many tokens as its ring has room for.
        let ll_tokens = match (mode, config.mode) {
            (Mode::Latency, _) => Some(max_tokens),
            (_, None) => {
                let fitting = ring_bytes / LL_BUFFERS / ll_cell_bytes;
                Some(fitting.min(Config::AUTO_LATENCY_TOKENS).min(max_tokens))
            }
            _ => None,
        };
        let (ll_buffers, tokens) = ll_tokens.map_or((0, 0), |tokens| (LL_BUFFERS, tokens));
        let pushed_bytes = (ranks * tokens.min(PUSHED_TOKENS) * pitch(2)).min(PUSHED_BYTES);

        let bins = bins(kernel_args::MAX_EXPERTS as usize, ranks);
        let flags = kernel_args::MAX_RING_CHUNKS as usize * ranks;
        let mut cursor = Cursor(0);
        cursor.take::<kernel_args::WindowState>(1);
        let (src_flags, expert_flags) = (cursor.take::<u64>(flags), cursor.take::<u64>(flags));
        let mut first_buffer = Cursor(cursor.0);
        // `MAX_LATENCY_BYTES` and `MAX_RING_BYTES` keep these within u32.
        let mut ll_layout = kernel_args::LowLatencyLayout {
            flags: first_buffer.take::<u64>(ranks * kernel_args::LL_PARTS as usize) as u32,
            counts: first_buffer.take::<u64>(kernel_args::LL_COUNTS as usize) as u32,
            lists: first_buffer.take::<u8>(tokens * list_bytes) as u32,
            rows: 0,
            stride: (first_buffer.0 - cursor.0) as u32,
            rows_stride: (tokens * ll_cell_bytes).max(tokens * pitch(2) + pushed_bytes) as u32,
            tokens: tokens as u32,
            slots: (tokens * max_topk) as u32,
            count_stride: kernel_args::LL_COUNTS / ranks as u32,
        };
        cursor.take::<u8>(ll_buffers * ll_layout.stride as usize);
        let flag_bytes = cursor.0;
        // Both protocols stage rows here. That is safe because a throughput call begins and ends
        // with a barrier, so no low-latency call overlaps it.
        let ring = cursor.take::<u8>(ring_bytes.max(ll_buffers * ll_layout.rows_stride as usize));
        ll_layout.rows = ring as u32;
        let offsets = kernel_args::WindowLayout {
            src_flags,
            expert_flags,
            ring,
            ll_buffers: ll_layout,
            counts: cursor.take::<u32>(ranks * bins),
            part_counts: cursor.take::<u32>(kernel_args::MAX_ROUTE_BLOCKS as usize * bins),
            send_entries: cursor.take::<kernel_args::RecvEntry>(max_tokens * max_topk),
            end: cursor.0 as u64,
        };
        let bytes = cursor.0;
        Ok(Self {
            offsets,
            flag_bytes,
            bytes,
            chunk_tokens,
            merges_signals: config.chunk_tokens.is_some() && chunk_tokens >= LINK_CHUNK_TOKENS,
            mode,
            ll_tokens,
            ring_bytes,
            ll_cell_bytes,
        })
    }

    /// The same window for ranks on several GPUs. Unless the configuration sets its chunks, they grow
    /// as far as the ring still holds four.
    pub(crate) fn over_links(self, config: &Config) -> Self {
        let fitting = (self.ring_bytes / (4 * widest_cell(config))).clamp(1, LINK_CHUNK_TOKENS);
        let least = if config.chunk_tokens.is_some() { 0 } else { 1 << fitting.ilog2() };
        let chunk_tokens = self.chunk_tokens.max(least);
        Self { chunk_tokens, merges_signals: chunk_tokens >= LINK_CHUNK_TOKENS, ..self }
    }

    /// Whether the low-latency protocol can serve a call. Ranks that agree get the same answer.
    pub(crate) fn supports_low_latency(&self, call: &kernel_args::Call) -> bool {
        self.routes_with_low_latency(call) && call.ring.cell_bytes as usize <= self.ll_cell_bytes
    }

    /// Whether the low-latency protocol can route the call's plan, if the rows are narrow enough.
    pub(crate) fn routes_with_low_latency(&self, call: &kernel_args::Call) -> bool {
        self.ll_tokens.is_some_and(|tokens| call.plan.common_tokens as usize <= tokens)
            && call.plan.experts.div_ceil(call.ranks) <= kernel_args::LL_MAX_EXPERTS
    }

    /// The ring for dispatch: a token's cell holds its row, then its scales.
    pub(crate) fn dispatch_ring(&self, row_bytes: usize, scale_bytes: usize) -> kernel_args::Ring {
        let pitch = row_bytes.next_multiple_of(LINE);
        self.ring(pitch, pitch + scale_bytes.next_multiple_of(LINE))
    }

    /// The ring for combine: a token's cell holds a row for each top-k slot.
    pub(crate) fn combine_ring(&self, row_bytes: usize, topk: usize) -> kernel_args::Ring {
        let pitch = row_bytes.next_multiple_of(LINE);
        self.ring(pitch, pitch * topk)
    }

    fn ring(&self, row_pitch: usize, cell_bytes: usize) -> kernel_args::Ring {
        let chunks = self.ring_bytes / (cell_bytes * self.chunk_tokens);
        kernel_args::Ring {
            chunks: chunks.min(kernel_args::MAX_RING_CHUNKS as usize) as u32,
            cell_bytes: cell_bytes as u32,
            row_pitch: row_pitch as u32,
        }
    }
}

impl Config {
    /// The protocol that a buffer of `ranks` ranks takes for calls of `max_tokens`. One whose rows travel on
    /// [`Network::Group`](crate::Network::Group) takes [`Mode::Throughput`] instead.
    pub fn mode(&self, ranks: usize) -> Result<Mode> {
        Window::new(self, ranks).map(|window| window.mode)
    }
}

fn choose_chunk(config: &Config, ranks: usize, widest_cell: usize) -> Result<usize> {
    let (least, most) = CHUNK_TOKENS;
    // A token reaches a given rank about topk / ranks of the time, so a chunk of this many tokens
    // sends each peer about `CHUNK_BYTES`.
    let usual = CHUNK_BYTES * ranks.div_ceil(config.max_topk) / (2 * config.max_hidden);
    let tokens = config.chunk_tokens.unwrap_or(1 << usual.clamp(least, most).ilog2());
    let tokens = tokens.min(config.max_tokens.max(least).next_power_of_two());
    if tokens * widest_cell > MAX_RING_BYTES {
        return Err(Error::invalid(
            format!(
                "a chunk of {tokens} tokens of this shape does not fit the largest ring, of {} MiB",
                MAX_RING_BYTES >> 20
            ),
            format!("lower chunk_tokens to {}", 1 << (MAX_RING_BYTES / widest_cell).ilog2()),
        ));
    }
    Ok(tokens)
}

fn choose_mode(config: &Config, buffer_bytes: usize) -> Result<Mode> {
    let (tokens, bytes) = (config.max_tokens, LL_BUFFERS * buffer_bytes);
    let fits = tokens <= MAX_LATENCY_TOKENS && bytes <= MAX_LATENCY_BYTES;
    match config.mode {
        None if fits && tokens <= Config::AUTO_LATENCY_TOKENS => Ok(Mode::Latency),
        None => Ok(Mode::Throughput),
        Some(Mode::Latency) if !fits => Err(Error::invalid(
            format!(
                "latency mode takes at most {MAX_LATENCY_TOKENS} tokens a rank in {} MiB, \
                 and {tokens} tokens of this shape need {} MiB",
                MAX_LATENCY_BYTES >> 20,
                bytes.div_ceil(1 << 20)
            ),
            "lower max_tokens, or use throughput mode",
        )),
        Some(mode) => Ok(mode),
    }
}

/// The lengths of the tables of one rank's plan.
pub(crate) struct PlanSizes {
    spec: PlanSpec,
    ranks: usize,
    local_experts: usize,
    budget: usize,
    entries: usize,
    chunk_stride: usize,
    common_tokens: usize,
    pub(crate) max_tokens: usize,
}

impl PlanSizes {
    pub(crate) fn new(
        spec: &PlanSpec,
        config: &Config,
        window: &Window,
        rank: usize,
        ranks: usize,
    ) -> Result<Self> {
        spec.check(config, ranks)?;
        let local_experts = spec.local_experts(rank, ranks).len();
        // Nothing checks that the ranks agree on it, so only the budget, which routing enforces,
        // may depend on it.
        let common_tokens = spec.common_max_tokens.unwrap_or(config.max_tokens);
        let worst = match spec.expert_capacity {
            Some(capacity) => local_experts * capacity,
            None => spec.worst_case_rows(ranks, common_tokens),
        };
        let budget = spec.row_budget.unwrap_or(worst).min(worst);
        let entries = if spec.expert_major { budget } else { budget * spec.topk };
        Ok(Self {
            spec: *spec,
            ranks,
            local_experts,
            budget,
            entries: entries.min(ranks * config.max_tokens * spec.topk),
            chunk_stride: config.max_tokens.div_ceil(window.chunk_tokens) + 1,
            common_tokens,
            max_tokens: spec.max_tokens.unwrap_or(common_tokens),
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        let mut cursor = Cursor(0);
        self.lay_out(0, &mut cursor);
        cursor.0
    }

    /// `address` is aligned to 16 bytes.
    pub(crate) fn at(&self, address: u64) -> kernel_args::PlanRef {
        self.lay_out(address, &mut Cursor(0))
    }

    fn lay_out(&self, address: u64, cursor: &mut Cursor) -> kernel_args::PlanRef {
        let PlanSpec { experts, topk, expert_major, alignment, expert_capacity, .. } = self.spec;
        let (ids, weights) = if expert_major { (0, 1) } else { (topk, topk) };
        kernel_args::PlanRef {
            summary: address + cursor.take::<kernel_args::PlanSummary>(1),
            expert_counts: address + cursor.take::<i32>(self.local_experts),
            expert_offsets: address + cursor.take::<i32>(self.local_experts),
            sources: address + cursor.take::<kernel_args::Source>(self.ranks + 1),
            slots: address + cursor.take::<kernel_args::SendSlot>(self.max_tokens * topk),
            entries: address + cursor.take::<kernel_args::RecvEntry>(self.entries),
            chunk_entries: address + cursor.take::<u32>(self.ranks * self.chunk_stride),
            row_ids: address + cursor.take::<i32>(self.budget * ids),
            row_weights: address + cursor.take::<f32>(self.budget * weights),
            experts: experts as u32,
            topk: topk as u32,
            expert_major: expert_major.into(),
            alignment: alignment as u32,
            expert_capacity: expert_capacity.unwrap_or(0) as u32,
            local_experts: self.local_experts as u32,
            budget: self.budget as u32,
            chunk_stride: self.chunk_stride as u32,
            entry_capacity: self.entries as u32,
            common_tokens: self.common_tokens as u32,
            leaves_padding: (!self.spec.zeroes_padding).into(),
        }
    }
}
