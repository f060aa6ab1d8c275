//! Failures that a backend finds while it works, from the mailbox to an [`Error`].

use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi;
use crate::config::Config;
use crate::driver::PinnedMemory;
use crate::error::{Error, Result};
use crate::memory::Location;
use crate::tensor::{Storage, stored};
use crate::view::DType;

/// Host memory that kernels report to, so that looking costs no driver call.
///
/// A report belongs to the backend while its fault is 0, and to the reader otherwise.
pub(crate) struct Mailbox {
    reports: *mut abi::Report,
    address: u64,
    _storage: Storage,
}

// SAFETY: the mailbox owns the memory that it points to.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub(crate) fn new(location: &Location) -> Result<Self> {
        let bytes = size_of::<[abi::Report; abi::CLASSES as usize]>();
        let (host, address, storage) = match location {
            Location::Cuda(device) => {
                let pinned = PinnedMemory::new(device, bytes)?;
                (pinned.host_ptr(), pinned.device_address(), stored(pinned))
            }
            Location::Host => {
                let (address, storage) = crate::host::alloc(bytes)?;
                (address as *mut u8, address, storage)
            }
        };
        Ok(Self { reports: host.cast(), address, _storage: storage })
    }

    /// Where the backend finds it.
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn host_address(&self) -> u64 {
        self.reports as u64
    }

    pub(crate) fn fatal(&self) -> Option<abi::Report> {
        self.read(abi::CLASS_FATAL)
    }

    pub(crate) fn clear(&mut self) {
        (0..abi::CLASSES).for_each(|class| self.fault(class).store(0, Ordering::Release));
    }

    /// Takes the gravest report that leaves the buffer usable.
    pub(crate) fn take_notice(&mut self) -> Option<abi::Report> {
        [abi::CLASS_CALL, abi::CLASS_SLOT].into_iter().find_map(|class| {
            self.read(class).inspect(|_| self.fault(class).store(0, Ordering::Release))
        })
    }

    fn read(&self, class: abi::Class) -> Option<abi::Report> {
        let made = self.fault(class).load(Ordering::Acquire) != 0;
        // SAFETY: there is a report for each class, and this one now belongs to the reader.
        made.then(|| unsafe { self.reports.add(class as usize).read() })
    }

    fn fault(&self, class: abi::Class) -> &AtomicU64 {
        // SAFETY: there is a report for each class, and a backend that runs meanwhile uses the
        // fault atomically.
        unsafe { AtomicU64::from_ptr(&raw mut (*self.reports.add(class as usize)).fault) }
    }
}

pub(crate) fn explain(report: &abi::Report, config: &Config) -> Error {
    let [first, second, third, fourth] = report.details;
    let (sequence, rank) = (abi::sequence(report.epoch), report.rank as usize);
    match report.fault as abi::Fault {
        abi::FAULT_MISMATCH => {
            let show = |value| term_value(first as abi::Term, value as u32);
            let field = TERM_NAMES.get(first as usize).unwrap_or(&"a property");
            Error::CallMismatch {
                sequence,
                field,
                first_rank: fourth as usize,
                rank,
                expected: show(second),
                found: show(third),
            }
        }
        abi::FAULT_MASKED => Error::Masked { sequence },
        abi::FAULT_BAD_EXPERT => Error::ExpertOutOfRange {
            token: first as usize,
            slot: second as usize,
            id: third,
            experts: fourth as usize,
        },
        abi::FAULT_BUDGET => {
            Error::RowBudget { rank, needed: first as usize, budget: second as usize }
        }
        abi::FAULT_UNROUTED => Error::invalid(
            format!(
                "in call {sequence}, rank {rank}'s plan was not routed for the call's tokens and ranks"
            ),
            "route it again after a mask or a regroup, and replay a graph that routes it before those that use it",
        ),
        _ => Error::Timeout {
            operation: operation_name(report.operation),
            sequence,
            missing: report.missing().collect(),
            timeout: config.timeout,
        },
    }
}

/// In the order of [`abi::Term`].
const TERM_NAMES: [&str; abi::TERMS as usize] = [
    "operation",
    "experts",
    "topk",
    "layout",
    "expert alignment",
    "expert capacity",
    "plan",
    "dtype",
    "row bytes",
    "scale bytes",
    "weighted",
    "unsummed",
    "the digest of its mask",
];

fn term_value(term: abi::Term, value: u32) -> String {
    match term {
        abi::TERM_OPERATION => operation_name(value).into(),
        abi::TERM_EXPERT_MAJOR => if value == 0 { "compact" } else { "expert-major" }.into(),
        abi::TERM_PLAN => {
            format!("that of call {}", abi::sequence(value.into()) % (1 << abi::PLAN_ID_BITS))
        }
        abi::TERM_SCALAR => {
            let dtype = DType::ALL.into_iter().find(|&dtype| dtype.scalar() == value);
            dtype.map_or_else(|| value.to_string(), |dtype| dtype.to_string())
        }
        abi::TERM_WEIGHTED | abi::TERM_UNSUMMED => (value != 0).to_string(),
        _ => value.to_string(),
    }
}

fn operation_name(operation: abi::Operation) -> &'static str {
    match operation {
        abi::OP_ROUTE => "dispatch's routing",
        abi::OP_DISPATCH => "dispatch",
        abi::OP_COMBINE => "combine",
        abi::OP_COMBINE_BACKWARD => "combine_backward",
        _ => "combine_weights",
    }
}
