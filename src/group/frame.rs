//! A message of any length, with any number of file descriptors, over a Unix socket.
//!
//! The frame is two little-endian `u32` (body length, descriptor count), the body, and then one
//! carrier byte for each batch of descriptors.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{ControlMessage, MsgFlags, recv, sendmsg};

/// Well under the kernel's limit of 253 in one message.
const BATCH: usize = 64;

/// A socket whose reads and writes share one deadline. The socket's own settings stay as they are.
pub(crate) struct Channel<'a> {
    socket: &'a UnixStream,
    start: Instant,
    timeout: Duration,
}

impl<'a> Channel<'a> {
    pub(crate) fn new(socket: &'a UnixStream, timeout: Duration) -> Self {
        Self { socket, start: Instant::now(), timeout }
    }

    pub(crate) fn send(&self, body: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        for count in [body.len(), fds.len()] {
            self.write(&u32::try_from(count).map_err(io::Error::other)?.to_le_bytes())?;
        }
        self.write(body)?;
        fds.chunks(BATCH).try_for_each(|batch| {
            let batch: Vec<_> = batch.iter().map(AsRawFd::as_raw_fd).collect();
            self.write_some(&[0], &[ControlMessage::ScmRights(&batch)]).map(drop)
        })
    }

    pub(crate) fn receive(&self) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        let [length, count]: [u32; 2] = bytemuck::pod_read_unaligned(&self.read(8)?);
        let body = self.read(u32::from_le(length) as usize)?;
        let mut fds = Vec::new();
        while fds.len() < u32::from_le(count) as usize {
            fds.extend(self.when(PollFlags::POLLIN, || receive_fds(self.socket))??);
        }
        Ok((body, fds))
    }

    pub(super) fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self.write_some(bytes, &[])?..];
        }
        Ok(())
    }

    fn write_some(&self, bytes: &[u8], control: &[ControlMessage<'_>]) -> io::Result<usize> {
        let (fd, flags) =
            (self.socket.as_raw_fd(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        self.when(PollFlags::POLLOUT, || {
            sendmsg::<()>(fd, &[IoSlice::new(bytes)], control, flags, None)
        })
    }

    /// Grows with what arrives, so that a corrupt length cannot exhaust memory.
    fn read(&self, length: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut chunk) = (Vec::new(), [0; 4096]);
        while bytes.len() < length {
            let chunk = &mut chunk[..(length - bytes.len()).min(4096)];
            let read = || recv(self.socket.as_raw_fd(), chunk, MsgFlags::MSG_DONTWAIT);
            match self.when(PollFlags::POLLIN, read)? {
                0 => return Err(cut_short()),
                count => bytes.extend_from_slice(&chunk[..count]),
            }
        }
        Ok(bytes)
    }

    /// Repeats a non-blocking call, waiting for `ready` in between.
    fn when<T>(&self, ready: PollFlags, mut call: impl FnMut() -> nix::Result<T>) -> io::Result<T> {
        loop {
            match call() {
                Err(Errno::EAGAIN | Errno::EINTR) => {}
                done => return Ok(done?),
            }
            let left = self.timeout.checked_sub(self.start.elapsed()).ok_or(ErrorKind::TimedOut)?;
            let left = left.max(Duration::from_millis(1)).try_into().unwrap_or(PollTimeout::MAX);
            match poll(&mut [PollFd::new(self.socket.as_fd(), ready)], left) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

fn cut_short() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the socket before the message ended")
}

/// Receives one batch. nix hides the descriptors of a truncated message, which would leak them.
fn receive_fds(socket: &UnixStream) -> nix::Result<io::Result<Vec<OwnedFd>>> {
    #[repr(C)]
    struct Control {
        header: libc::cmsghdr,
        fds: [RawFd; BATCH],
    }
    let mut carrier = [0];
    let mut data = IoSliceMut::new(&mut carrier);
    // SAFETY: both are plain C structs, for which zero is valid.
    let (mut control, mut message): (Control, libc::msghdr) = unsafe { std::mem::zeroed() };
    message.msg_iov = (&raw mut data).cast();
    message.msg_iovlen = 1;
    message.msg_control = (&raw mut control).cast();
    message.msg_controllen = size_of::<Control>() as _;
    let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
    // SAFETY: the message points at locals of the stated sizes, and `IoSliceMut` is an `iovec`.
    Errno::result(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, flags) })?;

    let libc::cmsghdr { cmsg_level, cmsg_type, cmsg_len, .. } = control.header;
    let count = match (cmsg_level, cmsg_type) {
        (libc::SOL_SOCKET, libc::SCM_RIGHTS) => {
            // A `u32` on musl.
            let length: usize = cmsg_len as _;
            length.saturating_sub(size_of::<libc::cmsghdr>()) / size_of::<RawFd>()
        }
        _ => 0,
    };
    // SAFETY: the kernel has just opened these descriptors for this process.
    let own = |&fd| unsafe { OwnedFd::from_raw_fd(fd) };
    let fds: Vec<_> = control.fds.iter().take(count).map(own).collect();
    Ok(match message.msg_flags & libc::MSG_CTRUNC {
        0 if fds.is_empty() => Err(cut_short()),
        0 => Ok(fds),
        _ => Err(Errno::EMFILE.into()),
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::thread;

    use super::*;
    use crate::group::test_ranks::TIMEOUT;

    #[test]
    fn a_message_split_at_any_byte_arrives_whole() {
        let body: Vec<_> = (0..500).map(|at| at as u8).collect();
        let frame = [&500u32.to_le_bytes()[..], &[0; 4], &body].concat();
        for split in 1..frame.len() {
            let (mut ours, theirs) = UnixStream::pair().unwrap();
            ours.write_all(&frame[..split]).unwrap();
            thread::scope(|scope| {
                let receiver = scope.spawn(|| Channel::new(&theirs, TIMEOUT).receive().unwrap());
                // The rest follows only once the first part has been read.
                let peek = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
                while recv(theirs.as_raw_fd(), &mut [0], peek).is_ok() {
                    thread::yield_now();
                }
                ours.write_all(&frame[split..]).unwrap();
                assert_eq!(receiver.join().unwrap().0, body);
            });
        }
    }

    #[test]
    fn a_message_may_exceed_the_socket_buffer_and_the_kernels_limit_on_fds() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let (body, file) = (vec![7; 1 << 20], tempfile::tempfile().unwrap());
        thread::scope(|scope| {
            scope.spawn(|| Channel::new(&ours, TIMEOUT).send(&body, &[file.as_fd(); 254]).unwrap());
            let (received, fds) = Channel::new(&theirs, TIMEOUT).receive().unwrap();
            assert!(received == body && fds.len() == 254);
        });
    }
}
