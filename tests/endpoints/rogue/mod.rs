//! A broken peer costs its victim one link, and nothing else.

mod peer;
mod random;
mod strangers;

use weftlink_engine::{Channel, Endpoint, Envelope, Error, Selector, Window, WindowBuilder};
use weftlink_transport::fuzz::heap;

use self::peer::{Packet, Rogue, kind, words};
use crate::fabric::Fabric;
use crate::node::{Node, assert_ranks_can_send, finish, job};

/// The word that says that the window is open lies right behind it, where an overrun would land.
const WINDOW_BYTES: usize = 1024;
/// Several times what a peer's credit allows.
const MEMORY_BOUND: usize = 48 << 20;

#[global_allocator]
static ALLOCATOR: heap::Measuring = heap::Measuring;

#[test]
fn memory_that_has_been_freed_again_is_measured() {
    heap::assert_is_measured();
}

/// A node with a window, and an honest peer of it.
struct Victim {
    window: Window,
    window_id: u64,
    nodes: [Node; 2],
}

impl Victim {
    fn new(fabric: Fabric) -> Self {
        let mut nodes = job(fabric);
        let channel = Channel::new(nodes[0].endpoint.clone(), 500, vec![nodes[0].peers[0]]);
        let builder = WindowBuilder::new(&channel, WINDOW_BYTES).unwrap();
        let descriptor = builder.descriptor();
        let window_id = bytemuck::pod_read_unaligned(&descriptor[8..16]);
        assert_ranks_can_send(&mut nodes, 0, 1, 0);
        Self { window: builder.finish(&[descriptor]).unwrap(), window_id, nodes }
    }

    fn node(&mut self) -> &mut Node {
        &mut self.nodes[0]
    }

    /// Returns what the window holds.
    fn assert_unharmed(&mut self) -> Vec<u8> {
        self.node().checks_contents = true;
        assert_ranks_can_send(&mut self.nodes, 0, 1, 100);
        assert_ranks_can_send(&mut self.nodes, 1, 0, 300_000);
        self.nodes.iter_mut().for_each(Node::free_buffers);
        let mut contents = vec![0u8; WINDOW_BYTES];
        self.window.get(&mut contents, 0, 0).unwrap();
        contents
    }
}

/// The ops that the victim has under way with the rogue.
struct Targets {
    window: u64,
    /// Offered, and not accepted.
    send: u64,
    /// Of `ACCEPTED_BYTES`, none of which have come.
    receive: u64,
    /// A jump in sequence numbers that the fabric could not have caused.
    gap: u32,
}

const ACCEPTED_BYTES: usize = 100;

fn offer(tag: u64, op: u64, len: u64, eager: u64) -> Packet {
    Packet::new(kind::OFFER, tag, 0, words(&[op, len, eager]))
}

fn violations(Targets { window, send, receive, gap }: Targets) -> Vec<Vec<Packet>> {
    let (end, packet) = (WINDOW_BYTES as u64, Packet::new);
    let query = |offset, action, operand| {
        vec![packet(kind::QUERY, window, offset, words(&[1, action, operand, 0]))]
    };
    vec![
        vec![packet(0, 0, 0, &[])],
        vec![packet(200, 0, 0, &[])],
        vec![packet(kind::HELLO, 0, 0, &[0; 48])],
        vec![Packet { skip: gap, ..packet(kind::EAGER, 9, 0, &[]) }],
        vec![Packet { skip: u32::MAX, ..packet(kind::EAGER, 9, 0, &[]) }],
        vec![packet(kind::OFFER, 9, 0, &[1; 23])],
        vec![offer(9, 1, 10, 11)],
        vec![offer(9, 1, u64::MAX, u64::MAX)],
        vec![offer(9, 1, 10, 5), packet(kind::MORE, 1, 0, &[1; 6])],
        vec![packet(kind::DATA, receive, 0, &[1; ACCEPTED_BYTES + 1])],
        vec![packet(kind::DATA, receive, 0, &[1; 60]), packet(kind::DATA, receive, 0, &[1; 60])],
        vec![packet(kind::DATA, send, 0, &[1; 8])],
        vec![packet(kind::ACCEPT, receive, 1, &[])],
        vec![packet(kind::ACCEPT, send, 1, &[1; 1000])],
        vec![packet(kind::DONE, receive, 0, &[])],
        vec![packet(kind::REPLY, receive, 0, &[1; 8])],
        vec![packet(kind::ABORT, 0, 0, &[1; 15])],
        vec![packet(kind::PUT, window, end - 4, &[[1; 4], [0; 4]].concat())],
        vec![packet(kind::PUT, window, u64::MAX - 3, &[1; 8])],
        vec![packet(kind::QUERY, window, 0, &[1; 31])],
        query(1, 1, end),
        query(8, 1, u64::MAX),
        query(end, 2, u64::MAX),
        query(4, 2, 1),
        query(0, 99, 0),
    ]
}

