//! `--replicas`: the planner runs before each dispatch, which then takes its physical ids.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::placement::{Placement, Routes};
use ferro_ep::reference::replicas::{self, Replicated};
use ferro_ep::reference::table::Table;
use ferro_ep::reference::verify;
use ferro_ep::{Balance, Balancer, Buffer, DType, Memory, PlanSpec, Tensor, View};

use crate::failure::{Failure, Result};
use crate::team::Team;

/// The size of the experts whose weights and gradients are checked.
const EXPERT_ELEMENTS: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replicas {
    Spares(usize),
    Exact,
}

impl Replicas {
    pub fn check(self, experts: usize, ranks: usize) -> Result<()> {
        let most_spares = (PlanSpec::MAX_EXPERTS - experts) / ranks;
        let problem = match self.spares(experts, ranks) {
            0 if self != Self::Exact => return Ok(()),
            _ if !experts.is_multiple_of(ranks) => {
                format!(
                    "cannot share {experts} experts evenly; use a multiple of the {ranks} ranks"
                )
            }
            spares if spares > most_spares => format!(
                "makes more than {} physical experts; use at most {most_spares} spares",
                PlanSpec::MAX_EXPERTS
            ),
            _ => return Ok(()),
        };
        Err(Failure::usage(format_args!("--replicas {self} {problem}")))
    }

    /// The oracle's plan, unless there are no spares.
    pub fn planned(self, routes: &Routes, domains: &[usize]) -> Option<Arc<Replicated>> {
        let spares = self.spares(routes.experts, routes.ids.len());
        let balance = match self {
            Self::Spares(0) => return None,
            Self::Spares(_) => Balance::Near { min_rows: None },
            Self::Exact => Balance::Exact,
        };
        Some(Arc::new(replicas::planned(routes.clone(), balance, spares, domains, None)))
    }

    fn spares(self, experts: usize, ranks: usize) -> usize {
        match self {
            Self::Spares(spares) => spares,
            Self::Exact => experts / ranks,
        }
    }
}

impl FromStr for Replicas {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text {
            "exact" => Ok(Self::Exact),
            _ => text.parse().map(Self::Spares).map_err(|_| "use a number of spares, or exact"),
        }
    }
}

impl fmt::Display for Replicas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Spares(spares) => spares.fmt(f),
            Self::Exact => f.write_str("exact"),
        }
    }
}

/// The most slots that name one rank's experts over the mean, unless no slot names any.
pub fn imbalance(placement: &Placement) -> Option<f64> {
    let load = |counts: &[i32]| counts.iter().copied().map(f64::from).sum::<f64>();
    let loads: Vec<_> = placement.inboxes.iter().map(|inbox| load(&inbox.expert_counts)).collect();
    let mean = loads.iter().sum::<f64>() / loads.len() as f64;
    (mean > 0.0).then(|| loads.iter().copied().fold(0.0, f64::max) / mean)
}

/// The planner's tensors in a buffer's memory.
pub struct Planner<'a> {
    expected: &'a Replicated,
    balancer: Balancer,
    logical_ids: Tensor,
    physical_ids: Tensor,
    mapping: Tensor,
}

impl<'a> Planner<'a> {
    /// Uploads the ids and poisons the outputs. Local.
    pub fn new(buffer: &mut Buffer, expected: &'a Replicated) -> Result<Self> {
        let Routes { experts, topk, ids, .. } = &expected.logical;
        let ids = Table::from_values(ids[buffer.rank()].clone(), *topk);
        let members = replicas::members(buffer.domains(), buffer.rank()).len();
        // The usual poison would read as -1, which is a result.
        let mut output = |[rows, columns]: [usize; 2]| {
            let poison = Table::from_values(vec![i32::MIN; rows * columns], columns);
            verify::upload(buffer, &poison, Memory::Ordinary)
        };
        Ok(Self {
            expected,
            physical_ids: output(ids.shape())?,
            mapping: output([members, expected.spares])?,
            logical_ids: verify::upload(buffer, &ids, Memory::Ordinary)?,
            balancer: buffer.balancer(*experts)?,
        })
    }

    /// Returns the physical ids.
    pub fn enqueue(&mut self, buffer: &mut Buffer) -> ferro_ep::Result<View<'_>> {
        let (ids, mapping) = (self.physical_ids.view_mut(), self.mapping.view_mut());
        let balance = self.expected.balance;
        buffer.plan_replicas(&mut self.balancer, balance, self.logical_ids.view(), ids, mapping)?;
        Ok(self.physical_ids.view())
    }

    /// Checks what the last run wrote. Local.
    pub fn verify(&self, buffer: &mut Buffer) -> Result<()> {
        let Replicated { physical, mappings, spares, .. } = self.expected;
        let mapping = Table::from_values(mappings[buffer.rank()].clone(), *spares);
        verify::tensor(buffer, "the mapping", self.mapping.view(), &mapping)?;
        let ids = physical.ids[buffer.rank()].iter().map(|&id| id as i32).collect();
        let ids = Table::from_values(ids, physical.topk);
        Ok(verify::tensor(buffer, "the physical id", self.physical_ids.view(), &ids)?)
    }

    /// Copies weights and sums gradients under the last run's mapping, and checks both. Collective.
    pub fn check_transfers(&self, team: &Team, buffer: &mut Buffer) -> Result<()> {
        let (rank, spares) = (buffer.rank(), self.expected.spares);
        let members = replicas::members(buffer.domains(), rank);
        let member = members.partition_point(|&other| other < rank);
        let tables = |name: &str, experts: usize| {
            Seed(0).named(name).tables(DType::Bf16, &vec![experts; members.len()], EXPERT_ELEMENTS)
        };
        let own_experts = self.balancer.experts() / buffer.ranks();
        let (own, held) = (tables("own", own_experts), tables("spares", spares));
        let mut upload = |table: &Table| verify::upload(buffer, table, Memory::Ordinary);
        let (mut values, addends) = (upload(&own[member])?, upload(&held[member])?);
        let mut copies = upload(&Table::poisoned(DType::Bf16, [spares, EXPERT_ELEMENTS]))?;

        team.barrier()?;
        buffer.copy_weights(values.view(), copies.view_mut(), self.mapping.view())?;
        buffer.sum_gradients(values.view_mut(), addends.view(), self.mapping.view())?;
        buffer.synchronize()?;
        team.barrier()?;

        let mapping = &self.expected.mappings[rank];
        let sums = replicas::summed(own[member].clone(), held, mapping, member);
        verify::tensor(buffer, "the summed gradient", values.view(), &sums)?;
        let copied = replicas::copied(own, mapping, member);
        Ok(verify::tensor(buffer, "the copied weight", copies.view(), &copied)?)
    }
}
