//! Ranks that talk through files. mpirun would end them all when one is killed.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use ferro_ep::group::{Bootstrap, Message, Transfer, Transport};
use ferro_ep::{Error, Result};
use nix::sys::signal::{Signal, raise};

pub struct FolderGroup {
    /// How the names of this group's files start.
    prefix: PathBuf,
    rank: usize,
    size: usize,
    /// The ranks from here on take no part, and seem to send zeros.
    pub present: usize,
    pub timeout: Cell<Duration>,
    /// The process kills itself instead of making the all-gather of this number.
    pub fatal_call: Cell<Option<usize>>,
    pub calls: Cell<usize>,
}

impl FolderGroup {
    pub fn new(prefix: PathBuf, rank: usize, size: usize) -> Self {
        Self {
            prefix,
            rank,
            size,
            present: size,
            timeout: Cell::new(Duration::from_secs(120)),
            fatal_call: Cell::new(None),
            calls: Cell::new(0),
        }
    }
}

/// The file appears whole or not at all, even if several processes write it at once.
pub fn write_atomically(path: &Path, bytes: &[u8]) {
    let draft = PathBuf::from(format!("{}.draft-{}", path.display(), process::id()));
    fs::write(&draft, bytes).and_then(|()| fs::rename(draft, path)).unwrap();
}

pub fn await_file(path: &Path, deadline: Instant) -> Option<Vec<u8>> {
    loop {
        let late = Instant::now() > deadline;
        match fs::read(path) {
            Err(_) if !late => thread::sleep(Duration::from_millis(1)),
            found => return found.ok(),
        }
    }
}

impl Bootstrap for FolderGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let call = self.calls.replace(self.calls.get() + 1);
        if self.fatal_call.get() == Some(call) {
            raise(Signal::SIGKILL).unwrap();
        }
        let path = |rank| self.prefix.with_extension(format!("{call}-{rank}"));
        write_atomically(&path(self.rank), bytes);
        let deadline = Instant::now() + self.timeout.get();
        let of_rank = |rank| {
            let absent = || Error::absent([rank], Some(self.timeout.get()));
            if rank < self.present {
                await_file(&path(rank), deadline).ok_or_else(absent)
            } else {
                Ok(vec![0; bytes.len()])
            }
        };
        (0..self.size).map(of_rank).collect()
    }

    fn transport(&self) -> Result<Box<dyn Transport>> {
        let prefix = self.prefix.with_extension(format!("rows-{}", self.calls.get()));
        Ok(Box::new(FolderTransport { prefix, rank: self.rank, counts: HashMap::new() }))
    }
}

struct FolderTransport {
    prefix: PathBuf,
    rank: usize,
    /// The messages so far, by channel, sender and receiver.
    counts: HashMap<[usize; 3], usize>,
}

impl FolderTransport {
    fn next_path(&mut self, route: [usize; 3]) -> PathBuf {
        let count = self.counts.entry(route).or_default();
        *count += 1;
        PathBuf::from(format!("{}-{route:?}-{count}", self.prefix.display()))
    }
}

// SAFETY: each message is one whole file, which only its receiver reads.
unsafe impl Transport for FolderTransport {
    unsafe fn start(
        &mut self,
        channel: usize,
        sends: &[Message],
        receives: &[Message],
    ) -> Result<Box<dyn Transfer>> {
        for message in sends {
            // SAFETY: the caller leaves the memory to the transport.
            let bytes = unsafe { std::slice::from_raw_parts(message.address as _, message.bytes) };
            write_atomically(&self.next_path([channel, self.rank, message.peer]), bytes);
        }
        let awaited =
            |&message: &Message| (self.next_path([channel, message.peer, self.rank]), message);
        Ok(Box::new(FolderTransfer(receives.iter().map(awaited).collect())))
    }
}

struct FolderTransfer(Vec<(PathBuf, Message)>);

impl Transfer for FolderTransfer {
    fn wait(self: Box<Self>, timeout: Duration) -> Result<Vec<usize>> {
        let (deadline, mut missing) = (Instant::now() + timeout, Vec::new());
        for (path, message) in self.0 {
            // SAFETY: the caller of `start` left the memory to the transport.
            let to = unsafe { std::slice::from_raw_parts_mut(message.address as _, message.bytes) };
            match await_file(&path, deadline) {
                Some(bytes) => to.copy_from_slice(&bytes),
                None => missing.push(message.peer),
            }
        }
        Ok(missing)
    }
}
