//! Turns logical expert ids into physical ones: see `csrc/replicas/balance.cu`.

use std::mem::offset_of;

use super::at_step;
use crate::api::arguments::Routing;
use crate::api::balancer::{Balance, Balancer};
use crate::api::config::within;
use crate::api::plan::{MAX_ROWS, PlanSpec};
use crate::api::tensor::{Memory, Tensor};
use crate::api::tracking::SliceUses;
use crate::api::view::{DType, View, ViewMut};
use crate::buffer::Buffer;
use crate::buffer::calls::ids_kind_of;
use crate::buffer::carrier::Carrier;
use crate::buffer::checks::{ROW_ALIGNMENT, disjoint, has_dtype, has_shape};
use crate::buffer::profiler::Range;
use crate::error::{Error, Result};
use crate::kernel_args::{
    self, BalanceArgs, BalanceTables, Call, ReplicaCall, ReplicaHeader, ReplicaStep,
};

const WORD: usize = size_of::<u32>();

impl Buffer {
    /// Allocates the working memory for a model of so many logical `experts`. Local; it waits for
    /// this rank's calls, and so cannot be captured.
    pub fn balancer(&mut self, experts: usize) -> Result<Balancer> {
        within("the expert count", experts, 1, PlanSpec::MAX_EXPERTS)?;
        if self.executor.is_capturing()? {
            return Err(Error::invalid(
                "a balancer cannot be made during a graph capture",
                "make it before",
            ));
        }
        // The messages are dispatched as tokens that name the first expert of each rank. The ranks
        // compare a plan's expert count, so those that pass agree on the size of a message too.
        let (ranks, topk) = (self.ranks(), self.config.max_topk.min(self.ranks()));
        let spec = PlanSpec::expert_major(experts.max(ranks), topk);
        let words = size_of::<ReplicaHeader>() / WORD + spec.experts;
        let row_words = words.next_multiple_of(ROW_ALIGNMENT / WORD).min(self.config.max_hidden);
        let message_rows = words.div_ceil(row_words);
        let tokens = ranks.div_ceil(topk) * message_rows;
        if tokens > self.config.max_tokens {
            return Err(Error::invalid(
                format!("the counts of {experts} experts travel as {tokens} tokens of this buffer"),
                format!("raise max_tokens to {tokens}"),
            ));
        }
        let id = |slot: usize| match slot / topk / message_rows * topk + slot % topk {
            rank if rank < ranks => spec.local_experts(rank, ranks).start as i32,
            _ => -1,
        };
        let ids: Vec<_> = (0..tokens * topk).map(id).collect();

        let mut words = |shape| self.alloc(shape, DType::I32, Memory::Ordinary);
        let balancer = Balancer {
            experts,
            tables: words([size_of::<BalanceTables>() / WORD, 1])?,
            topk_idx: words([tokens, topk])?,
            sent: words([tokens, row_words])?,
            received: words([ranks * message_rows, row_words])?,
            plan: self.plan(spec.max_tokens(tokens).row_budget(ranks * message_rows))?,
            message_rows,
        };
        let domain_of = self.domains.of_rank.iter().map(|&domain| domain as i32);
        let member_of = (self.domains.of_rank.iter().enumerate()).map(|(rank, &domain)| {
            self.domains.members[domain].partition_point(|&other| other < rank) as i32
        });
        let uploads: [(&Tensor, usize, Vec<i32>); 3] = [
            (&balancer.topk_idx, 0, ids),
            (&balancer.tables, offset_of!(BalanceTables, domain_of), domain_of.collect()),
            (&balancer.tables, offset_of!(BalanceTables, member_of), member_of.collect()),
        ];
        let sent = balancer.sent.view();
        // SAFETY: these are the new tensors, each of which has room for its words at that offset.
        unsafe {
            self.executor.zero(sent.address, sent.extent())?;
            for (tensor, offset, words) in uploads {
                let to = tensor.view().address + offset as u64;
                self.executor.copy_now(to, words.as_ptr() as u64, size_of_val(&words[..]))?;
            }
        }
        Ok(balancer)
    }

    /// Chooses replicas that level this batch's load within each NVLink domain, and gives each slot
    /// of `topk_idx` a physical expert in `physical_idx`, i32 of the same shape.
    ///
    /// The ranks own equal, consecutive shares of the logical experts. A rank's physical experts are
    /// its own and then its spares, so a plan for `physical_idx` has `experts + ranks * spares`.
    ///
    /// `mapping`, i32 `[ranks of this domain, spares]`, gets the expert of each spare, or -1. Its
    /// experts count from 0 in each domain, as [`copy_weights`](Self::copy_weights) takes them.
    /// After a failure, both outputs hold -1.
    pub fn plan_replicas(
        &mut self,
        balancer: &mut Balancer,
        balance: Balance,
        topk_idx: View<'_>,
        physical_idx: ViewMut<'_>,
        mapping: ViewMut<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::plan_replicas");
        let uses = SliceUses::of(&topk_idx).and(&physical_idx).and(&mapping);
        let (mapping, experts, ranks) = (mapping.0, balancer.experts, self.ranks());
        let (own_experts, spares) = (self.even_share(experts)?, mapping.columns);
        let (which, min_rows) = match balance {
            Balance::Exact if spares < own_experts => {
                return Err(Error::invalid(
                    format!("an exact balance may need {own_experts} spares a rank, not {spares}"),
                    "give each rank as many spares as it has experts, or ask for a near balance",
                ));
            }
            Balance::Exact => (ReplicaCall::PlanExact, None),
            Balance::Near { min_rows } => (ReplicaCall::PlanNear, min_rows),
        };
        self.check_mapping(&mapping, spares)?;
        disjoint(&[Some(physical_idx.0), Some(mapping)], &[Some(topk_idx)])?;

        let physical = ranks.saturating_mul(spares).saturating_add(experts);
        let mut call = self.replica_call(which, experts, physical)?;
        let min_rows = min_rows.map_or(0, |rows| rows.clamp(1, MAX_ROWS));
        call.replicas.header.set_field(kernel_args::REPLICA_MIN_ROWS, min_rows as u32);
        call.replicas.mapping = mapping.address;
        (call.replicas.own_experts, call.replicas.spares) = (own_experts as u32, spares as u32);
        self.set_slots(&mut call, balancer, topk_idx, physical_idx.0)?;
        uses.record_after(|| self.submit_balance(balancer, call))?;
        self.settle()
    }

