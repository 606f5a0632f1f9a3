//! The formats that peers see: addresses, letters and keys.
//!
//! A message is its header and its payload, with nothing added. Its version is that of the letters
//! that made its link. A notification is a write's immediate value, in network order.

use std::fmt;
use std::net::Ipv6Addr;

use bytemuck::{Pod, Zeroable};
use weftlink_transport::{Error, ErrorKind, Result};

const _: () = assert!(cfg!(target_endian = "little"), "the formats are little-endian");

pub(crate) const VERSION: u8 = 1;

/// With its header, a message fills at most two packets of the largest MTU.
pub(crate) const MAX_PAYLOAD: usize = 8192 - 64;

/// Reads a format whose first byte is the version.
pub(crate) fn decode<T: Pod>(what: &str, bytes: &[u8]) -> Result<T> {
    let decoded = bytemuck::try_pod_read_unaligned(bytes).ok().filter(|_| bytes[0] == VERSION);
    decoded.ok_or_else(|| {
        let cause = format_args!(
            "this is not a verbs {what} of version {VERSION}; \
             run one release of Weftlink everywhere"
        );
        Error::new(ErrorKind::Invalid, cause)
    })
}

/// A kind of network. Ports talk only within one, and prefer the lowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Network(u8);

impl Network {
    pub(crate) const INFINIBAND: Self = Self(1);
    const ROCE_V2_IPV4: Self = Self(2);
    const ROCE_V2_IPV6: Self = Self(3);
    const ROCE_V2_LINK_LOCAL: Self = Self(4);
    pub(crate) const ROCE_V1: Self = Self(5);

    pub(crate) fn is_roce_v2(self) -> bool {
        (Self::ROCE_V2_IPV4..=Self::ROCE_V2_LINK_LOCAL).contains(&self)
    }

    pub(crate) fn roce_v2(gid: [u8; 16]) -> Self {
        match Ipv6Addr::from(gid) {
            ip if ip.to_ipv4_mapped().is_some() => Self::ROCE_V2_IPV4,
            ip if ip.is_unicast_link_local() => Self::ROCE_V2_LINK_LOCAL,
            _ => Self::ROCE_V2_IPV6,
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match *self {
            Self::INFINIBAND => "InfiniBand",
            Self::ROCE_V2_IPV4 => "RoCE v2 over IPv4",
            Self::ROCE_V2_IPV6 => "RoCE v2 over IPv6",
            Self::ROCE_V2_LINK_LOCAL => "RoCE v2 over link-local IPv6",
            Self::ROCE_V1 => "RoCE v1",
            _ => "an unknown network",
        })
    }
}

/// Where a transport's mailbox is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Address {
    pub(crate) version: u8,
    pub(crate) network: Network,
    pub(crate) lid: u16,
    pub(crate) queue_pair: u32,
    pub(crate) gid: [u8; 16],
    /// Random, for the number of a queue pair is used again.
    pub(crate) instance: u64,
}

impl Address {
    pub(crate) fn reaches(&self, peer: &Self) -> bool {
        let same_subnet = self.gid[..8] == peer.gid[..8];
        self.network == peer.network && (self.network != Network::INFINIBAND || same_subnet)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", Ipv6Addr::from(self.gid).to_canonical())
    }
}

/// Names one end of a link. The caller draws a random one, and the other end's differs from it in
/// the lowest bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct End(pub(crate) u64);

impl End {
    pub(crate) fn opposite(self) -> Self {
        Self(self.0 ^ 1)
    }
}

/// What a peer needs in order to connect to a queue pair.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    /// With `flush_key`, a word that the peer may read.
    pub(crate) flush_address: u64,
    pub(crate) flush_key: u32,
    pub(crate) queue_pair: u32,
    pub(crate) first_packet: u32,
    /// An `ibv_mtu`.
    pub(crate) mtu: u16,
    /// How many reads and atomics it serves at once.
    pub(crate) max_reads: u16,
}

/// The kinds of [`Letter`].
pub(crate) mod kind {
    /// The letter with this id has arrived.
    pub(crate) const RECEIPT: u8 = 1;
    /// Asks only for a receipt.
    pub(crate) const PROBE: u8 = 2;
    /// Asks for a link, and gives the caller's terms.
    pub(crate) const CALL: u8 = 3;
    /// Gives the other end's terms. That end can now receive.
    pub(crate) const ANSWER: u8 = 4;
    /// The caller can now receive too.
    pub(crate) const READY: u8 = 5;
    /// The link could not be set up at the sender.
    pub(crate) const REFUSAL: u8 = 6;
    pub(crate) const GOODBYE: u8 = 7;
}

/// A datagram between two mailboxes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Letter {
    pub(crate) version: u8,
    pub(crate) kind: u8,
    pub(crate) unused: [u8; 6],
    /// Counts the sender's letters.
    pub(crate) id: u64,
    pub(crate) from: Address,
    pub(crate) to_instance: u64,
    /// The recipient's end of the link.
    pub(crate) end: End,
    pub(crate) terms: Terms,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RegionKey {
    pub(crate) version: u8,
    pub(crate) access: u8,
    pub(crate) unused: [u8; 2],
    pub(crate) remote_key: u32,
    pub(crate) base: u64,
    pub(crate) len: u64,
    /// The importer's end of the link.
    pub(crate) end: End,
}
