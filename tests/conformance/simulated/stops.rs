//! Ranks that stop in the middle of a call and come back long after, or that are not mapped.

use std::iter;
use std::time::Duration;

use ferro_ep::reference::noise::Seed;
use ferro_ep::{ConfigBuilder, DType, Error};

use crate::RANKS;
use crate::harness::Call::*;
use crate::harness::simulator::{SimulatedRank, seed, simulate};
use crate::harness::{Arena, Call, EXPERT_MAJOR, Guarded, LAYOUTS, Prepared, Rank, RankFixture};
use crate::harness::{Step, TestConfig};

pub(super) const TIMEOUT: Duration = Duration::from_millis(300);
/// How much longer than the timeout a failing call may take.
pub(super) const GRACE: Duration = Duration::from_secs(1);
/// Outlasts all that the other ranks do meanwhile.
pub(super) const LONG_STOP: Duration = Duration::from_secs(10);
/// After so many low-latency calls, every low-latency buffer has been reused.
const LL_BUFFERS: usize = 4;

pub(super) fn config(rank: Rank) -> ConfigBuilder {
    rank.config(20, 64, 4).ring_bytes(0).timeout(TIMEOUT).mask_with_any_handle(true)
}

pub(super) fn step(rank: Rank) -> Step {
    let (tokens, row_arenas) = (vec![9, 20, 3], vec![Arena::Shared, Arena::Ordinary]);
    let experts = 2 * rank.count() + 1;
    Step { tokens, hidden: 64, experts, layout: EXPERT_MAJOR, row_arenas, ..Step::default() }
}

/// Another routing of more tokens, without the last rank.
fn survivors_step(rank: Rank) -> Step {
    Step { tokens: vec![20], masked: Some(rank.count() - 1), seed: 2, ..step(rank) }
}

/// Makes one call with no barrier around it. If it succeeds, its results must be right.
pub(super) fn attempt(
    fixture: &mut RankFixture,
    prepared: &mut Prepared,
    call: Call,
) -> ferro_ep::Result<()> {
    prepared.poison_outputs(fixture);
    prepared.enqueue(&mut fixture.buffer, call).and_then(|()| fixture.buffer.synchronize())?;
    prepared.check(fixture, call);
    Ok(())
}

/// Makes `calls` once, and then arranges for the last rank to stop at some point of their next run.
fn plan_a_stop(fixture: &mut RankFixture, prepared: &mut Prepared, calls: &[Call], draw: u64) {
    plan_a_stop_of(LONG_STOP, fixture, prepared, calls, draw);
}

fn plan_a_stop_of(
    duration: Duration,
    fixture: &mut RankFixture,
    prepared: &mut Prepared,
    calls: &[Call],
    draw: u64,
) {
    let (rank, simulation) = (fixture.rank, SimulatedRank::current().unwrap().simulation);
    let before = simulation.costs(rank.index()).turns;
    calls.iter().for_each(|&call| prepared.run_call(fixture, call));
    if rank.is_last() {
        let turns = simulation.costs(rank.index()).turns - before;
        simulation.stop(rank.index(), draw % turns, duration);
    }
    rank.barrier();
}

/// The last rank makes `calls` over and over, and must in the end be told that it is masked.
fn come_back(fixture: &mut RankFixture, prepared: &mut Prepared, calls: &[Call]) {
    let outcome = calls.iter().cycle().try_for_each(|&call| attempt(fixture, prepared, call));
    assert!(matches!(outcome, Err(Error::Masked { .. })), "{outcome:?}");
}

pub(super) fn assert_names_the_last(rank: Rank, error: &Error) {
    let last = [rank.count() - 1];
    assert!(matches!(error, Error::Timeout { missing, .. } if *missing == last), "{error}");
}

