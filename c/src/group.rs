//! The caller's all-gather as a group.

use std::cell::OnceCell;
use std::ffi::c_void;
use std::time::Duration;

use ferro_ep::Error;
use ferro_ep::group::{Bootstrap, Transport};

use crate::handles::{Open, ferro_ep_buffer, with_buffer};
use crate::pointers::{Growing, read};
use crate::status::{Result, ferro_ep_status, invalid};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(100);
/// No message of set-up comes near it.
const MOST_BYTES: u64 = 1 << 24;

/// The processes or threads that make a collective call. It is used only during that call.
#[repr(C)]
pub struct ferro_ep_group {
    /// `sizeof` this structure.
    pub size: usize,
    /// The caller's place in the group, from 0.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
    /// Writes each rank's `bytes` at `own` to `all`, in rank order, and returns 0.
    ///
    /// It should give up after `timeout_seconds`. After any failure it returns another value, and
    /// sets the elements of `missing`, one for each rank, that it knows to be absent.
    pub all_gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            own: *const c_void,
            all: *mut c_void,
            bytes: usize,
            timeout_seconds: f64,
            missing: *mut bool,
        ) -> i32,
    >,
    /// It is passed on to `all_gather`.
    pub context: *mut c_void,
    /// The deadline of each all-gather. By default 100.
    pub timeout_seconds: f64,
}

// SAFETY: see its fields.
unsafe impl Growing for ferro_ep_group {}

pub(crate) fn timeout(seconds: f64) -> Result<Duration> {
    match Duration::try_from_secs_f64(seconds) {
        Ok(_) if seconds == 0.0 => Ok(DEFAULT_TIMEOUT),
        Ok(timeout) => Ok(timeout),
        Err(_) => Err(invalid(format!("timeout_seconds is {seconds}"), "use a positive number")),
    }
}

pub(crate) struct Group {
    given: ferro_ep_group,
    timeout: Duration,
    /// Once a gather has failed, the call's later stages must not each wait for the deadline.
    failure: OnceCell<Error>,
}

impl Group {
    /// # Safety
    /// `given` must keep to the header's contract.
    pub(crate) unsafe fn new(given: *const ferro_ep_group) -> Result<Self> {
        // SAFETY: by that contract.
        let given = unsafe { read("the group", given) }?;
        let (rank, ranks, most) = (given.rank, given.ranks, ferro_ep::Config::MAX_RANKS);
        if given.all_gather.is_none() {
            return Err(invalid("the group's all_gather is null", "give it a function"));
        }
        if rank >= ranks || ranks > most {
            let remedy = format!("use up to {most} ranks, and count them from 0");
            return Err(invalid(format!("the group has this as rank {rank} of {ranks}"), &remedy));
        }
        Ok(Self { timeout: timeout(given.timeout_seconds)?, given, failure: OnceCell::new() })
    }

    /// All ranks give equally many bytes.
    fn gather_equal(&self, own: &[u8]) -> ferro_ep::Result<Vec<u8>> {
        let (mut all, mut missing) = (vec![0; own.len() * self.size()], vec![false; self.size()]);
        let (from, to) = (own.as_ptr().cast(), all.as_mut_ptr().cast());
        let (context, seconds) = (self.given.context, self.timeout.as_secs_f64());
        // SAFETY: these are the arguments that the callback is documented to take.
        let code = self.given.all_gather.map_or(-1, |all_gather| unsafe {
            all_gather(context, from, to, own.len(), seconds, missing.as_mut_ptr())
        });
        match code {
            0 => Ok(all),
            _ if missing.contains(&true) => {
                Err(Error::absent((0..self.size()).filter(|&it| missing[it]), Some(self.timeout)))
            }
            _ => Err(Error::bootstrap(format!("the all_gather callback has returned {code}"))),
        }
    }

    fn gather(&self, own: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        let lengths = self.gather_equal(&(own.len() as u64).to_le_bytes())?;
        let lengths: Vec<_> =
            lengths.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect();
        let longest = lengths.iter().fold(1, |longest, &it| it.max(longest));
        if longest > MOST_BYTES || lengths[self.rank()] != own.len() as u64 {
            return Err(Error::bootstrap("the all_gather callback has damaged a message"));
        }
        let mut padded = own.to_vec();
        padded.resize(longest as usize, 0);
        let all = self.gather_equal(&padded)?;
        Ok(all.chunks(padded.len()).zip(lengths).map(|(it, n)| it[..n as usize].into()).collect())
    }
}

impl Bootstrap for Group {
    fn rank(&self) -> usize {
        self.given.rank
    }

    #[expect(clippy::misnamed_getters, reason = "the field `size` is that of the structure")]
    fn size(&self) -> usize {
        self.given.ranks
    }

    fn all_gather(&self, bytes: &[u8]) -> ferro_ep::Result<Vec<Vec<u8>>> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        self.gather(bytes).map_err(|error| self.failure.get_or_init(|| error).clone())
    }

    fn transport(&self) -> ferro_ep::Result<Box<dyn Transport>> {
        Err(Error::bootstrap(
            "an all-gather cannot carry rows between NVLink domains, which need libfabric or verbs",
        ))
    }
}

/// Runs the body of an exported function that is collective over `group`.
pub(crate) unsafe fn with_group(
    buffer: *mut ferro_ep_buffer,
    group: *const ferro_ep_group,
    body: impl FnOnce(&mut Open, &Group) -> Result,
) -> ferro_ep_status {
    // SAFETY: by the header's contract.
    with_buffer(buffer, |open| body(open, &unsafe { Group::new(group) }?))
}
