//! The calls that move rows. Each follows the current stream and writes the caller's outputs.

#![expect(clippy::too_many_arguments, reason = "a flat call costs Python the least time")]

use std::sync::{Mutex, PoisonError};

use ferro_ep::{Input, Output, Routing, ScaleFormat, Sum, View};
use pyo3::prelude::*;

use crate::engine::Engine;
use crate::errors::invalid;
use crate::plan::Plan;
use crate::tensors::{Reader, Tensor};

/// The receive half of a call. Its holder keeps the call's tensors alive.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Pending {
    call: Mutex<Option<ferro_ep::Pending<'static>>>,
    stream: Option<usize>,
}

impl Pending {
    fn new(call: ferro_ep::Pending<'_>, stream: Option<usize>) -> Self {
        // SAFETY: the lifetime stands only for the tensors, which the holder keeps alive.
        let call = unsafe {
            std::mem::transmute::<ferro_ep::Pending<'_>, ferro_ep::Pending<'static>>(call)
        };
        Self { call: Mutex::new(Some(call)), stream }
    }
}

#[pymethods]
impl Pending {
    /// Enqueues it on the stream of the send half. Later calls do nothing.
    fn finish(&self, py: Python<'_>, engine: &Engine) -> PyResult<()> {
        let call = self.call.lock().unwrap_or_else(PoisonError::into_inner).take();
        call.map_or(Ok(()), |call| engine.on_stream(py, self.stream, |buffer| buffer.finish(call)))
    }
}

#[pyfunction]
pub(crate) fn route(
    engine: &Engine,
    plan: &Plan,
    topk_idx: Tensor<'_>,
    weights: Option<Tensor<'_>>,
) -> PyResult<()> {
    let reader = &engine.reader;
    let routing = routing(reader, reader.input("topk_idx", &topk_idx)?, weights.as_ref())?;
    engine.enqueue(topk_idx.py(), |buffer| buffer.route(&mut plan.to_route(buffer)?, routing))
}

/// Routes the plan if it is given `topk_idx`, and only then can it be `split`.
#[pyfunction]
#[pyo3(signature = (
    engine, plan, topk_idx, weights, x, out,
    scales=None, out_scales=None, quantize=None, by_expert=false, split=false
))]
pub(crate) fn dispatch(
    engine: &Engine,
    plan: &Plan,
    topk_idx: Option<Tensor<'_>>,
    weights: Option<Tensor<'_>>,
    x: Tensor<'_>,
    out: Tensor<'_>,
    scales: Option<Tensor<'_>>,
    out_scales: Option<Tensor<'_>>,
    quantize: Option<&str>,
    by_expert: bool,
    split: bool,
) -> PyResult<Option<Pending>> {
    let (py, reader) = (x.py(), &engine.reader);
    let (data, rows) = (reader.input("x", &x)?, reader.output("the output", &out)?);
    let input = match (reader.optional("the scales", scales.as_ref())?, quantize) {
        (Some(scales), _) => Input::scaled(data, scales),
        (None, Some(format)) => Input::quantized(data, scale_format(py, format)?),
        (None, None) => data.into(),
    };
    let output = match &out_scales {
        Some(scales) => {
            let scaled = if by_expert { Output::scaled_by_expert } else { Output::scaled };
            scaled(rows, reader.output("the output's scales", scales)?)
        }
        None => rows.into(),
    };
    let ids = reader.optional("topk_idx", topk_idx.as_ref())?;
    let routing = ids.map(|ids| routing(reader, ids, weights.as_ref())).transpose()?;
    let stream = engine.stream(py)?;
    engine.on_stream(py, stream, |buffer| {
        let Some(routing) = routing else {
            return buffer.dispatch_planned(&plan.routed(buffer)?, input, output).map(|()| None);
        };
        let mut plan = plan.to_route(buffer)?;
        if !split {
            return buffer.dispatch(&mut plan, routing, input, output).map(|()| None);
        }
        Ok(Some(Pending::new(buffer.start_dispatch(&mut plan, routing, input, output)?, stream)))
    })
}

#[pyfunction]
#[pyo3(signature = (
    engine, plan, rows, out, rule, weights=None, biases=(None, None), split=false
))]
pub(crate) fn combine(
    engine: &Engine,
    plan: &Plan,
    rows: Tensor<'_>,
    out: Tensor<'_>,
    rule: &str,
    weights: Option<Tensor<'_>>,
    biases: (Option<Tensor<'_>>, Option<Tensor<'_>>),
    split: bool,
) -> PyResult<Option<Pending>> {
    let (py, reader) = (rows.py(), &engine.reader);
    let mut sum = Sum::new(reader.input("the rows", &rows)?);
    sum = match rule {
        "plain" => sum,
        "weighted" => sum.weighted(),
        "unsummed" => sum.unsummed(),
        "rank_order" => sum.in_rank_order(),
        _ => return Err(invalid(py, format!("{rule} is no sum rule; see ferro_ep._native"))),
    };
    if let Some(weights) = &weights {
        sum = sum.weights(reader.input("topk_weights", weights)?);
    }
    for bias in [&biases.0, &biases.1].into_iter().flatten() {
        sum = sum.bias(reader.input("bias", bias)?);
    }
    let (out, stream) = (reader.output("the output", &out)?, engine.stream(py)?);
    engine.on_stream(py, stream, |buffer| {
        let plan = plan.routed(buffer)?;
        if !split {
            return buffer.combine(&plan, sum, out).map(|()| None);
        }
        Ok(Some(Pending::new(buffer.start_combine(&plan, sum, out)?, stream)))
    })
}

#[pyfunction]
pub(crate) fn combine_backward(
    engine: &Engine,
    plan: &Plan,
    grad: Tensor<'_>,
    rows: Tensor<'_>,
    grad_rows: Tensor<'_>,
    grad_weights: Tensor<'_>,
) -> PyResult<()> {
    let (py, reader) = (grad.py(), &engine.reader);
    let (grad, rows) = (reader.input("the gradient", &grad)?, reader.input("the rows", &rows)?);
    let grad_rows = reader.output("the rows' gradient", &grad_rows)?;
    let grad_weights = reader.output("the weights' gradient", &grad_weights)?;
    engine.enqueue(py, |buffer| {
        buffer.combine_backward(&plan.routed(buffer)?, grad, rows, grad_rows, grad_weights)
    })
}

#[pyfunction]
pub(crate) fn combine_weights(
    engine: &Engine,
    plan: &Plan,
    weights: Tensor<'_>,
    out: Tensor<'_>,
) -> PyResult<()> {
    let (py, reader) = (out.py(), &engine.reader);
    let (values, out) =
        (reader.input("topk_weights", &weights)?, reader.output("the output", &out)?);
    engine.enqueue(py, |buffer| buffer.combine_weights(&plan.routed(buffer)?, values, out))
}

pub(crate) fn routing<'a>(
    reader: &Reader,
    topk_idx: View<'a>,
    weights: Option<&'a Tensor<'_>>,
) -> PyResult<Routing<'a>> {
    let routing = Routing::new(topk_idx);
    Ok(reader.optional("topk_weights", weights)?.map_or(routing, |view| routing.weights(view)))
}

pub(crate) fn scale_format(py: Python<'_>, name: &str) -> PyResult<ScaleFormat> {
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
