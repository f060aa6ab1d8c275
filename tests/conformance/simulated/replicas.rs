//! The kernels of replicas on more ranks than a warp has lanes, and with a rank that stops.

use ferro_ep::reference::noise::Seed;
use ferro_ep::reference::replicas::planned;
use ferro_ep::{Balance, DType, Error};

use super::stops::{GRACE, LONG_STOP, TIMEOUT, assert_names_the_last, trials};
use crate::RANKS;
use crate::harness::replicas::{Batch, Transfer};
use crate::harness::{Arena, Rank, RankFixture, Strides, TestConfig};

/// With `own` experts a rank, an exact plan and both transfers under its mapping.
fn plan_and_transfer(rank: Rank, own: usize, tokens: usize) {
    const TOPK: usize = 4;
    rank.with(rank.config(tokens, 1040, TOPK).ring_bytes(0), |fixture| {
        let (experts, domains) = (own * rank.count(), fixture.buffer.domains().to_vec());
        let ids = Seed(1).uniform_ids(&vec![tokens; rank.count()], experts * 2 / 3, TOPK);
        let expected =
            planned(Seed(1).routes(ids, experts, TOPK), Balance::Exact, own, &domains, None);
        let mut balancer = fixture.buffer.balancer(experts).unwrap();
        let mut batch = Batch::to_plan(fixture, &expected);
        let (mapping, spares) = (&expected.mappings[rank.index()], (Arena::Shared, Strides::Dense));
        let mut tensors = Transfer::new(fixture, mapping, DType::F32, [own, 4], spares);
        let outcome = fixture.run_collective(|buffer| {
            batch.plan(buffer, &mut balancer, &expected)?;
            tensors.copy(buffer)?;
            tensors.sum(buffer)
        });
        outcome.unwrap();
        batch.check_plan(fixture, &expected);
        tensors.check_copy(fixture);
        tensors.check_sum(fixture);
    });
}

pub fn on_34_ranks() {
    TestConfig::SIMULATED.on_threads(34, |rank| plan_and_transfer(rank, 2, 9));
}

/// Each warp also counts more slots than it loads at once.
pub fn of_the_most_experts() {
    TestConfig::SIMULATED.on_threads(2, |rank| plan_and_transfer(rank, 512, 2100));
}

/// Makes one transfer with no barrier around it. Its output must be right, or else all NaN.
fn attempt(fixture: &mut RankFixture, tensors: &mut Transfer, sums: bool) -> ferro_ep::Result<()> {
    if sums { &tensors.gradients } else { &tensors.spare_weights }.reset(fixture);
    let buffer = &mut fixture.buffer;
    let enqueued = if sums { tensors.sum(buffer) } else { tensors.copy(buffer) };
    let outcome = enqueued.and_then(|()| buffer.synchronize());
    match (sums, &outcome) {
        (false, Ok(())) => tensors.check_copy(fixture),
        (true, Ok(())) => tensors.check_sum(fixture),
        (false, Err(_)) => tensors.spare_weights.check_unchanged(fixture, "the spares' NaN"),
        (true, Err(_)) => tensors.check_sum_failed(fixture),
    }
    outcome
}

pub fn a_rank_is_lost_in_a_transfer() {
    let config = |rank: Rank| rank.config(4, 16, 2).ring_bytes(0).timeout(TIMEOUT);
    trials(TestConfig::SIMULATED, RANKS, 12, config, |own, fixture, draw| {
        let rank = fixture.rank;
        let spares = ([Arena::Shared, Arena::Ordinary][(draw >> 63) as usize], Strides::Dense);
        let mut tensors = Transfer::new(fixture, &[2, 0, 1], DType::Bf16, [1, 2048], spares);
        let before = own.simulation.costs(rank.index()).turns;
        [false, true].into_iter().for_each(|sums| attempt(fixture, &mut tensors, sums).unwrap());
        if rank.is_last() {
            let turns = own.simulation.costs(rank.index()).turns - before;
            own.simulation.stop(rank.index(), draw % turns, LONG_STOP);
        }
        rank.barrier();

        let start = rank.clock();
        let mut calls = [false, true].into_iter().cycle();
        let error = calls.try_for_each(|sums| attempt(fixture, &mut tensors, sums)).unwrap_err();
        if rank.is_last() {
            assert!(matches!(error, Error::Timeout { .. }), "{error}");
        } else {
            assert_names_the_last(rank, &error);
            assert!(rank.clock() - start < TIMEOUT + GRACE, "it took {:?}", rank.clock() - start);
        }
    });
}
