//! What every operation must produce, written from the API's documentation.
//!
//! The oracle is naive on purpose and shares no code with the backends. Its inputs are functions
//! of a seed, so each rank can work out its own results without hearing from another. The CLI and
//! the conformance suite both use it.

#![allow(missing_docs, reason = "it is hidden, and serves only the CLI and the tests")]

mod e4m3;
pub mod fp8;
pub mod microscaled;
pub mod noise;
pub mod placement;
pub mod replicas;
pub mod sum;
pub mod table;
pub mod verify;
