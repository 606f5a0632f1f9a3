//! Copies of the messages that the peer has not acknowledged, in the order of their numbers.

use std::collections::VecDeque;

use weftlink_transport::Header;

use crate::endpoint::Fault;
use crate::endpoint::pump::Busy;

/// The most weight that may be unacknowledged: 160 µs of a 400 Gb/s link, or 4,096 messages.
const WINDOW: usize = 8 << 20;
/// The receiver acknowledges after this much.
pub(super) const ACKNOWLEDGE_EVERY: usize = WINDOW / 32;
/// What an idle peer may keep allocated.
const IDLE_BYTES: usize = 16 << 10;

/// What a message with this much payload counts for.
pub(super) fn weight(len: usize) -> usize {
    len.saturating_add(2048)
}

struct Sent {
    header: Header,
    len: u32,
    /// `None` once its rail has failed.
    rail: Option<u8>,
}

pub(super) struct Unacknowledged {
    /// The sequence number of the first of the `messages`.
    first: u32,
    messages: VecDeque<Sent>,
    /// Their payloads, end to end, unless failover is off.
    bytes: Option<VecDeque<u8>>,
    weight: usize,
    /// How many have no rail.
    stranded: usize,
}

impl Unacknowledged {
    pub(super) fn new(keeps_payloads: bool) -> Self {
        let bytes = keeps_payloads.then(VecDeque::new);
        Self { first: 0, messages: VecDeque::new(), bytes, weight: 0, stranded: 0 }
    }

    pub(super) fn has_room(&self) -> bool {
        self.weight < WINDOW
    }

    /// The sequence number of the oldest.
    pub(super) fn oldest(&self) -> Option<u32> {
        (!self.messages.is_empty()).then_some(self.first)
    }

    pub(super) fn has_any_on(&self, rail: usize) -> bool {
        self.messages.iter().any(|sent| sent.rail == Some(rail as u8))
    }

    pub(super) fn count_on(&self, rail: usize) -> usize {
        self.messages.iter().filter(|sent| sent.rail == Some(rail as u8)).count()
    }

    pub(super) fn rail_of_last(&self) -> Option<usize> {
        self.messages.back()?.rail.map(usize::from)
    }

    pub(super) fn has_any_to_repeat(&self) -> bool {
        self.stranded > 0
    }

    pub(super) fn push(&mut self, rail: usize, (header, payload): (&Header, &[u8])) {
        let (len, rail) = (payload.len() as u32, Some(rail as u8));
        self.messages.push_back(Sent { header: *header, len, rail });
        self.bytes.iter_mut().for_each(|bytes| bytes.extend(payload));
        self.weight += weight(payload.len());
    }

    /// Forgets the messages before this sequence number. Acknowledgements overtake each other.
    pub(super) fn acknowledge(&mut self, next: u32) -> Result<(), Fault> {
        let Ok(count) = usize::try_from(next.wrapping_sub(self.first) as i32) else {
            return Ok(());
        };
        if count > self.messages.len() {
            return Err(Fault::Protocol("it acknowledged what was not sent"));
        }
        let mut freed = 0;
        for Sent { len, rail, .. } in self.messages.drain(..count) {
            freed += len as usize;
            self.weight -= weight(len as usize);
            self.stranded -= usize::from(rail.is_none());
        }
        self.bytes.iter_mut().for_each(|bytes| drop(bytes.drain(..freed)));
        self.first = next;
        Ok(())
    }

    /// Marks all that went on a rail to be repeated.
    pub(super) fn strand(&mut self, rail: usize) {
        for sent in self.messages.iter_mut().filter(|sent| sent.rail == Some(rail as u8)) {
            sent.rail = None;
            self.stranded += 1;
        }
    }

    /// The oldest message that has no rail, with its place. Without payloads none can ever go.
    pub(super) fn next_to_repeat(&self) -> Result<Option<(usize, Header, Vec<u8>)>, Busy> {
        let mut start = 0;
        for (index, sent) in self.messages.iter().enumerate().filter(|_| self.stranded > 0) {
            let end = start + sent.len as usize;
            if sent.rail.is_none() {
                let payload = self.bytes.as_ref().ok_or(Busy)?.range(start..end).copied().collect();
                return Ok(Some((index, sent.header, payload)));
            }
            start = end;
        }
        Ok(None)
    }

    pub(super) fn move_to(&mut self, index: usize, rail: usize) {
        self.messages[index].rail = Some(rail as u8);
        self.stranded -= 1;
    }

    /// Gives back the room that a long transfer took.
    pub(super) fn shrink(&mut self) {
        self.bytes.iter_mut().for_each(|bytes| bytes.shrink_to(IDLE_BYTES));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn repeats(sent: &mut Unacknowledged, rail: usize) -> Vec<(u8, Vec<u8>)> {
        let repeat = || {
            let (index, header, payload) = sent.next_to_repeat().ok()??;
            sent.move_to(index, rail);
            Some((header[0], payload))
        };
        std::iter::from_fn(repeat).collect()
    }

    #[test]
    fn only_what_a_failed_rail_had_unacknowledged_is_repeated() {
        let mut sent = Unacknowledged { first: u32::MAX - 1, ..Unacknowledged::new(true) };
        for number in 0..6u8 {
            sent.push(usize::from(number % 2), (&[number; _], &vec![number; number.into()]));
        }
        sent.acknowledge(0).unwrap();
        sent.acknowledge(u32::MAX).unwrap();
        sent.strand(1);
        assert_eq!(repeats(&mut sent, 0), [(3, vec![3; 3]), (5, vec![5; 5])]);
        sent.strand(0);
        sent.acknowledge(3).unwrap();
        assert_eq!(repeats(&mut sent, 1), [(5, vec![5; 5])]);
        assert!(sent.acknowledge(5).is_err());
        sent.acknowledge(4).unwrap();
        assert_eq!((sent.oldest(), sent.weight, sent.stranded), (None, 0, 0));
    }
}
