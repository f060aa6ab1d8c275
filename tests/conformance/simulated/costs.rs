//! Holds what each call asks of the links to the table of bounds in docs/simulator.md.

use std::fs;
use std::time::Duration;

use ferro_ep::group::Bootstrap;
use ferro_ep::reference::placement::Layout;

use crate::harness::simulator::{STEADY, STEADY_LATENCY, SimulatedRank, simulate};
use crate::harness::{Arena, Call, EXPERT_MAJOR, Prepared, RankFixture, Step, TestConfig};

const RANKS: usize = 8;
const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/simulator.md");
/// A bound may exceed what is measured by this factor, and no more, or it would guard nothing.
const SLACK: f64 = 1.05;

/// One rank's fences, round trips, bytes beyond those of the rows, and packets.
type Cost = [f64; 4];

fn measure(
    own: &SimulatedRank,
    fixture: &mut RankFixture,
    prepared: &mut Prepared,
    call: Call,
) -> Cost {
    let read = |fixture: &mut RankFixture| {
        let row_bytes = fixture.buffer.counters().unwrap().remote_bytes;
        (own.simulation.costs(own.rank()), own.simulation.now(), row_bytes)
    };
    let (before, start, row_bytes_before) = read(fixture);
    // This also requires that the counter of the rows' bytes has risen by the least possible.
    prepared.run_call(fixture, call);
    let (after, end, row_bytes_after) = read(fixture);
    let one_way_trips = (end - start).div_duration_f64(STEADY_LATENCY).round();
    [
        (after.fences - before.fences) as f64,
        one_way_trips / 2.0,
        (after.remote_bytes - before.remote_bytes) as f64
            - (row_bytes_after - row_bytes_before) as f64,
        (after.packets - before.packets) as f64,
    ]
}

/// Returns a message for each call whose row of the table, named `case`, does not fit it.
fn check(case: &str, config: TestConfig, step: &Step, calls: &[Call]) -> Vec<String> {
    let by_rank = simulate(RANKS, STEADY, |own| {
        let rank = config.rank(own);
        rank.with(rank.config(step.tokens[0], step.hidden, step.topk).sms(4), |fixture| {
            let mut prepared = Prepared::new(fixture, step);
            calls.iter().map(|&call| measure(own, fixture, &mut prepared, call)).collect::<Vec<_>>()
        })
    });
    let page = fs::read_to_string(PAGE).unwrap();
    let complaint = |(index, call): (usize, &Call)| {
        let most = [0_usize, 1, 2, 3].map(|column| {
            by_rank.iter().map(|costs: &Vec<Cost>| costs[index][column]).fold(0.0, f64::max)
        });
        let start = format!("| {case} | `{call:?}` |");
        let row = page.lines().find_map(|line| line.strip_prefix(&start)).unwrap_or_default();
        let bounds: Vec<f64> = row.split('|').flat_map(|cell| cell.trim().parse()).collect();
        let fits = |(cost, bound): (&f64, &f64)| cost <= bound && *bound <= cost * SLACK;
        (most.iter().zip(&bounds).filter(|&pair| fits(pair)).count() < most.len())
            .then(|| format!("{start} costs {most:?}, and its bounds are {bounds:?}"))
    };
    calls.iter().enumerate().filter_map(complaint).collect()
}

fn step(tokens: usize) -> Step {
    Step { tokens: vec![tokens], hidden: 1024, experts: 64, topk: 8, ..Step::default() }
}

pub fn the_throughput_protocol_keeps_its_bounds() {
    use Call::{Combine, CombineBackward, CombineWeights, Dispatch, DispatchPlanned, Route};
    let (compact, ordinary) = (step(64), vec![Arena::Ordinary]);
    let expert_major = Step { layout: EXPERT_MAJOR, ..step(64) };
    let staged = Step { row_arenas: ordinary, ..expert_major.clone() };
    let calls = [Route, DispatchPlanned, Combine, CombineBackward, CombineWeights];
    let complaints = [
        check("compact", TestConfig::SIMULATED, &compact, &calls[..3]),
        check("compact", TestConfig::SIMULATED, &compact, &[Dispatch]),
        check("expert-major", TestConfig::SIMULATED, &expert_major, &calls),
        check("expert-major, staged", TestConfig::SIMULATED, &staged, &calls[..3]),
        check("compact", TestConfig::PLAIN_LOADS.simulated(), &compact, &calls[..3]),
    ];
    assert!(complaints.iter().all(Vec::is_empty), "{complaints:#?}");
}

pub fn the_low_latency_protocol_keeps_its_bounds() {
    let pushed = Step { row_arenas: vec![Arena::Ordinary], ..step(32) };
    let cases = [
        ("low latency, 1 token", Step { layout: EXPERT_MAJOR, ..step(1) }),
        ("low latency, 32 tokens", Step { layout: EXPERT_MAJOR, ..pushed.clone() }),
        ("low latency, compact, 32 tokens", pushed),
        ("low latency, compact, 32 tokens, offered", step(32)),
    ];
    let complaints = cases.map(|(case, step)| {
        check(case, TestConfig::SIMULATED.latency(), &step, &[Call::Dispatch, Call::Combine])
    });
    assert!(complaints.iter().all(Vec::is_empty), "{complaints:#?}");
}

/// The fence takes one round trip and the flag half of one. The flag's acknowledgement, which the
/// table counts too, delays no result.
pub fn a_small_decode_call_takes_one_and_a_half_round_trips() {
    for (ranks, layout) in [(8, EXPERT_MAJOR), (8, Layout::Compact), (72, EXPERT_MAJOR)] {
        let step = Step { layout, hidden: 256, experts: 4 * ranks, ..step(4) };
        simulate(ranks, STEADY, |own| {
            let rank = TestConfig::SIMULATED.latency().rank(own);
            rank.with(rank.config(4, step.hidden, step.topk).sms(1), |fixture| {
                let mut prepared = Prepared::new(fixture, &step);
                for call in [Call::Dispatch, Call::Combine] {
                    rank.barrier();
                    let start = own.simulation.now();
                    prepared.run_call(fixture, call);
                    let end = Duration::from_nanos(own.simulation.costs(own.rank()).last_exit);
                    let one_way_trips = (end - start).div_duration_f64(STEADY_LATENCY).round();
                    assert_eq!(one_way_trips, 3.0, "{call:?} on {ranks} ranks");
                }
            });
        });
    }
}
