//! Settles on one network for all ranks, and says how it is slower than it could be.

use std::sync::Arc;
use std::time::Duration;

use super::connect::{Connection, Endpoint, Memory, stage};
use super::engine;
use super::memory::Region;
use super::ring::{MAX_REGION_BYTES, Tables, UNIT};
use super::{Network, Proxy, platform};
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Failure};
use crate::kernel_args::MAX_RANKS;
use crate::memory::Location;

/// What a rank asks of the network. All ranks must name the same `network` and `region_bytes`.
pub(crate) struct Request<'a> {
    /// `None` takes the best that works.
    pub network: Option<Network>,
    pub location: &'a Location,
    /// Which ranks this one exchanges writes with. It must hold in both directions.
    pub is_remote: Vec<bool>,
    pub region_bytes: usize,
    pub timeout: Duration,
}

pub(crate) struct Connected {
    /// `None` if the group's transport is to carry the rows.
    pub proxy: Option<Proxy>,
    /// The same on all ranks.
    pub warnings: Vec<String>,
}

impl Proxy {
    /// Collective, with the two errors of `try_gather`. The ring, the counters and the first 4,096
    /// bytes of the region start as zeros.
    pub(crate) fn connect(
        group: &dyn Bootstrap,
        request: &Request,
    ) -> Result<Result<Connected, Failure>> {
        if request.network == Some(Network::Group) {
            return Ok(Ok(Connected { proxy: None, warnings: Vec::new() }));
        }
        let endpoint = request.endpoint(group.rank());
        let ready = endpoint.as_ref().map(drop).map_err(Error::clone);
        let sites = stage!(Endpoint::locate(group, request.location, ready));
        let endpoint = Endpoint { sites, ..endpoint? };
        let candidates = match request.network {
            Some(network) => vec![network],
            None => engine::preferred(&endpoint.sites).into(),
        };
        let mut causes = String::new();
        for network in candidates {
            let memory = Memory::New { bytes: request.whole_units() };
            match endpoint.connect(group, network, memory)? {
                Ok(connection) => {
                    let warnings = warning(&connection, request, &causes).into_iter().collect();
                    let mut proxy = Self::new(endpoint, connection.region.clone(), network);
                    proxy.adopt(group, connection);
                    let proxy = Some(proxy);
                    return Ok(Ok(Connected { proxy, warnings }));
                }
                Err(failure) if request.network.is_some() || failure.out_of_memory => {
                    return Ok(Err(failure));
                }
                Err(Failure { rank, cause, .. }) => {
                    causes += &format!("\n  {network} failed on rank {rank}: {cause}");
                    endpoint.tables.clear();
                }
            }
        }
        let warning = format!(
            "rows between NVLink domains go through the group, because no network engine works. \
             That is slow, blocks the host, and rules out CUDA graphs and masks; mend one of these, \
             or ask for the network `group` to accept it:{causes}"
        );
        Ok(Ok(Connected { proxy: None, warnings: vec![warning] }))
    }

    /// The proxy of a rank that joins others, which use `network`. Local: it connects when they all
    /// [`reconnect`](Self::reconnect).
    pub(crate) fn joining(
        request: &Request,
        rank: usize,
        network: Network,
        gpu_direct: bool,
    ) -> Result<Self> {
        let endpoint = request.endpoint(rank)?;
        let region = match request.location.device().filter(|_| gpu_direct) {
            Some(gpu) => Region::on_gpu(gpu, request.whole_units()),
            None => Region::in_host_memory(request.location, request.whole_units()),
        };
        Ok(Self::new(endpoint, region?.into(), network))
    }
}

impl Request<'_> {
    /// It has no sites yet.
    fn endpoint(&self, rank: usize) -> Result<Endpoint> {
        let Request { location, ref is_remote, region_bytes, timeout, .. } = *self;
        let ranks = is_remote.len();
        if region_bytes > MAX_REGION_BYTES || ranks > MAX_RANKS as usize {
            return Err(Error::invalid(
                format!("a proxy cannot serve {ranks} ranks with {region_bytes} bytes"),
                format!("use at most {MAX_RANKS} ranks and {MAX_REGION_BYTES} bytes"),
            ));
        }
        Ok(Endpoint {
            platform: platform::current(),
            location: location.clone(),
            sites: Vec::new(),
            rank,
            is_remote: is_remote.clone(),
            timeout,
            tables: Arc::new(Tables::new(location, ranks)?),
            waker: Arc::default(),
        })
    }

    fn whole_units(&self) -> usize {
        self.region_bytes.next_multiple_of(UNIT)
    }
}

/// TCP always stages, so that needs no warning of its own.
fn warning(connection: &Connection, request: &Request, causes: &str) -> Option<String> {
    if connection.description.is_tcp {
        return request.network.is_none().then(|| {
            format!(
                "rows between NVLink domains travel over TCP, which is far slower than RDMA; give \
                 every host an RDMA NIC and its libraries, or ask for the network `libfabric` to \
                 accept TCP{causes}"
            )
        });
    }
    connection.staged.as_ref().map(|(rank, cause)| {
        format!(
            "rows between NVLink domains are staged in pinned host memory, which may halve their \
             rate, because the NIC of rank {rank} cannot use GPU memory: {cause}"
        )
    })
}
