//! One connection.

mod receive;
mod send;

use std::collections::VecDeque;
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;

use rustix::io::Errno;
use socket2::Socket;
use weftlink_transport::fork::Private;
use weftlink_transport::{Error, ErrorKind, Event, Token};

use crate::inbox::Inbox;
use crate::outbox::Outbox;
use crate::socket;
use crate::wire::{FRAME_BYTES, Preamble, Role};

/// Events that lend nothing, waiting for a poll.
pub(crate) type Events = VecDeque<Event<'static>>;

/// What a link received.
pub(crate) enum Arrival {
    /// The frame's place in the inbox.
    Message(Range<usize>),
    Notification(u32),
}

/// How sure it is that all posts have reached the peer's kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Unknown,
    Hurried,
    Acknowledged,
}

pub(crate) struct Link {
    pub(crate) socket: Private<Socket>,
    /// Unlike its id, this is never used again.
    pub(crate) serial: u64,
    pub(crate) peer: SocketAddr,
    connected: bool,
    /// Why nothing more can be sent. What the peer sent before is still received.
    broken: Option<Error>,

    outbox: Outbox,
    /// The posts that complete when the outbox is empty.
    unsent_posts: Vec<Token>,
    /// The flushes that await their answer, oldest first.
    flushes: VecDeque<Token>,
    wrote_since_flush: bool,
    delivery: Delivery,
    answered_busy: bool,

    inbox: Inbox,
    awaited_preamble: Option<Preamble>,
    /// The length of the incomplete frame that the inbox starts with, as far as is known.
    awaited_len: usize,
    landing: Option<receive::Landing>,
    refused_write: bool,
    /// For each of the peer's unanswered flushes, whether to report a refused write.
    owed_answers: Vec<bool>,
}

impl Link {
    /// `instance` is from the address of the listening end.
    pub(crate) fn new(
        socket: Socket,
        peer: SocketAddr,
        role: Role,
        instance: u64,
        serial: u64,
    ) -> Self {
        Self {
            socket: Private::new(socket),
            serial,
            peer,
            connected: role == Role::Listener,
            broken: None,
            outbox: Outbox::new(&role.preamble(instance)),
            unsent_posts: Vec::new(),
            flushes: VecDeque::new(),
            wrote_since_flush: false,
            delivery: Delivery::Acknowledged,
            answered_busy: false,
            inbox: Inbox::new(),
            awaited_preamble: Some(role.opposite().preamble(instance)),
            awaited_len: FRAME_BYTES,
            landing: None,
            refused_write: false,
            owed_answers: Vec::new(),
        }
    }

    /// Stops sending and fails the pending posts. Receiving soon finds the end of the stream.
    #[cold]
    pub(crate) fn stop(&mut self, cause: &Error, events: &mut Events) {
        // Closing would not tell the peer if a forked child holds the socket too. This fails only
        // if the connection is gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
        self.outbox.discard();
        self.owed_answers.clear();
        for token in self.unsent_posts.drain(..).chain(self.flushes.drain(..)) {
            events.push_back(Event::Completed { token, result: Err(cause.clone()) });
        }
        self.broken.get_or_insert_with(|| cause.clone());
    }

    /// The error for a failed call on the socket, or for the end of the stream.
    #[cold]
    fn failure(&self, errno: Option<Errno>) -> Error {
        let peer = self.peer;
        match (&self.broken, errno) {
            (Some(cause), _) => cause.clone(),
            // Only a connection that was made can be reset.
            (None, Some(errno))
                if !self.connected && !matches!(errno, Errno::PIPE | Errno::CONNRESET) =>
            {
                socket::unreachable(peer, errno)
            }
            (None, Some(errno)) => {
                Error::new(ErrorKind::Closed, format_args!("lost the link to {peer}: {errno}"))
            }
            (None, None) => Error::new(ErrorKind::Closed, format_args!("{peer} closed the link")),
        }
    }
}
