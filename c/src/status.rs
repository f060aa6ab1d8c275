//! Failures as codes with a message.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use ferro_ep::{Error, ErrorKind};

/// `FERRO_EP_OK`, or why a call failed. `ferro_ep_last_error` gives the cause and the remedy.
pub type ferro_ep_status = u32;

/// The call has succeeded.
pub const FERRO_EP_OK: ferro_ep_status = 0;
/// An argument was refused, and nothing has changed.
pub const FERRO_EP_ERROR_INVALID: ferro_ep_status = 1;
/// The ranks have different settings, or have made different calls.
pub const FERRO_EP_ERROR_MISMATCH: ferro_ep_status = 2;
/// An expert id is out of range. The call has completed without that slot.
pub const FERRO_EP_ERROR_EXPERT_ID: ferro_ep_status = 3;
/// More rows were routed to a rank than its plan or its output holds.
pub const FERRO_EP_ERROR_ROW_BUDGET: ferro_ep_status = 4;
/// A rank has missed the deadline: see `ferro_ep_last_missing_ranks`.
pub const FERRO_EP_ERROR_TIMEOUT: ferro_ep_status = 5;
/// The other ranks have masked this one.
pub const FERRO_EP_ERROR_MASKED: ferro_ep_status = 6;
/// The group's all-gather has failed, or another rank has in a collective call.
pub const FERRO_EP_ERROR_GROUP: ferro_ep_status = 7;
/// The driver, the network or the system has failed, or memory has run out.
pub const FERRO_EP_ERROR_RESOURCE: ferro_ep_status = 8;
/// The library has a bug. The buffer can then only be closed.
pub const FERRO_EP_ERROR_INTERNAL: ferro_ep_status = 9;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Default)]
pub(crate) struct Failure {
    status: ferro_ep_status,
    pub(crate) message: CString,
    missing: Vec<usize>,
}

impl Failure {
    pub(crate) fn new(status: ferro_ep_status, message: &str) -> Self {
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        Self { status, message, missing: Vec::new() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => FERRO_EP_ERROR_INVALID,
            ErrorKind::Mismatch => FERRO_EP_ERROR_MISMATCH,
            ErrorKind::ExpertId => FERRO_EP_ERROR_EXPERT_ID,
            ErrorKind::RowBudget => FERRO_EP_ERROR_ROW_BUDGET,
            ErrorKind::Timeout => FERRO_EP_ERROR_TIMEOUT,
            ErrorKind::Masked => FERRO_EP_ERROR_MASKED,
            ErrorKind::Group | ErrorKind::Interrupted => FERRO_EP_ERROR_GROUP,
            ErrorKind::Resource => FERRO_EP_ERROR_RESOURCE,
        };
        let failure = Self::new(status, &error.to_string());
        match error {
            Error::Timeout { missing, .. } | Error::Absent { missing, .. } => {
                Self { missing, ..failure }
            }
            _ => failure,
        }
    }
}

pub(crate) fn invalid(cause: impl AsRef<str>, remedy: &str) -> Failure {
    Failure::new(FERRO_EP_ERROR_INVALID, &format!("{}; {remedy}", cause.as_ref()))
}

/// Refuses a value that is none of a type's constants.
pub(crate) fn unknown(name: &str, value: u32) -> Failure {
    invalid(format!("{name} is {value}"), "use one of the header's constants for it")
}

thread_local! {
    static LAST: RefCell<Failure> = RefCell::default();
    static IS_IN_CALL: Cell<bool> = const { Cell::new(false) };
}

/// Runs the body of an exported function. No panic leaves it.
pub(crate) fn guarded(body: impl FnOnce() -> Result) -> ferro_ep_status {
    let outcome = if IS_IN_CALL.replace(true) {
        // It could wait for ever for the buffer that the outer call holds.
        Err(invalid("a callback has called the library", "call it after the outer call returns"))
    } else {
        let outcome = catch_unwind(AssertUnwindSafe(body));
        IS_IN_CALL.set(false);
        outcome.unwrap_or_else(|_| {
            let message = "the library has a bug, which stderr describes; please report it";
            Err(Failure::new(FERRO_EP_ERROR_INTERNAL, message))
        })
    };
    let Err(failure) = outcome else { return FERRO_EP_OK };
    let status = failure.status;
    // The message is lost in a call from a destructor of the thread.
    let _ = LAST.try_with(|last| last.replace(failure));
    status
}

/// The cause and the remedy of this thread's last failure. It is valid until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn ferro_ep_last_error() -> *const c_char {
    LAST.try_with(|last| last.borrow().message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// Returns how many ranks this thread's last failure has named as missing, and writes the first
/// `capacity` of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferro_ep_last_missing_ranks(ranks: *mut usize, capacity: usize) -> usize {
    let missing = LAST.try_with(|last| last.borrow().missing.clone()).unwrap_or_default();
    if !ranks.is_null() {
        // SAFETY: the caller has room for `capacity`.
        unsafe { ranks.copy_from_nonoverlapping(missing.as_ptr(), missing.len().min(capacity)) };
    }
    missing.len()
}
