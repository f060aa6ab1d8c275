//! Starting afresh with other ranks: fewer, more, or new processes in place of lost ones.

use uuid::Uuid;

use super::Buffer;
use super::carrier::{Carrier, OverProxy};
use super::gathering::{Existing, Gathering, Introduction};
use super::peers::PeerInfo;
use super::setup::{Parts, lay_out, locate};
use crate::api::config::Config;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree, compare, gather};
use crate::memory::{Location, Registration, SymmetricHeap};
use crate::protocol::domains::Domains;

const FIRST_STAGE: &str = "regroup";

impl Buffer {
    /// Starts afresh with the ranks of `group`, in any order. Collective over those. They keep their
    /// ranks and experts, and all others are [masked](Self::mask).
    ///
    /// The group may hold new processes, which call [`join`](Self::join) instead. The process that
    /// had such a rank before must have ended, or at least be between two calls.
    ///
    /// A poisoned buffer works again. Tensors and graphs stay valid, unless a graph has captured a
    /// mask. Plans must be routed again, and unfinished calls are abandoned. After a failure, regroup
    /// again before any other call.
    pub fn regroup(&mut self, group: &dyn Bootstrap) -> Result<()> {
        let ready = if self.is_suspended() { self.roster.check_running() } else { Ok(()) };
        self.regroup_if(ready, group)
    }

    /// Makes this process `rank` of a buffer of `ranks` ranks. Collective over `group`.
    ///
    /// If the group's other ranks have that buffer, they call [`regroup`](Self::regroup) or
    /// [`resume`](Self::resume), and `config` must agree with theirs. This process then has the
    /// experts of `rank`, a heap as large as theirs, and an empty range in each of their
    /// [regions](Self::regions). It must run in the NVLink domain that `rank` has there.
    ///
    /// If all call `join`, they create a buffer whose other ranks are absent and masked. An absent
    /// rank belongs to the domain of the nearest present one. To expect it on another host, give a
    /// [`Topology::VirtualNodes`](crate::memory::Topology::VirtualNodes) of the hosts' size.
    #[doc(alias("replace", "elastic"))]
    pub fn join(group: &dyn Bootstrap, config: &Config, rank: usize, ranks: usize) -> Result<Self> {
        let (instance, node_size) = (Uuid::new_v4(), config.topology.node_size(ranks));
        let own = node_size.clone().map(|_| Introduction { rank, ranks, instance, buffer: None });
        let gathering = Gathering::of(group, FIRST_STAGE, own)?;
        let group = &gathering.members(group, node_size?);
        let Some(model) = gathering.model() else { return Self::new(group, config) };

        let location = admit(group, model, config)?;
        let own = PeerInfo::new(&location, instance, 0, config);
        let peers = gather(group, "exchanging windows", own)?;
        let made = Self::joining(group, model, config, &location, &peers);
        let mut buffer = agree(group, "allocating memory", made)?;
        buffer.reconnect(group, &gathering, &peers).map(|()| buffer)
    }

    /// `ready` is whether this rank's state allows it.
    pub(super) fn regroup_if(&mut self, ready: Result<()>, group: &dyn Bootstrap) -> Result<()> {
        self.check_can_lose_ranks()?;
        let (gathering, group) = &self.hold_gathering(group, FIRST_STAGE, ready)?;
        if let Some(model) = gathering.model().filter(|_| gathering.has_newcomers()) {
            let device = self.location().device().map(|device| device.ordinal());
            admit(group, model, &Config { device, ..self.config.clone() })?;
            return self.remap(group, gathering);
        }
        let is_known =
            |rank| gathering.instance_of(rank).is_none_or(|it| self.roster.knows(rank, it));
        if gather(group, "check the group", Ok((0..self.ranks()).all(is_known)))?.contains(&false) {
            return self.remap(group, gathering);
        }
        agree(group, "restart the buffer", self.restart(group, gathering.next_calls()))?;
        self.carry_on(group)
    }

