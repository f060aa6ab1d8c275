//! The calls that move rows. Each follows the current stream, and allocates its outputs.

#![expect(clippy::too_many_arguments, reason = "a flat call costs Python the least time")]

use ferro_ep::{Buffer, DType, Routing, Sum};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine::Engine;
use crate::errors::invalid;
use crate::locked::Locked;
use crate::outputs::{ExactOutputs, Payload, ScaleOrder, type_of};
use crate::plan::{Plan, PlanLayout};
use crate::tensors::{Role, Viewed};
use crate::torch::{Tensor, tensor_type};

const COMPACT: &str = "a compact row stands for several slots, so combine cannot weight it; apply \
    plan.row_weights() at the experts, and pass weighted=False";
const NOT_IN_PLACE: &str = "rows that are still being produced cannot be copied; make them \
    contiguous, and align them to 16 bytes";

/// The receive phase of a split call.
#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Pending {
    engine: Py<Engine>,
    stream: Option<usize>,
    /// The call, and all tensors that it reads or writes.
    call: Mutex<Option<(ferro_ep::Pending<'static>, Vec<Py<PyAny>>)>>,
}

impl Pending {
    /// # Safety
    /// `tensors` must hold the memory of all views and of the plan that `call` was given.
    unsafe fn new<'a>(
        locked: &Locked<'_, '_>,
        layout: &PlanLayout,
        call: ferro_ep::Pending<'_>,
        tensors: impl IntoIterator<Item = &'a Py<PyAny>>,
    ) -> Self {
        let py = locked.py;
        // SAFETY: the lifetime stands only for that memory, which is now held beside the call.
        let call = unsafe {
            std::mem::transmute::<ferro_ep::Pending<'_>, ferro_ep::Pending<'static>>(call)
        };
        let tensors = tensors.into_iter().map(|tensor| tensor.clone_ref(py)).collect();
        let call = Mutex::new(Some((call, tensors)));
        Self { engine: layout.engine.clone_ref(py), stream: locked.stream, call }
    }
}

#[pymethods]
impl Pending {
    /// Enqueues it on the stream of the send phase. Later calls do nothing.
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        if self.call.lock().is_none() {
            return Ok(());
        }
        self.engine.get().off_stream(py, |locked| {
            let Some((call, _tensors)) = self.call.lock().take() else { return Ok(()) };
            locked.stream = self.stream;
            locked.submit(|buffer| buffer.finish(call))
        })
    }
}

/// The rows, their scales, the plan, and the receive phase if the call is split.
type Dispatched = (Py<PyAny>, Option<Py<PyAny>>, Plan, Option<Pending>);

/// Routes a new plan and sends `x` along it, into an output of `rows` rows.
#[pyfunction]
#[pyo3(signature = (
    layout, x, topk_idx, weights, rows,
    scales=None, quantize=None, column_major=false, split=false, global_scale=None, tiled=false
))]
pub(crate) fn dispatch(
    layout: Bound<'_, PlanLayout>,
    x: Tensor<'_>,
    topk_idx: Tensor<'_>,
    weights: Option<Tensor<'_>>,
    rows: usize,
    scales: Option<Tensor<'_>>,
    quantize: Option<&str>,
    column_major: bool,
    split: bool,
    global_scale: Option<Tensor<'_>>,
    tiled: bool,
) -> PyResult<Dispatched> {
    let (py, engine) = (layout.py(), layout.get().engine.get());
    let payload = Payload::new(engine, x, scales, quantize, global_scale)?;
    let choices = Choices::new(engine, topk_idx, weights)?;
    let order = ScaleOrder::new(column_major, tiled, layout.get().shape.expert_capacity());
    engine.on_stream(py, |locked| {
        let _gpu = engine.tensors.allocator.remember_gpu(py)?;
        let (memory, mut routed) = layout.get().allocate(py, &locked.open.buffer)?;
        let mut outputs = payload.outputs(py, engine, &mut locked.open.buffer, rows, order)?;
        let (memory, routing, input) = (memory.unbind(), choices.routing(), payload.input());
        let pending = if split {
            let arguments = [Some(&payload.x), payload.scales.as_ref(), Some(&choices.ids)];
            let rest = [choices.weights.as_ref(), Some(&outputs.rows), outputs.scales.as_ref()];
            let viewed = arguments.into_iter().chain(rest).flatten().chain(&payload.global_scale);
            let held: Vec<_> = viewed.map(|viewed| viewed.tensor.clone_ref(py)).collect();
            let (routed, output) = (&mut routed, outputs.output());
            let call =
                locked.run(|buffer| buffer.start_dispatch(routed, routing, input, output))?;
            // SAFETY: those are all tensors of the call.
            Some(unsafe { Pending::new(locked, layout.get(), call, held.iter().chain([&memory])) })
        } else {
            locked
                .submit(|buffer| buffer.dispatch(&mut routed, routing, input, outputs.output()))?;
            None
        };
        let (layout, tokens, stream) = (layout.clone().unbind(), choices.tokens(), locked.stream);
        let (rows, scales) = outputs.into_tensors();
        Ok((rows, scales, Plan { layout, memory, tokens, counts: None, stream }, pending))
    })
}

