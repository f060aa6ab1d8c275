//! PyTorch tensors as the engine's views.
//!
//! The engine decides which shapes and types a call takes. This module only brings a tensor into
//! the form that the engine reads, by a copy on the current stream where it must.

use dlpk::sys::DLDataTypeCode::{self, kDLBfloat, kDLFloat, kDLInt, kDLUInt};
use dlpk::sys::DLDeviceType::{kDLCPU, kDLCUDA};
use ferro_ep::{Backend, DType, Input, View, ViewMut};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

use crate::dlpack::{Description, DlpackApi};
use crate::errors::invalid;
use crate::side_stream;
use crate::torch::{self, Allocator, Tensor, compat, imported, tensor_type};

const DTYPES: [(&str, DLDataTypeCode, DType); 5] = [
    ("bfloat16", kDLBfloat, DType::Bf16),
    ("int64", kDLInt, DType::I64),
    ("float32", kDLFloat, DType::F32),
    ("int32", kDLInt, DType::I32),
    ("float16", kDLFloat, DType::F16),
];

/// No storage is this large. Most addresses are larger.
const BEYOND_ANY_OFFSET: u64 = 1 << 44;

/// What a call reads a tensor as.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Contiguous and aligned, of any type that the engine moves.
    Rows,
    /// Contiguous i32 or i64, from any integer type.
    Ids,
    /// Contiguous f32, from any floating-point type.
    Weights,
    /// Any strides, of any type that the engine moves.
    Scales,
}

/// A tensor and its view, which is valid for as long as the tensor is held.
pub(crate) struct Viewed {
    pub(crate) tensor: Py<PyAny>,
    view: View<'static>,
}

impl Viewed {
    pub(crate) fn view(&self) -> View<'_> {
        self.view
    }

    pub(crate) fn view_mut(&mut self) -> ViewMut<'_> {
        // SAFETY: PyTorch's memory is writable. The engine refuses an output that overlaps another
        // tensor of the call, and one that is not contiguous, except scales, which this binding
        // allocates itself. Ordering other streams is the caller's duty, as for any operator.
        unsafe { ViewMut::from_view(self.view) }
    }
}

/// Reads and makes the tensors of one device.
pub(crate) struct Tensors {
    pub(crate) allocator: Allocator,
    pub(crate) device: Py<PyAny>,
    pub(crate) gpu: Option<usize>,
    class: Py<PyAny>,
    dlpack: DlpackApi,
}

impl Tensors {
    pub(crate) fn new(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let class = device.py().import("torch")?.getattr("Tensor")?;
        Ok(Self {
            allocator: Allocator::new(device)?,
            device: device.clone().unbind(),
            gpu: torch::gpu_of(device)?,
            dlpack: DlpackApi::of(&class)?,
            class: class.unbind(),
        })
    }

    /// A caller's tensor that a call reads, or a copy of it in the form that `role` needs.
    pub(crate) fn input(&self, name: &str, tensor: Tensor<'_>, role: Role) -> PyResult<Viewed> {
        let py = tensor.py();
        let found = match self.describe(name, &tensor) {
            Err(_) if compat!(py, "is_zero_tensor")?.call1((&tensor,))?.is_truthy()? => {
                return self.input(name, tensor.call_method0("clone")?, role);
            }
            Err(error) => {
                // The tensors of `torch.func` have no memory, which is then not the cause to name.
                imported!(py, "ferro_ep._tensors", "refuse_transforms")?.call0()?;
                return Err(error);
            }
            Ok(found) => found,
        };
        let [[rows, columns], _] = matrix(name, &tensor, &found)?;
        let converted = conversion(name, &tensor, &found, role)?;
        let is_aligned = found.address.is_multiple_of(Input::ROW_ALIGNMENT as u64);
        let is_laid_out = match role {
            Role::Rows => found.is_contiguous() && is_aligned,
            Role::Ids | Role::Weights => found.is_contiguous(),
            Role::Scales => true,
        };
        if converted.is_none() && is_laid_out && !is_negated(&tensor)? {
            return self.viewed(name, tensor, &found);
        }
        let dtype = match converted {
            Some(dtype) => tensor_type(py, dtype)?.clone(),
            None => tensor.getattr(intern!(py, "dtype"))?,
        };
        let copy = self.allocator.matrix(rows, columns, &dtype)?;
        torch::copy(&copy, &tensor)?;
        self.allocated(copy)
    }

