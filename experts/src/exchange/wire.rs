//! The messages that describe rows. Numbers are little-endian.

use bytemuck::{Pod, Zeroable};

/// Of these messages, of the window's layout, of quantised rows and of the configuration's summary.
/// The ranks compare it when they make their dispatchers.
pub(crate) const VERSION: u32 = 1;

pub(super) mod kind {
    /// The throughput mode's first round. Its `entries` do not follow it.
    pub(in crate::exchange) const COUNTS: u32 = 1;
    /// The rows of a dispatch have been written or sent.
    pub(in crate::exchange) const DISPATCH: u32 = 2;
    /// The same, of a combine.
    pub(in crate::exchange) const COMBINE: u32 = 3;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: u32,
    /// The rows that travel to this receiver.
    pub(crate) tokens: u32,
    pub(crate) entries: u32,
    /// In counts, the most `tokens` that the sender has for any rank. Otherwise the area of its
    /// slot that holds them.
    pub(crate) detail: u32,
    /// The call that made the route.
    pub(crate) route: u64,
    /// How many dispatches and combines the sender has finished reading.
    pub(crate) drained: [u64; 2],
}

/// One choice of one token. Those of a token are adjacent, in the order of the rows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Entry {
    pub(crate) token: u32,
    /// Counted from the receiver's first.
    pub(crate) expert: u32,
    pub(crate) weight: f32,
}

const HEADER_WORDS: usize = size_of::<Header>() / size_of::<u32>();
const ENTRY_WORDS: usize = size_of::<Entry>() / size_of::<u32>();

/// A header, and then whole entries.
pub(crate) struct Notice(pub(super) Vec<u32>);

impl Notice {
    pub(super) fn words(entries: usize) -> usize {
        HEADER_WORDS + entries * ENTRY_WORDS
    }

    pub(crate) fn new(header: Header, entries: &[Entry]) -> Self {
        Self([bytemuck::cast_slice(&[header]), bytemuck::cast_slice(entries)].concat())
    }

    /// The message that fills the first `bytes` of a buffer, if it is well formed.
    pub(super) fn parse(mut words: Vec<u32>, bytes: usize) -> Option<Self> {
        let entry_bytes = bytes.checked_sub(size_of::<Header>())?;
        words.truncate(bytes / size_of::<u32>());
        entry_bytes.is_multiple_of(size_of::<Entry>()).then_some(Self(words))
    }

    pub(super) fn header(&self) -> Header {
        bytemuck::pod_read_unaligned(bytemuck::cast_slice(&self.0[..HEADER_WORDS]))
    }

    pub(crate) fn tokens(&self) -> usize {
        self.header().tokens as usize
    }

    pub(crate) fn entries(&self) -> &[Entry] {
        bytemuck::cast_slice(&self.0[HEADER_WORDS..])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_header_and_whole_entries_are_a_notice() {
        for bytes in 0..=4 * Notice::words(3) {
            let entries = Notice::parse(vec![7; Notice::words(3)], bytes)
                .map(|notice| (notice.tokens(), notice.entries().len()));
            let expected = [40, 52, 64, 76].iter().position(|&whole| whole == bytes);
            assert_eq!(entries, expected.map(|entries| (7, entries)));
        }
    }
}
