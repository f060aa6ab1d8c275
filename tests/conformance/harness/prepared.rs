//! A step in one rank's memory: every call that it can make, and what each must leave.

use std::mem;
use std::sync::Arc;

use ferro_ep::{Buffer, DType, Input, Pending, Plan, Routing, Sum};

use super::expected::{self, Tables};
use super::fixture::{Arena, Mark, RankFixture};
use super::guarded::{Guarded, Strides};
use super::step::{Capacity, Payload, Step, Weighting};
use ferro_ep::reference::placement::{Layout, Placement};
use ferro_ep::reference::table::Table;
use ferro_ep::reference::verify;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Route,
    Dispatch,
    DispatchPlanned,
    Combine,
    CombineBackward,
    CombineWeights,
}

/// No call reads another's output, so once the plan is routed they may come in any order.
pub struct Prepared {
    pub step: Step,
    pub placement: Arc<Placement>,
    pub plan: Plan,
    pub tables: Tables,
    mark: Mark,

    pub ids: Guarded,
    weights: Guarded,
    pub tokens: Guarded,
    token_scales: Option<Guarded>,
    global_scale: Option<Guarded>,
    pub received: Guarded,
    received_scales: Option<Guarded>,

    pub expert_rows: Guarded,
    call_weights: Guarded,
    biases: Vec<Guarded>,
    pub combined: Guarded,
    /// The counters and the rows of a block, if combine is to await its rows. The threshold is 2.
    pub row_counters: Option<(Guarded, usize)>,

    grad_output: Guarded,
    grad_rows: Guarded,
    pub grad_weights: Guarded,
    row_values: Guarded,
    slot_values: Guarded,
}

impl Prepared {
    pub fn new(fixture: &mut RankFixture, step: &Step) -> Self {
        let (rank, ranks, mark) = (fixture.rank.index(), fixture.rank.count(), fixture.mark());
        let placement = Placement::new(step.surviving_routes(ranks), step.layout);
        let tables = Tables::new(step, &placement, &fixture.buffer);
        let (spec, tokens) = (placement.spec(rank), placement.routes.tokens());
        let rows = match step.capacity {
            Capacity::Spare(spare) => placement.row_counts()[rank] + spare,
            Capacity::WorstCase => spec.worst_case_rows(ranks, *tokens.iter().max().unwrap()),
        };
        let mine = |arenas: &[Arena]| arenas[rank % arenas.len()];
        let (token_arena, row_arena) = (mine(&step.token_arenas), mine(&step.row_arenas));
        let scale_arena = step.scale_arenas.as_deref().map_or(row_arena, mine);
        let (from, to) = match step.payload {
            Payload::Floats => (Strides::Dense, Strides::Dense),
            Payload::Opaque { from, to, .. } => (from, to),
            Payload::Quantized { to, .. } => (Strides::Dense, to),
        };

        let plan = fixture.buffer.plan(spec.row_budget(rows)).unwrap();
        let blank = |like: &Table| Table::poisoned(like.dtype, like.shape());
        let mut token_side = |table: &Table, strides| {
            Guarded::new(fixture, token_arena, strides, tokens[rank], table)
        };
        let token_scales = tables.token_scales.as_ref().map(|scales| token_side(scales, from));
        let biases = tables.biases.iter().map(|bias| token_side(bias, Strides::Dense)).collect();
        let per_slot = Table::poisoned(DType::F32, tables.weights.shape());
        let [ids, weights, sent, call_weights, combined, grad_output, grad_weights, slot_values] =
            [
                &tables.ids,
                &tables.weights,
                &tables.tokens,
                &tables.call_weights,
                &blank(&tables.combined),
                &tables.grad_output,
                &per_slot,
                &per_slot,
            ]
            .map(|table| token_side(table, Strides::Dense));
        let [received, expert_rows, grad_rows, row_values] = [
            &blank(&tables.received),
            &tables.expert_rows[rank],
            &blank(&tables.grad_rows),
            &tables.row_values,
        ]
        .map(|table| Guarded::new(fixture, row_arena, Strides::Dense, rows, table));
        let received_scales = (tables.received_scales.as_ref())
            .map(|scales| Guarded::new(fixture, scale_arena, to, rows, &blank(scales)));
        let global_scale = (step.global_scale)
            .map(|scale| Guarded::input(fixture, token_arena, &Table::from_values(vec![scale], 1)));
        Self {
            global_scale,
            row_counters: None,
            step: step.clone(),
            placement,
            plan,
            tables,
            mark,
            ids,
            weights,
            tokens: sent,
            token_scales,
            received,
            received_scales,
            expert_rows,
            call_weights,
            biases,
            combined,
            grad_output,
            grad_rows,
            grad_weights,
            row_values,
            slot_values,
        }
    }

