//! The first stage of every collective call on a buffer: who has come, and as which rank.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Buffer;
use crate::api::config::{Config, within};
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Members, agree, gather};
use crate::kernel_args;
use crate::memory::HeapShape;

/// What a rank says of itself.
#[derive(Serialize, Deserialize)]
pub(super) struct Introduction {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) instance: Uuid,
    /// `None` for a newcomer, which is a process that has no buffer yet.
    pub(super) buffer: Option<Existing>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Existing {
    pub(super) shape: Shape,
    pub(super) gpu_direct: bool,
    calls: u64,
}

/// All that the ranks of a buffer have in common beyond their configuration.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Shape {
    pub(super) heap: HeapShape,
    pub(super) is_callers_heap: bool,
    /// The row in the directory, and the registration.
    pub(super) regions: Vec<(usize, Uuid)>,
    pub(super) has_links: bool,
    pub(super) network: Option<String>,
}

/// It is equal on all ranks, so each of its checks fails on all of them or on none.
pub(super) struct Gathering(Vec<Introduction>);

impl Gathering {
    pub(super) fn of(
        group: &dyn Bootstrap,
        stage: &'static str,
        own: Result<Introduction>,
    ) -> Result<Self> {
        let gathering = Self(gather(group, stage, own)?);
        gathering.check_buffers()?;
        gathering.check_ranks().map(|()| gathering)
    }

    fn check_buffers(&self) -> Result<()> {
        let Some(Existing { shape: first, .. }) = self.model() else { return Ok(()) };
        let shapes = || self.0.iter().filter_map(|it| Some((it.rank, &it.buffer.as_ref()?.shape)));
        if shapes().any(|(_, shape)| shape.heap.id != first.heap.id) {
            return Err(Error::invalid(
                "the group holds ranks of different buffers, which they did not set up together",
                "make the call on the same buffer on every rank",
            ));
        }
        shapes().find(|&(_, shape)| shape != first).map_or(Ok(()), |(rank, _)| {
            Err(Error::invalid(
                format!("rank {rank} has another heap size or other registrations than the first"),
                "drop the buffer of the rank that was away when they changed, and let it join",
            ))
        })
    }

    fn check_ranks(&self) -> Result<()> {
        let ranks = self.0[0].ranks;
        within("the rank count", ranks, 1, Config::MAX_RANKS)?;
        for (index, own) in self.0.iter().enumerate() {
            if own.ranks != ranks {
                return Err(Error::invalid(
                    format!("one rank expects {ranks} ranks, and another {}", own.ranks),
                    "join with the buffer's rank count, absent ranks included",
                ));
            }
            within("the rank to join as", own.rank, 0, ranks - 1)?;
            if self.0[..index].iter().any(|earlier| earlier.rank == own.rank) {
                return Err(Error::invalid(
                    format!("two processes of the group are rank {}", own.rank),
                    "join as a rank that is lost or absent",
                ));
            }
        }
        Ok(())
    }

    /// The first buffer, unless all ranks are newcomers.
    pub(super) fn model(&self) -> Option<&Existing> {
        self.0.iter().find_map(|it| it.buffer.as_ref())
    }

    pub(super) fn has_newcomers(&self) -> bool {
        self.0.iter().any(|it| it.buffer.is_none())
    }

    /// That of `rank`, if it has come.
    pub(super) fn instance_of(&self, rank: usize) -> Option<Uuid> {
        self.0.iter().find(|it| it.rank == rank).map(|it| it.instance)
    }

    /// The count of calls from which the ranks start afresh. No flag is ahead of its sender's last
    /// completed call by more than two.
    pub(super) fn next_calls(&self) -> u64 {
        let calls = self.0.iter().filter_map(|it| Some(it.buffer.as_ref()?.calls));
        calls.max().map_or(kernel_args::CALLS_AT_START, |calls| calls.saturating_add(2))
    }

    /// `node_size` matters only if all ranks are newcomers.
    pub(super) fn members<'g>(&self, group: &'g dyn Bootstrap, node_size: usize) -> Members<'g> {
        let node_size = self.model().map_or(node_size, |model| model.shape.heap.node_size);
        Members::new(group, self.0.iter().map(|it| it.rank).collect(), self.0[0].ranks, node_size)
    }
}

impl Buffer {
    /// Waits until no rank of `group` has a call in flight. `ready` is whether this rank can go on.
    pub(super) fn hold_gathering<'g>(
        &mut self,
        group: &'g dyn Bootstrap,
        stage: &'static str,
        ready: Result<()>,
    ) -> Result<(Gathering, Members<'g>)> {
        let gathering = Gathering::of(group, stage, ready.and_then(|()| self.introduction()))?;
        let members = gathering.members(group, 1);
        Ok((gathering, members))
    }

    /// Begins a call that changes the buffer's memory. The ranks that `group` lacks must be masked,
    /// and are disconnected.
    pub(super) fn quiesce<'g>(&mut self, group: &'g dyn Bootstrap) -> Result<Members<'g>> {
        let ready = self.roster.check_running();
        let (gathering, members) = self.hold_gathering(group, "finish earlier calls", ready)?;
        agree(&members, "check the group", self.check_group(&gathering))?;
        self.disconnect_others(&gathering);
        Ok(members)
    }

    fn check_group(&mut self, gathering: &Gathering) -> Result<()> {
        let masked = self.read_control()?.masked;
        let fits = |&rank: &usize| match gathering.instance_of(rank) {
            Some(instance) => self.roster.knows(rank, instance),
            None => masked[rank] != 0,
        };
        (0..self.ranks()).find(|rank| !fits(rank)).map_or(Ok(()), |rank| {
            let problem = match gathering.instance_of(rank) {
                Some(_) => "is in the group, but was left out of an earlier call",
                None => "is neither in the group nor masked",
            };
            Err(Error::invalid(format!("rank {rank} {problem}"), "regroup with this group first"))
        })
    }

    /// The other ranks that have not come, or for which a new instance has.
    pub(super) fn left_out(&self, gathering: &Gathering) -> Vec<usize> {
        let is_left_out = |&rank: &usize| {
            let instance = gathering.instance_of(rank);
            rank != self.rank() && (instance.is_none() || instance != self.roster.instance_of(rank))
        };
        (0..self.ranks()).filter(is_left_out).collect()
    }

    /// Unmaps the memory of the ranks that are [left out](Self::left_out). They must be masked, unless
    /// the buffer makes no more calls.
    pub(super) fn disconnect_others(&mut self, gathering: &Gathering) {
        for rank in self.left_out(gathering) {
            self.regions.values_mut().for_each(|region| region.forget(rank));
            self.heap.forget(rank, self.roster.may_be_alive(rank));
            self.roster.forget(rank);
        }
    }

    fn introduction(&mut self) -> Result<Introduction> {
        self.executor.drain()?;
        let calls = match self.roster.saved() {
            Some(saved) => saved.calls,
            None => self.read_control()?.completed_calls,
        };
        let shape = Shape {
            heap: self.heap.shape(),
            is_callers_heap: self.is_callers_heap,
            regions: self.regions.iter().map(|(&row, region)| (row, region.id())).collect(),
            has_links: self.has_links,
            network: self.network().map(|info| info.network.to_string()),
        };
        let gpu_direct = self.network().is_some_and(|info| info.gpu_direct);
        let (rank, ranks, instance) = (self.rank(), self.ranks(), self.roster.instance());
        Ok(Introduction {
            rank,
            ranks,
            instance,
            buffer: Some(Existing { shape, gpu_direct, calls }),
        })
    }
}