/// Runs `trial` on one buffer with one random number after another.
pub(super) fn trials(
    test_config: TestConfig,
    ranks: usize,
    count: usize,
    config: impl Fn(Rank) -> ConfigBuilder + Sync,
    trial: impl Fn(&SimulatedRank, &mut RankFixture, u64) + Sync,
) {
    simulate(test_config.domains(ranks), seed(), |own| {
        let rank = test_config.rank(own);
        rank.with(config(rank), |fixture| {
            for index in 0..count {
                let mark = fixture.mark();
                trial(own, fixture, Seed(seed()).word(index));
                // This cancels a stop that has not come.
                own.simulation.stop(rank.index(), 0, Duration::ZERO);
                fixture.buffer.regroup(own).unwrap();
                fixture.rewind(mark);
            }
        });
    });
}

/// The others must name the stopped rank in time, and work without it before and after its return.
pub(super) fn lose_a_rank(own: &SimulatedRank, fixture: &mut RankFixture, draw: u64) {
    let (rank, is_small) = (fixture.rank, fixture.rank.count() == RANKS);
    let layout = if draw >> 63 == 1 { LAYOUTS[0] } else { EXPERT_MAJOR };
    let mut lost = Step { layout, ..step(rank) };
    // If all ranks' rows are shared, a low-latency combine pulls them.
    lost.row_arenas.truncate(1 + (draw >> 62 & 1) as usize);
    let mut prepared = Prepared::new(fixture, &lost);
    let calls = if is_small { prepared.calls() } else { vec![Dispatch, Combine] };
    plan_a_stop(fixture, &mut prepared, &calls, draw);
    if rank.is_last() {
        return come_back(fixture, &mut prepared, &calls);
    }

    let mut start = rank.clock();
    let outcome = calls.iter().cycle().try_for_each(|&call| {
        start = rank.clock();
        attempt(fixture, &mut prepared, call)
    });
    assert_names_the_last(rank, &outcome.unwrap_err());
    assert!(rank.clock() - start < TIMEOUT + GRACE, "it took {:?}", rank.clock() - start);

    fixture.buffer.regroup(&own.without_the_last()).unwrap();
    let mut later = Prepared::new(fixture, &survivors_step(rank));
    attempt(fixture, &mut later, Dispatch).unwrap();
    rank.sleep(LONG_STOP + GRACE);
    attempt(fixture, &mut later, Combine).unwrap();
}

pub fn a_rank_is_lost_in_the_throughput_protocol() {
    trials(TestConfig::SIMULATED, RANKS, 16, config, lose_a_rank);
}

pub fn a_rank_is_lost_in_the_low_latency_protocol() {
    trials(TestConfig::SIMULATED.latency(), RANKS, 16, config, lose_a_rank);
}

fn lose_a_rank_in_a_combine(count: usize, step: &Step) {
    let config = |rank: Rank| rank.config(step.tokens[0], step.hidden, step.topk).timeout(TIMEOUT);
    trials(TestConfig::SIMULATED.latency(), RANKS, count, config, |_, fixture, draw| {
        let (rank, mut prepared) = (fixture.rank, Prepared::new(fixture, step));
        prepared.run_call(fixture, Dispatch);
        plan_a_stop(fixture, &mut prepared, &[Combine], draw);
        let mut outcomes = iter::repeat_with(|| attempt(fixture, &mut prepared, Combine));
        let error = outcomes.find_map(Result::err).unwrap();
        if !rank.is_last() {
            assert_names_the_last(rank, &error);
        }
    });
}

/// A rank that waits between its slices must still send them all, or it would seem to be missing.
pub fn a_rank_is_lost_between_the_slices_of_a_combine() {
    lose_a_rank_in_a_combine(4, &Step::in_slices());
}

/// Its combine offers all rows, and pushes none.
fn offered_step() -> Step {
    let (tokens, row_arenas) = (vec![12], vec![Arena::Shared]);
    Step { tokens, hidden: 64, layout: LAYOUTS[0], row_arenas, ..Step::default() }
}

