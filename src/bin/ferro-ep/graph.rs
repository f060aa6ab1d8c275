//! Times calls in a CUDA graph, as servers make them. Otherwise their launches would dominate.

use std::ptr::null_mut;

use cudarc::driver::sys::{
    CUevent, CUevent_record_flags, CUgraphExec, CUstream, CUstream_flags, CUstreamCaptureMode,
};
use ferro_ep::memory::Device;
use ferro_ep::{Buffer, cuda_call};

use crate::failure::Result;
use crate::team::Team;
use crate::timing;
use crate::trial::Trial;

const CALLS_IN_GRAPH: usize = 20;
/// The most calls between the events of the graph that times itself.
const MOST_TIMED_CALLS: usize = 200;
/// The calls before the first event. They wait for the rank whose host launches its graph last.
const LINING_UP_CALLS: usize = 4;

/// Seconds a call.
#[derive(Clone, Copy)]
pub struct Times {
    /// On the host's clock, over replays that the host launches one after another.
    pub wall: f64,
    /// On the GPU's clock, within one replay. A host with fewer cores than ranks adds nothing to it.
    pub device: f64,
}

/// The stream that graphs are captured on.
pub struct Stream {
    gpu: Device,
    raw: CUstream,
}

struct Graph<'a> {
    stream: &'a Stream,
    raw: CUgraphExec,
}

/// An event that keeps time.
struct Event<'a> {
    stream: &'a Stream,
    raw: CUevent,
}

impl Stream {
    pub fn new(gpu: Device) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: writes only to a local.
        gpu.with_context(|| unsafe { cuda_call!(cuStreamCreate(&raw mut raw, flags)) })?;
        Ok(Self { gpu, raw })
    }

    /// Collective.
    ///
    /// Some driver calls here may wait for all kernels of the context. The barriers keep them apart
    /// from other ranks' kernels, which would be waiting for this rank.
    ///
    /// # Safety
    /// The stream must be on the buffer's GPU, and outlive the buffer and its tensors.
    pub unsafe fn time(
        &self,
        team: &Team,
        buffer: &mut Buffer,
        trial: &mut Trial,
        repeats: Option<usize>,
    ) -> Result<Times> {
        // SAFETY: the caller keeps the stream for long enough.
        unsafe { buffer.set_raw_stream(self.raw.cast()) }?;
        let wall = self.wall_seconds(team, buffer, trial, repeats)?;
        let calls = repeats.unwrap_or_else(|| timing::calls_in_round(wall));
        let device = self.device_seconds(team, buffer, trial, calls.min(MOST_TIMED_CALLS))?;
        trial.verify(buffer)?;
        Ok(Times { wall, device })
    }

    fn wall_seconds(
        &self,
        team: &Team,
        buffer: &mut Buffer,
        trial: &mut Trial,
        repeats: Option<usize>,
    ) -> Result<f64> {
        let graph =
            self.prepare(team, || (0..CALLS_IN_GRAPH).try_for_each(|_| trial.enqueue(buffer)))?;
        let launches = repeats.map(|calls| calls.div_ceil(CALLS_IN_GRAPH));
        let seconds =
            timing::seconds_per_call(team, launches, |launches| graph.replay(buffer, launches))?;
        Ok(seconds / CALLS_IN_GRAPH as f64)
    }

    fn device_seconds(
        &self,
        team: &Team,
        buffer: &mut Buffer,
        trial: &mut Trial,
        calls: usize,
    ) -> Result<f64> {
        let (start, end) = (Event::new(self)?, Event::new(self)?);
        let graph = self.prepare(team, || {
            (0..LINING_UP_CALLS).try_for_each(|_| trial.enqueue(buffer))?;
            start.record_in_graph()?;
            (0..calls).try_for_each(|_| trial.enqueue(buffer))?;
            end.record_in_graph()
        })?;
        timing::median_of_rounds(team, Some(calls), |calls| {
            graph.replay(buffer, 1)?;
            Ok(end.seconds_since(&start)? / calls as f64)
        })
    }

    /// Captures and uploads a graph. Collective.
    fn prepare(
        &self,
        team: &Team,
        enqueue: impl FnOnce() -> ferro_ep::Result<()>,
    ) -> Result<Graph<'_>> {
        team.barrier()?;
        let graph = self.capture(enqueue)?;
        team.barrier()?;
        // SAFETY: both handles are alive.
        self.gpu.with_context(|| unsafe { cuda_call!(cuGraphUpload(graph.raw, self.raw)) })?;
        Ok(graph)
    }

    fn capture(&self, enqueue: impl FnOnce() -> ferro_ep::Result<()>) -> Result<Graph<'_>> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (mut captured, mut raw) = (null_mut(), null_mut());
        // SAFETY: the stream is alive, and the calls write only to locals.
        self.gpu.with_context(|| unsafe {
            cuda_call!(cuStreamBeginCapture_v2(self.raw, mode))?;
            enqueue().and(cuda_call!(cuStreamEndCapture(self.raw, &raw mut captured)))?;
            let instantiated = cuda_call!(cuGraphInstantiateWithFlags(&raw mut raw, captured, 0));
            instantiated.and(cuda_call!(cuGraphDestroy(captured)))
        })?;
        Ok(Graph { stream: self, raw })
    }
}

impl Graph<'_> {
    /// Launches it so many times, and waits.
    fn replay(&self, buffer: &mut Buffer, launches: usize) -> Result<()> {
        // SAFETY: both handles are alive, and so are the trial's tensors until the wait below.
        let launch = |_| unsafe { cuda_call!(cuGraphLaunch(self.raw, self.stream.raw)) };
        let launched = self.stream.gpu.with_context(|| (0..launches).try_for_each(launch));
        Ok(buffer.synchronize().and(launched)?)
    }
}

impl<'a> Event<'a> {
    fn new(stream: &'a Stream) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: writes only to a local.
        stream.gpu.with_context(|| unsafe { cuda_call!(cuEventCreate(&raw mut raw, 0)) })?;
        Ok(Self { stream, raw })
    }

    /// Without the flag, a capture would take the event for a dependency and keep no time.
    fn record_in_graph(&self) -> ferro_ep::Result<()> {
        let flags = CUevent_record_flags::CU_EVENT_RECORD_EXTERNAL as u32;
        // SAFETY: both handles are alive, and a capture has the context current.
        unsafe { cuda_call!(cuEventRecordWithFlags(self.raw, self.stream.raw, flags)) }
    }

    fn seconds_since(&self, start: &Self) -> Result<f64> {
        let mut millis = 0.0;
        // SAFETY: both events are alive, and the call writes only to a local.
        let read =
            || unsafe { cuda_call!(cuEventElapsedTime_v2(&raw mut millis, start.raw, self.raw)) };
        self.stream.gpu.with_context(read)?;
        Ok(f64::from(millis) / 1e3)
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: this is its only owner. If the call fails, the context has taken it along.
        let _ = self.stream.gpu.with_context(|| unsafe { cuda_call!(cuEventDestroy_v2(self.raw)) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: this is its only owner. If the call fails, the context has taken it along.
        let _ = self.gpu.with_context(|| unsafe { cuda_call!(cuStreamDestroy_v2(self.raw)) });
    }
}

impl Drop for Graph<'_> {
    fn drop(&mut self) {
        // SAFETY: this is its only owner. If the call fails, the context has taken it along.
        let _ =
            self.stream.gpu.with_context(|| unsafe { cuda_call!(cuGraphExecDestroy(self.raw)) });
    }
}
