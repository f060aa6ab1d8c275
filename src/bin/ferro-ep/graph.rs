//! Times calls in a CUDA graph, as serving makes them: they take less time than their launches.

use cudarc::driver::sys::CUgraphInstantiate_flags;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::{CudaContext, DriverError};
use ferro_ep::Buffer;
use ferro_ep::memory::Device;

use crate::failure::{Failure, Result};
use crate::team::Team;
use crate::timing;
use crate::trial::Trial;

const CALLS_IN_GRAPH: usize = 20;

/// The barriers keep what may wait for the whole context apart from the other ranks' kernels.
pub fn seconds_per_call(
    team: &Team,
    gpu: &Device,
    buffer: &mut Buffer,
    trial: &mut Trial,
    repeats: Option<usize>,
) -> Result<f64> {
    let failed = |error: DriverError| Failure::new(format_args!("the CUDA graph failed: {error}"));
    team.barrier()?;
    let stream =
        CudaContext::new(gpu.ordinal()).and_then(|gpu| gpu.new_stream()).map_err(failed)?;
    buffer.set_stream(&stream)?;
    team.barrier()?;

    stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).map_err(failed)?;
    let captured = (0..CALLS_IN_GRAPH).try_for_each(|_| trial.enqueue(buffer));
    let graph = stream.end_capture(CUgraphInstantiate_flags(0)).map_err(failed)?;
    captured?;
    let graph = graph.ok_or_else(|| Failure::new("the CUDA graph is empty"))?;
    team.barrier()?;
    graph.upload().map_err(failed)?;

    let launches = repeats.map(|calls| calls.div_ceil(CALLS_IN_GRAPH));
    let seconds = timing::seconds_per_call(team, launches, |launches| {
        (0..launches).try_for_each(|_| graph.launch()).map_err(failed)?;
        Ok(buffer.synchronize()?)
    })?;
    trial.verify(buffer)?;
    Ok(seconds / CALLS_IN_GRAPH as f64)
}
