//! A group of all ranks but one, on top of the whole group.

use ferro_ep::group::Bootstrap;

use super::test_config::Rank;

/// The rank that is left out. It is the one that the others are usually compared with.
pub const LOST: usize = 0;

/// The lost rank answers its all-gathers with nothing, and never touches its buffer meanwhile.
pub struct Survivors<'a> {
    all: &'a dyn Bootstrap,
    /// Otherwise all keep their ranks, and the lost one seems to send zeros.
    renumbered: bool,
}

impl<'a> Survivors<'a> {
    /// A group for the harness, in which all keep their ranks, and a true one for the buffer.
    pub fn of(rank: Rank<'a>) -> [Self; 2] {
        [false, true].map(|renumbered| Self { all: rank.group, renumbered })
    }

    /// Runs `work` on the survivors, while the lost rank stands by.
    pub fn run<T>(rank: Rank, work: impl FnOnce() -> T) -> Option<T> {
        if rank.index() == LOST {
            while rank.group.all_gather(&[]).unwrap().iter().any(|bytes| !bytes.is_empty()) {}
            return None;
        }
        let result = work();
        rank.barrier();
        Some(result)
    }
}

impl Bootstrap for Survivors<'_> {
    fn rank(&self) -> usize {
        self.all.rank() - usize::from(self.renumbered)
    }

    fn size(&self) -> usize {
        self.all.size() - usize::from(self.renumbered)
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        let marked = self.all.all_gather(&[&[1], bytes].concat())?;
        let lost = (!self.renumbered).then(|| vec![0; bytes.len()]);
        Ok(lost.into_iter().chain(marked[1..].iter().map(|bytes| bytes[1..].to_vec())).collect())
    }
}
