//! Runs calls and copies on the GPU or on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::CudaStream;

use crate::api::config::Config;
use crate::api::tensor::Storage;
use crate::backend::cuda::{Cuda, SmRequest};
use crate::backend::host::{self, Host, Link};
use crate::error::Result;
use crate::kernel_args;
use crate::memory::Location;
use crate::network::Port;
use crate::protocol::interrupt::Interrupt;
use crate::protocol::mailboxes::Mailboxes;
use crate::protocol::status::StatusBuffer;
use crate::sys::cuda::RawStream;

pub(crate) enum Executor {
    Cuda(Box<Cuda>),
    Host(Host),
}

impl Executor {
    pub(crate) fn new(
        location: &Location,
        config: &Config,
        budgets_on_device: &[SmRequest],
    ) -> Result<Self> {
        Ok(match location {
            Location::Cuda(device) => {
                Self::Cuda(Box::new(Cuda::new(device, config, budgets_on_device)?))
            }
            Location::Host => Self::Host(Host::new()?),
        })
    }

    /// Runs or enqueues a call, which reports its failures to `status`.
    ///
    /// # Safety
    /// Until the call has run, its window and plan must be this buffer's, and each of the addresses
    /// below must be 0 or name so much of the backend's memory. Nothing else may write that memory,
    /// or read what the call writes. `T` is `header.tokens`, and `R` is `header.capacity_rows`.
    ///
    /// | Field | Size | Route | Dispatch | Combine | Backward | Weights |
    /// |---|---|---|---|---|---|---|
    /// | `ids` | `T * topk` ids | read | read, if it routes | read | | |
    /// | `weights` | `T * topk` f32 | read | read, if it routes | read | written | written |
    /// | `tokens` | `T * token_bytes` | | read | written | read | |
    /// | `token_scales` | `T` rows of scales | | read | | | |
    /// | `global_scale` | one f32 | | read | | | |
    /// | `row_counters` | a u32 for each block of `R` rows | | | read, while it is raised | | |
    /// | `biases` | `T * token_bytes` each | | | read | | |
    /// | `rows` | `R` rows | | written | read | written | read, as f32 values |
    /// | `row_scales` | `R` rows of scales | | written | | | |
    /// | `forward_rows` | `R` rows | | | | read | |
    /// | `host_counts` | one `HostCounts`, pinned | written | | | | |
    /// | `nan_outputs` | as given | | | written | written | written |
    ///
    /// A symmetric offset in the header must name the same tensor as its address. A step of a call on
    /// replicas has only `nan_outputs`, and the addresses that `csrc/replica_args.h` describes.
    pub(crate) unsafe fn run(
        &mut self,
        call: &kernel_args::Call,
        status: &StatusBuffer,
    ) -> Result<()> {
        match self {
            // SAFETY: passed on.
            Self::Cuda(cuda) => unsafe { cuda.run(call, status) },
            Self::Host(host) => {
                host.check_process()?;
                // SAFETY: passed on, and the backend's memory is the host's.
                unsafe { host.run(call, status) };
                Ok(())
            }
        }
    }

    /// Connects the backend to a proxy. Kernels need only the addresses that each call brings.
    pub(crate) fn attach(&mut self, port: Port, mailboxes: Mailboxes) {
        if let Self::Host(host) = self {
            host.link = Some(Box::new(Link { port, mailboxes }));
        }
    }

    /// Tells a rank of another domain, in the order of the calls, that this one has masked it.
    ///
    /// # Safety
    /// `call` must have this buffer's `window`, `internode` and `proxy`.
    pub(crate) unsafe fn tell_masked(
        &mut self,
        call: &kernel_args::Call,
        rank: usize,
    ) -> Result<()> {
        match self {
            // SAFETY: passed on.
            Self::Cuda(cuda) => unsafe { cuda.tell_masked(call, rank) },
            Self::Host(host) => {
                host.link.iter().for_each(|link| link.notify(rank, kernel_args::COUNTER_MASKED));
                Ok(())
            }
        }
    }

    /// Lets `interrupt` end later waits.
    pub(crate) fn set_interrupt(&mut self, interrupt: Interrupt) {
        match self {
            Self::Cuda(cuda) => cuda.set_interrupt(interrupt),
            Self::Host(host) => host.interrupt = Some(interrupt),
        }
    }

    pub(crate) fn alloc(&mut self, bytes: usize) -> Result<(u64, Storage)> {
        match self {
            Self::Cuda(cuda) => cuda.queue.alloc(bytes),
            Self::Host(_) => host::alloc(bytes),
        }
    }

