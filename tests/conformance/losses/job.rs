//! A job whose last rank is a process that a test may kill. The other ranks are threads.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::folder::FolderGroup;

/// In the victim, its job's number and folder.
const VICTIM: &str = "FERRO_EP_TEST_VICTIM";

/// One rank's view of its job.
pub struct Job<'a> {
    pub number: usize,
    pub rank: usize,
    pub ranks: usize,
    folder: &'a Path,
    victim: Option<&'a Mutex<Victim>>,
}

impl Job<'_> {
    pub fn is_victim(&self) -> bool {
        self.victim.is_none()
    }

    /// A group of the first `size` ranks. Each name is for one use.
    pub fn group(&self, name: &str, size: usize) -> FolderGroup {
        FolderGroup::new(self.folder.join(name), self.rank, size)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.victim.unwrap().lock().unwrap().0.id() as i32), signal).unwrap();
    }

    /// Kills the victim, and waits until it has gone.
    pub fn kill_victim(&self) {
        self.victim.unwrap().lock().unwrap().end();
    }
}

/// A process that is killed when this is dropped.
pub struct Victim(Child);

impl Victim {
    /// Starts the test `name` again, with a `variable` that tells it what to do.
    pub fn start(name: &str, variable: &str, order: String) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args([name, "--exact", "--include-ignored", "--nocapture"]).stdout(Stdio::null());
        Self(
            command.env(variable, order).env_remove("CUDA_DEVICE_MAX_CONNECTIONS").spawn().unwrap(),
        )
    }

    pub fn succeeds(&mut self) -> bool {
        self.0.wait().unwrap().success()
    }

    fn end(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        self.end();
    }
}

/// Runs `count` jobs, `at_once` side by side. Each victim is the calling test, started again.
pub fn run_jobs(
    count: usize,
    at_once: usize,
    ranks: fn(usize) -> usize,
    work: impl Fn(&Job) + Sync,
) {
    if let Ok(order) = env::var(VICTIM) {
        let (number, folder) = order.split_once(' ').unwrap();
        let (number, folder) = (number.parse().unwrap(), PathBuf::from(folder));
        let ranks = ranks(number);
        // It must not outlive a test that was itself killed.
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
        work(&Job { number, rank: ranks - 1, ranks, folder: &folder, victim: None });
        std::process::exit(0);
    }
    let test = thread::current().name().unwrap().to_owned();
    let run = |number: usize| {
        let (folder, ranks, work) = (tempfile::tempdir().unwrap(), ranks(number), &work);
        let order = format!("{number} {}", folder.path().display());
        let victim = Mutex::new(Victim::start(&test, VICTIM, order));
        thread::scope(|scope| {
            for rank in 0..ranks - 1 {
                let job = Job { number, rank, ranks, folder: folder.path(), victim: Some(&victim) };
                let thread = thread::Builder::new().name(format!("job {number}, rank {rank}"));
                thread.spawn_scoped(scope, move || work(&job)).unwrap();
            }
        });
    };
    thread::scope(|scope| {
        for lane in 0..at_once {
            scope.spawn(move || (lane..count).step_by(at_once).for_each(run));
            // Jobs are busy at their start, and then mostly wait.
            thread::sleep(Duration::from_millis(70));
        }
    });
}
