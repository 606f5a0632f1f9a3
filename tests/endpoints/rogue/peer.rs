//! A peer that speaks the wire format by hand, and so can say anything.

use weftlink_bootstrap::Secret;
use weftlink_engine::{Endpoint, PeerId};
use weftlink_transport::{Capabilities, Event, LinkId, Post, SendOptions, Transport};

use crate::fabric::{Fabric, options};
use crate::node::{Node, SECRET, eventually};

/// Like the header's layout below, these repeat the engine's `wire`.
pub(super) mod kind {
    pub(crate) const EAGER: u8 = 1;
    pub(crate) const OFFER: u8 = 2;
    pub(crate) const MORE: u8 = 3;
    pub(crate) const ACCEPT: u8 = 4;
    pub(crate) const DATA: u8 = 5;
    pub(crate) const DONE: u8 = 6;
    pub(crate) const WITHDRAW: u8 = 7;
    pub(crate) const CREDIT: u8 = 8;
    pub(crate) const ABORT: u8 = 9;
    pub(crate) const PUT: u8 = 16;
    pub(crate) const QUERY: u8 = 17;
    pub(crate) const REPLY: u8 = 18;
    pub(crate) const HELLO: u8 = 32;
    pub(crate) const CHALLENGE: u8 = 33;
    pub(crate) const PROOF: u8 = 34;
    pub(crate) const SELECT: u8 = 35;
}

#[derive(Clone, Debug, Default)]
pub(super) struct Packet {
    pub(super) kind: u8,
    pub(super) credit: u16,
    /// Added to the right sequence number.
    pub(super) skip: u32,
    pub(super) context: u32,
    pub(super) tag: u64,
    pub(super) stamp: u64,
    pub(super) payload: Vec<u8>,
}

impl Packet {
    pub(super) fn new(kind: u8, tag: u64, stamp: u64, payload: &[u8]) -> Self {
        Self { kind, tag, stamp, payload: payload.to_vec(), ..Self::default() }
    }
}

pub(super) fn words(words: &[u64]) -> &[u8] {
    bytemuck::cast_slice(words)
}

pub(super) struct Rogue {
    transport: Box<dyn Transport>,
    link: LinkId,
    next_sequence: u32,
    /// The ids of both ends, a nonce, and rail 0 of 1.
    hello: Vec<u8>,
    /// What the victim has sent, with at most the start of each payload.
    pub(super) heard: Vec<Packet>,
    pub(super) is_cut_off: bool,
}

impl Rogue {
    /// Makes a link, and says nothing yet.
    pub(super) fn connect(fabric: Fabric, victim: &Node) -> Self {
        let address = victim.address().to_bytes();
        let (victim_id, lane) = address[1..].split_at(16);
        let mut transport = fabric.backend().open_preferred(&options()).unwrap();
        // The fields of its first lane are a backend, a device and an address.
        let skip = |fields: &[u8]| fields[usize::from(fields[0]) + 1..].to_vec();
        let field = skip(&skip(lane));
        let link = transport.connect(&field[1..=usize::from(field[0])]).unwrap();
        // The higher id leaves the choice of the link to the victim.
        let hello =
            [&[0xff; 8], &fastrand::u64(..).to_le_bytes(), victim_id, &[7; 16], &[0, 1]].concat();
        Self { transport, link, next_sequence: 0, hello, heard: Vec::new(), is_cut_off: false }
    }

    /// Connects, and proves that it knows the secret. Returns the victim's id for it.
    pub(super) fn join(fabric: Fabric, victim: &Node) -> (Self, PeerId) {
        let mut rogue = Self::connect(fabric, victim);
        let proof = rogue.greet(victim);
        rogue.say(victim, &proof);
        rogue.hear(victim, kind::SELECT);
        let peer = eventually(|| {
            rogue.drive(victim);
            victim.with(Endpoint::accept)
        });
        (rogue, peer)
    }

    pub(super) fn hello_by(&self, secret: &str) -> Packet {
        let mac = Secret::new(secret).unwrap().sign(&[b"weftlink link 1 hello", &self.hello]);
        Packet { context: 1, ..Packet::new(kind::HELLO, 0, 0, &[&self.hello[..], &mac].concat()) }
    }

    /// Says hello, and returns the right answer to the challenge.
    pub(super) fn greet(&mut self, victim: &Node) -> Packet {
        self.say(victim, &self.hello_by(SECRET));
        let challenge = self.hear(victim, kind::CHALLENGE).payload;
        let signed = [b"weftlink link 1 connector", &self.hello[..], &challenge[..16]];
        Packet::new(kind::PROOF, 0, 0, &Secret::new(SECRET).unwrap().sign(&signed))
    }

    pub(super) fn is_ordered(&self) -> bool {
        self.transport.attributes().capabilities.contains(Capabilities::ORDERED)
    }

    pub(super) fn max_payload(&self) -> usize {
        self.transport.attributes().max_payload
    }

    /// Sends, unless it has been cut off. It listens only when the link is busy.
    pub(super) fn say(&mut self, victim: &Node, packet: &Packet) {
        let header = [
            &[packet.kind, 0][..],
            &packet.credit.to_le_bytes(),
            &self.next_sequence.wrapping_add(packet.skip).to_le_bytes(),
            &packet.tag.to_le_bytes(),
            &packet.stamp.to_le_bytes(),
            &packet.context.to_le_bytes(),
        ];
        let header = header.concat().try_into().unwrap();
        self.next_sequence += 1;
        eventually(|| {
            let post =
                self.transport.send(self.link, &header, &packet.payload, SendOptions::default());
            if !matches!(post, Ok(Post::Done)) {
                self.drive(victim);
                return self.is_cut_off.then_some(());
            }
            Some(())
        });
    }

    /// Lets both ends take a step.
    pub(super) fn drive(&mut self, victim: &Node) {
        victim.with(Endpoint::catch_up);
        self.transport.maintain();
        while let Some(event) = self.transport.poll() {
            match event {
                Event::Message { header, payload, .. } => {
                    let word = |at: usize| bytemuck::pod_read_unaligned(&header[at..at + 8]);
                    let start = &payload[..payload.len().min(64)];
                    self.heard.push(Packet::new(header[0], word(8), word(16), start));
                }
                Event::Closed { .. } => self.is_cut_off = true,
                _ => {}
            }
        }
    }

    pub(super) fn hear(&mut self, victim: &Node, kind: u8) -> Packet {
        eventually(|| {
            self.drive(victim);
            let at = self.heard.iter().position(|packet| packet.kind == kind);
            assert!(at.is_some() || !self.is_cut_off, "cut off; has the wire format changed?");
            Some(self.heard.remove(at?))
        })
    }

    #[track_caller]
    pub(super) fn wait_to_be_cut_off(&mut self, victim: &Node) {
        eventually(|| {
            self.drive(victim);
            self.is_cut_off.then_some(())
        });
    }
}
