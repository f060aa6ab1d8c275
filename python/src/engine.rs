//! The engine: a buffer with its heap, which any Python thread may call.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferro_ep::group::Bootstrap;
use ferro_ep::{Buffer, Mode};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::config::Config;
use crate::errors::{defer, invalid, raise};
use crate::group::Group;
use crate::heap::{Heap, Pool, PoolScope};
use crate::lock::Lock;
use crate::locked::{Locked, Open};
use crate::tensors::Tensors;
use crate::torch::{self, Tensor, TensorType};

/// What engines on a GPU have left behind. Freeing it waits for the GPU and ruins a capture, so the
/// garbage collector only puts it here.
static DROPPED: Mutex<Vec<Remains>> = Mutex::new(Vec::new());

type Remains = (Option<Open>, Option<Arc<Pool>>);

/// A rank, and the number of ranks.
type Place = (usize, usize);

#[pyclass(frozen, module = "ferro_ep._native")]
pub(crate) struct Engine {
    open: Lock<Option<Open>>,
    pub(crate) tensors: Tensors,
    heap: Heap,
    /// The engine whose heap holds this one's shared tensors, if it has none of its own.
    lender: OnceLock<Py<Engine>>,
    /// Each way in which set-up fell back to a slower path.
    #[pyo3(get)]
    warnings: Vec<String>,
    #[pyo3(get)]
    pub(crate) domains: Vec<usize>,
    #[pyo3(get)]
    network: Option<String>,
    #[pyo3(get)]
    heap_bytes: usize,
    #[pyo3(get)]
    is_latency_mode: bool,
}

#[pymethods]
impl Engine {
    /// With a `place`, it joins a buffer as [`Buffer::join`] does.
    #[new]
    #[pyo3(signature = (group, config, place=None))]
    fn new(py: Python<'_>, group: Group, config: &Config, place: Option<Place>) -> PyResult<Self> {
        let tensors = Tensors::new(config.device.bind(py))?;
        let created = py.detach(|| {
            let (mut buffer, heap_bytes) = create(&group, config, place)?;
            buffer.set_on_failure(config.on_failure);
            buffer.set_interrupt(|| {
                Python::attach(|py| py.check_signals().map_err(|signal| defer(py, signal)).is_err())
            });
            Ok((Heap::new(&mut buffer, heap_bytes, tensors.gpu)?, heap_bytes, buffer))
        });
        let (heap, heap_bytes, buffer) = created.map_err(|error| raise(py, error))?;
        let (warnings, domains) = (buffer.warnings().to_vec(), buffer.domains().to_vec());
        let network = buffer.network().map(|info| info.network.to_string());
        let is_latency_mode = buffer.mode() == Mode::Latency;
        let open = Lock::new(Some(Open::new(buffer)));
        Ok(Self {
            open,
            tensors,
            heap,
            lender: OnceLock::new(),
            warnings,
            domains,
            network,
            heap_bytes,
            is_latency_mode,
        })
    }

    #[getter]
    fn device(&self) -> &Py<PyAny> {
        &self.tensors.device
    }

    fn close(&self, py: Python<'_>, group: Group) -> PyResult<()> {
        self.refuse_in_capture(py, "closed")?;
        let Some(Open { buffer, bad_id, .. }) = self.open.acquire(py)?.take() else {
            return Ok(());
        };
        let closed = py.detach(|| buffer.close(&group)).and(bad_id.map_or(Ok(()), Err));
        let closed = closed.map_err(|error| raise(py, error));
        let pool = self.heap.close();
        if Pool::is_any_entered() {
            DROPPED.lock().push((None, pool));
        }
        closed
    }

    /// Lets this engine's calls use the heap of `lender`, which must be closed later. Collective.
    /// It must be repeated after a rank has joined, whose part of the heap is not yet shared.
    fn borrow_heap(&self, py: Python<'_>, group: Group, lender: Py<Engine>) -> PyResult<()> {
        let (addresses, gpu) = (lender.get().heap.addresses(), lender.get().tensors.gpu);
        let has_heap = !self.heap.addresses().is_empty()
            || self.lender.get().is_some_and(|it| !it.is(&lender));
        if has_heap || addresses.is_empty() || gpu != self.tensors.gpu {
            let message = "an engine without a heap can borrow one, on its own device; pass such";
            return Err(invalid(py, message.into()));
        }
        let bytes = (addresses.end - addresses.start) as usize;
        self.on_stream(py, |locked| {
            locked.run(|buffer| {
                buffer.regions().into_iter().try_for_each(|it| buffer.unregister(&group, it))?;
                // SAFETY: this engine holds the lender, which the package closes after
                // it. The region stays registered until then.
                unsafe { buffer.register(&group, addresses.start, bytes) }.map(drop)
            })
        })?;
        self.lender.get_or_init(|| lender);
        Ok(())
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.on_stream(py, |locked| {
            locked.run(Buffer::synchronize)?;
            locked.raise_bad_id()
        })
    }

