//! What a suspension frees, and how long it takes. It needs the GPU to itself.

use std::time::{Duration, Instant};

use super::graphs::{capture, replay};
use super::new_stream;
use super::soak::resources;
use crate::harness::{Arena, EXPERT_MAJOR, FIGURES, Prepared, Rank, RankFixture, Step, TestConfig};

const CYCLES: usize = 100;

fn cycles(rank: Rank) {
    let config = || rank.config(128, 7168, 8).heap_bytes(512 << 20);
    // The buffers of a process share their kernels, which are no part of one buffer's memory.
    let first = rank.buffer(config().heap_bytes(0));
    let mut fixture = RankFixture::new(rank, rank.buffer(config()));
    let stream = new_stream(&fixture);
    fixture.buffer.set_stream(&stream).unwrap();
    let row_arenas = vec![Arena::Ordinary];
    let mut prepared =
        Prepared::new(&mut fixture, &Step { layout: EXPERT_MAJOR, row_arenas, ..Step::default() });
    let graph = capture(&mut fixture, &stream, |buffer| prepared.enqueue_all(buffer));

    let (mut times, mut awake, mut asleep) = (Vec::new(), Vec::new(), None);
    for _ in 0..CYCLES {
        awake.push(resources(rank));
        let suspending = timed(|| fixture.suspend());
        asleep = resources(rank);
        times.push(suspending + timed(|| fixture.resume()));
        prepared.poison_outputs(&mut fixture);
        replay(&mut fixture, &graph).unwrap();
        prepared.check_all(&mut fixture);
    }
    // The ordinary arena stays, so that the difference is the buffer's alone.
    let (buffer, _arena) = fixture.into_parts();
    buffer.close(rank.group).unwrap();
    let closed = resources(rank);
    first.close(rank.group).unwrap();

    let ([Some(warm), Some(last)], Some(asleep), Some(closed)) =
        ([awake[CYCLES / 10], awake[CYCLES - 1]], asleep, closed)
    else {
        return;
    };
    times.sort();
    let (freed, own, median) = (asleep[0] - last[0], closed[0] - last[0], times[CYCLES / 2]);
    println!(
        "{FIGURES}suspend frees {freed} of {own} bytes; with resume it takes {median:?}, and at most {:?}; \
         resources went from {warm:?} to {last:?}",
        times[CYCLES - 1]
    );
    assert!(freed * 100 >= own * 95 && median < Duration::from_millis(200));
    assert!(last[..2] == warm[..2] && last[2] < warm[2] + 4096);
}

fn timed(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

pub fn a_hundred_cycles() {
    let test = "gpu::sleep::a_hundred_cycles";
    TestConfig::GPU.latency().on_processes(8, test, &[("cycles", cycles)]);
}
