//! What an agent tells its program.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use weftlink_engine::{Error, Result};

use super::{Peer, lock};

/// With this many unread, transfers that would notify are refused, and peers come and go unreported.
pub(super) const MOST_UNREAD: usize = 1 << 16;

/// Which way a transfer goes, as the end that started it sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From that end.
    Push,
    /// To that end.
    Pull,
}

/// Something that an [`Agent`](super::Agent)'s peers have done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A peer has connected with the agent's ticket.
    Connected(Peer),
    /// A peer's transfer has ended.
    Notified(Notification),
    /// A connection has ended, whoever made it. So have all its transfers, and no later event names
    /// the peer.
    #[non_exhaustive]
    Disconnected {
        /// The peer.
        peer: Peer,
        /// Why.
        cause: Error,
    },
}

/// The end of a transfer that a peer has started. It touches its pages here no more.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Notification {
    /// Who started it.
    pub peer: Peer,
    /// What the peer gave to [`Pages::notify`](super::Pages::notify).
    pub tag: u64,
    /// The name of the pool here.
    pub pool: String,
    /// Whether the peer pushed or pulled.
    pub direction: Direction,
    /// Whether every page has reached its destination.
    pub result: Result<()>,
}

#[derive(Default)]
pub(super) struct Events {
    unread: Mutex<VecDeque<Event>>,
    arrived: Condvar,
}

impl Events {
    pub(super) fn is_full(&self) -> bool {
        lock(&self.unread).len() >= MOST_UNREAD
    }

    pub(super) fn add(&self, event: Event) {
        if matches!(event, Event::Notified(_)) || !self.is_full() {
            lock(&self.unread).push_back(event);
            self.arrived.notify_one();
        }
    }

    pub(super) fn next(&self, timeout: Duration) -> Option<Event> {
        let waited =
            self.arrived.wait_timeout_while(lock(&self.unread), timeout, |it| it.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.pop_front()
    }
}