/// Like `dispatch`, but waits for the routing and returns just the rows that arrive.
///
/// With `fits_plan`, the plan too is sized for those rows, rather than as `layout` says.
#[pyfunction]
#[pyo3(signature = (
    layout, x, topk_idx, weights, scales=None, column_major=false, fits_plan=false, quantize=None,
    global_scale=None, tiled=false
))]
pub(crate) fn dispatch_exact(
    layout: Bound<'_, PlanLayout>,
    x: Tensor<'_>,
    topk_idx: Tensor<'_>,
    weights: Option<Tensor<'_>>,
    scales: Option<Tensor<'_>>,
    column_major: bool,
    fits_plan: bool,
    quantize: Option<&str>,
    global_scale: Option<Tensor<'_>>,
    tiled: bool,
) -> PyResult<(Py<PyAny>, Option<Py<PyAny>>, Plan)> {
    let (py, engine, spec) = (layout.py(), layout.get().engine.get(), layout.get().spec);
    let payload = &Payload::new(engine, x, scales, quantize, global_scale)?;
    let choices = Choices::new(engine, topk_idx, weights)?;
    let layout = layout.clone().unbind();
    let mut made = ExactOutputs { payload, layout, fits_plan, tiled, memory: None, outputs: None };
    let (counts, stream) = engine.on_stream(py, |locked| {
        let (routing, input) = (choices.routing(), payload.input());
        let (_, counts) =
            locked.run(|buffer| buffer.dispatch_exact(spec, routing, input, &mut made))?;
        // Every rank has waited here, so all raise what earlier calls have found at the same point.
        locked.submit(Buffer::poll)?;
        Ok((counts, locked.stream))
    })?;
    let ExactOutputs { layout, memory: Some(memory), outputs: Some(outputs), .. } = made else {
        unreachable!("an exact dispatch that succeeds has asked for a plan and an output");
    };
    let order = ScaleOrder::new(column_major, tiled, None);
    let (rows, scales) = outputs.trimmed(py, engine, counts.rows, order)?;
    let (tokens, counts) = (choices.tokens(), Some(counts.per_expert));
    Ok((rows, scales, Plan { layout, memory, tokens, counts, stream }))
}

/// Routes a new plan, and moves no rows.
#[pyfunction]
pub(crate) fn route(layout: Bound<'_, PlanLayout>, topk_idx: Tensor<'_>) -> PyResult<Plan> {
    let (py, engine) = (layout.py(), layout.get().engine.get());
    let choices = Choices::new(engine, topk_idx, None)?;
    engine.on_stream(py, |locked| {
        let (memory, mut routed) = layout.get().allocate(py, &locked.open.buffer)?;
        let routing = choices.routing();
        locked.submit(|buffer| buffer.route(&mut routed, routing))?;
        let (layout, memory) = (layout.clone().unbind(), memory.unbind());
        Ok(Plan { layout, memory, tokens: choices.tokens(), counts: None, stream: locked.stream })
    })
}

