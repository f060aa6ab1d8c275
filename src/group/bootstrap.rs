//! How the ranks talk during set-up.

use super::Transport;
use crate::{Error, Result};

/// A group of ranks that can exchange a few bytes. No payload travels this way.
///
/// Every rank must make the same collective calls in the same order.
///
/// # Trust
/// The ranks of a group map each other's memory, so each must trust the others. An implementation
/// that damages or reorders messages causes an error: set-up checks what it has mapped before any
/// rank writes there. It cannot defend against one that forges messages on purpose.
pub trait Bootstrap {
    /// This rank, from 0.
    fn rank(&self) -> usize;

    /// How many ranks there are.
    fn size(&self) -> usize;

    /// Returns every rank's bytes, in rank order, once all have called it. Lengths may differ.
    ///
    /// It should give up after a deadline. Report missing ranks with [`Error::absent`], a wait
    /// that the user has ended with [`Error::Interrupted`], and other failures with
    /// [`Error::bootstrap`]. The library then returns that error without waiting again.
    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;

    /// A way for rows between these ranks. Collective, and called only for a buffer whose ranks are
    /// in several NVLink domains. The default refuses.
    fn transport(&self) -> Result<Box<dyn Transport>> {
        Err(Error::invalid(
            "the ranks are in several NVLink domains, and this group cannot carry rows",
            "use MpiGroup, implement Bootstrap::transport, or keep the ranks in one NVLink domain",
        ))
    }

    /// Whether a rank takes part. Only the library's own groups have ranks that do not.
    #[doc(hidden)]
    fn is_present(&self, _rank: usize) -> bool {
        true
    }
}
