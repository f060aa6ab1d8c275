//! The buffer's stream, and memory that is allocated and freed in its order.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use cudarc::driver::CudaStream;

use crate::api::tensor::{Storage, stored};
use crate::error::{Error, Result, lock};
use crate::memory::Device;
use crate::sys::cuda::{Event, OwnedStream, RawStream};

pub(crate) struct Queue(Arc<Shared>);

/// Tensors hold this too, so that they can outlive the buffer.
struct Shared {
    device: Device,
    switch: Event,
    state: Mutex<State>,
    _own_stream: OwnedStream,
}

struct State {
    stream: RawStream,
    owner: Option<Arc<CudaStream>>,
    /// Dropped during a capture, where a free would become part of the graph.
    unfreed: Vec<u64>,
}

struct Allocation {
    queue: Arc<Shared>,
    address: u64,
}

impl Queue {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let own_stream = OwnedStream::urgent(device)?;
        let state = State { stream: own_stream.raw(), owner: None, unfreed: Vec::new() };
        Ok(Self(Arc::new(Shared {
            device: device.clone(),
            switch: Event::new(device)?,
            state: Mutex::new(state),
            _own_stream: own_stream,
        })))
    }

    pub(crate) fn stream(&self) -> RawStream {
        self.0.state().stream
    }

    pub(crate) fn stream_owner(&self) -> Option<Arc<CudaStream>> {
        self.0.state().owner.clone()
    }

    pub(crate) fn set_stream(
        &self,
        stream: RawStream,
        owner: Option<Arc<CudaStream>>,
    ) -> Result<()> {
        let mut state = self.0.state();
        self.0.order(state.stream, stream)?;
        (state.stream, state.owner) = (stream, owner);
        Ok(())
    }

    pub(crate) fn precede(&self, stream: RawStream) -> Result<()> {
        self.0.order(self.stream(), stream)
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        self.0.device.is_capturing(self.stream())
    }

    pub(crate) fn drain(&self) -> Result<()> {
        self.0.device.synchronize_stream(self.idle_stream("wait for the GPU")?)
    }

    /// As [`drain`](Self::drain), but ends once `is_done` holds, and gives up once
    /// `is_interrupted` does.
    pub(crate) fn wait_until(
        &self,
        is_done: impl Fn() -> bool,
        mut is_interrupted: impl FnMut() -> bool,
    ) -> Result<()> {
        // The driver's own wait spins too. A nap is long only beside a short wait.
        const SPIN: Duration = Duration::from_millis(200);
        const NAP: Duration = Duration::from_micros(200);
        let (stream, start) = (self.idle_stream("wait for the GPU")?, Instant::now());
        while !is_done() && !self.0.device.is_stream_idle(stream)? {
            if is_interrupted() {
                return Err(Error::Interrupted);
            }
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
        }
        Ok(())
    }

    /// Stream-ordered, because a plain free waits for the whole GPU, where another rank's kernel
    /// may be waiting for this rank.
    pub(crate) fn alloc(&self, bytes: usize) -> Result<(u64, Storage)> {
        let address = self.0.device.alloc_async(self.idle_stream("allocate")?, bytes.max(1))?;
        Ok((address, stored(Allocation { queue: self.0.clone(), address })))
    }

    /// # Safety
    /// The range must be writable until the stream gets there.
    pub(crate) unsafe fn fill(&self, address: u64, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.0.device.fill_async(self.stream(), address, byte, bytes) }
    }

    /// # Safety
    /// The ranges must be disjoint, and valid until the stream gets there.
    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.0.device.copy_async(self.stream(), to, from, bytes) }
    }

    /// The stream, for an `action` that would ruin a capture.
    fn idle_stream(&self, action: &str) -> Result<RawStream> {
        let mut state = self.0.state();
        if self.0.device.is_capturing(state.stream)? {
            return Err(Error::invalid(
                format!("this call must {action}, but the stream is capturing a graph"),
                "make it before or after the capture",
            ));
        }
        self.0.free_dropped(&mut state);
        Ok(state.stream)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Err(error) = self.drain() {
            tracing::debug!(%error, "a buffer was dropped without waiting for its stream");
        }
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// An event cannot lead into or out of a capture.
    fn order(&self, first: RawStream, then: RawStream) -> Result<()> {
        if first != then && self.device.is_capturing(first)? == self.device.is_capturing(then)? {
            self.switch.record(first)?;
            self.switch.make_wait(then)?;
        }
        Ok(())
    }

    fn free_dropped(&self, state: &mut State) {
        for address in state.unfreed.drain(..) {
            // SAFETY: its tensor is gone, and every call that used it is earlier on the stream.
            if let Err(error) = unsafe { self.device.free_async(state.stream, address) } {
                tracing::debug!(%error, "a tensor was not freed");
            }
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut state = self.queue.state();
        state.unfreed.push(self.address);
        if matches!(self.queue.device.is_capturing(state.stream), Ok(false)) {
            self.queue.free_dropped(&mut state);
        }
    }
}

impl From<&CudaStream> for RawStream {
    fn from(stream: &CudaStream) -> Self {
        Self(stream.cu_stream() as usize)
    }
}
