//! Measures the network engine by itself, to tell its share of a call's time from the library's.

use std::collections::HashMap;
use std::time::Duration;

use super::Buffer;
use crate::error::{Error, Result};
use crate::group::Bootstrap;
use crate::kernel_args::{COUNTER_GAVE_UP, COUNTER_REPLIES, MAX_FRAMES};
use crate::network::{LinkSpeed, Message, Write};

/// A point between the calls of a buffer. It holds until the ranks regroup.
#[derive(Clone, Copy, Debug)]
pub struct WireMark {
    commands: u32,
}

// These serve the CLI's `bench` and `doctor`, and are not a stable API.
impl Buffer {
    /// Waits for this rank's calls, and marks the point after them. Local.
    #[doc(hidden)]
    pub fn wire_mark(&mut self) -> Result<WireMark> {
        self.wait_until_quiet()?;
        let commands = self.over_proxy().map_or(Ok(0), |it| it.proxy.commands_posted())?;
        Ok(WireMark { commands })
    }

    /// This rank's mean time for the network's part of the calls since `mark`, which must not have
    /// been split. `None` if no engine carries them. Collective over all ranks.
    ///
    /// The calling thread sends the same writes straight to the engine, `repeats` times over. As in
    /// the calls, a reply after the first follows its request, a frame is reused after its reply, and
    /// a call begins when all writes of the one before have reached this rank. Nothing else takes time.
    #[doc(hidden)]
    pub fn wire_time(
        &mut self,
        group: &dyn Bootstrap,
        mark: WireMark,
        repeats: u32,
    ) -> Result<Option<Duration>> {
        let quiet = self.wait_until_quiet();
        let Some(over_proxy) = self.over_proxy() else { return quiet.map(|()| None) };
        let writes = quiet.and_then(|()| over_proxy.proxy.commands_since(mark.commands));
        // The first time is left out, since the ranks do not begin it together.
        let times =
            over_proxy.proxy.replay(group, writes.map(by_call), repeats.saturating_add(1))?;
        Ok(Some(times.iter().skip(1).sum::<Duration>() / repeats.max(1)))
    }

    /// Measures the link to the next rank of another NVLink domain. `None` if no engine connects
    /// them. Collective over all ranks.
    #[doc(hidden)]
    pub fn measure_link(&mut self, group: &dyn Bootstrap) -> Result<Option<LinkSpeed>> {
        self.over_proxy().map_or(Ok(None), |it| it.proxy.measure_link(group))
    }

    /// A replay overwrites the mailboxes, so no call may still need them.
    fn wait_until_quiet(&mut self) -> Result<()> {
        self.roster.check_running().and_then(|()| self.synchronize())?;
        if self.split_calls.are_all_finished() {
            return Ok(());
        }
        Err(Error::invalid("a split call is unfinished", "finish it before measuring the network"))
    }
}

/// Sorts one rank's writes into calls, and says which arrival each has waited for.
fn by_call(writes: Vec<Write>) -> Vec<Vec<Message>> {
    const REPLIES: usize = COUNTER_REPLIES as usize;
    // Each call uses other mailboxes than the one before, and sends at least one request.
    let mailboxes = |write: &Write| write.counter % REPLIES / MAX_FRAMES as usize;
    let writes: Vec<_> =
        writes.into_iter().filter(|write| write.counter < COUNTER_GAVE_UP as usize).collect();
    let messages = |writes: &[Write]| {
        let mut sent = HashMap::new();
        let message = |&write: &Write| {
            let uses = sent.entry((write.peer, write.counter)).or_insert(0);
            *uses += 1;
            let after = match write.counter.checked_sub(REPLIES) {
                // A combine may reply to its first chunk before the request has come.
                Some(request) if request % MAX_FRAMES as usize == 0 && *uses == 1 => None,
                Some(request) => Some((request, *uses)),
                None => (*uses > 1).then(|| (write.counter + REPLIES, *uses - 1)),
            };
            Message { write, after }
        };
        writes.iter().map(message).collect()
    };
    writes.chunk_by(|first, second| mailboxes(first) == mailboxes(second)).map(messages).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_reply_follows_its_request_and_a_reused_frame_its_reply() {
        let (replies, next_call) = (COUNTER_REPLIES as usize, MAX_FRAMES as usize);
        let counters =
            [0, 1, replies, 0, replies, replies + 1, COUNTER_GAVE_UP as usize, next_call, 0];
        let write = |counter| Write { peer: 3, counter, source: 0, target: 0, bytes: 16 };
        let waits = |call: Vec<Message>| call.iter().map(|it| it.after).collect::<Vec<_>>();
        let calls: Vec<_> = by_call(counters.map(write).into()).into_iter().map(waits).collect();
        let first = vec![None, None, None, Some((replies, 1)), Some((0, 2)), Some((1, 1))];
        assert_eq!(calls, [first, vec![None], vec![None]]);
    }
}
