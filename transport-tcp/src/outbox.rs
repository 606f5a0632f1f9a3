//! What a link has accepted and the kernel has not.

use rustix::io::Errno;
use socket2::Socket;

use crate::socket::{self, Span};

/// Copied bytes, and after them perhaps a span of the caller's.
pub(crate) struct Outbox {
    copied: Vec<u8>,
    /// How many of `copied` have gone.
    sent: usize,
    borrowed: Span,
    blocked: bool,
    /// The kernel may be keeping a short segment back, for more to follow.
    corked: bool,
}

impl Outbox {
    /// It counts as blocked until `first` has gone, which shows that the connection is made.
    pub(crate) fn new(first: &[u8]) -> Self {
        Self {
            copied: first.to_vec(),
            sent: 0,
            borrowed: Span::EMPTY,
            blocked: true,
            corked: false,
        }
    }

    /// Whether the kernel refused part of it. Nothing may be added then.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.blocked
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.copied.len() - self.sent + self.borrowed.len
    }

    /// Whether everything is on its way.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.len() == 0 && !self.corked
    }

    #[inline]
    pub(crate) fn append(&mut self, bytes: &[u8]) {
        debug_assert!(!self.blocked);
        self.copied.extend_from_slice(bytes);
    }

    /// Adds bytes without copying them. [`transmit`](Self::transmit) must come next.
    ///
    /// # Safety
    /// They must stay valid for reads until the outbox is empty or dropped, or until
    /// [`stop_borrowing`](Self::stop_borrowing).
    pub(crate) unsafe fn borrow(&mut self, bytes: Span) {
        debug_assert!(!self.blocked);
        self.borrowed = bytes;
    }

    /// Copies what is left of the borrowed bytes.
    pub(crate) fn stop_borrowing(&mut self) {
        let Span { address, len } = std::mem::replace(&mut self.borrowed, Span::EMPTY);
        if len > 0 {
            // SAFETY: promised by the caller of `borrow`.
            self.copied.extend_from_slice(unsafe { std::slice::from_raw_parts(address, len) });
        }
    }

    /// Offers everything to the kernel, in one call. With `more`, it sends only full segments.
    #[inline]
    pub(crate) fn transmit(&mut self, socket: &Socket, more: bool) -> Result<(), Errno> {
        if self.len() == 0 {
            // Setting this option again sends what was kept back. So does a timer, if it is refused.
            let _ = socket.set_tcp_nodelay(true);
            self.corked = false;
            return Ok(());
        }
        let unsent = &self.copied[self.sent..];
        // SAFETY: promised by the caller of `borrow`.
        let taken = unsafe { socket::send(socket, unsent, self.borrowed, more) }?;
        self.corked = more;
        if let Some(of_borrowed) = taken.checked_sub(unsent.len()) {
            self.copied.clear();
            self.sent = 0;
            self.borrowed = self.borrowed.skip(of_borrowed);
        } else {
            self.sent += taken;
        }
        self.blocked = self.len() > 0;
        Ok(())
    }

    pub(crate) fn discard(&mut self) {
        *self = Self {
            copied: Vec::new(),
            sent: 0,
            borrowed: Span::EMPTY,
            blocked: false,
            corked: false,
        };
    }
}
