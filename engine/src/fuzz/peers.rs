//! The other ends of the links. They know the secret, and say what a script tells them to.

use weftlink_bootstrap::Secret;
use weftlink_transport::fuzz::Input;

use super::fabric::{Due, MAX_PAYLOAD, State};
use crate::wire::{self, EndpointId, Header, Hello, Nonce, Place, Query, Selection, kind};

/// A number in a script is itself if it is below these. They stand for the victim's window, the name
/// of the n-th link, the n-th last op that the victim has named, the n-th of [`EDGES`] with the two
/// numbers above it and the one below, two bytes that are shifted, and eight bytes.
pub(super) const WINDOW: u8 = 0x80;
pub(super) const LINK_NAME: u8 = 0x81;
pub(super) const LAST_OP: u8 = 0x90;
pub(super) const EDGE: u8 = 0xa0;
const SHIFTED: u8 = 0xe0;
const RAW: u8 = 0xff;

/// The lengths of the victim's buffers, and other numbers at which something changes.
pub(super) const EDGES: [u64; 16] = [
    0,
    100,
    1024,
    MAX_PAYLOAD as u64,
    70_000,
    128 << 10,
    140_000,
    400_000,
    1 << 16,
    1 << 19,
    2 << 20,
    1 << 31,
    1 << 32,
    1 << 40,
    1 << 63,
    u64::MAX - 7,
];

pub(super) fn secret() -> Secret {
    Secret::from_key(&[1; 32])
}

/// A peer's end of a link.
#[derive(Default)]
struct End {
    hello: Option<Hello>,
    was_dialled: bool,
    acceptor_nonce: Nonce,
    /// How many greetings it has said in their order.
    greetings: u8,
    sequence: u32,
}

#[derive(Default)]
pub(super) struct Peers {
    pub(super) victim: EndpointId,
    pub(super) window: u64,
    /// Two ranks, one on each side of the victim's id, and a peer that it has not been told of.
    pub(super) ids: [EndpointId; 3],
    /// The sequence numbers of their rails.
    sequences: [u32; 3],
    ends: Vec<End>,
    ops: Vec<u64>,
    last_greeting: Vec<u8>,
    /// Whether any has shown that it knows the secret.
    pub(super) has_proved: bool,
}

impl Peers {
    pub(super) fn add_link(&mut self) {
        self.ends.push(End::default());
    }

    pub(super) fn number(&self, input: &mut Input<'_>) -> u64 {
        let nth_from = |byte: u8, first: u8| usize::from(byte - first);
        match input.byte() {
            byte @ ..WINDOW => byte.into(),
            WINDOW => self.window,
            byte @ LINK_NAME..LAST_OP => self.link_name(nth_from(byte, LINK_NAME)),
            byte @ LAST_OP..EDGE => {
                *self.ops.iter().nth_back(nth_from(byte, LAST_OP)).unwrap_or(&0)
            }
            byte @ EDGE..SHIFTED => EDGES[nth_from(byte, EDGE) / 4]
                .wrapping_add_signed([0, 1, 2, -1][byte as usize % 4]),
            byte @ SHIFTED..RAW => u64::from(u16::from_le_bytes(input.array())) << (byte - SHIFTED),
            RAW => input.u64(),
        }
    }

    fn link_name(&self, link: usize) -> u64 {
        self.ends.get(link).and_then(|end| end.hello).map_or(0, |hello| hello.link_name())
    }

    /// Whose the link is, and whether that peer has greeted on it as far as it must.
    fn owner(&self, link: usize) -> Option<(usize, bool)> {
        let End { hello, was_dialled, greetings, .. } = self.ends[link];
        let id = if was_dialled { hello?.acceptor } else { hello?.connector };
        let due = if was_dialled { 1 } else { 2 } + u8::from(id < self.victim);
        Some((self.ids.iter().position(|&it| it == id)?, greetings >= due))
    }

    fn sequence(&mut self, link: usize) -> &mut u32 {
        let is_rail = self.ends[link].hello.is_some_and(|hello| hello.place.rails() > 1);
        match self.owner(link) {
            Some((peer, true)) if is_rail => &mut self.sequences[peer],
            _ => &mut self.ends[link].sequence,
        }
    }
}

