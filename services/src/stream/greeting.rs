//! The datagrams by which the two ends of a TCP connection find each other.
//!
//! One is the version, the connection's name, any invitation, and a signature. An invitation is a
//! stream's id and an endpoint's address. The signature also covers who speaks to whom.

use std::net::SocketAddr;

use weftlink_bootstrap::Secret;
use weftlink_engine::Address;

use super::{StreamId, VERSION};

const SIGNATURE_BYTES: usize = 32;

/// What both ends call a connection. Only those who know the secret can tell which.
pub type ConnectionName = [u8; 16];

/// What one end tells the other.
#[derive(Debug, PartialEq)]
pub enum Greeting {
    /// It would like the fast path.
    Knock,
    /// It has made a stream for the other end to join.
    Invitation(StreamId, Address),
}

impl Greeting {
    /// The name of the connection with these ends, in either order.
    pub fn name(secret: &Secret, mut ends: [SocketAddr; 2]) -> ConnectionName {
        ends.sort_unstable();
        let [low, high] = ends.map(|end| end.to_string());
        let digest =
            secret.sign(&[b"weftlink socket", &[VERSION], low.as_bytes(), high.as_bytes()]);
        std::array::from_fn(|index| digest[index])
    }

    /// The name that a datagram claims to be about.
    pub fn name_in(datagram: &[u8]) -> Option<ConnectionName> {
        datagram.strip_prefix(&[VERSION])?.first_chunk().copied()
    }

    /// The datagram from the first of these ends to the second.
    pub fn seal(&self, secret: &Secret, ends: [SocketAddr; 2]) -> Vec<u8> {
        let mut body = [&[VERSION][..], &Self::name(secret, ends)].concat();
        if let Self::Invitation(id, address) = self {
            body.extend(id.bits().to_le_bytes().into_iter().chain(address.to_bytes()));
        }
        let signature = secret.sign(&[b"weftlink greeting", ends[0].to_string().as_bytes(), &body]);
        [&body[..], &signature].concat()
    }

    /// Reads a datagram, if it is from the first of these ends to the second.
    pub fn open(datagram: &[u8], secret: &Secret, ends: [SocketAddr; 2]) -> Option<Self> {
        let (body, signature) = datagram.split_last_chunk::<SIGNATURE_BYTES>()?;
        let rest = body.strip_prefix(&[VERSION])?.strip_prefix(&Self::name(secret, ends))?;
        let sender = ends[0].to_string();
        if !secret.verify(&[b"weftlink greeting", sender.as_bytes(), body], signature) {
            return None;
        }
        let Some((id, address)) = rest.split_first_chunk() else {
            return rest.is_empty().then_some(Self::Knock);
        };
        let id = StreamId::from_bits(u64::from_le_bytes(*id));
        Some(Self::Invitation(id, Address::from_bytes(address).ok()?))
    }
}

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz {
    use super::*;

    pub(super) fn parties() -> (Secret, [SocketAddr; 2]) {
        (Secret::from_key(&[7; _]), [([10, 0, 0, 1], 80).into(), ([10, 0, 0, 2], 4000).into()])
    }

    pub(crate) fn seeds() -> Vec<Vec<u8>> {
        let (secret, ends) = parties();
        let address = Address::from_bytes(&[1; 17]).unwrap();
        let greetings = [Greeting::Knock, Greeting::Invitation(StreamId::new(3, 4), address)];
        greetings.map(|greeting| greeting.seal(&secret, ends)).into()
    }

    pub(crate) fn datagram(bytes: &[u8]) -> bool {
        let (secret, ends) = parties();
        let Some(greeting) = Greeting::open(bytes, &secret, ends) else { return false };
        assert_eq!(greeting.seal(&secret, ends), bytes);
        assert_eq!(Greeting::name_in(bytes), Some(Greeting::name(&secret, ends)));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_is_only_for_its_secret_connection_and_direction() {
        let (secret, [from, to]) = fuzz::parties();
        let other_port = SocketAddr::new(to.ip(), to.port() + 1);
        assert_eq!(Greeting::name(&secret, [from, to]), Greeting::name(&secret, [to, from]));
        for datagram in fuzz::seeds() {
            assert!(Greeting::open(&datagram, &secret, [from, to]).is_some());
            assert_eq!(Greeting::open(&datagram, &secret, [to, from]), None);
            assert_eq!(Greeting::open(&datagram, &secret, [from, other_port]), None);
            assert_eq!(Greeting::open(&datagram, &Secret::from_key(&[8; _]), [from, to]), None);
        }
    }
}
