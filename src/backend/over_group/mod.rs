//! Calls across NVLink domains whose rows travel over the caller's group. The host drives them.
//!
//! A plan is the same as in one domain. To move rows, a source rank packs each token once for every
//! domain that it names, and sends it to one rank there, its forwarder. The forwarders then make an
//! ordinary call within their domain, on a plan that already holds the final rows. Combine goes the
//! other way.

mod context;
mod domains;
mod memory;
mod plans;
mod replicas;
mod route;
mod rows;
mod traffic;
mod wire;

use std::time::{Duration, Instant};

use self::memory::{LocalWindow, Scratch, Staging, download};
use self::wire::Wire;
use crate::api::config::Config;
use crate::api::counters::Counters;
use crate::backend::executor::Executor;
use crate::error::{Error, Result};
use crate::group::Transport;
use crate::kernel_args::{self, Operation};
use crate::memory::Location;
use crate::protocol::call_header::{Action, HeaderCheck, Membership};
use crate::protocol::domains::Domains;
use crate::protocol::status::StatusBuffer;

/// After a timeout, how long live ranks have to show that they are. Some first spend the kernels'
/// own grace period within their domain.
const GRACE: Duration = Duration::from_millis(500);

/// Why a call ends early.
enum Stop {
    /// These ranks were waited for in vain, though they may only have been waiting themselves.
    Lost(Vec<usize>),
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

type Outcome<T = ()> = std::result::Result<T, Stop>;

/// What the ranks exchange at the start of a call.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Opening {
    header: kernel_args::CallHeader,
    last_wait_ns: u128,
}

pub(crate) struct OverGroup {
    domains: Domains,
    wire: Wire,
    staging: Staging,
    local_window: LocalWindow,
    /// The plans of one call's chunks.
    scratch: Scratch,
    /// For the calls within the domain, whose ranks have other numbers.
    status: StatusBuffer,
    calls: u64,
    counters: Counters,
    /// How long the last exchange of headers took.
    last_wait: Duration,
}

impl OverGroup {
    pub(crate) fn new(
        transport: Box<dyn Transport>,
        domains: Domains,
        config: &Config,
        location: &Location,
        executor: &mut Executor,
    ) -> Result<Self> {
        let transport = context::bind(transport, location);
        Ok(Self {
            staging: Staging::new(
                &domains,
                config,
                location,
                transport.reaches_gpu_memory(),
                executor,
            )?,
            wire: Wire::new(transport, domains.rank, domains.ranks(), config.timeout),
            counters: Counters {
                waited_by_peer: vec![Duration::ZERO; domains.ranks()],
                rows_by_expert: vec![0; kernel_args::MAX_EXPERTS as usize],
                ..Counters::default()
            },
            domains,
            local_window: LocalWindow::new(executor)?,
            scratch: Scratch::default(),
            status: StatusBuffer::new(location)?,
            calls: kernel_args::CALLS_AT_START,
            last_wait: Duration::ZERO,
        })
    }

    pub(crate) fn counters(&self) -> &Counters {
        &self.counters
    }

    pub(crate) fn close(&mut self) -> Result<()> {
        self.wire.close()
    }

    /// Runs a call to its end. It reports to `status` as [`Executor::run`] does.
    ///
    /// # Safety
    /// As for [`Executor::run`].
    pub(crate) unsafe fn run(
        &mut self,
        executor: &mut Executor,
        call: &kernel_args::Call,
        status: &StatusBuffer,
    ) -> Result<()> {
        refuse_capture(executor)?;
        // A dispatch follows its route at once, even if that has failed.
        if status.is_poisoned() {
            return Ok(());
        }
        self.calls += 1;
        let membership = Membership::new(0, self.domains.ranks(), |_| false);
        let mut check = HeaderCheck::new(call, status, self.calls, membership);
        // SAFETY: passed on.
        let result = match unsafe { self.try_run(executor, &mut check) } {
            Ok(Action::Proceed) => return Ok(()),
            Ok(Action::Skip | Action::Poisoned) => Ok(()),
            // A transport refuses its first message, if any: the call has not begun.
            Err(Stop::Failed(refusal @ Error::Invalid { .. })) if check.headers.is_empty() => {
                self.calls -= 1;
                return Err(refusal);
            }
            Err(stop) => self.abandon(stop, &check, status),
        };
        for output in call.nan_outputs.iter().filter(|output| output.bytes > 0) {
            // SAFETY: the call may write it. All ones is a NaN in every float type.
            unsafe { executor.fill(output.address, !0, output.bytes as usize) }?;
        }
        result
    }

