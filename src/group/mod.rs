//! The ranks of a job, and how they talk during set-up.
//!
//! Collective calls borrow a [`Bootstrap`]. [`ThreadGroup`] and `MpiGroup` are supplied, and any
//! other all-gather will do.

mod agreement;
pub(crate) mod fd_server;
pub(crate) mod frame;
mod identity;
#[cfg(feature = "mpi")]
mod mpi;
#[cfg(test)]
pub(crate) mod test_ranks;
mod threads;

#[cfg(feature = "mpi")]
pub use self::mpi::MpiGroup;
pub(crate) use agreement::{Failure, agree, compare, gather, vote};
pub(crate) use identity::{HostId, Identity, ProcessId};
pub use threads::ThreadGroup;

#[cfg(test)]
use crate::Error;
use crate::Result;

/// A group of ranks that can exchange a few bytes. No payload travels this way.
///
/// Every rank must make the same collective calls in the same order.
pub trait Bootstrap {
    /// This rank, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Returns every rank's bytes, in rank order, once all have called it. Lengths may differ.
    ///
    /// It should give up after a deadline. Report failures with [`crate::Error::bootstrap`].
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
}