    /// As [`plan_replicas`](Self::plan_replicas), for the caller's `placement`: i32 `[ranks,
    /// physical experts of a rank]`, with the logical expert of each, or -1.
    ///
    /// Any expert may be anywhere, and must be somewhere. Its slots are split evenly among its
    /// copies on ranks that are not masked. The call reads the placement when it runs, so a graph
    /// follows changes to it. Ranks whose placements differ get [`Error::CallMismatch`].
    pub fn place(
        &mut self,
        balancer: &mut Balancer,
        placement: View<'_>,
        topk_idx: View<'_>,
        physical_idx: ViewMut<'_>,
    ) -> Result<()> {
        let _range = Range::new(c"ferro_ep::place");
        let uses = SliceUses::of(&placement).and(&topk_idx).and(&physical_idx);
        has_dtype("the placement", &placement, &[DType::I32])?;
        has_shape("the placement", &placement, [self.ranks(), placement.columns])?;
        self.check_dense("the placement", &placement)?;
        disjoint(&[Some(physical_idx.0)], &[Some(topk_idx), Some(placement)])?;

        let physical = placement.rows.saturating_mul(placement.columns);
        within("the placement's size", physical, balancer.experts, PlanSpec::MAX_EXPERTS)?;
        let mut call = self.replica_call(ReplicaCall::Place, balancer.experts, physical)?;
        self.set_slots(&mut call, balancer, topk_idx, physical_idx.0)?;
        call.replicas.balance.placement = placement.address;
        uses.record_after(|| self.submit_balance(balancer, call))?;
        self.settle()
    }

    fn even_share(&self, count: usize) -> Result<usize> {
        if count.is_multiple_of(self.ranks()) {
            return Ok(count / self.ranks());
        }
        Err(Error::invalid(
            format!("{count} experts cannot be shared evenly by {} ranks", self.ranks()),
            "use a multiple of the rank count, or a placement of your own",
        ))
    }

    fn set_slots(
        &self,
        call: &mut Call,
        balancer: &Balancer,
        topk_idx: View<'_>,
        physical_idx: View<'_>,
    ) -> Result<()> {
        self.check_usable("the balancer", &balancer.tables.view())?;
        within("the token count", topk_idx.rows, 0, self.config.max_tokens)?;
        within("top-k", topk_idx.columns, 1, self.config.max_topk)?;
        call.ids_kind = ids_kind_of(&topk_idx)?;
        self.check_dense("topk_idx", &topk_idx)?;
        has_dtype("physical_idx", &physical_idx, &[DType::I32])?;
        has_shape("physical_idx", &physical_idx, topk_idx.shape())?;
        self.check_dense("physical_idx", &physical_idx)?;

        let sent = balancer.sent.view();
        call.replicas.balance = BalanceArgs {
            ids: topk_idx.address,
            physical_ids: physical_idx.address,
            placement: 0,
            tables: balancer.tables.view().address,
            sent: sent.address,
            received: balancer.received.view().address,
            received_rows: balancer.plan.expert_counts().address,
            slots: (topk_idx.rows * topk_idx.columns) as u32,
            topk: topk_idx.columns as u32,
            sent_messages: (sent.rows / balancer.message_rows) as u32,
            message_words: (balancer.message_rows * sent.columns) as u32,
            message_rows: balancer.message_rows as u32,
        };
        Ok(())
    }

    fn submit_balance(&mut self, balancer: &mut Balancer, call: Call) -> Result<()> {
        let run = |buffer: &mut Self, step| {
            // SAFETY: the call was built from checked views, whose contracts cover its run.
            unsafe { buffer.executor.run(&at_step(call, step), buffer.failures.status()) }
        };
        run(self, ReplicaStep::Count)?;
        let Balancer { plan, topk_idx, sent, received, .. } = balancer;
        let routing = Routing::new(topk_idx.view());
        let dispatched = self.dispatch(plan, routing, sent.view(), received.view_mut());
        // Only the host knows of a failure of the group, or of the host backend.
        if let Err(error) = dispatched.and_then(|()| self.check_not_poisoned()) {
            self.fill_with_no_expert(&call)?;
            return Err(error);
        }
        if let Some(Carrier::Group(over_group)) = &mut self.carrier {
            over_group.uncount_rows(received.view().rows);
        }
        run(self, ReplicaStep::Share)?;
        run(self, ReplicaStep::Rewrite)
    }

    fn fill_with_no_expert(&mut self, call: &Call) -> Result<()> {
        let args = &call.replicas;
        let outputs = [
            (args.balance.physical_ids, args.balance.slots),
            (args.mapping, args.members * args.spares),
        ];
        outputs.into_iter().filter(|&(_, ids)| ids > 0).try_for_each(|(address, ids)| {
            // SAFETY: the call may write both. All ones is -1.
            unsafe { self.executor.fill(address, !0, ids as usize * WORD) }
        })
    }
}
