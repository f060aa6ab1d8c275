//! A layer's dispatch and combine with their allocations, so that each enters the extension once.

use ferro_ep::{Input, Output, ScaleFormat, Sum};
use pyo3::intern;
use pyo3::prelude::*;

use crate::allocator::dtype;
use crate::engine::Engine;
use crate::operations::{routing, scale_format};
use crate::plan::{Plan, Spec};
use crate::tensors::Tensor;

const FP8_BLOCK: usize = 128;

/// The rows, their scales if they were quantised, and the plan's memory and tokens.
type Dispatched<'py> = (Tensor<'py>, Option<Tensor<'py>>, Py<PyAny>, usize);

/// `shared` makes a tensor in the heap, and `quantize` names a scale format.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "a flat call costs Python the least time")]
pub(crate) fn whole_dispatch<'py>(
    engine: &Engine,
    spec: Py<Spec>,
    x: Tensor<'py>,
    topk_idx: Tensor<'py>,
    weights: Option<Tensor<'py>>,
    rows: usize,
    shared: Option<Bound<'py, PyAny>>,
    quantize: Option<&str>,
) -> PyResult<Dispatched<'py>> {
    let (py, reader) = (x.py(), &engine.reader);
    let (data, ids) = (reader.input("x", &x)?, reader.input("topk_idx", &topk_idx)?);
    let routing = routing(reader, ids, weights.as_ref())?;
    let (plan, hidden) = (Plan::new(py, engine, spec, ids.shape()[0], None)?, data.shape()[1]);
    let empty = |columns, dtype: &Bound<'py, PyAny>| match &shared {
        Some(shared) => shared.call1((rows, columns, dtype)),
        None => engine.allocator.matrix(rows, columns, dtype),
    };
    let (input, out, scales) = match quantize.map(|name| scale_format(py, name)).transpose()? {
        None => (data.into(), empty(hidden, &x.getattr(intern!(py, "dtype"))?)?, None),
        Some(format) => {
            let out = empty(hidden, dtype!(py, "float8_e4m3fn")?)?;
            let scales = match format {
                ScaleFormat::Ue8m0 => empty(hidden.div_ceil(4 * FP8_BLOCK), dtype!(py, "int32")?),
                _ => empty(hidden.div_ceil(FP8_BLOCK), dtype!(py, "float32")?),
            }?;
            (Input::quantized(data, format), out, Some(scales))
        }
    };
    let output = reader.output("the output", &out)?;
    let output = match &scales {
        Some(scales) => Output::scaled(output, reader.output("the output's scales", scales)?),
        None => output.into(),
    };
    engine.enqueue(py, |buffer| {
        buffer.dispatch(&mut plan.to_route(buffer)?, routing, input, output)
    })?;
    Ok((out, scales, plan.memory, plan.tokens))
}

#[pyfunction]
pub(crate) fn whole_combine<'py>(
    engine: &Engine,
    spec: Py<Spec>,
    rows: Tensor<'py>,
    memory: Tensor<'py>,
    tokens: usize,
    weighted: bool,
) -> PyResult<Tensor<'py>> {
    let (py, reader) = (rows.py(), &engine.reader);
    let (data, dtype) = (reader.input("the rows", &rows)?, rows.getattr(intern!(py, "dtype"))?);
    let sum = if weighted { Sum::new(data).weighted() } else { Sum::new(data) };
    let plan = Plan::new(py, engine, spec, tokens, Some(memory))?;
    let out = engine.allocator.matrix(tokens, data.shape()[1], &dtype)?;
    let output = reader.output("the output", &out)?;
    engine.enqueue(py, |buffer| buffer.combine(&plan.routed(buffer)?, sum, output))?;
    Ok(out)
}
