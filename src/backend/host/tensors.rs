//! Turns a call's addresses into spans. The rest of the host backend follows no raw address.

use std::mem::offset_of;

use super::codec::Writer;
use super::quantize::{self, Format};
use crate::kernel_args::{self, Call, CallHeader, Operation, Scales, WindowState};
use crate::protocol::routing::{PlanTables, id_bytes};
use crate::protocol::span::Span;

const WINDOWS: usize = offset_of!(WindowState, directory.windows);
const REGIONS: usize = offset_of!(WindowState, directory.regions);

/// The memory of one call. What its operation does not use is empty.
pub(super) struct Tensors<'a> {
    pub(super) call: &'a Call,
    pub(super) window: Span<'a>,
    pub(super) plan: PlanTables<'a>,
    pub(super) tokens: Matrix<'a>,
    pub(super) token_scales: Matrix<'a>,
    pub(super) rows: Matrix<'a>,
    pub(super) row_scales: Matrix<'a>,
    pub(super) forward_rows: Matrix<'a>,
    pub(super) biases: [Matrix<'a>; 2],
    /// The bytes of an id for each slot.
    pub(super) ids: Span<'a>,
    /// One for each slot.
    pub(super) weights: Span<'a, f32>,
    /// The input of `combine_weights`.
    pub(super) row_values: Span<'a, f32>,
    pub(super) row_counters: Span<'a, u32>,
    global_scale: Span<'a, f32>,
    nan_outputs: [Span<'a>; 2],
}

/// A rank's tensors in one call. One is `None` where the rank is masked or the memory ordinary.
#[derive(Clone, Copy, Default)]
pub(super) struct PeerTensors<'a> {
    pub(super) rows: Option<Matrix<'a>>,
    pub(super) scales: Option<Matrix<'a>>,
    pub(super) tokens: Option<Matrix<'a>>,
    pub(super) token_count: usize,
}

impl<'a> Tensors<'a> {
    /// # Safety
    /// As for [`Host::run`](super::Host::run).
    pub(super) unsafe fn new(call: &'a Call) -> Self {
        let (tokens, rows) = (call.header.tokens as usize, call.header.capacity_rows as usize);
        let (token_bytes, row_bytes) = (call.token_bytes as usize, row_bytes(call));
        let (scale_bytes, unit) = (scale_bytes(call), call.scale_unit as usize);
        let values = match call.operation {
            Operation::CombineWeights => rows * call.plan.weights_per_row() as usize,
            Operation::Route
            | Operation::Dispatch
            | Operation::Combine
            | Operation::CombineBackward => 0,
        };
        let last_row = (rows as u32).checked_sub(1).filter(|_| call.row_counters.address != 0);
        let counters = last_row.map_or(0, |row| call.row_counters.of_row(row) as usize + 1);
        // SAFETY: these are the sizes in the table of `Executor::run`.
        unsafe {
            Self {
                call,
                window: Span::new(call.window, call.layout.end as usize),
                plan: PlanTables::new(call),
                tokens: Matrix::dense(call.tokens, tokens, token_bytes),
                token_scales: Matrix::strided(call.token_scales, tokens, scale_bytes, unit),
                rows: Matrix::dense(call.rows, rows, row_bytes),
                row_scales: Matrix::strided(call.row_scales, rows, scale_bytes, unit),
                forward_rows: Matrix::dense(call.forward_rows, rows, row_bytes),
                biases: call.biases.map(|bias| Matrix::dense(bias, tokens, token_bytes)),
                ids: Span::new(call.ids, id_bytes(call)),
                weights: Span::new(call.weights, call.slots()),
                row_values: Span::new(call.rows, values),
                row_counters: Span::new(call.row_counters.address, counters),
                global_scale: Span::new(call.global_scale, 1),
                nan_outputs: call.nan_outputs.map(|to| Span::new(to.address, to.bytes as usize)),
            }
        }
    }

    pub(super) fn quantize(&self, token: usize, values: &mut [u8], scales: &mut [u8]) {
        let format = Format(self.call.quantize, self.global_scale.iter().next().unwrap_or(1.0));
        quantize::quantize(self.call.scalar, format, self.tokens.row(token).bytes, values, scales);
    }

    /// All ones is a NaN in every float type.
    pub(super) fn fill_outputs_with_nan(&self) {
        self.nan_outputs.iter().for_each(|output| output.fill(!0));
    }

