//! The records on a link's lifeline.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use socket2::Socket;

use crate::wire::{Record, VERSION};

/// A call, word that the caller is ready, and a goodbye.
const MAX_RECORDS: u8 = 3;

type Line = weftlink_transport::lifeline::Lifeline<{ size_of::<Record>() }>;

pub(crate) struct Lifeline {
    line: Line,
    records: u8,
    /// A call that waits for the connection to be made.
    unsent: Option<Box<Record>>,
}

impl Lifeline {
    pub(crate) fn new(socket: Socket, patience: Duration) -> io::Result<Self> {
        Ok(Self { line: Line::new(socket, patience)?, records: 0, unsent: None })
    }

    pub(crate) fn towards(peer: SocketAddr, patience: Duration) -> io::Result<Self> {
        Ok(Self { line: Line::towards(peer, patience)?, records: 0, unsent: None })
    }

    pub(crate) fn dial(&mut self, peer: SocketAddr, call: Record) -> io::Result<()> {
        self.unsent = Some(Box::new(call));
        self.line.dial(peer)?;
        self.send_call()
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

    pub(crate) fn send(&self, record: &Record) -> io::Result<()> {
        self.line.send(bytemuck::bytes_of(record))
    }

    /// The next record, if all of it has come.
    pub(crate) fn receive(&mut self) -> io::Result<Option<Record>> {
        self.send_call()?;
        let bytes = self.line.receive(|start| start[0] == VERSION && self.records < MAX_RECORDS)?;
        self.records += u8::from(bytes.is_some());
        Ok(bytes.as_deref().map(bytemuck::pod_read_unaligned))
    }

    pub(crate) fn hang_up(self) {
        self.line.hang_up();
    }
}

impl AsFd for Lifeline {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }
}
