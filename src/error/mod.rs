//! The library's one error type, and the values that its cases carry.

pub(crate) mod cuda_status;
mod device_uuid;
mod imex;

use std::io;
use std::str::FromStr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::errno::Errno;

pub use self::device_uuid::DeviceUuid;
pub use self::imex::Imex;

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

    /// The ranks made different calls at the same point. No row was moved, and the buffer is
    /// poisoned.
    #[error(
        "in call {sequence}, rank {first_rank} has {field} = {expected} but rank {rank} has {found}; \
         regroup, and make the same calls in the same order on every rank"
    )]
    #[non_exhaustive]
    CallMismatch {
        /// The buffer's count of collective steps, from 1.
        sequence: u64,
        /// The first property that differs.
        field: &'static str,
        /// The first rank that is not masked.
        first_rank: usize,
        /// The first rank that differs from it.
        rank: usize,
        /// The first rank's value.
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

    /// More rows were routed to a rank than its capacity. No row was moved, except that a
    /// low-latency dispatch still delivers to the other ranks.
    #[error(
        "rank {rank} receives {needed} rows but its capacity is {budget}; \
         repeat the step with a plan and tensors of at least {needed} rows"
    )]
    #[non_exhaustive]
    RowBudget {
        /// The rank that lacks the most rows.
        rank: usize,
        /// The rows routed to it, padding included.
        needed: usize,
        /// Its capacity, in rows.
        budget: usize,
    },

    /// Some ranks did not answer in time. The buffer is poisoned, but the CUDA context still works.
    #[error(
        "{operation} (call {sequence}) gave up after {timeout:?} without an answer from rank {}; \
         check that every rank is alive and makes the same calls, or raise the timeout, \
         then regroup or create a new buffer",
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

    /// The other ranks have masked this one, and carry on without it. The buffer is poisoned.
    #[error("by call {sequence} the other ranks had masked this one; regroup with them to rejoin")]
    #[non_exhaustive]
    Masked {
        /// The buffer's count of collective steps, from 1.
        sequence: u64,
    },

    /// The caller ended a wait: see [`Buffer::set_interrupt`](crate::Buffer::set_interrupt). The
    /// buffer is poisoned.
    #[error("a wait was interrupted; regroup or create a new buffer before the next call")]
    Interrupted,

    /// Some ranks did not join a collective call. The group cannot be used again.
    #[error(
        "rank {} {}; check that every rank is alive and makes the same collective calls",
        list(.missing),
        .waited.map_or("left the group".into(), |time| format!("did not arrive within {time:?}"))
    )]
    #[non_exhaustive]
    Absent {
        /// The ranks that were waited for.
        missing: Vec<usize>,
        /// The deadline that passed, or `None` if the ranks are known to have gone.
        waited: Option<Duration>,
    },

    /// A [`Bootstrap`](crate::group::Bootstrap) or its transport failed. Made by [`Error::bootstrap`].
    #[error("the exchange between the ranks failed: {cause}")]
    #[non_exhaustive]
    Bootstrap {
        /// What the implementation reported.
        cause: String,
    },

    /// A collective call failed on another rank, which got the error itself.
    #[error("{stage} failed on rank {rank}: {cause}")]
    #[non_exhaustive]
    Peer {
        /// The rank that failed.
        rank: usize,
        /// The step that it failed in.
        stage: &'static str,
        /// Its error message.
        cause: String,
    },

    /// A CUDA driver call failed.
    #[error("{call} failed with {}", cuda_status::explain(*.code))]
    #[non_exhaustive]
    Driver {
        /// The driver function.
        call: &'static str,
        /// Its `CUresult`.
        code: u32,
    },

    /// The CUDA driver lacks a function.
    #[error("the CUDA driver has no {call}; upgrade the driver")]
    #[non_exhaustive]
    DriverTooOld {
        /// The driver function.
        call: &'static str,
    },

    /// This machine, or this build of the library, cannot do what was asked.
    #[error("{cause}; {remedy}")]
    #[non_exhaustive]
    Unsupported {
        /// What is lacking.
        cause: String,
        /// What to change.
        remedy: String,
    },

    /// A system call failed.
    #[error("{action} failed: {cause}; {}", os_remedy(.cause))]
    #[non_exhaustive]
    Os {
        /// What was being done.
        action: &'static str,
        /// The system's error.
        cause: Arc<io::Error>,
    },

    /// This process does not see a GPU that it needs.
    #[error(
        "device {wanted} is not visible to this process, which sees {}; \
         check the NVIDIA driver and CUDA_VISIBLE_DEVICES",
        by_ordinal(.visible)
    )]
    #[non_exhaustive]
    DeviceNotVisible {
        /// The ordinal or UUID asked for.
        wanted: String,
        /// The visible GPUs, by ordinal.
        visible: Vec<DeviceUuid>,
    },

    /// Memory cannot be shared, or not in the way asked for.
    #[error("the memory at {address:#x} cannot be shared: {reason}")]
    #[non_exhaustive]
    NotShareable {
        /// The address asked for.
        address: u64,
        /// What the memory is, and what would work.
        reason: String,
    },

    /// A driver call that involves a fabric handle failed.
    #[error("{cause} ({imex}{})", if matches!(.imex, Imex::Channel(_)) { IMEX_DOMAIN } else { "" })]
    #[non_exhaustive]
    Fabric {
        /// The driver's error.
        cause: String,
        /// The state of IMEX in this process, which holds the remedy.
        imex: Imex,
    },

    /// A peer's memory could not be mapped. Nothing was left behind.
    #[error("{importer} cannot map the memory of {exporter}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The process, host, GPU and clique that asked.
        importer: String,
        /// The same for the owner.
        exporter: String,
        /// What failed.
        cause: String,
    },

    /// No permitted kind of handle worked. A collective call gives this on every rank.
    #[error("memory cannot be shared:\n  {}", .attempts.join("\n  "))]
    #[non_exhaustive]
    NoHandleKind {
        /// Each kind that was tried, with the cause of its failure and the remedy.
        attempts: Vec<String>,
    },

    /// A descriptor is cut short, corrupt or of another version.
    #[error("the memory descriptor {problem}")]
    #[non_exhaustive]
    BadDescriptor {
        /// What is wrong, and what to do.
        problem: String,
    },

    /// The symmetric heap has no free range that is long enough.
    #[error(
        "the symmetric heap has no room for {requested} bytes: its longest free range is \
         {largest_free} of {bytes} bytes; drop some blocks, or grow the heap"
    )]
    #[non_exhaustive]
    HeapFull {
        /// The size asked for.
        requested: usize,
        /// The largest size that would succeed.
        largest_free: usize,
        /// The size of the heap.
        bytes: usize,
    },
}

