//! A link's TCP connection. It carries the few records that make and end the link, and the kernel
//! closes it when the peer's process dies, which URMA would not report.

use std::io::{self, ErrorKind, Read};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use bytemuck::Zeroable;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use weftlink_transport::fork::Private;

use crate::wire::{Record, VERSION};

/// A call, word that the caller is ready, and a goodbye.
const MAX_RECORDS: u8 = 3;

pub(crate) struct Lifeline {
    socket: Private<Socket>,
    incoming: Box<Record>,
    filled: usize,
    records: u8,
    /// A call that waits for the connection to be made.
    unsent: Option<Box<Record>>,
}

impl Lifeline {
    /// `patience` is how long the peer's kernel may be silent. It answers for a process that is busy.
    pub(crate) fn new(socket: Socket, patience: Duration) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        let pause = (patience / 4).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        socket.set_tcp_user_timeout(Some(patience))?;
        Ok(Self {
            socket: Private::new(socket),
            incoming: Box::new(Record::zeroed()),
            filled: 0,
            records: 0,
            unsent: None,
        })
    }

    pub(crate) fn towards(peer: SocketAddr, patience: Duration) -> io::Result<Self> {
        Self::new(Socket::new(Domain::for_address(peer), Type::STREAM, None)?, patience)
    }

    pub(crate) fn dial(&mut self, peer: SocketAddr, call: Record) -> io::Result<()> {
        self.unsent = Some(Box::new(call));
        match self.socket.connect(&peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => Err(cause),
            _ => self.send_call(),
        }
    }

    fn send_call(&mut self) -> io::Result<()> {
        match self.unsent.as_deref().map(|call| self.send(call)) {
            Some(Err(cause)) if cause.kind() == ErrorKind::WouldBlock => Ok(()),
            Some(Err(cause)) => Err(cause),
            _ => {
                self.unsent = None;
                Ok(())
            }
        }
    }

    /// All that an end ever sends fits the smallest socket buffer.
    pub(crate) fn send(&self, record: &Record) -> io::Result<()> {
        let sent = self.socket.send_with_flags(bytemuck::bytes_of(record), libc::MSG_NOSIGNAL)?;
        if sent == size_of::<Record>() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
    }

    /// The next record, if all of it has come.
    pub(crate) fn receive(&mut self) -> io::Result<Option<Record>> {
        self.send_call()?;
        while self.filled < size_of::<Record>() {
            match self.socket.read(&mut bytemuck::bytes_of_mut(&mut *self.incoming)[self.filled..])
            {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) if self.incoming.version != VERSION || self.records == MAX_RECORDS => {
                    return Err(ErrorKind::InvalidData.into());
                }
                Ok(len) => self.filled += len,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
        (self.filled, self.records) = (0, self.records + 1);
        Ok(Some(*self.incoming))
    }

    /// The peer sees this even if a forked child holds the descriptor too.
    pub(crate) fn hang_up(self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
