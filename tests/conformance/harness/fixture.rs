//! One rank's buffer, with the memory that its tensors are cut from.

use std::ops::Range;

use ferro_ep::{Buffer, DType, Memory, Tensor};

use super::test_config::Rank;

/// Where a tensor lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arena {
    Ordinary,
    Shared,
    /// In the range given to [`RankFixture::lend`].
    Lent,
}

/// The free addresses of each [`Arena`].
pub type Mark = [Range<u64>; 3];

pub struct RankFixture<'a> {
    pub rank: Rank<'a>,
    pub buffer: Buffer,
    /// Tensors are cut from these, since the driver's allocator is too slow for thousands of steps.
    ordinary: Tensor,
    /// `None` while the buffer is suspended.
    shared: Option<Tensor>,
    free: Mark,
}

impl<'a> RankFixture<'a> {
    pub fn new(rank: Rank<'a>, mut buffer: Buffer) -> Self {
        let bytes = rank.arena_bytes();
        let [ordinary, shared] = [Memory::Ordinary, Memory::Shared]
            .map(|memory| buffer.alloc([bytes, 1], DType::U8, memory).unwrap());
        let range = |arena: &Tensor| arena.view().address()..arena.view().address() + bytes as u64;
        let free = [range(&ordinary), range(&shared), 0..0];
        Self { rank, buffer, ordinary, shared: Some(shared), free }
    }

    /// Makes the caller's memory the arena of [`Arena::Lent`].
    pub fn lend(&mut self, address: u64, bytes: usize) {
        self.free[Arena::Lent as usize] = address..address + bytes as u64;
    }

    pub fn cut(&mut self, arena: Arena, bytes: usize) -> u64 {
        let free = &mut self.free[arena as usize];
        let address = free.start;
        free.start += bytes.next_multiple_of(256) as u64;
        assert!(free.start <= free.end, "the step is too large for the {arena:?} arena");
        address
    }

    pub fn mark(&self) -> Mark {
        self.free.clone()
    }

    /// Frees all that was cut after `mark`.
    pub fn rewind(&mut self, mark: Mark) {
        self.free = mark;
    }

    /// Makes collective calls and waits for them, so that both backends report errors alike.
    ///
    /// Freeing GPU memory waits for every kernel of the process, even one that waits for this
    /// thread. The barriers keep such work apart from the calls.
    pub fn run_collective(
        &mut self,
        calls: impl FnOnce(&mut Buffer) -> ferro_ep::Result<()>,
    ) -> ferro_ep::Result<()> {
        self.rank.barrier();
        let outcome = calls(&mut self.buffer).and(self.buffer.synchronize());
        self.rank.barrier();
        outcome
    }

    /// All that was cut from the shared arena is lost.
    pub fn suspend(&mut self) {
        self.shared = None;
        self.buffer.suspend(self.rank.group).unwrap();
    }

    pub fn resume(&mut self) {
        self.buffer.resume(self.rank.group).unwrap();
        let bytes = self.rank.arena_bytes();
        let shared = self.buffer.alloc([bytes, 1], DType::U8, Memory::Shared).unwrap();
        assert_eq!(shared.view().address() + bytes as u64, self.free[Arena::Shared as usize].end);
        self.shared = Some(shared);
    }

    /// The buffer, and the ordinary arena.
    pub fn into_parts(self) -> (Buffer, Tensor) {
        (self.buffer, self.ordinary)
    }

    pub fn into_buffer(self) -> Buffer {
        self.buffer
    }

    pub fn close(self) {
        let rank = self.rank;
        rank.barrier();
        self.into_buffer().close(rank.group).unwrap();
    }
}
