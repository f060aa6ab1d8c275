//! Allocates what a dispatch writes.

use ferro_ep::{Buffer, DType, Destination, Input, Output, PlanSpec, ScaleFormat};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::engine::Engine;
use crate::errors::{Failure, invalid};
use crate::plan::PlanLayout;
use crate::tensors::{Role, Viewed};
use crate::torch::{self, Tensor, TensorType, imported, item_size, tensor_type};

/// How the received scales lie in memory.
#[derive(Clone, Copy)]
pub(crate) enum ScaleOrder {
    RowMajor,
    /// Column-major, with each column aligned for the TMA.
    ColumnMajor,
    /// As [`Output::scaled_by_expert`] takes them, for experts of this capacity.
    ByExpert {
        capacity: usize,
    },
}

/// The tokens that a dispatch sends, and so the types and widths of what it receives.
pub(crate) struct Payload {
    pub(crate) x: Viewed,
    pub(crate) scales: Option<Viewed>,
    quantize: Option<ScaleFormat>,
}

/// The received rows and their scales.
pub(crate) struct Outputs {
    pub(crate) rows: Viewed,
    pub(crate) scales: Option<Viewed>,
    order: ScaleOrder,
}

impl Payload {
    pub(crate) fn new(
        engine: &Engine,
        x: Tensor<'_>,
        scales: Option<Tensor<'_>>,
        quantize: Option<&str>,
    ) -> PyResult<Self> {
        Ok(Self {
            quantize: quantize.map(|name| scale_format(x.py(), name)).transpose()?,
            x: engine.tensors.input("x", x, Role::Rows)?,
            scales: engine.tensors.optional("the scales", scales, Role::Scales)?,
        })
    }

    pub(crate) fn input(&self) -> Input<'_> {
        match (&self.scales, self.quantize) {
            (Some(scales), _) => Input::scaled(self.x.view(), scales.view()),
            (None, Some(format)) => Input::quantized(self.x.view(), format),
            (None, None) => self.x.view().into(),
        }
    }

    /// Allocates `rows` rows and their scales, in the heap where peers can write them there.
    pub(crate) fn outputs(
        &self,
        py: Python<'_>,
        engine: &Engine,
        buffer: &mut Buffer,
        rows: usize,
        order: ScaleOrder,
    ) -> PyResult<Outputs> {
        let (tensors, hidden) = (&engine.tensors, self.x.view().shape()[1]);
        let (dtype, scales) = match (&self.scales, self.quantize) {
            (Some(scales), _) => {
                (type_of(py, &self.x)?, Some((type_of(py, scales)?, scales.view().shape()[1])))
            }
            (None, Some(format)) => {
                let (dtype, columns) = format.layout(hidden);
                let scales = (tensor_type(py, dtype)?.clone(), columns);
                (imported!(py, "torch", "float8_e4m3fn")?.clone(), Some(scales))
            }
            (None, None) => (type_of(py, &self.x)?, None),
        };
        let data = engine.shared_matrix(buffer, [rows, hidden], &dtype)?;
        let scales = scales.map(|(dtype, columns)| {
            tensors.allocated(match order {
                ScaleOrder::RowMajor => engine.shared_matrix(buffer, [rows, columns], &dtype),
                ScaleOrder::ColumnMajor => column_major(engine, [rows, columns], &dtype),
                ScaleOrder::ByExpert { capacity } => {
                    tensors.allocator.matrix(rows / capacity.max(1) * columns, capacity, &dtype)
                }
            }?)
        });
        Ok(Outputs { rows: tensors.allocated(data)?, scales: scales.transpose()?, order })
    }
}

