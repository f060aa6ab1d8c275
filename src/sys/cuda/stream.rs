//! Streams, events, pinned memory and stream-ordered work.

use std::num::NonZeroUsize;
use std::process;

use nix::errno::Errno;
use nix::libc::{MADV_DONTFORK, MADV_HUGEPAGE, madvise, munmap};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

use super::api::Object;
use super::owned::Owned;
use super::{Device, RawStream, status};
use crate::{Error, Result};

/// A stream that does not synchronise with the default stream.
pub(crate) struct OwnedStream(Owned<usize>);

impl OwnedStream {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Self::with_priority(device, 0)
    }

    /// Its blocks start before those that wait in streams of the default priority.
    pub(crate) fn urgent(device: &Device) -> Result<Self> {
        // The driver clamps this to its highest priority.
        Self::with_priority(device, i32::MIN)
    }

    fn with_priority(device: &Device, priority: i32) -> Result<Self> {
        Owned::new(device, Object::Stream, |driver| driver.create_stream(priority)).map(Self)
    }

    pub(crate) fn raw(&self) -> RawStream {
        RawStream(self.0.raw)
    }
}

/// An event for ordering streams. It keeps no time.
pub(crate) struct Event(Owned<usize>);

impl Event {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Owned::new(device, Object::Event, |driver| driver.create_event()).map(Self)
    }

    pub(crate) fn record(&self, stream: RawStream) -> Result<()> {
        self.0.device.call(|driver| driver.record_event(self.0.raw, stream))
    }

    /// Makes later work on `stream` wait for the last recording.
    pub(crate) fn make_wait(&self, stream: RawStream) -> Result<()> {
        self.0.device.call(|driver| driver.wait_event(self.0.raw, stream))
    }
}

/// Zeroed host memory that kernels can read and write.
///
/// The pages are this process's own and only registered with the driver, so that they stay readable
/// after a device reset or the driver's exit handler.
pub(crate) struct PinnedMemory {
    // First, so that the pages are unregistered before they are unmapped.
    _registration: Owned<u64>,
    pages: Pages,
    device_address: u64,
}

/// Zeroed host memory that a device can keep using after a `fork`, which copies none of it away.
pub(crate) struct Pages {
    pub(crate) address: usize,
    bytes: NonZeroUsize,
    /// The only process that has the mapping, unless its children do too.
    sole_owner: Option<u32>,
}

impl Pages {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        Self::map(bytes, MapFlags::MAP_SHARED)
    }

    /// Huge pages if the system has them, which are faster to pin and to copy. It gives those only
    /// to a private mapping, so this one is kept from forked children.
    pub(crate) fn huge(bytes: usize) -> Result<Self> {
        let mut pages = Self::map(bytes, MapFlags::MAP_PRIVATE)?;
        // SAFETY: neither advice changes the contents.
        let advise =
            |advice| unsafe { madvise(pages.address as *mut _, pages.bytes.get(), advice) };
        Errno::result(advise(MADV_DONTFORK)).map_err(Error::os("mapping host memory"))?;
        advise(MADV_HUGEPAGE);
        pages.sole_owner = Some(process::id());
        Ok(pages)
    }

    fn map(bytes: usize, flags: MapFlags) -> Result<Self> {
        let bytes = NonZeroUsize::new(bytes).unwrap_or(NonZeroUsize::MIN);
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel picks an unused address.
        let mapped = unsafe { mmap_anonymous(None, bytes, access, flags) };
        let address = mapped.map_err(Error::os("mapping host memory"))?.as_ptr() as usize;
        Ok(Self { address, bytes, sole_owner: None })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.sole_owner.is_none_or(|owner| owner == process::id()) {
            // SAFETY: this is the mapping's only owner.
            unsafe { munmap(self.address as *mut _, self.bytes.get()) };
        }
    }
}

impl PinnedMemory {
    pub(crate) fn new(device: &Device, bytes: usize) -> Result<Self> {
        Self::of(device, Pages::new(bytes)?)
    }

    pub(crate) fn of(device: &Device, pages: Pages) -> Result<Self> {
        let address = pages.address as u64;
        let registration = Owned::new(device, Object::Pinned, |driver| {
            // SAFETY: the pages outlive the registration.
            unsafe { driver.pin(address, pages.bytes.get()) }.map(|()| address)
        })?;
        let device_address = device.call(|driver| driver.pinned_device_address(address))?;
        Ok(Self { _registration: registration, pages, device_address })
    }

    pub(crate) fn host_ptr(&self) -> *mut u8 {
        self.pages.address as *mut u8
    }

    pub(crate) fn device_address(&self) -> u64 {
        self.device_address
    }
}

impl Device {
    pub(crate) fn synchronize_stream(&self, stream: RawStream) -> Result<()> {
        self.call(|driver| driver.synchronize_stream(stream))
    }

    pub(crate) fn is_stream_idle(&self, stream: RawStream) -> Result<bool> {
        self.call(|driver| driver.is_stream_idle(stream))
    }

    /// Destructors ask this before they use a stream, which a reset of the device leaves dangling.
    pub(crate) fn is_capturing(&self, stream: RawStream) -> Result<bool> {
        if self.context_is_gone() {
            return Err(Error::Driver {
                call: "using a stream",
                code: status::CONTEXT_IS_DESTROYED,
            });
        }
        self.call(|driver| driver.is_capturing(stream))
    }

    /// Allocates from the device's current pool, in stream order.
    pub(crate) fn alloc_async(&self, stream: RawStream, bytes: usize) -> Result<u64> {
        self.call(|driver| driver.alloc_async(stream, bytes))
    }

    /// # Safety
    /// `address` must come from [`Self::alloc_async`], and no later work may use it.
    pub(crate) unsafe fn free_async(&self, stream: RawStream, address: u64) -> Result<()> {
        // SAFETY: the driver call has the same requirements as this function.
        self.call(|driver| unsafe { driver.free_async(stream, address) })
    }

    /// # Safety
    /// Both ranges, on host or device, must stay valid until the copy has run.
    pub(crate) unsafe fn copy_async(
        &self,
        stream: RawStream,
        to: u64,
        from: u64,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the driver call has the same requirements as this function.
        self.call(|driver| unsafe { driver.copy_async(stream, to, from, bytes) })
    }

    /// # Safety
    /// The range must stay valid until the fill has run.
    pub(crate) unsafe fn fill_async(
        &self,
        stream: RawStream,
        address: u64,
        byte: u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: the driver call has the same requirements as this function.
        self.call(|driver| unsafe { driver.fill_async(stream, address, byte, bytes) })
    }
}