/// A rank that has only offers to send may set its flags first, and stop before it makes them.
pub fn a_rank_is_lost_while_it_makes_offers() {
    lose_a_rank_in_a_combine(32, &offered_step());
}

/// The stop outlasts the brief waits, but not the timeout. The others overwrite their rows as soon
/// as their combine ends.
pub fn offered_rows_outlast_a_reader_that_stops() {
    trials(TestConfig::SIMULATED.latency(), RANKS, 32, config, |_, fixture, draw| {
        let mut prepared = Prepared::new(fixture, &offered_step());
        prepared.run_call(fixture, Dispatch);
        plan_a_stop_of(TIMEOUT / 3, fixture, &mut prepared, &[Combine], draw);
        prepared.poison_outputs(fixture);
        prepared.enqueue(&mut fixture.buffer, Combine).unwrap();
        fixture.buffer.copy(prepared.received.view(), prepared.expert_rows.view_mut()).unwrap();
        fixture.buffer.synchronize().unwrap();
        prepared.check(fixture, Combine);
    });
}

fn lose_one_of(ranks: usize) {
    let tma = TestConfig::SIMULATED;
    for test_config in [tma, TestConfig::PLAIN_LOADS.simulated(), tma.latency()] {
        trials(test_config, ranks, 1, config, lose_a_rank);
    }
}

pub fn one_of_33_ranks_is_lost() {
    lose_one_of(33);
}

pub fn one_of_72_ranks_is_lost() {
    lose_one_of(72);
}

pub fn every_absent_rank_is_named() {
    const ABSENT: [usize; 2] = [1, 3];
    let run = |rank: Rank| {
        rank.with(config(rank), |fixture| {
            let mut prepared = Prepared::new(fixture, &step(rank));
            if ABSENT.contains(&rank.index()) {
                return;
            }
            match attempt(fixture, &mut prepared, Dispatch) {
                Err(Error::Timeout { missing, .. }) => assert_eq!(missing, ABSENT),
                outcome => panic!("the call ended with {outcome:?}"),
            }
        });
    };
    TestConfig::SIMULATED.on_threads(4, run);
    TestConfig::SIMULATED.latency().on_threads(4, run);
}

/// Moves the plan between guards, which show any write outside it.
pub(super) fn guard_plan(fixture: &mut RankFixture, prepared: &mut Prepared) -> Guarded {
    let spec = prepared.placement.spec(fixture.rank.index()).row_budget(prepared.plan.row_budget());
    let bytes = fixture.buffer.plan_bytes(spec).unwrap();
    let memory = Guarded::output(fixture, Arena::Ordinary, DType::U8, [1, bytes]);
    // SAFETY: that part of the arena is left to the plan, which the buffer outlives.
    prepared.plan = unsafe { fixture.buffer.plan_at(spec, memory.view().address(), None) }.unwrap();
    memory
}

/// The last rank stops in `call`. If the others complete it, they mask that rank and go on, so that
/// it may find their later calls' data when it comes back.
pub(super) fn mask_after(call: Call, own: &SimulatedRank, fixture: &mut RankFixture, draw: u64) {
    let rank = fixture.rank;
    let mut prepared = Prepared::new(fixture, &step(rank));
    let memory = guard_plan(fixture, &mut prepared);

    plan_a_stop(fixture, &mut prepared, &[call], draw);
    if rank.is_last() {
        come_back(fixture, &mut prepared, &[call]);
    } else {
        let survivors = own.without_the_last();
        let has_failed = attempt(fixture, &mut prepared, call).is_err();
        if rank.test_config.rank(&survivors).sum(has_failed.into()) == 0 {
            fixture.buffer.mask(rank.count() - 1).unwrap();
        } else {
            fixture.buffer.regroup(&survivors).unwrap();
        }
        let mut later = Prepared::new(fixture, &survivors_step(rank));
        (0..LL_BUFFERS).for_each(|_| attempt(fixture, &mut later, call).unwrap());
    }
    fixture.buffer.regroup(own).unwrap();
    memory.read(fixture, "the plan");
}

