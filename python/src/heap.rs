//! Blocks of the shared heap, and the allocator behind a `torch.cuda.MemPool`.
//!
//! PyTorch gives an allocator no context. A pool therefore gets its heap as one block, which is
//! offered to the next allocation of the thread. All its later segments are ordinary memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{DriverError, result};
use ferro_ep::Tensor;
use pyo3::prelude::*;

use crate::context::Context;

thread_local! {
    static OFFERED: RefCell<Option<Arc<Tensor>>> = const { RefCell::new(None) };
}

/// The blocks that PyTorch holds, by address.
static LENT: Mutex<BTreeMap<u64, Arc<Tensor>>> = Mutex::new(BTreeMap::new());

/// Stays mapped after its engine has closed.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Block(Arc<Tensor>);

impl Block {
    pub(crate) fn new(tensor: Tensor) -> Self {
        Self(Arc::new(tensor))
    }
}

#[pymethods]
impl Block {
    #[getter]
    fn address(&self) -> u64 {
        self.0.view().address()
    }

    fn __enter__(&self) {
        OFFERED.set(Some(self.0.clone()));
    }

    fn __exit__(&self, _class: Py<PyAny>, _error: Py<PyAny>, _trace: Py<PyAny>) {
        OFFERED.set(None);
    }
}

/// Null tells PyTorch that the GPU is out of memory.
#[unsafe(no_mangle)]
extern "C" fn ferro_ep_allocate(bytes: usize, device: c_int, _stream: *mut c_void) -> *mut c_void {
    let address = match OFFERED.take().filter(|block| block.view().shape()[0] >= bytes) {
        Some(block) => {
            let address = block.view().address();
            lent().insert(address, block);
            address
        }
        // SAFETY: the memory is handed out as uninitialised.
        None => in_context(device, || unsafe { result::malloc_sync(bytes) }).unwrap_or(0),
    };
    address as *mut c_void
}

/// Like `cudaFree`, which PyTorch counts on, it waits for the work that may use the memory.
#[unsafe(no_mangle)]
extern "C" fn ferro_ep_free(address: *mut c_void, _bytes: usize, device: c_int, _: *mut c_void) {
    let block = lent().remove(&(address as u64));
    // A failure means that the context has gone, and its memory with it.
    let _ = in_context(device, || match block {
        Some(_) => result::ctx::synchronize(),
        // SAFETY: it came from `malloc_sync` above, and PyTorch frees a segment once.
        None => unsafe { result::free_sync(address as u64) },
    });
}

fn in_context<T>(
    device: c_int,
    call: impl FnOnce() -> Result<T, DriverError>,
) -> Result<T, DriverError> {
    Context::of(device)?.run(call)
}

fn lent() -> MutexGuard<'static, BTreeMap<u64, Arc<Tensor>>> {
    LENT.lock().unwrap_or_else(PoisonError::into_inner)
}
