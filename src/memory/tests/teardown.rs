//! Heaps and buffers whose set-up or close goes wrong.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use super::*;
use crate::{Config, ConfigBuilder, DType, Memory};

fn small() -> ConfigBuilder {
    Config::builder(1, 8, 1)
}

fn buffer(
    group: &dyn Bootstrap,
    device: &Device,
    kind: HandleKind,
    config: ConfigBuilder,
) -> Result<Buffer> {
    Buffer::with_heap(group, &config.build()?, heap(group, device, Some(kind))?)
}

#[test]
fn an_owner_waits_for_an_importer_that_is_slow_to_close() {
    let cluster = Cluster::of(vec![Machine::default(); 2]);
    cluster.processes[1].before("cuIpcCloseMemHandle", || thread::sleep(Duration::from_millis(50)));
    cluster.run(|group, device| {
        let heap = heap(group, device, Some(Legacy)).unwrap();
        heap.close(group).unwrap();
        assert_eq!(cluster.processes[1].count("cuIpcCloseMemHandle"), 1);
    });
    assert!(cluster.take_violations().is_empty());
}

#[test]
fn a_group_that_breaks_at_any_step_frees_no_legacy_memory_under_an_importer() {
    type Life = fn(&dyn Bootstrap, &Device) -> Result<()>;
    let lives: [Life; 2] = [
        |group, device| heap(group, device, Some(Legacy))?.close(group),
        |group, device| Reachability::survey(group, &at(device), TIMEOUT).map(drop),
    ];
    for life in lives {
        for round in 0.. {
            let cluster = Cluster::of(vec![Machine::default(); 2]);
            // Rank 1 is slow to close, and rank 0 gives up on it at once.
            cluster.processes[1]
                .before("cuIpcCloseMemHandle", || thread::sleep(Duration::from_millis(10)));
            let outcomes = cluster.run(|group, device| {
                let group = &meddling(group, |message| match (group.rank(), message.round) {
                    (0, now) if now >= round => Err(Error::absent([1], Some(TIMEOUT))),
                    _ => Ok(()),
                });
                life(group, device).is_ok()
            });
            assert_eq!(cluster.take_violations(), [""; 0], "in round {round}");
            if outcomes == [true; 2] {
                break;
            }
            cluster.forgive_legacy_leaks();
        }
    }
}

#[test]
fn a_legacy_export_that_was_dropped_is_unreachable() {
    let (_cluster, owner, importer) = pair(Machine::default());
    let orphan = Allocation::new(&at(&owner), 1, Some(Legacy)).unwrap().descriptor().clone();
    assert!(matches!(import(&importer, &orphan), Err(Error::Unreachable { .. })));
}

#[test]
fn each_driver_call_of_a_buffers_set_up_can_fail_and_leaves_nothing() {
    let fresh = || Cluster::of([0, 1].map(|gpu| Machine::default().seeing([gpu])));
    let life = |cluster: &Cluster, fault: Option<&'static str>| {
        cluster.run(|group, device| {
            let (heap, process) =
                (heap(group, device, Some(Legacy)).unwrap(), &cluster.processes[1]);
            let before = process.calls().len();
            fault
                .filter(|_| group.rank() == 1)
                .inspect(|call| process.fail(call, 0, OUT_OF_MEMORY));
            let buffer = Buffer::with_heap(group, &small().build().unwrap(), heap);
            let calls = process.calls().split_off(before);
            buffer.and_then(|buffer| buffer.close(group)).map(|()| calls)
        })
    };
    let calls: BTreeSet<_> = life(&fresh(), None).remove(1).unwrap().into_iter().collect();
    assert!(calls.contains("cuModuleLoadData") && calls.contains("cuMemsetD8Async"));
    // Without an id the context is taken to be alive.
    for call in calls.into_iter().filter(|&call| call != "cuCtxGetId") {
        for outcome in life(&fresh(), Some(call)) {
            assert_says(&outcome.unwrap_err(), &[call]);
        }
    }
}

#[test]
fn a_window_is_zeroed_before_any_peer_can_write_to_it() {
    let cluster = Cluster::of(vec![Machine::default(); 2]);
    cluster.run(|group, device| {
        let (process, last) = (&cluster.processes[group.rank()], std::cell::RefCell::default());
        let watched = &meddling(group, |_| {
            last.replace(process.calls());
            Ok(())
        });
        let buffer = buffer(watched, device, Fd, small()).unwrap();
        let mut calls: Vec<_> = last.take();
        calls.retain(|call| call.ends_with("Async") || *call == "cuStreamSynchronize");
        assert!(calls.contains(&"cuMemsetD8Async") && calls.ends_with(&["cuStreamSynchronize"]));
        buffer.close(group).unwrap();
    });
}

on_fake_and_gpu! {
    fn buffers_that_close_or_are_refused_return_their_memory(2, group, device) {
        let free = || {
            barrier(group);
            let free = device.free_bytes();
            barrier(group);
            free
        };
        let cycle = || for kind in [Fd, Legacy] {
            buffer(group, device, kind, small()).unwrap().close(group).unwrap();
            for (config, cause) in [
                (small().sms(10_000), "SMs of a GPU"),
                (Config::builder(4096, 8192, 1), "no room"),
                (Config::builder(1 + group.rank(), 8, 1), "max_tokens"),
            ] {
                assert_says(&buffer(group, device, kind, config).unwrap_err(), &[cause]);
            }
        };
        // The driver keeps what it sets up on first use.
        cycle();
        let before = free();
        (0..3).for_each(|_| cycle());
        assert_eq!(free(), before);
    }

    fn a_buffer_can_be_dropped_after_the_context_has_gone(1, group, device) {
        let mut buffer = buffer(group, device, Fd, small()).unwrap();
        let tensor = buffer.alloc([1, 8], DType::U8, Memory::Shared).unwrap();
        device.reset();
        let reopened = device.sibling(device.uuid()).unwrap();
        assert_says(&buffer.synchronize().unwrap_err(), &["INVALID_CONTEXT"]);
        drop((buffer, tensor));
        let successor = Foreign::legacy(&reopened, GRANULE);
        poke(&reopened, successor.address, 1);
    }
}
