//! The collective steps that map the ranks' memory into each other, and release it again.

use std::sync::Arc;
use std::{mem, thread};

use serde::{Deserialize, Serialize};

use super::descriptor::{Descriptor, Metadata};
use super::fd_passing::server::{FdServer, Ticket};
use super::peers::Peers;
use super::segment::Span;
use super::topology::Partition;
use super::{Access, HandleKind, MemoryKind, export, import};
use crate::error::cuda_status::{OPERATING_SYSTEM, OUT_OF_MEMORY};
use crate::group::{Bootstrap, Failure, agree, gather, try_gather};
use crate::sys::cuda::first_release_error;
use crate::{Error, Result};

/// The outer error is a broken group. The inner one is a failure that all ranks have undone.
pub(super) type Attempt<T> = Result<Result<T, FailedAttempt>>;

pub(super) struct FailedAttempt {
    pub failure: Failure,
    /// For each rank, the peers whose memory the driver refused to map for it. Empty if the attempt
    /// failed before the imports.
    pub refused: Vec<Vec<usize>>,
}

impl From<Failure> for FailedAttempt {
    fn from(failure: Failure) -> Self {
        Self { failure, refused: Vec::new() }
    }
}

impl From<FailedAttempt> for Error {
    fn from(attempt: FailedAttempt) -> Self {
        attempt.failure.into()
    }
}

/// Each rank's memory, where this process has mapped it.
pub(super) type Spans = Vec<Option<Span>>;

/// The memory that a rank offers, and where to fetch its file descriptors.
#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    metadata: Metadata,
    ticket: Option<Ticket>,
}

impl Peers {
    /// Call it when it is unknown whether the peers have closed their imports of `own`. Freeing
    /// legacy memory under an importer is undefined, so this leaks it if the library allocated it.
    /// Other memory may be freed, since the importers' mappings keep it alive.
    pub(super) fn abandon(&self, domains: &Partition, own: &Span) {
        let is_ours = own.first().buffer_id.is_none();
        if is_ours && own.first().id.kind == MemoryKind::Legacy && self.crosses_processes(domains) {
            tracing::warn!(own.bytes, "memory on legacy handles was not closed; leaking it");
            mem::forget(own.clone());
        }
    }

    pub(super) fn describe(&self, span: &Span, kind: Option<HandleKind>) -> Result<Descriptor> {
        export::describe(&self.location, self.endpoint(self.rank).clone(), span, kind)
    }

    /// Offers `mine`, and maps what the ranks of this rank's domain offer, its own included.
    ///
    /// `expected` checks each rank's memory, or that it offered none. After a failure no rank holds
    /// an import, so each may free what it offered.
    pub(super) fn exchange(
        &self,
        group: &dyn Bootstrap,
        domains: &Partition,
        mine: Result<Option<Descriptor>>,
        expected: impl Fn(usize, Option<&Span>) -> bool,
    ) -> Attempt<Spans> {
        let mine = mine.and_then(|mine| match &mine {
            Some(own) if !self.crosses_processes(domains) => {
                own.prove_importable(&self.location).map(|()| mine)
            }
            _ => Ok(mine),
        });
        self.with_offers(group, mine, |offers| {
            let (spans, refused) = self.import_domain(group, domains, offers, expected);
            let outcome = spans.as_ref().map(drop).map_err(Error::clone);
            match try_gather(group, "importing memory", outcome)? {
                Ok(_) => spans.map(Ok),
                Err(failure) => {
                    drop(spans);
                    let refused = gather(group, "undoing imports", Ok(refused))?;
                    Ok(Err(FailedAttempt { failure, refused }))
                }
            }
        })
    }

