//! The memory of a proxy. Only the caller's thread allocates, fills or frees it.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

use super::engine;
use crate::Result;
use crate::error::lock;
use crate::kernel_args::MAX_RANKS;
use crate::memory::Location;
use crate::sys::cuda::{
    Access, AddressRange, Device, HandleTypes, Mapping, MemLocation, Pages, Physical, PinnedMemory,
};

/// So many leading bytes of a region are zero whenever its proxy has just connected.
const ZEROED_BYTES: usize = 4096;
/// What follows a region for the proxy's own writes, out of the reach of commands.
pub(super) const SCRATCH_BYTES: usize = 256 << 10;
/// Of the scratch memory, for each rank's proof of its link.
pub(super) const PROOF_BYTES: usize = 16;
const _: () = assert!(MAX_RANKS as usize * PROOF_BYTES <= SCRATCH_BYTES);

/// Words that both the proxy and the backend can reach. They start as zeros.
pub(super) enum Words {
    /// A forked child gets a copy, through which it cannot reach its parent's proxy.
    Private(Box<[AtomicU64]>),
    Pinned(PinnedMemory, usize),
}

impl Words {
    pub(super) fn new(location: &Location, count: usize) -> Result<Self> {
        Ok(match location.device() {
            // SAFETY: an atomic has the layout of its integer.
            None => Self::Private(unsafe {
                Box::from_raw(Box::into_raw(vec![0_u64; count].into_boxed_slice()) as *mut _)
            }),
            Some(device) => Self::Pinned(PinnedMemory::new(device, count * 8)?, count),
        })
    }

    pub(super) fn all(&self) -> &[AtomicU64] {
        match self {
            Self::Private(words) => words,
            // SAFETY: the pages hold so many words, and kernels access them atomically too.
            Self::Pinned(pages, count) => unsafe {
                std::slice::from_raw_parts(pages.host_ptr().cast(), *count)
            },
        }
    }

    pub(super) fn backend_address(&self) -> u64 {
        match self {
            Self::Private(words) => words.as_ptr() as u64,
            Self::Pinned(pages, _) => pages.device_address(),
        }
    }
}

/// What the network reads and writes: the bytes that commands may name, and then scratch memory.
pub(super) struct Region {
    /// Of the first part.
    pub(super) bytes: usize,
    backing: Backing,
}

enum Backing {
    Host(Pages),
    Pinned(PinnedMemory),
    Gpu { mapping: Mutex<Option<Mapping>>, range: AddressRange, bytes: usize, device: Device },
}

impl Region {
    /// Pinned if the backend is a GPU.
    pub(super) fn in_host_memory(location: &Location, bytes: usize) -> Result<Self> {
        let pages = Pages::huge(bytes + SCRATCH_BYTES)?;
        let backing = match location.device() {
            None => Backing::Host(pages),
            Some(device) => Backing::Pinned(PinnedMemory::of(device, pages)?),
        };
        Ok(Self { bytes, backing })
    }

    pub(super) fn on_gpu(device: &Device, bytes: usize) -> Result<Self> {
        let (at, types) = (MemLocation::Device(device.ordinal()), HandleTypes::default());
        let total = (bytes + SCRATCH_BYTES).next_multiple_of(device.granularity(at, types)?);
        let (range, mapping) = (AddressRange::reserve(device, total)?, Mutex::default());
        let backing = Backing::Gpu { mapping, range, bytes: total, device: device.clone() };
        let region = Self { bytes, backing };
        region.resume().map(|()| region)
    }

    /// Gives back GPU memory, and keeps its addresses. No engine may have it registered.
    pub(super) fn suspend(&self) {
        if let Backing::Gpu { mapping, .. } = &self.backing {
            *lock(mapping) = None;
        }
    }

    /// Maps new GPU memory, if the region has only addresses.
    pub(super) fn resume(&self) -> Result<()> {
        let Backing::Gpu { mapping, range, bytes, device } = &self.backing else { return Ok(()) };
        let (mut mapping, at) = (lock(mapping), MemLocation::Device(device.ordinal()));
        if mapping.is_none() {
            let physical = Physical::create(device, at, HandleTypes::default(), *bytes)?;
            let mapped = Mapping::new(&physical, range.address(), *bytes)?;
            device.set_access(range.address(), *bytes, at, Access::ReadWrite)?;
            *mapping = Some(mapped);
        }
        Ok(())
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        matches!(self.backing, Backing::Gpu { .. })
    }

    pub(super) fn backend_address(&self) -> u64 {
        match &self.backing {
            Backing::Pinned(pages) => pages.device_address(),
            _ => self.for_engine().address,
        }
    }

    pub(super) fn for_engine(&self) -> engine::Region<'_> {
        let on_host =
            |address| engine::Region { address, bytes: self.bytes + SCRATCH_BYTES, device: None };
        match &self.backing {
            Backing::Host(pages) => on_host(pages.address as u64),
            Backing::Pinned(pages) => on_host(pages.host_ptr() as u64),
            Backing::Gpu { range, bytes, device, .. } => {
                engine::Region { address: range.address(), bytes: *bytes, device: Some(device) }
            }
        }
    }

    /// Zeroes the leading bytes, and puts this rank's proof where its peers will find it in theirs.
    ///
    /// # Safety
    /// Neither a call nor a peer may be using the region.
    pub(super) unsafe fn prepare(&self, rank: usize, proof: &[u8; PROOF_BYTES]) -> Result<()> {
        let (location, start) = self.place();
        // SAFETY: both ranges lie in the region, which the caller has to itself.
        unsafe {
            location.write(start, &[0; ZEROED_BYTES][..self.bytes.min(ZEROED_BYTES)])?;
            location.write(start + self.proof_offset(rank) as u64, proof)
        }
    }

    pub(super) fn proof_offset(&self, rank: usize) -> usize {
        self.bytes + rank * PROOF_BYTES
    }

    /// # Safety
    /// The proofs that will be looked at must have arrived.
    pub(super) unsafe fn read_proofs(&self) -> Result<Vec<[u8; PROOF_BYTES]>> {
        let (location, start) = self.place();
        let mut proofs = vec![[0; PROOF_BYTES]; MAX_RANKS as usize];
        // SAFETY: they lie in the scratch memory, and nothing writes them again.
        unsafe { location.read(start + self.bytes as u64, proofs.as_flattened_mut()) }?;
        Ok(proofs)
    }

    fn place(&self) -> (Location, u64) {
        let engine::Region { address, device, .. } = self.for_engine();
        (device.cloned().map_or(Location::Host, Location::Cuda), address)
    }
}
