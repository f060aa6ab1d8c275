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
    /// As [`Output::scaled_in_tiles`] takes them, with the experts' capacity if they have one.
    Tiled {
        capacity: Option<usize>,
    },
}

impl ScaleOrder {
    pub(crate) fn new(column_major: bool, tiled: bool, capacity: Option<usize>) -> Self {
        match capacity {
            _ if tiled => Self::Tiled { capacity },
            Some(capacity) if column_major => Self::ByExpert { capacity },
            None if column_major => Self::ColumnMajor,
            _ => Self::RowMajor,
        }
    }

    /// The rows of the scales of so many `rows`, where those are row-major or tiled.
    fn padded(self, rows: usize) -> usize {
        let Self::Tiled { capacity } = self else { return rows };
        let group = capacity.unwrap_or(rows).max(1);
        rows / group * group.next_multiple_of(Output::TILE_ROWS)
    }
}

/// The tokens that a dispatch sends, and so the types and widths of what it receives.
pub(crate) struct Payload {
    pub(crate) x: Viewed,
    pub(crate) scales: Option<Viewed>,
    quantize: Option<ScaleFormat>,
    pub(crate) global_scale: Option<Viewed>,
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
        global_scale: Option<Tensor<'_>>,
    ) -> PyResult<Self> {
        Ok(Self {
            quantize: quantize.map(|name| scale_format(x.py(), name)).transpose()?,
            x: engine.tensors.input("x", x, Role::Rows)?,
            scales: engine.tensors.optional("the scales", scales, Role::Scales)?,
            global_scale: engine.tensors.optional(
                "the global scale",
                global_scale,
                Role::Weights,
            )?,
        })
    }

    pub(crate) fn input(&self) -> Input<'_> {
        let input = match (&self.scales, self.quantize) {
            (Some(scales), _) => Input::scaled(self.x.view(), scales.view()),
            (None, Some(format)) => Input::quantized(self.x.view(), format),
            (None, None) => self.x.view().into(),
        };
        self.global_scale.as_ref().map_or(input, |scale| input.global_scale(scale.view()))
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
        let like = |viewed| type_of(py, viewed).map(|dtype| (dtype, viewed.view().shape()[1]));
        let ((dtype, columns), scales) = match (&self.scales, self.quantize) {
            (None, Some(format)) => quantized(py, format, hidden).map(|it| (it.0, Some(it.1)))?,
            (scales, _) => (like(&self.x)?, scales.as_ref().map(like).transpose()?),
        };
        let data = engine.shared_matrix(buffer, [rows, columns], &dtype)?;
        let scales = scales.map(|(dtype, columns)| {
            tensors.allocated(match order {
                ScaleOrder::RowMajor => engine.shared_matrix(buffer, [rows, columns], &dtype),
                ScaleOrder::ColumnMajor => column_major(engine, [rows, columns], &dtype),
                ScaleOrder::ByExpert { capacity } => {
                    tensors.allocator.matrix(rows / capacity.max(1) * columns, capacity, &dtype)
                }
                ScaleOrder::Tiled { .. } => {
                    tensors.allocator.matrix(order.padded(rows), columns, &dtype)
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
            (Some(scales), ScaleOrder::Tiled { .. }) => {
                Output::scaled_in_tiles(rows, scales.view_mut())
            }
            (Some(scales), _) => Output::scaled(rows, scales.view_mut()),
        }
    }

    pub(crate) fn into_tensors(self) -> (Py<PyAny>, Option<Py<PyAny>>) {
        (self.rows.tensor, self.scales.map(|scales| scales.tensor))
    }

    /// Cuts row-major or tiled outputs down to the `rows` that arrived, and puts the scales in `order`.
    pub(crate) fn trimmed(
        self,
        py: Python<'_>,
        engine: &Engine,
        rows: usize,
        order: ScaleOrder,
    ) -> PyResult<(Py<PyAny>, Option<Py<PyAny>>)> {
        // A slice would be a view, which autograd does not let the caller change in place.
        let trim = |viewed: Viewed, rows: usize| {
            let shape = (rows, viewed.view().shape()[1]);
            viewed.tensor.bind(py).call_method1(intern!(py, "resize_"), shape)
        };
        let scales = self.scales.map(|scales| {
            let (columns, dtype) = (scales.view().shape()[1], type_of(py, &scales)?);
            let trimmed = trim(scales, order.padded(rows))?;
            if !matches!(order, ScaleOrder::ColumnMajor) {
                return Ok(trimmed.unbind());
            }
            let transposed = column_major(engine, [rows, columns], &dtype)?;
            torch::copy(&transposed, &trimmed).map(|()| transposed.unbind())
        });
        Ok((trim(self.rows, rows)?.unbind(), scales.transpose()?))
    }
}

/// Allocates for [`Buffer::dispatch_exact`], which runs without the GIL.
pub(crate) struct ExactOutputs<'a> {
    pub(crate) payload: &'a Payload,
    /// The layout of the last plan. Unless `fits_plan` is set, that is the caller's.
    pub(crate) layout: Py<PlanLayout>,
    pub(crate) fits_plan: bool,
    pub(crate) tiled: bool,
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
            self.payload.outputs(py, engine, buffer, rows, ScaleOrder::new(false, self.tiled, None))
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
        "mxfp8" => Ok(ScaleFormat::Mxfp8),
        "nvfp4" => Ok(ScaleFormat::Nvfp4),
        _ => Err(invalid(
            py,
            format!("{name} is no scale format; use float32, power_of_two, ue8m0, mxfp8 or nvfp4"),
        )),
    }
}

/// The type and the number of a row's elements.
type Elements<'py> = (TensorType<'py>, usize);

/// Those of the values and of the scales of a quantized row.
fn quantized(
    py: Python<'_>,
    format: ScaleFormat,
    hidden: usize,
) -> PyResult<(Elements<'_>, Elements<'_>)> {
    let (e4m3, (dtype, scales)) = (imported!(py, "torch", "float8_e4m3fn")?, format.layout(hidden));
    let types = match format {
        ScaleFormat::Mxfp8 => (e4m3, imported!(py, "torch", "float8_e8m0fnu")?),
        ScaleFormat::Nvfp4 => (imported!(py, "torch", "uint8")?, e4m3),
        _ => (e4m3, tensor_type(py, dtype)?),
    };
    Ok(((types.0.clone(), format.row_bytes(hidden)), (types.1.clone(), scales)))
}

/// For tracers, which must know the outputs of a call without making it.
#[pyfunction]
pub(crate) fn quantized_row<'py>(
    py: Python<'py>,
    hidden: usize,
    format: &str,
) -> PyResult<(Elements<'py>, Elements<'py>)> {
    quantized(py, scale_format(py, format)?, hidden)
}
