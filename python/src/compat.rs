//! The kernels for the small tables that DeepEP's interface returns.

use ferro_ep::memory::Device;
use ferro_ep::{DType, DeepEpTables, PlanCopies};
use pyo3::prelude::*;

use crate::errors::{invalid, raise};
use crate::plan::Plan;
use crate::tensors::{Role, Tensors, Viewed};
use crate::torch::{self, Tensor, imported, tensor_type};

/// A tensor, unless it was not asked for.
type Table = Option<Py<PyAny>>;

/// A matrix, and the one to copy it to.
type MatrixCopy<'py> = (Tensor<'py>, Tensor<'py>);

/// Those of one GPU. The package never drops it, since graphs may hold the kernels.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct TableKernels {
    tables: DeepEpTables,
    tensors: Tensors,
    gpu: usize,
}

#[pymethods]
impl TableKernels {
    #[new]
    fn new(device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, tensors) = (device.py(), Tensors::new(device)?);
        let gpu = tensors.gpu.ok_or_else(|| invalid(py, format!("{device} is no GPU; use one")))?;
        let tables = py.detach(|| DeepEpTables::new(&Device::open(gpu)?));
        Ok(Self { tables: tables.map_err(|error| raise(py, error))?, tensors, gpu })
    }

    /// Returns the tokens of each rank followed by the slots of each expert, and `is_token_in_rank`.
    /// That counts the changes made to it in place, even in inference mode.
    fn count_layout(
        &self,
        topk_idx: Tensor<'_>,
        ranks: usize,
        experts: usize,
    ) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
        let (py, tensors) = (topk_idx.py(), &self.tensors);
        let ids = tensors.input("topk_idx", topk_idx, Role::Ids)?;
        let (tokens, boolean) = (ids.view().shape()[0], imported!(py, "torch", "bool")?);
        let counts = tensors.allocator.vector(ranks + experts, tensor_type(py, DType::I32)?)?;
        let in_rank = torch::versioned(py, || tensors.allocator.matrix(tokens, ranks, boolean))?;
        let (mut counts, mut in_rank) = (tensors.column(counts)?, tensors.allocated(in_rank)?);
        let stream = torch::current_stream(py, self.gpu)?;
        // SAFETY: the stream and the tensors are this GPU's, and PyTorch reuses their memory only in
        // the stream's order.
        let launched = py.detach(|| unsafe {
            self.tables.count_layout(stream as _, ids.view(), counts.view_mut(), in_rank.view_mut())
        });
        launched.map_err(|error| raise(py, error))?;
        Ok((counts.tensor, in_rank.tensor))
    }

    /// Copies matrices, in one launch.
    fn copy_matrices(&self, py: Python<'_>, copies: Vec<MatrixCopy<'_>>) -> PyResult<()> {
        self.launch(py, torch::current_stream(py, self.gpu)?, None, self.viewed(copies)?)
    }

    /// Returns `rows` rows of a plan's received ids and weights, and the ends of its groups of rows,
    /// each if it is `wanted`. The same launch makes the `copies`.
    fn copy_tables(
        &self,
        py: Python<'_>,
        plan: &Plan,
        rows: usize,
        wanted: (bool, bool, bool),
        copies: Vec<MatrixCopy<'_>>,
    ) -> PyResult<(Table, Table, Table)> {
        let (layout, tensors) = (plan.layout.get(), &self.tensors);
        if plan.engine().tensors.gpu != Some(self.gpu) {
            return Err(invalid(py, "the plan is not on this GPU; use another".into()));
        }
        let vector = |length, dtype| {
            tensors.column(tensors.allocator.vector(length, tensor_type(py, dtype)?)?)
        };
        let by_row = |dtype| match layout.expert_major() {
            true => vector(rows, dtype),
            false => {
                let dtype = tensor_type(py, dtype)?;
                tensors.allocated(tensors.allocator.matrix(rows, layout.topk(), dtype)?)
            }
        };
        let (first, end) = layout.local_experts;
        let groups = if layout.expert_major() { end - first } else { plan.engine().domains.len() };
        let mut ids = wanted.0.then(|| by_row(DType::I64)).transpose()?;
        let mut weights = wanted.1.then(|| by_row(DType::F32)).transpose()?;
        let mut ends = wanted.2.then(|| vector(groups, DType::I32)).transpose()?;
        let copies = self.viewed(copies)?;
        plan.engine().on_stream(py, |locked| {
            let [ids, weights, ends] =
                [&mut ids, &mut weights, &mut ends].map(|it| it.as_mut().map(Viewed::view_mut));
            // This also records the stream for the plan.
            let plan = &plan.open(locked)?;
            let tables = Some(PlanCopies { plan, ids, weights, ends });
            self.launch(py, locked.stream.unwrap_or(0), tables, copies)
        })?;
        Ok([ids, weights, ends].map(|table| table.map(|it| it.tensor)).into())
    }
}

impl TableKernels {
    fn viewed(&self, copies: Vec<MatrixCopy<'_>>) -> PyResult<Vec<(Viewed, Viewed)>> {
        let view = |(from, to)| {
            let from = self.tensors.input("a matrix", from, Role::Scales)?;
            Ok((from, self.tensors.output("its copy", to)?))
        };
        copies.into_iter().map(view).collect()
    }

    fn launch(
        &self,
        py: Python<'_>,
        stream: usize,
        tables: Option<PlanCopies<'_>>,
        mut copies: Vec<(Viewed, Viewed)>,
    ) -> PyResult<()> {
        let views: Vec<_> =
            copies.iter_mut().map(|(from, to)| (from.view(), to.view_mut())).collect();
        // SAFETY: the stream and the tensors are this GPU's, and PyTorch reuses their memory only in
        // the stream's order. The package copies only into separate parts of new tensors.
        let launched =
            py.detach(|| unsafe { self.tables.copy_tables(stream as _, tables, &views) });
        launched.map_err(|error| raise(py, error))
    }
}
