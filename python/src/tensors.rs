//! PyTorch tensors as the engine's views.

use ferro_ep::{Backend, DType, View, ViewMut};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::invalid;

pub(crate) type Tensor<'py> = Bound<'py, PyAny>;

const DTYPES: [(&str, DType); 5] = [
    ("bfloat16", DType::Bf16),
    ("int64", DType::I64),
    ("float32", DType::F32),
    ("int32", DType::I32),
    ("float16", DType::F16),
];

/// Reads the tensors of one device.
pub(crate) struct Reader {
    class: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
    device: Py<PyAny>,
    backend: Backend,
}

impl Reader {
    pub(crate) fn new(device: &Bound<'_, PyAny>, backend: Backend) -> PyResult<Self> {
        let torch = device.py().import("torch")?;
        let dtypes = DTYPES.iter().map(|&(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype)));
        Ok(Self {
            class: torch.getattr("Tensor")?.unbind(),
            dtypes: dtypes.collect::<PyResult<_>>()?,
            device: device.clone().unbind(),
            backend,
        })
    }

    pub(crate) fn input<'a>(&self, name: &str, tensor: &'a Tensor<'_>) -> PyResult<View<'a>> {
        let (address, dtype) = (self.address(name, tensor)?, self.dtype(name, tensor)?);
        let py = tensor.py();
        let shape = tensor.getattr(intern!(py, "shape"))?;
        let Ok((rows, columns)) = shape.extract() else {
            return Err(invalid(py, format!("{name} has shape {shape}; give it two dimensions")));
        };
        let (down, across) = tensor.call_method0(intern!(py, "stride"))?.extract()?;
        // SAFETY: PyTorch vouches for the elements, and the package for how long they live.
        Ok(unsafe { View::from_raw(address, dtype, [rows, columns], [down, across], self.backend) })
    }

    pub(crate) fn optional<'a>(
        &self,
        name: &str,
        tensor: Option<&'a Tensor<'_>>,
    ) -> PyResult<Option<View<'a>>> {
        tensor.map(|tensor| self.input(name, tensor)).transpose()
    }

    pub(crate) fn output<'a>(&self, name: &str, tensor: &'a Tensor<'_>) -> PyResult<ViewMut<'a>> {
        // SAFETY: an output is new, or one that the engine refuses unless it is contiguous.
        self.input(name, tensor).map(|view| unsafe { ViewMut::from_view(view) })
    }

    pub(crate) fn address(&self, name: &str, tensor: &Tensor<'_>) -> PyResult<u64> {
        let py = tensor.py();
        if !tensor.is_instance(self.class.bind(py))? {
            let class = tensor.get_type().name()?;
            return Err(invalid(py, format!("{name} is a {class}; pass a torch.Tensor")));
        }
        let (found, own) = (tensor.getattr(intern!(py, "device"))?, &self.device);
        if found.ne(own)? {
            return Err(invalid(py, format!("{name} is on {found}; move it to {own}")));
        }
        tensor.call_method0(intern!(py, "data_ptr"))?.extract()
    }

    fn dtype(&self, name: &str, tensor: &Tensor<'_>) -> PyResult<DType> {
        let py = tensor.py();
        let found = tensor.getattr(intern!(py, "dtype"))?;
        if let Some((_, dtype)) = self.dtypes.iter().find(|(known, _)| found.is(known)) {
            return Ok(*dtype);
        }
        if found.getattr(intern!(py, "itemsize"))?.eq(1)? {
            return Ok(DType::U8);
        }
        let known = DTYPES.map(|(name, _)| name).join(", ");
        Err(invalid(py, format!("{name} has type {found}; use {known} or a one-byte type")))
    }
}
