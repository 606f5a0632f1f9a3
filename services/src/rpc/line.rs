//! Sends and receives the messages of one connection, in order.

use std::collections::VecDeque;

use weftlink_engine::{Connection, Endpoint, Error, Outcome, RawBuffer, Result, Ticket};

use super::wire::Header;

const MOST_SPARE: usize = 64;
const LARGEST_SPARE: usize = 64 << 10;

/// Buffers for arriving messages, so that a warm line allocates nothing.
#[derive(Default)]
pub(super) struct Spare(Vec<Vec<u8>>);

impl Spare {
    #[inline(always)]
    pub(super) fn keep(&mut self, bytes: Vec<u8>) {
        if (1..=LARGEST_SPARE).contains(&bytes.capacity()) && self.0.len() < MOST_SPARE {
            self.0.push(bytes);
        }
    }
}

pub(super) type Message = (Header, Vec<u8>);

pub(super) struct Line {
    pub(super) connection: Connection,
    unsent: VecDeque<(Ticket, Vec<u8>)>,
    unsent_bytes: usize,
    /// A message that did not come whole. Later ones wait behind it.
    arriving: Option<(Ticket, Message)>,
    /// A message has been lost, so the lack of a reply proves nothing.
    pub(super) has_gap: bool,
}

impl Line {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection,
            unsent: VecDeque::new(),
            unsent_bytes: 0,
            arriving: None,
            has_gap: false,
        }
    }

    #[inline(always)]
    pub(super) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.arriving.is_none()
    }

    #[inline(always)]
    pub(super) fn is_receiving(&self) -> bool {
        self.arriving.is_some()
    }

    /// The memory that is held for messages which the other end has yet to take.
    #[inline(always)]
    pub(super) fn backlog(&self) -> usize {
        const OVERHEAD: usize = 256;
        self.unsent_bytes + self.unsent.len() * OVERHEAD
    }

    /// Fails once the other end has hung up or is gone. Its messages may still wait.
    #[inline(always)]
    pub(super) fn check(&self, endpoint: &Endpoint) -> Result<()> {
        endpoint.check_can_send(self.connection)?;
        endpoint.check_peer(self.connection.peer())
    }

    /// # Safety
    /// The data stays valid and unchanged until the ticket has been taken or cancelled.
    #[inline(always)]
    pub(super) unsafe fn post(
        &self,
        endpoint: &mut Endpoint,
        header: Header,
        data: RawBuffer,
        may_batch: bool,
    ) -> Result<Ticket> {
        endpoint.check_can_send(self.connection)?;
        let (tag, stamp) = header.encode();
        let mut envelope = self.connection.envelope(tag);
        envelope.stamp = stamp;
        // SAFETY: the caller's promise.
        unsafe { endpoint.post_send_from(self.connection.peer(), envelope, data, may_batch) }
    }

    /// Takes the bytes if they cannot leave at once. A message is lost only with the connection,
    /// which [`check`](Self::check) reports, or for lack of memory, and its call then times out.
    #[inline(always)]
    pub(super) fn send(&mut self, endpoint: &mut Endpoint, header: Header, bytes: &mut Vec<u8>) {
        // SAFETY: the bytes are kept, unchanged, until the ticket is taken or detached with them.
        let posted = unsafe { self.post(endpoint, header, RawBuffer::host(&**bytes), false) };
        self.has_gap |= posted.is_err();
        if let Some(ticket) = posted.ok().filter(|&ticket| ticket != Ticket::DONE) {
            self.unsent_bytes += bytes.capacity();
            self.unsent.push_back((ticket, std::mem::take(bytes)));
        }
    }

    /// Frees the messages that have gone.
    #[inline(always)]
    pub(super) fn flush(&mut self, endpoint: &mut Endpoint) {
        while let Some(outcome) = self.unsent.front().and_then(|it| endpoint.take(it.0)) {
            self.has_gap |= outcome.is_err();
            self.unsent_bytes -= self.unsent.pop_front().map_or(0, |(_, bytes)| bytes.capacity());
        }
    }

    /// The next message, which stays where it is. One that makes no sense has no header.
    #[inline(always)]
    pub(super) fn peek(&self, endpoint: &mut Endpoint) -> Option<(Option<Header>, Outcome)> {
        if self.arriving.is_some() || !endpoint.has_waiting() {
            return None;
        }
        let found = endpoint.peek(self.connection)?;
        Some((Header::decode(found.tag, found.stamp), found))
    }

    /// Receives what `peek` has found. After `None`, it comes from [`finish`](Self::finish).
    #[inline(always)]
    pub(super) fn receive(
        &mut self,
        endpoint: &mut Endpoint,
        (header, len): (Header, usize),
        spare: &mut Spare,
    ) -> Result<Option<Message>> {
        let mut bytes = if len == 0 { Vec::new() } else { spare.0.pop().unwrap_or_default() };
        if endpoint.take_whole(self.connection, &mut bytes) {
            return Ok(Some((header, bytes)));
        }
        self.start_receiving(endpoint, (header, len), bytes)
    }

    #[inline(never)]
    fn start_receiving(
        &mut self,
        endpoint: &mut Endpoint,
        (header, len): (Header, usize),
        mut bytes: Vec<u8>,
    ) -> Result<Option<Message>> {
        let selector = self.connection.selector(None);
        bytes.clear();
        bytes.try_reserve_exact(len).map_err(|_| Error::out_of_memory("receive a message"))?;
        bytes.resize(len, 0);
        // SAFETY: the bytes are kept, unused, until the ticket is taken or detached with them.
        let ticket =
            unsafe { endpoint.post_receive_into(selector, RawBuffer::host(&raw mut *bytes)) }?;
        self.arriving = Some((ticket, (header, bytes)));
        Ok(self.finish(endpoint))
    }

    /// Gives a long message once it is whole. One that its sender has withdrawn is dropped.
    #[inline(always)]
    pub(super) fn finish(&mut self, endpoint: &mut Endpoint) -> Option<Message> {
        let outcome = endpoint.take(self.arriving.as_ref()?.0)?;
        self.has_gap |= outcome.is_err();
        self.arriving.take().filter(|_| outcome.is_ok()).map(|(_, message)| message)
    }

    pub(super) fn hang_up(self, endpoint: &mut Endpoint) {
        endpoint.hang_up(self.connection);
        let arriving = self.arriving.map(|(ticket, (_, bytes))| (ticket, bytes));
        for (ticket, bytes) in self.unsent.into_iter().chain(arriving) {
            endpoint.detach(ticket, Some(Box::new(bytes)));
        }
    }
}
