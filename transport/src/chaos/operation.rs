//! One-sided posts and events as values, so that they can wait in a backlog.

use crate::{
    Access, Atomic, Event, Header, LinkId, Local, Post, RemoteId, Result, Token, Transport,
};

#[derive(Clone, Copy)]
pub(super) enum Verb {
    Read,
    Write { notify: Option<u32> },
    Atomic(Atomic),
}

impl Verb {
    pub(super) fn access(self) -> Access {
        match self {
            Self::Read => Access::READ,
            Self::Write { .. } => Access::WRITE,
            Self::Atomic(_) => Access::ATOMIC,
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) verb: Verb,
    pub(super) local: Local,
    pub(super) remote: RemoteId,
    pub(super) offset: usize,
}

/// A transfer, or with none a flush.
#[derive(Clone, Copy)]
pub(super) struct Operation {
    pub(super) link: LinkId,
    pub(super) transfer: Option<Transfer>,
    pub(super) token: Token,
}

impl Operation {
    pub(super) fn must_precede(&self, later: &Self) -> bool {
        let writes = matches!(self.transfer, Some(Transfer { verb: Verb::Write { .. }, .. }));
        writes && later.transfer.is_none() && self.link == later.link
    }

    /// # Safety
    /// As for the method of the trait that it stands for.
    pub(super) unsafe fn start(&self, transport: &mut dyn Transport) -> Result<Post> {
        let token = self.token;
        let Some(Transfer { verb, local, remote, offset }) = self.transfer else {
            return transport.flush(self.link, token);
        };
        // SAFETY: the caller's promise.
        unsafe {
            match verb {
                Verb::Read => transport.read(local, remote, offset, token),
                Verb::Write { notify } => transport.write(local, remote, offset, notify, token),
                Verb::Atomic(atomic) => transport.atomic(local, remote, offset, atomic, token),
            }
        }
    }
}

/// An event that borrows nothing.
pub(super) enum Held {
    Message { link: LinkId, header: Header, payload: Vec<u8> },
    Other(Event<'static>),
}

impl Held {
    pub(super) fn copy_of(event: Event<'_>) -> Self {
        Self::Other(match event {
            Event::Message { link, header, payload } => {
                // The extra byte misaligns the payload.
                return Self::Message { link, header: *header, payload: [&[0], payload].concat() };
            }
            Event::Completed { token, result } => Event::Completed { token, result },
            Event::Notified { link, value } => Event::Notified { link, value },
            Event::Accepted { link } => Event::Accepted { link },
            Event::Closed { link, cause } => Event::Closed { link, cause },
        })
    }

    /// Lends a message from `store`.
    pub(super) fn into_event(self, store: &mut (Header, Vec<u8>)) -> Event<'_> {
        match self {
            Self::Message { link, header, payload } => {
                *store = (header, payload);
                Event::Message { link, header: &store.0, payload: &store.1[1..] }
            }
            Self::Other(event) => event,
        }
    }

    pub(super) fn link(&self) -> Option<LinkId> {
        match self {
            Self::Message { link, .. }
            | Self::Other(
                Event::Message { link, .. }
                | Event::Notified { link, .. }
                | Event::Accepted { link }
                | Event::Closed { link, .. },
            ) => Some(*link),
            Self::Other(Event::Completed { .. }) => None,
        }
    }

    pub(super) fn must_precede(&self, later: &Self, ordered: bool) -> bool {
        self.link() == later.link()
            && match (self, later) {
                (Self::Other(Event::Accepted { .. }), _) => true,
                (_, Self::Other(Event::Closed { .. })) => true,
                (Self::Message { .. }, Self::Message { .. }) => ordered,
                _ => false,
            }
    }
}
