//! The small tables that DeepEP's interface returns, made on a GPU by `csrc/compat/tables.cu`.

use std::ffi::c_void;

use super::checks::{disjoint, has_dtype, has_shape, is_aligned, is_contiguous};
use crate::api::config::within;
use crate::api::plan::Plan;
use crate::api::view::{DType, View, ViewMut};
use crate::backend::cuda::TableKernels;
use crate::error::{Error, Result};
use crate::kernel_args::{self, CopyTablesArgs, CountLayoutArgs, MatrixCopy};
use crate::memory::Device;
use crate::sys::cuda::{Kernel, RawStream};

const MAX_BLOCKS: usize = 256;

/// What [`DeepEpTables::copy_tables`] takes from a routed plan.
pub struct PlanCopies<'a> {
    /// The plan.
    pub plan: &'a Plan,
    /// Its received ids, as i64. Rows past the plan's get -1.
    pub ids: Option<ViewMut<'a>>,
    /// Its received weights. Rows past the plan's get 0.
    pub weights: Option<ViewMut<'a>>,
    /// One i32 column: where the rows of each source rank end, or in an expert-major plan those of
    /// each local expert, without their padding.
    pub ends: Option<ViewMut<'a>>,
}

/// The kernels for those tables on one GPU. They need no buffer, and no other rank.
///
/// # Safety
/// Each call takes a `CUstream` of that GPU. Its views must lie in that GPU's memory, and they and
/// this value must stay alive until the kernel has run, in any replay of a graph too.
pub struct DeepEpTables {
    device: Device,
    kernels: TableKernels,
}

impl DeepEpTables {
    /// Loads the kernels.
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), kernels: TableKernels::load(device)? })
    }

    /// Fills u8 `[tokens, ranks]` `is_token_in_rank`, and i32 `[ranks + experts, 1]` `counts` with
    /// the tokens that go to each rank, then the slots that name each expert.
    ///
    /// # Safety
    /// See [the type](Self).
    pub unsafe fn count_layout(
        &self,
        stream: *mut c_void,
        topk_idx: View<'_>,
        ViewMut(counts): ViewMut<'_>,
        ViewMut(is_token_in_rank): ViewMut<'_>,
    ) -> Result<()> {
        let ([tokens, topk], ranks) = (topk_idx.shape(), is_token_in_rank.columns);
        let experts = counts.rows.saturating_sub(ranks);
        within("the rank count", ranks, 1, kernel_args::MAX_RANKS as usize)?;
        within("the expert count", experts, 1, kernel_args::MAX_EXPERTS as usize)?;
        within("top-k", topk, 0, u32::MAX as usize)?;
        if !experts.is_multiple_of(ranks) {
            return Err(Error::invalid(
                format!("{experts} experts cannot be shared evenly by {ranks} ranks"),
                "use a multiple of the rank count",
            ));
        }
        check("topk_idx", &topk_idx, &[DType::I32, DType::I64], [tokens, topk])?;
        check("the counts", &counts, &[DType::I32], [ranks + experts, 1])?;
        check("is_token_in_rank", &is_token_in_rank, &[DType::U8], [tokens, ranks])?;
        disjoint(&[Some(counts), Some(is_token_in_rank)], &[Some(topk_idx)])?;

        let args = CountLayoutArgs {
            topk_idx: topk_idx.address,
            counts: counts.address,
            is_token_in_rank: is_token_in_rank.address,
            tokens: tokens as u64,
            topk: topk as u32,
            id_bytes: topk_idx.dtype.size() as u32,
            ranks: ranks as u32,
            experts: experts as u32,
        };
        let (stream, bytes) = (RawStream(stream as usize), counts.extent());
        // SAFETY: the views have the shapes that `args` states, and the caller keeps them alive.
        unsafe {
            self.device.fill_async(stream, counts.address, 0, bytes)?;
            launch(&self.kernels.count_layout, stream, blocks_for(tokens), bytes, &args)
        }
    }

    /// Makes a plan's tables, and copies up to three matrices of any strides, in one launch.
    ///
    /// # Safety
    /// See [the type](Self). No element may be written twice, or both read and written.
    pub unsafe fn copy_tables(
        &self,
        stream: *mut c_void,
        tables: Option<PlanCopies<'_>>,
        copies: &[(View<'_>, ViewMut<'_>)],
    ) -> Result<()> {
        within("the number of copies", copies.len(), 0, kernel_args::TABLE_COPIES as usize)?;
        let mut args = tables.map_or(Ok(CopyTablesArgs::default()), PlanCopies::describe)?;
        let mut items = args.values as usize;
        for (copy, (from, ViewMut(to))) in args.copies.iter_mut().zip(copies) {
            *copy = matrix_copy(from, to)?;
            items = items.max(from.rows * from.columns);
        }
        let blocks = blocks_for(items) * kernel_args::TABLE_JOBS;
        // SAFETY: the views have the shapes that `args` states, and the caller keeps them alive.
        unsafe { launch(&self.kernels.copy_tables, RawStream(stream as usize), blocks, 0, &args) }
    }
}

