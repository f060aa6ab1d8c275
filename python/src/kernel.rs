//! Launches the kernels of `csrc/tables.cu`.

use std::ffi::{CString, c_int};

use cudarc::driver::result;
use pyo3::prelude::*;

use crate::context::Context;
use crate::errors::driver_failed;

const THREADS: u32 = 256;
const MAX_BLOCKS: u64 = 256;

/// The driver reads a fatbin's header in place.
#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/tables.fatbin")));

/// A kernel on one GPU. It stays loaded, since graphs may hold it.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Kernel {
    context: Context,
    function: usize,
}

#[pymethods]
impl Kernel {
    #[new]
    fn new(py: Python<'_>, ordinal: c_int, name: &str) -> PyResult<Self> {
        let name = CString::new(name)?;
        // SAFETY: the image is a whole fatbin, and its module is never unloaded.
        let load = || unsafe {
            let module = result::module::load_data(FATBIN.0.as_ptr().cast())?;
            result::module::get_function(module, name).map(|function| function as usize)
        };
        let kernel = py.detach(|| {
            let context = Context::of(ordinal)?;
            Ok(Self { context, function: context.run(load)? })
        });
        kernel.map_err(|error| driver_failed(py, "loading a kernel", error))
    }

    /// Starts up to `threads` threads, after zeroing some bytes at an address.
    #[pyo3(signature = (stream, threads, arguments, shared_bytes=0, zero=None))]
    fn launch(
        &self,
        py: Python<'_>,
        stream: usize,
        threads: u64,
        mut arguments: Vec<u64>,
        shared_bytes: u32,
        zero: Option<(u64, usize)>,
    ) -> PyResult<()> {
        let blocks = threads.div_ceil(THREADS.into()).clamp(1, MAX_BLOCKS) as u32;
        let enqueue = || {
            let mut pointers: Vec<_> =
                arguments.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
            let (function, stream) = (self.function as _, stream as _);
            let (grid, block) = ((blocks, 1, 1), (THREADS, 1, 1));
            // SAFETY: every parameter has 64 bits, and the package gives each kernel its own, with
            // the addresses of tensors that live in the stream's order.
            unsafe {
                if let Some((address, bytes)) = zero {
                    result::memset_d8_async(address, 0, bytes, stream)?;
                }
                result::launch_kernel(function, grid, block, shared_bytes, stream, &mut pointers)
            }
        };
        let outcome = py.detach(|| self.context.run(enqueue));
        outcome.map_err(|error| driver_failed(py, "launching a kernel", error))
    }
}
