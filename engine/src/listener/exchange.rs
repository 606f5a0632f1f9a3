//! What a listener and a connector say on their socket.
//!
//! A frame is its length, as four bytes, and its body. The listener sends a [`Challenge`], the
//! connector its card, and the listener its own, or else an empty frame.
//! A card's body is a [`CardHead`] and an address.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;

use bytemuck::{Pod, Zeroable};
use socket2::Socket;
use weftlink_bootstrap::Secret;

use crate::Address;
use crate::endpoint::{Card, Key, LostSessions};
use crate::wire::{self, Nonce};

/// More than the address of an endpoint with every backend and the most devices.
const MAX_FRAME_BYTES: usize = 64 << 10;

const LISTENER: &[u8] = b"weftlink listener 1";
pub(super) const CONNECTOR: &[u8] = b"weftlink connector 1";

pub(super) const WRONG_SECRET: &str = "its WEFTLINK_SECRET is not ours; set the same at both ends";

type Mac = [u8; 32];

/// A socket that never blocks, and carries frames.
pub(super) struct Line {
    pub(super) socket: Socket,
    pub(super) other_end: SocketAddr,
    pub(super) arrived: Vec<u8>,
    pub(super) unsent: Vec<u8>,
}

impl Line {
    pub(super) fn new(socket: Socket, other_end: SocketAddr) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        socket.set_tcp_nodelay(true)?;
        Ok(Self { socket, other_end, arrived: Vec::new(), unsent: Vec::new() })
    }

    pub(super) fn dial(to: SocketAddr) -> io::Result<Self> {
        let socket = Socket::new(socket2::Domain::for_address(to), socket2::Type::STREAM, None)?;
        let line = Self::new(socket, to)?;
        match line.socket.connect(&to.into()) {
            Err(cause) if cause.raw_os_error() != Some(IN_PROGRESS) => Err(cause),
            _ => Ok(line),
        }
    }

    pub(super) fn queue(&mut self, body: &[u8]) {
        self.unsent.extend((body.len() as u32).to_le_bytes());
        self.unsent.extend(body);
    }

    /// Returns whether all that was queued has gone.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        while !self.unsent.is_empty() {
            match self.socket.send_with_flags(&self.unsent, NO_SIGNAL) {
                Ok(sent) => drop(self.unsent.drain(..sent)),
                Err(cause) if is_passing(&cause) => return Ok(false),
                Err(cause) => return Err(cause),
            }
        }
        Ok(true)
    }

    /// Sends what it can, and gives the next frame's body if that is whole.
    pub(super) fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.flush()?;
        loop {
            let len = wire::split::<u32>(&self.arrived).map(|(len, _)| len as usize);
            if len > Some(MAX_FRAME_BYTES) {
                return Err(io::Error::other("it does not speak Weftlink's protocol"));
            }
            let missing = 4 + len.unwrap_or(0) - self.arrived.len();
            if missing == 0 {
                return Ok(Some(std::mem::take(&mut self.arrived).split_off(4)));
            }
            let mut chunk = [0; 1024];
            match self.socket.read(&mut chunk[..missing.min(1024)]) {
                Ok(0) => {
                    return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed the socket"));
                }
                Ok(count) => self.arrived.extend(&chunk[..count]),
                Err(cause) if is_passing(&cause) => return Ok(None),
                Err(cause) => return Err(cause),
            }
        }
    }
}

const IN_PROGRESS: i32 = rustix::io::Errno::INPROGRESS.raw_os_error();
const NO_SIGNAL: i32 = rustix::net::SendFlags::NOSIGNAL.bits() as i32;