pub fn a_rank_that_is_masked_while_it_routes_takes_no_wrong_entry() {
    trials(TestConfig::SIMULATED, RANKS, 32, config, |own, fixture, draw| {
        mask_after(Route, own, fixture, draw)
    });
}

pub fn a_rank_that_is_masked_while_it_pulls_takes_no_wrong_row() {
    trials(TestConfig::SIMULATED.latency(), RANKS, 16, config, |own, fixture, draw| {
        mask_after(Dispatch, own, fixture, draw)
    });
}

/// As the last test, but the kernels do the masking.
pub fn a_rank_that_goes_missing_while_it_pulls_takes_no_wrong_row() {
    let config: fn(Rank) -> _ = |rank| config(rank).mask_missing(true);
    trials(TestConfig::SIMULATED.latency(), RANKS, 16, config, |own, fixture, draw| {
        let rank = fixture.rank;
        // With rows of another length in each trial, an old flag cannot pass for a new one.
        let hidden = 16 * (1 + (draw >> 62) as usize);
        let mut prepared = Prepared::new(fixture, &Step { hidden, ..step(rank) });
        plan_a_stop(fixture, &mut prepared, &[Dispatch], draw);
        if rank.is_last() {
            let mut outcomes = iter::repeat_with(|| attempt(fixture, &mut prepared, Dispatch));
            return drop(outcomes.find(Result::is_err));
        }
        let buffer = &mut fixture.buffer;
        while buffer.masked_ranks().is_ok_and(|masked| masked.is_empty()) && buffer.poll().is_ok() {
            prepared.enqueue(buffer, Dispatch).unwrap();
        }
        // If the stopped rank's flags reached only one of the others, that one may mask the other,
        // which is still waiting a call behind. That rank must then know it.
        let masks_both = buffer.masked_ranks().is_ok_and(|masked| masked.len() > 1);
        if rank.test_config.rank(&own.without_the_last()).sum(masks_both.into()) > 0 {
            let outcome = buffer.synchronize();
            return assert!(
                masks_both || matches!(outcome, Err(Error::Masked { .. })),
                "{outcome:?}"
            );
        }
        // Otherwise, a rank that stops in the middle of its send is not masked but times out.
        if let Err(error) = buffer.synchronize() {
            return assert_names_the_last(rank, &error);
        }
        let mut later = Prepared::new(fixture, &survivors_step(rank));
        (0..LL_BUFFERS).for_each(|_| attempt(fixture, &mut later, Dispatch).unwrap());
    });
}

/// The first and the last rank do not map each other. The simulator fails if either touches the
/// other's memory.
pub fn a_rank_that_is_not_mapped_is_never_touched_and_is_named() {
    let run = |rank: Rank, own: &SimulatedRank, call| {
        rank.with(config(rank), |fixture| {
            let mut prepared = Prepared::new(fixture, &step(rank));
            prepared.run_call(fixture, Dispatch);
            let opposite = RANKS - 1 - rank.index();
            if opposite == rank.index() {
                // The middle rank reaches both, so it may succeed.
                return drop(attempt(fixture, &mut prepared, call));
            }
            own.simulation.unmap(rank.index(), opposite);
            match attempt(fixture, &mut prepared, call) {
                Err(Error::Timeout { missing, .. }) => assert_eq!(missing, [opposite], "{call:?}"),
                outcome => panic!("{call:?} ended with {outcome:?}"),
            }
        });
    };
    for test_config in [TestConfig::SIMULATED, TestConfig::SIMULATED.latency()] {
        for call in [Dispatch, DispatchPlanned, Combine, CombineBackward, CombineWeights] {
            simulate(RANKS, seed(), |own| run(test_config.rank(own), own, call));
        }
    }
}
