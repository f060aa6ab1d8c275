//! The engine's errors as the exceptions of `ferro_ep.errors`.

use cudarc::driver::DriverError;
use ferro_ep::Error;
use pyo3::prelude::*;

fn exception<'py>(py: Python<'py>, class: &str, message: String) -> PyResult<Bound<'py, PyAny>> {
    py.import("ferro_ep.errors")?.getattr(class)?.call1((message,))
}

fn raised(exception: PyResult<Bound<'_, PyAny>>) -> PyErr {
    exception.map_or_else(|error| error, PyErr::from_value)
}

pub(crate) fn invalid(py: Python<'_>, message: String) -> PyErr {
    raised(exception(py, "InvalidArgumentError", message))
}

pub(crate) fn driver_failed(py: Python<'_>, action: &str, error: DriverError) -> PyErr {
    let message = format!(
        "{action} failed with CUDA error {}; look for an earlier fault on this GPU, \
         and check that the package was built for it",
        error.0 as u32
    );
    raised(exception(py, "ResourceError", message))
}

pub(crate) fn raise(py: Python<'_>, error: Error) -> PyErr {
    raised(translate(py, error))
}

fn translate(py: Python<'_>, error: Error) -> PyResult<Bound<'_, PyAny>> {
    let class = match error {
        Error::Invalid { .. } => "InvalidArgumentError",
        Error::ConfigMismatch { .. } | Error::CallMismatch { .. } => "MismatchError",
        Error::ExpertOutOfRange { .. } => "ExpertIdError",
        Error::RowBudget { .. } => "RowBudgetError",
        Error::Timeout { .. } | Error::Absent { .. } => "RankTimeoutError",
        Error::Masked { .. } => "MaskedError",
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
