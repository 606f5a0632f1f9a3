//! Giving up a send or a receive at every stage of its transfer.
//!
//! A node checks by itself that a buffer is neither read nor written once it is back.

use fastrand::Rng;
use weftlink_engine::{Envelope, Error, Selector};

use crate::fabric::{Fabric, how_many};
use crate::node::{Node, assert_ranks_can_send, finish, job};

const SENDER: usize = 0;
const RECEIVER: usize = 1;
/// Whole, in fragments, by rendezvous, and long enough for TCP to write.
const LENS: [usize; 4] = [100, 60_000, 300_000, 1_100_000];

#[derive(Clone, Copy, Debug)]
struct Case {
    len: usize,
    quitters: &'static [usize],
    /// Whether the buffer is taken back at once, without the peer's help.
    forced: bool,
    /// How often each end polls before the withdrawal.
    polls: usize,
}

#[derive(PartialEq)]
enum Verdict {
    Withdrawn,
    /// There was nothing left to withdraw.
    TooLate,
    LinkClosed,
}

impl Case {
    fn run(self, nodes: &mut [Node; 2], random: &mut Rng) -> Verdict {
        let to = nodes[SENDER].peers[RECEIVER];
        let from = Selector { peer: Some(nodes[RECEIVER].peers[SENDER]), context: 0, tag: None };
        let (first, second) = (random.u64(..), random.u64(..));
        let stamped = |stamp| Envelope { stamp, ..Envelope::default() };

        let send = nodes[SENDER].send(to, stamped(first), self.len);
        let unexpected_for = if random.bool() { 0 } else { random.usize(..=self.polls) };
        (0..unexpected_for).for_each(|_| nodes.iter().for_each(Node::progress));
        let mut receive = nodes[RECEIVER].receive(from, self.len);
        (unexpected_for..self.polls).for_each(|_| nodes.iter().for_each(Node::progress));
        let ops = [send, receive];
        if (0..2).all(|owner| nodes[owner].result(ops[owner]).is_some_and(|end| end.is_ok())) {
            return Verdict::TooLate;
        }
        for &quitter in self.quitters {
            nodes[quitter].withdraw(ops[quitter]);
            if self.forced {
                nodes[quitter].force_end(ops[quitter]);
            }
        }

        // The first message is received whole or not at all, and then comes the second.
        let later_send = nodes[SENDER].send(to, stamped(second), self.len);
        let mut verdict = Verdict::Withdrawn;
        for attempt in 0.. {
            match finish(nodes, RECEIVER, receive) {
                Ok(got) if got.stamp == second => break,
                Ok(got) => assert_eq!(got.stamp, first),
                Err(Error::StaleRequest) if self.quitters.contains(&RECEIVER) => {}
                Err(Error::Abandoned { .. }) if self.quitters.contains(&SENDER) => {}
                Err(Error::PeerLost { .. }) if self.forced => {
                    verdict = Verdict::LinkClosed;
                    break;
                }
                Err(error) => panic!("{self:?}: {error}"),
            }
            assert!(attempt < 2, "{self:?}: a message came twice");
            receive = nodes[RECEIVER].receive(from, self.len);
        }
        let ends = [send, later_send].map(|op| finish(nodes, SENDER, op));
        if verdict == Verdict::Withdrawn {
            let is_fitting = match ends[0] {
                Ok(_) => true,
                Err(Error::StaleRequest) => self.quitters.contains(&SENDER),
                Err(Error::Abandoned { .. }) => self.quitters.contains(&RECEIVER),
                Err(_) => false,
            };
            assert!(is_fitting && ends[1].is_ok(), "{self:?}: {ends:?}");
            assert_ranks_can_send(nodes, RECEIVER, SENDER, 8);
        }
        verdict
    }
}

fn connected_pair(fabric: Fabric) -> [Node; 2] {
    let mut nodes = job(fabric);
    assert_ranks_can_send(&mut nodes, SENDER, RECEIVER, 0);
    nodes
}

fn withdraw_at_every_stage(quitters: &'static [usize]) {
    Fabric::for_each(|fabric, random| {
        let mut nodes = connected_pair(fabric);
        for (len, forced) in LENS.into_iter().flat_map(|len| [(len, false), (len, true)]) {
            let mut polls = 0;
            loop {
                match (Case { len, quitters, forced, polls }).run(&mut nodes, random) {
                    Verdict::Withdrawn => {}
                    Verdict::TooLate => break,
                    Verdict::LinkClosed => nodes = connected_pair(fabric),
                }
                nodes.iter_mut().for_each(Node::free_buffers);
                // The stages at the start are short, and the rest is one long stream.
                polls += 1 + random.usize(..=polls * 4 / how_many(1, 8) as usize);
            }
        }
    });
}

#[test]
fn the_sender_withdraws() {
    withdraw_at_every_stage(&[SENDER]);
}

#[test]
fn the_receiver_withdraws() {
    withdraw_at_every_stage(&[RECEIVER]);
}

#[test]
fn both_withdraw() {
    withdraw_at_every_stage(&[SENDER, RECEIVER]);
}

#[test]
fn operations_that_are_withdrawn_before_there_is_a_link_leave_no_trace() {
    Fabric::for_each(|fabric, _| {
        let mut nodes = job::<2>(fabric);
        let peer = nodes[0].peers[1];
        let send = nodes[0].send(peer, Envelope::default(), 300_000);
        let receive = nodes[0].receive(Selector { peer: Some(peer), context: 0, tag: None }, 8);
        for op in [send, receive] {
            nodes[0].withdraw(op);
            assert!(matches!(nodes[0].result(op), Some(Err(Error::StaleRequest))));
        }
        let peer = nodes[1].peers[0];
        nodes[1].send(peer, Envelope::default(), 8);
        assert_ranks_can_send(&mut nodes, 0, 1, 8);
        assert_ranks_can_send(&mut nodes, 1, 0, 8);
        let waiting =
            nodes.each_ref().map(|node| node.with(|endpoint| endpoint.waiting(0).count()));
        assert_eq!(waiting, [1, 0]);
    });
}
