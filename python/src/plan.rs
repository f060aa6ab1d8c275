//! Plans that live in PyTorch tensors.

use ferro_ep::{Buffer, DType, PlanSpec, PlanTable};
use pyo3::prelude::*;
use pyo3::types::PySlice;

use crate::config::Shape;
use crate::engine::Engine;
use crate::errors::{invalid, raise};
use crate::locked::Locked;
use crate::torch::{Tensor, tensor_type};

/// The size of one engine's plans of some shape, and where their tables lie.
///
/// A table is a slice of the plan's memory, once that is viewed as the table's type.
#[pyclass(frozen, weakref, module = "ferro_ep._native")]
pub(crate) struct PlanLayout {
    pub(crate) engine: Py<Engine>,
    pub(crate) spec: PlanSpec,
    pub(crate) shape: Shape,
    tables: ferro_ep::PlanLayout,
    /// The first expert of this rank, and the one after its last.
    #[pyo3(get)]
    pub(crate) local_experts: (usize, usize),
}

/// Defines `PlanLayout`'s methods, with a getter for each of the tables that are named first.
macro_rules! layout_methods {
    ($($table:ident)*; $($methods:tt)*) => {
        #[pymethods]
        impl PlanLayout {
            $(
                #[getter]
                fn $table<'py>(&self, py: Python<'py>) -> Bound<'py, PySlice> {
                    slice_of(py, self.tables.$table)
                }
            )*
            $($methods)*
        }
    };
}

layout_methods! {
    overflow expert_counts expert_offsets weights
    arrival_count arrival_ranks arrival_tokens arrival_slots arrival_rows;

    #[new]
    fn new(
        engine: Bound<'_, Engine>,
        shape: Shape,
        max_tokens: usize,
        max_rows: Option<usize>,
    ) -> PyResult<Self> {
        let spec = shape.spec().max_tokens(max_tokens);
        let spec = max_rows.map_or(spec, |rows| spec.row_budget(rows));
        engine.get().off_stream(engine.py(), |locked| {
            Self::of(locked.py, engine.clone().unbind(), &locked.open.buffer, shape, spec)
        })
    }

    #[getter]
    fn topk_idx<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PySlice>> {
        self.tables.topk_idx.map(|table| slice_of(py, table))
    }

    /// The length of a plan's memory, which is int32.
    #[getter]
    fn words(&self) -> usize {
        self.tables.bytes / size_of::<i32>()
    }

    #[getter]
    fn max_rows(&self) -> usize {
        self.tables.row_budget
    }

    #[getter]
    pub(crate) fn experts(&self) -> usize {
        self.shape.experts()
    }

    #[getter]
    pub(crate) fn topk(&self) -> usize {
        self.shape.topk()
    }

    #[getter]
    pub(crate) fn expert_major(&self) -> bool {
        self.shape.is_expert_major()
    }
}

impl PlanLayout {
    fn of(
        py: Python<'_>,
        engine: Py<Engine>,
        buffer: &Buffer,
        shape: Shape,
        spec: PlanSpec,
    ) -> PyResult<Self> {
        let tables = buffer.plan_layout(spec).map_err(|error| raise(py, error))?;
        let own = spec.local_experts(buffer.rank(), buffer.ranks());
        Ok(Self { engine, spec, shape, tables, local_experts: (own.start, own.end) })
    }

    /// The layout of `spec`, which differs from this one's only in its row budget.
    pub(crate) fn resized(
        &self,
        py: Python<'_>,
        buffer: &Buffer,
        spec: PlanSpec,
    ) -> PyResult<Self> {
        Self::of(py, self.engine.clone_ref(py), buffer, self.shape, spec)
    }

    /// Allocates a plan that is yet to be routed. The caller holds the tensor while it uses the plan.
    pub(crate) fn allocate<'py>(
        &self,
        py: Python<'py>,
        buffer: &Buffer,
    ) -> PyResult<(Tensor<'py>, ferro_ep::Plan)> {
        let tensors = &self.engine.get().tensors;
        let word = tensor_type(py, DType::I32)?;
        let memory = tensors.allocator.vector(self.words(), word)?;
        let address = tensors.locate("the plan", &memory)?.address;
        // SAFETY: the tensor is new, of the plan's size, and of the stream that will route it.
        let plan = unsafe { buffer.plan_at(self.spec, address, None) };
        Ok((memory, plan.map_err(|error| raise(py, error))?))
    }
}

fn slice_of(py: Python<'_>, table: PlanTable) -> Bound<'_, PySlice> {
    let (start, [rows, columns]) = (table.offset / table.dtype.size(), table.shape);
    let step = if columns == 1 { table.row_stride } else { 1 };
    PySlice::new(py, start as isize, (start + rows * table.row_stride) as isize, step as isize)
}

/// A plan that a dispatch of `tokens` tokens has routed.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Plan {
    #[pyo3(get)]
    pub(crate) layout: Py<PlanLayout>,
    #[pyo3(get)]
    pub(crate) memory: Py<PyAny>,
    #[pyo3(get)]
    pub(crate) tokens: usize,
    /// The slots that name each local expert, if the dispatch waited for them.
    #[pyo3(get)]
    pub(crate) counts: Option<Vec<usize>>,
    /// The stream in which the memory was allocated, if that is known.
    pub(crate) stream: Option<usize>,
}

#[pymethods]
impl Plan {
    /// Takes up the memory of a routed plan, or a copy, as autograd and the compiler hand it back.
    #[new]
    fn new(layout: Py<PlanLayout>, memory: Py<PyAny>, tokens: usize) -> Self {
        Self { layout, memory, tokens, counts: None, stream: None }
    }
}

impl Plan {
    pub(crate) fn engine(&self) -> &Engine {
        self.layout.get().engine.get()
    }

    /// The plan as the buffer takes it, for calls through `locked`.
    pub(crate) fn open(&self, locked: &Locked<'_, '_>) -> PyResult<ferro_ep::Plan> {
        let (py, layout) = (locked.py, self.layout.get());
        let memory = self.memory.bind(py);
        let found = self.engine().tensors.describe("the plan", memory)?;
        if !found.is_dense_vector || (found.elements, found.element_bits) != (layout.words(), 32) {
            let message = "the plan has another size; use it with the buffer that made it";
            return Err(invalid(py, message.into()));
        }
        if self.stream != locked.stream {
            locked.record_stream(memory)?;
        }
        // SAFETY: the memory is on the device, of the plan's size, and held in the order of the
        // call's stream. Its contents are trusted, like those of a tensor that is written
        // through its address: the package passes only what a dispatch of this layout returned, and
        // follows no table that the caller has changed. Before a backend follows a plan, it
        // also checks that all ranks' plans bear the stamp of one routing.
        let plan =
            unsafe { locked.open.buffer.plan_at(layout.spec, found.address, Some(self.tokens)) };
        plan.map_err(|error| raise(py, error))
    }
}
