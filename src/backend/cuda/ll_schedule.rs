//! How the workers of a low-latency kernel share a call. Only `push_cells` must be the same on all
//! ranks, and none of it changes a result.

use crate::kernel_args::{
    self, Call, Divisor, LowLatencySchedule, Operation, Quantize, Scalar, WorkerTable,
};

const WARP: u32 = 32;
/// A push saves a round trip, but every rank needs a cell for each pushed token of each other.
const MOST_PUSHED_TOKENS: u32 = 8;
/// Offers cost a combine a pull and a closing. If it pushes partial sums anyway, they save less.
const MOST_PRESUMMED_TOKENS: u32 = 24;
/// The most bytes of a combine's slice. It must outlast the fence that announces the one before.
const SLICE_BYTES: u64 = 5 << 20;
const MOST_SLICES: u64 = 5;
/// Fewer addends than this are not worth dropping from L2.
const DISCARDED_BYTES: u64 = 1 << 20;

/// The most blocks of `warps` warps that are of use to a call. A combine gets enough to be tiny.
pub(super) fn most_blocks(call: &Call, warps: u32) -> u32 {
    let tokens = call.plan.common_tokens;
    let least = match call.operation {
        Operation::Dispatch => 0,
        _ => tokens.saturating_mul(narrow_tiles(call)).div_ceil(warps - 1),
    };
    blocks_for(call, tokens).max(least).min(kernel_args::LL_PARTS)
}

/// Each block must fetch the code, fence and set flags, so a few tokens are faster on few blocks.
fn blocks_for(call: &Call, tokens: u32) -> u32 {
    let slots = tokens.saturating_mul(call.plan.topk);
    (slots.isqrt() + 1).max(slots / 8).max(2)
}

fn narrow_tiles(call: &Call) -> u32 {
    call.header.field(kernel_args::FIELD_ROW_BYTES).div_ceil(kernel_args::LL_NARROW_TILE_BYTES)
}

/// The schedule for `blocks` blocks of `warps` warps, of which one is no worker.
pub(super) fn of(call: &Call, blocks: u32, warps: u32) -> LowLatencySchedule {
    let is_dispatch = call.operation == Operation::Dispatch;
    let parts = if is_dispatch { blocks.min(blocks_for(call, call.header.tokens)) } else { blocks };
    let common = LowLatencySchedule {
        workers: blocks * (warps - 1),
        parts,
        part_flags_log2: kernel_args::LL_PARTS.div_ceil(parts).next_power_of_two().ilog2(),
        topk: divisor(call.plan.topk),
        warp_tokens: WARP / call.plan.topk,
        ..Default::default()
    };
    if is_dispatch {
        return of_dispatch(call, warps - 1, common);
    }
    with_receivers(call, warps - 1, of_combine(call, common))
}

fn of_dispatch(call: &Call, block_workers: u32, common: LowLatencySchedule) -> LowLatencySchedule {
    let (tokens, ranks) = (call.header.tokens, call.ranks);
    let quantizes = call.quantize != Quantize::Off;
    let tile_bytes = match call.scalar {
        _ if !quantizes => kernel_args::LL_TILE_BYTES,
        Scalar::Bf16 | Scalar::F16 => 2 * kernel_args::QUANTIZED_TILE,
        Scalar::F32 => 4 * kernel_args::QUANTIZED_TILE,
    };
    let tiles = call.token_bytes.div_ceil(tile_bytes);

    let staging_blocks = (common.parts - 1).max(1);
    // The last stagers take any given scales, and if the tokens are few, nothing else.
    let stagers = staging_blocks * block_workers;
    let has_scales = !quantizes && call.header.field(kernel_args::FIELD_SCALE_BYTES) != 0;
    let stagers = if has_scales && tokens <= stagers / 4 { stagers - tokens } else { stagers };

    let buffers = call.layout.ll_buffers;
    let spare_cells = buffers.rows_stride / call.ring.cell_bytes - buffers.tokens;
    let push_cells = (spare_cells / ranks).min(MOST_PUSHED_TOKENS);
    LowLatencySchedule {
        rank_lanes_log2: ranks.min(WARP).next_power_of_two().ilog2(),
        staging_blocks,
        push_cells,
        pushes: (tokens <= push_cells).into(),
        ..tiled(common, stagers, tiles, tiles)
    }
}

