//! Calls that allocate on the current stream, where the heap is, but run on another stream.

use std::cell::RefCell;

use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::torch::Tensor;

struct Scope {
    /// Makes the side stream wait for the current one, and returns its `CUstream`.
    follow: Py<PyAny>,
    held: Py<PyList>,
}

thread_local! {
    static SCOPE: RefCell<Option<Scope>> = const { RefCell::new(None) };
}

/// Runs `body`, whose calls go to the stream that `follow` returns. Every tensor that they use,
/// temporary copies included, is added to `held`. The allocator knows nothing of that stream, so the
/// caller keeps `held` and the plans until the current stream has waited for it.
#[pyfunction]
pub(crate) fn on_side_stream<'py>(
    follow: Py<PyAny>,
    held: Py<PyList>,
    body: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let outer = SCOPE.replace(Some(Scope { follow, held }));
    let result = body.call0();
    drop(SCOPE.replace(outer));
    result
}

/// The `CUstream` of this thread's side stream, if it has one, which then waits for the current stream.
pub(crate) fn follow(py: Python<'_>) -> PyResult<Option<usize>> {
    let follow = SCOPE.with_borrow(|scope| Some(scope.as_ref()?.follow.bind(py).clone()));
    follow.map(|follow| follow.call0()?.extract()).transpose()
}

pub(crate) fn hold(tensor: &Tensor<'_>) -> PyResult<()> {
    let held = SCOPE.with_borrow(|scope| Some(scope.as_ref()?.held.bind(tensor.py()).clone()));
    held.map_or(Ok(()), |held| held.append(tensor))
}