    pub(crate) fn optional(
        &self,
        name: &str,
        tensor: Option<Tensor<'_>>,
        role: Role,
    ) -> PyResult<Option<Viewed>> {
        tensor.map(|tensor| self.input(name, tensor, role)).transpose()
    }

    /// A caller's tensor that a call writes. No copy can stand in for it.
    pub(crate) fn output(&self, name: &str, tensor: Tensor<'_>) -> PyResult<Viewed> {
        let found = self.describe(name, &tensor)?;
        if is_negated(&tensor)? {
            let message = format!("{name} is a negated view; pass a plain tensor");
            return Err(invalid(tensor.py(), message));
        }
        self.viewed(name, tensor, &found)
    }

    /// A tensor that the binding has just allocated.
    pub(crate) fn allocated(&self, tensor: Tensor<'_>) -> PyResult<Viewed> {
        let found = self.locate("an output", &tensor)?;
        self.viewed("an output", tensor, &found)
    }

    /// A vector that the binding has just allocated, viewed as one column.
    pub(crate) fn column(&self, tensor: Tensor<'_>) -> PyResult<Viewed> {
        let found = self.locate("an output", &tensor)?;
        let matrix = Some([[found.elements, 1], [1, 1]]);
        self.viewed("an output", tensor, &Description { matrix, ..found })
    }

    /// Refuses all but a dense tensor that has its memory on the device.
    pub(crate) fn describe(&self, name: &str, tensor: &Tensor<'_>) -> PyResult<Description> {
        let (py, found) = (tensor.py(), self.locate(name, tensor)?);
        // A storage without memory starts at address 0, so a view into it starts at its offset.
        if found.address >= BEYOND_ANY_OFFSET || found.elements == 0 {
            return Ok(found);
        }
        let offset: u64 = tensor.call_method0(intern!(py, "storage_offset"))?.extract()?;
        if found.address > offset * found.element_bits as u64 / 8 {
            return Ok(found);
        }
        let problem = if tensor.get_type().is(&self.class) {
            "has no memory, since its storage was freed; keep the storage until its last use".into()
        } else {
            format!("is a {} with no memory of its own; pass a plain tensor", class_name(tensor)?)
        };
        Err(invalid(py, format!("{name} {problem}")))
    }

    pub(crate) fn locate(&self, name: &str, tensor: &Tensor<'_>) -> PyResult<Description> {
        let py = tensor.py();
        if !tensor.is_instance(self.class.bind(py))? {
            let class = class_name(tensor)?;
            return Err(invalid(py, format!("{name} is a {class}; pass a torch.Tensor")));
        }
        let device = self.gpu.map_or([kDLCPU as i32, 0], |gpu| [kDLCUDA as i32, gpu as i32]);
        // SAFETY: its class was just checked.
        let failure = match unsafe { self.dlpack.describe(tensor) } {
            Ok(found) if found.device == device => return Ok(found),
            other => other.err(),
        };
        let (found, own) = (tensor.getattr("device")?, &self.device);
        let problem = match failure {
            _ if !found.eq(own)? => format!("is on {found}; move it to {own}"),
            Some(error) => {
                // PyTorch appends a C++ backtrace.
                let cause = error.value(py).to_string();
                let cause = cause.lines().next().unwrap_or_default();
                format!("cannot be read ({cause}); pass a plain dense tensor")
            }
            None => {
                format!("is a {} with no memory there; pass a real tensor", class_name(tensor)?)
            }
        };
        Err(invalid(py, format!("{name} {problem}")))
    }