impl State {
    /// Takes what the victim has sent.
    pub(super) fn hear(&mut self, link: usize, header: Header, payload: &[u8]) {
        let Peers { ends, ops, last_greeting, has_proved, .. } = &mut self.peers;
        let is_open_to_all = [kind::HELLO, kind::CHALLENGE, kind::FAREWELL].contains(&header.kind);
        assert!(*has_proved || is_open_to_all, "a stranger was sent kind {}", header.kind);
        let end = &mut ends[link];
        match header.kind {
            kind::HELLO => (end.hello, end.was_dialled) = (wire::split(payload).unzip().0, true),
            kind::CHALLENGE => end.acceptor_nonce = wire::split(payload).unwrap().0,
            kind::OFFER | kind::QUERY => ops.push(wire::split(payload).unwrap().0),
            kind::ACCEPT => ops.push(header.stamp),
            kind::HALT => ops.push(header.tag),
            _ => {}
        }
        if header.kind >= kind::HELLO {
            payload.clone_into(last_greeting);
        }
        if let (kind::QUERY, Some((Query { op, action: Query::ATTACH, .. }, _))) =
            (header.kind, wire::split(payload))
            && let Some(key) = self.window_key.clone()
        {
            self.say_next(link, Header::new(kind::REPLY, op, 0), key);
        }
    }

    fn say_next(&mut self, link: usize, header: Header, payload: Vec<u8>) {
        let sequence = self.peers.sequence(link);
        let header = Header { sequence: *sequence, ..header };
        *sequence += 1;
        self.queue(link, Due::Message(header.to_raw(), payload));
    }

    /// Says anything. Its sequence number may be off, and may not count.
    pub(super) fn say(&mut self, link: usize, input: &mut Input<'_>) {
        let (kind, peers) = (input.byte(), &mut self.peers);
        let [tag, stamp, context, credit, skip] = [(); _].map(|()| peers.number(input));
        let counts = input.choice([1, 0, 2, 1, 1, 1, 1, 1]);
        let mut payload = Vec::new();
        (0..input.byte() % 8).for_each(|_| payload.extend(peers.number(input).to_le_bytes()));
        let len = input.byte();
        payload.extend(input.bytes(len.into()));
        let padding = peers.number(input).min((MAX_PAYLOAD - payload.len()) as u64);
        payload.extend(vec![1; padding as usize]);

        let next = peers.sequence(link);
        let (sequence, credit) = (next.wrapping_add(skip as u32), credit as u16);
        *next += counts;
        let header = Header { kind, credit, sequence, tag, stamp, context: context as u32 };
        self.queue(link, Due::Message(header.to_raw(), payload));
    }

    /// Says the greeting that is due, rightly signed. An input of zeros makes it an honest one.
    pub(super) fn greet(&mut self, link: usize, input: &mut Input<'_>) {
        let (peers, lane) = (&mut self.peers, self.links[link].lane);
        let (connector, session) = (input.choice(peers.ids), peers.link_name(input.byte().into()));
        let [rail, rails, name, damage] = input.array().map(usize::from);
        let [is_established, is_echo] = input.flags();
        let stamp = 10f64.to_bits() ^ peers.number(input);
        if peers.owner(link).is_some_and(|(_, has_greeted)| has_greeted) {
            return;
        }
        let end = &mut peers.ends[link];
        let place = Place::new(lane ^ rail, self.settings.rails ^ rails);
        let (acceptor, nonce) = (peers.victim, [((link + 1) ^ name) as u8; _]);
        let hello = *end.hello.get_or_insert(Hello { connector, acceptor, nonce, place });
        let (hello, nonce) = (bytemuck::bytes_of(&hello), &end.acceptor_nonce[..]);
        let (kind, mut payload) = match (end.was_dialled, end.greetings) {
            (false, 0) => {
                (kind::HELLO, [hello, &secret().sign(&[b"weftlink link 1 hello", hello])].concat())
            }
            (true, 0) => {
                let mac = secret().sign(&[b"weftlink link 1 acceptor", hello, nonce]);
                (kind::CHALLENGE, [nonce, &mac].concat())
            }
            (false, 1) => {
                (kind::PROOF, secret().sign(&[b"weftlink link 1 connector", hello, nonce]).into())
            }
            _ => {
                let selection = Selection { session, is_established: is_established.into() };
                (kind::SELECT, bytemuck::bytes_of(&selection).into())
            }
        };
        // Neither damage nor the victim's own signatures prove anything.
        let len = payload.len();
        if is_echo {
            payload = peers.last_greeting[peers.last_greeting.len().saturating_sub(len)..].into();
        } else if damage > 0 {
            payload[damage % len] ^= 1;
        } else {
            peers.has_proved |= kind == kind::CHALLENGE || kind == kind::PROOF;
        }
        let header = Header { context: wire::VERSION.into(), ..Header::new(kind, 0, stamp) };
        self.say_next(link, header, payload);
        self.peers.ends[link].greetings += 1;
    }
}
