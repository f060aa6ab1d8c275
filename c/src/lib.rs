//! FerroEP's C library. `include/ferro_ep.h` is generated from these sources: see `tests/header.rs`.
//!
//! The header's preamble, in `cbindgen.toml`, is the safety contract of every function.

#![allow(non_camel_case_types, reason = "the types have their names in C")]
#![allow(clippy::missing_safety_doc, reason = "the header states it once")]

pub mod buffer;
pub mod calls;
pub mod group;
pub mod handles;
pub mod membership;
pub mod memory;
pub mod plan;
mod pointers;
pub mod replicas;
pub mod status;
pub mod tensor;
