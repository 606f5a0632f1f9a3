//! The sending half of a link.

use std::io::IoSlice;

use weftlink_transport::{Event, Header, Post, Result, SendOptions, Token};

use super::{Delivery, Events, Link};
use crate::socket::{self, Span};
use crate::wire::{FRAME_BYTES, Frame, MAX_FLUSHES, Write};

/// Copying this much behind its frame is no slower than a vectored send.
const MAX_COPIED: usize = 8 << 10;
/// The largest payload that is held back for `more`. Copying it is cheaper than a system call.
const MAX_HELD_PAYLOAD: usize = 16 << 10;
/// The most that is held back: just under the kernel's largest segment.
const MAX_HELD: usize = 60 << 10;
/// The most messages in one vectored send.
const MAX_GATHERED: usize = 32;

impl Link {
    /// Whether it waits for the kernel to take bytes.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.outbox.is_blocked()
    }

    /// Whether it holds back messages that are not on their way.
    #[inline]
    pub(crate) fn is_holding(&self) -> bool {
        !self.is_blocked() && !self.outbox.is_settled()
    }

    /// Whether room has come for a post that was busy. It says so once.
    #[inline]
    pub(crate) fn take_new_room(&mut self) -> bool {
        !self.is_blocked() && std::mem::take(&mut self.answered_busy)
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
        events: &mut Events,
    ) -> Result<Post> {
        if !self.begin(Frame::Message { header, len: payload.len() })? {
            return Ok(Post::Busy);
        }
        let hold = options.more
            && payload.len() <= MAX_HELD_PAYLOAD
            && self.outbox.len() + payload.len() <= MAX_HELD;
        if hold {
            self.outbox.append(payload);
        } else if payload.len() <= MAX_COPIED {
            self.outbox.append(payload);
            self.transmit(events);
        } else {
            // SAFETY: the borrow ends before this returns.
            unsafe { self.outbox.borrow(Span::of(payload)) };
            self.transmit_or_cork(options.more && payload.len() > MAX_HELD_PAYLOAD, events);
            self.outbox.stop_borrowing();
        }
        self.finish(options.token)
    }

    /// Offers them to the kernel in one call, without a copy. The first that it does not take whole
    /// is the last to be accepted.
    pub(crate) fn send_several(
        &mut self,
        messages: &[(Header, &[u8])],
        events: &mut Events,
    ) -> Result<usize> {
        if self.is_holding() && !messages.is_empty() {
            self.transmit(events);
        }
        self.check_unbroken()?;
        if self.is_blocked() || messages.is_empty() {
            self.answered_busy |= !messages.is_empty();
            return Ok(0);
        }
        let messages = &messages[..messages.len().min(MAX_GATHERED)];
        let (mut frames, mut parts) =
            ([[0; FRAME_BYTES]; MAX_GATHERED], [IoSlice::new(&[]); 2 * MAX_GATHERED]);
        let pairs = parts.as_chunks_mut::<2>().0;
        for (((header, payload), frame), pair) in messages.iter().zip(&mut frames).zip(pairs) {
            frame.copy_from_slice(&Frame::Message { header, len: payload.len() }.encode());
            *pair = [IoSlice::new(frame), IoSlice::new(payload)];
        }
        let mut unsent = &mut parts[..2 * messages.len()];
        self.delivery = Delivery::Unknown;
        match socket::send_parts(&self.socket, unsent) {
            Ok(taken) => IoSlice::advance_slices(&mut unsent, taken),
            Err(errno) => self.stop(&self.failure(Some(errno)), events),
        }
        self.check_unbroken()?;
        let refused = unsent.len().saturating_sub(1) / 2;
        unsent[..unsent.len() - 2 * refused].iter().for_each(|part| self.outbox.append(part));
        self.transmit(events);
        Ok(messages.len() - refused)
    }

    /// # Safety
    /// `source` must be valid for reads until the post has ended or the link is dropped.
    pub(crate) unsafe fn write(
        &mut self,
        write: Write,
        source: Span,
        token: Token,
        events: &mut Events,
    ) -> Result<Post> {
        if !self.begin(Frame::Write(write))? {
            return Ok(Post::Busy);
        }
        self.wrote_since_flush = true;
        // SAFETY: the post ends only when the outbox is empty.
        unsafe { self.outbox.borrow(source) };
        self.transmit(events);
        self.finish(Some(token))
    }

    pub(crate) fn flush(&mut self, token: Token, events: &mut Events) -> Result<Post> {
        self.check_unbroken()?;
        if !self.wrote_since_flush && self.flushes.is_empty() {
            return Ok(Post::Done);
        }
        if self.flushes.len() == MAX_FLUSHES || !self.begin(Frame::Flush)? {
            return Ok(Post::Busy);
        }
        self.wrote_since_flush = false;
        self.transmit(events);
        self.check_unbroken()?;
        self.flushes.push_back(token);
        Ok(Post::Pending)
    }

    /// Closing a socket that has unread input resets the connection, and loses whatever the
    /// peer's kernel has not acknowledged.
    pub(crate) fn is_drained(&mut self, events: &mut Events) -> bool {
        if self.broken.is_some() || self.delivery == Delivery::Acknowledged {
            return true;
        }
        if self.outbox.len() == 0 && matches!(socket::unacknowledged(&self.socket), Ok(0) | Err(_))
        {
            self.delivery = Delivery::Acknowledged;
            return true;
        }
        // A peer with nothing to send would delay its acknowledgement by 40 ms.
        if self.delivery == Delivery::Unknown && !self.is_blocked() {
            self.delivery = Delivery::Hurried;
            self.outbox.append(&Frame::Hurry.encode());
            self.transmit(events);
        }
        false
    }

    /// Offers the outbox to the kernel, and after it the answers to the peer's flushes.
    #[inline]
    pub(crate) fn transmit(&mut self, events: &mut Events) {
        self.transmit_or_cork(false, events);
    }

    #[inline]
    fn transmit_or_cork(&mut self, more: bool, events: &mut Events) {
        loop {
            if !self.outbox.is_settled()
                && let Err(errno) = self.outbox.transmit(&self.socket, more)
            {
                return self.stop(&self.failure(Some(errno)), events);
            }
            if !self.outbox.is_settled() {
                return;
            }
            self.connected = true;
            for token in self.unsent_posts.drain(..) {
                events.push_back(Event::Completed { token, result: Ok(()) });
            }
            if self.owed_answers.is_empty() {
                return;
            }
            for refused in self.owed_answers.drain(..) {
                self.outbox.append(&Frame::Flushed { refused }.encode());
            }
        }
    }

    /// Starts a post with its frame, if there is room.
    #[inline]
    fn begin(&mut self, frame: Frame<'_>) -> Result<bool> {
        self.check_unbroken()?;
        if self.is_blocked() {
            self.answered_busy = true;
            return Ok(false);
        }
        self.outbox.append(&frame.encode());
        self.delivery = Delivery::Unknown;
        Ok(true)
    }

    #[inline]
    fn finish(&mut self, token: Option<Token>) -> Result<Post> {
        self.check_unbroken()?;
        match token {
            Some(token) if !self.outbox.is_settled() => {
                self.unsent_posts.push(token);
                Ok(Post::Pending)
            }
            _ => Ok(Post::Done),
        }
    }

    #[inline]
    fn check_unbroken(&self) -> Result<()> {
        self.broken.clone().map_or(Ok(()), Err)
    }
}
