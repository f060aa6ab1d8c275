//! The host memory in which a backend reports failures, and learns of an interrupt.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::api::tensor::{Storage, stored};
use crate::error::Result;
use crate::kernel_args::{self, Report, Severity};
use crate::memory::Location;
use crate::sys::cuda::PinnedMemory;

/// Pinned on a GPU, so that looking costs no driver call. Clones share the memory.
///
/// A report belongs to the backend while `is_written` is 0, and to the host otherwise.
#[derive(Clone)]
pub(crate) struct StatusBuffer(Arc<Memory>);

struct Memory {
    host_address: usize,
    backend_address: u64,
    _storage: Storage,
}

#[derive(Default)]
#[repr(C)]
struct Status {
    reports: [UnsafeCell<Report>; kernel_args::SEVERITIES as usize],
    interrupted: AtomicU64,
}

// SAFETY: `is_written` hands a report from one thread to another, and the rest is atomic.
unsafe impl Sync for Status {}

impl StatusBuffer {
    pub(crate) fn new(location: &Location) -> Result<Self> {
        let (host_address, backend_address, storage) = match location {
            Location::Cuda(device) => {
                let pinned = PinnedMemory::new(device, size_of::<Status>())?;
                (pinned.host_ptr() as usize, pinned.device_address(), stored(pinned))
            }
            Location::Host => {
                let status = Arc::new(Status::default());
                let address = Arc::as_ptr(&status) as usize;
                (address, address as u64, stored(status))
            }
        };
        Ok(Self(Arc::new(Memory { host_address, backend_address, _storage: storage })))
    }

    /// For `Call::reports`.
    pub(crate) fn reports_address(&self) -> u64 {
        self.0.backend_address + offset_of!(Status, reports) as u64
    }

    /// For `Call::interrupted`.
    pub(crate) fn interrupted_address(&self) -> u64 {
        self.0.backend_address + offset_of!(Status, interrupted) as u64
    }

    /// Writes a report as a kernel would, so not while one runs. An uncollected report of the same
    /// severity is kept instead.
    pub(crate) fn write(&self, report: Report) {
        let severity = report.fault.severity();
        if self.read(severity).is_some() {
            return;
        }
        let to = self.report(severity);
        // SAFETY: the report belongs to the backend, and this leaves its atomic words alone.
        unsafe {
            ((*to).epoch, (*to).fault) = (report.epoch, report.fault);
            ((*to).operation, (*to).rank) = (report.operation, report.rank);
            ((*to).replica_call, (*to).details) = (report.replica_call, report.details);
        }
        self.is_written(severity).store(1, Release);
    }

    /// The uncollected report of that severity.
    pub(crate) fn read(&self, severity: Severity) -> Option<Report> {
        let from = self.report(severity);
        // SAFETY: the report now belongs to the host, but for `is_replayed`, which is atomic.
        (self.is_written(severity).load(Acquire) != 0).then(|| unsafe {
            Report {
                is_replayed: AtomicU64::from_ptr(&raw mut (*from).is_replayed).load(Relaxed),
                epoch: (*from).epoch,
                fault: (*from).fault,
                operation: (*from).operation,
                rank: (*from).rank,
                replica_call: (*from).replica_call,
                details: (*from).details,
                ..Report::default()
            }
        })
    }

    /// Gives that report's memory back to the backend.
    pub(crate) fn clear(&self, severity: Severity) {
        self.is_written(severity).store(0, Release);
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.is_interrupted() || self.is_written(kernel_args::SEVERITY_FATAL).load(Acquire) != 0
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        self.status().interrupted.load(Relaxed) != 0
    }

    /// While this is set, every long wait of the backend ends as if it had timed out.
    pub(crate) fn set_interrupted(&self, interrupted: bool) {
        self.status().interrupted.store(interrupted.into(), Relaxed);
    }

    fn is_written(&self, severity: Severity) -> &AtomicU64 {
        // SAFETY: the word lives as long as `self`, and all its users access it atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.report(severity)).is_written) }
    }

    fn report(&self, severity: Severity) -> *mut Report {
        self.status().reports[severity as usize].get()
    }

    fn status(&self) -> &Status {
        // SAFETY: the storage holds a `Status`, for which zeros are valid and all is in cells.
        unsafe { &*(self.0.host_address as *const Status) }
    }
}
