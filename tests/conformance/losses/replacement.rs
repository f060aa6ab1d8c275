//! A decode loop of processes, of which a random one is killed and replaced again and again.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use bytemuck::{Pod, Zeroable};
use ferro_ep::memory::Location;
use ferro_ep::reference::noise::Seed;
use ferro_ep::{Backend, Error};

use super::GRACE;
use super::folder::{FolderGroup, await_file, write_atomically};
use super::job::Victim;
use crate::gpu::graphs::capture;
use crate::gpu::new_stream;
use crate::harness::{Call, EXPERT_MAJOR, Prepared, Rank, RankFixture, Step, TestConfig};

/// In a rank: its number, its first generation and the folder.
const ORDER: &str = "FERRO_EP_TEST_REPLACEMENT";
const RANKS: usize = 4;
const DEADLINE: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(60);

/// The rank whose death ends a generation.
fn victim_of(generation: usize) -> usize {
    Seed(7).word(generation) as usize % RANKS
}

/// What a rank says once it has made a right step in a generation.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Report {
    pause_micros: usize,
    /// The descriptors and the mappings of shared host memory that it has gained in its life.
    gained: [usize; 2],
    free_gpu_mib: usize,
}

impl Report {
    fn path(folder: &Path, generation: usize, rank: usize) -> PathBuf {
        folder.join(format!("report-{generation}-{rank}"))
    }

    fn new(pause: Duration, location: &Location, at_first: &mut Option<[usize; 2]>) -> Self {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().count();
        let mappings = fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count();
        let first = at_first.get_or_insert([descriptors, mappings]);
        Self {
            pause_micros: pause.as_micros() as usize,
            gained: [descriptors.saturating_sub(first[0]), mappings.saturating_sub(first[1])],
            free_gpu_mib: match location {
                Location::Cuda(_) => cudarc::driver::result::mem_get_info().unwrap().0 >> 20,
                _ => 0,
            },
        }
    }

    fn read(path: &Path) -> Self {
        let bytes = await_file(path, Instant::now() + PATIENCE).expect("a rank has failed");
        bytemuck::pod_read_unaligned(&bytes)
    }
}

pub fn kill_and_replace(test_config: TestConfig, losses: usize) {
    if let Ok(order) = env::var(ORDER) {
        let [rank, generation, folder] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            panic!()
        };
        let (rank, generation) = (rank.parse().unwrap(), generation.parse().unwrap());
        nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL).unwrap();
        return serve(test_config, Path::new(folder), rank, generation..losses + 1);
    }
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let test = thread::current().name().unwrap().to_owned();
    let start = |rank, generation| {
        Victim::start(&test, ORDER, format!("{rank} {generation} {}", folder.display()))
    };
    let mut processes: Vec<_> = (0..RANKS).map(|rank| start(rank, 0)).collect();
    let mut generations = Vec::new();
    for generation in 0..=losses {
        write_atomically(&folder.join(format!("begin-{generation}")), &[]);
        let read = |rank| Report::read(&Report::path(folder, generation, rank));
        generations.push(Vec::from_iter((0..RANKS).map(read)));
        if generation < losses {
            // The newcomer stands by, so that the pause does not hold the start of a process.
            let newcomer = start(victim_of(generation), generation + 1);
            await_file(
                &folder.join(format!("ready-{}", generation + 1)),
                Instant::now() + PATIENCE,
            );
            thread::sleep(Duration::from_micros(Seed(8).word(generation) % 3000));
            processes[victim_of(generation)] = newcomer;
        }
    }
    processes.iter_mut().for_each(|process| assert!(process.succeeds()));

    let reports = generations.concat();
    let pause =
        Duration::from_micros(reports.iter().map(|it| it.pause_micros as u64).max().unwrap());
    let [first, last] = [1, losses].map(|generation| generations[generation][0].free_gpu_mib);
    println!("the longest pause is {pause:?}; free GPU memory went from {first} to {last} MiB");
    assert!(pause < DEADLINE + GRACE);
    assert!(reports.iter().all(|report| report.gained == [0, 0]), "{generations:?}");
    // Each rank's heap has 64 MiB.
    assert!(last + 32 > first);
}

fn serve(test_config: TestConfig, folder: &Path, own: usize, generations: std::ops::Range<usize>) {
    let group =
        |generation| FolderGroup::new(folder.join(format!("group-{generation}")), own, RANKS);
    let first = group(generations.start);
    let rank = Rank { group: &first, test_config };
    let config = rank.config(16, 272, 4).timeout(DEADLINE);
    // SAFETY: the library would load it likewise. That takes 200 ms of a process's start.
    let _libfabric = unsafe { libloading::Library::new("libfabric.so.1") };
    write_atomically(&folder.join(format!("ready-{}", generations.start)), &[]);
    await_file(&folder.join(format!("begin-{}", generations.start)), Instant::now() + PATIENCE);

    let mut fixture = RankFixture::new(rank, rank.join(&first, config));
    let step = Step { layout: EXPERT_MAJOR, tokens: vec![16, 5], ..Step::default() };
    let mut prepared = Prepared::new(&mut fixture, &step);
    let calls = [Call::Dispatch, Call::Combine];
    // A rank keeps one graph for its whole life. No other rank is there to meet at its capture.
    let mut alone =
        FolderGroup::new(folder.join(format!("alone-{own}-{}", generations.start)), 0, 1);
    alone.present = 0;
    let graph = (test_config.backend == Backend::Cuda).then(|| {
        let stream = new_stream(&fixture);
        fixture.buffer.set_stream(&stream).unwrap();
        fixture.rank.group = &alone;
        let graph = capture(&mut fixture, &stream, |buffer| {
            calls.iter().try_for_each(|&call| prepared.enqueue(buffer, call))
        });
        fixture.rank = rank;
        graph
    });
    let mut decode = |fixture: &mut RankFixture| {
        prepared.poison_outputs(fixture);
        match &graph {
            Some(graph) => graph.launch().unwrap(),
            None => {
                calls.iter().try_for_each(|&call| prepared.enqueue(&mut fixture.buffer, call))?
            }
        }
        fixture.buffer.synchronize()?;
        calls.iter().for_each(|&call| prepared.check(fixture, call));
        Ok::<_, Error>(())
    };

    let (mut paused, mut at_first) = (None, None);
    for generation in generations.clone() {
        let barrier = FolderGroup::new(folder.join(format!("met-{generation}")), own, RANKS);
        Rank { group: &barrier, test_config }.barrier();
        decode(&mut fixture).unwrap();
        let pause = paused.map_or(Duration::ZERO, |since: Instant| since.elapsed());
        let report = Report::new(pause, fixture.buffer.location(), &mut at_first);
        write_atomically(&Report::path(folder, generation, own), bytemuck::bytes_of(&report));
        if generation + 1 == generations.end {
            return fixture.into_buffer().close(&barrier).unwrap();
        }
        let error = loop {
            paused = Some(Instant::now());
            if let Err(error) = decode(&mut fixture) {
                break error;
            }
        };
        if own == victim_of(generation) {
            // A loaded machine has made it miss a deadline, and it is about to be killed.
            return thread::sleep(PATIENCE);
        }
        assert!(matches!(error, Error::Timeout { .. }), "{error}");
        fixture.buffer.regroup(&group(generation + 1)).unwrap();
    }
}
