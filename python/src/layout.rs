//! Launches `csrc/layout.cu`.

use std::ffi::{c_int, c_void};

use cudarc::driver::{DriverError, result};
use ferro_ep::Backend;
use pyo3::prelude::*;

use crate::context::in_context;
use crate::errors::{driver_failed, invalid};
use crate::tensors::{Reader, Tensor};

const THREADS: u32 = 128;
/// What fits the shared memory that every GPU grants a block.
const MAX_BINS: usize = 12 << 10;

/// The driver reads a fatbin's header in place.
#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> =
    &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/layout.fatbin")));

/// The kernel on one GPU. It stays loaded, since graphs may hold it.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct LayoutKernel {
    reader: Reader,
    ordinal: c_int,
    function: usize,
}

#[pymethods]
impl LayoutKernel {
    #[new]
    fn new(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, ordinal) = (device.py(), device.getattr("index")?.extract()?);
        // SAFETY: the image is a whole fatbin, and its module is never unloaded.
        let load = || unsafe {
            let module = result::module::load_data(FATBIN.0.as_ptr().cast())?;
            result::module::get_function(module, c"count_layout".into()).map(|it| it as usize)
        };
        let function = py.detach(|| in_context(ordinal, load));
        let function = function.map_err(|error| driver_failed(py, "loading a kernel", error))?;
        Ok(Self { reader: Reader::new(device, Backend::Cuda)?, ordinal, function })
    }

    /// `topk_idx` is contiguous. The outputs are new: int32 `[ranks + experts]`, where the ranks
    /// divide the experts, and bool `[tokens, ranks]`.
    fn launch(
        &self,
        stream: usize,
        topk_idx: Tensor<'_>,
        counts: Tensor<'_>,
        in_rank: Tensor<'_>,
    ) -> PyResult<()> {
        let (py, bins) = (counts.py(), counts.len()?);
        let (ids, in_rank) =
            (self.reader.input("topk_idx", &topk_idx)?, self.reader.input("the flags", &in_rank)?);
        let ([tokens, topk], [_, ranks]) = (ids.shape(), in_rank.shape());
        if bins > MAX_BINS || tokens.max(topk) > i32::MAX as usize {
            let shape = format!("[{tokens}, {topk}] ids of {} experts", bins - ranks);
            return Err(invalid(py, format!("{shape} are too many; check the routing")));
        }
        let counts = self.reader.address("the counts", &counts)?;
        let sizes = [ids.dtype().size(), tokens, topk, ranks, bins - ranks].map(|n| n as u32);
        let addresses = [ids.address(), counts, in_rank.address()];

        let enqueue = || -> Result<(), DriverError> {
            let (addresses, sizes) = (addresses.iter().map(argument), sizes.iter().map(argument));
            let mut arguments: Vec<_> = addresses.chain(sizes).collect();
            let (grid, block) = (((tokens as u32).div_ceil(THREADS).max(1), 1, 1), (THREADS, 1, 1));
            let (function, stream, bytes) = (self.function as _, stream as _, bins * 4);
            // SAFETY: the arguments are the kernel's, and the tensors live in the stream's order.
            unsafe {
                result::memset_d8_async(counts, 0, bytes, stream)?;
                result::launch_kernel(function, grid, block, bytes as u32, stream, &mut arguments)
            }
        };
        let outcome = py.detach(|| in_context(self.ordinal, enqueue));
        outcome.map_err(|error| driver_failed(py, "launching a kernel", error))
    }
}

fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}
