//! Long runs, which need the GPU to themselves.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use cudarc::driver::result;
use ferro_ep::{Backend, Buffer, DType, Memory, Tensor, View, ViewMut};

use super::graphs::capture;
use super::new_stream;
use crate::harness::{Arena, Call, Prepared, Rank, RankFixture, Step, TestConfig};
use crate::scenarios::random::steps;
use ferro_ep::reference::noise::Seed;

const LAYERS: usize = 32;

/// Some memory before and after calls whose results the oracle has checked. Repeating those is then
/// checked at the speed of a copy.
struct Snapshot {
    view: View<'static>,
    before: Tensor,
    after: Vec<u8>,
}

impl Snapshot {
    fn before(buffer: &mut Buffer, address: u64, bytes: usize) -> Self {
        // SAFETY: the callers name part of an arena, which outlives the snapshot.
        let view = unsafe { View::from_raw(address, DType::U8, [bytes, 1], [1, 1], Backend::Cuda) };
        let mut before = buffer.alloc([bytes, 1], DType::U8, Memory::Ordinary).unwrap();
        buffer.copy(view, before.view_mut()).unwrap();
        Self { view, before, after: Vec::new() }
    }

    /// Takes the memory as right the first time. Then it restores the first contents.
    fn check(&mut self, buffer: &mut Buffer, ignored: &[u64]) {
        let (start, mut found) = (self.view.address(), buffer.read::<u8>(self.view).unwrap());
        for address in ignored {
            if let Some(byte) = found.get_mut(address.wrapping_sub(start) as usize) {
                *byte = 0;
            }
        }
        if self.after.is_empty() {
            self.after = found;
        } else if found != self.after {
            let byte = found.iter().zip(&self.after).position(|(found, right)| found != right);
            panic!("byte {byte:?} differs from the run that the oracle checked");
        }
        // SAFETY: no call is using the memory.
        buffer.copy(self.before.view(), unsafe { ViewMut::from_view(self.view) }).unwrap();
    }
}

/// Free GPU memory, open descriptors and resident pages.
pub fn resources(rank: Rank) -> Option<[usize; 3]> {
    rank.barrier();
    let found = (rank.index() == 0).then(|| {
        let statm = fs::read_to_string("/proc/self/statm").unwrap();
        let resident = statm.split(' ').nth(1).unwrap().parse().unwrap();
        [
            result::mem_get_info().unwrap().0,
            fs::read_dir("/proc/self/fd").unwrap().count(),
            resident,
        ]
    });
    rank.barrier();
    found
}

/// Mostly none, and at times long enough for peers to leave their fast wait.
fn delay(draw: u64) {
    let micros = match draw % 4096 {
        0 => 1500,
        1..64 => draw >> 32 & 127,
        _ => return,
    };
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(micros) {
        thread::yield_now();
    }
}

/// Random layers with their plans in the arena, and the bytes that number each plan's routing.
fn layers(fixture: &mut RankFixture) -> (Vec<Prepared>, Vec<u64>) {
    let small = |step: Step| Step { tokens: step.tokens.iter().map(|n| n % 20).collect(), ..step };
    let (mut layers, mut numbers) = (Vec::new(), Vec::new());
    for step in steps().take(LAYERS).map(small) {
        let mut layer = Prepared::new(fixture, &step);
        let spec = layer.placement.spec(fixture.rank.index()).row_budget(layer.plan.row_budget());
        let address = fixture.cut(Arena::Ordinary, fixture.buffer.plan_bytes(spec).unwrap());
        // SAFETY: the memory is the plan's alone, and outlives it.
        layer.plan = unsafe { fixture.buffer.plan_at(spec, address, None) }.unwrap();
        numbers.extend(layer.plan.overflow().address() + 4..layer.plan.expert_counts().address());
        layers.push(layer);
    }
    (layers, numbers)
}

