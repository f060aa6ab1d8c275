//! `ferro_ep._native`: the engine, for the Python package alone.
//!
//! It reads tensors through DLPack and makes them through Python, so it links no libtorch. The
//! package keeps every tensor alive, in stream order, until its call has run.

mod allocator;
mod context;
mod dlpack;
mod engine;
mod errors;
mod group;
mod heap;
mod kernel;
mod operations;
mod plan;
mod tensors;
mod whole;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::allocator::Allocator;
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
    #[pymodule_export]
    use crate::whole::{whole_combine, whole_dispatch};
}
