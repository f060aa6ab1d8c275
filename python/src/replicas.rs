//! The calls on replicas. Each follows the current stream.

use ferro_ep::{Balance, Balancer, Buffer, DType};
use pyo3::prelude::*;

use crate::engine::Engine;
use crate::errors::invalid;
use crate::plan::PlanLayout;
use crate::tensors::{Role, Viewed};
use crate::torch::{Tensor, tensor_type};

/// Gives the buffer a balancer for so many logical experts, unless it has one.
#[pyfunction]
pub(crate) fn open_balancer(py: Python<'_>, layout: &PlanLayout, experts: usize) -> PyResult<()> {
    layout.engine.get().on_stream(py, |locked| {
        if !locked.open.balancers.contains_key(&experts) {
            let balancer = locked.run(|buffer| buffer.balancer(experts))?;
            locked.open.balancers.insert(experts, balancer);
        }
        Ok(())
    })
}

/// Returns the physical ids and the mapping.
#[pyfunction]
pub(crate) fn plan_replicas(
    layout: &PlanLayout,
    topk_idx: Tensor<'_>,
    experts: usize,
    mapping_shape: [usize; 2],
    exact: bool,
    min_rows: Option<usize>,
) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    let (py, engine) = (topk_idx.py(), layout.engine.get());
    let ids = engine.tensors.input("topk_idx", topk_idx, Role::Ids)?;
    let mut physical = new_ids(py, engine, ids.view().shape())?;
    let mut mapping = new_ids(py, engine, mapping_shape)?;
    let balance = if exact { Balance::Exact } else { Balance::Near { min_rows } };
    with_balancer(py, engine, experts, |buffer, balancer| {
        buffer.plan_replicas(balancer, balance, ids.view(), physical.view_mut(), mapping.view_mut())
    })?;
    Ok((physical.tensor, mapping.tensor))
}

/// Returns the physical ids.
#[pyfunction]
pub(crate) fn place(
    layout: &PlanLayout,
    topk_idx: Tensor<'_>,
    experts: usize,
    placement: Tensor<'_>,
) -> PyResult<Py<PyAny>> {
    let (py, engine) = (topk_idx.py(), layout.engine.get());
    let ids = engine.tensors.input("topk_idx", topk_idx, Role::Ids)?;
    let placement = engine.tensors.input("the placement", placement, Role::Ids)?;
    let mut physical = new_ids(py, engine, ids.view().shape())?;
    with_balancer(py, engine, experts, |buffer, balancer| {
        buffer.place(balancer, placement.view(), ids.view(), physical.view_mut())
    })?;
    Ok(physical.tensor)
}

#[pyfunction]
pub(crate) fn copy_weights(
    layout: &PlanLayout,
    weights: Tensor<'_>,
    spares: Tensor<'_>,
    mapping: Tensor<'_>,
) -> PyResult<()> {
    let (py, engine) = (weights.py(), layout.engine.get());
    let weights = engine.tensors.input("the weights", weights, Role::Rows)?;
    let mut spares = engine.tensors.output("the spares", spares)?;
    let mapping = engine.tensors.input("the mapping", mapping, Role::Ids)?;
    let (weights, spares, mapping) = (weights.view(), spares.view_mut(), mapping.view());
    engine.on_stream(py, |locked| {
        locked.submit(|buffer| buffer.copy_weights(weights, spares, mapping))
    })
}

#[pyfunction]
pub(crate) fn sum_gradients(
    layout: &PlanLayout,
    gradients: Tensor<'_>,
    spares: Tensor<'_>,
    mapping: Tensor<'_>,
) -> PyResult<()> {
    let (py, engine) = (gradients.py(), layout.engine.get());
    let mut gradients = engine.tensors.output("the gradients", gradients)?;
    let spares = engine.tensors.input("the spares", spares, Role::Rows)?;
    let mapping = engine.tensors.input("the mapping", mapping, Role::Ids)?;
    let (gradients, spares, mapping) = (gradients.view_mut(), spares.view(), mapping.view());
    engine.on_stream(py, |locked| {
        locked.submit(|buffer| buffer.sum_gradients(gradients, spares, mapping))
    })
}

fn with_balancer(
    py: Python<'_>,
    engine: &Engine,
    experts: usize,
    call: impl FnOnce(&mut Buffer, &mut Balancer) -> ferro_ep::Result<()> + Send,
) -> PyResult<()> {
    engine.on_stream(py, |locked| {
        let Some(mut balancer) = locked.open.balancers.remove(&experts) else {
            let message = format!("the buffer has no balancer of {experts} experts; create one");
            return Err(invalid(py, message));
        };
        let outcome = locked.submit(|buffer| call(buffer, &mut balancer));
        locked.open.balancers.insert(experts, balancer);
        outcome
    })
}

fn new_ids(py: Python<'_>, engine: &Engine, [rows, columns]: [usize; 2]) -> PyResult<Viewed> {
    let tensors = &engine.tensors;
    tensors.allocated(tensors.allocator.matrix(rows, columns, tensor_type(py, DType::I32)?)?)
}
