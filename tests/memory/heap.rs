use ferro_ep::group::Bootstrap;
use ferro_ep::memory::{HeapOptions, Location, SymmetricHeap};

use crate::on_threads;

#[test]
fn ranks_see_each_other() {
    on_threads(4, |group| {
        let mut heap =
            SymmetricHeap::new(&group, &Location::Host, &HeapOptions::default()).unwrap();
        heap.grow(&group, 1 << 20).unwrap();
        let last = heap.bytes() as u64 - 1;
        // SAFETY: the byte lies within this rank's heap.
        unsafe { ((heap.base(heap.rank()).unwrap() + last) as *mut u8).write(heap.rank() as u8) };
        group.all_gather(&[]).unwrap();
        for peer in 0..4 {
            // SAFETY: the byte lies within the peer's heap, and has been written.
            let seen = unsafe { ((heap.base(peer).unwrap() + last) as *const u8).read() };
            assert_eq!(seen, peer as u8);
        }
        heap.shrink(&group).unwrap();
        heap.close(&group).unwrap();
    });
}
