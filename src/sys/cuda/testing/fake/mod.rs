//! A simulated cluster for tests: hosts, GPUs, IMEX domains, and a ledger of live objects.
//!
//! It enforces the driver's rules, and records as a violation what the real driver leaves undefined.
//! Its rules may be wrong, so `contract` checks them on the real driver too.

mod application;
mod calls;
pub(crate) mod hardware;
mod machine;
mod state;

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::hardware::Attached;
pub(crate) use self::machine::Machine;
pub(crate) use self::state::{INVALID_CLUSTER_SIZE, Launched};
use self::state::{ProcessState, State};
use crate::Result;
use crate::error::lock;
use crate::group::Bootstrap;
use crate::sys::cuda::Device;
use crate::sys::cuda::api::Object;
use crate::testing::ranks::on_threads;

/// Checks on drop that nothing is left and no rule was broken.
pub(crate) struct Cluster {
    state: Arc<Mutex<State>>,
    pub processes: Vec<Process>,
}

impl Cluster {
    /// One process for each machine.
    pub(crate) fn of(machines: impl IntoIterator<Item = Machine>) -> Self {
        // All the simulated processes draw on one real table of file descriptors.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();

        let processes: Vec<_> = machines.into_iter().map(ProcessState::new).collect();
        let count = processes.len();
        let state = Arc::new(Mutex::new(State { processes, ..State::default() }));
        let processes = (0..count)
            .map(|index| Process { state: state.clone(), index, hardware: None })
            .collect();
        Self { state, processes }
    }

    /// Runs one rank in each process, where the library finds the fake driver by itself.
    pub(crate) fn launch<T: Send>(&self, rank: impl Fn(&dyn Bootstrap) -> T + Sync) -> Vec<T> {
        on_threads(self.processes.len(), |group| {
            self.processes[group.rank()].attach(|| rank(&group))
        })
    }

    /// Runs one rank in each process, on its first GPU.
    pub(crate) fn run<T: Send>(
        &self,
        rank: impl Fn(&dyn Bootstrap, &Device) -> T + Sync,
    ) -> Vec<T> {
        on_threads(self.processes.len(), |group| {
            rank(&group, &self.processes[group.rank()].open(0).unwrap())
        })
    }

    /// Removes and returns the broken rules.
    pub(crate) fn take_violations(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.state).violations)
    }

    /// Removes from the ledger the legacy allocations that were leaked on purpose, and their contexts.
    pub(crate) fn forgive_legacy_leaks(&self) {
        for process in &mut lock(&self.state).processes {
            if process.objects.extract_if(|object, _| matches!(object, Object::Legacy(_))).count()
                > 0
            {
                process
                    .objects
                    .retain(|object, _| !matches!(object, Object::PrimaryContext { .. }));
            }
        }
    }

    /// The live objects and open exported descriptors.
    pub(crate) fn ledger(&self) -> Vec<String> {
        lock(&self.state).ledger()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // Another test's child process holds copies of all descriptors between fork and exec.
        let start = Instant::now();
        while !self.ledger().is_empty() && start.elapsed() < Duration::from_secs(5) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let faults: Vec<_> = self.processes.iter().filter_map(Process::failed_call).collect();
        let problems = [self.take_violations(), self.ledger()].concat();
        assert!(problems.is_empty(), "after failing {faults:?}: {problems:#?}");
    }
}

/// One simulated process, and its driver.
#[derive(Clone)]
pub(crate) struct Process {
    state: Arc<Mutex<State>>,
    index: usize,
    /// Without it, kernels do not run and streams finish at once.
    hardware: Option<Arc<Attached>>,
}

thread_local! {
    static ATTACHED: RefCell<Option<Process>> = const { RefCell::new(None) };
}

impl Process {
    /// Runs `work` with this process's driver in place of the machine's, on this thread.
    pub(crate) fn attach<T>(&self, work: impl FnOnce() -> T) -> T {
        let before = ATTACHED.replace(Some(self.clone()));
        let result = work();
        ATTACHED.set(before);
        result
    }

    pub(in crate::sys::cuda) fn attached() -> Option<Self> {
        ATTACHED.with_borrow(Clone::clone)
    }

    pub(crate) fn open(&self, ordinal: usize) -> Result<Device> {
        Device::open_on(Arc::new(self.clone()), ordinal)
    }

    /// Its driver calls so far, by the names that libcuda gives them.
    pub(crate) fn calls(&self) -> Vec<&'static str> {
        self.with(|process| process.calls.clone())
    }

    pub(crate) fn last_launch(&self) -> Option<Launched> {
        self.with(|process| process.last_launch)
    }

    pub(crate) fn count(&self, call: &str) -> usize {
        self.calls().into_iter().filter(|&made| made == call).count()
    }

    /// Fails one call with `code`, after letting `skip` pass. An empty name matches any call.
    ///
    /// A failed release or pop still takes effect, so the ledger shows what was never attempted.
    pub(crate) fn fail(&self, call: &'static str, skip: usize, code: u32) {
        self.with(|process| process.faults.push((call, skip, code)));
    }

    /// Runs `hook` before each release by this call, while the other processes carry on.
    pub(crate) fn before(&self, call: &'static str, hook: fn()) {
        self.with(|process| process.hook = Some((call, hook)));
    }

    /// The first call that was made to fail.
    pub(crate) fn failed_call(&self) -> Option<&'static str> {
        self.with(|process| process.failed)
    }

    /// Runs a test's own work, whose calls are neither counted nor failed.
    pub(crate) fn unwatched<T>(&self, work: impl FnOnce() -> T) -> T {
        self.with(|process| process.unwatched = true);
        let result = work();
        self.with(|process| process.unwatched = false);
        result
    }

    fn with<T>(&self, look: impl FnOnce(&mut ProcessState) -> T) -> T {
        look(&mut lock(&self.state).processes[self.index])
    }
}
