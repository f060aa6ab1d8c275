//! PyTorch tensors as the engine's views.

use dlpk::sys::DLDataTypeCode::{kDLBfloat, kDLFloat, kDLInt};
use dlpk::sys::DLDeviceType::{kDLCPU, kDLCUDA};
use ferro_ep::{Backend, DType, View, ViewMut};
use pyo3::prelude::*;

use crate::dlpack::{Description, Exchange};
use crate::errors::invalid;

pub(crate) type Tensor<'py> = Bound<'py, PyAny>;

const DTYPES: [(&str, (u8, usize), DType); 5] = [
    ("bfloat16", (kDLBfloat as u8, 16), DType::Bf16),
    ("int64", (kDLInt as u8, 64), DType::I64),
    ("float32", (kDLFloat as u8, 32), DType::F32),
    ("int32", (kDLInt as u8, 32), DType::I32),
    ("float16", (kDLFloat as u8, 16), DType::F16),
];

/// Reads the tensors of one device.
pub(crate) struct Reader {
    class: Py<PyAny>,
    exchange: Exchange,
    device: Py<PyAny>,
    /// As DLPack names it.
    place: [i32; 2],
    backend: Backend,
}

impl Reader {
    pub(crate) fn new(device: &Bound<'_, PyAny>, backend: Backend) -> PyResult<Self> {
        let class = device.py().import("torch")?.getattr("Tensor")?;
        let place = match backend {
            Backend::Cuda => [kDLCUDA as i32, device.getattr("index")?.extract()?],
            _ => [kDLCPU as i32, 0],
        };
        let (exchange, device) = (Exchange::of(&class)?, device.clone().unbind());
        Ok(Self { class: class.unbind(), exchange, device, place, backend })
    }

    pub(crate) fn input<'a>(&self, name: &str, tensor: &'a Tensor<'_>) -> PyResult<View<'a>> {
        let (py, found) = (tensor.py(), self.describe(name, tensor)?);
        let dtype = match DTYPES.iter().find(|(_, element, _)| *element == found.element) {
            Some(&(.., dtype)) => dtype,
            None if found.element.1 == 8 => DType::U8,
            None => {
                let (found, known) = (tensor.getattr("dtype")?, DTYPES.map(|known| known.0));
                let remedy = format!("use {} or a one-byte type", known.join(", "));
                return Err(invalid(py, format!("{name} has type {found}; {remedy}")));
            }
        };
        let Some([shape, strides]) = found.matrix else {
            let shape = tensor.getattr("shape")?;
            return Err(invalid(py, format!("{name} has shape {shape}; give it two dimensions")));
        };
        // SAFETY: PyTorch vouches for the elements, and the package for how long they live.
        Ok(unsafe { View::from_raw(found.address, dtype, shape, strides, self.backend) })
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

    /// Refuses all but a dense tensor on the device.
    pub(crate) fn describe(&self, name: &str, tensor: &Tensor<'_>) -> PyResult<Description> {
        let py = tensor.py();
        if !tensor.is_instance(self.class.bind(py))? {
            let class = tensor.get_type().name()?;
            return Err(invalid(py, format!("{name} is a {class}; pass a torch.Tensor")));
        }
        // SAFETY: its class was just checked.
        let failure = match unsafe { self.exchange.describe(tensor) } {
            Ok(found) if found.device == self.place => return Ok(found),
            other => other.err(),
        };
        let (found, own) = (tensor.getattr("device")?, &self.device);
        let problem = match failure {
            Some(error) if found.eq(own)? => {
                // PyTorch appends a C++ backtrace.
                let cause = error.value(py).to_string();
                let cause = cause.lines().next().unwrap_or_default();
                format!("cannot be read ({cause}); pass a plain dense tensor")
            }
            _ => format!("is on {found}; move it to {own}"),
        };
        Err(invalid(py, format!("{name} {problem}")))
    }
}
