//! Ranks that are killed or stopped by a signal.

mod folder;
mod job;
mod replacement;

use std::thread;
use std::time::{Duration, Instant};

use ferro_ep::group::Bootstrap;
use ferro_ep::memory::HandleKind::{Fd, Legacy};
use ferro_ep::memory::{Device, HandleKind, HeapOptions, Location, SymmetricHeap};
use ferro_ep::reference::noise::Seed;
use ferro_ep::{Backend, Buffer, ConfigBuilder, Error};
use nix::sys::signal::Signal;

use self::job::{Job, run_jobs};
use self::replacement::kill_and_replace;
use crate::harness::{Arena, EXPERT_MAJOR, LAYOUTS, Prepared, Rank, RankFixture, Step, TestConfig};
use crate::suite::Needs::{Gpu, Nothing};
use crate::suite::Test;

const DEADLINE: Duration = Duration::from_millis(1500);
const GRACE: Duration = Duration::from_secs(1);
const SET_UP_EXCHANGES: usize = 17;

/// With the smallest ring, a call takes many rounds of signals.
fn config(rank: Rank, handle: HandleKind) -> ConfigBuilder {
    rank.config(200, 64, 4).ring_bytes(0).handle(handle).timeout(DEADLINE)
}

fn step(seed: u64) -> Step {
    Step { tokens: vec![200, 40], hidden: 64, seed, ..Step::default() }
}

fn is_over_group(number: usize) -> bool {
    number % 10 == 9
}

fn ranks_of(number: usize) -> usize {
    3 + usize::from(is_over_group(number))
}

/// Makes calls until one fails, which must name the victim in time. Each one before must be right.
fn work_until_the_loss(fixture: &mut RankFixture, job: &Job, latency: bool) {
    let draw = |index| Seed(job.number as u64).word(index) as usize;
    let layout = if latency { EXPERT_MAJOR } else { LAYOUTS[draw(0) % 2] };
    let row_arenas = vec![[Arena::Shared, Arena::Ordinary][draw(1) % 2]];
    let mut prepared = Prepared::new(fixture, &Step { layout, row_arenas, ..step(1) });
    let calls = prepared.calls();
    let (fatal_turn, delay) = (draw(2) % (2 * calls.len()), draw(3) as u64 % 1500);
    let signal = if draw(4) % 4 == 0 { Signal::SIGSTOP } else { Signal::SIGKILL };

    fixture.rank.barrier();
    thread::scope(|scope| {
        for (turn, &call) in calls.iter().cycle().enumerate() {
            prepared.poison_outputs(fixture);
            if turn == fatal_turn {
                // From here the signal lands before, in or after the call.
                fixture.rank.barrier();
                let send =
                    move || (thread::sleep(Duration::from_micros(delay)), job.signal(signal));
                (job.rank == 0).then(|| scope.spawn(send));
            }
            let (start, buffer) = (Instant::now(), &mut fixture.buffer);
            match prepared.enqueue(buffer, call).and_then(|()| buffer.synchronize()) {
                Ok(()) => prepared.check(fixture, call),
                Err(error) => {
                    assert!(start.elapsed() < DEADLINE + GRACE, "it took {:?}", start.elapsed());
                    let lost = [job.ranks - 1];
                    let names_it =
                        matches!(&error, Error::Timeout { missing, .. } if *missing == lost);
                    return assert!(names_it && turn >= fatal_turn, "in turn {turn}: {error}");
                }
            }
        }
    });
}

fn start_afresh(job: &Job, test_config: TestConfig, handle: HandleKind) {
    let group = job.group("afresh", job.ranks - 1);
    let rank = Rank { group: &group, test_config };
    rank.with(config(rank, handle), |fixture| step(2).run(fixture));
}

/// The survivors go on in the same buffer or in a new one, in turn. Four ranks make two NVLink
/// domains.
fn lose_a_rank_in_a_call(job: &Job, base: TestConfig, handle: HandleKind) {
    let latency = job.number % 4 >= 2;
    let test_config = if latency { base.latency() } else { base };
    let (all, mut others) = (job.group("all", job.ranks), job.group("others", job.ranks));
    let across = match is_over_group(job.number) {
        true => test_config.two_nodes().over_group(),
        false => test_config.two_nodes(),
    };
    let rank = Rank { group: &all, test_config: if job.ranks == 4 { across } else { test_config } };
    let mut fixture = RankFixture::new(rank, rank.buffer(config(rank, handle)));
    work_until_the_loss(&mut fixture, job, latency);

    others.present -= 1;
    fixture.rank.group = &others;
    fixture.rank.barrier();
    job.kill_victim();
    if job.number.is_multiple_of(2) {
        fixture.buffer.regroup(&job.group("survivors", job.ranks - 1)).unwrap();
        Step { masked: Some(job.ranks - 1), ..step(2) }.run_every_way(&mut fixture);
    } else {
        drop(fixture);
        start_afresh(job, test_config, handle);
    }
}

/// Job `n`'s victim dies at the `n`th exchange from the end of set-up, at which it has exported
/// or imported more or less of its memory.
fn lose_a_rank_in_set_up(job: &Job, test_config: TestConfig, handle: HandleKind) {
    let group = job.group("all", job.ranks);
    let rank = Rank { group: &group, test_config };
    let config = config(rank, handle).build().unwrap();
    let buffer = Buffer::new(&group, &config).unwrap();
    let exchanges = group.calls.get();
    buffer.close(&group).unwrap();
    assert!(exchanges <= SET_UP_EXCHANGES, "set-up has {exchanges} exchanges");

    let fatal = group.calls.get() + exchanges - 1 - job.number % exchanges;
    group.fatal_call.set(job.is_victim().then_some(fatal));
    group.timeout.set(2 * DEADLINE);
    let error = Buffer::new(&group, &config).unwrap_err();
    assert!(
        matches!(&error, Error::Absent { missing, .. } if *missing == [job.ranks - 1]),
        "{error}"
    );
    start_afresh(job, test_config, handle);
}

