//! Sharing memory between ranks. This layer knows nothing of experts, and can be used alone.
//!
//! | To share | Use |
//! |---|---|
//! | equal memory on every rank, to allocate tensors from | [`SymmetricHeap`] |
//! | memory that each rank already owns | [`Registration`] |
//! | one range with one process, over your own socket | [`Allocation`] or [`Export`], then [`Import`] |
//!
//! Addresses are plain `u64`, valid on the [`Location`] that they were made for. Ordering the
//! accesses of different ranks is up to the caller.
//!
//! ```
//! use std::{thread, time::Duration};
//!
//! use ferro_ep::group::{Bootstrap, ThreadGroup};
//! use ferro_ep::memory::{HeapOptions, Location, SymmetricHeap};
//!
//! fn rank(group: &dyn Bootstrap, location: &Location) -> ferro_ep::Result<u8> {
//!     let mut options = HeapOptions::default();
//!     options.bytes = 1 << 20;
//!     let heap = SymmetricHeap::new(group, location, &options)?;
//!     let inbox = heap.alloc(1)?;
//!
//!     let next = heap.base((group.rank() + 1) % group.size()).expect("one NVLink domain");
//!     // SAFETY: every rank has its inbox at this offset, and each inbox has one writer.
//!     unsafe { location.write(next + inbox.offset() as u64, &[group.rank() as u8])? };
//!     heap.close(group)?;
//!
//!     let mut sender = [0];
//!     // SAFETY: closing waited for all ranks, and a block outlives its heap.
//!     unsafe { location.read(inbox.address(), &mut sender)? };
//!     Ok(sender[0])
//! }
//!
//! let groups = ThreadGroup::create(3, Duration::from_secs(30)).into_iter();
//! let ranks: Vec<_> = groups.map(|it| thread::spawn(move || rank(&it, &Location::Host))).collect();
//! let senders: Vec<_> = ranks.into_iter().map(|it| it.join().unwrap().unwrap()).collect();
//! assert_eq!(senders, [2, 0, 1]);
//! ```

mod allocation;
mod arena;
mod cache;
mod choice;
mod classify;
mod descriptor;
mod exchange;
mod export;
mod fd_passing;
mod group_id;
mod heap;
mod heap_options;
mod host;
mod import;
mod kind;
mod location;
mod peers;
mod reachability;
mod registration;
mod segment;
#[cfg(test)]
mod tests;
mod topology;

pub use allocation::Allocation;
pub(crate) use arena::ALIGNMENT;
pub use arena::HeapBlock;
pub use descriptor::Descriptor;
pub use export::Export;
pub(crate) use heap::HeapShape;
pub use heap::SymmetricHeap;
pub use heap_options::HeapOptions;
pub use import::Import;
pub use kind::{HandleKind, MemoryKind};
pub use location::Location;
pub use reachability::Reachability;
pub use registration::Registration;
pub use topology::Topology;

pub use crate::sys::cuda::{Access, Device, DeviceInfo, DeviceUuid, Imex};

/// Where `address..address + bytes` starts within `base..base + length`, if it lies inside.
fn offset_within(base: u64, length: usize, address: u64, bytes: usize) -> Option<usize> {
    let offset = usize::try_from(address.checked_sub(base)?).ok()?;
    (offset.checked_add(bytes)? <= length).then_some(offset)
}
