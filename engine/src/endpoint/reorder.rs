//! Puts messages back in the order in which they were sent.

use std::collections::BTreeMap;

use super::Fault;
use crate::wire::Header;

/// How much may overtake one message.
const MAX_EARLY_BYTES: usize = 64 << 20;
const BYTES_PER_ENTRY: usize = 128;

#[derive(Default)]
pub(super) struct Reorder {
    next: u32,
    early: BTreeMap<u32, (Header, Vec<u8>)>,
    early_bytes: usize,
}

impl Reorder {
    /// If this message is the next one, counts it as delivered.
    #[inline(always)]
    pub(super) fn admit(&mut self, header: &Header) -> bool {
        let is_next = header.sequence == self.next;
        self.next = self.next.wrapping_add(is_next.into());
        is_next
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.early_bytes == 0
    }

    pub(super) fn early_bytes(&self) -> usize {
        self.early_bytes
    }

    /// The sequence number of the next message to deliver.
    pub(super) fn next(&self) -> u32 {
        self.next
    }

    /// Whether a message has been delivered, or is being kept.
    pub(super) fn has_seen(&self, header: &Header) -> bool {
        (header.sequence.wrapping_sub(self.next) as i32) < 0
            || self.early.contains_key(&header.sequence)
    }

    /// Keeps a copy of a message until [`pop`](Self::pop) comes to it.
    pub(super) fn keep(
        &mut self,
        header: Header,
        payload: &[u8],
        ordered: bool,
    ) -> Result<(), Fault> {
        self.early_bytes += BYTES_PER_ENTRY + payload.len();
        let distance = header.sequence.wrapping_sub(self.next);
        let allowed = if ordered { 0 } else { MAX_EARLY_BYTES / BYTES_PER_ENTRY };
        if distance as usize > allowed
            || self.early_bytes > MAX_EARLY_BYTES
            || self.early.insert(header.sequence, (header, payload.to_vec())).is_some()
        {
            return Err(Fault::Protocol("a message is out of sequence"));
        }
        Ok(())
    }

    pub(super) fn pop(&mut self) -> Option<(Header, Vec<u8>)> {
        let message = self.early.remove(&self.next)?;
        self.next = self.next.wrapping_add(1);
        self.early_bytes -= BYTES_PER_ENTRY + message.1.len();
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbered(sequence: u32) -> Header {
        Header { sequence, ..Header::default() }
    }

    #[test]
    fn any_shuffle_comes_out_in_order_across_the_wrap() {
        let sent: Vec<u32> = (0..200).map(|step| (u32::MAX - 99).wrapping_add(step)).collect();
        for seed in 0..50 {
            let mut arriving = sent.clone();
            fastrand::Rng::with_seed(seed).shuffle(&mut arriving);
            let (mut reorder, mut delivered) =
                (Reorder { next: sent[0], ..Reorder::default() }, Vec::new());
            for sequence in arriving {
                if reorder.admit(&numbered(sequence)) {
                    delivered.push(sequence);
                } else {
                    reorder.keep(numbered(sequence), &[1], false).unwrap();
                }
                delivered.extend(
                    std::iter::from_fn(|| reorder.pop()).map(|(header, _)| header.sequence),
                );
            }
            assert_eq!(delivered, sent);
            assert!(reorder.is_empty());
        }
    }

    #[test]
    fn repeats_old_messages_and_floods_are_refused() {
        let fresh = || Reorder { next: 10, ..Reorder::default() };
        assert!(fresh().keep(numbered(9), &[], false).is_err());
        assert!(fresh().keep(numbered(11), &[], true).is_err());
        let mut reorder = fresh();
        reorder.keep(numbered(11), &[], false).unwrap();
        assert!(reorder.keep(numbered(11), &[], false).is_err());
        let (mut reorder, megabyte) = (fresh(), vec![0; 1 << 20]);
        assert_eq!(
            (11..).take_while(|&n| reorder.keep(numbered(n), &megabyte, false).is_ok()).count(),
            63
        );
    }
}
