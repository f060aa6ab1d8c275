//! Which ranks can map each other's memory. Only [`Endpoint::new`] does I/O.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{DeviceUuid, HandleKind, Location};
use crate::sys::cuda::Clique;
use crate::sys::{HostId, Identity};
use crate::{Error, Result};

/// How ranks are grouped into NVLink domains, within which they map each other's memory.
///
/// The virtual forms only split real domains. They never change a rank's identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topology {
    /// `auto`: a domain is an NVLink clique or a host. It is split where imports fail.
    #[default]
    Real,
    /// `nolocal`: every rank is alone.
    NoLocal,
    /// `vnode:N`: consecutive ranks form nodes of this size, which must divide the rank count.
    VirtualNodes(usize),
}

impl Topology {
    pub(crate) fn node_size(self, ranks: usize) -> Result<usize> {
        match self {
            Self::Real => Ok(ranks),
            Self::NoLocal => Ok(1),
            Self::VirtualNodes(size) if size > 0 && ranks.is_multiple_of(size) => Ok(size),
            Self::VirtualNodes(_) => Err(Error::invalid(
                format!("the topology {self} does not divide {ranks} ranks into equal nodes"),
                "choose a node size that divides the rank count",
            )),
        }
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Real => f.write_str("auto"),
            Self::NoLocal => f.write_str("nolocal"),
            Self::VirtualNodes(size) => write!(f, "vnode:{size}"),
        }
    }
}

impl FromStr for Topology {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("vnode:").map(str::parse)) {
            ("auto", _) => Ok(Self::Real),
            ("nolocal", _) => Ok(Self::NoLocal),
            (_, Some(Ok(size @ 1..))) => Ok(Self::VirtualNodes(size)),
            _ => Err(Error::invalid(
                format!("\"{text}\" is not a topology"),
                "use auto, nolocal, or vnode:N with N at least 1",
            )),
        }
    }
}

/// Where a rank runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Endpoint {
    pub identity: Identity,
    device: Option<Uuid>,
    /// For messages in the rank's own process. It is no part of a descriptor's format.
    #[serde(skip)]
    is_mig: bool,
    pub clique: Option<Clique>,
}

impl Endpoint {
    /// Finding the clique starts NVML, which is slow, so it is done only where it matters.
    pub(super) fn new(location: &Location, find_clique: bool) -> Result<Self> {
        let device = location.device();
        Ok(Self {
            identity: location.identity()?,
            device: device.map(|device| device.uuid().id),
            is_mig: device.is_some_and(|device| device.uuid().is_mig),
            clique: device.filter(|_| find_clique).and_then(|device| device.clique().ok()?),
        })
    }

    pub(super) fn device(&self) -> Option<DeviceUuid> {
        self.device.map(|id| DeviceUuid { id, is_mig: self.is_mig })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.identity.fmt(f)?;
        self.device().iter().try_for_each(|device| write!(f, ", {device}"))?;
        self.clique.iter().try_for_each(|clique| write!(f, ", {clique}"))
    }
}

/// Each rank's NVLink domain, named by its lowest rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Partition(pub Vec<usize>);

#[derive(PartialEq, Eq, Hash)]
enum Reach<'a> {
    Clique(Clique),
    Host(&'a HostId, Option<u64>),
}

impl Partition {
    /// The domains that `kind` could form. Only an import shows that it does.
    pub(super) fn of(ranks: &[&Endpoint], kind: HandleKind, node_size: usize) -> Self {
        // A container without NVML is still in its host's clique.
        let host_cliques: HashMap<_, _> =
            ranks.iter().filter_map(|rank| Some((&rank.identity.host, rank.clique?))).collect();
        let mut lowest = HashMap::new();
        let domain = |rank: usize| {
            let Endpoint { identity, clique, .. } = ranks[rank];
            let host = &identity.host;
            let reach = match (kind, clique.or_else(|| host_cliques.get(host).copied())) {
                (HandleKind::Fabric, Some(clique)) => Reach::Clique(clique),
                (HandleKind::Fabric, None) => Reach::Host(host, None),
                (HandleKind::Fd, _) => Reach::Host(host, identity.net_namespace),
                (HandleKind::Legacy, _) => Reach::Host(host, identity.pid_namespace),
            };
            *lowest.entry((reach, rank / node_size)).or_insert(rank)
        };
        Self((0..ranks.len()).map(domain).collect())
    }

    pub(super) fn count(&self) -> usize {
        self.0.iter().enumerate().filter(|&(rank, &lowest)| rank == lowest).count()
    }

    pub(super) fn joins(&self, a: usize, b: usize) -> bool {
        self.0[a] == self.0[b]
    }

    /// Splits these domains so that no rank shares one with a peer that `refused` lists for it.
    /// Each rank joins the first domain whose members all accept it, and that it accepts.
    pub(super) fn separating(&self, refused: &[Vec<usize>]) -> Self {
        let lists = |a: usize, b| refused.get(a).is_some_and(|peers| peers.contains(&b));
        let mut lowest: Vec<usize> = Vec::new();
        for rank in 0..self.0.len() {
            let accepts = |&first: &usize| {
                let mut members = (first..rank).filter(|&member| lowest[member] == first);
                lowest[first] == first
                    && self.joins(first, rank)
                    && members.all(|member| !lists(member, rank) && !lists(rank, member))
            };
            lowest.push((0..rank).find(accepts).unwrap_or(rank));
        }
        Self(lowest)
    }

    /// Two ranks that are in one domain of `wider`, but not in one of these.
    pub(super) fn separated_pair(&self, wider: &Self) -> Option<(usize, usize)> {
        (0..self.0.len()).map(|rank| (wider.0[rank], rank)).find(|&(a, b)| !self.joins(a, b))
    }
}

/// How far a kind of handle reaches, for messages.
pub(super) fn limit_of(kind: HandleKind) -> &'static str {
    match kind {
        HandleKind::Fabric => "one host or NVLink clique",
        HandleKind::Fd => "one host and network namespace",
        HandleKind::Legacy => "one host and pid namespace",
    }
}
