//! Sends and receives a connection's frames.

use std::collections::VecDeque;

use weftlink_engine::{Connection, Endpoint, Error, PeerName, RawBuffer, Result, Ticket};

use crate::kv::wire::{FRAME_TAG, Frame, Key, MAX_FRAME_BYTES};

/// A peer that has this many frames coming is asking without listening.
const MOST_UNSENT: usize = 1 << 16;

pub(super) struct Line {
    connection: Connection,
    name: PeerName,
    unsent: VecDeque<(Ticket, Vec<u8>)>,
    arriving: Option<(Ticket, Vec<u8>)>,
}

impl Line {
    pub(super) fn new(connection: Connection, name: PeerName) -> Self {
        Self { connection, name, unsent: VecDeque::new(), arriving: None }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.has_told_all() && self.arriving.is_none()
    }

    pub(super) fn has_told_all(&self) -> bool {
        self.unsent.is_empty()
    }

    /// A frame is lost only with the connection, which [`hear`](Self::hear) reports once it has
    /// given all that came before, or else for lack of memory, and its transfer then times out.
    pub(super) fn tell(&mut self, endpoint: &mut Endpoint, key: Key, frame: &Frame) {
        let (bytes, connection) = (frame.encode(key), self.connection);
        let posted = endpoint.check_can_send(connection).and_then(|()| {
            let envelope = connection.envelope(FRAME_TAG);
            // SAFETY: the bytes are kept, unchanged, until the ticket is taken or detached with them.
            unsafe { endpoint.post_send(connection.peer(), envelope, &raw const *bytes, false) }
        });
        self.unsent.extend(posted.ok().filter(|&it| it != Ticket::DONE).map(|it| (it, bytes)));
    }

    /// Frees the frames that have gone.
    pub(super) fn flush(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        while self.unsent.pop_front_if(|(ticket, _)| endpoint.take(*ticket).is_some()).is_some() {}
        if self.unsent.len() > MOST_UNSENT {
            return Err(Error::peer_lost(self.name, "it has stopped reading what it is sent"));
        }
        Ok(())
    }

    /// The next frame, with its key at this end. An error ends the connection.
    pub(super) fn hear(&mut self, endpoint: &mut Endpoint) -> Result<Option<(Key, Frame)>> {
        if self.arriving.is_none() {
            self.arriving = self.post_receive(endpoint)?;
        }
        let taken = self.arriving.as_ref().and_then(|(ticket, _)| endpoint.take(*ticket));
        let Some(taken) = taken else { return Ok(None) };
        let bytes = self.arriving.take().map(|(_, bytes)| bytes).unwrap_or_default();
        taken?;
        let (key, frame) = Frame::decode(&bytes).map_err(|it| Error::peer_lost(self.name, it))?;
        Ok(Some((key.at_other_end(), frame)))
    }

    fn post_receive(&self, endpoint: &mut Endpoint) -> Result<Option<(Ticket, Vec<u8>)>> {
        let selector = self.connection.selector(Some(FRAME_TAG));
        endpoint.check_can_receive(self.connection, Some(FRAME_TAG))?;
        let Some(waiting) = endpoint.probe(selector)? else { return Ok(None) };
        if waiting.len > MAX_FRAME_BYTES {
            let cause = format!("it sent a frame of {} bytes", waiting.len);
            return Err(Error::peer_lost(self.name, cause));
        }
        let mut bytes = vec![0; waiting.len];
        // SAFETY: the bytes are kept, unused, until the ticket is taken or detached with them.
        let ticket =
            unsafe { endpoint.post_receive_into(selector, RawBuffer::host(&raw mut *bytes)) }?;
        Ok(Some((ticket, bytes)))
    }

    pub(super) fn hang_up(&mut self, endpoint: &mut Endpoint) {
        endpoint.hang_up(self.connection);
        for (ticket, bytes) in self.unsent.drain(..).chain(self.arriving.take()) {
            endpoint.detach(ticket, Some(Box::new(bytes)));
        }
    }
}
