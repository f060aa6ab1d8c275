//! The engine's errors as the exceptions of `ferro_ep.errors`.

use std::cell::Cell;

use ferro_ep::{Error, ErrorKind};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

thread_local! {
    /// The exception behind the last error that `defer` made on this thread.
    static DEFERRED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Why a call into the engine failed: the engine's own error, or PyTorch's while it allocated.
pub(crate) enum Failure {
    Engine(Error),
    Python(PyErr),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Python(error)
    }
}

/// Carries an exception through the engine, which had called Python. [`raise`] gives it back.
pub(crate) fn defer(py: Python<'_>, exception: PyErr) -> Error {
    let error = if exception.is_instance_of::<PyException>(py) {
        Error::bootstrap(exception.value(py))
    } else {
        Error::Interrupted
    };
    DEFERRED.set(Some(exception));
    error
}

fn exception<'py>(py: Python<'py>, class: &str, message: String) -> PyResult<Bound<'py, PyAny>> {
    py.import("ferro_ep.errors")?.getattr(class)?.call1((message,))
}

fn raised(exception: PyResult<Bound<'_, PyAny>>) -> PyErr {
    exception.map_or_else(|error| error, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, message: String) -> PyErr {
    raised(exception(py, "InvalidArgumentError", message))
}

pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    match (&error, DEFERRED.take()) {
        (Error::Bootstrap { .. } | Error::Interrupted, Some(exception)) => exception,
        _ => raised(translate(py, error)),
    }
}

fn translate(py: Python<'_>, error: Error) -> PyResult<Bound<'_, PyAny>> {
    let class = match error.kind() {
        ErrorKind::Invalid => "InvalidArgumentError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::ExpertId => "ExpertIdError",
        ErrorKind::RowBudget => "RowBudgetError",
        ErrorKind::Timeout => "RankTimeoutError",
        ErrorKind::Masked => "MaskedError",
        ErrorKind::Group => "GroupError",
        ErrorKind::Interrupted => "Error",
        ErrorKind::Resource => "ResourceError",
    };
    let exception = exception(py, class, error.to_string())?;
    match error {
        Error::RowBudget { rank, needed, budget, .. } => {
            exception.setattr("rank", rank)?;
            exception.setattr("needed", needed)?;
            exception.setattr("budget", budget)?;
        }
        Error::Timeout { missing, .. } | Error::Absent { missing, .. } => {
            exception.setattr("missing", missing)?;
        }
        _ => {}
    }
    Ok(exception)
}
