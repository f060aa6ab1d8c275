//! One thread's use of a buffer: on which stream its calls run, and which errors they raise.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use ferro_ep::{Balancer, Buffer, Error};
use pyo3::intern;
use pyo3::prelude::*;

use crate::errors::{Failure, raise};
use crate::side_stream;
use crate::torch::{self, Tensor, compat};

/// A buffer that has not been closed.
pub(crate) struct Open {
    pub(crate) buffer: Buffer,
    /// The `CUstream` that the buffer was last given.
    stream: Option<usize>,
    known_streams: HashMap<usize, KnownStream>,
    /// A bad expert id, which a call found but did not raise. Its call has completed, and a rank
    /// that lost the results to an exception could not make the calls that its peers expect next.
    pub(crate) bad_id: Option<Error>,
    /// By their number of logical experts. They live as long as the buffer, since graphs use them.
    pub(crate) balancers: HashMap<usize, Balancer>,
}

/// What `ferro_ep._torch_compat.describe_current_stream` returns.
#[derive(FromPyObject)]
struct KnownStream(
    /// The `torch.cuda.Stream`.
    Py<PyAny>,
    /// For an external stream, which its owner may destroy between calls, one that PyTorch owns.
    Option<usize>,
);

impl Open {
    pub(crate) fn new(buffer: Buffer) -> Self {
        let (known_streams, balancers) = Default::default();
        Self { buffer, stream: None, known_streams, bad_id: None, balancers }
    }

    /// `stream` is alive for as long as the buffer has it: see [`Locked::run`].
    fn set_stream(&mut self, stream: Option<usize>) -> ferro_ep::Result<()> {
        if let Some(raw) = stream.filter(|_| stream != self.stream) {
            // SAFETY: it is a stream of the primary context of the buffer's GPU. PyTorch never
            // destroys its own streams, and an external one is replaced before the call returns.
            unsafe { self.buffer.set_raw_stream(raw as *mut _) }?;
            self.stream = stream;
        }
        Ok(())
    }
}

/// The right to call a buffer. No other thread's call comes between those of its holder.
pub(crate) struct Locked<'a, 'py> {
    pub(crate) py: Python<'py>,
    pub(crate) open: &'a mut Open,
    /// The `CUstream` of its calls, on a GPU.
    pub(crate) stream: Option<usize>,
}

impl<'a, 'py> Locked<'a, 'py> {
    /// Its calls follow the calling thread's current stream, or its [`side_stream`].
    pub(crate) fn new(py: Python<'py>, open: &'a mut Open, gpu: Option<usize>) -> PyResult<Self> {
        let Some(gpu) = gpu else { return Ok(Self { py, open, stream: None }) };
        if let stream @ Some(_) = side_stream::follow(py)? {
            return Ok(Self { py, open, stream });
        }
        let stream = torch::current_stream(py, gpu)?;
        if open.stream != Some(stream)
            && let Entry::Vacant(new) = open.known_streams.entry(stream)
        {
            new.insert(compat!(py, "describe_current_stream")?.call1((gpu,))?.extract()?);
        }
        Ok(Self { py, open, stream: Some(stream) })
    }

    /// Runs `call` on `self.stream`, without the GIL.
    pub(crate) fn run<T: Send, E: Into<Failure>>(
        &mut self,
        call: impl FnOnce(&mut Buffer) -> Result<T, E> + Send,
    ) -> PyResult<T> {
        let outcome = self.try_run(call);
        outcome.map_err(|failure| self.exception(failure))
    }

    /// Like [`run`](Self::run), but holds a bad id back.
    pub(crate) fn submit(
        &mut self,
        call: impl FnOnce(&mut Buffer) -> ferro_ep::Result<()> + Send,
    ) -> PyResult<()> {
        match self.try_run(call) {
            Err(Failure::Engine(error @ Error::ExpertOutOfRange { .. })) => {
                self.open.bad_id.get_or_insert(error);
                Ok(())
            }
            outcome => outcome.map_err(|failure| self.exception(failure)),
        }
    }

    pub(crate) fn raise_bad_id(&mut self) -> PyResult<()> {
        self.open.bad_id.take().map_or(Ok(()), |error| Err(raise(self.py, error)))
    }

    /// Keeps the allocator from reusing a tensor's memory before the calls so far have run.
    pub(crate) fn record_stream(&self, tensor: &Tensor<'_>) -> PyResult<()> {
        let Some(KnownStream(stream, _)) = self.known_stream() else { return Ok(()) };
        tensor.call_method1(intern!(self.py, "record_stream"), (stream,)).map(drop)
    }

    fn known_stream(&self) -> Option<&KnownStream> {
        self.open.known_streams.get(&self.stream?)
    }

    fn try_run<T: Send, E: Into<Failure>>(
        &mut self,
        call: impl FnOnce(&mut Buffer) -> Result<T, E> + Send,
    ) -> Result<T, Failure> {
        let (stream, afterwards) = (self.stream, self.known_stream().and_then(|known| known.1));
        let open = &mut *self.open;
        self.py.detach(|| {
            open.set_stream(stream)?;
            let outcome = call(&mut open.buffer).map_err(Into::into);
            let replaced = open.set_stream(afterwards);
            outcome.and_then(|value| Ok(replaced.map(|()| value)?))
        })
    }

    fn exception(&mut self, failure: Failure) -> PyErr {
        match failure {
            Failure::Engine(error) => {
                // A step that has failed as a whole must leave no error behind for a later one.
                if !matches!(error, Error::Invalid { .. }) {
                    self.open.bad_id = None;
                }
                raise(self.py, error)
            }
            Failure::Python(error) => error,
        }
    }
}
