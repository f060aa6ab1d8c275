//! What carries rows between NVLink domains, and how set-up chooses it.

use super::Buffer;
use crate::api::config::{Config, Mode};
use crate::backend::executor::Executor;
use crate::backend::over_group::OverGroup;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Failure, try_agree, try_gather};
use crate::memory::SymmetricHeap;
use crate::network::{Connected, Network, NetworkInfo, Proxy, Request};
use crate::protocol::domains::Domains;
use crate::protocol::layout::Window;
use crate::protocol::mailboxes::Mailboxes;

pub(super) enum Carrier {
    Proxy(Box<OverProxy>),
    Group(Box<OverGroup>),
}

/// The backend runs whole calls, and posts their messages to the proxy.
pub(super) struct OverProxy {
    pub(super) proxy: Proxy,
    pub(super) mailboxes: Mailboxes,
}

impl OverProxy {
    /// That of a newcomer, which is not connected yet. `layout` is the one for a single domain.
    pub(super) fn joining(
        config: &Config,
        layout: &Window,
        heap: &SymmetricHeap,
        domains: &Domains,
        network: Network,
        gpu_direct: bool,
    ) -> Result<Self> {
        let mailboxes = Mailboxes::new(config, layout, domains, usize::MAX);
        let request = request(config, heap, domains, &mailboxes);
        Ok(Self { proxy: Proxy::joining(&request, heap.rank(), network, gpu_direct)?, mailboxes })
    }
}

fn request<'a>(
    config: &Config,
    heap: &'a SymmetricHeap,
    domains: &Domains,
    mailboxes: &Mailboxes,
) -> Request<'a> {
    Request {
        network: config.network,
        location: heap.location(),
        is_remote: domains.of_rank.iter().map(|&domain| domain != domains.own_domain()).collect(),
        region_bytes: mailboxes.region_bytes,
        timeout: config.timeout,
    }
}

/// The outcome of a collective step, with the two errors of [`try_gather`].
type Stage<T> = Result<Result<T, Failure>>;

/// What set-up has found before the backend starts.
pub(super) struct Choice {
    /// `None` in one domain, or if the group is to carry the rows.
    pub(super) over_proxy: Option<OverProxy>,
    pub(super) layout: Window,
    /// How the choice is slower than it could be. They are the same on all ranks.
    pub(super) warnings: Vec<String>,
}

impl Choice {
    /// Connects a proxy if there are several domains and the ranks can use one. `layout` is the one
    /// for a single domain. A heap that `is_fixed` was sized for that, so the new one is no larger if
    /// it can help it.
    pub(super) fn make(
        group: &dyn Bootstrap,
        config: &Config,
        mut layout: Window,
        heap: &SymmetricHeap,
        is_fixed: bool,
        domains: &Domains,
    ) -> Stage<Self> {
        if domains.count() == 1 {
            return Ok(Ok(Self { over_proxy: None, layout, warnings: Vec::new() }));
        }
        let limit = if is_fixed { layout.bytes } else { usize::MAX };
        let mailboxes = Mailboxes::new(config, &layout, domains, limit);
        let (mut network, mut warnings) = (config.network, Vec::new());
        if is_fixed && network.is_none() {
            let room = heap.alloc(mailboxes.window.bytes).map(drop);
            if try_agree(group, "finding room for the mailboxes", room)?.is_err() {
                network = Some(Network::Group);
                warnings.push(format!(
                    "rows between NVLink domains go through the group, which is slow and rules out \
                     CUDA graphs and masks, because the heap lacks {} free bytes; make it larger",
                    mailboxes.window.bytes
                ));
            }
        }

        let request = Request { network, ..request(config, heap, domains, &mailboxes) };
        Ok(Proxy::connect(group, &request)?.map(|Connected { proxy, warnings: more }| {
            match proxy {
                Some(_) => layout = mailboxes.window,
                None => (layout.mode, layout.ll_tokens) = (Mode::Throughput, None),
            }
            warnings.extend(more);
            Self { over_proxy: proxy.map(|proxy| OverProxy { proxy, mailboxes }), layout, warnings }
        }))
    }

