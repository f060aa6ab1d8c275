//! A connected proxy, and its life from one connection to the next.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{mem, process};

use super::connect::{Connection, Endpoint, Memory, Running};
use super::memory::Region;
use super::platform::{self, Progress};
use super::relay::Relay;
use super::ring::{Tables, Traffic, Write};
use super::thread::Waker;
use super::{Network, NetworkInfo};
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree};
use crate::kernel_args::ProxyRef;

/// How long the last writes may stand still before they are abandoned. A peer may still await them.
const PATIENCE_AT_DROP: Duration = Duration::from_secs(1);
/// The same for the writes to ranks that a regroup leaves out, which are often dead.
const PATIENCE_AT_RECONNECT: Duration = Duration::from_millis(250);

/// Carries out a backend's commands on a thread of its own. Dropping it lets the last writes leave.
pub(crate) struct Proxy {
    worker: Running,
    pub(super) endpoint: Endpoint,
    /// The ranks that are connected.
    pub(super) members: Vec<usize>,
    port: Port,
    info: NetworkInfo,
    process_id: u32,
}

/// How the host backend does what a kernel does through a [`ProxyRef`]. It keeps the memory alive.
#[derive(Clone)]
pub(crate) struct Port {
    tables: Arc<Tables>,
    region: Arc<Region>,
    waker: Arc<Waker>,
    posted: Arc<AtomicU32>,
}

impl Port {
    /// Publishes all that this thread has written to the region. A ring serves either ports or
    /// kernels, since each numbers its commands itself.
    pub(crate) fn post(&self, write: Write) {
        self.tables.post(self.posted.fetch_add(1, Relaxed), write);
        self.waker.wake();
    }

    /// Acquires the bytes of the writes that it counts.
    pub(crate) fn arrivals(&self, peer: usize, counter: usize) -> u64 {
        self.tables.arrivals(Traffic::Backend, peer, counter)
    }
}

impl Proxy {
    /// It is not connected yet.
    pub(super) fn new(endpoint: Endpoint, region: Arc<Region>, network: Network) -> Self {
        let gpu_direct = region.is_on_gpu();
        let info = NetworkInfo { network, gpu_direct, ..NetworkInfo::group().clone() };
        let (tables, waker) = (endpoint.tables.clone(), endpoint.waker.clone());
        let port = Port { tables, region, waker, posted: Arc::default() };
        let (worker, members) = Default::default();
        Self { worker, endpoint, members, port, info, process_id: process::id() }
    }

    pub(super) fn adopt(&mut self, group: &dyn Bootstrap, connection: Connection) {
        let Connection { worker, description, .. } = connection;
        (self.worker, self.info.provider, self.info.nic) =
            (worker, description.provider, description.nic);
        self.members = (0..group.size()).filter(|&rank| group.is_present(rank)).collect();
    }

    /// It never changes, so graphs may hold it.
    pub(crate) fn reference(&self) -> ProxyRef {
        let (commands, arrivals) = self.port.tables.backend_addresses();
        ProxyRef { region: self.port.region.backend_address(), commands, arrivals }
    }

    pub(crate) fn port(&self) -> Port {
        self.port.clone()
    }

    pub(crate) fn info(&self) -> &NetworkInfo {
        &self.info
    }

    /// Says that commands are about to come. Without it, an idle proxy finds them up to 2 ms late.
    pub(crate) fn wake(&self) {
        self.port.waker.wake();
    }

    /// Starts afresh among the present ranks of `group`, none of which may have a call in flight.
    /// Collective.
    ///
    /// The writes to other ranks get a short time to leave. Then the memory is as after
    /// [`connect`](Self::connect), and has a new key, so that no earlier write can reach it. After a
    /// failure nothing moves until another `reconnect` succeeds.
    pub(crate) fn reconnect(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.check_process()?;
        self.disconnect(PATIENCE_AT_RECONNECT, |peer| !group.is_present(peer));
        self.port.tables.clear();
        self.port.posted.store(0, Relaxed);
        let memory = Memory::Kept(self.port.region.clone());
        let (location, mapped) = (&self.endpoint.location, self.port.region.resume());
        self.endpoint.sites = Endpoint::locate(group, location, mapped)??;
        self.adopt(group, self.endpoint.connect(group, self.info.network, memory)??);
        Ok(())
    }

    /// Closes the engine, and gives back its GPU memory until [`reconnect`](Self::reconnect). Local.
    /// No rank may still await a write.
    pub(crate) fn suspend(&mut self) {
        self.worker.stop();
        self.port.region.suspend();
    }

    /// Runs on until every rank has come here, and so awaits no more writes. Collective.
    pub(crate) fn close(mut self, group: &dyn Bootstrap) -> Result<()> {
        self.check_process()?;
        agree(group, "closing the network", Ok(()))?;
        self.worker.stop();
        Ok(())
    }

    pub(super) fn region_bytes(&self) -> usize {
        self.port.region.bytes
    }

    /// Lends the relay to the calling thread.
    pub(super) fn with_relay<T>(
        &mut self,
        work: impl FnOnce(&mut Relay, &Endpoint) -> Result<T>,
    ) -> Result<T> {
        self.check_process()?;
        let mut relay = self.worker.stop().ok_or_else(|| {
            Error::invalid("the network is not connected", "regroup or create a new buffer")
        })?;
        let outcome = work(&mut relay, &self.endpoint);
        self.worker = self.endpoint.start(relay)?;
        outcome
    }

    /// Closes the engine once the writes to the peers that `matter` have left.
    fn disconnect(&mut self, patience: Duration, matter: impl Fn(usize) -> bool) {
        let Some(mut relay) = self.worker.stop() else { return };
        let peers: Vec<_> = self.members.iter().copied().filter(|&peer| matter(peer)).collect();
        let mut unsent = usize::MAX;
        platform::poll(&*self.endpoint.platform, patience, |now| {
            relay.step(now);
            // What arrives is no progress, or a peer that keeps writing could hold this up for ever.
            let before = mem::replace(&mut unsent, peers.iter().map(|&it| relay.drain(it)).sum());
            Progress::of(unsent == 0, unsent < before)
        });
    }

    fn check_process(&self) -> Result<()> {
        if self.process_id == process::id() {
            return Ok(());
        }
        Err(Error::invalid(
            "the network proxy belongs to the process that this one was forked from",
            "create a buffer in this process",
        ))
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // A forked child has no such thread, and its sockets and queues are its parent's.
            return mem::forget(mem::take(&mut self.worker));
        }
        self.disconnect(PATIENCE_AT_DROP, |_| true);
    }
}
