//! Set-up over `ferro_ep._group.Group`.

use ferro_ep::Error;
use ferro_ep::group::Bootstrap;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

#[derive(FromPyObject)]
pub(crate) struct Group {
    rank: usize,
    size: usize,
    all_gather: Py<PyAny>,
}

impl Bootstrap for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        Python::attach(|py| {
            let gathered = self.all_gather.call1(py, (PyBytes::new(py, bytes),));
            gathered.and_then(|all| all.extract(py)).map_err(Error::bootstrap)
        })
    }
}