    /// Poisons the buffer after a call that stopped midway.
    fn abandon(
        &mut self,
        stop: Stop,
        check: &HeaderCheck<'_>,
        status: &StatusBuffer,
    ) -> Result<()> {
        self.staging.abandon();
        match stop {
            Stop::Failed(Error::Interrupted) => status.set_interrupted(true),
            Stop::Lost(_) if status.is_interrupted() => {}
            Stop::Lost(awaited) => match self.wire.find_missing_ranks(GRACE) {
                Ok(silent) => {
                    let mid_call = !check.headers.is_empty();
                    check.report_timeout(&self.domains.missing(awaited, silent, mid_call));
                }
                Err(_interrupted) => status.set_interrupted(true),
            },
            Stop::Failed(error) => {
                // The others will miss this rank.
                check.report_timeout(&[self.domains.rank]);
                return Err(error);
            }
        }
        if status.is_interrupted() { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn try_run(
        &mut self,
        executor: &mut Executor,
        check: &mut HeaderCheck<'_>,
    ) -> Outcome<Action> {
        let body = match check.call.operation {
            // SAFETY: passed on.
            Operation::Route => return unsafe { self.route(executor, check) },
            Operation::Dispatch => Self::dispatch,
            Operation::Combine => Self::combine,
            Operation::CombineBackward => Self::combine_backward,
            Operation::CombineWeights => Self::combine_weights,
        };
        let call = check.call;
        // SAFETY: every plan has a summary.
        let summary = unsafe { download(executor, call.plan.summary, 1) }?[0];
        let action = self.exchange_headers(check, check.planned_header(&summary))?;
        if action == Action::Proceed {
            let longest = check.headers.iter().map(|theirs| theirs.tokens).max().unwrap_or(0);
            // SAFETY: all ranks have agreed to the call, and found their plans routed.
            unsafe {
                let mut plan = plans::Routed::download(executor, call, summary)?;
                body(self, executor, call, &mut plan, longest)?;
            }
        }
        Ok(action)
    }

    /// Exchanges headers, and says what the call does next.
    fn exchange_headers(
        &mut self,
        check: &mut HeaderCheck<'_>,
        header: kernel_args::CallHeader,
    ) -> Outcome<Action> {
        let start = Instant::now();
        let own = Opening { header, last_wait_ns: self.last_wait.as_nanos() };
        let all = self.wire.all_gather(&[own])?;
        // The ranks leave an exchange together, so one that waited less came that much later.
        for (waited, theirs) in self.counters.waited_by_peer.iter_mut().zip(&all) {
            let later = own.last_wait_ns.saturating_sub(theirs.last_wait_ns);
            *waited += Duration::from_nanos(later as u64);
        }
        self.last_wait = start.elapsed();
        check.headers = all.iter().map(|theirs| theirs.header).collect();
        Ok(check.action())
    }

    /// Waits for the calls within the domain.
    fn drain(&mut self, executor: &mut Executor) -> Outcome {
        executor.drain()?;
        let Some(report) = self.status.read(kernel_args::SEVERITY_FATAL) else { return Ok(()) };
        let members = self.domains.own();
        Err(Stop::Lost(
            report.missing().filter_map(|member| members.get(member).copied()).collect(),
        ))
    }
}

fn refuse_capture(executor: &Executor) -> Result<()> {
    if executor.is_capturing()? {
        return Err(Error::invalid(
            "the group carries this buffer's rows between NVLink domains, so the host drives each \
                 call and no graph can capture it",
            "make it outside the graph, or use the network libfabric or verbs",
        ));
    }
    Ok(())
}
