//! Hands the work of the fake driver's streams to something that can run it.

use std::collections::HashMap;
use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex};

use super::state::{Coded, FIRST_ADDRESS, State, UNWRITTEN, require};
use super::{Cluster, Machine, Process};
use crate::Result;
use crate::error::lock;
use crate::sys::cuda::Access;
use crate::sys::cuda::api::Launch;
use crate::sys::cuda::status::INVALID_VALUE;

const NOT_FOUND: u32 = 500;
const LAUNCH_FAILED: u32 = 719;
/// The alignment of an allocation's bytes on the host. No kernel depends on a larger one.
const ALIGNMENT: usize = 4096;
/// So many leading bytes of an allocation start as garbage. The rest costs no memory until used.
const GARBAGE_BYTES: usize = 256 << 10;

/// The GPUs of a [`Rack`]. Each runs the work of all its streams in the order of enqueueing.
pub trait Hardware: Send + Sync {
    /// A handle of the kernel with this name.
    fn kernel(&self, name: &CStr) -> Option<usize>;

    /// # Safety
    /// The host addresses in `work` must stay valid until it has run. A kernel's argument need
    /// only outlive this call.
    unsafe fn enqueue(&self, gpu: usize, work: Work<'_>);

    /// Waits until the GPU is idle, or only briefly unless `blocks`. Says whether it is idle, and
    /// gives `None` once a kernel has failed.
    fn wait(&self, gpu: usize, blocks: bool) -> Option<bool>;
}

/// An operation on a stream. Copies and fills have host addresses.
#[allow(missing_docs, reason = "the fields are the driver's arguments")]
pub enum Work<'a> {
    Copy { to: u64, from: u64, bytes: usize },
    Fill { to: u64, byte: u8, bytes: usize },
    Launch { kernel: usize, grid: Grid, argument: *const c_void, mappings: &'a [Mapping] },
}

/// The geometry of a launch.
#[allow(missing_docs, reason = "the fields are the driver's arguments")]
#[repr(C)]
pub struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub overlaps: bool,
}

/// A range of device addresses that a kernel may use. A launch lists them in ascending order.
#[repr(C)]
pub struct Mapping {
    /// Its start.
    pub address: u64,
    /// Its length.
    pub bytes: u64,
    /// Where its bytes are.
    pub host_address: u64,
    /// The GPU that holds the memory.
    pub owner: u64,
}

/// Processes with one GPU each, whose kernels run on `Hardware`.
pub struct Rack(Cluster);

impl Rack {
    /// Process `i` has GPU `i`, in the NVLink domain `domains[i]`. A host has up to four GPUs.
    pub fn new(domains: &[usize], hardware: Arc<dyn Hardware>) -> Self {
        let mut hosts = Vec::new();
        let machine = |(gpu, &domain): (usize, &usize)| {
            let member = domains[..gpu].iter().filter(|&&other| other == domain).count();
            if member % 4 == 0 {
                hosts.push(domain);
            }
            let host = hosts.iter().rposition(|&other| other == domain).unwrap();
            let machine = Machine::in_rack(host as u8).seeing([member as u8 % 4]);
            Machine { imex_domain: Some(domain as u8), clique: (1 + domain as u128, 0), ..machine }
        };
        let mut cluster = Cluster::of(domains.iter().enumerate().map(machine));
        let attached = Arc::new(Attached { hardware, allocations: Mutex::default() });
        for process in &mut cluster.processes {
            process.hardware = Some(attached.clone());
        }
        Self(cluster)
    }

    /// Runs `work` as a thread of that GPU's process.
    pub fn as_process<T>(&self, gpu: usize, work: impl FnOnce() -> T) -> T {
        self.0.processes[gpu].attach(work)
    }

    /// Where the bytes at a device address of this thread's process are. A write there stands for
    /// the work of another stream.
    pub fn host_address(address: u64) -> Option<u64> {
        host_address(address)
    }
}

/// Where the bytes at a device address of this thread's process are, if it has `Hardware`.
pub(crate) fn host_address(address: u64) -> Option<u64> {
    let process = Process::attached()?;
    let (attached, state) = (process.hardware.as_ref()?, &mut lock(&process.state));
    attached.translate(state, process.index, address, 0, Access::ReadWrite).ok()
}

