//! The frames that follow the handshake: a kind (one byte), the body's length, and the body.
//!
//! Numbers are 32 bits, little-endian. An IP address is 4 or 6 (one byte) and its octets, and
//! follows its port. Any change here needs a new `handshake::VERSION`.

use std::net::{IpAddr, SocketAddr};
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
const JOIN: u8 = 10;
const ADOPTED: u8 = 11;
const REDIRECT: u8 = 12;
const MOVED: u8 = 13;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// From a caller: its own address, with the port at which it takes children, or 0.
    Join(SocketAddr),
    /// The answer of a rank that is now the caller's parent. The root's children have depth 1.
    Adopted { depth: u32 },
    /// The root's other answer: the rank that should be the parent, and where it listens.
    Redirect(usize, SocketAddr),
    /// To the root: whether that rank has adopted this one. If not, the root does.
    Moved(bool),
    /// From the root: every rank has joined, and other hosts called these of its addresses.
    Welcome(Vec<IpAddr>),
    /// One rank's part of an allgather. The root answers with every rank's, in order.
    Share(usize, Vec<u8>),
    /// From a rank whose timeout, of this length, ran out. Only the root knows who is missing.
    OutOfTime(Duration),
    /// Why the job cannot start.
    Failure(Error),
}

impl Frame {
    /// What `rank` tells the others of an error. Troubles of its own it reports itself.
    pub(crate) fn failure(error: &Error, rank: usize) -> Self {
        let is_shared = encode_failure(error).is_some();
        Self::Failure(if is_shared { error.clone() } else { Error::RankLeft { rank } })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let port = |address: &SocketAddr| usize::from(address.port());
        let ((kind, numbers), ips) = match self {
            Self::Share(rank, share) => return encode_shares([(*rank, share)]),
            Self::Join(address) => ((JOIN, vec![port(address)]), vec![address.ip()]),
            Self::Adopted { depth } => ((ADOPTED, vec![*depth as usize]), vec![]),
            Self::Redirect(rank, at) => ((REDIRECT, vec![*rank, port(at)]), vec![at.ip()]),
            Self::Moved(has_moved) => ((MOVED, vec![usize::from(*has_moved)]), vec![]),
            Self::Welcome(networks) => ((WELCOME, vec![]), networks.clone()),
            Self::OutOfTime(after) => ((OUT_OF_TIME, vec![milliseconds(*after)]), vec![]),
            Self::Failure(error) => (encode_failure(error).unwrap_or((PROTOCOL, vec![0])), vec![]),
        };
        let mut body: Vec<u8> = numbers.iter().flat_map(|&n| (n as u32).to_le_bytes()).collect();
        ips.into_iter().for_each(|ip| put_ip(&mut body, ip));
        frame(kind, &body)
    }

    /// The length of the frame that starts with `header`, unless it is above the limit.
    pub(crate) fn length(header: &[u8]) -> Option<usize> {
        let body = u32::from_le_bytes(*header.get(1..)?.first_chunk()?) as usize;
        (body <= 4 + MAX_SHARE_BYTES).then(|| HEADER_BYTES + body)
    }

    /// Reads one whole frame, unless it is malformed.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[kind, ..], mut body) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let rest = &mut body;
        let frame = match kind {
            SHARE => Self::Share(take_number(rest)?, std::mem::take(rest).to_vec()),
            JOIN => Self::Join(take_address(rest)?),
            ADOPTED => Self::Adopted { depth: take_number(rest)? as u32 },
            REDIRECT => Self::Redirect(take_number(rest)?, take_address(rest)?),
            MOVED => Self::Moved(take_number(rest)? != 0),
            WELCOME => Self::Welcome(std::iter::from_fn(|| take_ip(rest)).collect()),
            OUT_OF_TIME => Self::OutOfTime(Duration::from_millis(take_number(rest)? as u64)),
            _ => {
                let numbers = Vec::from_iter(std::iter::from_fn(|| take_number(rest)));
                Self::Failure(decode_failure(kind, &numbers)?)
            }
        };
        body.is_empty().then_some(frame)
    }
}

/// The frames of these ranks' shares.
pub(crate) fn encode_shares(
    shares: impl IntoIterator<Item = (usize, impl AsRef<[u8]>)>,
) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (rank, share) in shares {
        bytes.push(SHARE);
        bytes.extend((4 + share.as_ref().len() as u32).to_le_bytes());
        bytes.extend((rank as u32).to_le_bytes());
        bytes.extend(share.as_ref());
    }
    bytes
}

pub(crate) fn put_ip(bytes: &mut Vec<u8>, ip: IpAddr) {
    match ip {
        IpAddr::V4(ip) => bytes.extend([4].into_iter().chain(ip.octets())),
        IpAddr::V6(ip) => bytes.extend([6].into_iter().chain(ip.octets())),
    }
}

pub(crate) fn take_ip(bytes: &mut &[u8]) -> Option<IpAddr> {
    let ip;
    (ip, *bytes) = match bytes.split_first()? {
        (4, rest) => rest.split_first_chunk::<4>().map(|(&ip, rest)| (ip.into(), rest))?,
        (6, rest) => rest.split_first_chunk::<16>().map(|(&ip, rest)| (ip.into(), rest))?,
        _ => return None,
    };
    Some(ip)
}

fn take_number(bytes: &mut &[u8]) -> Option<usize> {
    let number;
    (number, *bytes) = bytes.split_first_chunk()?;
    Some(u32::from_le_bytes(*number) as usize)
}

fn take_address(bytes: &mut &[u8]) -> Option<SocketAddr> {
    let port = take_number(bytes)?.try_into().ok()?;
    Some(SocketAddr::new(take_ip(bytes)?, port))
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

fn milliseconds(duration: Duration) -> usize {
    duration.as_millis().min(u32::MAX.into()) as usize
}

fn encode_failure(error: &Error) -> Option<(u8, Vec<usize>)> {
    Some(match *error {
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
        _ => return None,
    })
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
        assert_eq!(Frame::Share(3, b"hi".to_vec()).encode(), b"\x02\x06\0\0\0\x03\0\0\0hi");
        let left = Frame::Failure(Error::RankLeft { rank: 258 });
        assert_eq!(left.encode(), b"\x08\x04\0\0\0\x02\x01\0\0");
    }

    #[test]
    fn a_length_above_the_limit_is_refused() {
        assert_eq!(Frame::length(&[SHARE, 4, 0, 1, 0]), Some(HEADER_BYTES + 4 + MAX_SHARE_BYTES));
        assert_eq!(Frame::length(&[SHARE, 5, 0, 1, 0]), None);
    }

    #[test]
    fn whatever_decodes_survives_a_round_trip() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut kinds = std::collections::BTreeSet::new();
        for _ in 0..100_000 {
            let byte = |_| [0, 0, 0, 4, 4, 6, random.u8(..)][random.usize(..7)];
            let mut body: Vec<u8> = (0..28).map(byte).collect();
            body.truncate(random.usize(..28));
            let kind = random.u8(..16);
            if let Some(decoded) = Frame::decode(&frame(kind, &body)) {
                let encoded = decoded.encode();
                assert_eq!(Frame::length(&encoded), Some(HEADER_BYTES + body.len()));
                assert_eq!(Frame::decode(&encoded), Some(decoded));
                kinds.insert(kind);
            }
        }
        assert!(kinds.into_iter().eq(WELCOME..=MOVED));
    }
}