/// Both protocols, every payload, graphs, eager and split calls, in random order, with random
/// delays and SM budgets. Every output and plan is checked every time.
pub fn a_million_mixed_calls() {
    TestConfig::GPU.latency().on_threads(4, |rank: Rank| {
        let wanted = env::var("FERRO_EP_SOAK_CALLS").map_or(1_000_000, |n| n.parse().unwrap());
        rank.with(rank.config(20, 640, 32).ring_bytes(0), |fixture| {
            let stream = new_stream(fixture);
            fixture.buffer.set_stream(&stream).unwrap();
            let start = fixture.mark();
            let (mut layers, numbers) = layers(fixture);
            let graphs: Vec<_> = (layers.iter_mut())
                .map(|layer| capture(fixture, &stream, |buffer| layer.enqueue_all(buffer)))
                .collect();
            let mut snapshots = [Arena::Ordinary, Arena::Shared].map(|arena| {
                let [first, end] = [&start, &fixture.mark()].map(|mark| mark[arena as usize].start);
                Snapshot::before(&mut fixture.buffer, first, (end - first) as usize)
            });

            let calls_a_round: usize = layers.iter().map(|layer| layer.calls().len()).sum();
            let (rounds, mut warm) = (usize::div_ceil(wanted, calls_a_round), None);
            for round in 0..rounds {
                let (seed, mut order) = (Seed(round as u64), Vec::from_iter(0..LAYERS));
                order.sort_by_key(|&layer| seed.word(layer));
                let mut draws = (0..).map(|turn| seed.nth(rank.index()).word(turn));
                let mut draw = || draws.next().unwrap();
                let outcome = fixture.run_collective(|buffer| {
                    for index in order {
                        delay(draw());
                        buffer.set_sms(1 + draw() as usize % 16);
                        if draw() % 2 == 0 {
                            graphs[index].launch().unwrap();
                            continue;
                        }
                        for call in layers[index].calls() {
                            delay(draw());
                            if matches!(call, Call::Dispatch | Call::Combine) && draw() % 4 == 0 {
                                let pending = layers[index].start(buffer, call)?;
                                buffer.finish(pending)?;
                            } else {
                                layers[index].enqueue(buffer, call)?;
                            }
                        }
                    }
                    Ok(())
                });
                outcome.unwrap();
                if round == 0 {
                    layers.iter().for_each(|layer| layer.check_all(fixture));
                }
                snapshots.iter_mut().for_each(|it| it.check(&mut fixture.buffer, &numbers));
                if round == rounds / 10 {
                    warm = resources(rank);
                }
            }
            if let Some((warm, end)) = warm.zip(resources(rank)) {
                let calls = rounds * calls_a_round;
                println!("{calls} calls a rank; resources went from {warm:?} to {end:?}");
                // The allocator may keep or return a few of the copies that the checks make.
                assert!(end[..2] == warm[..2] && end[2] < warm[2] + 4096);
            }
        });
    });
}

/// A bulk load that refilled shared memory too early would show here as a rare wrong sum.
pub fn thousands_of_wide_sums_for_one_rank() {
    TestConfig::GPU.on_threads(2, |rank: Rank| {
        rank.with(rank.config(1024, 7168, 2), |fixture| {
            for arena in [Arena::Shared, Arena::Ordinary] {
                let (tokens, row_arenas, mark) = (vec![1024, 0], vec![arena], fixture.mark());
                let step = Step { tokens, hidden: 7168, topk: 2, row_arenas, ..Step::default() };
                let mut prepared = Prepared::new(fixture, &step);
                prepared.run_call(fixture, Call::Route);
                let sums = prepared.combined.view();
                let mut snapshot = Snapshot::before(
                    &mut fixture.buffer,
                    sums.address(),
                    sums.shape()[0] * 7168 * 2,
                );
                for round in 0..1000 {
                    fixture
                        .run_collective(|buffer| prepared.enqueue(buffer, Call::Combine))
                        .unwrap();
                    if round == 0 {
                        prepared.check(fixture, Call::Combine);
                    }
                    snapshot.check(&mut fixture.buffer, &[]);
                }
                fixture.rewind(mark);
            }
        });
    });
}