/// Sends `x` along a routed plan. Returns the rows and their scales.
#[pyfunction]
#[pyo3(signature = (plan, x, rows, scales=None, column_major=false))]
pub(crate) fn dispatch_planned(
    plan: &Plan,
    x: Tensor<'_>,
    rows: usize,
    scales: Option<Tensor<'_>>,
    column_major: bool,
) -> PyResult<(Py<PyAny>, Option<Py<PyAny>>)> {
    let (py, engine, order) = (x.py(), plan.engine(), ScaleOrder::new(column_major, false, None));
    let payload = Payload::new(engine, x, scales, None, None)?;
    engine.on_stream(py, |locked| {
        let routed = plan.open(locked)?;
        let mut outputs = payload.outputs(py, engine, &mut locked.open.buffer, rows, order)?;
        let (input, output) = (payload.input(), outputs.output());
        locked.submit(|buffer| buffer.dispatch_planned(&routed, input, output))?;
        Ok(outputs.into_tensors())
    })
}

/// Returns the sums, which are `out` if that is given, and the receive phase if the call is split.
#[pyfunction]
#[pyo3(signature = (
    plan, rows, rule, weights=None, biases=(None, None), out=None, split=false, topk_idx=None,
    as_fp8=false, when_produced=None
))]
pub(crate) fn combine(
    plan: &Plan,
    rows: Tensor<'_>,
    rule: &str,
    weights: Option<Tensor<'_>>,
    biases: (Option<Tensor<'_>>, Option<Tensor<'_>>),
    out: Option<Tensor<'_>>,
    split: bool,
    topk_idx: Option<Tensor<'_>>,
    as_fp8: bool,
    when_produced: Option<(Tensor<'_>, usize, u32)>,
) -> PyResult<(Py<PyAny>, Option<Pending>)> {
    let (py, tensors) = (rows.py(), &plan.engine().tensors);
    let (rows, given_rows) = (tensors.input("the rows", rows.clone(), Role::Rows)?, rows);
    let weights = tensors.optional("topk_weights", weights, Role::Weights)?;
    let ids = tensors.optional("topk_idx", topk_idx, Role::Ids)?;
    let biases = [
        tensors.optional("bias", biases.0, Role::Rows)?,
        tensors.optional("bias", biases.1, Role::Rows)?,
    ];
    // Another stream writes the counters and the rows, so no copy can stand in for either.
    let produced = when_produced.map(|(counters, block_rows, threshold)| {
        if !rows.tensor.is(&given_rows) {
            return Err(invalid(py, NOT_IN_PLACE.into()));
        }
        Ok((tensors.output("the rows' counters", counters)?, block_rows, threshold))
    });
    let produced = produced.transpose()?;
    let mut sum = Sum::new(rows.view());
    if let Some((counters, block_rows, threshold)) = &produced {
        sum = sum.when_produced(counters.view(), *block_rows, *threshold);
    }
    let sum = if as_fp8 { sum.as_fp8() } else { sum };
    let mut sum = match rule {
        "plain" => sum,
        "weighted" if !plan.layout.get().expert_major() => return Err(invalid(py, COMPACT.into())),
        "weighted" => sum.weighted(),
        "unsummed" => sum.unsummed(),
        "rank_order" => sum.in_rank_order(),
        _ => return Err(invalid(py, format!("{rule} is no sum rule; see ferro_ep._native"))),
    };
    if let Some(weights) = &weights {
        sum = sum.weights(weights.view());
    }
    if let Some(ids) = &ids {
        sum = sum.topk_idx(ids.view());
    }
    for bias in biases.iter().flatten() {
        sum = sum.bias(bias.view());
    }
    let mut out = match out {
        Some(out) => tensors.output("out", out)?,
        None => {
            let (hidden, dtype) = (rows.view().shape()[1], type_of(py, &rows)?);
            tensors.allocated(tensors.allocator.matrix(plan.tokens, hidden, &dtype)?)?
        }
    };
    let sums = out.tensor.clone_ref(py);
    let pending = plan.engine().on_stream(py, |locked| {
        let (routed, output) = (&plan.open(locked)?, out.view_mut());
        if !split {
            return locked.submit(|buffer| buffer.combine(routed, sum, output)).map(|()| None);
        }
        let call = locked.run(|buffer| buffer.start_combine(routed, sum, output))?;
        let inputs = biases.iter().chain([&weights, &ids]).flatten().chain([&rows]);
        let inputs = inputs.chain(produced.iter().map(|it| &it.0));
        let held = inputs.map(|viewed| &viewed.tensor).chain([&sums, &plan.memory]);
        // SAFETY: those are all tensors of the call.
        Ok(Some(unsafe { Pending::new(locked, plan.layout.get(), call, held) }))
    })?;
    Ok((sums, pending))
}

/// Returns the gradients of a weighted combine's rows and weights.
#[pyfunction]
pub(crate) fn combine_backward(
    plan: &Plan,
    grad: Tensor<'_>,
    rows: Tensor<'_>,
) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    let (py, engine, tensors) = (grad.py(), plan.engine(), &plan.engine().tensors);
    let grad = tensors.input("the gradient", grad, Role::Rows)?;
    let rows = tensors.input("combine's input", rows, Role::Rows)?;
    let mut grad_weights = slot_values(py, plan)?;
    engine.on_stream(py, |locked| {
        let (routed, shape, dtype) = (plan.open(locked)?, rows.view().shape(), type_of(py, &rows)?);
        let grad_rows = engine.shared_matrix(&mut locked.open.buffer, shape, &dtype)?;
        let mut grad_rows = tensors.allocated(grad_rows)?;
        let outputs = (grad_rows.view_mut(), grad_weights.view_mut());
        locked.submit(|buffer| {
            buffer.combine_backward(&routed, grad.view(), rows.view(), outputs.0, outputs.1)
        })?;
        Ok((grad_rows.tensor, grad_weights.tensor))
    })
}

