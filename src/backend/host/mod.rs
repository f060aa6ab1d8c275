//! The operations on CPU shared memory, bit for bit as the kernels of the same names do them.
//!
//! Rayon moves the rows. Only the calling thread waits for peers: ranks that are threads share
//! one pool, which a waiting job could starve.

mod codec;
mod combine;
mod comm;
mod dispatch;
mod internode;
mod pool;
mod producer;
mod quantize;
mod replicas;
mod route;
mod tensors;
mod weights;
mod window;

use std::process;
use std::sync::Arc;

use rayon::ThreadPool;

use self::comm::Comm;
pub(super) use self::internode::Link;
use self::tensors::Tensors;
use crate::api::tensor::{Storage, stored};
use crate::error::{Error, Result};
use crate::kernel_args::{self, Call, Operation, ReplicaStep};
use crate::protocol::interrupt::Interrupt;
use crate::protocol::layout::LINE;
use crate::protocol::routing::Router;
use crate::protocol::span::Span;
use crate::protocol::status::StatusBuffer;

pub(crate) struct Host {
    pool: Arc<ThreadPool>,
    process_id: u32,
    pub(super) interrupt: Option<Interrupt>,
    /// Present if calls reach other NVLink domains through a proxy.
    pub(super) link: Option<Box<Link>>,
}

impl Host {
    pub(super) fn new() -> Result<Self> {
        let pool = pool::of_this_process()?;
        Ok(Self { pool, process_id: process::id(), interrupt: None, link: None })
    }

    /// A forked child shares the window, so its calls would pass for the parent's.
    pub(super) fn check_process(&self) -> Result<()> {
        if self.process_id == process::id() {
            return Ok(());
        }
        Err(Error::invalid(
            "the buffer belongs to the process that this one was forked from",
            "call it there, or create a new buffer here",
        ))
    }

    /// # Safety
    /// As for [`Executor::run`](super::executor::Executor::run), with all addresses in host memory.
    pub(super) unsafe fn run(&self, call: &Call, status: &StatusBuffer) {
        // There are no launches to save and no SMs to free, so the send phase does everything.
        if call.is_low_latency() && call.phases & kernel_args::PHASE_SEND == 0 {
            return;
        }
        // SAFETY: the caller vouches for every address that the table of `Executor::run` lists.
        let (tensors, router) = unsafe { (Tensors::new(call), Router::new(call)) };
        let comm = || Comm::new(call, &tensors, status, &self.pool, self.interrupt.as_ref());
        if call.replicas.step != ReplicaStep::None {
            // SAFETY: passed on.
            return unsafe { replicas::run(&comm()) };
        }
        if !tensors.row_counters.is_empty() {
            producer::await_rows(&tensors, status, self.interrupt.as_ref());
        }
        if let Some(link) = &self.link {
            // SAFETY: a call's region is that of the proxy, which the link keeps alive.
            let region = unsafe { Span::new(call.proxy.region, link.mailboxes.region_bytes) };
            return internode::run(self, link, region, &tensors, &router, status);
        }
        if call.masks_missing != 0 && call.is_low_latency() {
            comm().mask_missing_ranks();
        }
        let succeeded = match call.operation {
            Operation::Route => return route::route(comm(), &router),
            Operation::Dispatch => {
                if call.routes() {
                    route::route(comm(), &router);
                }
                comm().run_between_barriers(dispatch::dispatch)
            }
            Operation::Combine => comm().run_between_barriers(combine::combine),
            Operation::CombineBackward => comm().run_between_barriers(dispatch::dispatch),
            Operation::CombineWeights => comm().run_between_barriers(weights::send),
        };
        if !succeeded {
            tensors.fill_outputs_with_nan();
        } else if matches!(call.operation, Operation::CombineBackward | Operation::CombineWeights) {
            weights::collect(&comm());
        }
    }
}

/// Zeroed memory that starts on a cache line.
pub(crate) fn alloc(bytes: usize) -> Result<(u64, Storage)> {
    let mut memory = bytemuck::try_zeroed_vec::<u8>(bytes + LINE).map_err(|()| {
        Error::invalid(format!("the host cannot allocate {bytes} bytes"), "use a smaller shape")
    })?;
    Ok(((memory.as_mut_ptr() as usize).next_multiple_of(LINE) as u64, stored(memory)))
}
