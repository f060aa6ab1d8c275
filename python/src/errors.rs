//! The engine's errors as the exceptions of `ferro_ep.errors`.

use ferro_ep::Error;
use pyo3::prelude::*;

fn exception<'py>(py: Python<'py>, class: &str, message: String) -> PyResult<Bound<'py, PyAny>> {
    py.import("ferro_ep.errors")?.getattr(class)?.call1((message,))
}

pub(crate) fn invalid(py: Python<'_>, message: String) -> PyErr {
    exception(py, "InvalidArgumentError", message).map_or_else(|error| error, PyErr::from_value)
}

pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    translate(py, error).map_or_else(|error| error, PyErr::from_value)
}

fn translate(py: Python<'_>, error: Error) -> PyResult<Bound<'_, PyAny>> {
    let class = match error {
        Error::Invalid { .. } => "InvalidArgumentError",
        Error::ConfigMismatch { .. } | Error::CallMismatch { .. } => "MismatchError",
        Error::ExpertOutOfRange { .. } => "ExpertIdError",
        Error::RowBudget { .. } => "RowBudgetError",
        Error::Timeout { .. } | Error::Absent { .. } => "RankTimeoutError",
        Error::Bootstrap { .. } | Error::Peer { .. } => "GroupError",
        _ => "ResourceError",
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
