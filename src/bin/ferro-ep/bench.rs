//! `ferro-ep bench`.

use std::time::Instant;

use ferro_ep::memory::Location;
use ferro_ep::{Backend, Buffer, DType, Memory, Network};
use serde_json::json;

use crate::args::{Op, RowMemory, RowOrder};
use crate::failure::{Failure, Result};
use crate::job::{Defaults, Job};
use crate::report::{Column, Report, rounded};
use crate::team::Team;
use crate::timing::{median_of_rounds, seconds_per_call};
use crate::trial::Trial;
use crate::workload::Workload;
use crate::{baseline, graph, sweep};
use ferro_ep::reference::verify;

pub const DEFAULTS: Defaults = Defaults {
    layouts: &[RowOrder::Compact],
    decode_layouts: &[RowOrder::Expert],
    memories: &[RowMemory::Shared],
};

/// What a GPU, or a host's ranks together, copy to find the bandwidth. Far more than any cache.
const GPU_COPY_BYTES: usize = 1 << 30;
const HOST_COPY_BYTES: usize = 1 << 29;
const COPY_ROW_BYTES: usize = 1 << 16;
/// So few calls never fill the driver's queue, which would make the host wait for the GPU.
const ENQUEUED_CALLS: usize = 8;

/// What is measured once in a run.
#[derive(Clone, Copy)]
struct Machine {
    /// Bytes read plus written in a second, by all devices together.
    copy_bandwidth: f64,
    devices: usize,
    time_sliced: bool,
}

pub fn run(team: &Team, job: &Job, repeats: Option<usize>) -> Result<()> {
    let baseline_world = team.world.filter(|_| job.backend == Backend::Host);
    let mut columns = vec![
        Column::Number("us", 9, 1),
        Column::NetworkNumber("wire_us", 9, 1),
        Column::Number("floor_us", 9, 1),
        Column::Number("of_floor", 8, 2),
        Column::Number("remote_of_min", 13, 3),
        Column::Number("imbalance", 9, 3),
    ];
    if job.backend == Backend::Cuda && job.ops.contains(&Op::RoundTrip) {
        columns.insert(1, Column::Number("device_us", 9, 1));
    }
    if baseline_world.is_some() {
        columns.extend([Column::Number("alltoallv_us", 12, 1), Column::Number("speedup", 7, 2)]);
    }

    let (mut measured, mut graph_stream) = (None, None);
    sweep::run(team, job, &columns, |buffer, trial, report| {
        let machine = match measured {
            Some(machine) => machine,
            None => *measured.insert(Machine::measure(team, buffer, report)?),
        };
        let network = buffer.network().map(|info| info.network);
        let can_capture = network != Some(Network::Group);
        let (seconds, device) = match buffer.location().clone() {
            Location::Cuda(gpu) if trial.workload.case.op == Op::RoundTrip && can_capture => {
                team.barrier()?;
                let stream = match &mut graph_stream {
                    Some(stream) => stream,
                    none => none.insert(graph::Stream::new(gpu)?),
                };
                // SAFETY: the sweep drops its buffers, which are all on this GPU, before it returns.
                let times = unsafe { stream.time(team, buffer, trial, repeats) }?;
                (times.wall, Some(times.device))
            }
            _ => {
                let seconds = seconds_per_call(team, repeats, |calls| {
                    (0..calls).try_for_each(|_| trial.enqueue(buffer))?;
                    Ok(buffer.synchronize()?)
                })?;
                (seconds, None)
            }
        };
        let on_gpu = job.backend == Backend::Cuda;
        let host = on_gpu.then(|| host_seconds(team, buffer, trial)).transpose()?;
        let has_engine = network.is_some_and(|network| network != Network::Group);
        let wire = has_engine.then(|| wire_seconds(team, buffer, trial, repeats)).transpose()?;
        let least_bytes: usize = team.gather(trial.workload.least_bytes())?.iter().sum();
        let floor = least_bytes as f64 / machine.copy_bandwidth;
        let mut record = vec![
            ("us", json!(rounded(seconds * 1e6))),
            ("device_us", json!(device.map(|seconds| rounded(seconds * 1e6)))),
            ("host_us", json!(host.map(|seconds| rounded(seconds * 1e6)))),
            ("wire_us", json!(wire.map(|seconds| rounded(seconds * 1e6)))),
            ("floor_us", json!(rounded(floor * 1e6))),
            ("of_floor", json!(rounded(floor / seconds))),
            ("copy_gbps", json!(rounded(machine.copy_bandwidth / machine.devices as f64 / 1e9))),
            ("time_sliced", json!(machine.time_sliced)),
        ];
        if let Some(world) = baseline_world.filter(|_| baseline::covers(trial.workload)) {
            // The baseline ignores domains, so its sums are rounded as within one domain.
            let flat = Workload::new(job, &trial.workload.case, team.rank(), &[]);
            let theirs = baseline::seconds_per_call(team, world, &flat, repeats, job.timeout)?;
            record.push(("alltoallv_us", json!(rounded(theirs * 1e6))));
            record.push(("speedup", json!(rounded(theirs / seconds))));
        }
        Ok(record)
    })
}

