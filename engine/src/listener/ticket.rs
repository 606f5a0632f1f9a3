//! What a connector needs to know of a listener.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};
use weftlink_bootstrap::Secret;

use crate::endpoint::Key;
use crate::{Error, Result, wire};

const MAGIC: [u8; 4] = *b"WEFT";

/// Where a [`Listener`](super::Listener) is, and the key to it. Its length does not depend on the
/// backends or the devices.
///
/// Whoever has it can connect, unless the endpoints also have a shared secret.
#[derive(Clone, Copy)]
pub struct ListenerTicket {
    pub(super) socket: SocketAddr,
    pub(super) key: Key,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Layout {
    magic: [u8; 4],
    version: u8,
    port: [u8; 2],
    ip: [u8; 16],
    key: Key,
    /// So that damage never leads to a stranger's address.
    checksum: [u8; 9],
}

impl Layout {
    fn checksum(&self) -> [u8; 9] {
        let mac = Secret::from_key(&self.key).sign(&[b"weftlink ticket", &self.port, &self.ip]);
        std::array::from_fn(|index| mac[index])
    }
}

impl ListenerTicket {
    /// Its length as bytes.
    pub const BYTES: usize = 64;

    /// Its bytes, to send.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let ip = match self.socket.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let (port, ip) = (self.socket.port().to_le_bytes(), ip.octets());
        let (version, key) = (wire::VERSION, self.key);
        let layout = Layout { magic: MAGIC, version, port, ip, key, checksum: [0; _] };
        bytemuck::cast(Layout { checksum: layout.checksum(), ..layout })
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    /// If the bytes are no ticket, a damaged one, or one of another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let layout = bytemuck::try_pod_read_unaligned::<Layout>(bytes).ok();
        let cause = match layout.filter(|layout| layout.magic == MAGIC) {
            None => "these bytes are not the ticket of a Weftlink listener; \
                     make sure that both ends use Weftlink"
                .to_owned(),
            Some(Layout { version, .. }) if version != wire::VERSION => format!(
                "a listener's ticket has version {version}, and this process version {}; \
                 run the same release of Weftlink everywhere",
                wire::VERSION
            ),
            Some(layout) if layout.checksum != layout.checksum() => {
                "a listener's ticket is damaged; pass it on unchanged".to_owned()
            }
            Some(Layout { port, ip, key, .. }) => {
                let ip = Ipv6Addr::from(ip).to_canonical();
                return Ok(Self { socket: SocketAddr::new(ip, u16::from_le_bytes(port)), key });
            }
        };
        Err(Error::Malformed(cause))
    }
}

/// Leaves the key out.
impl std::fmt::Debug for ListenerTicket {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("ListenerTicket").field(&self.socket).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ticket_survives_as_bytes_and_any_damage_is_refused() {
        for socket in ["10.1.2.3:258", "[fd00::1]:65535"] {
            let ticket = ListenerTicket { socket: socket.parse().unwrap(), key: [7; 32] };
            let bytes = ticket.to_bytes();
            assert_eq!(bytes[..5], *b"WEFT\x01");
            let read = ListenerTicket::from_bytes(&bytes).unwrap();
            assert_eq!((read.socket, read.key), (ticket.socket, ticket.key));
            for bit in 0..8 * bytes.len() {
                let mut damaged = bytes;
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(ListenerTicket::from_bytes(&damaged).is_err(), "bit {bit}");
                assert!(ListenerTicket::from_bytes(&bytes[..bit / 8]).is_err());
            }
        }
    }
}