/// Brings a value for each received slot back to the slot's source rank.
#[pyfunction]
pub(crate) fn combine_weights(plan: &Plan, values: Tensor<'_>) -> PyResult<Py<PyAny>> {
    let (py, engine) = (values.py(), plan.engine());
    let values = engine.tensors.input("topk_weights", values, Role::Weights)?;
    let mut out = slot_values(py, plan)?;
    engine.on_stream(py, |locked| {
        let routed = plan.open(locked)?;
        locked.submit(|buffer| buffer.combine_weights(&routed, values.view(), out.view_mut()))
    })?;
    Ok(out.tensor)
}

/// A router's ids and weights.
struct Choices {
    ids: Viewed,
    weights: Option<Viewed>,
}

impl Choices {
    fn new(engine: &Engine, ids: Tensor<'_>, weights: Option<Tensor<'_>>) -> PyResult<Self> {
        Ok(Self {
            ids: engine.tensors.input("topk_idx", ids, Role::Ids)?,
            weights: engine.tensors.optional("topk_weights", weights, Role::Weights)?,
        })
    }

    fn tokens(&self) -> usize {
        self.ids.view().shape()[0]
    }

    fn routing(&self) -> Routing<'_> {
        let routing = Routing::new(self.ids.view());
        self.weights.as_ref().map_or(routing, |weights| routing.weights(weights.view()))
    }
}

/// A new f32 `[tokens, topk]`.
fn slot_values(py: Python<'_>, plan: &Plan) -> PyResult<Viewed> {
    let (tensors, topk) = (&plan.engine().tensors, plan.layout.get().topk());
    tensors.allocated(tensors.allocator.matrix(plan.tokens, topk, tensor_type(py, DType::F32)?)?)
}
