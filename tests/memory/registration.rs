//! Sharing host memory that the caller owns.

use crate::*;

fn register(
    group: &dyn Bootstrap,
    heap: &SymmetricHeap,
    at: u64,
    bytes: usize,
) -> Result<Registration> {
    // SAFETY: each test keeps its memory until the registration has closed.
    unsafe { Registration::new(group, heap, at, bytes) }
}

#[test]
fn threads_register_any_memory_of_any_size() {
    on_threads(3, |group| {
        let (rank, heap) = (group.rank(), new_heap(&group, 0));
        let words = vec![rank; rank];
        let address = words.as_ptr() as u64;
        let registration = register(&group, &heap, address, 8 * rank).unwrap();
        assert_eq!(
            [0, 1, 2, 3].map(|peer| registration.bytes(peer)),
            [Some(0), Some(8), Some(16), None]
        );
        assert_eq!(registration.base(0), Some(0));
        assert_eq!(load(registration.base(2).unwrap() + 8), 2);
        assert_eq!(registration.offset_of(address + 8, 8), (rank == 2).then_some(8));
        registration.close(&group).unwrap();
    });
}

#[test]
fn processes_register_allocations_but_not_private_memory() {
    on_processes(2, |group| {
        let (heap, allocation) = (new_heap(group, 0), Allocation::new(HOST, MIB, None).unwrap());
        let inside = allocation.address() + 4096;
        assert_eq!(HOST.classify(inside).unwrap(), MemoryKind::Memfd);
        let registration = register(group, &heap, inside, 64).unwrap();
        check_all_reach(group, 56, |rank| registration.base(rank));
        registration.close(group).unwrap();

        let private = Box::new(0usize);
        let address = [inside, &raw const *private as u64][group.rank()];
        match (group.rank(), refused(register(group, &heap, address, 8), "private memory")) {
            (0, Error::Peer { rank: 1, .. }) | (1, Error::NotShareable { .. }) => {}
            other => panic!("{other:?}"),
        }
        refused(register(group, &heap, 0, 8), "not a range of memory");
        heap.close(group).unwrap();
    });
}

#[test]
fn a_registration_keeps_to_the_heaps_domains() {
    on_threads(4, |group| {
        let mut options = sized(0);
        options.topology = Topology::VirtualNodes(2);
        let heap = SymmetricHeap::new(&group, HOST, &options).unwrap();
        let registration = register(&group, &heap, &raw const options as u64, 8).unwrap();
        for peer in 0..4 {
            assert_eq!(registration.base(peer).is_some(), peer / 2 == group.rank() / 2);
        }
        registration.close(&group).unwrap();
    });
}

#[test]
fn a_registration_closes_only_with_its_own_ranks() {
    on_threads(2, |group| {
        let heap = new_heap(&group, 0);
        let mut made: Vec<_> = (0..3).map(|_| register(&group, &heap, 0, 0).unwrap()).collect();
        let alone = &ThreadGroup::create(1, TIMEOUT)[0];
        refused(made.remove(2).close(alone), "the group that created it");
        refused(made.remove(group.rank()).close(&group), "did not set up together");
    });
}

#[test]
fn an_allocation_serves_as_the_heap() {
    on_processes(2, |group| {
        let allocation = Allocation::new(HOST, 2 * MIB, None).unwrap();
        let address = allocation.address() + 512 * group.rank() as u64;
        // SAFETY: the allocation outlives the heap.
        let heap = unsafe { SymmetricHeap::over(group, HOST, address, &sized(MIB)) }.unwrap();
        assert_eq!((heap.base(group.rank()), heap.bytes()), (Some(address), MIB));
        check_all_reach(group, MIB - 8, |rank| heap.base(rank));
        heap.close(group).unwrap();
        assert_eq!(load(address + MIB as u64 - 8), !group.rank());
    });
}
