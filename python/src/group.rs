//! The ranks, over `ferro_ep._group.Group` and its transports.

use std::time::Duration;

use ferro_ep::Error;
use ferro_ep::group::{Bootstrap, Message, Transfer, Transport};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

#[derive(FromPyObject)]
pub(crate) struct Group {
    rank: usize,
    size: usize,
    all_gather: Py<PyAny>,
    transport: Py<PyAny>,
    /// The buffer's, which a transport needs.
    #[pyo3(default)]
    pub(crate) device: Option<Py<PyAny>>,
}

impl Bootstrap for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        with_python(|py| self.all_gather.call1(py, (PyBytes::new(py, bytes),))?.extract(py))
    }

    fn transport(&self) -> ferro_ep::Result<Box<dyn Transport>> {
        let transport = with_python(|py| {
            self.transport.call1(py, (&self.device,))?.extract::<PyTransport>(py)
        })?;
        Ok(Box::new(transport))
    }
}

#[derive(FromPyObject)]
struct PyTransport {
    reaches_gpu_memory: bool,
    start: Py<PyAny>,
    close: Py<PyAny>,
}

// SAFETY: torch.distributed delivers bytes intact and in order.
unsafe impl Transport for PyTransport {
    fn reaches_gpu_memory(&self) -> bool {
        self.reaches_gpu_memory
    }

    unsafe fn start(
        &mut self,
        channel: usize,
        sends: &[Message],
        receives: &[Message],
    ) -> ferro_ep::Result<Box<dyn Transfer>> {
        let tuples = |messages: &[Message]| -> Vec<_> {
            messages.iter().map(|it| (it.peer, it.address, it.bytes, it.on_gpu)).collect()
        };
        let wait =
            with_python(|py| self.start.call1(py, (channel, tuples(sends), tuples(receives))))?;
        Ok(Box::new(PyTransfer(wait)))
    }

    fn close(&mut self) -> ferro_ep::Result<()> {
        // A group that has already ended has released it.
        drop(with_python(|py| self.close.call0(py)));
        Ok(())
    }
}

struct PyTransfer(Py<PyAny>);

impl Transfer for PyTransfer {
    fn wait(self: Box<Self>, timeout: Duration) -> ferro_ep::Result<Vec<usize>> {
        with_python(|py| self.0.call1(py, (timeout.as_secs_f64(),))?.extract(py))
    }
}

fn with_python<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> ferro_ep::Result<T> {
    Python::attach(|py| call(py).map_err(Error::bootstrap))
}
