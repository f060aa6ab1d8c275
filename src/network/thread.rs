//! The thread that steps a relay: at once while there is work, and rarely when there is none.
//!
//! Neither a kernel nor a peer can wake it, so it sleeps in naps. Each is a small share of the time
//! that it has been idle.

use std::hint;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, LazyLock, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use super::relay::Relay;
use crate::error::{Error, Result, lock};

/// It takes no nap so long after it last had work. That outlasts the gaps between a model's layers.
const ALERT: Duration = Duration::from_millis(50);
/// A yield that takes so long shows that another thread needs the core. Naps then answer sooner.
const CROWDED: Duration = Duration::from_micros(500);
/// A yield that is back so soon has found no other thread, and the next one comes after `SPIN`.
const ALONE: Duration = Duration::from_micros(3);
const SPIN: Duration = Duration::from_micros(100);
const NAP_SHARE: u32 = 64;
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);

pub(super) fn now() -> Duration {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed()
}

/// Tells the thread that there is work, or soon will be.
#[derive(Default)]
pub(super) struct Waker {
    is_woken: AtomicBool,
    thread: Mutex<Option<Thread>>,
}

impl Waker {
    pub(super) fn wake(&self) {
        if !self.is_woken.swap(true, AcqRel) {
            lock(&self.thread).iter().for_each(Thread::unpark);
        }
    }

    fn take(&self) -> bool {
        self.is_woken.load(Relaxed) && self.is_woken.swap(false, AcqRel)
    }
}

/// Decides how a thread that polls spends the time between two steps.
pub(super) struct Pace {
    pub(super) busy_at: Duration,
    is_crowded: bool,
    spins_until: Duration,
}

impl Pace {
    pub(super) fn busy(now: Duration) -> Self {
        Self { busy_at: now, is_crowded: false, spins_until: now }
    }

    /// After a step at `time` that found nothing.
    pub(super) fn rest(&mut self, time: Duration) {
        let idle = time.saturating_sub(self.busy_at);
        if self.is_crowded || idle >= ALERT {
            return thread::park_timeout((idle / NAP_SHARE).clamp(SHORTEST_NAP, LONGEST_NAP));
        }
        if time < self.spins_until {
            return hint::spin_loop();
        }
        let before = now();
        thread::yield_now();
        let after = now();
        self.is_crowded = after.saturating_sub(time) > CROWDED;
        if after - before < ALONE {
            self.spins_until = after + SPIN;
        }
    }
}

pub(super) struct RelayThread {
    handle: JoinHandle<Relay>,
    is_stopped: Arc<AtomicBool>,
}

impl RelayThread {
    pub(super) fn start(mut relay: Relay, waker: &Arc<Waker>) -> Result<Self> {
        let is_stopped = Arc::new(AtomicBool::new(false));
        let (must_stop, own_waker) = (is_stopped.clone(), waker.clone());
        let run = move || {
            let mut pace = Pace::busy(now());
            while !must_stop.load(Acquire) {
                let time = now();
                if own_waker.take() | relay.step(time) {
                    pace = Pace::busy(time);
                } else {
                    pace.rest(time);
                }
            }
            relay
        };
        let spawned = thread::Builder::new().name("ferro-ep-proxy".into()).spawn(run);
        let handle = spawned.map_err(Error::os("starting a thread"))?;
        *lock(&waker.thread) = Some(handle.thread().clone());
        Ok(Self { handle, is_stopped })
    }

    /// Gives `None` if the thread has panicked.
    pub(super) fn stop(self) -> Option<Relay> {
        self.is_stopped.store(true, Release);
        self.handle.thread().unpark();
        self.handle.join().ok()
    }
}
