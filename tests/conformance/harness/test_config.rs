//! Runs a scenario on every rank of a group.

use std::mem::ManuallyDrop;
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{env, thread};

use cudarc::driver::sys::CUctx_flags;
use ferro_ep::group::{Bootstrap, MpiGroup, ThreadGroup};
use ferro_ep::memory::{Device, Topology};
use ferro_ep::{Backend, Buffer, Config, ConfigBuilder, Mode, Network, cuda_call};

use super::fixture::RankFixture;
use super::pinned;
use super::simulator::{self, Domains, SimulatedRank};
use ferro_ep::testing::mpirun;

/// Only a rank that is stuck reaches it, however loaded the machine.
const GROUP_TIMEOUT: Duration = Duration::from_secs(120);
/// Set for the copies of the test program that are ranks.
const IS_RANK: &str = "FERRO_EP_TEST_RANK";
/// How many SMs all ranks may take together, where other tests run on the GPU at the same time.
const SM_LIMIT: &str = "FERRO_EP_TEST_SMS";
/// How a line starts that a rank wants shown even if its test passes.
pub const FIGURES: &str = "figures: ";
const DEFAULT_SMS: usize = 16;
const QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

pub type Scenario = fn(Rank);

/// A backend, a protocol and the kernels.
#[derive(Clone, Copy)]
pub struct TestConfig {
    pub backend: Backend,
    pub mode: Mode,
    plain_loads: bool,
    is_simulated: bool,
    /// Gives the topology of a group of so many ranks.
    topology: fn(usize) -> Topology,
    /// Gives the real NVLink domain of a simulated rank.
    domain_of: fn(usize) -> usize,
    pub network: Network,
}

impl TestConfig {
    pub const HOST: Self = Self {
        backend: Backend::Host,
        mode: Mode::Throughput,
        plain_loads: false,
        is_simulated: false,
        topology: |_| Topology::Real,
        domain_of: |_| 0,
        network: Network::Libfabric,
    };
    pub const GPU: Self = Self { backend: Backend::Cuda, ..Self::HOST };
    pub const PLAIN_LOADS: Self = Self { plain_loads: true, ..Self::GPU };
    pub const SIMULATED: Self = Self::GPU.simulated();

    pub const fn simulated(self) -> Self {
        Self { is_simulated: true, ..self }
    }

    pub const fn latency(self) -> Self {
        Self { mode: Mode::Latency, ..self }
    }

    /// Two NVLink domains. The rank count must be even.
    pub const fn two_nodes(self) -> Self {
        Self { topology: |ranks| Topology::VirtualNodes(ranks / 2), ..self }
    }

    /// An NVLink domain for each rank.
    pub const fn no_local(self) -> Self {
        Self { topology: |_| Topology::NoLocal, ..self }
    }

    /// Simulated GPUs in racks that share no memory.
    pub const fn in_domains(self, domain_of: fn(usize) -> usize) -> Self {
        Self { domain_of, ..self }
    }

    pub fn domains(self, ranks: usize) -> Domains {
        Domains((0..ranks).map(self.domain_of).collect())
    }

    /// The group carries the rows between domains.
    pub const fn over_group(self) -> Self {
        Self { network: Network::Group, ..self }
    }

    pub fn rank(self, group: &dyn Bootstrap) -> Rank<'_> {
        Rank { group, test_config: self }
    }

    pub fn on_threads(self, ranks: usize, scenario: Scenario) {
        if self.is_simulated {
            simulator::simulate(self.domains(ranks), simulator::seed(), |group| {
                scenario(self.rank(group))
            });
            return;
        }
        assert!((0..ranks).all(|rank| (self.domain_of)(rank) == 0), "only the simulator has racks");
        // GPU tests take turns, since freeing memory in one would wait for the kernels of another.
        static GPU_TURN: Mutex<()> = Mutex::new(());
        let _turn = (self.backend == Backend::Cuda).then(|| {
            let queues = env::var(QUEUES).ok().and_then(|n| n.parse().ok());
            assert!(ranks <= queues.unwrap_or(8), "set CUDA_DEVICE_MAX_CONNECTIONS=32");
            GPU_TURN.lock().unwrap_or_else(PoisonError::into_inner)
        });
        thread::scope(|scope| {
            for group in ThreadGroup::create(ranks, GROUP_TIMEOUT) {
                let name = format!("rank {}", group.rank());
                let rank = move || scenario(Rank { group: &group, test_config: self });
                thread::Builder::new().name(name).spawn_scoped(scope, rank).unwrap();
            }
        });
    }

    /// Starts the calling test, whose name is `test`, again under mpirun. There it runs `scenarios`.
    pub fn on_processes(self, ranks: usize, test: &str, scenarios: &[(&str, Scenario)]) {
        if env::var_os(IS_RANK).is_some() {
            return self.as_process(scenarios);
        }
        let mut job = mpirun(ranks, env::current_exe().unwrap());
        job.args([test, "--exact", "--include-ignored", "--nocapture"]).env(IS_RANK, "1");
        // More queues than the default are for ranks that are threads. A single one is under test.
        if env::var_os(QUEUES).is_some_and(|queues| queues != "1") {
            job.env_remove(QUEUES);
        }
        let output = job.output().expect("no mpirun");
        let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{log}");
        log.lines().filter(|line| line.starts_with(FIGURES)).for_each(|line| println!("{line}"));
        assert_eq!(log.matches("passed on every rank").count(), scenarios.len(), "{log}");
    }

    fn as_process(self, scenarios: &[(&str, Scenario)]) {
        // A rank that panics must exit, not wait for its peers in MPI_Finalize.
        let universe = ManuallyDrop::new(mpi::initialize().unwrap());
        let world = universe.world();
        let group = MpiGroup::new(&world, GROUP_TIMEOUT);
        let rank = Rank { group: &group, test_config: self };
        for (name, scenario) in scenarios {
            scenario(rank);
            rank.barrier();
            if rank.index() == 0 {
                println!("{name} passed on every rank");
            }
        }
        drop(ManuallyDrop::into_inner(universe));
    }
}

