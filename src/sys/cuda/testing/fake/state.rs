//! The state of the simulated cluster, and the rules about memory.

use std::collections::{BTreeMap, HashMap};
use std::io::PipeWriter;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, ThreadId};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;

use super::Machine;
use crate::sys::ProcessId;
use crate::sys::cuda::api::{Launch, Object};
use crate::sys::cuda::status::*;
use crate::sys::cuda::testing::application::GRANULE;
use crate::sys::cuda::{
    Access, DeviceUuid, HandleTypes, MemLocation, Opaque, Shareable, ShareableType,
};

/// A result with a bare status code.
pub(super) type Coded<T> = Result<T, u32>;

/// Above every host address, so that a copy can tell the two apart.
pub(super) const FIRST_ADDRESS: u64 = 1 << 60;
const PAGE: usize = 512;
pub(super) const UNWRITTEN: u8 = 0xcd;
pub(crate) const INVALID_CLUSTER_SIZE: u32 = 912;
pub(super) const CAPACITY: usize = 1 << 40;

pub(super) fn require(rule: bool, code: u32) -> Coded<()> {
    if rule { Ok(()) } else { Err(code) }
}

#[derive(Default)]
pub(super) struct State {
    pub processes: Vec<ProcessState>,
    pub memories: Vec<Memory>,
    /// By inode, the other end of each pipe that stands for an exported fd, and its memory.
    pub pipes: HashMap<u64, (PipeWriter, usize)>,
    pub violations: Vec<String>,
}

/// A physical allocation, or a pool (which has no bytes of its own).
pub(super) struct Memory {
    pub source: Source,
    pub owner: usize,
    pub location: MemLocation,
    pub types: HandleTypes,
    /// Whether a NIC can register it.
    pub rdma: bool,
    pub bytes: usize,
    pub written: HashMap<usize, [u8; PAGE]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Vmm,
    Legacy,
    Managed,
    Pool,
    /// From the pool with this handle in the owner's process.
    Pooled(usize),
}

pub(super) struct ProcessState {
    pub machine: Machine,
    pub id: ProcessId,
    pub calls: Vec<&'static str>,
    pub faults: Vec<(&'static str, usize, u32)>,
    pub hook: Option<(&'static str, fn())>,
    pub failed: Option<&'static str>,
    pub unwatched: bool,
    /// With a reference count, and the memory that the object keeps alive.
    pub objects: HashMap<Object, (usize, Option<usize>)>,
    /// The start and size of all addresses in use.
    pub taken: BTreeMap<u64, usize>,
    pub regions: BTreeMap<u64, Region>,
    pub pool_access: Vec<(usize, MemLocation)>,
    pub threads: HashMap<ThreadId, Thread>,
    /// The id of each context is this plus its handle.
    pub context_ids: u64,
    /// Whether a capture is under way, and still valid.
    pub capture: Option<bool>,
    pub next_handle: usize,
    /// Those above the default priority.
    pub urgent_streams: Vec<usize>,
    pub last_launch: Option<Launched>,
}

/// How a kernel was launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launched {
    pub is_remote: bool,
    pub in_pairs: bool,
    pub is_urgent: bool,
}

#[derive(Default)]
pub(super) struct Thread {
    pub contexts: Vec<usize>,
    pub capture_mode: u32,
}

/// Addresses with memory behind them.
pub(super) struct Region {
    pub memory: usize,
    pub bytes: usize,
    pub pool: usize,
    pub access: HashMap<MemLocation, Access>,
}

impl ProcessState {
    pub(super) fn new(machine: Machine) -> Self {
        Self {
            machine,
            id: ProcessId::random(),
            calls: Vec::new(),
            faults: Vec::new(),
            hook: None,
            failed: None,
            unwatched: false,
            objects: HashMap::new(),
            taken: BTreeMap::new(),
            regions: BTreeMap::new(),
            pool_access: Vec::new(),
            threads: HashMap::new(),
            context_ids: new_context_ids(),
            capture: None,
            next_handle: 1,
            urgent_streams: Vec::new(),
            last_launch: None,
        }
    }

    /// Checks a launch's attributes against its grid and the GPU, and records them.
    pub(super) fn accept(&mut self, launch: Launch) -> Coded<()> {
        let Launch { stream, blocks, overlaps, is_remote, in_pairs, .. } = launch;
        let has_attributes = overlaps || is_remote || in_pairs;
        require(!has_attributes || self.machine.compute_major >= 9, NOT_SUPPORTED)?;
        require(!in_pairs || blocks.is_multiple_of(2), INVALID_CLUSTER_SIZE)?;
        let is_urgent = self.urgent_streams.contains(&stream.0);
        self.last_launch = Some(Launched { is_remote, in_pairs, is_urgent });
        Ok(())
    }

