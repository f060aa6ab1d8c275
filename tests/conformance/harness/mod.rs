//! The tools of a scenario: ranks, buffers, steps, and tensors that detect stray writes.

mod expected;
mod fixture;
mod guarded;
mod pinned;
mod prepared;
pub mod replicas;
pub mod simulator;
mod step;
mod survivors;
mod test_config;
mod values;

pub use fixture::{Arena, RankFixture};
pub use guarded::{Guarded, Strides};
pub use prepared::{Call, Prepared};
pub use step::{Capacity, EXPERT_MAJOR, LAYOUTS, Pattern, Payload, Step, Weighting};
pub use survivors::{LOST, Survivors};
pub use test_config::{FIGURES, Rank, Scenario, TestConfig};
pub use values::Values;

/// Requires an error whose message has all of `words`.
#[track_caller]
pub fn assert_says<T>(outcome: ferro_ep::Result<T>, words: &[&str]) {
    let message = outcome.err().expect("the call should have failed").to_string();
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}