    /// It is empty if the rank is in another NVLink domain.
    pub(super) fn window_of(&self, rank: usize) -> Span<'a> {
        // SAFETY: set-up has mapped the directory's windows, which all have this layout.
        unsafe { Span::new(self.window.at(WINDOWS).get(rank), self.window.len()) }
    }

    /// This process's address for a symmetric offset on `rank`, unless the memory is ordinary.
    pub(super) fn resolve(&self, rank: usize, sym_offset: u64) -> Option<u64> {
        let region = (sym_offset >> kernel_args::REGION_SHIFT).checked_sub(1)? as usize;
        let base: u64 =
            self.window.at(REGIONS).get(region * kernel_args::MAX_RANKS as usize + rank);
        Some(base + sym_offset % (1 << kernel_args::REGION_SHIFT))
    }

    /// # Safety
    /// `rank` must have sent `header` in this call, and agree with this rank on its fields.
    pub(super) unsafe fn of_peer(&self, rank: usize, header: &CallHeader) -> PeerTensors<'a> {
        let resolve = |sym_offset: u64, rows: u32, bytes: usize| {
            let address = self.resolve(rank, sym_offset)?;
            // SAFETY: a rank sends a symmetric offset only for a tensor of this shape that lies
            // whole in that region, which stays mapped during the call.
            Some(unsafe { Matrix::dense(address, rows as usize, bytes) })
        };
        PeerTensors {
            rows: resolve(header.rows_sym_offset, header.capacity_rows, row_bytes(self.call)),
            scales: resolve(header.scales_sym_offset, header.capacity_rows, scale_bytes(self.call)),
            tokens: resolve(header.tokens_sym_offset, header.tokens, row_bytes(self.call)),
            token_count: header.tokens as usize,
        }
    }
}

pub(super) fn row_bytes(call: &Call) -> usize {
    call.header.field(kernel_args::FIELD_ROW_BYTES) as usize
}

/// Those of a dispatch. An FP8 combine's scales are part of its addends.
pub(super) fn scale_bytes(call: &Call) -> usize {
    let is_dispatch = call.operation == Operation::Dispatch;
    if is_dispatch { call.header.field(kernel_args::FIELD_SCALE_BYTES) as usize } else { 0 }
}

/// Rows of `row_bytes` each, whose units of `unit` bytes lie as `strides` says.
#[derive(Clone, Copy, Default)]
pub(super) struct Matrix<'a> {
    memory: Span<'a>,
    strides: Scales,
    row_bytes: usize,
    unit: usize,
}

impl<'a> Matrix<'a> {
    /// # Safety
    /// As for [`Span::new`].
    unsafe fn dense(address: u64, rows: usize, row_bytes: usize) -> Self {
        let (row_stride, column_stride) = (row_bytes as u64, 1);
        let strides = Scales { address, row_stride, column_stride, ..Scales::default() };
        // SAFETY: passed on.
        unsafe { Self::strided(strides, rows, row_bytes, 1) }
    }

    /// # Safety
    /// As for [`Span::new`], for all bytes from the first unit to the last.
    unsafe fn strided(strides: Scales, rows: usize, row_bytes: usize, unit: usize) -> Self {
        let empty = Self { memory: Span::default(), strides, row_bytes, unit };
        if rows == 0 || row_bytes == 0 {
            return empty;
        }
        // In a tile, any row may be the one that ends last.
        let last_rows =
            if strides.is_tiled != 0 { kernel_args::SCALE_TILE_ROWS as usize } else { 1 };
        let ends = (0..rows).rev().take(last_rows).map(|row| empty.extent(row).end);
        // SAFETY: the last unit ends there.
        Self { memory: unsafe { Span::new(strides.address, ends.fold(0, usize::max)) }, ..empty }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.memory.is_empty()
    }

    #[inline]
    pub(super) fn row(&self, row: usize) -> Row<'a> {
        let (unit, stride) = (self.unit, self.strides.column_stride as usize);
        Row { bytes: self.memory.slice(self.extent(row)), unit, stride }
    }

    #[inline]
    fn extent(&self, row: usize) -> std::ops::Range<usize> {
        let (start, column_stride) = (self.strides.row_offset(row), self.strides.column_stride);
        start..start + (self.row_bytes / self.unit - 1) * column_stride as usize + self.unit
    }
}

/// One row, from its first unit to its last.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub(super) bytes: Span<'a>,
    pub(super) unit: usize,
    /// From one unit to the next.
    pub(super) stride: usize,
}

impl<'a> Row<'a> {
    pub(super) fn dense(bytes: Span<'a>) -> Self {
        Self { bytes, unit: 1, stride: 1 }
    }

    /// Both rows hold so many `bytes`.
    pub(super) fn copy_from(&self, from: Row<'_>, bytes: usize, writer: &Writer) {
        if from.is_dense() && self.is_dense() {
            return writer.copy(from.bytes, self.bytes);
        }
        let unit = from.unit.max(self.unit);
        for offset in (0..bytes).step_by(unit) {
            self.piece(offset, unit).copy_from(from.piece(offset, unit));
        }
    }

    fn is_dense(&self) -> bool {
        self.stride == self.unit
    }

    /// The `unit` bytes that start at byte `offset` of the row. If the row is not dense, that is
    /// its own unit.
    fn piece(&self, offset: usize, unit: usize) -> Span<'a> {
        let start = offset / self.unit * self.stride;
        self.bytes.slice(start..start + unit)
    }
}
