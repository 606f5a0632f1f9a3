//! A TCP connection beside a link on another fabric. It carries the few records that make and end
//! the link, and the kernel closes it when the peer's process dies, which the fabric may not report.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::{Domain, Socket, TcpKeepalive, Type};

use crate::fork::Private;

/// Its records have `N` bytes. No call blocks.
pub struct Lifeline<const N: usize> {
    socket: Private<Socket>,
    partial: Vec<u8>,
}

impl<const N: usize> Lifeline<N> {
    /// `patience` is how long the peer's kernel may be silent. It answers for a process that is busy.
    pub fn new(socket: Socket, patience: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        let pause = (patience / 4).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        socket.set_tcp_user_timeout(Some(patience))?;
        Ok(Self { socket: Private::new(socket), partial: Vec::new() })
    }

    /// One that can [`dial`](Self::dial) this peer.
    pub fn towards(peer: SocketAddr, patience: Duration) -> io::Result<Self> {
        Self::new(Socket::new(Domain::for_address(peer), Type::STREAM, None)?, patience)
    }

    /// Starts to connect.
    pub fn dial(&self, peer: SocketAddr) -> io::Result<()> {
        match self.socket.connect(&peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
            _ => Ok(()),
        }
    }

    /// Whether the dial has got through.
    pub fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    /// All that an end ever sends has to fit the smallest socket buffer.
    pub fn send(&self, record: &[u8]) -> io::Result<()> {
        let sent = self.socket.send_with_flags(record, libc::MSG_NOSIGNAL)?;
        if sent == N { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// The next record, if all of it has come. The end of the connection is `UnexpectedEof`, and a
    /// record whose first bytes are not `is_plausible` is `InvalidData`.
    pub fn receive(&mut self, is_plausible: impl Fn(&[u8]) -> bool) -> io::Result<Option<Vec<u8>>> {
        while self.partial.len() < N {
            let mut bytes = [0; N];
            match (&*self.socket).read(&mut bytes[self.partial.len()..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => self.partial.extend(&bytes[..len]),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
            if !is_plausible(&self.partial) {
                return Err(ErrorKind::InvalidData.into());
            }
        }
        Ok(Some(std::mem::take(&mut self.partial)))
    }

    /// Unlike closing, this also works while a forked child has the socket.
    pub fn hang_up(&self) {
        // It fails only if the connection is gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl<const N: usize> AsFd for Lifeline<N> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
