//! Plans that live in PyTorch tensors.

use std::collections::HashMap;

use ferro_ep::{Buffer, PlanSpec};
use pyo3::prelude::*;

use crate::allocator::dtype;
use crate::engine::Engine;
use crate::errors::invalid;
use crate::tensors::Tensor;

/// The shape of a plan on one engine, and where its tensors lie.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Spec {
    spec: PlanSpec,
    #[pyo3(get)]
    bytes: usize,
    #[pyo3(get)]
    rows: usize,
    #[pyo3(get)]
    topk: usize,
    #[pyo3(get)]
    expert_major: bool,
    /// The first expert of this rank, and the end of them.
    #[pyo3(get)]
    experts: (usize, usize),
    /// By name, the byte at which a tensor starts, and its rows.
    parts: HashMap<&'static str, (u64, usize)>,
}

#[pymethods]
impl Spec {
    #[new]
    #[pyo3(signature = (engine, *, experts, topk, expert_major, alignment=1, capacity=None, tokens, rows))]
    #[expect(clippy::too_many_arguments, reason = "they are Python keywords")]
    fn new(
        py: Python<'_>,
        engine: &Engine,
        experts: usize,
        topk: usize,
        expert_major: bool,
        alignment: usize,
        capacity: Option<usize>,
        tokens: usize,
        rows: Option<usize>,
    ) -> PyResult<Self> {
        let layout = if expert_major { PlanSpec::expert_major } else { PlanSpec::compact };
        let spec = layout(experts, topk).expert_alignment(alignment).max_tokens(tokens);
        let spec = capacity.map_or(spec, |rows| spec.expert_capacity(rows));
        let spec = rows.map_or(spec, |rows| spec.row_budget(rows));
        engine.locked(py, |buffer| {
            const START: u64 = 4096;
            // SAFETY: this plan is only measured. No call gets it.
            let plan = unsafe { buffer.plan_at(spec, START, None) }?;
            let [source, token, slot, row] = plan.arrivals();
            let parts = [
                ("row_count", plan.row_count()),
                ("overflow", plan.overflow()),
                ("counts", plan.expert_counts()),
                ("offsets", plan.expert_offsets()),
                ("weights", plan.weights()),
                ("arrival_count", plan.arrival_count()),
                ("source", source),
                ("token", token),
                ("slot", slot),
                ("row", row),
            ];
            let parts = parts.into_iter().chain(plan.topk_idx().map(|ids| ("topk_idx", ids)));
            let own = spec.local_experts(buffer.rank(), buffer.ranks());
            Ok(Self {
                spec,
                bytes: buffer.plan_bytes(spec)?,
                rows: plan.row_budget(),
                topk,
                expert_major,
                experts: (own.start, own.end),
                parts: parts
                    .map(|(name, view)| (name, (view.address() - START, view.shape()[0])))
                    .collect(),
            })
        })
    }

    fn part(&self, py: Python<'_>, name: &str) -> PyResult<(u64, usize)> {
        let missing = || invalid(py, format!("the plan has no {name}; use the other layout"));
        self.parts.get(name).copied().ok_or_else(missing)
    }
}

/// A plan for `tokens` tokens in `memory`, which is new unless it is given.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Plan {
    #[pyo3(get)]
    spec: Py<Spec>,
    #[pyo3(get)]
    pub(crate) memory: Py<PyAny>,
    #[pyo3(get)]
    pub(crate) tokens: usize,
    address: u64,
}

#[pymethods]
impl Plan {
    #[new]
    #[pyo3(signature = (engine, spec, tokens, memory=None))]
    pub(crate) fn new<'py>(
        py: Python<'py>,
        engine: &Engine,
        spec: Py<Spec>,
        tokens: usize,
        memory: Option<Tensor<'py>>,
    ) -> PyResult<Self> {
        let words = spec.get().bytes / size_of::<i32>();
        let memory = match memory {
            Some(memory) => memory,
            None => engine.allocator.vector(words, dtype!(py, "int32")?)?,
        };
        let found = engine.reader.describe("the plan", &memory)?;
        if (found.elements, found.element.1) != (words, 32) {
            let message = "the plan has another size; use it with the buffer that made it";
            return Err(invalid(py, message.into()));
        }
        Ok(Self { spec, memory: memory.unbind(), tokens, address: found.address })
    }
}

impl Plan {
    pub(crate) fn to_route(&self, buffer: &Buffer) -> ferro_ep::Result<ferro_ep::Plan> {
        // SAFETY: `new` checked the device and size of the memory, which `self` keeps alive.
        unsafe { buffer.plan_at(self.spec.get().spec, self.address, None) }
    }

    pub(crate) fn routed(&self, buffer: &Buffer) -> ferro_ep::Result<ferro_ep::Plan> {
        // SAFETY: as above, and the package hands out only plans that their engine has routed.
        unsafe { buffer.plan_at(self.spec.get().spec, self.address, Some(self.tokens)) }
    }
}
