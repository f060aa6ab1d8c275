//! What only a GPU has, or has room for.

mod crowded;
mod graphs;
mod large;
mod soak;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use ferro_ep::memory::Location;

use crate::harness::Station;

/// A stream on the station's GPU. Creating one may synchronise the context.
fn new_stream(station: &Station) -> Arc<CudaStream> {
    let Location::Cuda(device) = station.buffer.location() else { panic!("not on a GPU") };
    CudaContext::new(device.ordinal()).unwrap().new_stream().unwrap()
}
