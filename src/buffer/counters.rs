//! What a buffer has moved and waited for.

use std::mem::offset_of;
use std::time::Duration;

use super::Buffer;
use crate::abi::{self, WindowHeader};
use crate::error::Result;

/// One rank's sums over a buffer's life, replays of graphs included, from [`Buffer::counters`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The slots that were routed to each of this rank's experts, from its first.
    pub rows_by_expert: Vec<u64>,
    /// How long this rank's calls were held up by each rank. A slow rank stands out at all the
    /// others. Across memory domains this is how much later that rank began its calls, and the
    /// last call is left out.
    pub waited_by_peer: Vec<Duration>,
    /// Rows and scales that this rank has read from or written to other ranks of its domain.
    pub remote_bytes: u64,
    /// Rows and scales that it has sent to other domains.
    pub network_bytes: u64,
}

impl Buffer {
    /// Waits for this rank's calls, and reads its counters. Local. It returns none of those calls'
    /// errors, and works on a spent buffer too.
    pub fn counters(&mut self) -> Result<Counters> {
        // SAFETY: the header has such a field there.
        let found: abi::Counters = unsafe { self.read_header(offset_of!(WindowHeader, counters)) }?;
        let mut counters = match &self.network {
            Some(network) => network.counters().clone(),
            None => Counters {
                rows_by_expert: found.expert_rows.into(),
                waited_by_peer: found.waited_ns.map(Duration::from_nanos).into(),
                ..Counters::default()
            },
        };
        counters.rows_by_expert.resize(self.most_local_experts, 0);
        counters.waited_by_peer.truncate(self.ranks());
        Ok(Counters { remote_bytes: found.remote_bytes, ..counters })
    }
}