/// What a caller can do about an [`Error`]. Python's exceptions and C's codes follow it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(hidden)]
pub enum ErrorKind {
    Invalid,
    Mismatch,
    ExpertId,
    RowBudget,
    Timeout,
    Masked,
    Group,
    Interrupted,
    Resource,
}

impl Error {
    #[doc(hidden)]
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Invalid { .. } => ErrorKind::Invalid,
            Self::ConfigMismatch { .. } | Self::CallMismatch { .. } => ErrorKind::Mismatch,
            Self::ExpertOutOfRange { .. } => ErrorKind::ExpertId,
            Self::RowBudget { .. } => ErrorKind::RowBudget,
            Self::Timeout { .. } | Self::Absent { .. } => ErrorKind::Timeout,
            Self::Masked { .. } => ErrorKind::Masked,
            Self::Bootstrap { .. } | Self::Peer { .. } => ErrorKind::Group,
            Self::Interrupted => ErrorKind::Interrupted,
            Self::Driver { .. }
            | Self::DriverTooOld { .. }
            | Self::Unsupported { .. }
            | Self::Os { .. }
            | Self::DeviceNotVisible { .. }
            | Self::NotShareable { .. }
            | Self::Fabric { .. }
            | Self::Unreachable { .. }
            | Self::NoHandleKind { .. }
            | Self::BadDescriptor { .. }
            | Self::HeapFull { .. } => ErrorKind::Resource,
        }
    }

    pub(crate) fn invalid(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Invalid { cause: cause.into(), remedy: remedy.into() }
    }

    pub(crate) fn unsupported(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self::Unsupported { cause: cause.into(), remedy: remedy.into() }
    }

    /// The error for your own [`Bootstrap`](crate::group::Bootstrap) to return.
    pub fn bootstrap(cause: impl ToString) -> Self {
        Self::Bootstrap { cause: cause.to_string() }
    }

    /// The error for your own [`Bootstrap`](crate::group::Bootstrap) to return if it knows which
    /// ranks are missing. `waited` is the deadline that passed, or `None` if they have gone.
    pub fn absent(missing: impl IntoIterator<Item = usize>, waited: Option<Duration>) -> Self {
        Self::Absent { missing: missing.into_iter().collect(), waited }
    }

    pub(crate) fn corrupt_descriptor() -> Self {
        Self::BadDescriptor { problem: "is corrupt; export the memory again".into() }
    }

    pub(crate) fn os<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::Os { action, cause: Arc::new(error.into()) }
    }

    /// Whether a collective call ended with the ranks out of step, so that no other may follow it.
    pub(crate) fn breaks_group(&self) -> bool {
        matches!(self, Self::Absent { .. } | Self::Bootstrap { .. } | Self::Interrupted)
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        match self {
            Self::Driver { code, .. } => *code == cuda_status::OUT_OF_MEMORY,
            Self::Os { cause, .. } => cause.kind() == io::ErrorKind::OutOfMemory,
            _ => false,
        }
    }

    /// Whether the context or the whole driver is gone, which destroys its objects too.
    pub(crate) fn is_lost_context(&self) -> bool {
        use cuda_status::{CONTEXT_IS_DESTROYED, DEINITIALIZED, INVALID_CONTEXT};
        let Self::Driver { code, .. } = *self else { return false };
        matches!(code, DEINITIALIZED | INVALID_CONTEXT | CONTEXT_IS_DESTROYED)
    }
}

