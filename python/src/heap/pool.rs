//! A GPU's heap as one segment of a `torch.cuda.MemPool`, under the caching allocator's rules.
//!
//! - A segment belongs to one stream: here, the first that allocates.
//! - Only one thread at a time may direct its allocations to a pool.
//! - Nothing is shared during a capture, since the pool would hand a graph's memory out again
//!   while the graph can still be replayed.
//! - Nothing is shared while the heap has no memory.
//!
//! Whoever these rules exclude gets ordinary memory.

use std::ffi::CString;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyRuntimeWarning};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyTuple, PyWeakrefReference};

use super::segments;
use crate::lock::thread_id;
use crate::tensors::Tensors;
use crate::torch::{self, Tensor, TensorType, compat, imported};

/// The allocator serves requests of up to 1 MiB from other segments, so ours ask for this much.
const LEAST_REQUEST: usize = 2 << 20;

/// How many pools some thread is inside.
static ENTERED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Pool {
    gpu: usize,
    addresses: Range<u64>,
    unclaimed: Mutex<Option<ferro_ep::Tensor>>,
    claimed: OnceLock<Claimed>,
    is_blocked: AtomicBool,
    /// The thread that is inside, or 0.
    owner: AtomicUsize,
    /// The storages that `matrix` has handed out, with their sizes. Only the owner locks it.
    live: Mutex<Vec<(Py<PyWeakrefReference>, usize)>>,
}

struct Claimed {
    pool: Py<PyAny>,
    /// The GPU and the pool's id, as PyTorch's functions take them.
    key: Py<PyTuple>,
    /// The stream that the heap serves. It is never set if the allocator cannot use the heap.
    stream: OnceLock<usize>,
}

/// While it lives, the tensors of the thread that made it come from a pool.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct PoolScope(
    /// Empty after `leave`, and in a scope that is nested in another of the same pool.
    Mutex<Option<Arc<Pool>>>,
);

#[pymethods]
impl PoolScope {
    fn leave(&self, py: Python<'_>) -> PyResult<()> {
        let Some(pool) = self.0.lock().take() else { return Ok(()) };
        let left = pool.claimed.get().map_or(Ok(()), |claimed| {
            compat!(py, "end_allocating_to_pool")?.call1(claimed.key.bind(py))?;
            compat!(py, "release_pool")?.call1(claimed.key.bind(py)).map(drop)
        });
        ENTERED.fetch_sub(1, Ordering::Relaxed);
        pool.owner.store(0, Ordering::Release);
        left
    }
}

impl Drop for PoolScope {
    fn drop(&mut self) {
        if self.0.get_mut().is_some() {
            Python::attach(|py| self.leave(py).unwrap_or_else(|it| it.write_unraisable(py, None)));
        }
    }
}

impl Pool {
    pub(super) fn new(block: ferro_ep::Tensor, gpu: usize) -> Self {
        let (start, [bytes, _]) = (block.view().address(), block.view().shape());
        Self {
            gpu,
            addresses: start..start + bytes as u64,
            unclaimed: Mutex::new(Some(block)),
            claimed: OnceLock::new(),
            is_blocked: false.into(),
            owner: AtomicUsize::new(0),
            live: Mutex::default(),
        }
    }