    /// A regroup in which some rank has memory that the others have yet to map.
    fn remap(&mut self, group: &dyn Bootstrap, gathering: &Gathering) -> Result<()> {
        let was_suspended = self.is_suspended();
        // The memory of the ranks that are left out goes first, since a newcomer may need its room.
        let own = self.leave_out_others(gathering).and_then(|()| {
            PeerInfo::new(
                self.location(),
                self.roster.instance(),
                self.window.offset(),
                &self.config,
            )
        });
        let peers = gather(group, "exchanging windows", own)?;
        let mapped = self.save().and_then(|saved| {
            self.roster.begin_regroup(saved);
            if was_suspended { self.heap.resume() } else { Ok(()) }
        });
        let outcome = agree(group, "allocating memory", mapped)
            .and_then(|()| self.reconnect(group, gathering, &peers));
        if let Some(&saved) = self.roster.saved().filter(|_| was_suspended) {
            self.release(saved);
        }
        outcome
    }

    fn leave_out_others(&mut self, gathering: &Gathering) -> Result<()> {
        if !self.is_suspended() {
            self.left_out(gathering).into_iter().try_for_each(|rank| self.enqueue_mask(rank))?;
            self.executor.drain()?;
        }
        self.disconnect_others(gathering);
        Ok(())
    }

    /// Maps the present ranks' memory, and starts their windows anew. Collective.
    fn reconnect(
        &mut self,
        group: &dyn Bootstrap,
        gathering: &Gathering,
        peers: &[PeerInfo],
    ) -> Result<()> {
        self.heap.remap(group)?;
        self.regions.values_mut().try_for_each(|region| region.remap(group, &self.heap))?;
        self.open_windows(group, peers, gathering.next_calls())??;
        self.carry_on(group)
    }

    fn carry_on(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.over_proxy().map_or(Ok(()), |over_proxy| over_proxy.proxy.reconnect(group))?;
        self.failures.reset();
        self.split_calls.abandon();
        self.roster.run();
        Ok(())
    }

    /// A newcomer's buffer, which is connected to no rank yet. Local.
    fn joining(
        group: &dyn Bootstrap,
        model: &Existing,
        config: &Config,
        location: &Location,
        peers: &[PeerInfo],
    ) -> Result<Self> {
        let Existing { shape, gpu_direct, .. } = model;
        if peers.iter().any(|peer| peer.is_on_gpu() != peers[0].is_on_gpu()) {
            return Err(Error::invalid(
                "some of the ranks have a GPU, and others have none",
                "check the NVIDIA driver and CUDA_VISIBLE_DEVICES of the new process",
            ));
        }
        let heap = SymmetricHeap::joining(&shape.heap, group.rank(), location, config.timeout)?;
        let domains = Domains::new(heap.rank(), heap.lowest_ranks());
        let layout = lay_out(config, heap.ranks())?;
        let over_proxy = shape.network.as_ref().map(|network| {
            OverProxy::joining(config, &layout, &heap, &domains, network.parse()?, *gpu_direct)
        });
        let over_proxy = over_proxy.transpose()?;
        let layout = over_proxy.as_ref().map_or(layout, |it| it.mailboxes.window);
        let window = heap.alloc(layout.bytes)?;
        let mut parts = Parts::start(group, config, &heap, peers)?;
        let carrier = over_proxy.map(|it| Carrier::attach(it, &mut parts.executor));
        let mut buffer = Self::assemble(config, heap, window, layout, shape.has_links, parts);
        let region = |&(row, id): &(usize, Uuid)| (row, Registration::joining(id, &buffer.heap));
        (buffer.regions, buffer.carrier) = (shape.regions.iter().map(region).collect(), carrier);
        Ok(buffer)
    }
}

/// The stages in which newcomers are checked, and find their GPUs. They change no buffer.
fn admit(group: &dyn Bootstrap, model: &Existing, config: &Config) -> Result<Location> {
    if model.shape.is_callers_heap {
        return Err(Error::invalid(
            "no rank can join a buffer that was made on the caller's heap",
            "let the buffer allocate its heap, and register the memory instead",
        ));
    }
    compare(group, "checking the configuration", config.common_fields())?;
    locate(group, config)
}
