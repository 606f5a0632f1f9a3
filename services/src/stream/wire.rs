//! What the two ends of a stream say. A header is an engine message's tag and stamp.

/// That of these messages, and of the datagrams by which sockets meet.
pub(super) const VERSION: u8 = 1;
/// The most bytes in one message.
pub(super) const LONGEST_CHUNK: usize = 32 << 10;
/// The engine's context for every stream of an endpoint.
pub(super) const CONTEXT: u32 = 1;

const KIND_SHIFT: u32 = 56;
const INDEX_BITS: u32 = 24;
pub(super) const MOST_STREAMS: usize = 1 << INDEX_BITS;

/// What one end calls a stream: its place in a table, and a serial number that tells it from
/// those that had the place before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamId(u64);

impl StreamId {
    pub(super) fn new(index: usize, serial: u32) -> Self {
        Self(u64::from(serial) << INDEX_BITS | index as u64)
    }

    /// Reads what [`bits`](Self::bits) gave.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits & ((1 << KIND_SHIFT) - 1))
    }

    /// Its bits, to send.
    pub fn bits(self) -> u64 {
        self.0
    }

    pub(super) fn index(self) -> usize {
        self.0 as usize % MOST_STREAMS
    }
}

bitflags::bitflags! {
    /// What an end says once in a stream's life, in order with its bytes.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Signals: u8 {
        /// It has written its last byte.
        const FINISH = 1;
        /// It reads no more, but can still take back what it has sent.
        const CLOSE = 1 << 1;
        /// It says and hears no more.
        const GONE = 1 << 2;
        /// It writes no more here, because the conversation goes on elsewhere.
        const LEAVE = 1 << 3;
        /// It has handed back all the bytes that it had not read.
        const RETURNED = 1 << 4;
        /// It has passed on the bytes that were handed back, as far as there was room.
        const SETTLED = 1 << 5;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Header {
    /// What the sender calls the stream.
    Open(StreamId),
    /// The offset up to which the sender has room.
    Credit(u64),
    /// The offset of the payload.
    Data(u64),
    /// The payload is bytes that the sender had not read.
    Return,
    Signal(Signals),
    /// The payload means nothing. It waits for room in the place of bytes that found none.
    Padding,
}

impl Header {
    #[inline]
    pub(super) fn encode(self, to: StreamId) -> (u64, u64) {
        let (kind, stamp): (u64, _) = match self {
            Self::Open(id) => (1, id.0),
            Self::Credit(limit) => (2, limit),
            Self::Data(offset) => (3, offset),
            Self::Return => (4, 0),
            Self::Signal(signals) => (5, signals.bits().into()),
            Self::Padding => (6, 0),
        };
        (kind << KIND_SHIFT | to.0, stamp)
    }

    #[inline]
    pub(super) fn decode(tag: u64, stamp: u64) -> Option<(Self, StreamId)> {
        let header = match tag >> KIND_SHIFT {
            1 => Self::Open(StreamId::from_bits(stamp)),
            2 => Self::Credit(stamp),
            3 => Self::Data(stamp),
            4 => Self::Return,
            5 => Self::Signal(Signals::from_bits(stamp.try_into().ok()?)?),
            6 => Self::Padding,
            _ => return None,
        };
        Some((header, StreamId::from_bits(tag)))
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    use super::*;

    pub(crate) fn seeds() -> Vec<Vec<u8>> {
        let seed =
            |kind: u64| [(kind << KIND_SHIFT | 7).to_le_bytes(), 3u64.to_le_bytes()].concat();
        (1..=6).map(seed).collect()
    }

    pub(crate) fn header(bytes: &[u8]) -> bool {
        let Ok([tag, stamp]) = bytemuck::try_pod_read_unaligned::<[u64; 2]>(bytes) else {
            return false;
        };
        let Some((header, to)) = Header::decode(tag, stamp) else { return false };
        let (tag, stamp) = header.encode(to);
        assert_eq!(Header::decode(tag, stamp), Some((header, to)));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_has_the_layout_of_its_version() {
        let to = StreamId::new(5, 2);
        assert_eq!(Header::Data(9).encode(to), (0x0300_0000_0200_0005, 9));
        assert_eq!(Header::Signal(Signals::FINISH | Signals::GONE).encode(to).1, 5);
        assert_eq!(Header::decode(0x0500_0000_0200_0005, 64), None);
    }
}
