//! A combine across NVLink domains that begins from the requests of the dispatch before it, and so
//! moves rows before the ranks have compared their calls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferro_ep::reference::noise::Seed;
use ferro_ep::testing::Fate;
use ferro_ep::{Buffer, ConfigBuilder, Error, Mode, Sum};

use super::network::{COUNTER_REPLIES, MODES};
use super::stops::{TIMEOUT, attempt, config, step, trials};
use crate::harness::Call::{self, *};
use crate::harness::simulator::{STEADY, SimulatedRank, simulate};
use crate::harness::{LAYOUTS, Prepared, Rank, RankFixture, Step, Weighting};

/// The most tokens, and the bytes of the ring: for one chunk, for several, and for so many that the
/// combine reuses frames though the dispatch does not.
const SIZES: [(usize, usize); 3] = [(20, 1 << 20), (70, 1 << 20), (200, 200 << 10)];

fn sized(rank: Rank, (tokens, ring_bytes): (usize, usize)) -> ConfigBuilder {
    rank.config(tokens, 64, 4).ring_bytes(ring_bytes).mask_with_any_handle(true)
}

fn one_chunk(rank: Rank) -> ConfigBuilder {
    config(rank).ring_bytes(SIZES[0].1)
}

/// How often a combine crosses the network in turn, and whether it replies before any request has
/// come.
fn trips(
    own: &SimulatedRank,
    fixture: &mut RankFixture,
    step: &Step,
    before: &[Call],
) -> (u32, bool) {
    const TRIP: Duration = Duration::from_millis(400);
    let (rank, mut prepared) = (fixture.rank, Prepared::new(fixture, step));
    before.iter().for_each(|&call| prepared.run_call(fixture, call));
    let has_replied = Arc::new(AtomicBool::new(false));
    let seen = has_replied.clone();
    own.links().set_fault(rank.index(), move |write| {
        seen.fetch_or(write.counter() >= COUNTER_REPLIES, Relaxed);
        write.delay = TRIP;
        Fate::Delivered
    });
    let start = rank.clock();
    prepared.enqueue(&mut fixture.buffer, Combine).unwrap();
    rank.sleep(TRIP / 2);
    let is_early = has_replied.load(Relaxed);
    fixture.buffer.synchronize().unwrap();
    let trips = (rank.clock() - start).div_duration_f64(TRIP) as u32;
    own.links().clear_fault(rank.index());
    prepared.check(fixture, Combine);
    (trips, is_early)
}

pub fn only_a_presummed_combine_after_its_dispatch_takes_one_trip() {
    for test_config in MODES {
        simulate(4, STEADY, |own| {
            let rank = test_config.two_nodes().rank(own);
            let usual = step(rank);
            rank.with(sized(rank, SIZES[0]), |fixture| {
                let mut trips = |step: &Step, before: &[_]| trips(own, fixture, step, before);
                assert_eq!(trips(&usual, &[Dispatch]), (1, true));
                assert_eq!(trips(&usual, &[Route, DispatchPlanned]), (1, true));
                assert_eq!(trips(&usual, &[Dispatch, CombineWeights]), (2, false));
                assert_eq!(trips(&Step { unsummed: true, ..step(rank) }, &[Dispatch]), (2, false));
            });
            // The later chunks wait for their requests. If they also wait for frames, none is early.
            for (size, expected) in SIZES[1..].iter().zip([(2, true), (5, false)]) {
                rank.with(sized(rank, *size), |fixture| {
                    let step = Step { tokens: vec![size.0], hidden: 64, ..step(rank) };
                    assert_eq!(trips(own, fixture, &step, &[Dispatch]), expected);
                });
            }
        });
    }
}

