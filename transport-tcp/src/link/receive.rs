//! The receiving half of a link. Any error from here ends the link.

use std::ops::Range;

use rustix::io::Errno;
use weftlink_transport::{Error, ErrorKind, Event, Header, Result};

use super::{Arrival, Events, Link};
use crate::regions::{Cursor, Regions};
use crate::socket::{self, Span};
use crate::wire::{self, FRAME_BYTES, Frame, MAX_FLUSHES, PREAMBLE_BYTES};

/// A peer's write whose bytes are still coming.
pub(super) struct Landing {
    /// Where they go, unless the write was refused.
    cursor: Option<Cursor>,
    missing: u64,
    notify: Option<u32>,
}

impl Landing {
    /// The part of the region that is still to fill. It is empty once the region is deregistered.
    fn target(&mut self, regions: &Regions) -> Span {
        self.cursor.take_if(|cursor| !regions.holds(cursor));
        self.cursor.map_or(Span::EMPTY, |cursor| cursor.rest)
    }

    fn advance(&mut self, len: usize) {
        self.missing -= len as u64;
        if let Some(cursor) = &mut self.cursor {
            cursor.rest = cursor.rest.skip(len);
        }
    }
}

impl Link {
    /// Reads the socket once, and says whether anything came. Call it only after
    /// [`next_arrival`](Self::next_arrival) has found nothing.
    #[inline]
    pub(crate) fn receive(&mut self, regions: &Regions) -> Result<bool> {
        let target = self.landing.as_mut().map_or(Span::EMPTY, |landing| landing.target(regions));
        let mut room = self.inbox.room(self.awaited_len);
        if target.len > 0 {
            // Another write is likely to follow, whose bytes should bypass the inbox too.
            room = &mut room[..FRAME_BYTES];
        }
        // SAFETY: `target` is part of a region that is registered for writing.
        match unsafe { socket::receive(&self.socket, target, room) } {
            Err(Errno::AGAIN) => Ok(false),
            Ok(0) => Err(self.failure(None)),
            Err(errno) => Err(self.failure(Some(errno))),
            Ok(len) => {
                if let Some(landing) = &mut self.landing {
                    landing.advance(len.min(target.len));
                }
                self.inbox.received(len.saturating_sub(target.len));
                Ok(true)
            }
        }
    }

    /// Works through the inbox up to the next message or notification.
    #[inline]
    pub(crate) fn next_arrival(
        &mut self,
        regions: &Regions,
        events: &mut Events,
    ) -> Result<Option<Arrival>> {
        self.parse(regions, events).map_err(|cause| {
            Error::new(cause.kind(), format_args!("ended the link to {}: {cause}", self.peer))
        })
    }

    /// The header and payload of an [`Arrival::Message`].
    #[inline]
    pub(crate) fn message(&self, place: Range<usize>) -> (&Header, &[u8]) {
        let frame = self.inbox.consumed(place).split_first_chunk::<FRAME_BYTES>();
        let ([_, _, _, _, header @ ..], payload) = frame.expect("a message starts with its frame");
        (header, payload)
    }

    #[inline]
    fn parse(&mut self, regions: &Regions, events: &mut Events) -> Result<Option<Arrival>> {
        if let Some(expected) = &self.awaited_preamble {
            let Some(received) = self.inbox.unread().first_chunk() else { return Ok(None) };
            wire::check_preamble(received, expected)?;
            self.inbox.consume(PREAMBLE_BYTES);
            self.awaited_preamble = None;
        }
        self.awaited_len = FRAME_BYTES;
        loop {
            if let Some(value) = self.land(regions) {
                return Ok(Some(Arrival::Notification(value)));
            }
            // An unfinished landing has emptied the inbox.
            let unread = self.inbox.unread();
            let Some(frame) = unread.first_chunk() else { return Ok(None) };
            match Frame::decode(frame)? {
                Frame::Message { len, .. } if unread.len() < FRAME_BYTES + len => {
                    self.awaited_len = FRAME_BYTES + len;
                    return Ok(None);
                }
                Frame::Message { len, .. } => {
                    return Ok(Some(Arrival::Message(self.inbox.consume(FRAME_BYTES + len))));
                }
                Frame::Write(write) => {
                    let cursor = regions.admit(&write, self.serial);
                    self.landing =
                        Some(Landing { cursor, missing: write.len, notify: write.notify });
                }
                Frame::Flush => self.answer_flush(events)?,
                Frame::Flushed { refused } => self.complete_flush(refused, events)?,
                // If the option is refused, the acknowledgement merely comes later.
                Frame::Hurry => drop(self.socket.set_tcp_quickack(true)),
            }
            self.inbox.consume(FRAME_BYTES);
        }
    }

    /// Moves the bytes of a write that were read along with its frame. If that was the last of
    /// them, it returns the value to notify.
    #[inline]
    fn land(&mut self, regions: &Regions) -> Option<u32> {
        let landing = self.landing.as_mut()?;
        let unread = self.inbox.unread();
        let len = landing.missing.min(unread.len() as u64) as usize;
        let target = landing.target(regions);
        // SAFETY: `target` is part of a region that is registered for writing, which the inbox
        // is not.
        unsafe { target.address.copy_from_nonoverlapping(unread.as_ptr(), len.min(target.len)) };
        landing.advance(len);
        self.inbox.consume(len);
        let landed = self.landing.take_if(|landing| landing.missing == 0)?;
        self.refused_write |= landed.cursor.is_none();
        landed.cursor.and(landed.notify)
    }

    fn answer_flush(&mut self, events: &mut Events) -> Result<()> {
        if self.owed_answers.len() == MAX_FLUSHES {
            return Err(wire::violation(format_args!("it has over {MAX_FLUSHES} flushes pending")));
        }
        if self.broken.is_none() {
            self.owed_answers.push(std::mem::take(&mut self.refused_write));
            self.transmit(events);
        }
        Ok(())
    }

    fn complete_flush(&mut self, refused: bool, events: &mut Events) -> Result<()> {
        let Some(token) = self.flushes.pop_front() else {
            // The flushes of a broken link have failed already.
            return match self.broken {
                Some(_) => Ok(()),
                None => Err(wire::violation("it answered a flush that was never sent")),
            };
        };
        let result = if refused {
            let cause = format_args!("{} refused a write: its key is wrong or revoked", self.peer);
            Err(Error::new(ErrorKind::Access, cause))
        } else {
            Ok(())
        };
        events.push_back(Event::Completed { token, result });
        Ok(())
    }
}
