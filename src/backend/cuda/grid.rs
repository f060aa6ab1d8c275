//! How many blocks, warps and jobs a kernel gets. None of it changes a result.

use super::ll_schedule;
use crate::kernel_args::{self, Operation, Quantize};
use crate::protocol::layout::bins;

pub(super) const WARP: usize = 32;
pub(super) const FULL_BLOCK: usize = 1024;
const WARP_SMEM_BYTES: usize = kernel_args::WARP_SMEM_BYTES as usize;
/// What a link moves while a fence and a flag cross it, taken as 8 us at 500 GB/s.
const SIGNAL_BYTES: usize = 4_000_000;

#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) blocks: usize,
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
}

/// What a rank's kernels may use. No grid has more blocks than there are SMs.
#[derive(Clone, Copy)]
pub(super) struct Budget {
    pub(super) sms: usize,
    /// Dynamic shared memory of one block.
    pub(super) shared_bytes: usize,
    /// No other rank of the buffer uses this GPU, so its peers are across links.
    pub(super) has_own_gpu: bool,
    /// As the configuration sets them.
    pub(super) warps: Option<usize>,
    pub(super) lag: Option<usize>,
    /// Rows of at most so many bytes fill only half of a chunk. 0 if the configuration sets chunks.
    pub(super) narrow_row_bytes: usize,
}

impl Budget {
    /// A thread for each of a call's own slots, or of those that it can receive if they are more.
    pub(super) fn slots(self, call: &kernel_args::Call) -> Grid {
        let own = call.header.tokens as usize * call.plan.topk as usize;
        let received = call.plan.budget as usize * call.plan.weights_per_row() as usize;
        let blocks = own.max(received).div_ceil(FULL_BLOCK).clamp(1, self.sms);
        Grid { blocks, threads: FULL_BLOCK, shared_bytes: 0 }
    }

    /// Each warp counts into bins of its own, and the block has two more sets.
    pub(super) fn routing(self, call: &kernel_args::Call) -> Grid {
        let set_bytes = bins(call.plan.experts as usize, call.ranks as usize) * size_of::<u32>();
        let sets = (self.shared_bytes - kernel_args::ROUTE_STATIC_BYTES as usize) / set_bytes;
        let warps = (sets - 2).min(FULL_BLOCK / WARP);
        let blocks = self.slots(call).blocks.min(kernel_args::MAX_ROUTE_BLOCKS as usize);
        Grid { blocks, threads: warps * WARP, shared_bytes: (warps + 2) * set_bytes }
    }

    /// Also sizes the call's jobs.
    pub(super) fn pipeline(self, call: &mut kernel_args::Call) -> Grid {
        let warp_bytes =
            WARP_SMEM_BYTES + kernel_args::WARP_SMEM_STAGES as usize * size_of::<u64>();
        let peer_bytes = call.ranks as usize * kernel_args::PEER_TENSORS_BYTES as usize;
        let most_warps = match call.internode.domains {
            0 | 1 => self.warps.unwrap_or(self.usual_warps(call)),
            _ => kernel_args::MAX_INTERNODE_WARPS as usize,
        };
        let grid = self.fitting(most_warps, warp_bytes, peer_bytes);

        if self.doubles_chunks(call) {
            call.doubles_chunks = 1;
            call.ring.chunks /= 2;
        }
        let chunk_tokens = call.chunk_tokens as usize;
        let fitting = (WARP_SMEM_BYTES / call.token_bytes.max(1) as usize)
            .min(WARP / call.plan.topk as usize);
        let job_tokens = 1 << fitting.clamp(1, chunk_tokens).ilog2();
        call.job_tokens = job_tokens as u32;
        // The pipeline completes only if a consumer trails its producers by less than the ring.
        let ring_chunks = call.ring.chunks as usize;
        let lag = self.lag.unwrap_or_else(|| self.usual_lag(call, grid).min(ring_chunks * 2 / 3));
        call.lag = lag.min(ring_chunks.saturating_sub(1)) as u32;
        grid
    }

    /// A job costs the same for narrow rows as for wide ones, so those get half as many jobs. All
    /// ranks come to the same answer.
    fn doubles_chunks(self, call: &kernel_args::Call) -> bool {
        call.operation == Operation::Dispatch
            && call.internode.domains <= 1
            && call.merges_signals == 0
            && call.header.field(kernel_args::FIELD_ROW_BYTES) as usize <= self.narrow_row_bytes
            && call.ring.chunks >= 4
    }

    /// A link needs all the bytes in flight that it can get, and a few SMs need every warp to keep
    /// their copy engines busy. Ranks that share a GPU also share its L2, from which further warps
    /// only push staged rows. But a warp has nothing in flight while it quantizes.
    fn usual_warps(self, call: &kernel_args::Call) -> usize {
        let needs_all = self.has_own_gpu || call.quantize != Quantize::Off;
        if needs_all { kernel_args::MAX_WARPS as usize } else { 4 + 64 / self.sms }
    }

    /// Consumers start about when the jobs that ran beside their producers have ended, and the
    /// signal has crossed the link.
    fn usual_lag(self, call: &kernel_args::Call, grid: Grid) -> usize {
        let ranks = call.ranks as usize;
        let chunk_tokens = (call.chunk_tokens << call.doubles_chunks) as usize;
        let token_jobs = chunk_tokens / call.job_tokens as usize;
        let source_jobs = match call.merges_signals {
            0 => 1,
            _ => token_jobs.div_ceil(1 << ranks.ilog2()),
        };
        let stage_jobs = token_jobs + source_jobs * ranks;
        let running = (grid.blocks * grid.threads / WARP * 85 / 100).div_ceil(stage_jobs);
        let chunk_rows = chunk_tokens * ranks.min(call.plan.topk as usize);
        let signalling = SIGNAL_BYTES.div_ceil(chunk_rows * call.token_bytes.max(1) as usize);
        if self.has_own_gpu {
            return running + signalling;
        }
        // The ring then holds only partial sums, so the shared L2 has room for more chunks.
        let reads_in_place =
            call.operation == Operation::Combine && call.header.rows_sym_offset != 0;
        if reads_in_place && !call.travels_as_fp8() { (running * 5).div_ceil(3) } else { running }
    }

    /// Also gives the call its schedule.
    pub(super) fn low_latency(self, call: &mut kernel_args::Call) -> Grid {
        let grid = self.fitting(usize::MAX, kernel_args::PREFETCH_BYTES as usize, 0);
        let warps = (grid.threads / WARP) as u32;
        let blocks = grid.blocks.min(ll_schedule::most_blocks(call, warps) as usize);
        call.ll_schedule = ll_schedule::of(call, blocks as u32, warps);
        Grid { blocks, ..grid }
    }

    fn fitting(self, most_warps: usize, warp_bytes: usize, common_bytes: usize) -> Grid {
        let fitting = (self.shared_bytes - common_bytes) / warp_bytes;
        let warps = fitting.min(most_warps).min(kernel_args::MAX_WARPS as usize);
        let shared_bytes = warps * warp_bytes + common_bytes;
        Grid { blocks: self.sms, threads: warps * WARP, shared_bytes }
    }
}