/// Its waits leave their cores to the ranks and proxies that they wait for.
fn open_gpu(ordinal: usize) -> Device {
    let flags = CUctx_flags::CU_CTX_SCHED_YIELD as u32;
    // SAFETY: it takes no pointer.
    unsafe { cuda_call!(cuDevicePrimaryCtxSetFlags_v2(ordinal as i32, flags)) }.unwrap();
    Device::open(ordinal).unwrap()
}

/// One rank of a scenario.
#[derive(Clone, Copy)]
pub struct Rank<'a> {
    pub group: &'a dyn Bootstrap,
    pub test_config: TestConfig,
}

impl<'a> Rank<'a> {
    pub fn index(self) -> usize {
        self.group.rank()
    }

    pub fn count(self) -> usize {
        self.group.size()
    }

    pub fn is_last(self) -> bool {
        self.index() + 1 == self.count()
    }

    pub fn barrier(self) {
        self.group.all_gather(&[]).expect("another rank failed");
    }

    pub fn sum(self, value: u64) -> u64 {
        let all = self.group.all_gather(&value.to_le_bytes()).expect("another rank failed");
        all.into_iter().map(|bytes| u64::from_le_bytes(bytes.try_into().unwrap())).sum()
    }

    /// Sleeps in the time of [`Self::clock`].
    pub fn sleep(self, duration: Duration) {
        SimulatedRank::current().map_or_else(|| thread::sleep(duration), |own| own.sleep(duration));
    }

    /// The time that timeouts count, which is simulated on a simulated rank.
    pub fn clock(self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        SimulatedRank::current().map_or_else(|| START.elapsed(), |own| own.simulation.now())
    }

    /// The size of each of a fixture's arenas.
    pub fn arena_bytes(self) -> usize {
        (256 / self.count()).min(96) << 20
    }

    /// `wanted`, or as many SMs as this rank may take if those are fewer.
    pub fn sms(self, wanted: usize) -> usize {
        self.sm_limit().map_or(wanted, |limit| wanted.min(limit))
    }

    fn sm_limit(self) -> Option<usize> {
        env::var(SM_LIMIT).ok().map(|sms| sms.parse::<usize>().expect(SM_LIMIT) / self.count())
    }

    pub fn topology(self) -> Topology {
        (self.test_config.topology)(self.count())
    }

    pub fn config(self, tokens: usize, hidden: usize, topk: usize) -> ConfigBuilder {
        let on_gpu = self.test_config.backend == Backend::Cuda;
        let is_simulated = self.test_config.is_simulated;
        if on_gpu && !is_simulated {
            // This keeps the contexts alive. Otherwise each buffer would create and destroy them.
            static CONTEXTS: OnceLock<Vec<Device>> = OnceLock::new();
            CONTEXTS.get_or_init(|| {
                let devices: Vec<_> = (0..Device::count().unwrap()).map(open_gpu).collect();
                pinned::allocate(devices.first().expect("there is no GPU"));
                devices
            });
        }
        let sms = match is_simulated {
            // The simulator's time grows with the number of threads.
            true => Some(if self.count() <= 12 { 2 } else { 1 }),
            false => self.sm_limit().filter(|&limit| limit < DEFAULT_SMS),
        };
        Config::builder(tokens, hidden, topk)
            .sms(sms)
            .backend(self.test_config.backend)
            .mode(self.test_config.mode)
            .plain_loads(self.test_config.plain_loads)
            .topology(self.topology())
            .network(self.test_config.network)
            .heap_bytes(self.arena_bytes())
            .timeout(Duration::from_secs(if on_gpu { 5 } else { 60 }))
    }

    pub fn buffer(self, config: ConfigBuilder) -> Buffer {
        let mut buffer = Buffer::new(self.group, &config.build().unwrap()).unwrap();
        buffer.set_on_failure(ferro_ep::OnFailure::Quiet);
        buffer
    }

    /// Joins a buffer as this rank, with the ranks of `group`.
    pub fn join(self, group: &dyn Bootstrap, config: ConfigBuilder) -> Buffer {
        let config = config.build().unwrap();
        let mut buffer = Buffer::join(group, &config, self.index(), self.count()).unwrap();
        buffer.set_on_failure(ferro_ep::OnFailure::Quiet);
        buffer
    }

    /// Runs `work` on a new buffer, and closes it.
    pub fn with<T>(self, config: ConfigBuilder, work: impl FnOnce(&mut RankFixture<'a>) -> T) -> T {
        let mut fixture = RankFixture::new(self, self.buffer(config));
        let result = work(&mut fixture);
        fixture.close();
        result
    }

    /// Runs `work` on a new buffer that is large enough for most steps.
    pub fn with_default<T>(self, work: impl FnOnce(&mut RankFixture<'a>) -> T) -> T {
        self.with(self.config(512, 1024, 32), work)
    }
}
