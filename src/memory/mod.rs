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

mod allocation;
mod arena;
mod cache;
mod classify;
mod descriptor;
mod exchange;
mod export;
mod heap;
mod host;
mod import;
mod kind;
mod location;
mod reachability;
mod registration;
mod segment;
#[cfg(test)]
mod tests;
mod topology;

pub use allocation::Allocation;
pub use arena::HeapBlock;
pub use descriptor::Descriptor;
pub use export::Export;
pub use heap::{HeapOptions, SymmetricHeap};
pub use import::Import;
pub use kind::{HandleKind, MemoryKind};
pub use location::Location;
pub use reachability::Reachability;
pub use registration::Registration;
pub use topology::Topology;

pub use crate::driver::{Access, Clique, Device, DeviceUuid, Imex};

/// Where `address..address + bytes` starts within `base..base + length`, if it lies inside.
fn offset_within(base: u64, length: usize, address: u64, bytes: usize) -> Option<usize> {
    let offset = usize::try_from(address.checked_sub(base)?).ok()?;
    (offset.checked_add(bytes)? <= length).then_some(offset)
}
