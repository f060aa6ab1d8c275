//! A group that holds only some of a buffer's ranks, or holds them in another order.

use super::{Bootstrap, Transport};
use crate::{Error, Result};

/// Gives such a group the buffer's own numbers and size.
///
/// In each all-gather, an absent rank seems to send what the nearest present rank does, if possible
/// one of its own virtual node. So it agrees to every stage, and set-up expects it in that rank's
/// NVLink domain. Code that would use its memory or its address asks [`Bootstrap::is_present`].
pub(crate) struct Members<'a> {
    group: &'a dyn Bootstrap,
    /// The buffer's rank for each of the group's.
    present: Vec<usize>,
    /// For each of the buffer's ranks, the group's rank whose messages count as its own.
    senders: Vec<usize>,
}

impl<'a> Members<'a> {
    /// `present` has a different rank below `ranks` for each rank of `group`.
    pub(crate) fn new(
        group: &'a dyn Bootstrap,
        present: Vec<usize>,
        ranks: usize,
        node_size: usize,
    ) -> Self {
        let sender = |rank: usize| {
            let distance = |&other: &usize| {
                (other / node_size != rank / node_size, other.abs_diff(rank), other)
            };
            (0..present.len()).min_by_key(|&index| distance(&present[index])).unwrap_or(0)
        };
        Self { group, senders: (0..ranks).map(sender).collect(), present }
    }
}

impl Bootstrap for Members<'_> {
    fn rank(&self) -> usize {
        self.present[self.group.rank()]
    }

    fn size(&self) -> usize {
        self.senders.len()
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let messages = self.group.all_gather(bytes)?;
        if messages.len() != self.present.len() {
            let (size, count) = (self.present.len(), messages.len());
            return Err(Error::bootstrap(format!("a group of {size} gave {count} messages")));
        }
        Ok(self.senders.iter().map(|&sender| messages[sender].clone()).collect())
    }

    fn transport(&self) -> Result<Box<dyn Transport>> {
        Err(Error::invalid(
            "the ranks are in several NVLink domains, and a group that they join cannot carry rows",
            "use the network libfabric or verbs",
        ))
    }

    fn is_present(&self, rank: usize) -> bool {
        self.present[self.senders[rank]] == rank
    }
}