    /// Returns the imports or the first error, and all peers whose memory the driver refused.
    fn import_domain(
        &self,
        group: &dyn Bootstrap,
        domains: &Partition,
        offers: &[Option<Offer>],
        expected: impl Fn(usize, Option<&Span>) -> bool,
    ) -> (Result<Spans>, Vec<usize>) {
        let (mut spans, mut first_error, mut refused) = (Vec::new(), None, Vec::new());
        for (peer, offer) in offers.iter().enumerate() {
            let in_domain = domains.joins(self.rank, peer) && group.is_present(peer);
            let mapped = offer.as_ref().filter(|_| in_domain).map(|it| self.map(it)).transpose();
            let error = match mapped {
                Ok(span) if !in_domain || expected(peer, span.as_ref()) => {
                    spans.push(span);
                    continue;
                }
                Ok(_) => Error::corrupt_descriptor(),
                Err(error) => error,
            };
            let is_refusal = is_refusal(&error);
            first_error.get_or_insert_with(|| self.unreachable(peer, error));
            if !is_refusal {
                // This includes a timeout, which must not be repeated for every peer.
                break;
            }
            refused.push(peer);
        }
        (first_error.map_or(Ok(spans), Err), refused)
    }

    /// Gathers all offers, and serves this rank's file descriptors while `import` runs. That must
    /// end with a collective step, so that no peer is still fetching.
    pub(super) fn with_offers<T>(
        &self,
        group: &dyn Bootstrap,
        mine: Result<Option<Descriptor>>,
        import: impl FnOnce(&[Option<Offer>]) -> Attempt<T>,
    ) -> Attempt<T> {
        let has_clients = (0..self.ranks.len()).any(|rank| !self.is_in_this_process(rank));
        thread::scope(|scope| {
            let mut server = None;
            let offer = mine.as_ref().map_err(Error::clone).and_then(|mine| {
                let Some(descriptor) = mine else { return Ok(None) };
                if has_clients && !descriptor.fds.is_empty() {
                    server = Some(FdServer::start(scope, descriptor.borrow_fds(), self.timeout)?);
                }
                let ticket = server.as_ref().map(|server| server.ticket);
                Ok(Some(Offer { metadata: descriptor.metadata.clone(), ticket }))
            });
            match try_gather(group, "exporting memory", offer)? {
                Ok(offers) => import(&offers),
                Err(failure) => Ok(Err(failure.into())),
            }
        })
    }

    pub(super) fn import(&self, peer: usize, offer: &Offer) -> Result<Span> {
        self.map(offer).map_err(|error| self.unreachable(peer, error))
    }

    fn unreachable(&self, peer: usize, error: Error) -> Error {
        import::unreachable(self.name(self.rank), self.name(peer), error)
    }

    /// Fetches file descriptors only if this process has yet to map the memory.
    fn map(&self, offer: &Offer) -> Result<Span> {
        if !offer.metadata.is_consistent() {
            return Err(Error::corrupt_descriptor());
        }
        let mut fetched = Vec::new();
        let fd = |index: usize| {
            if let Some(ticket) = offer.ticket.filter(|_| fetched.is_empty()) {
                fetched = ticket.fetch(self.timeout)?.into_iter().map(Arc::new).collect();
            }
            fetched.get(index).cloned().ok_or_else(Error::corrupt_descriptor)
        };
        import::map(&self.location, &offer.metadata, Access::ReadWrite, fd)
    }
}

/// Whether the driver has no path to a peer's memory, as opposed to a lack of resources.
fn is_refusal(error: &Error) -> bool {
    match error {
        Error::Driver { code, .. } => !matches!(*code, OUT_OF_MEMORY | OPERATING_SYSTEM),
        other => matches!(other, Error::Fabric { .. }),
    }
}

/// Drops this rank's imports, waits until all ranks have, and then drops what `own` returns. All
/// ranks must have stopped using both. If the group breaks during the wait, `own` is not called.
pub(super) fn release<I, O>(
    group: &dyn Bootstrap,
    imports: I,
    own: impl FnOnce() -> O,
) -> Result<()> {
    let unmapped = try_gather(group, "closing imports", first_release_error(|| drop(imports)))?;
    let freed = agree(group, "freeing memory", first_release_error(|| drop(own())));
    unmapped.map_err(Error::from).and(freed)
}