    /// # Safety
    /// The range must be the backend's memory, writable until the stream gets there.
    pub(crate) unsafe fn zero(&mut self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe { self.fill(address, 0, bytes) }
    }

    /// # Safety
    /// As for [`zero`](Self::zero).
    pub(crate) unsafe fn fill(&mut self, address: u64, byte: u8, bytes: usize) -> Result<()> {
        match self {
            // SAFETY: the caller's contract.
            Self::Cuda(cuda) => unsafe { cuda.queue.fill(address, byte, bytes) },
            Self::Host(_) => {
                // SAFETY: the caller's contract.
                unsafe { std::ptr::write_bytes(address as *mut u8, byte, bytes) };
                Ok(())
            }
        }
    }

    /// Sets the bit that tells a rank that it is masked.
    ///
    /// # Safety
    /// `entered_epoch` must be that word of a mapped window.
    pub(crate) unsafe fn set_masked_bit(&mut self, entered_epoch: u64) -> Result<()> {
        let (byte, bit) = (kernel_args::MASKED_SHIFT / 8, kernel_args::MASKED_SHIFT % 8);
        match self {
            // SAFETY: the caller's contract. No epoch reaches into that byte.
            Self::Cuda(cuda) => unsafe {
                cuda.queue.fill(entered_epoch + u64::from(byte), 1 << bit, 1)
            },
            Self::Host(_) => {
                // SAFETY: the caller's contract, and all ranks use the word atomically.
                let word = unsafe { AtomicU64::from_ptr(entered_epoch as *mut u64) };
                word.fetch_or(1 << kernel_args::MASKED_SHIFT, Ordering::Relaxed);
                Ok(())
            }
        }
    }

    /// # Safety
    /// The ranges must be disjoint, and valid until the stream gets there.
    pub(crate) unsafe fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        match self {
            _ if bytes == 0 => Ok(()),
            // SAFETY: the caller's contract.
            Self::Cuda(cuda) => unsafe { cuda.queue.copy(to, from, bytes) },
            Self::Host(_) => {
                // SAFETY: the caller's contract.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
                Ok(())
            }
        }
    }

    /// Copies after all earlier calls, and waits for it.
    ///
    /// # Safety
    /// The ranges must be disjoint and valid.
    pub(crate) unsafe fn copy_now(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // A copy of pageable memory that queued behind a waiting kernel could hold up the
        // driver calls of the very thread that the kernel waits for.
        self.drain()?;
        // SAFETY: the caller's contract, and the wait below.
        unsafe { self.copy(to, from, bytes) }?;
        // No interrupt may end this wait, since the caller's memory is in use until it does.
        match self {
            Self::Cuda(cuda) => cuda.queue.drain(),
            Self::Host(_) => Ok(()),
        }
    }

    /// Waits for all earlier calls, unless the caller interrupts.
    pub(crate) fn drain(&mut self) -> Result<()> {
        match self {
            Self::Cuda(cuda) => cuda.drain(),
            Self::Host(_) => Ok(()),
        }
    }

    /// As [`drain`](Self::drain), but ends as soon as `is_done` holds.
    pub(crate) fn wait_until(&mut self, is_done: impl Fn() -> bool) -> Result<()> {
        match self {
            Self::Cuda(cuda) => cuda.wait_until(is_done),
            Self::Host(_) => Ok(()),
        }
    }

    pub(crate) fn is_capturing(&self) -> Result<bool> {
        match self {
            Self::Cuda(cuda) => cuda.queue.is_capturing(),
            Self::Host(_) => Ok(false),
        }
    }

    pub(crate) fn stream(&self) -> Option<RawStream> {
        match self {
            Self::Cuda(cuda) => Some(cuda.queue.stream()),
            Self::Host(_) => None,
        }
    }

    pub(crate) fn stream_owner(&self) -> Option<Arc<CudaStream>> {
        match self {
            Self::Cuda(cuda) => cuda.queue.stream_owner(),
            Self::Host(_) => None,
        }
    }

    /// Makes later work on `stream` wait for the calls so far.
    pub(crate) fn precede(&self, stream: Option<&CudaStream>) -> Result<()> {
        match (self, stream) {
            (Self::Cuda(cuda), Some(stream)) => cuda.queue.precede(stream.into()),
            _ => Ok(()),
        }
    }

    pub(crate) fn set_stream(
        &mut self,
        stream: RawStream,
        owner: Option<Arc<CudaStream>>,
    ) -> Result<()> {
        match self {
            Self::Cuda(cuda) => cuda.queue.set_stream(stream, owner),
            Self::Host(_) => Ok(()),
        }
    }
}
