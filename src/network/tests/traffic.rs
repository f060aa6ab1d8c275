//! Writes between connected proxies.

use std::thread;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use super::{REGION_BYTES, barrier, connect, copy, fill, holds, over, over_both, wait_for};
use crate::group::{Bootstrap, ThreadGroup};
use crate::network::Write;
use crate::network::relay::MAX_BACKLOG;
use crate::network::ring::{COUNTERS, UNIT};
use crate::network::testing::{Fate, Links};
use crate::testing::ranks::{TIMEOUT, on_processes};

#[test]
fn a_write_is_counted_once_and_after_all_its_bytes() {
    const SHARE: usize = REGION_BYTES / 4;
    const LENGTHS: [usize; 5] = [0, UNIT, 7168, 200_000, 48];
    let start = |rank, index| rank * SHARE + LENGTHS[..index].iter().sum::<usize>();
    over_both(3, |group, proxy| {
        let (rank, port) = (group.rank(), proxy.port());
        let peers = || (0..3).filter(move |&peer| peer != rank);
        let writes = || peers().flat_map(|peer| (0..LENGTHS.len()).map(move |it| (peer, it)));
        let counter = |index| COUNTERS - 1 - index;
        for round in 1..=8 {
            fill(&proxy, 3 * SHARE, SHARE, (10 * round + rank) as u8);
            for (peer, index) in writes() {
                let write = copy(peer, counter(index), start(rank, index), LENGTHS[index]);
                port.post(Write { source: 3 * SHARE, ..write });
            }
            for (peer, index) in writes() {
                wait_for(&proxy, peer, counter(index), round as u64);
                let byte = (10 * round + peer) as u8;
                assert!(holds(&proxy, start(peer, index), LENGTHS[index], byte));
            }
            barrier(group);
        }
        for peer in peers() {
            let counted: u64 = (0..COUNTERS).map(|it| port.arrivals(peer, it)).sum();
            assert_eq!(counted, 8 * LENGTHS.len() as u64);
            let end = start(peer, LENGTHS.len());
            assert!(holds(&proxy, end, (peer + 1) * SHARE - end, 0));
        }
        proxy.close(group).unwrap();
    });
}

#[test]
fn a_dead_peer_blocks_no_other() {
    let refusing = Links::in_real_time(3, 1);
    for links in [Some(&refusing), None] {
        over(links, 3, |group, proxy| {
            let rank = group.rank();
            if rank == 2 {
                drop(proxy);
                return barrier(group);
            }
            barrier(group);
            let fate = |to| if to == 2 { Fate::Refused } else { Fate::Delivered };
            refusing.set_fault(rank, move |write| fate(write.to));
            // The backlog first fills, and then overflows.
            for round in 1..=16 {
                (0..MAX_BACKLOG / 12).for_each(|_| proxy.port().post(copy(2, 0, 0, 4096)));
                proxy.port().post(copy(1 - rank, 0, 0, 0));
                wait_for(&proxy, 1 - rank, 0, round);
            }
        });
    }
}

#[test]
fn a_peer_that_refuses_writes_for_a_while_misses_none() {
    let links = Links::in_real_time(2, 1);
    over(Some(&links), 2, |group, proxy| {
        let (rank, port) = (group.rank(), proxy.port());
        barrier(group);
        links.set_fault(rank, |_| Fate::Refused);
        (0..COUNTERS).for_each(|counter| port.post(copy(1 - rank, counter, 0, 0)));
        thread::sleep(Duration::from_millis(100));
        assert_eq!(port.arrivals(1 - rank, 0), 0);
        barrier(group);
        links.clear_fault(rank);
        (0..COUNTERS).for_each(|counter| wait_for(&proxy, 1 - rank, counter, 1));
        proxy.close(group).unwrap();
    });
}

#[test]
fn the_last_writes_of_a_proxy_that_is_dropped_arrive() {
    const WRITES: u64 = 16;
    over_both(2, |group, proxy| {
        if group.rank() == 0 {
            fill(&proxy, 0, REGION_BYTES, 7);
            (0..WRITES).for_each(|_| proxy.port().post(copy(1, 0, 0, REGION_BYTES)));
        } else {
            wait_for(&proxy, 0, 0, WRITES);
            assert!(holds(&proxy, 0, REGION_BYTES, 7));
        }
    });
}

#[test]
fn a_rank_that_is_left_out_of_a_reconnect_reaches_nobody_until_the_next() {
    let links = Links::in_real_time(3, 1);
    for links in [Some(&links), None] {
        let pair = std::sync::Mutex::new(ThreadGroup::create(2, TIMEOUT));
        over(links, 3, |group, mut proxy| {
            let (rank, port, reference) = (group.rank(), proxy.port(), proxy.reference());
            let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
            let pass_round = |proxy: &_, byte| {
                fill(proxy, rank * UNIT, UNIT, byte);
                port.post(copy(next, 1, rank * UNIT, UNIT));
                wait_for(proxy, previous, 1, 1);
                assert!(holds(proxy, previous * UNIT, UNIT, byte));
                barrier(group);
            };
            pass_round(&proxy, 1);

            if rank < 2 {
                let own = pair.lock().unwrap().extract_if(.., |it| it.rank() == rank).next();
                proxy
                    .reconnect(&crate::group::Members::new(&own.unwrap(), vec![0, 1], 3, 3))
                    .unwrap();
                port.post(copy(2, 2, 0, 0));
                port.post(copy(1 - rank, 2, 0, 0));
                wait_for(&proxy, 1 - rank, 2, 1);
            }
            barrier(group);
            if rank == 2 {
                port.post(copy(0, 1, 2 * UNIT, UNIT));
            }
            thread::sleep(Duration::from_millis(50));
            if rank < 2 {
                assert!(port.arrivals(previous, 1) == 0 && holds(&proxy, 0, 3 * UNIT, 0));
            } else {
                assert_eq!([0, 1].map(|peer| port.arrivals(peer, 2)), [0, 0]);
            }
            barrier(group);

            proxy.reconnect(group).unwrap();
            pass_round(&proxy, 2);
            let addresses =
                |it: crate::kernel_args::ProxyRef| [it.region, it.commands, it.arrivals];
            assert_eq!(addresses(proxy.reference()), addresses(reference));
            proxy.close(group).unwrap();
        });
    }
}

/// The ranks are processes, so that the time of any thread of libfabric counts too.
#[test]
fn an_idle_proxy_sleeps_and_still_finds_a_command() {
    const IDLE: Duration = Duration::from_millis(500);
    let cpu_time = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
    };
    on_processes(2, |group| {
        let (proxy, peer) = (connect(group), 1 - group.rank());
        thread::sleep(IDLE / 2);
        let before = cpu_time();
        thread::sleep(IDLE);
        let used = cpu_time() - before;
        assert!(used < IDLE / 10, "it used {used:?} of {IDLE:?}");

        // As a graph's kernel does, this wakes nobody.
        proxy.endpoint.tables.post(0, copy(peer, 0, 0, 0));
        wait_for(&proxy, peer, 0, 1);
        proxy.close(group).unwrap();
    });
}
