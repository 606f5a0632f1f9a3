//! The messages to and from one peer, which all of its streams share.

use std::collections::VecDeque;

use weftlink_engine::{
    Connection, Endpoint, Envelope, Error, PeerId, RawBuffer, Result, Selector, Ticket,
};

use super::inbox::Spare;
use super::wire::{CONTEXT, Header, LONGEST_CHUNK, StreamId};

/// Off shared memory, streams may write while less than this waits for the link.
const MOST_BACKLOG: usize = 256 << 10;
/// What a waiting message counts for, beside its bytes.
const OVERHEAD: usize = 256;

static PADDING: [u8; LONGEST_CHUNK] = [0; _];

pub(super) type Message = (Header, StreamId, Vec<u8>);

pub(super) struct Line {
    peer: PeerId,
    /// What is in a shared ring outlives its sender. So bytes count as written only once they are
    /// there, and none ever waits in this process.
    pub(super) is_shared_memory: bool,
    /// The most bytes in one message. Shared memory takes this many whole, or not at all.
    pub(super) chunk: usize,
    unsent: VecDeque<(Ticket, Vec<u8>)>,
    backlog: usize,
    /// A message that did not come whole. Later ones wait behind it.
    arriving: Option<(Ticket, Message)>,
    /// Why a message was lost. Nothing is sent after it.
    pub(super) failure: Option<Error>,
    /// The streams that wait for it to have room.
    pub(super) stalled: Vec<StreamId>,
}

impl Line {
    pub(super) fn new(peer: PeerId) -> Self {
        Self {
            peer,
            is_shared_memory: false,
            chunk: LONGEST_CHUNK,
            unsent: VecDeque::new(),
            backlog: 0,
            arriving: None,
            failure: None,
            stalled: Vec::new(),
        }
    }

    /// Looks at the route, which is certain only once the peer has answered.
    pub(super) fn survey(&mut self, endpoint: &Endpoint) {
        if let Ok((backend, _)) = endpoint.route(self.peer) {
            self.is_shared_memory = backend == "shm";
        }
        let whole = endpoint.longest_whole_message(self.peer).filter(|_| self.is_shared_memory);
        self.chunk = whole.unwrap_or(LONGEST_CHUNK).min(LONGEST_CHUNK);
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.unsent.is_empty() && self.arriving.is_none()
    }

    #[inline]
    pub(super) fn is_receiving(&self) -> bool {
        self.arriving.is_some()
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.unsent.is_empty() || !self.is_shared_memory && self.backlog < MOST_BACKLOG
    }

    #[inline]
    pub(super) fn selector(&self, tag: Option<u64>) -> Selector {
        Selector { peer: Some(self.peer), context: CONTEXT, tag }
    }

    /// # Safety
    /// The bytes stay valid and unchanged until the ticket has been taken.
    #[inline]
    pub(super) unsafe fn post(
        &mut self,
        endpoint: &mut Endpoint,
        (header, to): (Header, StreamId),
        bytes: *const [u8],
    ) -> Option<Ticket> {
        if self.failure.is_some() {
            return None;
        }
        let (tag, stamp) = header.encode(to);
        let envelope = Envelope { context: CONTEXT, tag, stamp };
        // SAFETY: the caller's promise.
        let posted = unsafe { endpoint.post_send(self.peer, envelope, bytes, false) };
        posted.map_err(|error| self.failure = Some(error)).ok()
    }

    /// Sends a copy of the bytes, now or when there is room.
    #[inline]
    pub(super) fn send(
        &mut self,
        endpoint: &mut Endpoint,
        head: (Header, StreamId),
        bytes: &[u8],
        spare: &mut Spare,
    ) {
        let mut copy = if bytes.is_empty() { Vec::new() } else { spare.take() };
        copy.extend_from_slice(bytes);
        // SAFETY: the copy is kept, unchanged, until the ticket is taken or detached with it.
        match unsafe { self.post(endpoint, head, &raw const *copy) } {
            None | Some(Ticket::DONE) => spare.keep(copy),
            Some(ticket) => self.hold(ticket, copy),
        }
    }

    /// Leaves the line without room until the link has enough for `len` bytes.
    pub(super) fn pad(&mut self, endpoint: &mut Endpoint, to: StreamId, len: usize) {
        // SAFETY: the bytes are static.
        let posted = unsafe { self.post(endpoint, (Header::Padding, to), &PADDING[..len]) };
        posted.into_iter().for_each(|ticket| self.hold(ticket, Vec::new()));
    }

    fn hold(&mut self, ticket: Ticket, bytes: Vec<u8>) {
        self.backlog += bytes.capacity() + OVERHEAD;
        self.unsent.push_back((ticket, bytes));
    }

    /// Frees the messages that have gone.
    pub(super) fn flush(&mut self, endpoint: &mut Endpoint, spare: &mut Spare) {
        while let Some(outcome) = self.unsent.front().and_then(|it| endpoint.take(it.0))
            && let Some((_, bytes)) = self.unsent.pop_front()
        {
            self.failure = self.failure.take().or(outcome.err());
            self.backlog -= bytes.capacity() + OVERHEAD;
            spare.keep(bytes);
        }
    }

    /// The next message, once it is whole.
    ///
    /// # Errors
    /// If it is malformed or is lost, after which none may be taken.
    #[inline]
    pub(super) fn receive(
        &mut self,
        endpoint: &mut Endpoint,
        spare: &mut Spare,
    ) -> Result<Option<Message>> {
        if self.arriving.is_none() {
            let connection = Connection::agreed(self.peer, CONTEXT);
            let Some(found) = endpoint.peek(connection) else { return Ok(None) };
            let (header, to) = Header::decode(found.tag, found.stamp)
                .filter(|_| found.len <= LONGEST_CHUNK)
                .ok_or_else(|| Error::Malformed("a stream's message is malformed".to_owned()))?;
            let mut bytes = if found.len == 0 { Vec::new() } else { spare.take() };
            if endpoint.take_whole(connection, &mut bytes) {
                return Ok(Some((header, to, bytes)));
            }
            bytes.resize(found.len, 0);
            let buffer = RawBuffer::host(&raw mut *bytes);
            // SAFETY: the bytes are kept, unused, until the ticket is taken or detached with them.
            let ticket = unsafe { endpoint.post_receive_into(self.selector(None), buffer) }?;
            self.arriving = Some((ticket, (header, to, bytes)));
        }
        let outcome = self.arriving.as_ref().and_then(|(ticket, _)| endpoint.take(*ticket));
        let Some(outcome) = outcome else { return Ok(None) };
        let message = self.arriving.take().map(|(_, message)| message);
        outcome.map(|_| message)
    }

    /// Leaves its unfinished messages to the endpoint.
    pub(super) fn detach(self, endpoint: &mut Endpoint) {
        let arriving = self.arriving.map(|(ticket, (_, _, bytes))| (ticket, bytes));
        for (ticket, bytes) in self.unsent.into_iter().chain(arriving) {
            endpoint.detach(ticket, Some(Box::new(bytes)));
        }
    }
}