impl Outputs {
    pub(crate) fn output(&mut self) -> Output<'_> {
        let rows = self.rows.view_mut();
        match (&mut self.scales, self.order) {
            (None, _) => rows.into(),
            (Some(scales), ScaleOrder::ByExpert { .. }) => {
                Output::scaled_by_expert(rows, scales.view_mut())
            }
            (Some(scales), _) => Output::scaled(rows, scales.view_mut()),
        }
    }

    pub(crate) fn into_tensors(self) -> (Py<PyAny>, Option<Py<PyAny>>) {
        (self.rows.tensor, self.scales.map(|scales| scales.tensor))
    }

    /// Cuts row-major outputs down to the `rows` that arrived, and puts the scales in `order`.
    pub(crate) fn trimmed(
        self,
        py: Python<'_>,
        engine: &Engine,
        rows: usize,
        order: ScaleOrder,
    ) -> PyResult<(Py<PyAny>, Option<Py<PyAny>>)> {
        // A slice would be a view, which autograd does not let the caller change in place.
        let trim = |viewed: Viewed| {
            let shape = (rows, viewed.view().shape()[1]);
            viewed.tensor.bind(py).call_method1(intern!(py, "resize_"), shape)
        };
        let scales = self.scales.map(|scales| {
            let (columns, dtype) = (scales.view().shape()[1], type_of(py, &scales)?);
            let trimmed = trim(scales)?;
            if matches!(order, ScaleOrder::RowMajor) {
                return Ok(trimmed.unbind());
            }
            let transposed = column_major(engine, [rows, columns], &dtype)?;
            torch::copy(&transposed, &trimmed).map(|()| transposed.unbind())
        });
        Ok((trim(self.rows)?.unbind(), scales.transpose()?))
    }
}

/// Allocates for [`Buffer::dispatch_exact`], which runs without the GIL.
pub(crate) struct ExactOutputs<'a> {
    pub(crate) payload: &'a Payload,
    /// The layout of the last plan. Unless `fits_plan` is set, that is the caller's.
    pub(crate) layout: Py<PlanLayout>,
    pub(crate) fits_plan: bool,
    pub(crate) memory: Option<Py<PyAny>>,
    pub(crate) outputs: Option<Outputs>,
}

impl Destination for ExactOutputs<'_> {
    type Error = Failure;

    fn plan(&mut self, buffer: &mut Buffer, spec: PlanSpec) -> Result<ferro_ep::Plan, Failure> {
        Python::attach(|py| {
            if self.fits_plan {
                self.layout = Py::new(py, self.layout.get().resized(py, buffer, spec)?)?;
            }
            let (memory, plan) = self.layout.get().allocate(py, buffer)?;
            self.memory = Some(memory.unbind());
            Ok(plan)
        })
    }

    fn output(&mut self, buffer: &mut Buffer, rows: usize) -> Result<Output<'_>, Failure> {
        let outputs = Python::attach(|py| {
            // The guess that was too small leaves the heap first.
            self.outputs = None;
            let engine = self.layout.get().engine.get();
            self.payload.outputs(py, engine, buffer, rows, ScaleOrder::RowMajor)
        })?;
        Ok(self.outputs.insert(outputs).output())
    }
}

pub(crate) fn type_of<'py>(py: Python<'py>, viewed: &Viewed) -> PyResult<TensorType<'py>> {
    match viewed.view().dtype() {
        DType::U8 => viewed.tensor.bind(py).getattr(intern!(py, "dtype")),
        dtype => tensor_type(py, dtype).cloned(),
    }
}

fn column_major<'py>(
    engine: &Engine,
    [rows, columns]: [usize; 2],
    dtype: &TensorType<'py>,
) -> PyResult<Tensor<'py>> {
    let pitch = rows.next_multiple_of(Input::ROW_ALIGNMENT / item_size(dtype)?);
    let transposed = engine.tensors.allocator.matrix(columns, pitch, dtype)?.call_method0("t")?;
    transposed.get_item(PySlice::new(dtype.py(), 0, rows as isize, 1))
}

fn scale_format(py: Python<'_>, name: &str) -> PyResult<ScaleFormat> {
    match name {
        "float32" => Ok(ScaleFormat::F32),
        "power_of_two" => Ok(ScaleFormat::PowerOfTwo),
        "ue8m0" => Ok(ScaleFormat::Ue8m0),
        _ => Err(invalid(
            py,
            format!("{name} is no scale format; use float32, power_of_two or ue8m0"),
        )),
    }
}

/// The type and the number of the scales that quantizing gives a row.
#[pyfunction]
pub(crate) fn scale_layout<'py>(
    py: Python<'py>,
    hidden: usize,
    format: &str,
) -> PyResult<(TensorType<'py>, usize)> {
    let (dtype, columns) = scale_format(py, format)?.layout(hidden);
    Ok((tensor_type(py, dtype)?.clone(), columns))
}
