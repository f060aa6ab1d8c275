//! Copies tables into a buffer's tensors, and compares tensors with tables.

use std::ops::Range;

use crate::{Backend, Buffer, DType, Memory, Plan, Tensor, View, ViewMut};
use rayon::prelude::*;

use super::placement::{Placement, Row};
use super::table::{Table, decode};

/// Tensors pass through host memory in pieces of about this size.
const PIECE_BYTES: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Library(#[from] crate::Error),
    #[error("{0}")]
    Wrong(String),
}

/// A new tensor that holds `table`.
pub fn upload(buffer: &mut Buffer, table: &Table, memory: Memory) -> crate::Result<Tensor> {
    let mut tensor = buffer.alloc(table.shape(), table.dtype, memory)?;
    let mut scratch = Vec::new();
    for rows in pieces(table) {
        scratch.resize(rows.len() * table.row_bytes(), 0);
        table.write_rows(rows.start, &mut scratch);
        // SAFETY: `scratch` holds these rows, and a copy from host memory ends before it returns.
        let piece = unsafe { host_view(scratch.as_ptr(), table, rows.len()) };
        buffer.copy(piece, tensor.view_mut().slice(rows)?)?;
    }
    Ok(tensor)
}

/// A new tensor full of poison. Only one piece crosses from the host.
pub fn poisoned(
    buffer: &mut Buffer,
    dtype: DType,
    shape: [usize; 2],
    memory: Memory,
) -> crate::Result<Tensor> {
    let pieces: Vec<_> = pieces(&Table::poisoned(dtype, shape)).collect();
    let pattern = Table::poisoned(dtype, [pieces.first().map_or(0, Range::len), shape[1]]);
    if pieces.len() <= 1 {
        return upload(buffer, &pattern, memory);
    }
    let pattern = upload(buffer, &pattern, Memory::Ordinary)?;
    let mut tensor = buffer.alloc(shape, dtype, memory)?;
    for rows in pieces {
        buffer.copy(pattern.view().slice(0..rows.len())?, tensor.view_mut().slice(rows)?)?;
    }
    buffer.synchronize().map(|()| tensor)
}

/// Requires that `view` equals `expected`, bit for bit.
pub fn tensor(buffer: &mut Buffer, name: &str, view: View, expected: &Table) -> Result<(), Fault> {
    if (view.dtype(), view.shape()) != (expected.dtype, expected.shape()) {
        let (dtype, shape) = (expected.dtype, expected.shape());
        let (found_dtype, found_shape) = (view.dtype(), view.shape());
        let message = format!("{name} is {found_dtype} {found_shape:?}, not {dtype} {shape:?}");
        return Err(Fault::Wrong(message));
    }
    let mut scratch = Vec::new();
    for rows in pieces(expected) {
        scratch.resize(rows.len() * expected.row_bytes(), 0);
        // SAFETY: `scratch` is long enough for these rows, and is not touched until the copy returns.
        let piece =
            unsafe { ViewMut::from_view(host_view(scratch.as_mut_ptr(), expected, rows.len())) };
        buffer.copy(view.slice(rows.clone())?, piece)?;
        host_rows(name, &scratch, rows.start, expected)?;
    }
    Ok(())
}

/// Requires that `found` equals the rows of `expected` from `first` on.
pub fn host_rows(name: &str, found: &[u8], first: usize, expected: &Table) -> Result<(), Fault> {
    let (dtype, size) = (expected.dtype, expected.dtype.size());
    let rows = found.par_chunks(expected.row_bytes()).enumerate();
    let difference =
        rows.with_min_len(expected.rows_per_task()).find_map_first(|(index, found)| {
            let (row, wanted) = (first + index, expected.row(first + index));
            if found == wanted {
                return None;
            }
            let pairs = found.chunks(size).zip(wanted.chunks(size));
            let (channel, (found, wanted)) = pairs.enumerate().find(|(_, (a, b))| a != b)?;
            let (found, wanted) = (show(dtype, found), show(dtype, wanted));
            Some(format!("{name} is wrong at row {row}, channel {channel}: {found}, not {wanted}"))
        });
    difference.map_or(Ok(()), |message| Err(Fault::Wrong(message)))
}

/// Requires that everything a routed plan tells its caller agrees with `placement`.
pub fn plan(buffer: &mut Buffer, plan: &Plan, placement: &Placement) -> Result<(), Fault> {
    let rank = buffer.rank();
    let inbox = &placement.inboxes[rank];
    for (name, view, expected) in [
        ("the plan's overflow", plan.overflow(), vec![0]),
        ("the plan's row count", plan.row_count(), vec![inbox.rows.len() as i32]),
        ("the plan's expert counts", plan.expert_counts(), inbox.expert_counts.clone()),
        ("the plan's expert offsets", plan.expert_offsets(), inbox.expert_offsets.clone()),
    ] {
        tensor(buffer, name, view, &Table::from_values(expected, 1))?;
    }

    let slots = (0..inbox.rows.len()).flat_map(|row| placement.received_slots(rank, row));
    let (mut ids, mut weights): (Vec<i32>, Vec<f32>) = slots.unzip();
    if let Some(view) = plan.topk_idx() {
        let topk = placement.routes.topk;
        ids.resize(plan.row_budget() * topk, -1);
        tensor(buffer, "the plan's ids", view, &Table::from_values(ids, topk))?;
    }
    let found = buffer.read::<f32>(plan.weights().slice(0..inbox.rows.len())?)?;
    // The weights of spare rows are undefined.
    for row in (0..inbox.rows.len()).filter(|&row| matches!(inbox.rows[row], Row::Spare)) {
        weights[row] = found[row];
    }
    let expected = Table::from_values(weights, plan.weights().shape()[1]);
    host_rows("the plan's weights", bytemuck::cast_slice(&found), 0, &expected)
}

fn pieces(table: &Table) -> impl Iterator<Item = Range<usize>> + use<> {
    let (rows, step) = (table.rows, PIECE_BYTES.div_ceil(table.row_bytes()));
    (0..rows).step_by(step).map(move |first| first..rows.min(first + step))
}

/// # Safety
/// As for [`View::from_raw`], with `rows` rows of `table`'s kind at `start`.
unsafe fn host_view<'a>(start: *const u8, table: &Table, rows: usize) -> View<'a> {
    let (shape, strides) = ([rows, table.columns], [table.columns, 1]);
    // SAFETY: the caller guarantees that those rows, which are dense, are at `start`.
    unsafe { View::from_raw(start as u64, table.dtype, shape, strides, Backend::Host) }
}

fn show(dtype: DType, element: &[u8]) -> String {
    let bits: String = element.iter().rev().map(|byte| format!("{byte:02x}")).collect();
    match dtype {
        DType::Bf16 | DType::F16 | DType::F32 => {
            format!("{:?} (0x{bits})", decode(dtype, element)[0])
        }
        _ => format!("0x{bits}"),
    }
}
