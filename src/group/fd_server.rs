//! Hands file descriptors to the other ranks on this host.
//!
//! Each rank fetches from one peer at a time, so few descriptors are ever open or in flight. The
//! socket is abstract, which leaves no file behind. Anyone can list such sockets, so the server
//! answers only its own user, and only on hearing a secret that travelled over the bootstrap.

use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread::{self, Scope};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::frame::Channel;
use crate::{Error, Result};

/// Where a server listens, and the secret that it wants.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Ticket {
    name: Uuid,
    secret: Uuid,
}

impl Ticket {
    fn address(&self) -> String {
        format!("ferro-ep-{}", self.name)
    }

    /// Connecting waits while the server's backlog is full, for as long as a write would.
    fn connect(&self, timeout: Duration) -> io::Result<UnixStream> {
        let socket = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
        let socket = UnixStream::from(socket);
        socket.set_write_timeout(Some(timeout.max(Duration::from_millis(1))))?;
        connect(socket.as_raw_fd(), &UnixAddr::new_abstract(self.address().as_bytes())?)?;
        Ok(socket)
    }

    pub(crate) fn fetch(&self, timeout: Duration) -> Result<Vec<OwnedFd>> {
        let fetch = || {
            let socket = self.connect(timeout)?;
            let channel = Channel::new(&socket, timeout);
            channel.write(self.secret.as_bytes())?;
            channel.receive()
        };
        fetch().map(|(_, fds)| fds).map_err(Error::os("fetching a peer's file descriptors"))
    }
}

/// Serves on a thread of its own until dropped.
pub(crate) struct FdServer {
    pub ticket: Ticket,
    _stop: UnixStream,
}

impl FdServer {
    pub(crate) fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        fds: Vec<BorrowedFd<'scope>>,
        timeout: Duration,
    ) -> Result<Self> {
        let ticket = Ticket { name: Uuid::new_v4(), secret: Uuid::new_v4() };
        let start = || -> io::Result<Self> {
            let listener =
                UnixListener::bind_addr(&SocketAddr::from_abstract_name(ticket.address())?)?;
            listener.set_nonblocking(true)?;
            let (stop, stopped) = UnixStream::pair()?;
            thread::Builder::new().name("ferro-ep-fds".into()).spawn_scoped(scope, move || {
                let answer = |client: &_| Channel::new(client, timeout).send(&[], &fds);
                // Returning closes the socket, which the waiting peers report.
                if let Err(error) = serve(&listener, &stopped, ticket.secret, answer) {
                    tracing::warn!(%error, "stopped serving file descriptors");
                }
            })?;
            Ok(Self { ticket, _stop: stop })
        };
        start().map_err(Error::os("serving file descriptors"))
    }
}

/// Never blocks on a client that has not given the secret.
fn serve(
    listener: &UnixListener,
    stopped: &UnixStream,
    secret: Uuid,
    answer: impl Fn(&UnixStream) -> io::Result<()>,
) -> io::Result<()> {
    let mut clients: Vec<UnixStream> = Vec::new();
    loop {
        let mut watched: Vec<_> = [stopped.as_fd(), listener.as_fd()]
            .into_iter()
            .chain(clients.iter().map(AsFd::as_fd))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        match poll(&mut watched, PollTimeout::NONE) {
            Ok(_) if watched[0].any() == Some(true) => return Ok(()),
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        match listener.accept() {
            Ok((client, _)) if is_own_user(&client) => {
                client.set_nonblocking(true)?;
                clients.push(client);
            }
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
        clients.retain_mut(|client| {
            // The secret is written at once, and the kernel does not split so short a write.
            let mut heard = [0; 16];
            match client.read(&mut heard) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                Ok(16) if heard == *secret.as_bytes() => drop(answer(client)),
                _ => tracing::debug!("turned away a client that is not a rank of this job"),
            }
            false
        });
    }
}

fn is_own_user(client: &UnixStream) -> bool {
    getsockopt(client, sockopt::PeerCredentials)
        .is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn serves_only_holders_of_the_secret_and_is_not_held_up_by_others() {
        let timeout = Duration::from_secs(30);
        let file = tempfile::tempfile().unwrap();
        let ticket = thread::scope(|scope| {
            let server = FdServer::start(scope, vec![file.as_fd()], timeout).unwrap();
            let _silent = server.ticket.connect(timeout).unwrap();
            let stranger = Ticket { secret: Uuid::new_v4(), ..server.ticket };
            assert!(stranger.fetch(timeout).is_err());
            assert_eq!(server.ticket.fetch(timeout).unwrap().len(), 1);
            server.ticket
        });
        assert!(ticket.fetch(Duration::from_secs(1)).is_err(), "it outlived its scope");
    }
}