    fn poll(&self, py: Python<'_>) -> PyResult<()> {
        self.off_stream(py, |locked| {
            locked.run(Buffer::poll)?;
            locked.raise_bad_id()
        })
    }

    /// Raises a bad id that an earlier call held back, and looks for no other error.
    fn raise_bad_id(&self, py: Python<'_>) -> PyResult<()> {
        self.off_stream(py, |locked| locked.raise_bad_id())
    }

    /// Returns the budget that it replaces, on a GPU.
    fn set_sms(&self, py: Python<'_>, sms: usize) -> PyResult<Option<usize>> {
        self.off_stream(py, |locked| {
            let before = locked.open.buffer.sms();
            Ok(locked.open.buffer.set_sms(sms).and(before))
        })
    }

    /// Rows by expert, seconds by rank, remote bytes and network bytes.
    fn counters(&self, py: Python<'_>) -> PyResult<(Vec<u64>, Vec<f64>, u64, u64)> {
        let found = self.on_stream(py, |locked| locked.run(Buffer::counters))?;
        let seconds = found.waited_by_peer.iter().map(Duration::as_secs_f64).collect();
        Ok((found.rows_by_expert, seconds, found.remote_bytes, found.network_bytes))
    }

    fn mask(&self, py: Python<'_>, rank: usize) -> PyResult<()> {
        self.on_stream(py, |locked| locked.run(|buffer| buffer.mask(rank)))
    }

    fn mask_dead(&self, py: Python<'_>, rank: usize) -> PyResult<()> {
        self.on_stream(py, |locked| locked.run(|buffer| buffer.mask_dead(rank)))
    }

    fn masked_ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.on_stream(py, |locked| locked.run(Buffer::masked_ranks))
    }

    fn copy_masks(&self, py: Python<'_>, out: Tensor<'_>) -> PyResult<()> {
        let mut out = self.tensors.output("the mask", out)?;
        self.on_stream(py, |locked| locked.submit(|buffer| buffer.copy_masks(out.view_mut())))
    }

    fn regroup(&self, py: Python<'_>, group: Group) -> PyResult<()> {
        self.on_stream(py, |locked| {
            locked.open.bad_id = None;
            locked.run(|buffer| buffer.regroup(&group))
        })
    }

    fn absent_ranks(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.off_stream(py, |locked| Ok(locked.open.buffer.absent_ranks()))
    }

    fn suspend(&self, py: Python<'_>, group: Group) -> PyResult<()> {
        self.refuse_in_capture(py, "suspended")?;
        self.on_stream(py, |locked| {
            let pool = self.heap.pool();
            let unused_bytes = pool.as_ref().map_or(Ok(0), |pool| pool.block_if_unused(py))?;
            // SAFETY: no tensor lies in those bytes, and the pool hands out none while it is blocked.
            let outcome =
                locked.run(|buffer| unsafe { buffer.suspend_despite(&group, unused_bytes) });
            pool.inspect(|pool| pool.set_blocked(locked.open.buffer.is_suspended()));
            outcome
        })
    }

    fn resume(&self, py: Python<'_>, group: Group) -> PyResult<()> {
        self.refuse_in_capture(py, "resumed")?;
        self.on_stream(py, |locked| {
            locked.open.bad_id = None;
            locked.run(|buffer| buffer.resume(&group))?;
            self.heap.pool().inspect(|pool| pool.set_blocked(false));
            Ok(())
        })
    }

    #[getter]
    fn is_suspended(&self, py: Python<'_>) -> PyResult<bool> {
        self.off_stream(py, |locked| Ok(locked.open.buffer.is_suspended()))
    }

    /// An ordinary tensor.
    fn empty<'py>(
        &self,
        rows: usize,
        columns: usize,
        dtype: TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        self.tensors.allocator.matrix(rows, columns, &dtype)
    }

    /// A shared tensor if the heap can hold it, else an ordinary one.
    fn empty_shared<'py>(
        &self,
        rows: usize,
        columns: usize,
        dtype: TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        self.off_stream(dtype.py(), |locked| {
            self.shared_matrix(&mut locked.open.buffer, [rows, columns], &dtype)
        })
    }

    fn is_shared(&self, address: u64) -> bool {
        self.lender.get().map_or(self, Py::get).heap.contains(address)
    }

    /// Directs this thread's CUDA allocations to the heap, where that is possible.
    fn enter_heap(&self, py: Python<'_>) -> PyResult<Option<PoolScope>> {
        self.heap.pool().map_or(Ok(None), |pool| pool.enter(py, &self.tensors))
    }
}