#[test]
fn each_violation_ends_the_link_and_fails_that_peers_operations() {
    for fabric in Fabric::plain() {
        let mut victim = Victim::new(fabric);
        for index in 0..violations(Targets { window: 0, send: 0, receive: 0, gap: 0 }).len() {
            println!("{fabric:?}, violation {index}");
            let (window, node) = (victim.window_id, victim.node());
            let (mut rogue, peer) = Rogue::join(fabric, node);
            let selector = Selector { peer: Some(peer), context: 0, tag: Some(1) };
            let ops = [
                node.send(peer, Envelope::default(), 300_000),
                node.receive(selector, ACCEPTED_BYTES),
            ];
            rogue.say(node, &offer(1, 7, ACCEPTED_BYTES as u64, 0));
            let send = bytemuck::pod_read_unaligned(&rogue.hear(node, kind::OFFER).payload[..8]);
            let receive = rogue.hear(node, kind::ACCEPT).stamp;
            let gap = if rogue.is_ordered() { 1 } else { 1 << 30 };
            for packet in &violations(Targets { window, send, receive, gap })[index] {
                rogue.say(node, packet);
            }
            rogue.wait_to_be_cut_off(node);
            for op in ops {
                let result = finish(&mut victim.nodes, 0, op);
                assert!(matches!(result, Err(Error::PeerLost { .. })), "{result:?}");
            }
            assert_eq!(victim.assert_unharmed(), [0; WINDOW_BYTES]);
        }
    }
}

#[test]
fn nothing_is_believed_before_the_proof() {
    for fabric in Fabric::plain() {
        let mut victim = Victim::new(fabric);
        let (put, eager) = (
            Packet::new(kind::PUT, victim.window_id, 0, &[1; 8]),
            Packet::new(kind::EAGER, 0, 0, &[1; 8]),
        );
        let mut earlier_proof = Rogue::connect(fabric, victim.node()).greet(victim.node());
        earlier_proof.context = 1;
        let greetings = [kind::HELLO, kind::CHALLENGE, kind::PROOF, kind::SELECT];
        let empty = greetings.map(|kind| Packet { context: 1, ..Packet::new(kind, 0, 0, &[]) });
        for packet in [put, eager, earlier_proof].iter().chain(&empty) {
            for says_hello in [false, true] {
                let node = victim.node();
                let mut rogue = Rogue::connect(fabric, node);
                if says_hello {
                    rogue.greet(node);
                }
                rogue.say(node, packet);
                rogue.wait_to_be_cut_off(node);
                assert_eq!(
                    node.with(|endpoint| (endpoint.accept(), endpoint.waiting(0).count())),
                    (None, 0)
                );
            }
        }
        assert_eq!(victim.assert_unharmed(), [0; WINDOW_BYTES]);
    }
}

#[test]
fn a_flood_that_ignores_credit_is_cut_off_within_bounded_memory() {
    let floods = [
        Packet::new(kind::EAGER, 0, 0, &[]),
        Packet::new(kind::EAGER, 0, 0, &[1]),
        Packet::new(kind::EAGER, 0, 0, &[1; 16_385]),
        offer(0, 1, 1 << 40, 0),
        offer(0, 1, 1 << 40, (1 << 20) + 1),
    ];
    for fabric in Fabric::plain() {
        let mut victim = Victim::new(fabric);
        for flood in &floods {
            let node = victim.node();
            let (mut rogue, peer) = Rogue::join(fabric, node);
            let mut flood = flood.clone();
            flood.payload.truncate(rogue.max_payload());
            let growth = heap::peak_growth(|| {
                for _ in 0..200_000 {
                    if !rogue.is_cut_off {
                        rogue.say(node, &flood);
                    }
                }
                rogue.wait_to_be_cut_off(node);
            });
            assert!(growth < MEMORY_BOUND, "{growth} bytes for kind {}", flood.kind);
            node.with(|endpoint| endpoint.remove_peer(peer));
            node.with(Endpoint::catch_up);
            victim.assert_unharmed();
        }
    }
}