pub(super) struct Attached {
    hardware: Arc<dyn Hardware>,
    /// The bytes of each allocation. They outlive a free, which the fake driver does at once even
    /// if it is in stream order.
    allocations: Mutex<HashMap<usize, Vec<u8>>>,
}

impl Attached {
    pub(super) fn function(&self, process: &Process, name: &CStr) -> Result<usize> {
        process.local("cuModuleGetFunction", |_| self.hardware.kernel(name).ok_or(NOT_FOUND))
    }

    /// # Safety
    /// As for the driver's call.
    pub(super) unsafe fn launch(
        &self,
        process: &Process,
        kernel: usize,
        launch: Launch,
        argument: *const c_void,
    ) -> Result<()> {
        let mappings =
            process.global("cuLaunchKernelEx", |state| self.mappings(state, process.index))?;
        let Launch { blocks, threads, shared_bytes, overlaps, .. } = launch;
        let grid = Grid { blocks, threads, shared_bytes, overlaps };
        let work = Work::Launch { kernel, grid, argument, mappings: &mappings };
        // SAFETY: the mappings' bytes live as long as the cluster.
        unsafe { self.hardware.enqueue(process.index, work) };
        Ok(())
    }

    /// # Safety
    /// As for the driver's call.
    pub(super) unsafe fn copy(
        &self,
        process: &Process,
        to: u64,
        from: u64,
        bytes: usize,
    ) -> Result<()> {
        let work = process.global("cuMemcpyAsync", |state| {
            let to = self.translate(state, process.index, to, bytes, Access::ReadWrite)?;
            let from = self.translate(state, process.index, from, bytes, Access::ReadOnly)?;
            Ok(Work::Copy { to, from, bytes })
        })?;
        // SAFETY: the caller vouches for host memory, and `translate` for device memory.
        unsafe { self.hardware.enqueue(process.index, work) };
        Ok(())
    }

    /// # Safety
    /// As for the driver's call.
    pub(super) unsafe fn fill(
        &self,
        process: &Process,
        to: u64,
        byte: u8,
        bytes: usize,
    ) -> Result<()> {
        let to = process.global("cuMemsetD8Async", |state| {
            self.translate(state, process.index, to, bytes, Access::ReadWrite)
        })?;
        // SAFETY: as in `copy`.
        unsafe { self.hardware.enqueue(process.index, Work::Fill { to, byte, bytes }) };
        Ok(())
    }

    /// It waits without the driver's lock, which the other processes need meanwhile.
    pub(super) fn wait(&self, process: &Process, blocks: bool) -> Result<bool> {
        let idle = self.hardware.wait(process.index, blocks);
        let call = if blocks { "cuStreamSynchronize" } else { "cuStreamQuery" };
        process.local(call, |_| idle.ok_or(LAUNCH_FAILED))
    }

    fn mappings(&self, state: &mut State, by: usize) -> Coded<Vec<Mapping>> {
        state.processes[by].current()?;
        let regions: Vec<_> = state.processes[by].regions.keys().copied().collect();
        let accessible = regions.into_iter().filter_map(|address| {
            let (id, _) = state.resolve(by, address, Access::ReadWrite).ok()?;
            let (bytes, owner) = (state.memories[id].bytes as u64, state.memories[id].owner as u64);
            Some(Mapping { address, bytes, host_address: self.host_address(state, id), owner })
        });
        Ok(accessible.collect())
    }

    fn translate(
        &self,
        state: &mut State,
        by: usize,
        address: u64,
        bytes: usize,
        need: Access,
    ) -> Coded<u64> {
        if address < FIRST_ADDRESS {
            return Ok(address);
        }
        let (id, offset) = state.resolve(by, address, need)?;
        require(offset + bytes <= state.memories[id].bytes, INVALID_VALUE)?;
        Ok(self.host_address(state, id) + offset as u64)
    }

    fn host_address(&self, state: &State, id: usize) -> u64 {
        let mut allocations = lock(&self.allocations);
        let bytes = allocations.entry(id).or_insert_with(|| {
            let mut bytes = vec![0; state.memories[id].bytes + ALIGNMENT];
            bytes.iter_mut().take(GARBAGE_BYTES).for_each(|byte| *byte = UNWRITTEN);
            bytes
        });
        (bytes.as_mut_ptr() as u64).next_multiple_of(ALIGNMENT as u64)
    }
}