    /// Puts another routing and other values at the same addresses, for the same plan.
    pub fn reseed(&mut self, fixture: &mut RankFixture, seed: u64) {
        assert!(matches!(self.step.capacity, Capacity::WorstCase), "the sizes would change");
        let end = fixture.mark();
        fixture.rewind(self.mark.clone());
        let mut fresh = Self::new(fixture, &Step { seed, ..self.step.clone() });
        mem::swap(&mut fresh.plan, &mut self.plan);
        *self = fresh;
        fixture.rewind(end);
    }

    /// Expects combine to leave out the addends of `ranks`.
    pub fn lose_addends_of(&mut self, fixture: &RankFixture, ranks: &[usize]) {
        let Placement { routes, layout, inboxes, targets } = &*self.placement;
        let mut targets = targets.clone();
        targets.iter_mut().flatten().for_each(|to| *to = to.filter(|to| !ranks.contains(&to.rank)));
        let thinned = Placement {
            routes: routes.clone(),
            layout: *layout,
            inboxes: inboxes.clone(),
            targets,
        };
        self.tables.combined =
            Tables::new(&self.step, &Arc::new(thinned), &fixture.buffer).combined;
    }

    /// Expects dispatch to write neither the padding rows nor their scales.
    pub fn leave_padding(&mut self, rank: usize) {
        let Tables { received, received_scales, .. } = &mut self.tables;
        for table in received_scales.iter_mut().chain([received]) {
            *table = expected::with_poisoned_padding(&self.placement, rank, table.clone());
        }
    }

    /// The calls of a forward and a backward pass.
    pub fn calls(&self) -> Vec<Call> {
        let mut calls = vec![Call::Dispatch, Call::Combine, Call::CombineWeights];
        calls.extend((self.step.layout != Layout::Compact).then_some(Call::CombineBackward));
        calls
    }

    /// Makes and checks each call in turn, and then that it left the others' tensors alone.
    pub fn run(&mut self, fixture: &mut RankFixture) {
        for call in self.calls() {
            self.run_call(fixture, call);
        }
        self.check_all(fixture);
    }

    /// Makes one call, and checks its results and the bytes that it moved between ranks.
    pub fn run_call(&mut self, fixture: &mut RankFixture, call: Call) {
        let domains = fixture.buffer.domains().to_vec();
        let domains = domains.contains(&1).then_some(&domains[..]);
        let crossed = |buffer: &mut Buffer| match domains {
            Some(_) => buffer.counters().unwrap().network_bytes,
            None => buffer.counters().unwrap().remote_bytes,
        };
        let before = crossed(&mut fixture.buffer);
        let outcome = fixture.run_collective(|buffer| self.enqueue(buffer, call));
        outcome.unwrap_or_else(|error| panic!("{call:?} failed: {error}"));
        self.check(fixture, call);
        let moved = fixture.rank.sum(crossed(&mut fixture.buffer) - before);
        let least =
            expected::crossing_bytes(&self.step, &self.placement, &self.tables, call, domains);
        assert_eq!(moved, least as u64, "bytes between ranks in {call:?}");
    }

    pub fn enqueue_all(&mut self, buffer: &mut Buffer) -> ferro_ep::Result<()> {
        self.calls().into_iter().try_for_each(|call| self.enqueue(buffer, call))
    }

    pub fn enqueue(&mut self, buffer: &mut Buffer, call: Call) -> ferro_ep::Result<()> {
        self.submit(buffer, call, false).map(drop)
    }

