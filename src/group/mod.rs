//! The ranks of a job, and how they talk during set-up.
//!
//! Collective calls borrow a [`Bootstrap`]. [`ThreadGroup`] and `MpiGroup` are supplied, and any
//! other all-gather will do.

mod agreement;
mod bootstrap;
mod members;
#[cfg(feature = "mpi")]
mod mpi_group;
#[cfg(feature = "mpi")]
mod mpi_transport;
#[cfg(feature = "mpi")]
mod poll;
mod thread_transport;
mod threads;
mod transport;

pub(crate) use agreement::{
    Failure, agree, compare, gather, report_failure, try_agree, try_gather,
};
pub use bootstrap::Bootstrap;
pub(crate) use members::Members;
/// The version of the `mpi` crate whose communicators [`MpiGroup`] takes.
#[cfg(feature = "mpi")]
pub use mpi;
#[cfg(feature = "mpi")]
pub use mpi_group::MpiGroup;
pub use threads::ThreadGroup;
pub use transport::{Message, Transfer, Transport};