impl Engine {
    fn refuse_in_capture(&self, py: Python<'_>, action: &str) -> PyResult<()> {
        if self.tensors.gpu.is_none() || !torch::is_capturing(py)? {
            return Ok(());
        }
        let message =
            format!("a buffer cannot be {action} during a graph capture; do it afterwards");
        Err(invalid(py, message))
    }

    /// A shared tensor if the heap can hold it, else an ordinary one. `buffer` is this engine's.
    pub(crate) fn shared_matrix<'py>(
        &self,
        buffer: &mut Buffer,
        shape: [usize; 2],
        dtype: &TensorType<'py>,
    ) -> PyResult<Tensor<'py>> {
        match self.lender.get().map(Py::get) {
            Some(lender) => lender.empty_shared(shape[0], shape[1], dtype.clone()),
            None => self.heap.matrix(&self.tensors, buffer, shape, dtype),
        }
    }

    /// Runs `body` with the buffer to itself, on the calling thread's current stream.
    pub(crate) fn on_stream<'py, T>(
        &self,
        py: Python<'py>,
        body: impl FnOnce(&mut Locked<'_, 'py>) -> PyResult<T>,
    ) -> PyResult<T> {
        self.off_stream(py, |idle| body(&mut Locked::new(py, idle.open, self.tensors.gpu)?))
    }

    /// Like [`on_stream`](Self::on_stream), but leaves the buffer's stream as it is.
    pub(crate) fn off_stream<'py, T>(
        &self,
        py: Python<'py>,
        body: impl FnOnce(&mut Locked<'_, 'py>) -> PyResult<T>,
    ) -> PyResult<T> {
        match &mut *self.open.acquire(py)? {
            Some(open) => body(&mut Locked { py, open, stream: None }),
            None => Err(invalid(py, "the buffer is closed; create a new one".into())),
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.tensors.gpu.is_some() && self.open.get_mut().is_some() {
            DROPPED.lock().push((self.open.get_mut().take(), self.heap.close()));
        }
    }
}

/// Returns the buffer and the size of its heap.
fn create(
    group: &Group,
    config: &Config,
    place: Option<Place>,
) -> ferro_ep::Result<(Buffer, usize)> {
    let new = |heap_bytes| match place {
        None => Buffer::new(group, &config.build(heap_bytes)?),
        Some((rank, ranks)) => Buffer::join(group, &config.build(heap_bytes)?, rank, ranks),
    };
    let ranks = place.map_or(group.size(), |(_, ranks)| ranks);
    // `Buffer::new` reports why there is no mode, after it has compared the ranks' settings.
    let expected = config.build(0)?.mode(ranks).unwrap_or(Mode::Throughput);
    let buffer = new(config.heap_bytes(expected))?;
    let heap_bytes = config.heap_bytes(buffer.mode());
    if heap_bytes == config.heap_bytes(expected) {
        return Ok((buffer, heap_bytes));
    }
    // Only set-up shows that rows travel on the group, which has no latency mode, and not every
    // heap can grow.
    buffer.close(group)?;
    Ok((new(heap_bytes)?, heap_bytes))
}

/// Takes the place of `Engine(...)` on a rank whose settings were refused, and tells the others.
#[pyfunction]
pub(crate) fn refuse(py: Python<'_>, group: Group, reason: &str) -> PyResult<()> {
    py.detach(|| Buffer::refuse(&group, reason)).map_err(|error| raise(py, error))
}

/// Frees what dropped engines have left behind, unless that would harm a capture or a pool.
#[pyfunction]
pub(crate) fn release_dropped(py: Python<'_>) -> PyResult<()> {
    let is_empty = || DROPPED.lock().is_empty();
    while !(is_empty() || Pool::is_any_entered() || torch::is_capturing(py)?) {
        let Some((open, pool)) = DROPPED.lock().pop() else { break };
        py.detach(|| drop(open));
        if Pool::is_any_entered() {
            DROPPED.lock().push((None, pool));
        }
    }
    Ok(())
}
