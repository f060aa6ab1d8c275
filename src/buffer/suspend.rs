//! Giving a buffer's memory back for a while, and keeping its addresses.

use super::Buffer;
use super::roster::Saved;
use crate::error::{Error, Result};
use crate::group::{Bootstrap, agree};
use crate::memory::ALIGNMENT;
use crate::sys::cuda::first_release_error;

impl Buffer {
    /// Gives back the memory of the heap and of the staging, and keeps their addresses. Collective,
    /// as [`grow_heap`](Self::grow_heap) is. Plans and ordinary tensors are left alone. Registered
    /// ranges are let go of, and shared again by [`resume`](Self::resume).
    ///
    /// It is refused on all ranks while any has a shared tensor or an unfinished call, and on legacy
    /// handles. Any later failure leaves the buffer [suspended](Self::is_suspended).
    ///
    /// Until it has resumed, calls are refused. **A graph's replay cannot be, and faults the GPU.**
    #[doc(alias("sleep", "pause"))]
    pub fn suspend(&mut self, group: &dyn Bootstrap) -> Result<()> {
        // SAFETY: no tensor is spared.
        unsafe { self.suspend_despite(group, 0) }
    }

    /// [`suspend`](Self::suspend), although shared tensors of so many `bytes` are alive.
    ///
    /// # Safety
    /// Nothing may use those tensors until the buffer has resumed. Their contents are lost.
    #[doc(hidden)]
    pub unsafe fn suspend_despite(&mut self, group: &dyn Bootstrap, bytes: usize) -> Result<()> {
        let group = &self.quiesce(group)?;
        let saved = self.check_can_suspend(bytes).and_then(|()| self.heap.keep_addresses());
        let saved = agree(group, "suspend", saved.and_then(|()| self.save()))?;
        agree(group, "giving memory back", first_release_error(|| self.release(saved)))
    }

    /// Maps new memory at the addresses of a suspended buffer, and then does what
    /// [`regroup`](Self::regroup) does. So `group` may be a new one, with fewer ranks or newcomers.
    ///
    /// Graphs that were captured before replay rightly. Shared tensors that are allocated in the
    /// order of before get their addresses back. After a failure all ranks are still suspended.
    pub fn resume(&mut self, group: &dyn Bootstrap) -> Result<()> {
        let ready = self.is_suspended().then_some(()).ok_or_else(|| {
            Error::invalid("the buffer is not suspended", "suspend it first, or regroup instead")
        });
        self.regroup_if(ready, group)
    }

    /// Whether the buffer has given back its memory.
    pub fn is_suspended(&self) -> bool {
        self.roster.is_suspended()
    }

    fn check_can_suspend(&self, spared_bytes: usize) -> Result<()> {
        if self.is_over_group() {
            return Err(Error::invalid(
                "a buffer whose group carries rows between NVLink domains cannot be suspended",
                "use the network libfabric or verbs, or close the buffer instead",
            ));
        }
        if !self.split_calls.are_all_finished() {
            return Err(Error::invalid(
                "a split call is unfinished",
                "finish it before you suspend",
            ));
        }
        let spared = [self.window.bytes(), spared_bytes].map(|it| it.next_multiple_of(ALIGNMENT));
        match self.heap.used_bytes().saturating_sub(spared.iter().sum()) {
            0 => Ok(()),
            _ => Err(Error::invalid(
                "tensors in the shared heap are alive, and suspending would lose them",
                "drop them first, after copying those that you need",
            )),
        }
    }

    /// Local. No rank may have a call in flight.
    pub(super) fn release(&mut self, saved: Saved) {
        self.roster.suspend(saved);
        self.over_proxy().into_iter().for_each(|over_proxy| over_proxy.proxy.suspend());
        self.regions.values_mut().for_each(|region| region.suspend());
        self.heap.suspend();
    }
}
