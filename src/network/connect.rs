//! Connects the ranks with one engine. Each stage succeeds on all ranks or fails on all.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::Network;
use super::engine::{Description, Engine, Site};
use super::memory::{PROOF_BYTES, Region};
use super::platform::{self, Platform, Progress, Worker};
use super::relay::Relay;
use super::ring::{Tables, Traffic, Write};
use super::thread::Waker;
use crate::error::{Error, Result, list};
use crate::group::{Bootstrap, Failure, try_agree, try_gather};
use crate::memory::Location;

/// The bounds of how long set-up waits for a link, whatever the timeout of calls. A provider may
/// need a second to connect, and `auto` has other engines to try.
const PATIENCE: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(10)];
/// The ranks meet after each such part of that wait, so that the group can end it, as on Ctrl-C.
const BRIEF_WAIT: Duration = Duration::from_millis(500);
const PROOF_COUNTER: usize = 0;

/// What a rank keeps from one connection to the next.
pub(super) struct Endpoint {
    pub platform: Arc<dyn Platform>,
    pub location: Location,
    pub sites: Vec<Site>,
    pub rank: usize,
    pub is_remote: Vec<bool>,
    pub timeout: Duration,
    pub tables: Arc<Tables>,
    pub waker: Arc<Waker>,
}

/// The region of a connection.
pub(super) enum Memory {
    New { bytes: usize },
    Kept(Arc<Region>),
}

pub(super) struct Connection {
    pub worker: Running,
    pub region: Arc<Region>,
    pub description: Description,
    /// The first rank whose region is not on its GPU, and why.
    pub staged: Option<(usize, String)>,
}

/// A relay that is being stepped, if it has not been taken. Dropping it closes the engine at once.
#[derive(Default)]
pub(super) struct Running(Option<Worker>);