    /// The send phase of a dispatch or a combine.
    pub fn start(&mut self, buffer: &mut Buffer, call: Call) -> ferro_ep::Result<Pending<'_>> {
        self.submit(buffer, call, true).map(|pending| pending.expect("this call cannot be split"))
    }

    fn submit(
        &mut self,
        buffer: &mut Buffer,
        call: Call,
        split: bool,
    ) -> ferro_ep::Result<Option<Pending<'_>>> {
        let mut routing = Routing::new(self.ids.view());
        if self.step.routed_with_weights {
            routing = routing.weights(self.weights.view());
        }
        let input = match (self.step.payload, &self.token_scales) {
            (Payload::Quantized { format, .. }, _) => Input::quantized(self.tokens.view(), format),
            (_, Some(scales)) => Input::scaled(self.tokens.view(), scales.view()),
            (_, None) => self.tokens.view().into(),
        };
        let input = self.global_scale.iter().fold(input, |input, it| input.global_scale(it.view()));
        let output = match &mut self.received_scales {
            Some(scales) => scales.as_scales_of(self.received.view_mut()),
            None => self.received.view_mut().into(),
        };
        let mut sum = Sum::new(self.expert_rows.view());
        sum = match expected::weighting(&self.step) {
            Weighting::None => sum,
            Weighting::OfPlan => sum.weighted(),
            Weighting::OfCall => sum.weights(self.call_weights.view()),
        };
        if self.step.unsummed {
            sum = sum.unsummed();
        }
        if self.step.in_rank_order {
            sum = sum.in_rank_order();
        }
        if self.step.as_fp8 {
            sum = sum.as_fp8();
        }
        if let Some((counters, block_rows)) = &self.row_counters {
            sum = sum.when_produced(counters.view(), *block_rows, 2);
        }
        sum = self.biases.iter().fold(sum, |sum, bias| sum.bias(bias.view()));

        let plan = &mut self.plan;
        let outcome = match call {
            Call::Dispatch if split => {
                return buffer.start_dispatch(plan, routing, input, output).map(Some);
            }
            Call::Combine if split => {
                return buffer.start_combine(plan, sum, self.combined.view_mut()).map(Some);
            }
            Call::Route => buffer.route(plan, routing),
            Call::Dispatch => buffer.dispatch(plan, routing, input, output),
            Call::DispatchPlanned => buffer.dispatch_planned(plan, input, output),
            Call::Combine => buffer.combine(plan, sum, self.combined.view_mut()),
            Call::CombineBackward => buffer.combine_backward(
                plan,
                self.grad_output.view(),
                self.expert_rows.view(),
                self.grad_rows.view_mut(),
                self.grad_weights.view_mut(),
            ),
            Call::CombineWeights => {
                buffer.combine_weights(plan, self.row_values.view(), self.slot_values.view_mut())
            }
        };
        outcome.map(|()| None)
    }

    pub fn check(&self, fixture: &mut RankFixture, call: Call) {
        let tables = &self.tables;
        match call {
            Call::Route => verify::plan(&mut fixture.buffer, &self.plan, &self.placement)
                .unwrap_or_else(|fault| panic!("{fault}")),
            Call::Dispatch | Call::DispatchPlanned => {
                self.check(fixture, Call::Route);
                self.received.check(fixture, "dispatch's output", &tables.received);
                for (scales, expected) in self.received_scales.iter().zip(&tables.received_scales) {
                    scales.check(fixture, "dispatch's scale output", expected);
                }
            }
            Call::Combine => self.combined.check(fixture, "combine's output", &tables.combined),
            Call::CombineBackward => {
                self.grad_rows.check(fixture, "grad_rows", &tables.grad_rows);
                let found = self.grad_weights.read(fixture, "grad_weights");
                expected::check_dot_products(&self.placement, fixture.rank.index(), tables, &found);
            }
            Call::CombineWeights => {
                self.slot_values.check(fixture, "combine_weights' output", &tables.slot_values);
            }
        }
    }

    /// Checks the outputs of all [`calls`](Self::calls), and that no input has changed.
    pub fn check_all(&self, fixture: &mut RankFixture) {
        self.calls().into_iter().for_each(|call| self.check(fixture, call));
        self.check_inputs(fixture);
    }

    /// Checks that the calls have written nothing but their outputs, whatever those hold.
    pub fn check_bounds(&self, fixture: &mut RankFixture) {
        self.outputs().for_each(|output| drop(output.read(fixture, "an output")));
        self.check_inputs(fixture);
    }

    fn check_inputs(&self, fixture: &mut RankFixture) {
        let inputs = [
            ("topk_idx", &self.ids),
            ("the routing's weights", &self.weights),
            ("dispatch's input", &self.tokens),
            ("combine's input", &self.expert_rows),
            ("combine's weights", &self.call_weights),
            ("grad_output", &self.grad_output),
            ("combine_weights' input", &self.row_values),
        ];
        let scales = self.token_scales.iter().map(|scales| ("the input's scales", scales));
        let biases = self.biases.iter().map(|bias| ("a bias", bias));
        for (name, input) in inputs.into_iter().chain(scales).chain(biases) {
            input.check_unchanged(fixture, name);
        }
    }

    /// Checks that a failed `call` has filled its outputs with NaN.
    pub fn check_nan(&self, fixture: &mut RankFixture, call: Call) {
        let outputs = match call {
            Call::Combine => vec![&self.combined],
            Call::CombineBackward => vec![&self.grad_rows, &self.grad_weights],
            Call::CombineWeights => vec![&self.slot_values],
            Call::Route | Call::Dispatch | Call::DispatchPlanned => unreachable!("it sums nothing"),
        };
        for output in outputs {
            let bytes = output.read(fixture, "a failed call's output");
            assert!(!bytes.is_empty() && bytes.iter().all(|&byte| byte == !0), "{call:?}");
        }
    }

    pub fn check_nothing_written(&self, fixture: &mut RankFixture) {
        self.outputs().for_each(|output| output.check_unchanged(fixture, "an output"));
    }

    pub fn poison_outputs(&self, fixture: &mut RankFixture) {
        self.outputs().for_each(|output| output.reset(fixture));
    }

    fn outputs(&self) -> impl Iterator<Item = &Guarded> {
        [&self.received, &self.combined, &self.grad_rows, &self.grad_weights, &self.slot_values]
            .into_iter()
            .chain(&self.received_scales)
    }
}
