//! Tensors whose rows are computed on demand.

use std::collections::TryReserveError;
use std::sync::Arc;

use crate::{DType, Element, bf16, f16};
use rayon::prelude::*;

/// The byte that outputs hold before a call. No sum yields it, since a sum's NaN is positive.
pub const POISON: u8 = 0xff;

const TASK_BYTES: usize = 256 << 10;

type WriteRow = dyn Fn(usize, &mut [u8]) + Send + Sync;

/// A row-major tensor that takes no memory, however large, until it is [`stored`](Self::stored).
#[derive(Clone)]
pub struct Table {
    pub dtype: DType,
    pub rows: usize,
    pub columns: usize,
    write_row: Arc<WriteRow>,
}

impl Table {
    /// `write_row` must write every byte of the row that it is asked for.
    pub fn new(
        dtype: DType,
        [rows, columns]: [usize; 2],
        write_row: impl Fn(usize, &mut [u8]) + Send + Sync + 'static,
    ) -> Self {
        Self { dtype, rows, columns, write_row: Arc::new(write_row) }
    }

    pub fn from_values<T: Element + Send + Sync>(values: Vec<T>, columns: usize) -> Self {
        Self::new(T::DTYPE, [values.len() / columns, columns], move |row, bytes| {
            bytes.copy_from_slice(bytemuck::cast_slice(&values[row * columns..][..columns]));
        })
    }

    /// A table of floats, rounded to `dtype`.
    pub fn from_floats(
        dtype: DType,
        shape: [usize; 2],
        floats: impl Fn(usize) -> Vec<f32> + Send + Sync + 'static,
    ) -> Self {
        Self::new(dtype, shape, move |row, bytes| encode(dtype, &floats(row), bytes))
    }

    pub fn poisoned(dtype: DType, shape: [usize; 2]) -> Self {
        Self::new(dtype, shape, |_, bytes| bytes.fill(POISON))
    }

    pub fn shape(&self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    pub fn row_bytes(&self) -> usize {
        self.columns * self.dtype.size()
    }

    pub fn write_row(&self, row: usize, bytes: &mut [u8]) {
        (self.write_row)(row, bytes);
    }

    /// Fills `bytes` with consecutive rows, from `first` on.
    pub fn write_rows(&self, first: usize, bytes: &mut [u8]) {
        let rows = bytes.par_chunks_mut(self.row_bytes()).enumerate();
        let rows = rows.with_min_len(self.rows_per_task());
        rows.for_each(|(index, row)| self.write_row(first + index, row));
    }

    /// Fewer rows are computed sooner than other threads can be woken to share them.
    pub(super) fn rows_per_task(&self) -> usize {
        TASK_BYTES.div_ceil(self.row_bytes())
    }

    pub fn row(&self, row: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.row_bytes()];
        self.write_row(row, &mut bytes);
        bytes
    }

    pub fn floats(&self, row: usize) -> Vec<f32> {
        decode(self.dtype, &self.row(row))
    }

    /// The same table, computed once.
    pub fn stored(&self) -> Result<Self, TryReserveError> {
        let (mut all, row_bytes) = (Vec::new(), self.row_bytes());
        all.try_reserve_exact(self.rows * row_bytes)?;
        all.resize(self.rows * row_bytes, 0);
        self.write_rows(0, &mut all);
        Ok(Self::new(self.dtype, self.shape(), move |row, bytes| {
            bytes.copy_from_slice(&all[row * row_bytes..][..row_bytes]);
        }))
    }
}

/// Reads bf16, f16 or f32 values.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let (pairs, quads) = (bytes.as_chunks().0.iter(), bytes.as_chunks().0.iter());
    match dtype {
        DType::Bf16 => pairs.map(|&pair| bf16::from_ne_bytes(pair).to_f32()).collect(),
        DType::F16 => pairs.map(|&pair| f16::from_ne_bytes(pair).to_f32()).collect(),
        _ => quads.map(|&quad| f32::from_ne_bytes(quad)).collect(),
    }
}

/// Rounds to the nearest bf16, f16 or f32. Every NaN becomes the one with all bits set but the sign.
pub fn encode(dtype: DType, values: &[f32], bytes: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], bytes: &mut [u8], round: impl Fn(f32) -> [u8; N]) {
        for (&value, element) in values.iter().zip(bytes.as_chunks_mut().0) {
            *element = round(if value.is_nan() { f32::from_bits(0x7fff_ffff) } else { value });
        }
    }
    match dtype {
        DType::Bf16 => each(values, bytes, |value| bf16::from_f32(value).to_ne_bytes()),
        DType::F16 => each(values, bytes, |value| f16::from_f32(value).to_ne_bytes()),
        _ => each(values, bytes, f32::to_ne_bytes),
    }
}
