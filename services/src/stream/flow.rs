//! One end of one stream: its offsets, its credit, and what each end has said.
//!
//! Offsets count from the start of a conversation, which may have begun elsewhere. Credit counts
//! those earlier bytes too, so all that a reader has yet to read fits its window.

use weftlink_engine::{Error, PeerId};

use super::inbox::{Inbox, Spare};
use super::wire::{Header, Signals, StreamId};

/// Credit is given in steps of this share of the window.
const STEPS_PER_WINDOW: u64 = 4;
const LONG_MESSAGE: usize = 4 << 10;
/// So many bytes in long messages are a bulk transfer.
const BULK: usize = 1 << 20;

/// How many bytes have lately passed in long messages.
#[derive(Default)]
pub(super) struct Streak(usize);

impl Streak {
    /// One short message, such as the end of a long write, does not end it.
    #[inline]
    pub(super) fn count(&mut self, len: usize) {
        self.0 = if len < LONG_MESSAGE { self.0 / 2 } else { (self.0 + len).min(4 * BULK) };
    }

    #[inline]
    pub(super) fn is_bulk(&self) -> bool {
        self.0 >= BULK
    }
}

/// What a [`Mux`](super::Mux) knows of a stream.
pub struct Flow {
    pub(super) id: StreamId,
    /// The peer, and what it calls the stream.
    pub(super) other_end: Option<(PeerId, StreamId)>,
    /// What the mux's user knows it by.
    pub owner: u64,
    /// The other end has answered.
    pub is_linked: bool,
    /// What the other end has written outlives it.
    pub is_on_shared_memory: bool,
    /// What this end has said.
    pub said: Signals,
    /// What the other end has said.
    pub heard: Signals,
    /// Why nothing more can be heard.
    pub loss: Option<Error>,

    window: u64,
    pub(super) inbox: Inbox,
    /// The offset of the next byte to be read.
    pub(super) read: u64,
    /// The offsets of the first byte that came, and of the next to come.
    arrivals: Option<(u64, u64)>,
    granted: Option<u64>,
    pub(super) arriving: Streak,

    /// The offset of the next byte to be written.
    pub(super) written: u64,
    /// How many bytes have been sent, and not handed back.
    pub sent: u64,
    pub(super) limit: Option<u64>,
    /// The most credit that it has had, which is at most the other end's window.
    most_credit: u64,
    pub(super) leaving: Streak,
    /// It has been found without room since it last had some.
    pub(super) is_stalled: bool,
    pub(super) waits_for_line: bool,
    /// The bytes that the other end has handed back.
    pub returned: Vec<u8>,
}

impl Flow {
    pub(super) fn new(id: StreamId, owner: u64, window: usize) -> Self {
        Self {
            id,
            other_end: None,
            owner,
            is_linked: false,
            is_on_shared_memory: false,
            said: Signals::empty(),
            heard: Signals::empty(),
            loss: None,
            window: window as u64,
            inbox: Inbox::default(),
            read: 0,
            arrivals: None,
            granted: None,
            arriving: Streak::default(),
            written: 0,
            sent: 0,
            limit: None,
            most_credit: 0,
            leaving: Streak::default(),
            is_stalled: false,
            waits_for_line: false,
            returned: Vec::new(),
        }
    }

    /// The other end's endpoint, once that is known.
    pub fn peer(&self) -> Option<PeerId> {
        self.other_end.map(|(peer, _)| peer)
    }

    /// Whether the two ends no longer talk. The bytes that have arrived can still be read.
    #[inline]
    pub fn is_severed(&self) -> bool {
        (self.said | self.heard).contains(Signals::GONE) || self.loss.is_some()
    }

    /// Whether the other end has been allowed to send.
    #[inline]
    pub fn is_reading(&self) -> bool {
        self.granted.is_some()
    }

    /// Whether this end has.
    #[inline]
    pub fn may_write(&self) -> bool {
        self.limit.is_some()
    }

    /// How many bytes have to be read elsewhere before those here. It is known once one has come.
    #[inline]
    pub fn left_elsewhere(&self) -> Option<u64> {
        self.arrivals.map(|(first, _)| first.saturating_sub(self.read))
    }

    /// How many bytes have arrived and have not been read.
    #[inline]
    pub fn unread(&self) -> usize {
        self.inbox.len()
    }