/// An early reply would free the frame of a request that is still on its way. The next request in
/// that frame would then overtake it, and be counted in its place.
pub fn a_slow_first_request_is_not_overtaken_in_its_frame() {
    for test_config in MODES {
        simulate(4, STEADY, |own| {
            let rank = test_config.two_nodes().rank(own);
            rank.with(sized(rank, SIZES[2]), |fixture| {
                let step = Step { tokens: vec![SIZES[2].0], hidden: 64, ..step(rank) };
                let mut prepared = Prepared::new(fixture, &step);
                prepared.run_call(fixture, Dispatch);
                let mut delay = Duration::from_millis(if rank.is_last() { 400 } else { 0 });
                own.links().set_fault(rank.index(), move |write| {
                    if write.counter() < COUNTER_REPLIES {
                        write.delay = std::mem::take(&mut delay);
                    }
                    Fate::Delivered
                });
                prepared.run_call(fixture, Combine);
                prepared.check(fixture, Combine);
            });
        });
    }
}

/// Two layers' dispatches and combines, of which the first combine may be early.
fn run_layers(
    buffer: &mut Buffer,
    rank: Rank,
    layers: &mut [Prepared; 2],
    seed: Seed,
) -> ferro_ep::Result<()> {
    let [first, second] = layers;
    let own = seed.nth(1 + rank.index());
    let pause =
        |index| rank.sleep(Duration::from_millis([0, 0, 1, 40][own.word(index) as usize % 4]));
    pause(0);
    if rank.test_config.mode == Mode::Throughput || seed.word(0).is_multiple_of(3) {
        for (index, layer) in [first, second].into_iter().enumerate() {
            layer.enqueue(buffer, Dispatch)?;
            pause(1 + index);
            layer.enqueue(buffer, Combine)?;
        }
        return Ok(());
    }
    // A rank that finishes the first dispatch last keeps the wrong requests, and is not early.
    let mut dispatches = [first.start(buffer, Dispatch)?, second.start(buffer, Dispatch)?];
    dispatches.rotate_left(own.word(3) as usize % 2);
    dispatches.into_iter().try_for_each(|pending| buffer.finish(pending))?;
    pause(1);
    let earlier = second.start(buffer, Combine)?;
    pause(2);
    let mut combines = [earlier, first.start(buffer, Combine)?];
    combines.rotate_left(own.word(4) as usize % 2);
    combines.into_iter().try_for_each(|pending| buffer.finish(pending))
}

/// The ranks differ in all that they may: their SMs, their pace, the order in which they finish,
/// whether they give weights, and whether they sum in rank order.
fn mix(count: usize, sizes: &[(usize, usize)]) {
    for (test_config, &size) in sizes.iter().flat_map(|size| MODES.map(|mode| (mode, size))) {
        let (config, most) = (|rank: Rank| sized(rank, size), size.0);
        trials(
            test_config.in_domains(|rank| rank % 5 / 2),
            5,
            count,
            config,
            |_, fixture, draw| {
                let (rank, seed) = (fixture.rank, Seed(draw));
                let own = |index| seed.named("own").nth(rank.index()).word(index) as usize;
                fixture.buffer.set_sms(1 + own(0) % 3);
                let mut layers = [0, 1].map(|layer| {
                    let kind = seed.named("kind").word(layer) % 4;
                    let is_compact = kind == 0 && rank.test_config.mode == Mode::Throughput;
                    let gives_weights = kind == 1 && own(1) % 2 == 0;
                    let step = Step {
                        tokens: vec![most / 2, most, 0, 3],
                        layout: LAYOUTS[usize::from(!is_compact)],
                        in_rank_order: is_compact && own(1) % 2 == 0,
                        unsummed: kind == 1,
                        weighting: if gives_weights {
                            Weighting::OfCall
                        } else {
                            Weighting::OfPlan
                        },
                        seed: seed.named("step").word(layer),
                        ..step(rank)
                    };
                    Prepared::new(fixture, &step)
                });
                fixture
                    .run_collective(|buffer| run_layers(buffer, rank, &mut layers, seed))
                    .unwrap();
                for layer in &layers {
                    [Dispatch, Combine].into_iter().for_each(|call| layer.check(fixture, call));
                }
            },
        );
    }
}

pub fn ranks_that_differ_as_they_may_get_the_right_sums() {
    mix(6, &SIZES[..1]);
}

pub fn ranks_that_differ_as_they_may_get_the_right_sums_at_every_size() {
    mix(24, &SIZES);
}