impl Running {
    pub(super) fn stop(&mut self) -> Option<Relay> {
        self.0.take()?()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Returns from the function if a stage has failed, on this rank or another.
macro_rules! stage {
    ($outcome:expr) => {
        match $outcome? {
            Ok(value) => value,
            Err(failure) => return Ok(Err(failure)),
        }
    };
}
pub(super) use stage;

/// An engine, before the region that must outlive it.
struct Registered {
    engine: Box<dyn Engine>,
    region: Arc<Region>,
    address: Vec<u8>,
    why_staged: Option<String>,
}

impl Endpoint {
    /// Finds out where the ranks' NICs are. Collective. `ready` is whether this rank can go on.
    pub(super) fn locate(
        group: &dyn Bootstrap,
        location: &Location,
        ready: Result<()>,
    ) -> Result<Result<Vec<Site>, Failure>> {
        try_gather(group, "finding the NICs", ready.and_then(|()| Site::here(location.device())))
    }

    /// Collective. No call may be in flight, and no other engine open.
    pub(super) fn connect(
        &self,
        group: &dyn Bootstrap,
        network: Network,
        memory: Memory,
    ) -> Result<Result<Connection, Failure>> {
        let is_peer = |(rank, &is_remote): (usize, &bool)| is_remote && group.is_present(rank);
        let is_peer: Vec<_> = self.is_remote.iter().enumerate().map(is_peer).collect();
        let device = self.location.device();
        let opened = self.platform.open(network, device, &self.sites, self.rank, &is_peer);
        let provider = opened.as_ref().map(|engine| engine.description().provider.clone());
        let providers =
            stage!(try_gather(group, "opening the network", provider.map_err(Error::clone)));

        let proof = Uuid::new_v4().into_bytes();
        let registered = check_providers(&providers).and(opened).and_then(|engine| {
            let registered = self.register(engine, memory)?;
            // SAFETY: no call is in flight, and no peer has the engine's address yet.
            unsafe { registered.region.prepare(self.rank, &proof) }.map(|()| registered)
        });
        let offer =
            registered.as_ref().map(|it| (it.address.clone(), proof, it.why_staged.clone()));
        let offers = stage!(try_gather(group, "registering memory", offer.map_err(Error::clone)));
        let mut registered = registered?;
        let peers = || offers.iter().enumerate().filter(|&(rank, _)| is_peer[rank]);

        let connected = peers().try_for_each(|(peer, it)| registered.engine.connect(peer, &it.0));
        stage!(try_agree(group, "addressing the peers", connected));

        let Registered { engine, region, .. } = registered;
        let description = engine.description().clone();
        let [a, b, c, d, ..] = offers[0].1;
        let tag = u32::from_le_bytes([a, b, c, d]);
        let relay =
            Relay::new(engine, region.clone(), self.tables.clone(), self.rank, &is_peer, tag);
        let proofs: Vec<_> = peers().map(|(peer, offer)| (peer, offer.1)).collect();
        let worker = stage!(self.prove(group, relay, &proofs));

        let mut reasons = offers.into_iter().enumerate();
        let staged = reasons.find_map(|(rank, (.., why_staged))| Some((rank, why_staged?)));
        Ok(Ok(Connection { worker, region, description, staged }))
    }

    pub(super) fn start(&self, relay: Relay) -> Result<Running> {
        Ok(Running(Some(self.platform.start(relay, &self.waker)?)))
    }

    pub(super) fn patience(&self) -> Duration {
        self.timeout.clamp(PATIENCE[0], PATIENCE[1])
    }

    fn register(&self, mut engine: Box<dyn Engine>, memory: Memory) -> Result<Registered> {
        let mut why_staged =
            self.location.device().and(engine.description().needs_host_memory.clone());
        let mut register = |region: Arc<Region>| {
            // SAFETY: `Registered` and `Relay` hold the region until they have dropped the engine.
            unsafe { engine.register(region.for_engine()) }.map(|address| (region, address))
        };
        let (region, address) = match memory {
            Memory::Kept(region) => register(region)?,
            Memory::New { bytes } => {
                let gpu = self.location.device().filter(|_| why_staged.is_none());
                match gpu.map(|gpu| register(Region::on_gpu(gpu, bytes)?.into())) {
                    Some(Ok(registered)) => registered,
                    refused => {
                        why_staged =
                            why_staged.or(refused.and_then(Result::err).map(|it| it.to_string()));
                        register(Region::in_host_memory(&self.location, bytes)?.into())?
                    }
                }
            }
        };
        Ok(Registered { engine, region, address, why_staged })
    }

    /// Writes this rank's proof to each peer, and checks theirs. Some providers connect only now.
    /// The relay runs on afterwards, since a slower peer may need it to. Collective.
    fn prove(
        &self,
        group: &dyn Bootstrap,
        mut relay: Relay,
        proofs: &[(usize, [u8; PROOF_BYTES])],
    ) -> Result<Result<Running, Failure>> {
        let region = relay.region.clone();
        let offset = region.proof_offset(self.rank);
        for &(peer, _) in proofs {
            let (counter, bytes) = (PROOF_COUNTER, PROOF_BYTES);
            let write = Write { peer, counter, source: offset, target: offset, bytes };
            relay.send(Traffic::Proxy, write, self.platform.now());
        }
        let mut worker = self.start(relay);

        let mut silent: Vec<_> = proofs.iter().map(|&(peer, _)| peer).collect();
        let mut patience = self.patience();
        loop {
            let is_proven = worker.as_mut().map_err(|error| error.clone()).and_then(|worker| {
                if self.wait_briefly_for(&mut silent) {
                    return self.check_proofs(&region, proofs).map(|()| true);
                }
                patience = patience.saturating_sub(BRIEF_WAIT);
                if patience.is_zero() { Err(self.silence(worker, &silent)) } else { Ok(false) }
            });
            if !stage!(try_gather(group, "trying the links", is_proven)).contains(&false) {
                return worker.map(Ok);
            }
        }
    }

    /// Removes the peers whose proofs come, and returns whether none is left.
    fn wait_briefly_for(&self, silent: &mut Vec<usize>) -> bool {
        platform::poll(&*self.platform, BRIEF_WAIT, |_| {
            let before = silent.len();
            silent.retain(|&peer| self.tables.arrivals(Traffic::Proxy, peer, PROOF_COUNTER) == 0);
            Progress::of(silent.is_empty(), silent.len() < before)
        })
    }

    fn silence(&self, worker: &mut Running, silent: &[usize]) -> Error {
        let relay = worker.stop();
        let loss = relay.as_ref().and_then(|relay| silent.iter().find_map(|&it| relay.loss(it)));
        Error::unsupported(
            format!(
                "no write from rank {} reached rank {} within {:?}{}",
                list(silent),
                self.rank,
                self.patience(),
                loss.map_or(String::new(), |loss| format!(" ({loss})")),
            ),
            "check the routes and firewalls between the hosts, and that each uses the right NIC",
        )
    }

    /// All `proofs` must have arrived.
    fn check_proofs(&self, region: &Region, proofs: &[(usize, [u8; PROOF_BYTES])]) -> Result<()> {
        // SAFETY: the caller has seen them counted.
        let found = unsafe { region.read_proofs() }?;
        match proofs.iter().find(|&&(peer, proof)| found[peer] != proof) {
            None => Ok(()),
            Some((peer, _)) => Err(Error::unsupported(
                format!("a write from rank {peer} reached rank {} with other bytes", self.rank),
                "check the IOMMU and ACS settings, or choose another network",
            )),
        }
    }
}

fn check_providers(providers: &[String]) -> Result<()> {
    match providers.iter().enumerate().find(|&(_, provider)| *provider != providers[0]) {
        None => Ok(()),
        Some((rank, provider)) => Err(Error::unsupported(
            format!("rank 0 uses {} but rank {rank} uses {provider}", providers[0]),
            "give all hosts the same kind of NIC and the same libraries",
        )),
    }
}
