//! A TCP socket of the program's, which any number of descriptors may name.

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};

use smallvec::SmallVec;

use crate::channel::Channel;
use crate::epoll::Registration;
use crate::meeting::Search;
use crate::own::Own;
use crate::report::{Carried, Reason};
use crate::sharing::Share;

pub(crate) struct Socket {
    pub(crate) descriptors: SmallVec<[RawFd; 2]>,
    /// Keeps it open after the program has closed it, until it has returned to TCP.
    pub(crate) lingering: Option<Own>,
    /// Whether this end has sent the first SYN.
    pub(crate) is_caller: bool,
    /// It was made before this process was forked.
    pub(crate) is_inherited: bool,
    /// This end's address and the other's.
    pub(crate) ends: Option<[SocketAddr; 2]>,

    /// Why it is on TCP.
    pub(crate) reason: Reason,
    /// It never moves to the fast path again.
    pub(crate) stays_on_tcp: bool,
    pub(crate) search: Option<Search>,
    pub(crate) channel: Option<Channel>,
    pub(crate) carried: Carried,
    pub(crate) share: Option<Share>,

    pub(crate) registrations: SmallVec<[Registration; 1]>,
    /// Its registrations are in the library, and not in the kernel's epoll sets.
    pub(crate) is_adopted: bool,
    /// The threads that sleep for it.
    pub(crate) sleepers: SmallVec<[usize; 2]>,
}

impl Socket {
    pub(crate) fn new(fd: RawFd, is_caller: bool) -> Self {
        Self {
            descriptors: SmallVec::from_slice(&[fd]),
            lingering: None,
            is_caller,
            is_inherited: false,
            ends: None,
            reason: Reason::Brief,
            stays_on_tcp: false,
            search: None,
            channel: None,
            carried: Carried::default(),
            share: None,
            registrations: SmallVec::new(),
            is_adopted: false,
            sleepers: SmallVec::new(),
        }
    }

    /// A descriptor of it, unless it is closed.
    pub(crate) fn fd(&self) -> Option<RawFd> {
        self.descriptors.first().copied().or(self.lingering.as_ref().map(|own| own.as_raw_fd()))
    }

    /// The first reason is the one that is reported.
    pub(crate) fn stay_on_tcp(&mut self, reason: Reason) {
        if !std::mem::replace(&mut self.stays_on_tcp, true) {
            self.reason = reason;
        }
    }
}