    /// Copies as many of those bytes as fit, and leaves them unread.
    ///
    /// # Safety
    /// The buffer is valid for writes.
    #[inline]
    pub unsafe fn peek(&self, buffer: *mut [u8]) -> usize {
        let mut done = 0;
        for slice in self.inbox.slices() {
            let count = slice.len().min(buffer.len() - done);
            // SAFETY: the caller's promise, and `count` fits both.
            unsafe { buffer.cast::<u8>().add(done).copy_from(slice.as_ptr(), count) };
            done += count;
            if done == buffer.len() {
                break;
            }
        }
        done
    }

    #[inline]
    pub(super) fn credit(&self) -> u64 {
        self.limit.unwrap_or(0).saturating_sub(self.written)
    }

    /// An other end that has read everything always gives this much.
    #[inline]
    pub(super) fn has_ample_credit(&self) -> bool {
        self.credit() >= self.most_credit / STEPS_PER_WINDOW
    }

    /// Says that `offset` bytes have been written elsewhere.
    pub fn start_writing(&mut self, offset: u64) {
        (self.written, self.most_credit) = (offset, 0);
        self.most_credit = self.credit();
    }

    /// The next limit for the other end, if it is worth a message.
    #[inline]
    pub(super) fn grant(&mut self) -> Option<u64> {
        let limit = self.read + self.window;
        let is_due = self.granted.is_none_or(|old| limit - old >= self.window / STEPS_PER_WINDOW);
        is_due.then(|| *self.granted.insert(limit))
    }

    /// Checks and counts bytes that have come.
    #[inline]
    pub(super) fn admit(&mut self, offset: u64, len: usize) -> Result<(), &'static str> {
        let (first, next) = self.arrivals.unwrap_or((offset, offset.max(self.read)));
        if offset != next || self.heard.intersects(Signals::FINISH | Signals::LEAVE) {
            return Err("it sent bytes out of order");
        }
        let end = offset.checked_add(len as u64).filter(|&end| Some(end) <= self.granted);
        self.arrivals = Some((first, end.ok_or("it sent beyond its credit")?));
        self.arriving.count(len);
        Ok(())
    }

    #[inline]
    pub(super) fn hear(
        &mut self,
        header: Header,
        bytes: Vec<u8>,
        spare: &mut Spare,
    ) -> Result<(), &'static str> {
        match header {
            Header::Data(offset) => {
                self.admit(offset, bytes.len())?;
                self.inbox.push(bytes, spare);
                return Ok(());
            }
            Header::Open(_) => self.is_linked = true,
            Header::Credit(limit) => {
                self.limit = self.limit.max(Some(limit));
                self.most_credit = self.most_credit.max(self.credit());
            }
            Header::Signal(signals) => self.heard |= signals,
            Header::Return => {
                let left = self.sent.checked_sub(bytes.len() as u64);
                let left = left.filter(|_| self.said.contains(Signals::LEAVE));
                self.sent = left.ok_or("it handed back what it was not sent")?;
                self.returned.extend(&bytes);
            }
            Header::Padding => {}
        }
        spare.keep(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading_from(offset: u64) -> Flow {
        let mut flow = Flow::new(StreamId::new(0, 0), 0, 100);
        flow.read = offset;
        assert_eq!(flow.grant(), Some(offset + 100));
        flow
    }

    #[test]
    fn credit_covers_the_bytes_that_went_elsewhere_and_comes_in_steps() {
        let mut flow = reading_from(10);
        assert_eq!(flow.admit(40, 70), Ok(()));
        assert_eq!(flow.left_elsewhere(), Some(30));
        flow.read = 34;
        assert_eq!(flow.grant(), None);
        flow.read = 35;
        assert_eq!(flow.grant(), Some(135));
    }

    #[test]
    fn what_no_correct_peer_sends_is_refused() {
        assert!(Flow::new(StreamId::new(0, 0), 0, 100).admit(0, 1).is_err());
        for (offset, len) in [(9, 1), (10, 101), (u64::MAX, 2)] {
            assert!(reading_from(10).admit(offset, len).is_err(), "{offset} and {len}");
        }
        let mut flow = reading_from(0);
        flow.admit(0, 5).unwrap();
        assert!(flow.admit(6, 1).is_err());
        assert!(flow.hear(Header::Return, vec![1], &mut Spare::default()).is_err());
        flow.heard = Signals::FINISH;
        assert!(flow.admit(5, 1).is_err());
    }
}
