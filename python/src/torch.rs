//! The functions of PyTorch that the binding calls, as `ferro_ep._torch_compat` names them.

use std::cell::Cell;
use std::collections::VecDeque;

use ferro_ep::DType;
use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

pub(crate) type Tensor<'py> = Bound<'py, PyAny>;
/// A `torch.dtype`.
pub(crate) type TensorType<'py> = Bound<'py, PyAny>;

/// An attribute of a module, looked up once.
macro_rules! imported {
    ($py:expr, $module:literal, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, $module, $name)
    }};
}

/// One of the functions of `ferro_ep._torch_compat`.
macro_rules! compat {
    ($py:expr, $name:literal) => {
        $crate::torch::imported!($py, "ferro_ep._torch_compat", $name)
    };
}
pub(crate) use {compat, imported};

/// PyTorch's name for a type. Of its several one-byte types, this gives `uint8`.
pub(crate) fn tensor_type(py: Python<'_>, dtype: DType) -> PyResult<&TensorType<'_>> {
    match dtype {
        DType::Bf16 => imported!(py, "torch", "bfloat16"),
        DType::F16 => imported!(py, "torch", "float16"),
        DType::F32 => imported!(py, "torch", "float32"),
        DType::U8 => imported!(py, "torch", "uint8"),
        DType::I32 => imported!(py, "torch", "int32"),
        DType::I64 => imported!(py, "torch", "int64"),
        other => Err(crate::errors::invalid(py, format!("no tensor of {other} can be made"))),
    }
}

thread_local! {
    /// The thread's current GPU, while a [`CurrentGpu`] remembers it.
    static CURRENT_GPU: Cell<Option<usize>> = const { Cell::new(None) };
}

/// While it lives, allocations do not ask PyTorch for the current GPU again.
pub(crate) struct CurrentGpu(());

impl Drop for CurrentGpu {
    fn drop(&mut self) {
        CURRENT_GPU.set(None);
    }
}

/// Makes the uninitialised, contiguous tensors of one device, in PyTorch's current stream.
pub(crate) struct Allocator {
    device: Py<PyAny>,
    /// Its GPU, if the process sees others too, which may be current instead.
    one_of_several: Option<usize>,
    /// Takes half the time of `torch.empty`, but serves only the current GPU.
    direct: Option<Py<PyAny>>,
    /// The arguments of its last calls, newest first. A decode step repeats a few sizes, and is
    /// spared making their tuples again.
    recent: Mutex<VecDeque<(Size, Py<PyTuple>)>>,
}

const RECENT_SIZES: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Size {
    rows: usize,
    /// A vector has none.
    columns: Option<usize>,
    /// The address of the `torch.dtype`, which the arguments keep alive.
    dtype: usize,
}

impl Allocator {
    pub(crate) fn new(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let gpus = || imported!(device.py(), "torch.cuda", "device_count")?.call0();
        let one_of_several = match gpu_of(device)? {
            Some(gpu) if gpus()?.gt(1)? => Some(gpu),
            _ => None,
        };
        Ok(Self {
            device: device.clone().unbind(),
            one_of_several,
            direct: compat!(device.py(), "direct_allocator")?.call1((device,))?.extract()?,
            recent: Mutex::default(),
        })
    }

    pub(crate) fn vector<'py>(
        &self,
        length: usize,
        dtype: &TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        self.empty(length, None, dtype)
    }

    pub(crate) fn matrix<'py>(
        &self,
        rows: usize,
        columns: usize,
        dtype: &TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        self.empty(rows, Some(columns), dtype)
    }

    fn empty<'py>(
        &self,
        rows: usize,
        columns: Option<usize>,
        dtype: &TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        let (py, arguments) = (dtype.py(), self.arguments(rows, columns, dtype)?);
        if let Some(direct) = &self.direct
            && self.is_current(py)?
        {
            return direct.bind(py).call1(arguments);
        }
        let options = [("dtype", dtype), ("device", self.device.bind(py))].into_py_dict(py)?;
        imported!(py, "torch", "empty_strided")?.call(arguments.get_slice(0, 2), Some(&options))
    }

    /// The shape, the strides and the type.
    fn arguments<'py>(
        &self,
        rows: usize,
        columns: Option<usize>,
        dtype: &TensorType<'py>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let (py, size) = (dtype.py(), Size { rows, columns, dtype: dtype.as_ptr() as usize });
        if let Some((_, known)) = self.recent.lock().iter().find(|(other, _)| *other == size) {
            return Ok(known.bind(py).clone());
        }
        // This can start the garbage collector, which may release the GIL, so no lock is held.
        let arguments = match columns {
            Some(columns) => ((rows, columns), (columns.max(1), 1), dtype).into_pyobject(py),
            None => ((rows,), (1,), dtype).into_pyobject(py),
        }?;
        let mut recent = self.recent.lock();
        recent.truncate(RECENT_SIZES - 1);
        recent.push_front((size, arguments.clone().unbind()));
        Ok(arguments)
    }

    fn is_current(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(gpu) = self.one_of_several else { return Ok(true) };
        Ok(CURRENT_GPU.get().map_or_else(|| current_gpu(py), Ok)? == gpu)
    }

    /// For a call that allocates several tensors.
    pub(crate) fn remember_gpu(&self, py: Python<'_>) -> PyResult<CurrentGpu> {
        CURRENT_GPU.set(self.one_of_several.map(|_| current_gpu(py)).transpose()?);
        Ok(CurrentGpu(()))
    }
}

fn current_gpu(py: Python<'_>) -> PyResult<usize> {
    compat!(py, "current_gpu")?.call0()?.extract()
}

/// Makes a tensor that counts the changes made to it in place, which an inference tensor does not.
pub(crate) fn versioned<'py>(
    py: Python<'py>,
    allocate: impl FnOnce() -> PyResult<Tensor<'py>>,
) -> PyResult<Tensor<'py>> {
    if !imported!(py, "torch", "is_inference_mode_enabled")?.call0()?.is_truthy()? {
        return allocate();
    }
    let guard = compat!(py, "InferenceMode")?.call1((false,))?;
    guard.call_method0(intern!(py, "__enter__"))?;
    let tensor = allocate();
    guard.call_method1(intern!(py, "__exit__"), (py.None(), py.None(), py.None()))?;
    tensor
}

/// The index of a `torch.device` that is a GPU.
pub(crate) fn gpu_of(device: &Bound<'_, PyAny>) -> PyResult<Option<usize>> {
    if device.getattr("type")?.eq("cuda")? { device.getattr("index")?.extract() } else { Ok(None) }
}

/// The calling thread's `CUstream` on a GPU.
pub(crate) fn current_stream(py: Python<'_>, gpu: usize) -> PyResult<usize> {
    compat!(py, "current_raw_stream")?.call1((gpu,))?.extract()
}

/// Whether the calling thread's stream is capturing a graph. Only for a process that uses a GPU.
pub(crate) fn is_capturing(py: Python<'_>) -> PyResult<bool> {
    compat!(py, "is_capturing")?.call0()?.is_truthy()
}

/// Copies `from` into `to`, converting the type, unseen by autograd.
pub(crate) fn copy<'py>(to: &Tensor<'py>, from: &Tensor<'py>) -> PyResult<()> {
    let py = to.py();
    to.call_method1(intern!(py, "copy_"), (from.call_method0(intern!(py, "detach"))?,)).map(drop)
}

pub(crate) fn item_size(dtype: &TensorType<'_>) -> PyResult<usize> {
    dtype.getattr(intern!(dtype.py(), "itemsize"))?.extract()
}
