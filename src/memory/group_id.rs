//! Tells the ranks of one heap or registration from those of another.

use uuid::Uuid;

use crate::group::{Bootstrap, gather};
use crate::{Error, Result};

/// Identifies the ranks that created a heap or registration together.
#[derive(Clone, Copy, Debug)]
pub(super) struct GroupId {
    /// Equal on these ranks, and on no others.
    pub id: Uuid,
    rank: usize,
    ranks: usize,
}

impl GroupId {
    /// Collective.
    pub(super) fn new(group: &dyn Bootstrap) -> Result<Self> {
        let id = gather(group, "naming the memory", Ok(Uuid::new_v4()))?[0];
        Ok(Self { id, rank: group.rank(), ranks: group.size() })
    }

    /// For a rank that joins those of `id` later.
    pub(super) fn joining(id: Uuid, rank: usize, ranks: usize) -> Self {
        Self { id, rank, ranks }
    }

    /// The first stage of each later collective call. It is a barrier that fails unless the same
    /// ranks take part, in the same order, and all with this id.
    pub(super) fn check(&self, group: &dyn Bootstrap, stage: &'static str) -> Result<()> {
        let (ours, theirs) = ((self.rank, self.ranks), (group.rank(), group.size()));
        let own = (ours == theirs).then_some(self.id).ok_or_else(|| {
            Error::invalid(
                format!("the memory has (rank, size) {ours:?} but the group has {theirs:?}"),
                "pass the group that created it",
            )
        });
        let ids = gather(group, stage, own)?;
        ids.iter().position(|&id| id != ids[0]).map_or(Ok(()), |rank| {
            Err(Error::invalid(
                format!(
                    "ranks 0 and {rank} are {stage} with memory that they did not set up together"
                ),
                "make the call on the same buffer, heap or registration on every rank",
            ))
        })
    }
}
