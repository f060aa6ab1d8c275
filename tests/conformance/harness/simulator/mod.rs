//! Ranks whose GPUs are simulated: see docs/simulator.md.

mod library;
mod simulation;

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use ferro_ep::Error;
use ferro_ep::group::Bootstrap;
use ferro_ep::testing::{Links, Rack};

pub use self::simulation::Simulation;

/// The seed with which nothing is random, and every link has the latency [`STEADY_LATENCY`].
pub const STEADY: u64 = 0;
pub const STEADY_LATENCY: Duration = Duration::from_micros(20);

/// The seed of this run of the tests.
pub fn seed() -> u64 {
    1 + env::var("FERRO_EP_TEST_SEED").map_or(0, |seed| seed.parse().unwrap())
}

/// One rank of a simulation, and its group.
#[derive(Clone)]
pub struct SimulatedRank {
    pub simulation: Arc<Simulation>,
    rank: usize,
    size: usize,
}

thread_local! {
    static CURRENT: RefCell<Option<SimulatedRank>> = const { RefCell::new(None) };
}

impl SimulatedRank {
    /// The rank that this thread is, if it is simulated.
    pub fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// This rank in the group of all but the last.
    pub fn without_the_last(&self) -> Self {
        Self { size: self.size - 1, ..self.clone() }
    }

    /// The network between NVLink domains.
    pub fn links(&self) -> &Links {
        self.simulation.network.links()
    }

    pub fn sleep(&self, duration: Duration) {
        self.simulation.sleep(self.rank, duration);
    }
}

impl Bootstrap for SimulatedRank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        let messages = self.simulation.all_gather(self.rank, self.size, bytes);
        messages.ok_or_else(|| Error::bootstrap("a rank has ended, or the simulation has failed"))
    }
}

/// Ends its rank however the thread ends.
struct Departure<'a>(&'a SimulatedRank);

impl Drop for Departure<'_> {
    fn drop(&mut self) {
        self.0.simulation.end(self.0.rank);
    }
}

/// The NVLink domain of each rank. A number stands for so many ranks in one.
pub struct Domains(pub Vec<usize>);

impl From<usize> for Domains {
    fn from(ranks: usize) -> Self {
        Self(vec![0; ranks])
    }
}

/// Runs `host` on a thread for each rank. Returns the simulation, and what each rank returned
/// unless one panicked.
pub fn try_simulate<T: Send>(
    ranks: impl Into<Domains>,
    seed: u64,
    host: impl Fn(&SimulatedRank) -> T + Sync,
) -> (Arc<Simulation>, Option<Vec<T>>) {
    let Domains(domains) = ranks.into();
    let size = domains.len();
    let simulation = Arc::new(Simulation::new(size, seed));
    let rack = Rack::new(&domains, simulation.clone());
    let run = |rank| {
        let own = SimulatedRank { simulation: simulation.clone(), rank, size };
        CURRENT.set(Some(own.clone()));
        let sleeper = own.clone();
        simulation.network.attach(rank, move |duration| {
            sleeper.sleep(duration);
            sleeper.simulation.failure().is_none()
        });
        let _departure = Departure(&own);
        rack.as_process(rank, || host(&own))
    };
    let results: Vec<_> = thread::scope(|scope| {
        let spawn = |rank| {
            let builder = thread::Builder::new().name(format!("rank {rank}"));
            builder.spawn_scoped(scope, move || run(rank)).unwrap()
        };
        let threads: Vec<_> = (0..size).map(spawn).collect();
        simulation.drive();
        threads.into_iter().map(|thread| thread.join().ok()).collect()
    });
    let results: Option<_> = results.into_iter().collect();
    if results.is_none() {
        // It would complain of what the panic left behind, and hide the cause.
        std::mem::forget(rack);
    }
    (simulation, results)
}

/// As [`try_simulate`], but neither a rank nor a GPU may fail.
pub fn simulate<T: Send>(
    ranks: impl Into<Domains>,
    seed: u64,
    host: impl Fn(&SimulatedRank) -> T + Sync,
) -> Vec<T> {
    let (simulation, results) = try_simulate(ranks, seed, host);
    match (simulation.failure(), results) {
        (None, Some(results)) => results,
        (Some(failure), _) => panic!("a simulated GPU failed: {failure}"),
        (None, None) => {
            panic!("a rank failed. The last long wait, if any:\n{}", simulation.last_standstill())
        }
    }
}