    /// Returns the carrier, if there are several domains, and all the warnings.
    pub(super) fn start(
        self,
        group: &dyn Bootstrap,
        config: &Config,
        heap: &SymmetricHeap,
        domains: &Domains,
        executor: &mut Executor,
    ) -> Stage<(Option<Carrier>, Vec<String>)> {
        let Self { over_proxy, mut warnings, .. } = self;
        if let Some(over_proxy) = over_proxy {
            return Ok(Ok((Some(Carrier::attach(over_proxy, executor)), warnings)));
        }
        if domains.count() == 1 {
            return Ok(Ok((None, warnings)));
        }

        let transport = with_warnings(group.transport(), &[heap.warnings(), &warnings].concat());
        let connected = transport.and_then(|transport| {
            let is_staged = heap.location().device().is_some() && !transport.reaches_gpu_memory();
            let over_group =
                OverGroup::new(transport, domains.clone(), config, heap.location(), executor);
            Ok((over_group?, is_staged))
        });
        let is_staged = connected.as_ref().map(|&(_, is_staged)| is_staged).map_err(Error::clone);
        let staged = match try_gather(group, "connecting the NVLink domains", is_staged)? {
            Ok(staged) => staged,
            Err(failure) => return Ok(Err(failure)),
        };
        if config.mode == Some(Mode::Latency) {
            warnings.push(format!(
                "latency mode was asked for, but the group carries the rows between the ranks' {} \
                 NVLink domains, so every call uses the throughput protocol and no CUDA graph can \
                 capture it; use the network libfabric or verbs",
                domains.count()
            ));
        }
        if staged.contains(&true) {
            warnings.push(
                "rows between NVLink domains are staged in host memory, because the group does not \
                 carry GPU memory; use an NCCL process group, or turn on CUDA-aware MPI \
                 (MpiGroup::cuda_aware, --cuda-aware-mpi)"
                    .into(),
            );
        }
        Ok(Ok((Some(Carrier::Group(connected?.0.into())), warnings)))
    }
}

impl Carrier {
    pub(super) fn attach(over_proxy: OverProxy, executor: &mut Executor) -> Self {
        executor.attach(over_proxy.proxy.port(), over_proxy.mailboxes);
        Self::Proxy(over_proxy.into())
    }

    /// Collective, once no rank has a call in flight. The outer error ends the buffer's `close`.
    pub(super) fn close(self, group: &dyn Bootstrap) -> Result<Result<()>> {
        match self {
            Self::Proxy(over_proxy) => over_proxy.proxy.close(group).map(Ok),
            Self::Group(mut over_group) => match over_group.close() {
                Err(Error::Interrupted) => Err(Error::Interrupted),
                outcome => Ok(outcome),
            },
        }
    }
}

impl Buffer {
    /// What carries this rank's rows between [NVLink domains](Self::domains), if there are several.
    pub fn network(&self) -> Option<&NetworkInfo> {
        self.carrier.as_ref().map(|carrier| match carrier {
            Carrier::Proxy(over_proxy) => over_proxy.proxy.info(),
            Carrier::Group(_) => NetworkInfo::group(),
        })
    }

    pub(super) fn over_proxy(&mut self) -> Option<&mut OverProxy> {
        match &mut self.carrier {
            Some(Carrier::Proxy(over_proxy)) => Some(over_proxy),
            Some(Carrier::Group(_)) | None => None,
        }
    }

    pub(super) fn mailboxes(&self) -> Option<&Mailboxes> {
        match &self.carrier {
            Some(Carrier::Proxy(over_proxy)) => Some(&over_proxy.mailboxes),
            Some(Carrier::Group(_)) | None => None,
        }
    }

    pub(super) fn is_over_group(&self) -> bool {
        matches!(self.carrier, Some(Carrier::Group(_)))
    }
}

/// Adds set-up's warnings to a refusal. They may explain it, and the caller gets no buffer to read
/// them from.
pub(super) fn with_warnings<T>(outcome: Result<T>, warnings: &[String]) -> Result<T> {
    match outcome {
        Err(Error::Invalid { cause, remedy }) if !warnings.is_empty() => {
            Err(Error::invalid(cause, format!("{remedy}\nnote: {}", warnings.join("\nnote: "))))
        }
        outcome => outcome,
    }
}
