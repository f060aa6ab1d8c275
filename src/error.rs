//! The library's one error type.

use std::time::Duration;

/// The result of a FerroEP call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Every message gives the cause and what to do about it.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument was refused before anything was written.
    #[error("{cause}; {remedy}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong, with the value and the limit.
        cause: String,
        /// What to change.
        remedy: String,
    },

    /// The ranks were set up differently.
    #[error(
        "rank 0 has {field} = {expected} but rank {rank} has {found}; \
         give every rank the same configuration"
    )]
    #[non_exhaustive]
    ConfigMismatch {
        /// The first field that differs.
        field: String,
        /// The first rank that differs from rank 0.
        rank: usize,
        /// Rank 0's value.
        expected: String,
        /// That rank's value.
        found: String,
    },

    /// The ranks made different calls at the same point. No rank moved any row.
    #[error(
        "in call {sequence}, rank 0 has {field} = {expected} but rank {rank} has {found}; \
         make the same calls in the same order on every rank"
    )]
    #[non_exhaustive]
    CallMismatch {
        /// The buffer's count of collective steps, from 1.
        sequence: u64,
        /// The first property that differs.
        field: &'static str,
        /// The first rank that differs from rank 0.
        rank: usize,
        /// Rank 0's value.
        expected: String,
        /// That rank's value.
        found: String,
    },

    /// An expert id was neither -1 nor an expert. The slot was skipped and the call completed.
    #[error(
        "token {token}, slot {slot} names expert {id}, and was skipped; \
         use an id from 0 to {last}, or -1 for none",
        last = .experts - 1
    )]
    #[non_exhaustive]
    ExpertOutOfRange {
        /// The first such token on this rank.
        token: usize,
        /// Its top-k slot.
        slot: usize,
        /// The id found there.
        id: i64,
        /// How many experts there are.
        experts: usize,
    },

    /// A rank has less room than the rows routed to it. No rank moved any row.
    #[error(
        "rank {rank} receives {needed} rows but has room for {budget}; \
         repeat the step with a plan and tensors of at least {needed} rows"
    )]
    #[non_exhaustive]
    RowBudget {
        /// The rank that lacks the most rows.
        rank: usize,
        /// The rows routed to it, padding included.
        needed: usize,
        /// The rows that it has room for.
        budget: usize,
    },

    /// Some ranks did not answer in time. The buffer is spent, but the CUDA context still works.
    #[error(
        "{operation} (call {sequence}) gave up after {timeout:?} without an answer from rank {}; \
         check that every rank is alive and makes the same calls, or raise the timeout, \
         then create a new buffer",
        list(.missing)
    )]
    #[non_exhaustive]
    Timeout {
        /// The operation that waited.
        operation: &'static str,
        /// The buffer's count of collective steps, from 1.
        sequence: u64,
        /// The ranks that were late. A rank that its peers gave up on finds itself here.
        missing: Vec<usize>,
        /// The deadline of each wait.
        timeout: Duration,
    },
}

impl Error {
    pub(crate) fn invalid(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Invalid { cause: cause.into(), remedy: remedy.into() }
    }
}

fn list(ranks: &[usize]) -> String {
    ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
}
