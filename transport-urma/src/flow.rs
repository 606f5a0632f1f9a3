//! A link's sequence numbers and credit.
//!
//! A frame is sent only if a buffer awaits it. Otherwise one peer that had stopped polling would
//! block a jetty that serves many, and UMDK does not promise to retry for ever either.

/// The most frames that a link has on their way, in one direction.
pub(crate) const MAX_WINDOW: u32 = 32;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Arrival {
    New,
    /// Its first sending had seemed to fail.
    Repeated,
    WithoutCredit,
}

#[derive(Default)]
pub(crate) struct Flow {
    /// The next frame's number.
    pub(crate) sent: u32,
    /// The peer's latest credit.
    regained: u32,
    pub(crate) peer_window: u32,

    pub(crate) window: u32,
    /// Every frame before this one has arrived.
    pub(crate) awaited: u32,
    /// A bit for each frame from there on that has arrived early.
    early: u64,
    /// How many buffers have been given back.
    freed: u32,
    /// Our latest credit.
    reported: u32,
    is_closed: bool,
}

#[inline]
pub(crate) fn is_before(one: u32, other: u32) -> bool {
    (one.wrapping_sub(other) as i32) < 0
}

impl Flow {
    pub(crate) fn new(window: u32) -> Self {
        Self { window, ..Self::default() }
    }

    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        self.sent.wrapping_sub(self.regained) < self.peer_window
    }

    /// Returns whether that is news, for credit can be overtaken.
    #[inline]
    pub(crate) fn regain(&mut self, credit: u32) -> bool {
        let is_news = is_before(self.regained, credit) && !is_before(self.sent, credit);
        if is_news {
            self.regained = credit;
        }
        is_news
    }

    #[inline]
    pub(crate) fn admit(&mut self, sequence: u32) -> Arrival {
        if is_before(sequence, self.awaited) {
            return Arrival::Repeated;
        }
        if sequence.wrapping_sub(self.reported) >= self.window || self.is_closed {
            return Arrival::WithoutCredit;
        }
        let bit = 1 << sequence.wrapping_sub(self.awaited);
        if self.early & bit != 0 {
            return Arrival::Repeated;
        }
        let run = (self.early | bit).trailing_ones();
        (self.early, self.awaited) = ((self.early | bit) >> run, self.awaited.wrapping_add(run));
        Arrival::New
    }

    /// Admits nothing more.
    pub(crate) fn close(&mut self) {
        self.is_closed = true;
    }

    /// The buffer of an admitted frame has been given back.
    #[inline]
    pub(crate) fn free(&mut self) {
        self.freed = self.freed.wrapping_add(1);
    }

    /// It stops at a gap, so that no frame is overtaken by more than the window.
    #[inline]
    pub(crate) fn credit(&self) -> u32 {
        if is_before(self.freed, self.awaited) { self.freed } else { self.awaited }
    }

    #[inline]
    pub(crate) fn note_reported(&mut self) {
        self.reported = self.credit();
    }

    /// Whether to spend a frame on credit alone. So at most two such frames await a peer's poll.
    #[inline]
    pub(crate) fn owes_credit(&self) -> bool {
        2 * self.credit().wrapping_sub(self.reported) >= self.window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(start: u32, window: u32) -> Flow {
        let (sent, regained, awaited, freed, reported) = (start, start, start, start, start);
        Flow { sent, regained, peer_window: window, awaited, freed, reported, ..Flow::new(window) }
    }

    #[test]
    fn shuffled_and_repeated_frames_arrive_once_within_the_window_across_the_wrap() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (start, window) = (u32::MAX - 100, random.u32(2..=MAX_WINDOW));
            let (mut sender, mut receiver) = (at(start, window), at(start, window));
            let (mut frames, mut credits, mut seen, mut held) = (vec![], vec![], vec![], 0);
            for _ in 0..5000 {
                match random.u8(..5) {
                    0 if sender.can_send() => {
                        frames.push(sender.sent);
                        sender.sent = sender.sent.wrapping_add(1);
                    }
                    1 if !frames.is_empty() => {
                        let index = random.usize(..frames.len());
                        let frame =
                            if random.u8(..4) == 0 { frames[index] } else { frames.remove(index) };
                        let expected =
                            if seen.contains(&frame) { Arrival::Repeated } else { Arrival::New };
                        assert_eq!(receiver.admit(frame), expected);
                        if expected == Arrival::New {
                            seen.push(frame);
                            held += 1;
                        }
                        assert!(held <= window);
                    }
                    2 if held > 0 => {
                        receiver.free();
                        held -= 1;
                    }
                    3 if receiver.owes_credit() => {
                        credits.push(receiver.credit());
                        receiver.note_reported();
                    }
                    4 if !credits.is_empty() => {
                        sender.regain(credits.remove(random.usize(..credits.len())));
                    }
                    _ => {}
                }
            }
            assert!(seen.len() > 150, "seed {seed} stalled after {} frames", seen.len());
        }
    }

    #[test]
    fn a_peer_cannot_take_or_give_more_credit_than_there_is() {
        let mut flow = at(7, 4);
        assert_eq!(flow.admit(11), Arrival::WithoutCredit);
        assert_eq!(flow.admit(7 + (1 << 30)), Arrival::WithoutCredit);
        assert_eq!(flow.admit(10), Arrival::New);
        flow.sent = 11;
        assert!(!flow.regain(12) && !flow.can_send());
    }
}
