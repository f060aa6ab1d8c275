//! `ferro_ep._native`: the engine, for the Python package alone.
//!
//! It reads tensors through their Python attributes, so it links no libtorch. The package
//! allocates all outputs and keeps every tensor alive, in stream order, until its call has run.

mod context;
mod engine;
mod errors;
mod group;
mod heap;
mod kernel;
mod operations;
mod plan;
mod tensors;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::heap::Block;
    #[pymodule_export]
    use crate::kernel::Kernel;
    #[pymodule_export]
    use crate::operations::{Pending, combine, combine_backward, combine_weights, dispatch, route};
    #[pymodule_export]
    use crate::plan::{Plan, Spec};
}
