//! What the host writes to a rank's window and reads from it: its first contents, the directory of
//! its peers' memory, and the state with which it starts afresh.

use std::mem::offset_of;

use super::Buffer;
use super::peers::PeerInfo;
use super::roster::Saved;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, Failure, try_agree};
use crate::kernel_args::{self, WindowState};

impl Buffer {
    /// Connects the present ranks, whose heaps are mapped. Their count of `calls` starts there.
    /// Collective, with the two errors of [`try_agree`].
    pub(super) fn open_windows(
        &mut self,
        group: &dyn Bootstrap,
        peers: &[PeerInfo],
        calls: u64,
    ) -> Result<Result<(), Failure>> {
        type Step<'a> = &'a dyn Fn(&mut Buffer) -> Result<()>;
        let stages: [(_, Step<'_>); 3] = [
            ("signing the windows", &|own| {
                own.find_windows(group, peers).and_then(|()| own.sign_window())
            }),
            ("checking the windows", &Self::check_signatures),
            ("preparing the windows", &|own| {
                own.prepare_window().and_then(|()| own.restart(group, calls))
            }),
        ];
        for (stage, step) in stages {
            if let Err(failure) = try_agree(group, stage, step(self))? {
                return Ok(Err(failure));
            }
        }
        Ok(Ok(()))
    }

    fn find_windows(&mut self, group: &dyn Bootstrap, peers: &[PeerInfo]) -> Result<()> {
        for (rank, peer) in peers.iter().enumerate().filter(|&(rank, _)| group.is_present(rank)) {
            let window = match self.domains.own().contains(&rank) {
                true => peer.window(rank, &self.heap, self.layout.bytes)?,
                false => 0,
            };
            self.roster.connect(rank, peer.instance, window);
        }
        Ok(())
    }

    /// What the window of `rank` starts with during set-up. The peers' addresses come from the
    /// group's messages, so each rank reads this back before it writes through them.
    fn signature(&self, rank: usize) -> [u64; 4] {
        let (high, low) = self.heap.id().as_u64_pair();
        [high, low, rank as u64, self.layout.bytes as u64]
    }

    fn sign_window(&mut self) -> Result<()> {
        let signature = self.signature(self.rank());
        let (to, from) = (self.window.address(), signature.as_ptr() as u64);
        // SAFETY: the window is longer than a signature, and no peer reads it in this stage.
        unsafe { self.executor.copy_now(to, from, size_of_val(&signature)) }
    }

    fn check_signatures(&mut self) -> Result<()> {
        for &rank in self.domains.own().iter().filter(|&&rank| self.roster.window(rank) != 0) {
            let mut found = [0_u64; 4];
            let (to, bytes) = (found.as_mut_ptr() as u64, size_of_val(&found));
            // SAFETY: the window lies within the peer's mapped heap, and the copy ends here.
            unsafe { self.executor.copy_now(to, self.roster.window(rank), bytes) }?;
            if found != self.signature(rank) {
                return Err(Error::invalid(
                    format!("the memory that was mapped as the window of rank {rank} is not that"),
                    "use a group that delivers bytes intact and in rank order, and between GPUs \
                     check the IOMMU and ACS settings",
                ));
            }
        }
        Ok(())
    }

    fn prepare_window(&mut self) -> Result<()> {
        let windows = (0..self.ranks()).map(|rank| self.listed_window(rank)).collect();
        let (windows, counters) = (self.directory_row(windows), self.save()?.counters);
        let layout = self.mailboxes().map(|mailboxes| mailboxes.layout);
        // SAFETY: the flags lead the window, which no peer touches during this stage.
        unsafe {
            self.executor.zero(self.window.address(), self.layout.flag_bytes)?;
            self.write_state(offset_of!(WindowState, directory.windows), &windows)?;
            self.write_state(offset_of!(WindowState, counters), &[counters])?;
            if let Some(layout) = layout {
                let map = self.domains.map(layout.forwarders as usize);
                self.write_state(layout.map as usize, &[map])?;
            }
        }
        let rows: Vec<_> = self.regions.keys().copied().chain([0]).collect();
        rows.into_iter().try_for_each(|row| self.publish_region(row))
    }

    /// The directory's entry for the window of `rank`. The transfers of replicas count the entries
    /// that are not 0 to find each rank's position in its domain, so an absent rank of this domain
    /// needs one too. It gets this rank's own address, which no call uses while that rank is masked.
    fn listed_window(&self, rank: usize) -> u64 {
        match self.roster.window(rank) {
            0 if self.domains.own().contains(&rank) => self.window.address(),
            window => window,
        }
    }

    /// Forgets all calls, masks the ranks that `group` lacks, and counts on from `calls`. Its writes
    /// have landed when it returns.
    pub(super) fn restart(&mut self, group: &dyn Bootstrap, calls: u64) -> Result<()> {
        let generation = kernel_args::sequence(calls) as u32;
        let control =
            kernel_args::Control { completed_calls: calls, generation, ..Default::default() };
        // SAFETY: that is the field's offset, and only this rank writes it.
        unsafe { self.write_state(offset_of!(WindowState, control), &[control]) }?;
        // Masked ranks abort nobody, so this comes before `timed_out_rank` is cleared.
        for rank in 0..self.ranks() {
            match group.is_present(rank) {
                true => self.roster.set_dead(rank, false),
                false => self.enqueue_mask(rank)?,
            }
        }
        // SAFETY: both are words of the window's state, and no member has a call in flight.
        unsafe {
            self.write_state(offset_of!(WindowState, signals.timed_out_rank), &[0_u64])?;
            self.write_state(offset_of!(WindowState, signals.entered_epoch), &[calls])?;
        }
        // The proxy's ring and counters are about to start from zero, and so must what follows them.
        if let Some(layout) = self.mailboxes().map(|mailboxes| mailboxes.layout) {
            let state = self.window.address() + u64::from(layout.state);
            // SAFETY: the state and the flags lie between those offsets of the window.
            unsafe { self.executor.zero(state, (layout.mailboxes - layout.state) as usize) }?;
        }
        self.executor.drain()
    }

    /// Waits for this rank's calls.
    pub(super) fn read_control(&mut self) -> Result<kernel_args::Control> {
        // SAFETY: that is the field's offset, and only this rank writes it.
        unsafe { self.read_state(offset_of!(WindowState, control)) }
    }

    /// What must outlive the window's contents. It waits for this rank's calls.
    pub(super) fn save(&mut self) -> Result<Saved> {
        if let Some(&saved) = self.roster.saved() {
            return Ok(saved);
        }
        // SAFETY: as in `read_control`.
        let counters = unsafe { self.read_state(offset_of!(WindowState, counters)) }?;
        Ok(Saved { calls: self.read_control()?.completed_calls, counters })
    }

    /// Tells the backend where this process sees each rank's part of a region; 0 is the heap.
    pub(super) fn publish_region(&mut self, region: usize) -> Result<()> {
        let row = size_of::<[u64; kernel_args::MAX_RANKS as usize]>();
        let base = |rank| match self.regions.get(&region) {
            Some(registration) => registration.base(rank),
            None => self.heap.base(rank),
        };
        let bases = (0..self.ranks()).map(|rank| base(rank).unwrap_or(0)).collect();
        let bases = self.directory_row(bases);
        let offset = offset_of!(kernel_args::WindowState, directory.regions) + region * row;
        // SAFETY: a row of the directory holds an address for every rank.
        unsafe { self.write_state(offset, &bases) }
    }

    /// Orders addresses `by_rank` as the backend numbers the ranks. If the group carries the rows, the
    /// backend sees only this rank's domain.
    fn directory_row(&self, by_rank: Vec<u64>) -> Vec<u64> {
        match self.is_over_group() {
            true => self.domains.own().iter().map(|&rank| by_rank[rank]).collect(),
            false => by_rank,
        }
    }

    /// Waits for this rank's calls first.
    ///
    /// # Safety
    /// The window's state must have such values at `offset`, which no peer is writing.
    unsafe fn write_state<T: Copy>(&mut self, offset: usize, values: &[T]) -> Result<()> {
        let to = self.window.address() + offset as u64;
        // SAFETY: the caller's contract.
        unsafe { self.executor.copy_now(to, values.as_ptr() as u64, size_of_val(values)) }
    }

    /// # Safety
    /// As for [`write_state`](Self::write_state).
    pub(super) unsafe fn read_state<T: Default>(&mut self, offset: usize) -> Result<T> {
        let (mut value, from) = (T::default(), self.window.address() + offset as u64);
        // SAFETY: the caller's contract, and the copy ends before this returns.
        unsafe { self.executor.copy_now(&raw mut value as u64, from, size_of::<T>()) }?;
        Ok(value)
    }
}
