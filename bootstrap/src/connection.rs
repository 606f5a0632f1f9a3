//! One start-up connection, which never blocks.

use std::io::{self, ErrorKind};
use std::net::IpAddr;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvFlags, SendFlags, recv, send};
use socket2::Socket;

use crate::Error;
use crate::wire::{Frame, HEADER_BYTES};

#[derive(Debug)]
pub(crate) struct Connection {
    socket: Socket,
    local_ip: IpAddr,
    /// The start of a message. Nothing is read beyond its end, so `poll` sees every later one.
    partial: Vec<u8>,
}

impl Connection {
    pub(crate) fn new(socket: Socket) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        let local = socket.local_addr()?.as_socket().ok_or(ErrorKind::Unsupported)?;
        Ok(Self { socket, local_ip: local.ip().to_canonical(), partial: Vec::new() })
    }

    pub(crate) fn local_ip(&self) -> IpAddr {
        self.local_ip
    }

    pub(crate) fn readable(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::IN)
    }

    pub(crate) fn writable(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::OUT)
    }

    /// Sends what fits in the socket's buffer, and says how much that was.
    pub(crate) fn send_some(&self, bytes: &[u8]) -> io::Result<usize> {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        match retry_on_intr(|| send(&self.socket, bytes, flags)) {
            Err(Errno::AGAIN) => Ok(0),
            sent => Ok(sent?),
        }
    }

    /// Sends a message so short that it fits unless the peer has stopped reading.
    pub(crate) fn send_short(&self, bytes: &[u8]) -> io::Result<()> {
        if self.send_some(bytes)? == bytes.len() {
            Ok(())
        } else {
            Err(ErrorKind::WriteZero.into())
        }
    }

    /// Sends a last frame, if the peer is still there to hear it.
    pub(crate) fn report(&self, error: &Error) {
        let _ = self.send_short(&Frame::Failure(error.clone()).encode());
    }

    /// The next `length` bytes, once they have all come.
    pub(crate) fn take(&mut self, length: usize) -> io::Result<Option<Vec<u8>>> {
        Ok(self.fill(length)?.then(|| std::mem::take(&mut self.partial)))
    }

    /// The next frame, once it has all come. Errors blame `rank`, which is at the other end.
    pub(crate) fn take_frame(&mut self, rank: usize) -> Result<Option<Frame>, Error> {
        let left = |_| Error::RankLeft { rank };
        if !self.fill(HEADER_BYTES).map_err(left)? {
            return Ok(None);
        }
        let length = Frame::length(&self.partial).ok_or(Error::Protocol { rank })?;
        let bytes = self.take(length).map_err(left)?;
        bytes.map(|bytes| Frame::decode(&bytes).ok_or(Error::Protocol { rank })).transpose()
    }

    fn fill(&mut self, length: usize) -> io::Result<bool> {
        while self.partial.len() < length {
            let start = self.partial.len();
            self.partial.resize(length, 0);
            let room = &mut self.partial[start..];
            let received = retry_on_intr(|| recv(&self.socket, &mut *room, RecvFlags::DONTWAIT));
            self.partial.truncate(start + received.map_or(0, |(count, _)| count));
            match received {
                Ok((0, _)) => {
                    return Err(io::Error::new(
                        ErrorKind::UnexpectedEof,
                        "it closed the connection",
                    ));
                }
                Ok(_) => {}
                Err(Errno::AGAIN) => return Ok(false),
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(true)
    }
}
