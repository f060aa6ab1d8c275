//! Reads the counters from the window.

use std::time::Duration;

use super::Buffer;
use super::carrier::Carrier;
use crate::api::counters::Counters;
use crate::error::Result;

impl Buffer {
    /// Waits for this rank's calls, and reads its counters. Local. It returns none of those calls'
    /// errors, and works on a poisoned or suspended buffer too.
    pub fn counters(&mut self) -> Result<Counters> {
        let found = self.save()?.counters;
        let mut counters = match &self.carrier {
            Some(Carrier::Group(over_group)) => over_group.counters().clone(),
            Some(Carrier::Proxy(_)) | None => Counters {
                rows_by_expert: found.expert_rows.into(),
                waited_by_peer: found.waited_ns.map(Duration::from_nanos).into(),
                network_bytes: found.network_bytes,
                ..Counters::default()
            },
        };
        counters.rows_by_expert.resize(self.most_local_experts, 0);
        counters.waited_by_peer.truncate(self.ranks());
        Ok(Counters { remote_bytes: found.remote_bytes, ..counters })
    }
}