/// What one rank does in place of the combine.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    OtherCall(Call),
    OtherPlan,
    LongerRows,
    Unsummed,
    ShortInput,
    Absent,
}

fn go_wrong(own: &SimulatedRank, fixture: &mut RankFixture, fault: Fault, draw: u64) {
    let rank = fixture.rank;
    let odd = draw as usize % rank.count();
    let (is_odd, usual) = (odd == rank.index(), Step { hidden: 32, ..step(rank) });
    let mut older = Prepared::new(fixture, &usual);
    let own_step = match fault {
        Fault::LongerRows if is_odd => Step { hidden: 64, ..usual.clone() },
        Fault::Unsummed if is_odd => Step { weighting: Weighting::OfCall, ..usual.clone() },
        _ => usual.clone(),
    };
    let [mut dispatched, mut prepared] = [&usual, &own_step].map(|it| Prepared::new(fixture, it));
    older.run_call(fixture, Dispatch);
    dispatched.run_call(fixture, Dispatch);
    let routed = if is_odd && fault == Fault::OtherPlan { &mut older } else { &mut dispatched };
    std::mem::swap(&mut prepared.plan, &mut routed.plan);

    let outcome = fixture.run_collective(|buffer| {
        // The odd rank is the first or the last to come.
        if is_odd == (draw >> 63 == 1) {
            rank.sleep(TIMEOUT / 10);
        }
        match fault {
            Fault::OtherCall(call) if is_odd => prepared.enqueue(buffer, call),
            Fault::Absent if is_odd => Ok(()),
            Fault::ShortInput if is_odd => {
                let sum = Sum::new(prepared.expert_rows.view().slice(0..1)?).weighted();
                buffer.combine(&prepared.plan, sum, prepared.combined.view_mut())
            }
            _ => prepared.enqueue(buffer, Combine),
        }
    });
    let is_right = match (fault, &outcome) {
        (Fault::Absent, _) if is_odd => true,
        (Fault::Absent, Err(Error::Timeout { missing, .. })) => *missing == [odd],
        (Fault::ShortInput, Err(Error::RowBudget { .. })) => true,
        (Fault::Absent | Fault::ShortInput, _) => false,
        (_, outcome) => matches!(outcome, Err(Error::CallMismatch { .. })),
    };
    assert!(is_right, "{fault:?} on rank {odd}: {outcome:?}");
    if !is_odd {
        prepared.check_nan(fixture, Combine);
    }
    prepared.check_bounds(fixture);
    // A short input poisons nothing.
    if fault != Fault::ShortInput {
        fixture.buffer.regroup(own).unwrap();
    }
    [Dispatch, Combine].into_iter().for_each(|call| attempt(fixture, &mut older, call).unwrap());
}

pub fn a_rank_that_goes_wrong_after_a_dispatch_fails_the_combine_everywhere() {
    use Fault::*;
    let calls = [Dispatch, CombineBackward].map(OtherCall);
    for test_config in MODES {
        for fault in calls.into_iter().chain([OtherPlan, LongerRows, Unsummed, ShortInput, Absent])
        {
            trials(test_config.two_nodes(), 4, 2, one_chunk, |own, fixture, draw| {
                go_wrong(own, fixture, fault, draw)
            });
        }
    }
}

/// The last rank has sent its addends, and forwards for another domain, when the others mask it.
pub fn a_rank_that_is_masked_in_its_combine_changes_no_sum() {
    for test_config in MODES {
        trials(test_config.two_nodes(), 4, 4, one_chunk, |_, fixture, draw| {
            let rank = fixture.rank;
            let mut prepared = Prepared::new(fixture, &step(rank));
            prepared.run_call(fixture, Dispatch);
            if rank.is_last() {
                let outcome = attempt(fixture, &mut prepared, Combine);
                return assert!(matches!(outcome, Err(Error::Masked { .. })), "{outcome:?}");
            }
            rank.sleep(Duration::from_micros(1 << (draw % 16)));
            fixture.buffer.mask(rank.count() - 1).unwrap();
            prepared.lose_addends_of(fixture, &[rank.count() - 1]);
            attempt(fixture, &mut prepared, Combine).unwrap();
        });
    }
}
