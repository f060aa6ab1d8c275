//! Where the ranks of a group run.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::group_id::GroupId;
use super::topology::{Endpoint, Partition};
use super::{HandleKind, Location, Topology};
use crate::Result;
use crate::group::{Bootstrap, compare, gather};

/// What a rank tells the others about itself.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Peer {
    pub endpoint: Endpoint,
    /// Its process, host, GPU and clique, for messages.
    description: String,
    /// Why NVML did not say whether a GPU with fabric handles is in a clique.
    pub clique_problem: Option<String>,
}

impl Peer {
    pub(super) fn new(location: &Location, find_clique: bool) -> Result<Self> {
        let mut endpoint = Endpoint::new(location, false)?;
        let mut clique_problem = None;
        if let Some(device) = location.device().filter(|_| find_clique) {
            match device.clique() {
                Ok(clique) => endpoint.clique = clique,
                Err(problem) => clique_problem = device.claims_fabric().then_some(problem),
            }
        }
        Ok(Self { description: endpoint.to_string(), endpoint, clique_problem })
    }

    /// Collective.
    pub(super) fn all(group: &dyn Bootstrap, location: &Location) -> Result<Vec<Self>> {
        let ranks = gather(group, "identifying the ranks", Self::new(location, false))?;
        let host = |peer: &Self| peer.endpoint.identity.host.clone();
        // Cliques matter only between hosts, and finding them starts NVML, which is slow.
        if ranks.iter().any(|peer| host(peer) != host(&ranks[0])) {
            return gather(group, "finding NVLink cliques", Self::new(location, true));
        }
        Ok(ranks)
    }
}

/// All ranks of a group, as one of them sees them.
pub(super) struct Peers {
    pub group_id: GroupId,
    pub rank: usize,
    pub ranks: Vec<Peer>,
    pub location: Location,
    /// The size of a virtual node. Without a virtual topology it is the rank count.
    pub node_size: usize,
    /// The longest wait for a peer's file descriptors.
    pub timeout: Duration,
}

impl Peers {
    /// Collective.
    pub(super) fn discover(
        group: &dyn Bootstrap,
        location: &Location,
        topology: Topology,
        timeout: Duration,
    ) -> Result<Self> {
        let settings = vec![
            ("location", location.device().map_or("host", |_| "cuda").into()),
            ("topology", topology.to_string()),
        ];
        compare(group, "comparing locations", settings)?;
        let ranks = Peer::all(group, location)?;
        let node_size = topology.node_size(ranks.len())?;
        let (group_id, rank, location) = (GroupId::new(group)?, group.rank(), location.clone());
        Ok(Self { group_id, rank, ranks, location, node_size, timeout })
    }

    pub(super) fn endpoint(&self, rank: usize) -> &Endpoint {
        &self.ranks[rank].endpoint
    }

    pub(super) fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.ranks[rank].description)
    }

    /// The domains that `kind` could form, if all its imports work.
    pub(super) fn domains(&self, kind: HandleKind) -> Partition {
        let endpoints: Vec<_> = self.ranks.iter().map(|peer| &peer.endpoint).collect();
        Partition::of(&endpoints, kind, self.node_size)
    }

    pub(super) fn is_in_this_process(&self, rank: usize) -> bool {
        self.endpoint(rank).identity.process == self.endpoint(self.rank).identity.process
    }

    /// Whether this rank's domain holds a rank of another process.
    pub(super) fn crosses_processes(&self, domains: &Partition) -> bool {
        (0..self.ranks.len())
            .any(|peer| domains.joins(self.rank, peer) && !self.is_in_this_process(peer))
    }
}
