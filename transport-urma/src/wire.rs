//! The formats that peers see: addresses, the lifeline's records, frames and keys.
//!
//! A frame's version is that of the records that made its link.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use weftlink_transport::{Error, ErrorKind, HEADER_BYTES, LinkId, Result};

use crate::urma::{Eid, abi};

const _: () = assert!(cfg!(target_endian = "little"), "the formats are little-endian");

pub(crate) const VERSION: u8 = 1;

/// What a frame holds besides a payload, at most.
const OVERHEAD: usize = 64;
const _: () = assert!(size_of::<Prefix>() + size_of::<Ask>() <= OVERHEAD);
const _: () = assert!(size_of::<Prefix>() + HEADER_BYTES <= OVERHEAD);
pub(crate) const MIN_MESSAGE_BYTES: usize = 1024 + OVERHEAD;

/// Reads a format whose first byte is the version.
pub(crate) fn decode<T: Pod>(what: &str, bytes: &[u8]) -> Result<T> {
    match (bytes.first(), bytemuck::try_pod_read_unaligned(bytes)) {
        (Some(&VERSION), Ok(decoded)) => Ok(decoded),
        _ => Err(Error::new(
            ErrorKind::Invalid,
            format_args!(
                "this is no URMA {what} of version {VERSION}; run one release of Weftlink everywhere"
            ),
        )),
    }
}

/// Takes a value from the front of a frame.
#[inline]
pub(crate) fn split<T: Pod>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let (front, rest) = bytes.split_at_checked(size_of::<T>())?;
    Some((bytemuck::pod_read_unaligned(front), rest))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Mode {
    Rm = abi::TM_RM,
    Rc = abi::TM_RC,
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Rm { "RM" } else { "RC" })
    }
}

/// A type of transport path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Path {
    Rtp = abi::RTP,
    Ctp = abi::CTP,
}

impl Path {
    pub(crate) fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Rtp { "RTP" } else { "CTP" })
    }
}

/// What both ends of a link must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Scheme {
    is_rc: u8,
    is_ctp: u8,
    is_bonding: u16,
    message_bytes: u32,
}

impl Scheme {
    pub(crate) fn new(mode: Mode, path: Path, is_bonding: bool, message_bytes: usize) -> Self {
        Self {
            is_rc: (mode == Mode::Rc).into(),
            is_ctp: (path == Path::Ctp).into(),
            is_bonding: is_bonding.into(),
            message_bytes: message_bytes as u32,
        }
    }

    #[inline]
    pub(crate) fn mode(self) -> Mode {
        if self.is_rc == 0 { Mode::Rm } else { Mode::Rc }
    }

    #[inline]
    pub(crate) fn path(self) -> Path {
        if self.is_ctp == 0 { Path::Rtp } else { Path::Ctp }
    }

    pub(crate) fn is_bonding(self) -> bool {
        self.is_bonding != 0
    }

    pub(crate) fn is_multi_path(self) -> bool {
        self.is_bonding() && self.path() == Path::Ctp
    }

    #[inline]
    pub(crate) fn message_bytes(self) -> usize {
        self.message_bytes as usize
    }

    #[inline]
    pub(crate) fn max_payload(self) -> usize {
        self.message_bytes() - OVERHEAD
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mode, path, bytes) = (self.mode(), self.path(), self.message_bytes);
        let bonding = if self.is_bonding() { " with bonding" } else { "" };
        write!(formatter, "{mode} over {path}{bonding}, sends of {bytes} bytes")
    }
}

/// Where a transport listens for lifelines. It names no jetty, so it outlasts a device's reset.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    version: u8,
    unused: [u8; 5],
    port: u16,
    ip: [u8; 16],
    pub(crate) eid: Eid,
    pub(crate) scheme: Scheme,
    /// Random, for a port is used again, and whoever only scans ports should get nothing.
    pub(crate) instance: u64,
}

impl Address {
    pub(crate) fn new(listener: SocketAddr, eid: Eid, scheme: Scheme, instance: u64) -> Self {
        let ip = match listener.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        Self { version: VERSION, unused: [0; _], port: listener.port(), ip, eid, scheme, instance }
    }

    pub(crate) fn listener(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port)
    }

    /// Why no link to the peer could work, if that is so.
    pub(crate) fn obstacle(&self, peer: &Self) -> Option<String> {
        if self.scheme != peer.scheme {
            return Some(format!(
                "{peer} uses {}, but this host {}; set WEFTLINK_URMA_MODE, WEFTLINK_URMA_TP and \
                 WEFTLINK_DEVICES alike on both",
                peer.scheme, self.scheme
            ));
        }
        (self.scheme.is_multi_path() && self.eid == peer.eid).then(|| {
            format!("{peer} is on this bonding device, where CTP has no loopback; use its members")
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "EID {} on {}", self.eid, self.listener().ip())
    }
}

/// Names one end of a link in the frames that are sent to it: its id, and random bits above that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Tag(u64);

impl Tag {
    pub(crate) const MAX_LINKS: usize = 1 << 13;
    /// A peer's tag, until it has answered.
    pub(crate) const UNKNOWN: Self = Self(0);

