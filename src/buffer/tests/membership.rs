//! Failing every driver call of a suspend, a resume and a replacement in turn. The cluster checks its
//! ledger when it is dropped.

use super::*;
use crate::group::gather;

const UNKNOWN: u32 = 999;
const RANKS: usize = 2;

/// Whether all ranks have the same value.
#[track_caller]
fn assert_common(group: &dyn Bootstrap, value: [bool; 2]) {
    let all = gather(group, "comparing", Ok(value)).unwrap();
    assert!(all.iter().all(|theirs| *theirs == value), "{all:?}");
}

/// Repeats a collective `call` that fails, as a caller would. Only one driver call ever does.
fn until_it_works(group: &dyn Bootstrap, mut call: impl FnMut() -> (Result<()>, bool)) {
    let (outcome, state) = call();
    assert!(!matches!(outcome, Err(Error::Absent { .. })), "a rank was stranded: {outcome:?}");
    assert_common(group, [outcome.is_ok(), state]);
    if outcome.is_err() {
        call().0.unwrap();
    }
}

fn sleep_and_wake(group: &dyn Bootstrap, mut buffer: Buffer, _: &Config) -> Buffer {
    until_it_works(group, || {
        let outcome = if buffer.is_suspended() { Ok(()) } else { buffer.suspend(group) };
        (outcome, buffer.is_suspended())
    });
    until_it_works(group, || {
        let outcome = buffer.resume(group);
        assert_eq!(buffer.is_suspended(), outcome.is_err());
        (outcome, buffer.is_suspended())
    });
    buffer
}

fn replace_the_last(group: &dyn Bootstrap, buffer: Buffer, config: &Config) -> Buffer {
    let mut buffer = (group.rank() != RANKS - 1).then_some(buffer);
    until_it_works(group, || {
        let outcome = match &mut buffer {
            Some(buffer) => buffer.regroup(group),
            None => Buffer::join(group, config, RANKS - 1, RANKS).map(|new| buffer = Some(new)),
        };
        (outcome, false)
    });
    buffer.unwrap()
}

fn sweep(handle: HandleKind, change: fn(&dyn Bootstrap, Buffer, &Config) -> Buffer) {
    let config = small().handle(handle).build().unwrap();
    // Returns the number of each rank's driver calls in the change.
    let live = |failure: Option<(usize, usize)>| {
        let cluster = Cluster::of((0..RANKS as u8).map(|gpu| Machine::in_rack(0).seeing([gpu])));
        cluster.launch(|group| {
            let (process, buffer) =
                (&cluster.processes[group.rank()], Buffer::new(group, &config).unwrap());
            let (before, own) = (process.calls().len(), failure.filter(|it| it.0 == group.rank()));
            own.inspect(|&(_, index)| process.fail("", index, UNKNOWN));
            let buffer = change(group, buffer, &config);
            let calls = process.calls().len() - before;
            assert_eq!(process.failed_call().is_some(), own.is_some());
            assert_eq!(buffer.absent_ranks(), []);
            buffer.close(group).map(|()| calls).unwrap()
        })
    };
    for (rank, calls) in live(None).into_iter().enumerate() {
        assert!(calls > 10);
        (0..calls).for_each(|index| drop(live(Some((rank, index)))));
    }
}

#[test]
fn every_call_of_a_suspension_can_fail() {
    sweep(HandleKind::Fd, sleep_and_wake);
    sweep(HandleKind::Fabric, sleep_and_wake);
}

#[test]
fn every_call_of_a_replacement_can_fail() {
    sweep(HandleKind::Fd, replace_the_last);
    sweep(HandleKind::Fabric, replace_the_last);
}

#[test]
fn a_buffer_on_legacy_handles_refuses_to_suspend() {
    Cluster::of(vec![Machine::default(); RANKS]).launch(|group| {
        let mut buffer =
            Buffer::new(group, &small().handle(HandleKind::Legacy).build().unwrap()).unwrap();
        assert_says(&buffer.suspend(group).unwrap_err(), &["legacy"]);
        assert!(!buffer.is_suspended());
        buffer.close(group).unwrap();
    });
}
