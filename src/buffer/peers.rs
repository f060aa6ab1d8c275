//! What the ranks tell each other once they share a heap, and the checks that depend on it.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::api::config::{Config, Mode};
use crate::backend::cuda::SmRequest;
use crate::error::{DeviceUuid, Error, Result};
use crate::group::Bootstrap;
use crate::memory::{ALIGNMENT, HandleKind, Location, SymmetricHeap};
use crate::protocol::domains::Domains;
use crate::sys::{HostId, ProcessId};

#[derive(Serialize, Deserialize)]
pub(super) struct PeerInfo {
    /// The offset of the rank's window in its heap.
    window_offset: usize,
    /// As in [`Roster`](super::roster::Roster).
    pub(super) instance: Uuid,
    host: HostId,
    process: ProcessId,
    gpu: Option<Uuid>,
    sms: Option<usize>,
}

impl PeerInfo {
    pub(super) fn new(
        location: &Location,
        instance: Uuid,
        window_offset: usize,
        config: &Config,
    ) -> Result<Self> {
        let (identity, sms) = (location.identity()?, config.sms);
        let gpu = location.device().map(|device| device.uuid().id);
        Ok(Self {
            instance,
            window_offset,
            host: identity.host,
            process: identity.process,
            gpu,
            sms,
        })
    }

    pub(super) fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// Where this process sees the window of `rank`, the rank that this describes.
    pub(super) fn window(&self, rank: usize, heap: &SymmetricHeap, bytes: usize) -> Result<u64> {
        let offset = self.window_offset;
        let fits = offset.is_multiple_of(ALIGNMENT)
            && offset.checked_add(bytes).is_some_and(|end| end <= heap.bytes());
        heap.base(rank).filter(|_| fits).map(|base| base + offset as u64).ok_or_else(|| {
            Error::invalid(
                format!("rank {rank} names a window at {offset}, which its heap cannot hold"),
                "use a group that delivers bytes intact",
            )
        })
    }
}

/// One request for each rank that uses this rank's GPU, or its host on the host backend. Absent ranks
/// are expected there only if several present ones are, and no other.
pub(super) fn sm_requests(peers: &[PeerInfo], group: &dyn Bootstrap) -> Vec<SmRequest> {
    let own = &peers[group.rank()];
    let present = || (0..peers.len()).filter(|&rank| group.is_present(rank));
    let expects_all = present().count() > 1 && !are_on_several_gpus(peers);
    let expected = (0..peers.len()).filter(|&rank| expects_all || group.is_present(rank));
    let shares =
        |peer: &&PeerInfo| peer.gpu == own.gpu && (own.gpu.is_some() || peer.host == own.host);
    let request =
        |peer: &PeerInfo| SmRequest { sms: peer.sms, in_this_process: peer.process == own.process };
    expected.map(|rank| &peers[rank]).filter(shares).map(request).collect()
}

pub(super) fn are_on_several_gpus(peers: &[PeerInfo]) -> bool {
    peers.iter().any(|peer| peer.gpu != peers[0].gpu)
}

pub(super) fn check_masking_protocol(config: &Config, mode: Mode) -> Result<()> {
    if !config.mask_missing || mode == Mode::Latency {
        return Ok(());
    }
    Err(Error::invalid(
        "mask_missing needs the low-latency protocol, which this buffer would not use",
        "use latency mode, and between NVLink domains the network libfabric or verbs; or leave \
         mask_missing off",
    ))
}

/// To mask a rank, the survivors of its domain write to its memory, possibly after it has died. So
/// that memory must outlive its process. In a single domain the write is a compare-and-swap, for
/// which the link must carry atomic operations.
pub(super) fn check_masking_hardware(
    config: &Config,
    heap: &SymmetricHeap,
    peers: &[PeerInfo],
) -> Result<()> {
    let (own, kind) = (&peers[heap.rank()], heap.handle_kind());
    let Some(device) = heap.location().device().filter(|_| config.mask_missing) else {
        return Ok(());
    };
    let domains = Domains::new(heap.rank(), heap.lowest_ranks());
    let crosses_processes = domains.own().iter().any(|&rank| peers[rank].process != own.process);
    if crosses_processes && kind != HandleKind::Fd && !config.mask_with_any_handle {
        return Err(Error::invalid(
            format!(
                "mask_missing is not known to be safe with {kind} handles, by which these ranks \
                 share memory: a dead rank's memory may vanish and fault the survivors"
            ),
            "use fd handles, which join the ranks of one host, or accept the risk with \
             mask_with_any_handle",
        ));
    }
    if domains.count() > 1 {
        return Ok(());
    }
    // The GPUs of different hosts are in one domain only over NVLink, which has atomics.
    for (rank, peer) in peers.iter().enumerate().filter(|(_, peer)| peer.host == own.host) {
        let Some(gpu) = peer.gpu else { continue };
        let finding = match device.has_native_atomics(DeviceUuid::new(gpu)) {
            Ok(true) => continue,
            Ok(false) => "their link has none".to_owned(),
            Err(reason) => format!("it is unknown whether their link has them ({reason})"),
        };
        return Err(Error::unsupported(
            format!(
                "mask_missing needs atomic operations between the GPUs of ranks {} and {rank}, \
                 and {finding}",
                heap.rank()
            ),
            "use GPUs that NVLink joins, or leave mask_missing off and regroup after a timeout",
        ));
    }
    Ok(())
}
