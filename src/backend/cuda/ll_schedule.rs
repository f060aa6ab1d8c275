//! How the workers of a low-latency kernel share a call. Only `push_cells` must be the same on all
//! ranks, and none of it changes a result.

use crate::kernel_args::{self, Call, Divisor, LowLatencySchedule, Operation, Quantize};

const WARP: u32 = 32;
/// A push saves a round trip, but every rank needs a cell for each pushed token of each other.
const MOST_PUSHED_TOKENS: u32 = 8;
/// A slice of a combine must outlast the fence that announces the one before.
const SLICE_BYTES: u64 = 3 << 20;
const MOST_SLICES: u64 = 5;
/// Fewer addends than this are not worth dropping from L2.
const DISCARDED_BYTES: u64 = 1 << 20;

/// Each block must fence and set flags, which is slower than doing without some if no rank has more
/// than a token or two.
pub(super) fn most_blocks(call: &Call) -> u32 {
    let slots = call.plan.common_tokens.saturating_mul(call.plan.topk);
    slots.max(call.ranks.div_ceil(8)).min(kernel_args::LL_PARTS)
}

/// The schedule for `blocks` blocks of `warps` warps, of which one is no worker.
pub(super) fn of(call: &Call, blocks: u32, warps: u32) -> LowLatencySchedule {
    let common = LowLatencySchedule {
        workers: blocks * (warps - 1),
        part_flags_log2: kernel_args::LL_PARTS.div_ceil(blocks).next_power_of_two().ilog2(),
        topk: divisor(call.plan.topk),
        warp_tokens: WARP / call.plan.topk,
        ..Default::default()
    };
    match call.operation {
        Operation::Dispatch => of_dispatch(call, common),
        _ => of_combine(call, common),
    }
}

fn of_dispatch(call: &Call, common: LowLatencySchedule) -> LowLatencySchedule {
    let (tokens, ranks, workers) = (call.header.tokens, call.ranks, common.workers);
    let row_bytes = call.header.field(kernel_args::FIELD_ROW_BYTES);
    let quantizes = call.quantize != Quantize::Off;
    let tile_bytes =
        if quantizes { kernel_args::LL_QUANTIZED_TILE } else { kernel_args::LL_TILE_BYTES };
    let tiles = row_bytes.div_ceil(tile_bytes);

    // About a quarter of the workers write the lists, each for whole steps of its warp.
    let steps = tokens.div_ceil(common.warp_tokens).max(1);
    let pieces = (workers / 4).div_ceil(ranks).max(1);
    let list_tokens = steps.div_ceil(pieces) * common.warp_tokens;
    let list_jobs = ranks * tokens.div_ceil(list_tokens).max(1);
    let has_scales = !quantizes && call.header.field(kernel_args::FIELD_SCALE_BYTES) != 0;
    let small_jobs = list_jobs + if has_scales { tokens } else { 0 };
    let stagers = (workers - small_jobs.min(workers / 2)).min(tiles * tokens).max(1);
    let listers = small_jobs.min(workers - stagers).max(1);

    let buffers = call.layout.ll_buffers;
    let spare_cells = buffers.rows_stride / call.ring.cell_bytes - buffers.tokens;
    let push_cells = (spare_cells / ranks).min(MOST_PUSHED_TOKENS);
    LowLatencySchedule {
        ranks: divisor(ranks),
        rank_lanes_log2: ranks.min(WARP).next_power_of_two().ilog2(),
        listers,
        list_jobs,
        list_tokens,
        push_cells,
        pushes: (tokens <= push_cells).into(),
        ..tiled(common, stagers, tiles, tiles)
    }
}

fn of_combine(call: &Call, common: LowLatencySchedule) -> LowLatencySchedule {
    let tiles =
        call.header.field(kernel_args::FIELD_ROW_BYTES).div_ceil(kernel_args::LL_TILE_BYTES);
    let bytes = u64::from(call.header.tokens) * u64::from(call.ring.cell_bytes);
    // A send phase of its own waits for nobody. Nor may a rank that could be masked for its delay.
    let is_whole = call.phases == kernel_args::PHASE_SEND | kernel_args::PHASE_RECV;
    let can_slice =
        is_whole && call.masks_missing == 0 && tiles <= kernel_args::LL_MAX_SLICED_TILES;
    let slices = if can_slice { (bytes / SLICE_BYTES).clamp(1, MOST_SLICES) as u32 } else { 1 };
    LowLatencySchedule {
        discards: (bytes >= DISCARDED_BYTES).into(),
        ..tiled(common, common.workers, tiles, tiles.div_ceil(slices))
    }
}

/// Has the first `workers` share each slice of `tiles` column tiles.
fn tiled(common: LowLatencySchedule, workers: u32, tiles: u32, slice: u32) -> LowLatencySchedule {
    let at_once = slice.clamp(1, workers);
    LowLatencySchedule {
        tiles,
        slice_tiles: slice,
        tiles_at_once: divisor(at_once),
        runs: divisor(workers / at_once),
        ..common
    }
}

fn divisor(by: u32) -> Divisor {
    Divisor { by, reciprocal: (1_u32 << kernel_args::DIVISOR_SHIFT).div_ceil(by) }
}
