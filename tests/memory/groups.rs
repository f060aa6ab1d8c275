//! Groups of threads, and the caller's own.

use std::thread;
use std::time::Duration;

use crate::*;

/// Rounds in which every rank sends another length, from nothing to more than MPI sends eagerly.
pub fn check_all_gather(group: &dyn Bootstrap) {
    for round in 0..20 {
        let message = |rank: usize| vec![(rank + round) as u8; (rank + round) % 3 * 40_000];
        let expected: Vec<_> = (0..group.size()).map(message).collect();
        assert!(group.all_gather(&message(group.rank())).unwrap() == expected);
    }
}

#[test]
fn threads_gather_messages_of_any_length() {
    on_threads(7, |group| check_all_gather(&group));
}

#[test]
fn the_deadline_names_the_missing_ranks_and_latecomers_fail_alike() {
    let ranks = ThreadGroup::create(3, Duration::from_millis(20));
    for rank in [1, 0, 2] {
        refused(ranks[rank].all_gather(&[]), "rank 0, 2 did not arrive within 20ms");
    }
}

#[test]
fn a_rank_that_panics_is_noticed_before_the_deadline() {
    let [survivor, victim] = ThreadGroup::create(2, TIMEOUT).try_into().unwrap();
    let victim = thread::spawn(move || {
        let _heap = new_heap(&victim, MIB);
        std::panic::resume_unwind(Box::new("the rank fails"));
    });
    let heap = new_heap(&survivor, MIB);
    assert!(victim.join().is_err());
    assert_eq!(load(heap.base(1).unwrap()), 0, "its memory stays mapped");
    refused(heap.close(&survivor), "rank 1 left the group");
}

struct Faulty(fn(&[u8]) -> Result<Vec<Vec<u8>>>);

impl Bootstrap for Faulty {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.0(bytes)
    }
}

#[test]
fn a_faulty_bootstrap_is_an_error() {
    let set_up = |all_gather| SymmetricHeap::new(&Faulty(all_gather), HOST, &sized(0));
    refused(set_up(|_| Err(Error::bootstrap("the store is down"))), "the store is down");
    refused(set_up(|_| Err(Error::absent([1], Some(TIMEOUT)))), "rank 1 did not arrive within 60s");
    refused(set_up(|ours| Ok(vec![ours.to_vec()])), "got 1 messages");
    refused(set_up(|ours| Ok(vec![ours.to_vec(), ours[..30].to_vec()])), "rank 1 in");
}
