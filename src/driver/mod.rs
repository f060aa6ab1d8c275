//! The CUDA driver behind one trait, and an owner for each object that it hands out.
//!
//! Nothing outside this module sees a raw driver handle or cudarc's bindings.

mod api;
#[cfg(test)]
pub(crate) mod application;
#[cfg(test)]
mod contract;
mod device;
mod entry;
#[cfg(test)]
pub(crate) mod fake;
mod imex;
mod launch;
mod libcuda;
mod memory;
mod nvml;
mod owned;
pub(crate) mod status;
mod stream;

pub use api::{Access, DeviceUuid};
pub(crate) use api::{
    Clique, HandleTypes, Opaque, Place, PointerAttributes, RawStream, Shareable, ShareableType,
};
pub use device::{Device, DeviceInfo};
pub use imex::Imex;
pub(crate) use launch::{Kernel, Module};
pub(crate) use memory::{AddressRange, Mapping, Physical, Pointer, Pool};
pub(crate) use owned::{first_release_error, report_release};
pub(crate) use stream::{Event, OwnedStream, PinnedMemory};
