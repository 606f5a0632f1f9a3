//! The frames that follow the handshake: a kind (one byte), the body's length, and the body.
//!
//! Numbers are 32 bits, little-endian. Any change here needs a new `handshake::VERSION`.

use std::time::Duration;

use crate::Error;

/// The most bytes that one rank may give to one allgather.
pub const MAX_SHARE_BYTES: usize = 64 << 10;

pub(crate) const HEADER_BYTES: usize = 5;

const WELCOME: u8 = 1;
const SHARE: u8 = 2;
const OUT_OF_TIME: u8 = 3;
const TIMEOUT: u8 = 4;
const DUPLICATE_RANK: u8 = 5;
const SIZE_MISMATCH: u8 = 6;
const VERSION_MISMATCH: u8 = 7;
const RANK_LEFT: u8 = 8;
const PROTOCOL: u8 = 9;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// From the root: every rank has joined.
    Welcome,
    /// One rank's part of an allgather. The root answers with every rank's, in order.
    Share(Vec<u8>),
    /// From a rank whose timeout, of this length, ran out. Only the root knows who is missing.
    OutOfTime(Duration),
    /// From the root: why the job cannot start.
    Failure(Error),
}

impl Frame {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (kind, numbers) = match self {
            Self::Share(share) => return encode_share(share),
            Self::Welcome => (WELCOME, vec![]),
            Self::OutOfTime(after) => (OUT_OF_TIME, vec![milliseconds(*after)]),
            Self::Failure(error) => encode_failure(error),
        };
        let body: Vec<u8> = numbers.iter().flat_map(|&n| (n as u32).to_le_bytes()).collect();
        frame(kind, &body)
    }

    /// The length of the frame that starts with `header`, unless it is above the limit.
    pub(crate) fn length(header: &[u8]) -> Option<usize> {
        let body = u32::from_le_bytes(*header.get(1..)?.first_chunk()?) as usize;
        (body <= MAX_SHARE_BYTES).then(|| HEADER_BYTES + body)
    }

    /// Reads one whole frame, unless it is malformed.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[kind, ..], body) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        if kind == SHARE {
            return Some(Self::Share(body.to_vec()));
        }
        let (numbers, []) = body.as_chunks() else { return None };
        let numbers: Vec<_> = numbers.iter().map(|&n| u32::from_le_bytes(n) as usize).collect();
        Some(match (kind, &numbers[..]) {
            (WELCOME, []) => Self::Welcome,
            (OUT_OF_TIME, &[after]) => Self::OutOfTime(Duration::from_millis(after as u64)),
            _ => Self::Failure(decode_failure(kind, &numbers)?),
        })
    }
}

pub(crate) fn encode_share(share: &[u8]) -> Vec<u8> {
    frame(SHARE, share)
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

fn milliseconds(duration: Duration) -> usize {
    duration.as_millis().min(u32::MAX.into()) as usize
}

fn encode_failure(error: &Error) -> (u8, Vec<usize>) {
    match *error {
        Error::Timeout { after, ref missing, more, wrong_secret } => {
            (TIMEOUT, [&[milliseconds(after), more, wrong_secret.into()][..], missing].concat())
        }
        Error::DuplicateRank { rank } => (DUPLICATE_RANK, vec![rank]),
        Error::SizeMismatch { rank, size, root_size } => {
            (SIZE_MISMATCH, vec![rank, size, root_size])
        }
        Error::VersionMismatch { rank, version, root_version } => {
            (VERSION_MISMATCH, vec![rank, version as usize, root_version as usize])
        }
        Error::RankLeft { rank } => (RANK_LEFT, vec![rank]),
        Error::Protocol { rank } => (PROTOCOL, vec![rank]),
        // The rest are the root's own troubles, which it reports itself.
        _ => (RANK_LEFT, vec![0]),
    }
}

fn decode_failure(kind: u8, numbers: &[usize]) -> Option<Error> {
    Some(match (kind, numbers) {
        (TIMEOUT, &[after, more, wrong_secret, ref missing @ ..]) => Error::Timeout {
            after: Duration::from_millis(after as u64),
            missing: missing.to_vec(),
            more,
            wrong_secret: wrong_secret != 0,
        },
        (DUPLICATE_RANK, &[rank]) => Error::DuplicateRank { rank },
        (SIZE_MISMATCH, &[rank, size, root_size]) => Error::SizeMismatch { rank, size, root_size },
        (VERSION_MISMATCH, &[rank, version, root_version]) => Error::VersionMismatch {
            rank,
            version: version as u32,
            root_version: root_version as u32,
        },
        (RANK_LEFT, &[rank]) => Error::RankLeft { rank },
        (PROTOCOL, &[rank]) => Error::Protocol { rank },
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_that_of_version_one() {
        assert_eq!(Frame::Share(b"hi".to_vec()).encode(), b"\x02\x02\0\0\0hi");
        let left = Frame::Failure(Error::RankLeft { rank: 258 });
        assert_eq!(left.encode(), b"\x08\x04\0\0\0\x02\x01\0\0");
    }

    #[test]
    fn a_length_above_the_limit_is_refused() {
        assert_eq!(Frame::length(&[SHARE, 0, 0, 1, 0]), Some(HEADER_BYTES + MAX_SHARE_BYTES));
        assert_eq!(Frame::length(&[SHARE, 1, 0, 1, 0]), None);
    }

    #[test]
    fn whatever_decodes_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut kinds = std::collections::BTreeSet::new();
        for _ in 0..10_000 {
            let body: Vec<u8> = (0..random.usize(..24)).map(|_| random.u8(..)).collect();
            let kind = random.u8(..12);
            if let Some(decoded) = Frame::decode(&frame(kind, &body)) {
                let encoded = decoded.encode();
                assert_eq!(Frame::length(&encoded), Some(HEADER_BYTES + body.len()));
                assert_eq!(Frame::decode(&encoded), Some(decoded));
                kinds.insert(kind);
            }
        }
        assert!(kinds.into_iter().eq(WELCOME..=PROTOCOL));
    }
}