/// What the host takes to enqueue one call or round trip, outside a graph. Collective.
fn host_seconds(team: &Team, buffer: &mut Buffer, trial: &mut Trial) -> Result<f64> {
    median_of_rounds(team, Some(ENQUEUED_CALLS), |calls| {
        // The first call after a wait also wakes the driver and the proxy.
        trial.enqueue(buffer)?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| trial.enqueue(buffer))?;
        let seconds = start.elapsed().as_secs_f64() / calls as f64;
        buffer.synchronize()?;
        Ok(seconds)
    })
}

/// What the bare engine takes for the messages of one call or round trip. Collective.
fn wire_seconds(
    team: &Team,
    buffer: &mut Buffer,
    trial: &mut Trial,
    repeats: Option<usize>,
) -> Result<f64> {
    let mark = buffer.wire_mark()?;
    team.barrier()?;
    trial.enqueue(buffer)?;
    buffer.synchronize()?;
    median_of_rounds(team, repeats, |calls| {
        let time = buffer.wire_time(team.group, mark, calls as u32)?;
        Ok(time.ok_or_else(|| Failure::new("no engine carries these calls"))?.as_secs_f64())
    })
}

impl Machine {
    fn measure(team: &Team, buffer: &mut Buffer, report: &Report) -> Result<Self> {
        let gpu = match buffer.location() {
            Location::Cuda(device) => Some(device.clone()),
            _ => None,
        };
        let shares_gpu = team.world.is_some() && buffer.ranks_on_device() > 1;
        let takes_turns = shares_gpu && gpu.as_ref().is_some_and(|gpu| !gpu.uses_mps());
        let time_sliced = team.gather(takes_turns)?.contains(&true);
        if time_sliced {
            report.warn(
                "these processes take turns on a GPU, so their times mean nothing; start MPS \
                 (nvidia-cuda-mps-control -d), or run without mpirun and use --ranks",
            );
        }

        let (bytes, devices) = share_of_copy(team, gpu.map(|gpu| gpu.uuid().to_string()))?;
        let shape = [bytes / COPY_ROW_BYTES, COPY_ROW_BYTES];
        let source = verify::poisoned(buffer, DType::U8, shape, Memory::Ordinary)?;
        let mut target = buffer.alloc(shape, DType::U8, Memory::Ordinary)?;
        let seconds = seconds_per_call(team, None, |calls| {
            (0..calls).try_for_each(|_| buffer.copy(source.view(), target.view_mut()))?;
            Ok(buffer.synchronize()?)
        })?;
        let copied: usize = team.gather(shape[0] * shape[1])?.iter().sum();
        Ok(Self { copy_bandwidth: 2.0 * copied as f64 / seconds, devices, time_sliced })
    }
}

/// How much this rank copies, and how many GPUs or hosts the job has.
fn share_of_copy(team: &Team, gpu: Option<String>) -> Result<(usize, usize)> {
    let devices = team.gather(gpu.clone().unwrap_or_else(|| team.host.clone()))?;
    let is_first_there = |rank: usize| !devices[..rank].contains(&devices[rank]);
    // One rank can fill a GPU's memory bus, but a host's takes all its cores.
    let bytes = match gpu {
        Some(_) if is_first_there(team.rank()) => GPU_COPY_BYTES,
        Some(_) => 0,
        None => HOST_COPY_BYTES / devices.iter().filter(|&device| *device == team.host).count(),
    };
    Ok((bytes, (0..team.size()).filter(|&rank| is_first_there(rank)).count()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::team::on_hosts;

    #[test]
    fn each_host_is_a_device_and_copies_in_full() {
        let shares = on_hosts(&["a", "b", "a"], |team| share_of_copy(team, None).unwrap());
        assert_eq!(shares, [2, 1, 2].map(|ranks| (HOST_COPY_BYTES / ranks, 2)));
    }
}