    /// PyTorch aborts the process if a pool is destroyed while any pool is in use.
    pub(crate) fn is_any_entered() -> bool {
        ENTERED.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn set_blocked(&self, is_blocked: bool) {
        self.is_blocked.store(is_blocked, Ordering::Relaxed);
    }

    /// Blocks the pool. Returns the size of the heap if it holds no tensor and can get none, else 0.
    pub(crate) fn block_if_unused(&self, py: Python<'_>) -> PyResult<usize> {
        self.set_blocked(true);
        let is_used = self.claimed.get().map_or(Ok(false), |claimed| {
            let arguments = (&claimed.pool, self.gpu, self.addresses.start);
            imported!(py, "ferro_ep._shared_memory", "holds_tensors")?.call1(arguments)?.extract()
        })?;
        let is_entered = self.owner.load(Ordering::Acquire) != 0;
        Ok(if is_used || is_entered {
            0
        } else {
            (self.addresses.end - self.addresses.start) as usize
        })
    }

    /// Directs this thread's allocations to the heap, if the rules allow it.
    pub(crate) fn enter(
        self: &Arc<Self>,
        py: Python<'_>,
        tensors: &Tensors,
    ) -> PyResult<Option<PoolScope>> {
        if self.is_blocked.load(Ordering::Relaxed) || torch::is_capturing(py)? {
            return Ok(None);
        }
        let stream = torch::current_stream(py, self.gpu)?;
        // Inside another pool, that one might serve the allocation that claims this heap.
        if self.claimed.get().is_none() && !Self::is_any_entered() {
            self.claim(py, tensors, stream)?;
        }
        match self.claimed.get() {
            Some(claimed) if claimed.stream.get() == Some(&stream) => self.begin(py, claimed),
            _ => Ok(None),
        }
    }

    /// A tensor in the heap, if the rules allow it and it seems to fit.
    pub(super) fn matrix<'py>(
        self: &Arc<Self>,
        tensors: &Tensors,
        [rows, columns]: [usize; 2],
        dtype: &TensorType<'py>,
    ) -> PyResult<Option<Tensor<'py>>> {
        let (py, item_size) = (dtype.py(), torch::item_size(dtype)?);
        let bytes = rows.saturating_mul(columns).saturating_mul(item_size);
        let request = bytes.max(LEAST_REQUEST);
        let Some(scope) = self.enter(py, tensors)? else { return Ok(None) };
        // The pool could grow past the heap, but would keep that memory from the rest of the program.
        if !self.can_hold(py, request)? {
            return Ok(None);
        }
        let allocated = if request == bytes {
            tensors.allocator.matrix(rows, columns, dtype)
        } else {
            let vector = tensors.allocator.vector(request / item_size, dtype);
            vector.and_then(|it| it.call_method1(intern!(py, "resize_"), (rows, columns)))
        };
        let tensor = match allocated {
            // Outside the pool, the allocator can release its cache and try again.
            Err(error) if error.is_instance(py, imported!(py, "torch", "OutOfMemoryError")?) => {
                return Ok(None);
            }
            other => other?,
        };
        let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
        self.live.lock().push((PyWeakrefReference::new(&storage)?.unbind(), request));
        scope.leave(py).map(|()| Some(tensor))
    }

    fn can_hold(&self, py: Python<'_>, request: usize) -> PyResult<bool> {
        let capacity = (self.addresses.end - self.addresses.start) as usize;
        let fits = |live: &[(_, usize)]| {
            live.iter().fold(request, |sum, (_, bytes)| sum.saturating_add(*bytes)) <= capacity
        };
        let mut live = self.live.lock();
        live.retain(|(storage, _)| storage.bind(py).upgrade().is_some());
        if !fits(&live) {
            // A storage that was resized has left the heap, though it is still alive.
            live.retain(|(storage, _)| {
                let address = storage.bind(py).upgrade().and_then(|storage| {
                    storage.call_method0(intern!(py, "data_ptr")).ok()?.extract().ok()
                });
                address.is_some_and(|address| self.addresses.contains(&address))
            });
        }
        Ok(fits(&live))
    }

    fn begin(self: &Arc<Self>, py: Python<'_>, claimed: &Claimed) -> PyResult<Option<PoolScope>> {
        match self.owner.compare_exchange(0, thread_id(), Ordering::Acquire, Ordering::Relaxed) {
            Ok(_) => {}
            Err(owner) => return Ok((owner == thread_id()).then(|| PoolScope(Mutex::new(None)))),
        }
        compat!(py, "begin_allocating_to_pool")
            .and_then(|begin| begin.call1(claimed.key.bind(py)))
            .inspect_err(|_| self.owner.store(0, Ordering::Release))?;
        ENTERED.fetch_add(1, Ordering::Relaxed);
        Ok(Some(PoolScope(Mutex::new(Some(self.clone())))))
    }

    /// Gives the heap to the allocator, and warns if that cannot use it.
    fn claim(self: &Arc<Self>, py: Python<'_>, tensors: &Tensors, stream: usize) -> PyResult<()> {
        let Some(block) = self.unclaimed.lock().take() else { return Ok(()) };
        let error = match self.lend(py, tensors, block, stream) {
            Err(error) if error.is_instance_of::<PyRuntimeError>(py) => error,
            other => return other,
        };
        let message = format!(
            "PyTorch's allocator cannot use the shared heap ({}), so rows take the slower path \
             through ordinary memory; check PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF",
            error.value(py)
        );
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), &CString::new(message)?, 1)
    }

    fn lend(
        self: &Arc<Self>,
        py: Python<'_>,
        tensors: &Tensors,
        block: ferro_ep::Tensor,
        stream: usize,
    ) -> PyResult<()> {
        let library = py.import("ferro_ep._native")?.filename()?;
        let pool = compat!(py, "new_pool")?.call1((self.gpu, library))?;
        let key = (self.gpu, pool.getattr("id")?).into_pyobject(py)?.unbind();
        let new = || Claimed { pool: pool.unbind(), key, stream: OnceLock::new() };
        let claimed = self.claimed.get_or_init(new);
        let _scope = self.begin(py, claimed)?;
        let lands_in_heap = |bytes: usize| -> PyResult<bool> {
            let tensor = tensors.allocator.vector(bytes, imported!(py, "torch", "uint8")?)?;
            Ok(self.addresses.contains(&tensors.locate("a probe", &tensor)?.address))
        };
        let bytes = block.view().shape()[0];
        if !segments::offering(block, || lands_in_heap(bytes))? {
            return Err(PyRuntimeError::new_err("it took other memory"));
        }
        if !lands_in_heap(LEAST_REQUEST)? {
            let mib = bytes >> 20;
            return Err(PyRuntimeError::new_err(format!(
                "it does not split a block of {mib} MiB, which needs a larger max_split_size_mb"
            )));
        }
        claimed.stream.get_or_init(|| stream);
        Ok(())
    }
}
