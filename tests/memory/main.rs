//! The memory layer through its public API, on host memory.

mod heap;

use std::thread;
use std::time::Duration;

use ferro_ep::group::ThreadGroup;

const TIMEOUT: Duration = Duration::from_secs(60);

fn on_threads<T: Send>(size: usize, rank: impl Fn(ThreadGroup) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |group| scope.spawn(|| rank(group));
        let ranks: Vec<_> = ThreadGroup::create(size, TIMEOUT).into_iter().map(spawn).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}