pub(super) fn is_passing(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Whether the other end took the connection, and then closed it.
pub(super) fn was_dropped(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
    )
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Challenge {
    nonce: Nonce,
    /// Two MACs, so that the connector can tell a stale ticket from another secret.
    of_ticket: Mac,
    of_both: Mac,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CardHead {
    /// Over the nonce that the other end sent last, and all that follows.
    mac: Mac,
    nonce: Nonce,
    context: [u8; 4],
    /// Masked, and all zeros where there is a shared secret.
    key: Key,
    lost: LostSessions,
}

#[derive(Clone, Copy)]
pub(super) enum Speaker {
    Listener,
    Connector,
}

impl Speaker {
    fn label(self) -> &'static [u8] {
        match self {
            Self::Listener => LISTENER,
            Self::Connector => CONNECTOR,
        }
    }
}

/// Signs and checks frames, by a ticket's key and the shared secret, if any.
pub(super) struct Seal {
    of_ticket: Secret,
    of_both: Secret,
    has_shared_secret: bool,
    /// Anyone has the key, so the listener signs nothing with the secret before the connector has.
    pub(super) is_public: bool,
}

impl Seal {
    pub(super) fn new(key: &Key, shared: Option<Secret>) -> Self {
        let both = shared.as_ref().map_or(*key, |shared| shared.sign(&[LISTENER, key]));
        let (of_ticket, of_both) = (Secret::from_key(key), Secret::from_key(&both));
        Self { of_ticket, of_both, has_shared_secret: shared.is_some(), is_public: false }
    }

    pub(super) fn challenge(&self, nonce: Nonce) -> Vec<u8> {
        let [of_ticket, of_both] = [&self.of_ticket, &self.of_both].map(|it| it.sign(&[&nonce]));
        let of_both = if self.is_public { [0; _] } else { of_both };
        bytemuck::bytes_of(&Challenge { nonce, of_ticket, of_both }).to_vec()
    }

    pub(super) fn read_challenge(&self, body: &[u8]) -> Result<Nonce, String> {
        let challenge = bytemuck::try_pod_read_unaligned::<Challenge>(body).ok();
        let challenge = challenge.filter(|it| self.of_ticket.verify(&[&it.nonce], &it.of_ticket));
        let challenge = challenge.ok_or(
            "it has been closed, and something else has its port: another program, another kind of \
             server, or another release of Weftlink",
        )?;
        if !self.is_public && !self.of_both.verify(&[&challenge.nonce], &challenge.of_both) {
            return Err(WRONG_SECRET.to_owned());
        }
        Ok(challenge.nonce)
    }

    /// Masks a key, or unmasks it.
    fn mask(&self, key: Key, speaker: Speaker, nonces: [&Nonce; 2]) -> Key {
        let mask = self.of_both.sign(&[b"mask", speaker.label(), nonces[0], nonces[1]]);
        std::array::from_fn(|index| key[index] ^ mask[index])
    }

    /// A card that answers the nonce `theirs`.
    pub(super) fn card(
        &self,
        card: &Card,
        speaker: Speaker,
        [theirs, ours]: [Nonce; 2],
    ) -> Vec<u8> {
        let key = card.key.map_or([0; _], |key| self.mask(key, speaker, [&theirs, &ours]));
        let context = card.context.to_le_bytes();
        let head = CardHead { mac: [0; _], nonce: ours, context, key, lost: card.lost };
        let mut body = [bytemuck::bytes_of(&head), &card.address.to_bytes()].concat();
        let (mac, signed) = body.split_at_mut(size_of::<Mac>());
        mac.copy_from_slice(&self.of_both.sign(&[speaker.label(), &theirs, signed]));
        body
    }

    /// Reads a card that must answer the nonce `ours`. Gives its own nonce too.
    pub(super) fn read_card(
        &self,
        body: &[u8],
        speaker: Speaker,
        ours: Nonce,
    ) -> Result<(Card, Nonce), String> {
        let is_signed = |(head, _): &(CardHead, _)| {
            self.of_both.verify(&[speaker.label(), &ours, &body[size_of::<Mac>()..]], &head.mac)
        };
        let (head, address) =
            wire::split(body).filter(is_signed).ok_or("it does not have the ticket's key")?;
        let address = Address::from_bytes(address).map_err(|cause| cause.to_string())?;
        let key = Some(self.mask(head.key, speaker, [&ours, &head.nonce]));
        let key = key.filter(|_| !self.has_shared_secret);
        let context = u32::from_le_bytes(head.context);
        Ok((Card { address, key, context, lost: head.lost }, head.nonce))
    }
}
