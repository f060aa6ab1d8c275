//! A workload in a buffer's memory, ready to run.

use ferro_ep::{Buffer, Input, Memory, Output, Plan, Routing, Sum, Tensor};

use crate::args::{Op, RowOrder};
use crate::failure::Result;
use crate::replicas::Planner;
use crate::team::Team;
use crate::workload::{Scaled, Workload};
use ferro_ep::reference::table::Table;
use ferro_ep::reference::verify;

pub struct Trial<'a> {
    pub workload: &'a Workload,
    plan: Plan,
    ids: Tensor,
    weights: Tensor,
    /// With replicas, it makes the ids of each dispatch.
    planner: Option<Planner<'a>>,
    legs: Vec<Leg<'a>>,
}

/// Rows and scales, within NVLink domains and between them.
#[derive(Clone, Copy)]
pub struct Moved {
    pub remote_bytes: u64,
    pub network_bytes: u64,
}

/// The tensors of one call.
struct Leg<'a> {
    workload: &'a Workload,
    input: Scaled<Tensor>,
    output: Scaled<Tensor>,
}

impl<'a> Trial<'a> {
    /// Uploads the inputs and poisons the outputs. `memory` holds the experts' side. Local.
    pub fn new(buffer: &mut Buffer, workload: &'a Workload, memory: Memory) -> Result<Self> {
        let (rank, placement) = (buffer.rank(), &workload.case.placement);
        let routes = &placement.routes;
        let ids = Table::from_values(routes.ids[rank].clone(), routes.topk);
        let weights = Table::from_values(routes.weights[rank].clone(), routes.topk);
        let most_tokens = routes.tokens().into_iter().max().unwrap_or(0);
        let replicated =
            workload.case.replicated.as_ref().filter(|_| workload.case.op != Op::Combine);
        Ok(Self {
            workload,
            planner: replicated.map(|it| Planner::new(buffer, it)).transpose()?,
            plan: buffer.plan(placement.spec(rank).common_max_tokens(most_tokens))?,
            ids: verify::upload(buffer, &ids, Memory::Ordinary)?,
            weights: verify::upload(buffer, &weights, Memory::Ordinary)?,
            legs: workload
                .legs()
                .map(|leg| Leg::new(buffer, leg, memory))
                .collect::<Result<_>>()?,
        })
    }

    /// Runs the operation once and checks all that it wrote. Returns what moved in the whole job.
    pub fn check(&mut self, team: &Team, buffer: &mut Buffer) -> Result<Moved> {
        if self.workload.case.op == Op::Combine {
            team.barrier()?;
            let routing = Routing::new(self.ids.view()).weights(self.weights.view());
            buffer.route(&mut self.plan, routing)?;
            buffer.synchronize()?;
            team.barrier()?;
        }
        let before = buffer.counters()?;
        team.barrier()?;
        self.enqueue(buffer)?;
        buffer.synchronize()?;
        team.barrier()?;

        self.verify(buffer)?;
        let after = buffer.counters()?;
        let moved = team.gather([
            after.remote_bytes - before.remote_bytes,
            after.network_bytes - before.network_bytes,
        ])?;
        let [remote_bytes, network_bytes] =
            [0, 1].map(|kind| moved.iter().map(|own| own[kind]).sum());
        self.planner.iter().try_for_each(|planner| planner.check_transfers(team, buffer))?;
        Ok(Moved { remote_bytes, network_bytes })
    }

    /// Checks what the last run wrote. Local.
    pub fn verify(&self, buffer: &mut Buffer) -> Result<()> {
        self.planner.iter().try_for_each(|planner| planner.verify(buffer))?;
        verify::plan(buffer, &self.plan, &self.workload.case.placement)?;
        for Leg { workload: Workload { expected, .. }, output, .. } in &self.legs {
            verify::tensor(buffer, "the output", output.data.view(), &expected.data)?;
            if let Some((scales, expected)) = output.scales.as_ref().zip(expected.scales.as_ref()) {
                verify::tensor(buffer, "the scale output", scales.view(), expected)?;
            }
        }
        Ok(())
    }

    /// The calls that `bench` times.
    pub fn enqueue(&mut self, buffer: &mut Buffer) -> ferro_ep::Result<()> {
        let planned = self.planner.as_mut().map(|planner| planner.enqueue(buffer)).transpose()?;
        let routing = Routing::new(planned.unwrap_or(self.ids.view())).weights(self.weights.view());
        self.legs.iter_mut().try_for_each(|leg| leg.enqueue(buffer, &mut self.plan, routing))
    }
}

impl<'a> Leg<'a> {
    fn new(buffer: &mut Buffer, workload: &'a Workload, memory: Memory) -> Result<Self> {
        let (input_memory, output_memory) = match workload.case.op {
            Op::Combine => (memory, Memory::Ordinary),
            _ => (Memory::Ordinary, memory),
        };
        Ok(Self {
            workload,
            input: workload.input.try_map(|table| verify::upload(buffer, table, input_memory))?,
            output: workload.expected.try_map(|table| {
                verify::poisoned(buffer, table.dtype, table.shape(), output_memory)
            })?,
        })
    }

    fn enqueue(
        &mut self,
        buffer: &mut Buffer,
        plan: &mut Plan,
        routing: Routing,
    ) -> ferro_ep::Result<()> {
        let case = &self.workload.case;
        let (rows, target) = (self.input.data.view(), self.output.data.view_mut());
        if case.op == Op::Combine {
            let sum = Sum::new(rows);
            let sum = if case.layout == RowOrder::Expert { sum.weighted() } else { sum };
            return buffer.combine(plan, sum, target);
        }
        let input = match (&self.input.scales, case.payload.fused()) {
            (Some(scales), _) => Input::scaled(rows, scales.view()),
            (None, Some(format)) => Input::quantized(rows, format),
            (None, None) => rows.into(),
        };
        let output = match &mut self.output.scales {
            Some(scales) => Output::scaled(target, scales.view_mut()),
            None => target.into(),
        };
        buffer.dispatch(plan, routing, input, output)
    }
}
