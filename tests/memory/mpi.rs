//! Groups of MPI processes. Each test starts itself again under `mpirun`.

use std::env;
use std::time::Duration;

use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::{Communicator, CommunicatorCollectives};
use ferro_ep::group::MpiGroup;

use crate::*;

const CHILD: &str = "FERRO_EP_TEST_MPI";
const FINISHED: &str = "this rank has finished";

fn under_mpirun(size: usize, rank: impl FnOnce(&SimpleCommunicator)) {
    if env::var_os(CHILD).is_some() {
        let universe = ::mpi::initialize().unwrap();
        let world = universe.world();
        assert_eq!(world.size() as usize, size);
        rank(&world);
        let group = MpiGroup::new(&world, TIMEOUT);
        drop(universe);
        refused(group.all_gather(&[]), "finalised");
        return println!("{FINISHED}");
    }
    let output = mpirun::mpirun(size, env::current_exe().unwrap())
        .args(test_ranks::this_test())
        .env(CHILD, "1")
        .output()
        .unwrap();
    let finished = String::from_utf8_lossy(&output.stdout).matches(FINISHED).count();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && finished == size, "{finished} finished: {errors}");
}

#[test]
fn ranks_gather_and_share_a_heap() {
    under_mpirun(6, |world| {
        let group = MpiGroup::new(world, TIMEOUT);
        groups::check_all_gather(&group);
        let heap = new_heap(&group, MIB);
        check_all_reach(&group, 0, |rank| heap.base(rank));
        heap.close(&group).unwrap();
    });
}

#[test]
fn the_deadline_names_the_missing_rank() {
    under_mpirun(3, |world| {
        world.barrier();
        let group = MpiGroup::new(world, Duration::from_secs(2));
        if group.rank() != 1 {
            refused(group.all_gather(b"hello"), "rank 1 did not arrive within 2s");
            refused(group.all_gather(b"again"), "rank 1 did not arrive within 2s");
        }
        world.barrier();
    });
}