impl PlanCopies<'_> {
    fn describe(self) -> Result<CopyTablesArgs> {
        let Self { plan, ids, weights, ends } = self;
        let [ids, weights, ends] = [ids, weights, ends].map(|view| view.map(|view| view.0));
        if ids.is_some() && plan.topk_idx().is_none() {
            return Err(Error::invalid("an expert-major plan has no ids", "leave them out"));
        }
        let [plan_rows, columns] = plan.weights().shape();
        let rows = ids.or(weights).map_or(0, |view| view.rows);
        let groups = if plan.topk_idx().is_some() { plan.ranks } else { plan.expert_counts().rows };
        let address = |name, view: Option<View<'_>>, dtype, shape| {
            view.map_or(Ok(0), |view| check(name, &view, &[dtype], shape).map(|()| view.address))
        };
        Ok(CopyTablesArgs {
            plan: plan.raw,
            ids: address("the ids", ids, DType::I64, [rows, columns])?,
            weights: address("the weights", weights, DType::F32, [rows, columns])?,
            plan_values: (plan_rows * columns) as u64,
            values: (rows * columns) as u64,
            ends: address("the ends", ends, DType::I32, [groups, 1])?,
            ranks: plan.ranks as u32,
            ..CopyTablesArgs::default()
        })
    }
}

fn matrix_copy(from: &View<'_>, to: &View<'_>) -> Result<MatrixCopy> {
    let size = from.dtype.size();
    has_dtype("a copy", to, &[from.dtype])?;
    has_shape("a copy", to, from.shape())?;
    within("the elements of a copy", from.rows.saturating_mul(from.columns), 0, i32::MAX as usize)?;
    [from, to].into_iter().try_for_each(|view| is_aligned("a copy", view, size))?;
    let in_bytes = |view: &View<'_>| view.strides.map(|stride| stride.wrapping_mul(size) as u64);
    Ok(MatrixCopy {
        from: from.address,
        from_strides: in_bytes(from),
        to: to.address,
        to_strides: in_bytes(to),
        rows: from.rows as u32,
        columns: from.columns as u32,
        element_bytes: size as u32,
    })
}

fn check(name: &str, view: &View<'_>, dtypes: &[DType], shape: [usize; 2]) -> Result<()> {
    has_dtype(name, view, dtypes)?;
    has_shape(name, view, shape)?;
    is_contiguous(name, view)?;
    is_aligned(name, view, view.dtype.size())
}

/// Enough for a thread for each of `items`, up to a limit.
fn blocks_for(items: usize) -> u32 {
    items.div_ceil(kernel_args::TABLE_THREADS as usize).clamp(1, MAX_BLOCKS) as u32
}

/// # Safety
/// As for [`Kernel::launch`].
unsafe fn launch<A>(
    kernel: &Kernel,
    stream: RawStream,
    blocks: u32,
    shared_bytes: usize,
    args: &A,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { kernel.launch(stream, blocks, kernel_args::TABLE_THREADS, shared_bytes as u32, args) }
}
