//! What each rank does in each test. All but `any_rank_count` need at least two ranks.

pub mod counters;
pub mod decode;
pub mod domains;
pub mod exact;
pub mod failures;
pub mod faults;
pub mod masks;
pub mod membership;
pub mod memory;
pub mod microscaled;
pub mod order;
pub mod payloads;
pub mod plans;
pub mod producers;
pub mod random;
pub mod replicas;
pub mod shapes;
