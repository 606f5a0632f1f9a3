//! One start-up connection, which never blocks.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use crate::Error;
use crate::wire::{Frame, HEADER_BYTES};

/// How much is read at once of a caller that has proved itself.
const READ_AHEAD: usize = 16 << 10;

#[derive(Debug)]
pub(crate) struct Connection {
    socket: Socket,
    local: SocketAddr,
    arrived: Vec<u8>,
    /// How much of `arrived` has been taken.
    taken: usize,
    /// Runs of whole frames, which other connections may be sending too.
    unsent: VecDeque<Arc<[u8]>>,
    /// How much of the first run has gone.
    sent: usize,
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let local = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
        Ok(Self::at(socket, local))
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn on_unix(socket: std::os::unix::net::UnixStream) -> Self {
        Self::at(socket.into(), ([127, 0, 0, 1], 0).into())
    }

    fn at(socket: Socket, local: SocketAddr) -> Self {
        Self { socket, local, arrived: Vec::new(), taken: 0, unsent: VecDeque::new(), sent: 0 }
    }

    pub(crate) fn local_ip(&self) -> IpAddr {
        self.local.ip().to_canonical()
    }

    pub(crate) fn readable(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::IN)
    }

    pub(crate) fn writable(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::OUT)
    }

    /// Ready when more can be read, or more of what is queued can be sent.
    pub(crate) fn active(&self) -> PollFd<'_> {
        let room = if self.is_flushed() { PollFlags::empty() } else { PollFlags::OUT };
        PollFd::new(&self.socket, PollFlags::IN | room)
    }

    /// Says how a dial has ended, once the socket is writable.
    pub(crate) fn check_dial(&self) -> io::Result<()> {
        self.socket.take_error()?.map_or(Ok(()), Err)?;
        // While nothing listens, the kernel may pick the root's port as our own, and join us to it.
        if self.socket.peer_addr()?.as_socket() == Some(self.local) {
            self.socket.set_linger(Some(std::time::Duration::ZERO))?;
            return Err(Errno::CONNREFUSED.into());
        }
        Ok(())
    }

    /// Sends what the socket takes, and leaves the rest to [`flush`](Self::flush).
    pub(crate) fn send(&mut self, bytes: impl Into<Arc<[u8]>>) {
        self.unsent.push_back(bytes.into());
        self.flush();
    }

    /// If the other end has gone, the next read says so, after its last words.
    pub(crate) fn flush(&mut self) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        while let Some(run) = self.unsent.front() {
            match retry_on_intr(|| send(&self.socket, &run[self.sent..], flags)) {
                Err(Errno::AGAIN) => return,
                Ok(sent) if self.sent + sent < run.len() => self.sent += sent,
                Ok(_) | Err(_) => (_, self.sent) = (self.unsent.pop_front(), 0),
            }
        }
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Sends a last frame, in place of those that have not begun to go. `rank` is this end's.
    pub(crate) fn report(&mut self, error: &Error, rank: usize) {
        self.unsent.truncate((self.sent > 0).into());
        self.send(Frame::failure(error, rank).encode());
    }

    /// The next `length` bytes, once they have all come. Nothing is read beyond them.
    pub(crate) fn take(&mut self, length: usize) -> io::Result<Option<Vec<u8>>> {
        Ok(self.fill(length, 0)?.then(|| self.consume(length).to_vec()))
    }

    /// The next frame, once it has all come. Errors blame `rank`, which is at the other end.
    ///
    /// It reads ahead, so wait for the socket only after it has given `None`.
    pub(crate) fn take_frame(&mut self, rank: usize) -> Result<Option<Frame>, Error> {
        let left = |_| Error::RankLeft { rank };
        if !self.fill(HEADER_BYTES, READ_AHEAD).map_err(left)? {
            return Ok(None);
        }
        let length = Frame::length(&self.arrived[self.taken..]).ok_or(Error::Protocol { rank })?;
        if !self.fill(length, READ_AHEAD).map_err(left)? {
            return Ok(None);
        }
        Frame::decode(self.consume(length)).ok_or(Error::Protocol { rank }).map(Some)
    }

    fn consume(&mut self, length: usize) -> &[u8] {
        self.taken += length;
        &self.arrived[self.taken - length..self.taken]
    }

    fn fill(&mut self, length: usize, ahead: usize) -> io::Result<bool> {
        while self.arrived.len() - self.taken < length {
            self.arrived.drain(..std::mem::take(&mut self.taken));
            let mut chunk = Vec::with_capacity((length - self.arrived.len()).max(ahead));
            let flags = RecvFlags::DONTWAIT;
            match retry_on_intr(|| recv(&self.socket, spare_capacity(&mut chunk), flags)) {
                Ok((0, _)) => {
                    let cause = "it closed the connection";
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, cause));
                }
                Ok(_) => self.arrived.extend(chunk),
                Err(Errno::AGAIN) => return Ok(false),
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(true)
    }
}
