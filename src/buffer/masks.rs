//! Carrying on without some ranks.

use std::mem::offset_of;

use super::Buffer;
use super::carrier::OverProxy;
use crate::api::config::within;
use crate::api::view::{DType, Owner, View, ViewMut};
use crate::error::{Error, Result};
use crate::kernel_args::{self, WindowState};

const MASKED: u64 = offset_of!(WindowState, control.masked) as u64;
const ENTERED_EPOCH: usize = offset_of!(WindowState, signals.entered_epoch);

impl Buffer {
    /// Carries on without `rank`. All other ranks must do so between the same two calls, but none
    /// waits for another: it is enqueued like a call.
    ///
    /// A masked rank is neither sent to nor awaited. Slots that name its experts are skipped, and
    /// weights are not renormalised. Combine still takes older plans, and leaves that rank's addends
    /// out; every other call needs a plan that was routed since. The rank's own calls fail with
    /// [`Error::Masked`] until [`regroup`](Self::regroup) takes it back.
    ///
    /// This writes to that rank's memory to tell it, or in another NVLink domain sends it a message.
    /// If its process has ended, use [`mask_dead`](Self::mask_dead).
    pub fn mask(&mut self, rank: usize) -> Result<()> {
        self.check_maskable(rank).and(self.roster.check_running())?;
        self.enqueue_mask(rank)
    }

    pub(super) fn enqueue_mask(&mut self, rank: usize) -> Result<()> {
        if self.roster.may_be_alive(rank) {
            self.tell_masked(rank)?;
        }
        let word = self.window.address() + MASKED + (rank * size_of::<u32>()) as u64;
        // SAFETY: it lies in the window's state.
        unsafe { self.executor.fill(word, 1, 1) }
    }

    fn tell_masked(&mut self, rank: usize) -> Result<()> {
        let (window, theirs) = (self.window.address(), self.roster.window(rank));
        match self.over_proxy().filter(|_| theirs == 0) {
            Some(OverProxy { proxy, mailboxes }) => {
                proxy.wake();
                let (proxy, internode) = (proxy.reference(), mailboxes.layout);
                let call = kernel_args::Call { window, proxy, internode, ..Default::default() };
                // SAFETY: those are this buffer's window and proxy.
                unsafe { self.executor.tell_masked(&call, rank) }
            }
            // SAFETY: the rank is of this domain, so its window is mapped.
            None => unsafe { self.executor.set_masked_bit(theirs + ENTERED_EPOCH as u64) },
        }
    }

    /// [`mask`](Self::mask) for a rank whose process has ended. Neither this nor any later call or
    /// [`regroup`](Self::regroup) touches its memory, which fabric and legacy handles may have taken
    /// with it. Call it before you regroup without that rank, or replace it.
    ///
    /// The rank is not told. If it is in fact alive, its next call can spoil a sum of the others,
    /// and then times out and aborts them.
    pub fn mask_dead(&mut self, rank: usize) -> Result<()> {
        self.check_maskable(rank)?;
        self.roster.set_dead(rank, true);
        // Otherwise the next regroup masks it.
        if self.roster.check_running().is_ok() { self.enqueue_mask(rank) } else { Ok(()) }
    }

    fn check_maskable(&self, rank: usize) -> Result<()> {
        self.check_can_lose_ranks()?;
        within("the rank to mask", rank, 0, self.ranks() - 1)?;
        if rank == self.rank() {
            return Err(Error::invalid(
                format!("rank {rank} cannot mask itself"),
                "mask it on the other ranks",
            ));
        }
        Ok(())
    }

    /// Sets i32 `[ranks, 1]` to 1 for each masked rank and to 0 for the others, as
    /// [`copy`](Self::copy) would. Local.
    pub fn copy_masks(&mut self, to: ViewMut<'_>) -> Result<()> {
        self.roster.check_running()?;
        let (address, shape) = (self.window.address() + MASKED, [self.ranks(), 1]);
        self.copy(View::new(address, DType::I32, shape, self.backend(), Owner::Buffer(self.id)), to)
    }

    /// The ranks that are masked. Local; waits like [`synchronize`](Self::synchronize).
    pub fn masked_ranks(&mut self) -> Result<Vec<usize>> {
        let mut masks = vec![0_i32; self.ranks()];
        self.copy_masks(ViewMut::from_slice(&mut masks, 1)?)?;
        Ok((0..self.ranks()).filter(|&rank| masks[rank] != 0).collect())
    }

    /// The ranks that have never joined, are [dead](Self::mask_dead), or were left out of a call that
    /// changed the buffer's memory. Local.
    pub fn absent_ranks(&self) -> Vec<usize> {
        (0..self.ranks()).filter(|&rank| !self.roster.may_be_alive(rank)).collect()
    }

    pub(super) fn check_can_lose_ranks(&self) -> Result<()> {
        if !self.is_over_group() {
            return Ok(());
        }
        Err(Error::invalid(
            "a buffer whose group carries rows between NVLink domains cannot do without a rank",
            "use the network libfabric or verbs, or create a new buffer on the ranks that are left",
        ))
    }
}
