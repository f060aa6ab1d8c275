//! Chooses a call's protocol, and keeps the phases of split calls in a safe order.

use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Buffer;
use super::calls::set_routing;
use super::carrier::Carrier;
use super::profiler::Range;
use crate::api::arguments::{Input, Output, Routing};
use crate::api::config::{Backend, Mode};
use crate::api::plan::Plan;
use crate::api::tracking::SliceUses;
use crate::error::{Error, Result};
use crate::kernel_args::{self, Operation};

pub(super) const SEND: kernel_args::Phase = kernel_args::PHASE_SEND;
pub(super) const SEND_RECV: kernel_args::Phase = kernel_args::PHASE_SEND | kernel_args::PHASE_RECV;
const PENDING: usize = kernel_args::LL_MAX_PENDING as usize;

/// A call whose rows are on their way. Its outputs are ready after [`Buffer::finish`].
///
/// In the [low-latency protocol](crate::Mode::Latency) on a GPU, the send phase waits for nobody and
/// no SM is held between the phases. Elsewhere the send phase does all the work. Across NVLink domains, a
/// combine's send phase also makes the sums for other domains, and so waits for all ranks to begin it.
///
/// At most two split calls may be in flight: finish call n before you start call n + 2. Finish all of
/// them before a call of the throughput protocol.
///
/// A call whose `Pending` is dropped stays unfinished until the ranks [regroup](Buffer::regroup).
#[derive(Debug)]
#[must_use = "the call must be finished"]
pub struct Pending<'a> {
    buffer: u64,
    generation: u32,
    /// Its index among the buffer's unfinished calls, unless the send phase did all the work.
    index: Option<usize>,
    /// Slices of this stream may be among the call's tensors.
    stream: Option<Arc<CudaStream>>,
    uses: SliceUses<'a>,
    tensors: PhantomData<&'a mut [u8]>,
}

/// Which of the last calls of the low-latency protocol are unfinished.
#[derive(Default)]
pub(super) struct SplitCalls {
    /// The receive phase of each.
    unfinished: [Option<kernel_args::Call>; PENDING],
    next: usize,
    /// Changes when the ranks regroup, which abandons all unfinished calls.
    generation: u32,
}

impl SplitCalls {
    pub(super) fn abandon(&mut self) {
        *self = Self { generation: self.generation.wrapping_add(1), ..Self::default() };
    }

    pub(super) fn are_all_finished(&self) -> bool {
        self.unfinished.iter().all(Option::is_none)
    }

    /// What must be launched before `call` across domains. Ranks may finish their calls in different
    /// orders, so a rank that waits in one must not hold back the rows of the dispatch before it,
    /// which it forwards for others.
    fn forward_before(&self, call: &kernel_args::Call) -> Option<kernel_args::Call> {
        const { assert!(PENDING == 2) };
        let (own, is_finish) = (call.pending as usize, call.phases == kernel_args::PHASE_RECV);
        let is_latest = !is_finish || own != self.next;
        let waits_for_openings = match call.operation {
            Operation::Dispatch => call.phases != SEND,
            Operation::Combine => !is_finish,
            Operation::Route | Operation::CombineBackward | Operation::CombineWeights => false,
        };
        let earlier = self.unfinished[1 - own].as_ref()?;
        (is_latest && waits_for_openings && earlier.operation == Operation::Dispatch)
            .then_some(kernel_args::Call { phases: kernel_args::PHASE_FORWARD, ..*earlier })
    }
}

impl Buffer {
    /// The receive phase of a split call.
    pub fn finish(&mut self, pending: Pending<'_>) -> Result<()> {
        let _range = Range::new(c"ferro_ep::finish");
        if pending.buffer != self.id {
            return Err(Error::invalid(
                "the call was started on another buffer",
                "regroup that buffer to abandon it, and finish each call where it started",
            ));
        }
        if pending.generation != self.split_calls.generation {
            return Err(Error::invalid(
                "the ranks have regrouped since the call was started",
                "start it again",
            ));
        }
        self.check_not_poisoned()?;
        if let Some(call) = pending.index.and_then(|index| self.split_calls.unfinished[index]) {
            // SAFETY: `pending` still borrows the checked views that the call was built from.
            unsafe { self.launch(&call) }?;
            self.split_calls.unfinished[call.pending as usize] = None;
            pending.uses.record_after(|| self.executor.precede(pending.stream.as_deref()))?;
        }
        self.settle()
    }

