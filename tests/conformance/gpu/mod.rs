//! What only a GPU has, or is large enough for.

mod crowded;
pub mod graphs;
mod large;
mod sleep;
mod soak;
mod streams;

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};
use ferro_ep::memory::Location;

use crate::harness::RankFixture;
use crate::suite::Needs::Gpu;
use crate::suite::Test;

pub const TESTS: &[Test] = rows! {
    crowded::one_free_sm_is_enough_for_a_whole_grid => Gpu,
    crowded::budgets_that_do_not_fit_the_gpu_are_refused => Gpu,
    large::expert_rows_past_4_gib => Gpu,
    large::tokens_past_4_gib => Gpu,
    sleep::a_hundred_cycles => Gpu,
    soak::a_million_mixed_calls => Gpu,
    soak::thousands_of_wide_sums_for_one_rank => Gpu,
    streams::cudarc_slices_are_used_in_the_order_of_their_stream => Gpu,
    streams::other_streams_wait_for_calls_on_cudarc_slices => Gpu,
    streams::host_memory_and_slices_of_another_stream_are_refused => Gpu,
    streams::gpu_mpirun => Gpu,
};

/// A stream on the fixture's GPU. Creating one may synchronise the context.
pub fn new_stream(fixture: &RankFixture) -> Arc<CudaStream> {
    let Location::Cuda(device) = fixture.buffer.location() else { panic!("not on a GPU") };
    CudaContext::new(device.ordinal()).unwrap().new_stream().unwrap()
}
