//! What a link has received and not yet used.

use std::ops::Range;

use crate::wire::FRAME_BYTES;

/// The size that every link starts with.
const SMALLEST: usize = 8 << 10;
/// How much is read without knowing what it is. That may have to be copied again: to the front of
/// the buffer, or to the region that it is written to.
const LOOKAHEAD: usize = (64 << 10) + SMALLEST;

pub(crate) struct Inbox {
    buffer: Vec<u8>,
    unread: Range<usize>,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        Self { buffer: vec![0; SMALLEST], unread: 0..0 }
    }

    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }

    /// Uses up bytes, and says where they stay until the next call of [`room`](Self::room).
    #[inline]
    pub(crate) fn consume(&mut self, len: usize) -> Range<usize> {
        let start = self.unread.start;
        self.unread.start += len;
        start..self.unread.start
    }

    #[inline]
    pub(crate) fn consumed(&self, place: Range<usize>) -> &[u8] {
        &self.buffer[place]
    }

    /// Where to receive next, given that the unread bytes start a frame of `frame_len` bytes.
    #[inline]
    pub(crate) fn room(&mut self, frame_len: usize) -> &mut [u8] {
        let was_filled = self.unread.end == self.buffer.len();
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        // With the start of the next frame in hand, the read after this one can be exact too.
        let needed = frame_len + FRAME_BYTES;
        if needed > self.buffer.len() {
            self.grow(needed.next_multiple_of(SMALLEST));
        } else if was_filled && self.buffer.len() < LOOKAHEAD {
            self.grow(LOOKAHEAD.min(2 * self.buffer.len()));
        }
        let end = needed.max(LOOKAHEAD).min(self.buffer.len());
        &mut self.buffer[self.unread.end..end]
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.buffer.reserve_exact(len - self.buffer.len());
        self.buffer.resize(len, 0);
    }

    /// Records that the first `len` bytes of the [`room`](Self::room) were filled.
    #[inline]
    pub(crate) fn received(&mut self, len: usize) {
        self.unread.end += len;
    }
}