    pub(super) fn pending<'a>(
        &self,
        index: Option<usize>,
        uses: SliceUses<'a>,
    ) -> Result<Pending<'a>> {
        self.check_not_poisoned()?;
        Ok(Pending {
            buffer: self.id,
            generation: self.split_calls.generation,
            index,
            stream: self.executor.stream_owner(),
            uses,
            tensors: PhantomData,
        })
    }

    /// Routes and dispatches: in one kernel if the low-latency protocol can serve the call, and else
    /// in two of the throughput protocol. Returns the call's index if it is unfinished.
    pub(super) fn submit_dispatch(
        &mut self,
        plan: &mut Plan,
        routing: Routing<'_>,
        input: Input<'_>,
        output: Output<'_>,
        phases: kernel_args::Phase,
    ) -> Result<Option<usize>> {
        let tokens = routing.topk_idx.rows;
        let ids_kind = self.check_routing(plan, routing)?;
        let mut dispatch = self.dispatch_call(plan, tokens, input, output)?;
        if !self.takes_low_latency(&dispatch) {
            let is_chained = self.carrier.is_none().into();
            let (route, chained_header) = (self.route_call(plan, routing)?, dispatch.header);
            self.submit_route(plan, &kernel_args::Call { is_chained, chained_header, ..route })?;
            return self.submit(&kernel_args::Call { is_chained, ..dispatch }).map(|()| None);
        }
        set_routing(&mut dispatch, routing, ids_kind);
        let index = self.submit_low_latency(&mut dispatch, phases)?;
        self.note_routed(plan, tokens);
        Ok(index)
    }

    /// Combines in the low-latency protocol if that can serve the call, and else in the throughput
    /// protocol. Returns the receive phase, if that is still to come.
    pub(super) fn submit_combine(
        &mut self,
        plan: &Plan,
        call: &mut kernel_args::Call,
        phases: kernel_args::Phase,
    ) -> Result<Option<usize>> {
        const NO_OVERLAP: &str = "a combine waits for all its rows before it sends any, because only \
            the low-latency protocol within one NVLink domain sends them as they are produced";
        let is_low_latency = self.takes_low_latency(call);
        let overlaps = is_low_latency && self.carrier.is_none();
        if call.row_counters.address != 0 && !overlaps && self.backend() == Backend::Cuda {
            self.warn_once(NO_OVERLAP);
        }
        if is_low_latency {
            self.submit_low_latency(call, phases)
        } else {
            self.submit_planned(plan, call).map(|()| None)
        }
    }

    /// Whether a dispatch or combine takes the low-latency protocol. If the caller asked for that and
    /// a call cannot take it, the caller is told once.
    fn takes_low_latency(&mut self, call: &kernel_args::Call) -> bool {
        const FALLBACK: &str = "latency mode was asked for, but a call takes the slower throughput \
            protocol; use at most 512 experts a rank, and for f32 sums double max_hidden";
        const { assert!(kernel_args::LL_MAX_EXPERTS == 512) };

        let is_supported = self.layout.supports_low_latency(call);
        let was_asked_for =
            self.config.mode == Some(Mode::Latency) && self.layout.mode == Mode::Latency;
        if !is_supported && was_asked_for {
            self.warn_once(FALLBACK);
        }
        is_supported
    }

    fn warn_once(&mut self, warning: &str) {
        if !self.warnings.iter().any(|said| said == warning) {
            self.warnings.push(warning.into());
            self.failures.warn(warning);
        }
    }

    pub(super) fn submit_route(&mut self, plan: &mut Plan, call: &kernel_args::Call) -> Result<()> {
        self.submit(call)?;
        self.note_routed(plan, call.header.tokens as usize);
        Ok(())
    }

    fn note_routed(&mut self, plan: &mut Plan, tokens: usize) {
        plan.tokens = Some(tokens);
        self.most_local_experts = self.most_local_experts.max(plan.raw.local_experts as usize);
    }

    /// Submits a call of the throughput protocol on a routed plan.
    ///
    /// In one domain, the low-latency kernels leave out the tables that only this protocol needs. The
    /// host cannot know which kernel routed a plan last, since a graph may have been replayed, so any
    /// plan that they could have routed is completed first.
    pub(super) fn submit_planned(&mut self, plan: &Plan, call: &kernel_args::Call) -> Result<()> {
        let may_lack_tables = self.backend() == Backend::Cuda && self.carrier.is_none();
        if may_lack_tables && self.layout.routes_with_low_latency(call) {
            self.submit(&self.completion_call(plan)?)?;
        }
        self.submit(call)
    }

    /// The outcome of a call, where it is known at once.
    pub(super) fn settle(&mut self) -> Result<()> {
        // On a GPU a failure may be one rank's alone and of any age. Returning it here would
        // make that rank believe that it missed a call which its peers made.
        if self.backend() == Backend::Host { self.poll() } else { Ok(()) }
    }

    pub(super) fn submit(&mut self, call: &kernel_args::Call) -> Result<()> {
        if !self.split_calls.are_all_finished() {
            return Err(Error::invalid(
                "this call needs the throughput protocol, but an earlier one is unfinished",
                "finish that first, or regroup to abandon it",
            ));
        }
        let mut call = *call;
        self.frame(&mut call);
        self.last_mode = Some(Mode::Throughput);
        // SAFETY: the call was built from checked views, whose contracts cover its run.
        unsafe { self.launch(&call) }
    }

    fn submit_low_latency(
        &mut self,
        call: &mut kernel_args::Call,
        phases: kernel_args::Phase,
    ) -> Result<Option<usize>> {
        let index = self.split_calls.next;
        if self.split_calls.unfinished[index].is_some() {
            return Err(Error::invalid(
                "the call before the last is unfinished",
                "finish it first, since only two calls can be under way, or regroup to abandon it",
            ));
        }
        (call.phases, call.pending) = (phases, index as u32);
        self.frame(call);
        if phases == SEND && !self.can_split(call) {
            call.phases = SEND_RECV;
        }
        self.last_mode = Some(Mode::Latency);
        // SAFETY: the call was built from checked views, whose contracts cover its run.
        unsafe { self.launch(call) }?;
        self.split_calls.next = (index + 1) % PENDING;
        if call.phases != SEND {
            return Ok(None);
        }
        self.split_calls.unfinished[index] =
            Some(kernel_args::Call { phases: kernel_args::PHASE_RECV, ..*call });
        Ok(Some(index))
    }

    /// Across domains, calls that overlap need the further mailboxes of latency mode, and a
    /// dispatch's send phase must find room for its whole batch.
    fn can_split(&mut self, call: &kernel_args::Call) -> bool {
        let Some(mailboxes) = self.mailboxes() else { return true };
        let obstacle = if self.layout.mode != Mode::Latency {
            "a split call does all its work in its send phase, because between NVLink domains only \
             a buffer in latency mode can split one; make such a buffer for decoding"
        } else if call.operation == Operation::Dispatch && !mailboxes.hold_a_batch(call) {
            "a split dispatch does all its work in its send phase, because its rows do not fit the \
             staging memory between NVLink domains; lower max_tokens, raise ring_bytes if you set \
             it, or send narrower rows"
        } else {
            return true;
        };
        self.warn_once(obstacle);
        false
    }

    /// Adds what a call needs to reach other domains through the proxy.
    fn frame(&self, call: &mut kernel_args::Call) {
        if let Some(Carrier::Proxy(over_proxy)) = &self.carrier {
            over_proxy.mailboxes.frame(call);
            call.proxy = over_proxy.proxy.reference();
        }
    }

    /// # Safety
    /// As for [`Executor::run`](crate::backend::executor::Executor::run).
    unsafe fn launch(&mut self, call: &kernel_args::Call) -> Result<()> {
        let (executor, status) = (&mut self.executor, self.failures.status());
        // SAFETY: passed on. The forward phase touches none of the caller's memory.
        unsafe {
            match &mut self.carrier {
                None => executor.run(call, status),
                Some(Carrier::Group(over_group)) => over_group.run(executor, call, status),
                Some(Carrier::Proxy(over_proxy)) => {
                    over_proxy.proxy.wake();
                    if let Some(forward) = self.split_calls.forward_before(call) {
                        executor.run(&forward, status)?;
                    }
                    executor.run(call, status)
                }
            }
        }
    }
}
