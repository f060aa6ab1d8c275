//! Measures the links within an NVLink domain, with the kernel of `csrc/probe/links.cu`.

use std::time::Duration;

use super::kernels::load_probe;
use super::queue::Queue;
use crate::api::tensor::Storage;
use crate::error::Result;
use crate::group::{Bootstrap, agree, gather};
use crate::kernel_args::{
    PROBE_FENCE, PROBE_LOAD, PROBE_READ, PROBE_STEP_BYTES, PROBE_STEP_LOADS, PROBE_THREADS,
    PROBE_WRITE, ProbeArgs, ProbeSample, ProbeStep,
};
use crate::memory::{Device, HeapOptions, Location, SymmetricHeap};
use crate::sys::cuda::Kernel;

/// The default SM budget. Each block has an SM to itself.
const BLOCKS: usize = 16;
const WARPS: usize = PROBE_THREADS as usize / 32;
const TARGET_BYTES: usize = 32 << 20;
const DURATION: Duration = Duration::from_millis(1);

/// What a rank's kernel achieved on a peer's memory, while every other rank used another peer.
#[derive(Clone, Copy, Debug)]
pub struct PeerLink {
    /// The rank that owns the memory.
    pub peer: usize,
    /// Whether it is on the same GPU, so that no link was crossed.
    pub same_gpu: bool,
    /// The round trip of one load on an idle link.
    pub latency: Duration,
    /// The rate of 16 SMs' stores.
    pub write_bytes_per_second: f64,
    /// The rate of 16 SMs' loads.
    pub read_bytes_per_second: f64,
    /// One store and a system fence on an idle link.
    pub fence: Duration,
    /// The same while the other warps of 16 SMs store to that peer.
    pub loaded_fence: Duration,
}

impl PeerLink {
    /// Measures the link to each other rank of this rank's NVLink domain, on a heap of its own that
    /// is set up as `options` say. Collective.
    pub fn measure_all(
        group: &dyn Bootstrap,
        device: &Device,
        options: &HeapOptions,
    ) -> Result<Vec<Self>> {
        let options = HeapOptions { bytes: TARGET_BYTES, ..options.clone() };
        let heap = SymmetricHeap::new(group, &Location::Cuda(device.clone()), &options)?;
        let probe = agree(group, "load the kernel that measures links", Probe::new(device))?;
        let domain: Vec<_> =
            (0..heap.ranks()).filter_map(|rank| Some((rank, heap.base(rank)?))).collect();
        let members =
            gather(group, "measure links", Ok((device.uuid().to_string(), domain.len())))?;
        let rounds = members.iter().map(|&(_, ranks)| ranks).max().unwrap_or(0);
        let own = domain.partition_point(|&(rank, _)| rank < heap.rank());

        let mut links = Vec::new();
        for distance in 1..rounds {
            let target = (distance < domain.len()).then(|| domain[(own + distance) % domain.len()]);
            // The ranks end each measurement together, so that none loads a link that should be idle.
            let run = |blocks, warps, steps| {
                let samples = target.map(|(_, base)| probe.run(base, blocks, warps, steps));
                agree(group, "measure a link", samples.unwrap_or(Ok(Vec::new())))
            };
            // The first touch of the peer's memory would be slow.
            run(BLOCKS, WARPS, [PROBE_WRITE; 2])?;
            let writes = run(BLOCKS, WARPS, [PROBE_WRITE; 2])?;
            let reads = run(BLOCKS, WARPS, [PROBE_READ; 2])?;
            let mixed = run(BLOCKS, WARPS, [PROBE_FENCE, PROBE_WRITE])?;
            let fences = run(1, 1, [PROBE_FENCE; 2])?;
            let loads = run(1, 1, [PROBE_LOAD; 2])?;
            links.extend(target.map(|(peer, _)| Self {
                peer,
                same_gpu: members[peer].0 == members[heap.rank()].0,
                latency: mean_step(&loads) / PROBE_STEP_LOADS,
                write_bytes_per_second: rate(&writes),
                read_bytes_per_second: rate(&reads),
                fence: mean_step(&fences),
                loaded_fence: mean_step(mixed.iter().step_by(WARPS)),
            }));
        }
        links.sort_by_key(|link| link.peer);
        heap.close(group).map(|()| links)
    }
}

struct Probe {
    // First, so that it drains before the kernel is unloaded.
    queue: Queue,
    kernel: Kernel,
    samples: (u64, Storage),
}

impl Probe {
    fn new(device: &Device) -> Result<Self> {
        let queue = Queue::new(device)?;
        let samples = queue.alloc(BLOCKS * WARPS * size_of::<ProbeSample>())?;
        Ok(Self { queue, kernel: load_probe(device)?, samples })
    }

    /// Returns a sample for each warp. `peer` is the start of a rank's heap.
    fn run(
        &self,
        peer: u64,
        blocks: usize,
        warps: usize,
        [first_warp, other_warps]: [ProbeStep; 2],
    ) -> Result<Vec<ProbeSample>> {
        let args = ProbeArgs {
            peer,
            samples: self.samples.0,
            duration_ns: DURATION.as_nanos() as u64,
            areas: TARGET_BYTES as u32 / PROBE_STEP_BYTES,
            first_warp,
            other_warps,
        };
        let (stream, mut samples) =
            (self.queue.stream(), vec![ProbeSample::default(); blocks * warps]);
        // SAFETY: the heap has `TARGET_BYTES` that nothing else uses, no grid is larger than the
        // samples' memory, and the kernel and the copy end before this returns.
        unsafe {
            self.kernel.launch(stream, blocks as u32, 32 * warps as u32, 0, &args)?;
            self.queue.drain()?;
            self.queue.copy(
                samples.as_mut_ptr() as u64,
                args.samples,
                size_of_val(&samples[..]),
            )?;
        }
        self.queue.drain().map(|()| samples)
    }
}

/// The bytes that all warps moved in a second, from the first one's start to the last one's end.
fn rate(samples: &[ProbeSample]) -> f64 {
    let steps: u64 = samples.iter().map(|it| it.steps).sum();
    let start = samples.iter().map(|it| it.start_ns).min().unwrap_or(0);
    let end = samples.iter().map(|it| it.end_ns).max().unwrap_or(0);
    (steps * u64::from(PROBE_STEP_BYTES)) as f64 / Duration::from_nanos(end - start).as_secs_f64()
}

fn mean_step<'a>(samples: impl IntoIterator<Item = &'a ProbeSample>) -> Duration {
    let add = |(ns, steps), it: &ProbeSample| (ns + it.end_ns - it.start_ns, steps + it.steps);
    let (ns, steps) = samples.into_iter().fold((0, 0), add);
    Duration::from_nanos(ns / steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warps_add_up_in_a_rate_and_are_averaged_in_a_time() {
        let sample = |start_ns, end_ns, steps| ProbeSample { start_ns, end_ns, steps, checksum: 0 };
        let samples = [sample(1000, 4000, 1), sample(2000, 5000, 3)];
        assert_eq!(rate(&samples).round(), 4096e6);
        assert_eq!(mean_step(&samples), Duration::from_nanos(1500));
    }
}