    /// Records a call, and says whether it is to fail.
    pub(super) fn begin(&mut self, call: &'static str) -> Coded<()> {
        if self.unwatched {
            return Ok(());
        }
        self.calls.push(call);
        let mut outcome = Ok(());
        self.faults.retain_mut(|(name, skip, code)| {
            if !name.is_empty() && *name != call {
                return true;
            }
            let left = skip.checked_sub(1);
            match left {
                Some(left) => *skip = left,
                None => outcome = Err(*code),
            }
            left.is_some()
        });
        outcome.inspect_err(|_| self.failed = self.failed.or(Some(call)))
    }

    pub(super) fn thread(&mut self) -> &mut Thread {
        self.threads.entry(thread::current().id()).or_default()
    }

    /// The device of the current context, whose handle is its ordinal plus one.
    pub(super) fn current(&mut self) -> Coded<MemLocation> {
        self.thread()
            .contexts
            .last()
            .map(|context| MemLocation::Device(context - 1))
            .ok_or(INVALID_CONTEXT)
    }

    pub(super) fn uuid(&self, ordinal: usize) -> Coded<DeviceUuid> {
        self.machine.gpus.get(ordinal).map(|&gpu| self.machine.uuid(gpu)).ok_or(INVALID_DEVICE)
    }

    pub(super) fn hold(&mut self, object: Object, memory: Option<usize>) {
        self.objects.entry(object).or_insert((0, memory)).0 += 1;
    }

    pub(super) fn new_handle(
        &mut self,
        object: fn(usize) -> Object,
        memory: Option<usize>,
    ) -> usize {
        self.next_handle += 1;
        self.hold(object(self.next_handle), memory);
        self.next_handle
    }

    pub(super) fn memory_of(&self, object: Object) -> Coded<usize> {
        self.objects.get(&object).and_then(|&(_, memory)| memory).ok_or(INVALID_VALUE)
    }

    /// The lowest addresses that are free, so that they are recycled at once.
    pub(super) fn take_addresses(&mut self, bytes: usize) -> u64 {
        let (mut start, bytes) = (FIRST_ADDRESS, bytes.next_multiple_of(GRANULE));
        for (&taken, &length) in &self.taken {
            if taken - start >= bytes as u64 {
                break;
            }
            start = taken + length as u64;
        }
        self.taken.insert(start, bytes);
        start
    }

    pub(super) fn region(&mut self, address: u64) -> Coded<(u64, &mut Region)> {
        let found = self.regions.range_mut(..=address).next_back();
        let inside = found.filter(|(base, region)| address < **base + region.bytes as u64);
        inside.map(|(&base, region)| (base, region)).ok_or(INVALID_VALUE)
    }

    /// Gives a whole allocation an address, with access for the current device unless `pool` is
    /// an imported one.
    pub(super) fn assign_address(
        &mut self,
        object: fn(u64) -> Object,
        (memory, bytes): (usize, usize),
        pool: usize,
    ) -> Coded<u64> {
        let access = match pool {
            0 => [(self.current()?, Access::ReadWrite)].into(),
            _ => HashMap::new(),
        };
        let address = self.take_addresses(bytes);
        self.regions.insert(address, Region { memory, bytes, pool, access });
        self.hold(object(address), Some(memory));
        Ok(address)
    }
}

impl State {
    pub(super) fn allocate(
        &mut self,
        owner: usize,
        source: Source,
        (location, types): (MemLocation, HandleTypes),
        bytes: usize,
    ) -> Coded<(usize, usize)> {
        require(bytes <= CAPACITY, OUT_OF_MEMORY)?;
        self.memories.push(Memory {
            source,
            owner,
            location,
            types,
            rdma: source == Source::Legacy,
            bytes,
            written: HashMap::new(),
        });
        Ok((self.memories.len() - 1, bytes))
    }

    fn open_pipes(&self) -> impl Iterator<Item = usize> {
        let has_reader = |pipe: &PipeWriter| {
            poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(0)
        };
        self.pipes.values().filter(move |(pipe, _)| has_reader(pipe)).map(|&(_, memory)| memory)
    }

    /// The memory that processes hold, with the index of each holder.
    fn held(&self) -> impl Iterator<Item = (usize, usize)> {
        self.processes.iter().enumerate().flat_map(|(index, process)| {
            process.objects.values().filter_map(move |&(_, memory)| Some((index, memory?)))
        })
    }

    pub(super) fn bytes_in_use(&self) -> usize {
        let live: std::collections::HashSet<_> =
            self.held().map(|(_, memory)| memory).chain(self.open_pipes()).collect();
        live.into_iter().map(|memory| self.memories[memory].bytes).sum()
    }

