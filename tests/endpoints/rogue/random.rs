//! Seeded messages that are nearly right, since wholly random ones end the link at the first.

use fastrand::Rng;
use weftlink_engine::{Envelope, Selector};

use super::peer::{Packet, Rogue, kind, words};
use super::{MEMORY_BOUND, Victim, WINDOW_BYTES, heap};
use crate::fabric::{Fabric, how_many};
use crate::node::finish;

const LENS: [usize; 6] = [0, 1, 100, 1000, 70_000, 800_000];
/// Messages, by which a rogue has had operations under way.
const LONG_LIFE: usize = 15;

struct Inventor<'a> {
    random: &'a mut Rng,
    window: u64,
    /// The ops that the victim has named.
    victim_ops: Vec<u64>,
}

impl Inventor<'_> {
    /// Mostly `usual`, and otherwise something near an edge.
    fn mostly(&mut self, usual: u64) -> u64 {
        let edges = [0, 1, WINDOW_BYTES as u64, 1 << 32, 1 << 63, usual, self.random.u64(..)];
        match self.random.u8(..16) {
            0 => self.random.choice(edges).unwrap().wrapping_add_signed(self.random.i64(-8..8)),
            _ => usual,
        }
    }

    fn below(&mut self, limit: u64) -> u64 {
        let usual = self.random.u64(..limit);
        self.mostly(usual)
    }

    fn victim_op(&mut self) -> u64 {
        let usual = self.random.choice(&self.victim_ops).copied().unwrap_or(0);
        self.mostly(usual)
    }

    fn bytes(&mut self, most: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.random.usize(..=most) >> self.random.u32(..6)];
        self.random.fill(&mut bytes);
        bytes
    }

    fn packet(&mut self, max_payload: usize) -> Packet {
        let (tag, own_op, window) =
            (self.below(3), 1 + self.below(3) % 9, self.mostly(self.window));
        let mut packet = match self.random.u8(..16) {
            0 | 1 => Packet::new(kind::EAGER, tag, 0, &self.bytes(max_payload.min(2000))),
            2..=4 => {
                let len = self.random.choice(LENS).unwrap() as u64;
                let eager = self.random.choice([0, len.min(300), len.min(70_000)]).unwrap();
                let key = if eager == 0 { self.bytes(40) } else { Vec::new() };
                let offer = [own_op, self.mostly(len), self.mostly(eager)];
                Packet::new(kind::OFFER, tag, 0, &[words(&offer), &key].concat())
            }
            5 | 6 => Packet::new(kind::MORE, own_op, 0, &self.bytes(300)),
            7 => Packet::new(kind::ACCEPT, self.victim_op(), own_op, &self.bytes(60)),
            8 | 9 => Packet::new(kind::DATA, self.victim_op(), 0, &self.bytes(1000)),
            10 => {
                let kind = self.random.choice([kind::DONE, kind::REPLY, kind::CREDIT]).unwrap();
                Packet::new(kind, self.victim_op(), self.below(3), &self.bytes(16))
            }
            11 => Packet::new(kind::WITHDRAW, own_op, 0, &[]),
            12 => Packet::new(kind::PUT, window, self.below(900), &self.bytes(200)),
            13 | 14 => {
                let query = [own_op, 1 + self.below(5) % 9, self.below(200), self.below(2)];
                Packet::new(kind::QUERY, window, self.below(110).wrapping_mul(8), words(&query))
            }
            _ => Packet::new(kind::ABORT, tag, 0, &self.bytes(1000)),
        };
        packet.credit = self.mostly(0) as u16;
        match self.random.u8(..100) {
            0 => packet.kind = self.random.u8(..),
            1 => packet.skip = self.random.u32(..) >> self.random.u32(..32),
            2 => packet.payload = self.bytes(max_payload),
            _ => {}
        }
        // An abort lasts, and the next rogue needs context 0 too.
        if packet.kind == kind::ABORT {
            packet.context = 2;
        }
        packet
    }

    fn learn(&mut self, heard: Packet) {
        match heard.kind {
            kind::OFFER => self.victim_ops.push(bytemuck::pod_read_unaligned(&heard.payload[..8])),
            kind::ACCEPT => self.victim_ops.push(heard.stamp),
            _ => {}
        }
    }
}

/// One rogue's life. Returns how many messages it sent.
fn suffer(victim: &mut Victim, fabric: Fabric, random: &mut Rng) -> usize {
    let (window, node) = (victim.window_id, victim.node());
    let (mut rogue, peer) = Rogue::join(fabric, node);
    let mut inventor = Inventor { random, window, victim_ops: Vec::new() };
    let (mut ops, mut sent) = (Vec::new(), 0);
    node.checks_contents = false;
    while !rogue.is_cut_off && sent < 100 {
        let random = &mut *inventor.random;
        let (len, tag, context) =
            (random.choice(LENS).unwrap(), random.u64(..3), random.u32(..8) / 7 * 2);
        match random.u8(..8) {
            0 => ops.push(node.send(peer, Envelope { context, tag, stamp: 0 }, len)),
            1..=3 => {
                let tag = random.bool().then_some(tag);
                ops.push(node.receive(Selector { peer: Some(peer), context, tag }, len));
            }
            4 if random.bool() => random.choice(&ops).into_iter().for_each(|&op| node.withdraw(op)),
            _ => {}
        }
        rogue.say(node, &inventor.packet(rogue.max_payload()));
        sent += 1;
        if inventor.random.bool() {
            rogue.drive(node);
        }
        rogue.heard.drain(..).for_each(|heard| inventor.learn(heard));
        ops.retain(|&op| node.result(op).is_none());
    }
    // Whatever it has said, its end is the end of every operation with it.
    drop(rogue);
    for op in ops {
        let _ = finish(&mut victim.nodes, 0, op);
    }
    victim.node().with(|endpoint| endpoint.remove_peer(peer));
    sent
}

#[test]
fn random_messages_do_no_harm() {
    Fabric::for_each(|fabric, random| {
        let (mut victim, rogues, mut lives) = (Victim::new(fabric), how_many(15, 150), Vec::new());
        let growth = heap::peak_growth(|| {
            // How long a rogue lasts also depends on timing, so more come until one has lasted.
            while (lives.len() as u64) < rogues || lives.iter().all(|&sent| sent < LONG_LIFE) {
                assert!(lives.len() < 500, "the rogues were cut off too soon to test much");
                lives.push(suffer(&mut victim, fabric, random));
                victim.assert_unharmed();
            }
        });
        assert!(growth < MEMORY_BOUND, "{growth} bytes");
    });
}