    fn viewed(&self, name: &str, tensor: Tensor<'_>, found: &Description) -> PyResult<Viewed> {
        let [shape, strides] = matrix(name, &tensor, found)?;
        let dtype = engine_type(found).ok_or_else(|| unknown_type(name, &tensor))?;
        side_stream::hold(&tensor)?;
        let backend = if self.gpu.is_some() { Backend::Cuda } else { Backend::Host };
        // SAFETY: the tensor has memory on the backend's device, which `Viewed` holds until the call
        // is enqueued. PyTorch reuses it only in the order of its stream. If that is not the call's
        // stream, the caller must have used `record_stream`, as for any operator.
        let view = unsafe { View::from_raw(found.address, dtype, shape, strides, backend) };
        Ok(Viewed { tensor: tensor.unbind(), view })
    }
}

fn engine_type(found: &Description) -> Option<DType> {
    let known = DTYPES.iter().find(|&&(_, code, dtype)| {
        (code as u8, 8 * dtype.size()) == (found.type_code, found.element_bits)
    });
    known.map(|&(.., dtype)| dtype).or((found.element_bits == 8).then_some(DType::U8))
}

/// The type to convert a tensor to, unless the engine reads it as it is.
fn conversion(
    name: &str,
    tensor: &Tensor<'_>,
    found: &Description,
    role: Role,
) -> PyResult<Option<DType>> {
    let is_integer = [kDLInt as u8, kDLUInt as u8].contains(&found.type_code);
    match (role, engine_type(found)) {
        (Role::Rows | Role::Scales, Some(_))
        | (Role::Ids, Some(DType::I32 | DType::I64))
        | (Role::Weights, Some(DType::F32)) => Ok(None),
        (Role::Rows | Role::Scales, None) => Err(unknown_type(name, tensor)),
        (Role::Ids, _) if is_integer => Ok(Some(DType::I64)),
        (Role::Ids, _) => Err(wrong_type(name, tensor, "an integer type")),
        (Role::Weights, _) if tensor.call_method0("is_floating_point")?.is_truthy()? => {
            Ok(Some(DType::F32))
        }
        (Role::Weights, _) => Err(wrong_type(name, tensor, "a floating-point type")),
    }
}

fn unknown_type(name: &str, tensor: &Tensor<'_>) -> PyErr {
    let known = DTYPES.map(|known| known.0).join(", ");
    wrong_type(name, tensor, &format!("{known} or a one-byte type"))
}

fn wrong_type(name: &str, tensor: &Tensor<'_>, wanted: &str) -> PyErr {
    match tensor.getattr("dtype") {
        Ok(found) => invalid(tensor.py(), format!("{name} has type {found}; use {wanted}")),
        Err(error) => error,
    }
}

/// The shape and the strides.
fn matrix(name: &str, tensor: &Tensor<'_>, found: &Description) -> PyResult<[[usize; 2]; 2]> {
    if let Some(matrix) = found.matrix {
        return Ok(matrix);
    }
    let shape = tensor.getattr("shape")?;
    Err(invalid(tensor.py(), format!("{name} has shape {shape}; give it two dimensions")))
}

/// DLPack does not show that a view's values are the negatives of its memory. A conjugate view
/// needs no such test, since it is complex, and so is refused for its type.
fn is_negated(tensor: &Tensor<'_>) -> PyResult<bool> {
    static IS_NEG: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = tensor.py();
    let find = || imported!(py, "torch", "Tensor")?.getattr("is_neg").map(Bound::unbind);
    IS_NEG.get_or_try_init(py, find)?.bind(py).call1((tensor,))?.is_truthy()
}

fn class_name(object: &Bound<'_, PyAny>) -> PyResult<String> {
    Ok(object.get_type().name()?.to_string())
}
