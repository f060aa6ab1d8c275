//! `ferro_ep._native`: the engine, for the Python package alone.
//!
//! The package calls this extension, and the extension calls PyTorch to allocate. It reads tensors
//! through DLPack and makes them through Python, so it links no libtorch.

mod compat;
mod config;
mod dlpack;
mod engine;
mod errors;
mod group;
mod heap;
mod lock;
mod locked;
mod operations;
mod outputs;
mod plan;
mod replicas;
mod side_stream;
mod tensors;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::compat::TableKernels;
    #[pymodule_export]
    use crate::config::Config;
    #[pymodule_export]
    use crate::engine::{Engine, refuse, release_dropped};
    #[pymodule_export]
    use crate::heap::PoolScope;
    #[pymodule_export]
    use crate::operations::{
        Pending, combine, combine_backward, combine_weights, dispatch, dispatch_exact,
        dispatch_planned, route,
    };
    #[pymodule_export]
    use crate::outputs::quantized_row;
    #[pymodule_export]
    use crate::plan::{Plan, PlanLayout};
    #[pymodule_export]
    use crate::replicas::{copy_weights, open_balancer, place, plan_replicas, sum_gradients};
    #[pymodule_export]
    use crate::side_stream::on_side_stream;

    #[pymodule_export]
    const AUTO_LATENCY_TOKENS: usize = ferro_ep::Config::AUTO_LATENCY_TOKENS;
    #[pymodule_export]
    const MAX_EXPERTS: usize = ferro_ep::PlanSpec::MAX_EXPERTS;
    /// In seconds.
    #[pymodule_export]
    const MAX_TIMEOUT: u64 = ferro_ep::Config::MAX_TIMEOUT.as_secs();
    #[pymodule_export]
    const MAX_TOPK: usize = ferro_ep::Config::MAX_TOPK;
    #[pymodule_export]
    const ROW_ALIGNMENT: usize = ferro_ep::Input::ROW_ALIGNMENT;
    #[pymodule_export]
    const TILE_ROWS: usize = ferro_ep::Output::TILE_ROWS;
}