    pub(crate) fn new(link: LinkId, random: u64) -> Self {
        Self(random.wrapping_mul(Self::MAX_LINKS as u64) | u64::from(link.0))
    }

    #[inline]
    pub(crate) fn link(self) -> LinkId {
        LinkId((self.0 % Self::MAX_LINKS as u64) as u32)
    }
}

/// A write's immediate value: 26 bits of the tag, 6 of the sequence number, and the caller's 32.
#[derive(Clone, Copy)]
pub(crate) struct Immediate(pub(crate) u64);

impl Immediate {
    pub(crate) fn new(tag: Tag, sequence: u32, value: u32) -> Self {
        Self(tag.0 << 38 | u64::from(sequence % 64) << 32 | u64::from(value))
    }

    pub(crate) fn link(self) -> LinkId {
        Tag(self.0 >> 38).link()
    }

    pub(crate) fn is_for(self, tag: Tag) -> bool {
        self.0 >> 38 == tag.0 % (1 << 26)
    }

    /// The whole sequence number, given one that is less than 64 before it.
    pub(crate) fn sequence(self, earlier: u32) -> u32 {
        earlier.wrapping_add(((self.0 >> 32) as u32).wrapping_sub(earlier) % 64)
    }

    pub(crate) fn value(self) -> u32 {
        self.0 as u32
    }
}

/// What a peer needs in order to send on a link.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    pub(crate) eid: Eid,
    pub(crate) uasid: u32,
    pub(crate) jetty: u32,
    pub(crate) token: u32,
    /// How many frames it has room for.
    pub(crate) window: u32,
    pub(crate) tag: Tag,
}

/// The kinds of [`Record`].
pub(crate) mod record {
    /// Asks for a link, with the caller's terms.
    pub(crate) const CALL: u8 = 1;
    /// The other end's terms. That end is bound.
    pub(crate) const ANSWER: u8 = 2;
    /// The caller is bound too.
    pub(crate) const READY: u8 = 3;
    pub(crate) const GOODBYE: u8 = 4;
}

/// What a lifeline carries.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Record {
    pub(crate) version: u8,
    pub(crate) kind: u8,
    unused: [u8; 2],
    /// In a goodbye, how many frames the sender knows to have arrived.
    pub(crate) arrived: u32,
    pub(crate) to_instance: u64,
    pub(crate) from: Address,
    pub(crate) terms: Terms,
    /// In a goodbye, what failed at the sender, padded with zeros.
    cause: [u8; 256],
}

impl Record {
    pub(crate) fn new(kind: u8) -> Self {
        Self { version: VERSION, kind, ..Self::zeroed() }
    }

    pub(crate) fn goodbye(arrived: u32, cause: &str) -> Self {
        let mut record = Self { arrived, ..Self::new(record::GOODBYE) };
        record.cause.iter_mut().zip(cause.bytes()).for_each(|(to, from)| *to = from);
        record
    }

    /// Without the padding, or anything else that a terminal would act on.
    pub(crate) fn cause(&self) -> String {
        String::from_utf8_lossy(&self.cause).replace(char::is_control, "")
    }
}

/// The kinds of frame, each with what follows its [`Prefix`].
pub(crate) mod frame {
    /// A header and a payload.
    pub(crate) const MESSAGE: u32 = 1;
    /// Nothing. It alone has no sequence number.
    pub(crate) const CREDIT: u32 = 2;
    /// The 32 bits of a write's notification.
    pub(crate) const NOTIFY: u32 = 3;
    /// An [`Ask`](super::Ask), and for a write its bytes.
    pub(crate) const READ: u32 = 4;
    pub(crate) const WRITE: u32 = 5;
    pub(crate) const FETCH_ADD: u32 = 6;
    pub(crate) const COMPARE_SWAP: u32 = 7;
    /// An ask's number, and the bytes that it has read.
    pub(crate) const DONE: u32 = 8;
    /// An ask's number.
    pub(crate) const REFUSED: u32 = 9;
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct Prefix {
    pub(crate) tag: Tag,
    pub(crate) sequence: u32,
    /// How many frames the sender has finished with.
    pub(crate) credit: u32,
    pub(crate) kind: u32,
}

/// Asks a region's owner for an operation on bytes that its device may not touch.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Ask {
    pub(crate) export: u64,
    pub(crate) offset: u64,
    /// The addend, or the expected and the new value.
    pub(crate) operands: [u64; 2],
    pub(crate) len: u32,
    pub(crate) number: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RegionKey {
    pub(crate) version: u8,
    pub(crate) access: u8,
    pub(crate) unused: [u8; 2],
    /// The token of the segment that holds the region's whole pages.
    pub(crate) token: u32,
    /// The importer's end of the link.
    pub(crate) tag: Tag,
    pub(crate) export: u64,
    pub(crate) address: u64,
    pub(crate) len: u64,
    /// Where the whole pages start and end in the region. If there are none, all below is zero.
    pub(crate) pages: [u64; 2],
    pub(crate) eid: Eid,
    pub(crate) segment_address: u64,
    pub(crate) uasid: u32,
    pub(crate) attributes: u32,
    pub(crate) token_id: u32,
    pub(crate) padding: u32,
}
