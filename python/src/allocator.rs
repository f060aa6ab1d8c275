//! Uninitialised tensors from PyTorch's allocator, by the shortest way there.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::tensors::Tensor;

/// One of PyTorch's element types, looked up once.
macro_rules! dtype {
    ($py:expr, $name:literal) => {{
        static FOUND: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
        FOUND.import($py, "torch", $name)
    }};
}
pub(crate) use dtype;

/// Makes the contiguous tensors of one device.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Allocator {
    device: Py<PyAny>,
    /// What Inductor's code calls, at half the cost of `torch.empty`. It is private, so a PyTorch
    /// may lack it, and it serves only the current GPU.
    direct: Option<Py<PyAny>>,
    /// The GPU's index, and the function that returns the current one.
    gpu: Option<(usize, Py<PyAny>)>,
}

#[pymethods]
impl Allocator {
    #[new]
    pub(crate) fn new(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (core, kind) = (device.py().import("torch._C")?, device.getattr("type")?);
        let path = ["_dynamo", "guards", &format!("_empty_strided_{kind}")];
        let direct = path.iter().try_fold(core.as_any().clone(), |at, name| at.getattr(*name));
        let gpu = if kind.eq("cuda")? {
            Some((device.getattr("index")?.extract()?, core.getattr("_cuda_getDevice")?.unbind()))
        } else {
            None
        };
        Ok(Self { device: device.clone().unbind(), direct: direct.ok().map(Bound::unbind), gpu })
    }

    pub(crate) fn vector<'py>(
        &self,
        length: usize,
        dtype: &Bound<'py, PyAny>,
    ) -> PyResult<Tensor<'py>> {
        self.strided((length,), (1,), dtype)
    }

    pub(crate) fn matrix<'py>(
        &self,
        rows: usize,
        columns: usize,
        dtype: &Bound<'py, PyAny>,
    ) -> PyResult<Tensor<'py>> {
        self.strided((rows, columns), (columns.max(1), 1), dtype)
    }
}

impl Allocator {
    fn strided<'py, T: IntoPyObject<'py>>(
        &self,
        shape: T,
        strides: T,
        dtype: &Bound<'py, PyAny>,
    ) -> PyResult<Tensor<'py>> {
        let py = dtype.py();
        if let Some(direct) = &self.direct
            && self.is_current(py)?
        {
            return direct.bind(py).call1((shape, strides, dtype));
        }
        let options = [("dtype", dtype), ("device", self.device.bind(py))].into_py_dict(py)?;
        py.import("torch")?.call_method("empty_strided", (shape, strides), Some(&options))
    }

    fn is_current(&self, py: Python<'_>) -> PyResult<bool> {
        let Some((index, current)) = &self.gpu else { return Ok(true) };
        Ok(current.bind(py).call0()?.extract::<usize>()? == *index)
    }
}
