//! Dispatch and combine for Mixture-of-Experts layers.

mod driver;
mod error;
pub mod group;
pub mod memory;

pub use error::{Error, Result};