fn of_combine(call: &Call, common: LowLatencySchedule) -> LowLatencySchedule {
    let tiles =
        call.header.field(kernel_args::FIELD_ROW_BYTES).div_ceil(kernel_args::LL_TILE_BYTES);
    let bytes = u64::from(call.header.tokens) * u64::from(call.ring.cell_bytes);
    if call.row_counters.address != 0 {
        // Workers share a row only if a warp can still look at all its entries at once.
        let batches = (call.slots() as u32).div_ceil(WARP).max(1);
        let at_once = (common.workers / batches).clamp(1, tiles);
        let schedule = tiled(common, common.workers, tiles, at_once);
        return LowLatencySchedule { slice_tiles: tiles, offers_above: u32::MAX, ..schedule };
    }
    // Slices and offers add waits. A send phase of its own has none, and a rank that waits for a
    // missing one could itself be masked.
    let may_wait = is_unsplit_without_mask_missing(call);
    let presums =
        call.plan.expert_major != 0 && call.header.field(kernel_args::FIELD_UNSUMMED) == 0;
    let most_unoffered = if presums { MOST_PRESUMMED_TOKENS } else { MOST_PUSHED_TOKENS };
    let may_offer =
        may_wait && call.header.rows_sym_offset != 0 && call.plan.common_tokens > most_unoffered;
    let pushes = presums || !may_offer;
    let can_slice = may_wait && pushes && tiles <= kernel_args::LL_MAX_SLICED_TILES;
    let slices =
        if can_slice { bytes.div_ceil(SLICE_BYTES).clamp(1, MOST_SLICES) as u32 } else { 1 };
    LowLatencySchedule {
        offers_above: if may_offer { most_unoffered * call.ranks } else { u32::MAX },
        discards: (pushes && bytes >= DISCARDED_BYTES && !call.travels_as_fp8()).into(),
        ..tiled(common, common.workers, tiles, tiles.div_ceil(slices))
    }
}

pub(super) fn is_unsplit_without_mask_missing(call: &Call) -> bool {
    call.phases == kernel_args::PHASE_SEND | kernel_args::PHASE_RECV && call.masks_missing == 0
}

/// The combines that have a kernel with less code to fetch. All send plain bf16 rows in one slice.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ShortCombine {
    /// It may make offers, or has more tokens or tiles than `Small` allows.
    Offered,
    /// It makes no offers, and each worker sums one tile of at most `warp_tokens` tokens.
    Small,
    /// It is small, and each narrow tile of its output has a worker.
    Tiny,
}

impl ShortCombine {
    pub(super) fn of(call: &Call, schedule: &LowLatencySchedule) -> Option<Self> {
        let has_options = call.travels_as_fp8() || call.row_counters.address != 0;
        let has_extras = call.in_rank_order != 0 || call.biases[0] != 0;
        let is_plain = call.scalar == Scalar::Bf16 && !has_options && !has_extras;
        let WorkerTable { tiles, runs } = schedule.senders;
        let fits =
            tiles.by == schedule.tiles && call.header.tokens <= runs.by * schedule.warp_tokens;
        let short = match schedule.receiving_blocks {
            0 if schedule.offers_above != u32::MAX || !fits => Self::Offered,
            0 => Self::Small,
            _ => Self::Tiny,
        };
        (is_plain && schedule.slice_tiles == schedule.tiles).then_some(short)
    }
}

/// Makes a small combine tiny, if it has the workers for that.
fn with_receivers(call: &Call, block_workers: u32, sent: LowLatencySchedule) -> LowLatencySchedule {
    let tiles = narrow_tiles(call);
    let workers = call.header.tokens.saturating_mul(tiles).max(1);
    if ShortCombine::of(call, &sent) != Some(ShortCombine::Small) || workers > sent.workers {
        return sent;
    }
    let receiving_blocks = workers.div_ceil(block_workers);
    LowLatencySchedule { receiving_blocks, receivers: table(workers, tiles), ..sent }
}

/// Has the first `workers` share each slice of `tiles` column tiles.
fn tiled(common: LowLatencySchedule, workers: u32, tiles: u32, slice: u32) -> LowLatencySchedule {
    LowLatencySchedule { tiles, slice_tiles: slice, senders: table(workers, slice), ..common }
}

fn table(workers: u32, tiles: u32) -> WorkerTable {
    let at_once = tiles.clamp(1, workers);
    WorkerTable { tiles: divisor(at_once), runs: divisor(workers / at_once) }
}

fn divisor(by: u32) -> Divisor {
    Divisor { by, reciprocal: (1_u32 << kernel_args::DIVISOR_SHIFT).div_ceil(by) }
}
