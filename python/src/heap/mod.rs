//! Tensors in the shared heap, where peers read and write rows in place.

mod pool;
mod segments;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferro_ep::{Buffer, DType, Error, Memory};
use parking_lot::Mutex;
use pyo3::prelude::*;

pub(crate) use self::pool::{Pool, PoolScope};
use crate::errors::raise;
use crate::tensors::Tensors;
use crate::torch::{Tensor, TensorType, imported, item_size};

pub(crate) struct Heap {
    addresses: Range<u64>,
    /// Once it is set, other memory may come to lie at those addresses.
    is_closed: AtomicBool,
    /// On a GPU, PyTorch's caching allocator manages the heap until the engine is closed.
    pool: Mutex<Option<Arc<Pool>>>,
}

/// A part of a CPU heap. It stays mapped after its engine has closed.
#[pyclass(frozen, module = "ferro_ep._native")]
struct Block(#[expect(dead_code, reason = "it is held only to be dropped")] ferro_ep::Tensor);

impl Heap {
    pub(crate) fn new(
        buffer: &mut Buffer,
        bytes: usize,
        gpu: Option<usize>,
    ) -> ferro_ep::Result<Self> {
        let Some(block) = allocate(buffer, bytes)? else {
            return Ok(Self { addresses: 0..0, is_closed: false.into(), pool: Mutex::new(None) });
        };
        let start = block.view().address();
        let pool = gpu.map(|gpu| Arc::new(Pool::new(block, gpu)));
        Ok(Self {
            addresses: start..start + bytes as u64,
            is_closed: false.into(),
            pool: Mutex::new(pool),
        })
    }

    pub(crate) fn addresses(&self) -> Range<u64> {
        self.addresses.clone()
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        !self.is_closed.load(Ordering::Relaxed) && self.addresses.contains(&address)
    }

    pub(crate) fn pool(&self) -> Option<Arc<Pool>> {
        self.pool.lock().clone()
    }

    /// Returns the pool, which the caller drops when that is safe.
    pub(crate) fn close(&self) -> Option<Arc<Pool>> {
        self.is_closed.store(true, Ordering::Relaxed);
        self.pool.lock().take()
    }

    /// A shared tensor if the heap can hold it, else an ordinary one.
    pub(crate) fn matrix<'py>(
        &self,
        tensors: &Tensors,
        buffer: &mut Buffer,
        [rows, columns]: [usize; 2],
        dtype: &TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        let shared = if self.addresses.is_empty() || rows == 0 || columns == 0 {
            None
        } else if let Some(pool) = self.pool() {
            pool.matrix(tensors, [rows, columns], dtype)?
        } else if tensors.gpu.is_none() {
            host_matrix(buffer, [rows, columns], dtype)?
        } else {
            None
        };
        shared.map_or_else(|| tensors.allocator.matrix(rows, columns, dtype), Ok)
    }
}

/// A CPU call ends before it returns, so a block is free as soon as its tensor is.
fn host_matrix<'py>(
    buffer: &mut Buffer,
    [rows, columns]: [usize; 2],
    dtype: &TensorType<'py>,
) -> PyResult<Option<Tensor<'py>>> {
    let py = dtype.py();
    let bytes = rows.saturating_mul(columns).saturating_mul(item_size(dtype)?);
    let Some(block) = allocate(buffer, bytes).map_err(|error| raise(py, error))? else {
        return Ok(None);
    };
    let arguments = (block.view().address(), Block(block), rows, columns, dtype);
    imported!(py, "ferro_ep._host_tensor", "wrap")?.call1(arguments).map(Some)
}

fn allocate(buffer: &mut Buffer, bytes: usize) -> ferro_ep::Result<Option<ferro_ep::Tensor>> {
    if bytes == 0 {
        return Ok(None);
    }
    match buffer.alloc([bytes, 1], DType::U8, Memory::Shared) {
        Err(Error::HeapFull { .. }) => Ok(None),
        other => other.map(Some),
    }
}
