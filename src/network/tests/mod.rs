//! Tests of the proxy, over the fake links and over libfabric's TCP on loopback.

mod choice;
mod fuzz;
mod measure;
mod traffic;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{slice, thread};

use super::engine::{Description, Engine, Site};
use super::platform::{self, Platform};
use super::testing::Links;
use super::thread::Pace;
use super::{Connected, Network, Proxy, Request, Write};
use crate::Result;
use crate::group::Bootstrap;
use crate::memory::Location;
use crate::sys::cuda::Device;
use crate::testing::ranks::{TIMEOUT, on_threads};

const REGION_BYTES: usize = 1 << 20;

/// Every other rank is remote.
fn try_connect(
    group: &dyn Bootstrap,
    network: Option<Network>,
    location: &Location,
) -> Result<Connected> {
    let is_remote = (0..group.size()).map(|rank| rank != group.rank()).collect();
    let request =
        Request { network, location, is_remote, region_bytes: REGION_BYTES, timeout: TIMEOUT };
    Ok(Proxy::connect(group, &request)??)
}

fn connect(group: &dyn Bootstrap) -> Proxy {
    try_connect(group, Some(Network::Libfabric), &Location::Host).unwrap().proxy.unwrap()
}

/// Runs `rank` on threads that `links` connect, or else TCP.
fn over<T: Send>(
    links: Option<&Links>,
    ranks: usize,
    rank: impl Fn(&dyn Bootstrap, Proxy) -> T + Sync,
) -> Vec<T> {
    on_threads(ranks, |group| {
        links.inspect(|links| links.attach());
        rank(&group, connect(&group))
    })
}

fn over_both(ranks: usize, rank: impl Fn(&dyn Bootstrap, Proxy) + Sync) {
    over(Some(&Links::in_real_time(ranks, 1)), ranks, &rank);
    over(None, ranks, &rank);
}

fn barrier(group: &dyn Bootstrap) {
    group.all_gather(&[]).unwrap();
}

/// A write to the same place in the peer's region.
fn copy(peer: usize, counter: usize, at: usize, bytes: usize) -> Write {
    Write { peer, counter, source: at, target: at, bytes }
}

fn fill(proxy: &Proxy, at: usize, bytes: usize, byte: u8) {
    assert!(at + bytes <= REGION_BYTES);
    // SAFETY: the range lies in the region, and the tests fill none that a write is using.
    unsafe { (proxy.reference().region as *mut u8).add(at).write_bytes(byte, bytes) };
}

fn holds(proxy: &Proxy, at: usize, bytes: usize, byte: u8) -> bool {
    assert!(at + bytes <= REGION_BYTES);
    let start = proxy.reference().region as *const u8;
    // SAFETY: the range lies in the region, and the tests read none that a write is filling.
    unsafe { slice::from_raw_parts(start.add(at), bytes) }.iter().all(|&it| it == byte)
}

#[track_caller]
fn wait_for(proxy: &Proxy, peer: usize, counter: usize, arrivals: u64) {
    let (start, port) = (Instant::now(), proxy.port());
    while port.arrivals(peer, counter) < arrivals {
        assert!(start.elapsed() < TIMEOUT, "rank {peer} did not raise {counter} to {arrivals}");
        thread::sleep(Duration::from_micros(50));
    }
}

/// Fake links on hosts whose engines differ, and whose set-up gives up sooner.
struct Hosts {
    links: Links,
    /// Changes or refuses the engine that a rank opens.
    engines: fn(usize, &mut Description) -> Result<()>,
    /// In place of each of the 20 brief waits for a link.
    brief_wait: Duration,
}

impl Hosts {
    fn attach(self) {
        platform::ATTACHED.set(Some(Arc::new(self)));
    }
}

impl Platform for Hosts {
    fn open(
        &self,
        network: Network,
        _: Option<&Device>,
        sites: &[Site],
        rank: usize,
        _: &[bool],
    ) -> Result<Box<dyn Engine>> {
        let mut description = Links::describe(network, rank);
        (self.engines)(rank, &mut description)?;
        Ok(self.links.engine(description, rank, sites.len()))
    }

    fn rest(&self, pace: &mut Pace, time: Duration) -> bool {
        thread::sleep(Duration::from_micros(200));
        time - pace.busy_at < self.brief_wait
    }
}