/// The survivor can still read and write all of a dead rank's heap, while other memory is in use.
fn outlive_an_exporter(job: &Job, backend: Backend, handle: HandleKind) {
    const BYTES: usize = 32 << 20;
    let location = match backend {
        Backend::Host => Location::Host,
        _ => Location::Cuda(Device::open(0).unwrap()),
    };
    let mut options = HeapOptions::default();
    (options.bytes, options.handle) = (BYTES, Some(handle));
    let filled = |group: &dyn Bootstrap, byte: u8| {
        let heap = SymmetricHeap::new(group, &location, &options).unwrap();
        // SAFETY: it is this rank's part of the heap, which nobody else uses yet.
        unsafe { location.write(heap.base(group.rank()).unwrap(), &vec![byte; BYTES]) }.unwrap();
        heap
    };
    let group = job.group("all", 2);
    let heap = filled(&group, job.rank as u8 + 1);
    group.all_gather(&[]).unwrap();
    if job.is_victim() {
        return thread::sleep(Duration::from_secs(60));
    }
    job.kill_victim();

    let _other = filled(&job.group("alone", 1), 9);
    let (theirs, mut found) = (heap.base(1).unwrap(), vec![0; BYTES]);
    for byte in [2, 3] {
        // SAFETY: the mapping lives as long as `heap`. What lies behind it is under test.
        unsafe {
            location.read(theirs, &mut found).unwrap();
            location.write(theirs, &vec![byte + 1; BYTES]).unwrap();
        }
        assert!(found == vec![byte; BYTES], "the memory has changed");
    }
}

fn a_hundred_ranks_are_lost_at_random_points() {
    run_jobs(100, 25, ranks_of, |job| lose_a_rank_in_a_call(job, TestConfig::HOST, Fd));
}

fn ranks_are_lost_across_domains() {
    run_jobs(4, 4, |_| 4, |job| lose_a_rank_in_a_call(job, TestConfig::HOST, Fd));
}

fn a_rank_is_killed_at_each_point_of_set_up() {
    let work = |job: &Job| lose_a_rank_in_set_up(job, TestConfig::HOST, Fd);
    run_jobs(SET_UP_EXCHANGES, SET_UP_EXCHANGES, |_| 3, work);
}

fn a_mapping_outlives_its_exporter() {
    run_jobs(1, 1, |_| 2, |job| outlive_an_exporter(job, Backend::Host, Fd));
}

fn gpu_ranks_are_lost_in_both_protocols(handle: HandleKind) {
    run_jobs(4, 1, ranks_of, |job| lose_a_rank_in_a_call(job, TestConfig::GPU, handle));
}

fn gpu_ranks_are_lost_across_domains() {
    run_jobs(4, 1, |_| 4, |job| lose_a_rank_in_a_call(job, TestConfig::GPU, Fd));
}

fn a_gpu_rank_is_killed_late_in_set_up(handle: HandleKind) {
    run_jobs(6, 6, |_| 2, |job| lose_a_rank_in_set_up(job, TestConfig::GPU, handle));
}

fn a_gpu_mapping_outlives_its_exporter(handle: HandleKind) {
    run_jobs(1, 1, |_| 2, |job| outlive_an_exporter(job, Backend::Cuda, handle));
}

/// The GPU tests must run without MPS, under which killing a client in mid-kernel may end the others.
#[rustfmt::skip]
pub const TESTS: &[Test] = &[
    ("a_hundred_ranks_are_lost_at_random_points", a_hundred_ranks_are_lost_at_random_points, Nothing),
    ("ranks_are_lost_across_domains", ranks_are_lost_across_domains, Nothing),
    ("a_rank_is_killed_at_each_point_of_set_up", a_rank_is_killed_at_each_point_of_set_up, Nothing),
    ("a_mapping_outlives_its_exporter", a_mapping_outlives_its_exporter, Nothing),
    ("fifty_ranks_are_replaced", || kill_and_replace(TestConfig::HOST.latency(), 50), Nothing),
    ("ranks_are_replaced_across_domains", || kill_and_replace(TestConfig::HOST.two_nodes(), 8), Nothing),
    ("gpu_replacements::in_one_domain", || kill_and_replace(TestConfig::GPU.latency(), 5), Gpu),
    ("gpu_replacements::across_domains", || kill_and_replace(TestConfig::GPU.latency().two_nodes(), 5), Gpu),
    ("gpu_by_fd::in_a_call", || gpu_ranks_are_lost_in_both_protocols(Fd), Gpu),
    ("gpu_by_fd::across_domains", gpu_ranks_are_lost_across_domains, Gpu),
    ("gpu_by_fd::late_in_set_up", || a_gpu_rank_is_killed_late_in_set_up(Fd), Gpu),
    ("gpu_by_fd::an_exporter", || a_gpu_mapping_outlives_its_exporter(Fd), Gpu),
    ("gpu_by_legacy_handle::in_a_call", || gpu_ranks_are_lost_in_both_protocols(Legacy), Gpu),
    ("gpu_by_legacy_handle::late_in_set_up", || a_gpu_rank_is_killed_late_in_set_up(Legacy), Gpu),
    ("gpu_by_legacy_handle::an_exporter", || a_gpu_mapping_outlives_its_exporter(Legacy), Gpu),
];