    pub(super) fn ledger(&self) -> Vec<String> {
        let mut ledger: Vec<_> = self.open_pipes().map(|id| format!("fd of memory {id}")).collect();
        for (index, process) in self.processes.iter().enumerate() {
            ledger.extend(process.objects.keys().map(|it| format!("process {index}: {it:x?}")));
            let pushed = process.threads.values().flat_map(|thread| &thread.contexts);
            ledger.extend(pushed.map(|_| format!("process {index}: a pushed context")));
        }
        ledger
    }

    pub(super) fn export(
        &mut self,
        by: usize,
        id: usize,
        as_type: ShareableType,
    ) -> Coded<Shareable> {
        let memory = &self.memories[id];
        require(memory.owner == by && memory.types.contains(as_type), INVALID_VALUE)?;
        if as_type == ShareableType::Fabric {
            let permitted = self.processes[by].machine.imex_domain.is_some();
            if !permitted && memory.source == Source::Pool {
                self.violations.push("a refused pool export crashes the next free".into());
            }
            require(permitted, NOT_PERMITTED)?;
            return Ok(Shareable::Fabric(Opaque([id as u64; 8])));
        }
        Ok(Shareable::Fd(Arc::new(self.open_fd(id))))
    }

    /// A file that keeps the memory alive while it is open.
    pub(super) fn open_fd(&mut self, id: usize) -> OwnedFd {
        let (reader, writer) = std::io::pipe().unwrap();
        self.pipes.insert(fstat(&reader).unwrap().st_ino, (writer, id));
        reader.into()
    }

    pub(super) fn import(&self, by: usize, handle: &Shareable, source: Source) -> Coded<usize> {
        let id = match handle {
            Shareable::Fd(fd) => self.pipes.get(&fstat(fd).unwrap().st_ino).ok_or(INVALID_VALUE)?.1,
            Shareable::Fabric(bytes) => self.still_owned(bytes)?,
        };
        let memory = &self.memories[id];
        let (ours, theirs) = (&self.processes[by].machine, &self.processes[memory.owner].machine);
        let same_clique = ours.clique == theirs.clique && ours.clique.0 != 0;
        let by_fabric = matches!(handle, Shareable::Fabric(_));
        require(!by_fabric || ours.imex_domain.is_some(), NOT_PERMITTED)?;
        require(!by_fabric || ours.imex_domain == theirs.imex_domain, INVALID_HANDLE)?;
        require(ours.host == theirs.host || by_fabric && same_clique, INVALID_HANDLE)?;
        self.check_device_node(by, id)?;
        require(memory.source == source, INVALID_VALUE).map(|()| id)
    }

    /// An import within a host opens the device node of the owner's GPU, whatever the handle kind.
    pub(super) fn check_device_node(&self, by: usize, id: usize) -> Coded<()> {
        let memory = &self.memories[id];
        let (ours, theirs) = (&self.processes[by].machine, &self.processes[memory.owner].machine);
        match (memory.location, &ours.device_nodes) {
            (MemLocation::Device(ordinal), Some(nodes)) if ours.host == theirs.host => {
                require(nodes.contains(&theirs.gpus[ordinal]), INVALID_DEVICE)
            }
            _ => Ok(()),
        }
    }

    /// Unlike an fd, a handle that is only bytes keeps nothing alive.
    pub(super) fn still_owned(&self, handle: &Opaque) -> Coded<usize> {
        let id = handle.0[0] as usize;
        let owner = &self.processes[self.memories.get(id).ok_or(INVALID_HANDLE)?.owner];
        require(owner.objects.values().any(|&(_, held)| held == Some(id)), INVALID_HANDLE)?;
        Ok(id)
    }

    /// Whether `to`, in process `by`, has a path to the memory.
    pub(super) fn check_path(&self, by: usize, to: MemLocation, id: usize) -> Coded<()> {
        let (process, memory) = (&self.processes[by], &self.memories[id]);
        match (to, memory.location) {
            (MemLocation::Device(ours), MemLocation::Device(theirs)) => {
                let same = process.uuid(ours)? == self.processes[memory.owner].uuid(theirs)?;
                require(same || process.machine.peer_to_peer, INVALID_DEVICE)
            }
            (MemLocation::HostNuma(_), MemLocation::Device(_)) => Err(NOT_SUPPORTED),
            (_, MemLocation::HostNuma(_)) => Ok(()),
        }
    }