impl FromStr for DeviceUuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('-').map(|(prefix, id)| (prefix, id.parse())) {
            Some((prefix @ ("GPU" | "MIG"), Ok(id))) => Ok(Self { id, is_mig: prefix == "MIG" }),
            _ => Err(Error::invalid(
                format!("\"{text}\" is not a GPU's UUID"),
                "copy it from nvidia-smi -L",
            )),
        }
    }
}

const IMEX_DOMAIN: &str =
    "; both sides need the same channel, and nvidia-imex running with both hosts in its domain";

/// Locks even after another thread's panic. That is sound because nothing in this crate can panic
/// while the data under a lock is inconsistent.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn os_remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE | Errno::ETOOMANYREFS) => "raise the limit on open files (ulimit -n)",
        Some(Errno::ENOMEM) => "ask for less, or raise the limit on address space (ulimit -v)",
        Some(Errno::EPERM | Errno::EACCES) => "allow this in the container's security profile",
        _ => "check that the peer is alive, run by this user, and not out of files (ulimit -n)",
    }
}

fn by_ordinal(devices: &[DeviceUuid]) -> String {
    let named: Vec<_> = devices.iter().enumerate().map(|(i, id)| format!("{i} = {id}")).collect();
    if named.is_empty() { "none".into() } else { named.join(", ") }
}

pub(crate) fn list(ranks: &[usize]) -> String {
    ranks.iter().map(usize::to_string).collect::<Vec<_>>().join(", ")
}
