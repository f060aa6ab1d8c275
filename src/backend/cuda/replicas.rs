//! The kernels of `csrc/replicas`, and their grids.

use super::grid::{Budget, FULL_BLOCK, Grid, WARP};
use crate::error::Result;
use crate::kernel_args::{self, Call, ReplicaStep};
use crate::sys::cuda::{Kernel, Module};

/// What one block moves at a time.
const TILE_BYTES: usize = 64 << 10;

pub(super) struct ReplicaKernels {
    count: Kernel,
    share: Kernel,
    rewrite: Kernel,
    push: Kernel,
    stage: Kernel,
    sum: Kernel,
    end: Kernel,
}

impl ReplicaKernels {
    /// `kernel` finds one by its name, and allows it so much shared memory.
    pub(super) fn load(
        balance: &Module,
        transfer: &Module,
        shared_bytes: usize,
        kernel: impl Fn(&Module, &str, usize) -> Result<Kernel>,
    ) -> Result<Self> {
        Ok(Self {
            count: kernel(balance, "replicas_count", shared_bytes)?,
            share: kernel(balance, "replicas_share", 0)?,
            rewrite: kernel(balance, "replicas_rewrite", 0)?,
            push: kernel(transfer, "replicas_push", 0)?,
            stage: kernel(transfer, "replicas_stage", 0)?,
            sum: kernel(transfer, "replicas_sum", 0)?,
            end: kernel(transfer, "replicas_end", 0)?,
        })
    }

    /// The launch for the call's step, if it has one.
    pub(super) fn for_step(&self, call: &Call, budget: Budget) -> Option<(&Kernel, Grid)> {
        let args = &call.replicas;
        let threads = |items: usize| items.next_multiple_of(WARP).clamp(WARP, FULL_BLOCK);
        // A thread for each item, until the block is full.
        let grid = |items: usize, blocks: usize| Grid {
            blocks: blocks.clamp(1, budget.sms),
            threads: threads(items),
            shared_bytes: 0,
        };
        let (slots, bytes) = (args.balance.slots as usize, args.transfer.bytes as usize);
        let experts = args.header.field(kernel_args::REPLICA_EXPERTS) as usize;
        let physical = args.header.field(kernel_args::REPLICA_PHYSICAL_EXPERTS) as usize;
        let tiles = || grid(bytes.div_ceil(TILE_BYTES / FULL_BLOCK), bytes.div_ceil(TILE_BYTES));
        Some(match args.step {
            ReplicaStep::None => return None,
            ReplicaStep::Count => {
                let bin_bytes = experts * size_of::<u32>();
                let threads = threads(slots).min(budget.shared_bytes / bin_bytes * WARP);
                (&self.count, Grid { blocks: 1, threads, shared_bytes: threads / WARP * bin_bytes })
            }
            // Several warps, since each plans a domain.
            ReplicaStep::Share => (&self.share, grid(physical.max(4 * WARP), 1)),
            ReplicaStep::Rewrite => (&self.rewrite, grid(slots, slots.div_ceil(FULL_BLOCK))),
            ReplicaStep::Push => (&self.push, tiles()),
            ReplicaStep::Stage | ReplicaStep::Unstage => (&self.stage, tiles()),
            ReplicaStep::Sum => (&self.sum, tiles()),
            ReplicaStep::End => {
                (&self.end, grid(call.nan_outputs[0].bytes as usize / TILE_BYTES * WARP, 1))
            }
        })
    }
}
