//! Carrying on without some ranks.

use std::mem::offset_of;

use super::Buffer;
use crate::abi::{self, WindowHeader};
use crate::config::within;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree, gather};
use crate::view::{DType, Owner, View};

const MASKED: u64 = offset_of!(WindowHeader, control.masked) as u64;
const ATTENDANCE: usize = offset_of!(WindowHeader, signals.attendance);
const CONTROL: u64 = offset_of!(WindowHeader, control) as u64;

impl Buffer {
    /// Carries on without `rank`. All other ranks must do so between the same two calls, but none
    /// waits for another: it is enqueued like a call.
    ///
    /// A masked rank is neither sent to nor awaited. Slots that name its experts are skipped, and
    /// weights are not renormalised. Combine still takes older plans, and leaves that rank's terms
    /// out; every other call needs a plan that was routed since. The rank's own calls fail with
    /// [`Error::Masked`] until [`regroup`](Self::regroup) takes it back.
    pub fn mask(&mut self, rank: usize) -> Result<()> {
        self.needs_one_domain()?;
        within("the rank to mask", rank, 0, self.ranks() - 1)?;
        if rank == self.rank() {
            return Err(Error::invalid(
                format!("rank {rank} cannot mask itself"),
                "mask it on the other ranks",
            ));
        }
        // SAFETY: both words lie in the headers of mapped windows.
        unsafe {
            self.engine.expel(self.windows[rank] + ATTENDANCE as u64)?;
            self.engine.fill(
                self.window.address() + MASKED + (rank * size_of::<u32>()) as u64,
                1,
                1,
            )
        }
    }

    /// i32 `[ranks, 1]`: 1 for each masked rank, else 0. It is ready in stream order.
    pub fn masked(&self) -> View<'_> {
        let address = self.window.address() + MASKED;
        View::new(address, DType::I32, [self.ranks(), 1], self.backend(), Owner::Buffer(self.id))
    }

    /// Reads [`masked`](Self::masked). Local; waits like [`synchronize`](Self::synchronize).
    pub fn masked_ranks(&mut self) -> Result<Vec<usize>> {
        let masked = self.control()?.masked;
        self.poll().map(|()| (0..self.ranks()).filter(|&rank| masked[rank] != 0).collect())
    }

    /// Starts afresh with the ranks of `group`, which are all or some of this buffer's, in any
    /// order. Collective over those. They keep their ranks and experts, and all others are
    /// [masked](Self::mask).
    ///
    /// A spent buffer works again. Tensors and graphs stay valid, plans must be routed again, and
    /// unfinished calls are abandoned. The other collectives that take a group still need all ranks.
    pub fn regroup(&mut self, group: &dyn Bootstrap) -> Result<()> {
        self.needs_one_domain()?;
        let own = self.control();
        let offer =
            own.as_ref().map(|own| (self.rank(), own.completed_calls)).map_err(Error::clone);
        let members = gather(group, "regroup", offer)?;
        let mut ranks: Vec<_> = members.iter().map(|&(rank, _)| rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let distinct = ranks.len() == members.len() && ranks.last() < Some(&self.ranks());
        let checked = distinct.then_some(()).ok_or_else(|| {
            Error::invalid(
                "the group holds ranks of different buffers",
                "regroup one buffer at a time",
            )
        });
        agree(group, "check the group", checked)?;

        // No flag is ahead of its sender's last completed call by more than one.
        let epoch = members.iter().map(|&(_, calls)| calls).max().unwrap_or(0) + 1;
        let restarted = self.restart(&ranks, epoch, own?.remote_bytes);
        agree(group, "restart the buffer", restarted)
    }

    fn needs_one_domain(&self) -> Result<()> {
        if self.network.is_none() {
            return Ok(());
        }
        Err(Error::invalid(
            "a buffer across memory domains cannot do without a rank",
            "create a new buffer on the ranks that are left",
        ))
    }

    /// Waits for this rank's calls, and reads their state.
    pub(super) fn control(&mut self) -> Result<abi::Control> {
        let mut control = abi::Control::default();
        let from = self.window.address() + CONTROL;
        // SAFETY: both are a live `Control`, and the copy ends before this returns.
        unsafe { self.engine.copy_now(&raw mut control as u64, from, size_of_val(&control)) }?;
        Ok(control)
    }

    fn restart(&mut self, members: &[usize], epoch: u64, remote_bytes: u64) -> Result<()> {
        let generation = epoch as u32;
        let control =
            abi::Control { completed_calls: epoch, remote_bytes, generation, ..Default::default() };
        let to = self.window.address() + CONTROL;
        // SAFETY: as in `control`, and no member has a call in flight.
        unsafe { self.engine.copy_now(to, &raw const control as u64, size_of_val(&control)) }?;
        // First, so that they raise no alarm after it is cleared.
        (0..self.ranks())
            .filter(|rank| !members.contains(rank))
            .try_for_each(|rank| self.mask(rank))?;
        self.publish(offset_of!(WindowHeader, signals.suspect), &[0])?;
        self.publish(ATTENDANCE, &[epoch])?;
        self.mailbox.clear();
        self.halves.abandon();
        Ok(())
    }
}
