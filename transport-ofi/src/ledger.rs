//! Counts a link's frames in each direction. They may arrive in any order, and numbers wrap.
//!
//! Providers buffer without limit whatever finds no receive, so the sender keeps to a window.

use std::collections::VecDeque;

use weftlink_transport::Token;

const WINDOW_FRAMES: usize = u128::BITS as usize;
const WINDOW_BYTES: usize = 1 << 20;
/// A receipt is asked for this often in each window.
const RECEIPTS_PER_WINDOW: usize = 4;

struct Unconfirmed {
    len: usize,
    /// Taken when its send completes.
    token: Option<Token>,
}

pub(crate) struct Outgoing {
    /// The number of the first in `frames`.
    confirmed: u32,
    frames: VecDeque<Unconfirmed>,
    bytes: usize,
    /// What has been sent since a receipt was last asked for or all had been confirmed.
    unasked_frames: usize,
    unasked_bytes: usize,
}

impl Outgoing {
    pub(crate) fn new() -> Self {
        let frames = VecDeque::with_capacity(WINDOW_FRAMES);
        Self { confirmed: 0, frames, bytes: 0, unasked_frames: 0, unasked_bytes: 0 }
    }

    /// The number of the next frame.
    pub(crate) fn next(&self) -> u32 {
        self.confirmed.wrapping_add(self.frames.len() as u32)
    }

    pub(crate) fn unconfirmed_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_full(&self) -> bool {
        self.frames.len() == WINDOW_FRAMES || self.bytes >= WINDOW_BYTES
    }

    /// Whether the window could do without confirmations for now.
    pub(crate) fn is_nearly_empty(&self) -> bool {
        self.frames.len() < WINDOW_FRAMES / RECEIPTS_PER_WINDOW / 2
    }

    /// Whether a frame has gone out for which no receipt will come.
    pub(crate) fn has_unasked(&self) -> bool {
        self.unasked_frames > 0
    }

    /// Whether the next frame should ask for a receipt, to keep the window open.
    pub(crate) fn is_receipt_due(&self) -> bool {
        self.unasked_frames >= WINDOW_FRAMES / RECEIPTS_PER_WINDOW
            || self.unasked_bytes >= WINDOW_BYTES / RECEIPTS_PER_WINDOW
    }

    pub(crate) fn record(&mut self, len: usize, token: Option<Token>) {
        self.frames.push_back(Unconfirmed { len, token });
        self.bytes += len;
        self.unasked_frames += 1;
        self.unasked_bytes += len;
    }

    pub(crate) fn mark_asked(&mut self) {
        (self.unasked_frames, self.unasked_bytes) = (0, 0);
    }

    pub(crate) fn take_token(&mut self, sequence: u32) -> Option<Token> {
        self.frames.get_mut(sequence.wrapping_sub(self.confirmed) as usize)?.token.take()
    }

    /// Forgets the frames below `received`, and gives their tokens. An old count changes nothing.
    pub(crate) fn confirm(&mut self, received: u32, mut complete: impl FnMut(Token)) {
        let count = received.wrapping_sub(self.confirmed) as usize;
        if count == 0 || count > self.frames.len() {
            return;
        }
        self.confirmed = received;
        for frame in self.frames.drain(..count) {
            self.bytes -= frame.len;
            frame.token.into_iter().for_each(&mut complete);
        }
        self.unasked_frames = self.unasked_frames.min(self.frames.len());
        self.unasked_bytes = self.unasked_bytes.min(self.bytes);
    }

    pub(crate) fn take_all_tokens(&mut self) -> impl Iterator<Item = Token> {
        self.frames.iter_mut().filter_map(|frame| frame.token.take())
    }
}

#[derive(Default)]
pub(crate) struct Incoming {
    /// All frames below this number have arrived.
    received: u32,
    /// Bit `n` is the frame `received + n`.
    early: u128,
    /// What the peer was last told.
    reported: u32,
    /// Bit `n` says that the peer wants to hear of the frame `received + n`.
    awaited: u128,
    is_receipt_owed: bool,
}

impl Incoming {
    pub(crate) fn received(&self) -> u32 {
        self.received
    }

    /// Returns false for a repeat, or a frame outside the window.
    #[inline]
    pub(crate) fn record(&mut self, sequence: u32) -> bool {
        if sequence == self.received && self.early | self.awaited == 0 {
            self.received = sequence.wrapping_add(1);
            return true;
        }
        let Some(bit) = self.bit(sequence).filter(|bit| self.early & bit == 0) else {
            return false;
        };
        self.early |= bit;
        while self.early & 1 == 1 {
            self.is_receipt_owed |= self.awaited & 1 == 1;
            (self.early, self.awaited) = (self.early >> 1, self.awaited >> 1);
            self.received = self.received.wrapping_add(1);
        }
        true
    }

    /// The peer wants to hear when all frames up to this one have arrived.
    pub(crate) fn request_receipt(&mut self, sequence: u32) {
        match self.bit(sequence) {
            Some(bit) => self.awaited |= bit,
            None => self.is_receipt_owed |= self.reported != self.received,
        }
    }

    fn bit(&self, sequence: u32) -> Option<u128> {
        1u128.checked_shl(sequence.wrapping_sub(self.received))
    }

    pub(crate) fn is_receipt_owed(&self) -> bool {
        self.is_receipt_owed
    }

    /// Any frame to the peer serves as a receipt.
    pub(crate) fn mark_reported(&mut self) {
        (self.reported, self.is_receipt_owed) = (self.received, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_waits_for_overtaken_frames_across_the_wrap() {
        let start = u32::MAX - 1;
        let mut incoming = Incoming { received: start, reported: start, ..Incoming::default() };
        assert!(incoming.record(0));
        incoming.request_receipt(0);
        assert!(incoming.record(start) && !incoming.is_receipt_owed());
        assert!(!incoming.record(0) && !incoming.record(start), "a repeat was taken");
        assert!(!incoming.record(WINDOW_FRAMES as u32), "a frame beyond the window was taken");
        assert!(incoming.record(u32::MAX) && incoming.is_receipt_owed());
        assert_eq!(incoming.received(), 1);
    }

    #[test]
    fn each_token_completes_once_and_false_counts_are_ignored() {
        let mut outgoing = Outgoing { confirmed: u32::MAX, ..Outgoing::new() };
        (0..4).for_each(|token| outgoing.record(10, Some(Token(token))));
        assert_eq!(outgoing.take_token(0), Some(Token(1)));
        let mut completed = Vec::new();
        for received in [4, 2, 1, u32::MAX] {
            outgoing.confirm(received, |token| completed.push(token.0));
        }
        assert_eq!(completed, [0, 2]);
        assert_eq!((outgoing.unconfirmed_bytes(), outgoing.take_token(1)), (10, None));
        assert!(outgoing.take_all_tokens().eq([Token(3)]));
    }
}