    pub(super) fn release(&mut self, by: usize, object: Object) -> Coded<()> {
        let process = &mut self.processes[by];
        let (has_context, blameless) = (process.current().is_ok(), process.failed.is_some());
        if object.dies_with_context() && !has_context && !blameless {
            self.violations.push(format!("{object:x?} was released with no context"));
        }
        if process.thread().capture_mode == 0 && object.dies_with_context() {
            process.capture = process.capture.map(|_| false);
        }
        let Some((count, memory)) = process.objects.get_mut(&object) else {
            // The driver checks ranges. Any other stale handle is undefined behaviour.
            if !matches!(object, Object::AddressRange { .. } | Object::Mapping { .. }) {
                self.violations.push(format!("{object:x?} was released but not held"));
            }
            return Err(INVALID_VALUE);
        };
        let memory = *memory;
        *count -= 1;
        if *count > 0 {
            return Ok(());
        }
        process.objects.remove(&object);
        match object {
            Object::Mapping { address, .. } => drop(process.regions.remove(&address)),
            Object::AddressRange { address, bytes } => {
                process.taken.remove(&address);
                if process.regions.range(address..address + bytes as u64).next().is_some() {
                    self.violations.push(format!("{object:x?} was freed while mapped"));
                }
            }
            Object::Legacy(base) | Object::LegacyImport(base) | Object::PoolPointer(base) => {
                process.regions.remove(&base);
                process.taken.remove(&base);
                let is_owner = memory.is_some_and(|id| self.memories[id].owner == by);
                if is_owner && self.held().any(|(_, held)| Some(held) == memory) {
                    self.violations.push(format!("{object:x?} was freed under an importer"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Where the bytes at `address` are kept, as far as the end of their page. The pointer is valid
    /// until this is called again.
    fn locate(&mut self, by: usize, address: u64, access: Access) -> Coded<*mut [u8]> {
        let rest = PAGE - address as usize % PAGE;
        if address < FIRST_ADDRESS {
            return Ok(std::ptr::slice_from_raw_parts_mut(address as *mut u8, rest));
        }
        let (memory, offset) = self.resolve(by, address, access)?;
        let page = self.memories[memory].written.entry(offset / PAGE).or_insert([UNWRITTEN; PAGE]);
        Ok(std::ptr::slice_from_raw_parts_mut(
            page.as_mut_ptr().wrapping_add(offset % PAGE),
            PAGE - offset % PAGE,
        ))
    }

    /// Calls `visit(done, start, count)` for each page's part of a range.
    fn each_page(
        &mut self,
        by: usize,
        address: u64,
        bytes: usize,
        access: Access,
        mut visit: impl FnMut(usize, *mut u8, usize),
    ) -> Coded<()> {
        let mut done = 0;
        while done < bytes {
            let count = self.locate(by, address + done as u64, access)?.len().min(bytes - done);
            // An allocation may end within a page.
            let last = self.locate(by, address + (done + count - 1) as u64, access)?;
            visit(done, last.cast::<u8>().wrapping_sub(count - 1), count);
            done += count;
        }
        Ok(())
    }

    /// # Safety
    /// A host address must be valid for so many bytes.
    pub(super) unsafe fn copy(&mut self, by: usize, to: u64, from: u64, bytes: usize) -> Coded<()> {
        let mut data = vec![0_u8; bytes];
        // SAFETY: each part lies in a page of this state, or in the caller's host memory.
        self.each_page(by, from, bytes, Access::ReadOnly, |done, start, count| unsafe {
            start.copy_to_nonoverlapping(data[done..].as_mut_ptr(), count);
        })?;
        // SAFETY: likewise.
        self.each_page(by, to, bytes, Access::ReadWrite, |done, start, count| unsafe {
            start.copy_from_nonoverlapping(data[done..].as_ptr(), count);
        })
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    pub(super) unsafe fn fill(&mut self, by: usize, to: u64, byte: u8, bytes: usize) -> Coded<()> {
        // SAFETY: as in `copy`.
        self.each_page(by, to, bytes, Access::ReadWrite, |_, start, count| unsafe {
            start.write_bytes(byte, count);
        })
    }

    /// The memory and offset behind a device address, if the current device may use it so.
    pub(super) fn resolve(
        &mut self,
        by: usize,
        address: u64,
        need: Access,
    ) -> Coded<(usize, usize)> {
        let process = &mut self.processes[by];
        let device = process.current()?;
        let pool = process.region(address)?.1.pool;
        let by_pool = process.pool_access.contains(&(pool, device));
        let (base, region) = process.region(address)?;
        let granted = region.access.get(&device);
        let allowed = by_pool || granted == Some(&Access::ReadWrite) || granted == Some(&need);
        require(allowed, INVALID_VALUE).map(|()| (region.memory, (address - base) as usize))
    }
}

/// Fake processes share the library's statics, so no two may use the same id.
pub(super) fn new_context_ids() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1 << 16, Ordering::Relaxed)
}
