//! The messages between a client and a server. A header fits a message's tag and stamp, so an
//! argument is sent from where it lies.
//!
//! A tag has 4 bits of kind, 28 of timeout and 32 of call id.

use super::ErrorKind;

/// What a listener is called. A client of another version is turned away there.
pub(super) const SERVICE: &str = "rpc 1";

/// The low bits of a call's id are its slot in the client's window. The rest tell a slot's calls
/// apart.
pub(super) const SLOT_BITS: u32 = 12;
pub(crate) const LARGEST_WINDOW: usize = 1 << SLOT_BITS;
/// In milliseconds. A longer one is none.
pub(super) const NO_TIMEOUT: u32 = (1 << 28) - 1;
/// The most of an error's text that is sent.
pub(super) const LONGEST_CAUSE: usize = 2048;
/// Two numbers: what a lending call ends with, and the payload of a pull.
pub(super) const PAIR_BYTES: usize = 16;

/// Their places are their numbers on the wire.
const FAILURES: [ErrorKind; 10] = [
    ErrorKind::Failed,
    ErrorKind::UnknownMethod,
    ErrorKind::Invalid,
    ErrorKind::TooLarge,
    ErrorKind::Busy,
    ErrorKind::ShuttingDown,
    ErrorKind::Timeout,
    ErrorKind::Cancelled,
    ErrorKind::Panicked,
    ErrorKind::ConnectionLost,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Summons {
    pub(super) id: u32,
    pub(super) method: u64,
    pub(super) timeout: u32,
    pub(super) is_one_way: bool,
    /// The argument is followed by the lengths of an input and of an output.
    pub(super) lends: bool,
}

/// What a server allows each client.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Terms {
    pub(super) window: u32,
    pub(super) max_message: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Header {
    Call(Summons),
    /// If the call is no longer open, or never arrived, this gets a reply of its own.
    Cancel {
        id: u32,
    },
    /// Frees the call's slot. A failure says whether the handler may have run, and has a text.
    Reply {
        id: u32,
        failure: Option<(ErrorKind, bool)>,
    },
    /// Asks for an offset and a length of the call's input.
    Pull {
        id: u32,
        transfer: u32,
    },
    Pulled {
        transfer: u32,
    },
    Push {
        id: u32,
        offset: u64,
    },
    /// A server's first message.
    Welcome(Terms),
    /// Or this one: another of its threads is to serve the client.
    Redirect {
        port: u16,
    },
    /// Its last: the calls that have had no reply have not run.
    Drained,
}

impl Header {
    /// The tag and the stamp.
    #[inline(always)]
    pub(super) fn encode(self) -> (u64, u64) {
        let tag = |kind: u64, low: u32| kind << 60 | u64::from(low);
        match self {
            Self::Call(Summons { id, method, timeout, is_one_way, lends }) => {
                let kind = u64::from(is_one_way) | u64::from(lends) << 1;
                (tag(kind, id) | u64::from(timeout) << 32, method)
            }
            Self::Cancel { id } => (tag(4, id), 0),
            Self::Reply { id, failure: None } => (tag(5, id), 0),
            Self::Reply { id, failure: Some((kind, may_have_run)) } => {
                let number = FAILURES.iter().position(|&it| it == kind).unwrap_or(0) as u64;
                (tag(6, id), number << 1 | u64::from(may_have_run))
            }
            Self::Pull { id, transfer } => (tag(7, id), transfer.into()),
            Self::Pulled { transfer } => (tag(8, transfer), 0),
            Self::Push { id, offset } => (tag(9, id), offset),
            Self::Welcome(terms) => (tag(10, terms.window), terms.max_message.into()),
            Self::Redirect { port } => (tag(11, 0), port.into()),
            Self::Drained => (tag(12, 0), 0),
        }
    }

    #[inline(always)]
    pub(super) fn decode(tag: u64, stamp: u64) -> Option<Self> {
        let (kind, timeout, id) = (tag >> 60, (tag >> 32) as u32 & NO_TIMEOUT, tag as u32);
        Some(match kind {
            0..4 => {
                let (is_one_way, lends) = (kind & 1 != 0, kind & 2 != 0);
                Self::Call(Summons { id, method: stamp, timeout, is_one_way, lends })
            }
            4 => Self::Cancel { id },
            5 => Self::Reply { id, failure: None },
            6 => {
                let kind = *FAILURES.get((stamp >> 1) as usize)?;
                Self::Reply { id, failure: Some((kind, stamp & 1 != 0)) }
            }
            7 => Self::Pull { id, transfer: stamp.try_into().ok()? },
            8 => Self::Pulled { transfer: id },
            9 => Self::Push { id, offset: stamp },
            10 if (1..=LARGEST_WINDOW).contains(&(id as usize)) => {
                Self::Welcome(Terms { window: id, max_message: stamp.try_into().ok()? })
            }
            11 => Self::Redirect { port: stamp.try_into().ok()? },
            12 => Self::Drained,
            _ => return None,
        })
    }
}

#[inline(always)]
pub(super) fn slot_of(id: u32) -> usize {
    id as usize % LARGEST_WINDOW
}

pub(super) fn push_pair(bytes: &mut Vec<u8>, pair: [u64; 2]) {
    bytes.extend(pair.into_iter().flat_map(u64::to_le_bytes));
}

pub(super) fn pop_pair(bytes: &mut Vec<u8>) -> Option<[u64; 2]> {
    let (rest, pair) = bytes.split_last_chunk::<PAIR_BYTES>()?;
    let pair = bytemuck::cast::<_, [[u8; 8]; 2]>(*pair).map(u64::from_le_bytes);
    bytes.truncate(rest.len());
    Some(pair)
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    use super::*;

    pub(crate) fn seeds() -> Vec<Vec<u8>> {
        let seed = |kind: u64| [(kind << 60 | 7).to_le_bytes(), 3u64.to_le_bytes()].concat();
        (0..=12).map(seed).collect()
    }

    pub(crate) fn header(bytes: &[u8]) -> bool {
        let pair = pop_pair(&mut bytes.to_vec());
        let Some(header) = pair.and_then(|[tag, stamp]| Header::decode(tag, stamp)) else {
            return false;
        };
        let (tag, stamp) = header.encode();
        assert_eq!(Header::decode(tag, stamp), Some(header));
        true
    }
}
