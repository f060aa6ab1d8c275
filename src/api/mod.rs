//! The values that a caller passes to a buffer and gets from it.

pub(crate) mod arguments;
pub(crate) mod balancer;
pub(crate) mod config;
pub(crate) mod counters;
pub(crate) mod on_failure;
pub(crate) mod plan;
pub(crate) mod plan_layout;
pub(crate) mod tensor;
pub(crate) mod tracking;
pub(crate) mod view;
