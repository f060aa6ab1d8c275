//! The structures that Rust and the kernels share, generated from `csrc/abi.h`.

#[allow(dead_code, reason = "some items serve only the kernels")]
#[allow(clippy::undocumented_unsafe_blocks, reason = "bindgen zeroes plain C structures")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

pub(crate) use generated::*;

impl Greeting {
    pub(crate) fn term(&self, term: Term) -> u32 {
        self.terms[term as usize]
    }

    pub(crate) fn set_term(&mut self, term: Term, value: u32) {
        self.terms[term as usize] = value;
    }
}
