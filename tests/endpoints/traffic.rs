//! Random sends and receives, against a model of matching.

use fastrand::Rng;
use weftlink_engine::{Envelope, Error, Selector};

use crate::common::scaled;
use crate::fabric::{Fabric, how_many};
use crate::node::{Node, Op, assert_ranks_can_send, finish, job};

const RANKS: usize = 3;
/// Its receives name their source, so what matches does not depend on when a message arrives.
const RACING: u32 = 0;
/// Its receives may take any source, so each message is let arrive before the next step.
const PACED: u32 = 1;

#[derive(Clone, Copy, Debug)]
struct Message {
    from: usize,
    envelope: Envelope,
    len: usize,
    op: Op,
}

#[derive(Clone, Copy, Debug)]
struct Receive {
    from: Option<usize>,
    context: u32,
    tag: Option<u64>,
    capacity: usize,
}

impl Receive {
    fn takes(&self, message: &Message) -> bool {
        self.context == message.envelope.context
            && self.from.is_none_or(|from| from == message.from)
            && self.tag.is_none_or(|tag| tag == message.envelope.tag)
    }
}

/// What one rank should make of the traffic.
#[derive(Default)]
struct Model {
    posted: Vec<(Receive, Op)>,
    waiting: Vec<Message>,
    /// A receive that was too small is here too, and its message has stayed.
    matched: Vec<(Receive, Op, Message)>,
}

impl Model {
    /// Pairs the oldest receive that takes any message with the oldest message that it takes.
    fn settle(&mut self) {
        while let Some((posted, waiting)) =
            self.posted.iter().enumerate().find_map(|(at, entry)| {
                Some((at, self.waiting.iter().position(|message| entry.0.takes(message))?))
            })
        {
            let ((receive, op), message) = (self.posted.remove(posted), self.waiting[waiting]);
            if message.len <= receive.capacity {
                self.waiting.remove(waiting);
            }
            self.matched.push((receive, op, message));
        }
    }
}

pub(crate) struct Traffic {
    nodes: [Node; RANKS],
    models: [Model; RANKS],
    last_stamp: u64,
}

fn random_len(random: &mut Rng) -> usize {
    let most = random.choice([0, 40, 200, 200, 5000, 5000, 70_000, 300_000, 1_200_000]).unwrap();
    random.usize(most / 2..=most)
}

impl Traffic {
    pub(crate) fn new(nodes: [Node; RANKS]) -> Self {
        Self { nodes, models: Default::default(), last_stamp: 0 }
    }

    fn send(&mut self, random: &mut Rng) {
        let (from, to, len) = (random.usize(..RANKS), random.usize(..RANKS), random_len(random));
        self.last_stamp += 1;
        let context = if random.bool() { RACING } else { PACED };
        let envelope = Envelope { context, tag: random.u64(..3), stamp: self.last_stamp };
        let peer = self.nodes[from].peers[to];
        let op = self.nodes[from].send(peer, envelope, len);
        if context == PACED {
            assert_ranks_can_send(&mut self.nodes, from, to, 0);
        }
        self.models[to].waiting.push(Message { from, envelope, len, op });
        self.models[to].settle();
    }

    fn receive(&mut self, rank: usize, receive: Receive) {
        let Receive { from, context, tag, capacity } = receive;
        let node = &mut self.nodes[rank];
        let selector = Selector { peer: from.map(|from| node.peers[from]), context, tag };
        if context == PACED {
            let found = node.with(|endpoint| endpoint.probe(selector)).unwrap();
            let expected = self.models[rank].waiting.iter().find(|message| receive.takes(message));
            assert_eq!(
                found.map(|found| (found.stamp, found.len)),
                expected.map(|message| (message.envelope.stamp, message.len)),
            );
        }
        self.models[rank].posted.push((receive, node.receive(selector, capacity)));
        self.models[rank].settle();
    }

    pub(crate) fn random_step(&mut self, random: &mut Rng) {
        let rank = random.usize(..RANKS);
        match random.u8(..4) {
            0 => self.send(random),
            1 => {
                let context = if random.bool() { RACING } else { PACED };
                let from = (context == RACING || random.bool()).then(|| random.usize(..RANKS));
                let tag = (random.u8(..3) > 0).then(|| random.u64(..3));
                let capacity = if random.u8(..3) > 0 { 1_200_000 } else { random_len(random) };
                self.receive(rank, Receive { from, context, tag, capacity });
            }
            _ => (0..random.usize(..40)).for_each(|_| self.nodes[rank].progress()),
        }
    }

    pub(crate) fn finish_and_compare(&mut self) {
        for rank in 0..RANKS {
            while let Some(&Message { from, envelope, len, .. }) = self.models[rank].waiting.last()
            {
                let (from, context, tag) = (Some(from), envelope.context, Some(envelope.tag));
                self.receive(rank, Receive { from, context, tag, capacity: len.max(1_200_000) });
            }
        }
        for (rank, model) in self.models.iter().enumerate() {
            for &(receive, op, message) in &model.matched {
                match finish(&mut self.nodes, rank, op) {
                    Ok(got) => assert_eq!(
                        (got.peer, got.tag, got.stamp, got.len),
                        (
                            self.nodes[rank].peers[message.from],
                            message.envelope.tag,
                            message.envelope.stamp,
                            message.len
                        ),
                    ),
                    Err(Error::MessageTooLarge { bytes, capacity, .. }) => {
                        assert_eq!((bytes, capacity), (message.len, receive.capacity));
                        assert!(bytes > capacity);
                    }
                    Err(error) => panic!("{receive:?} should have got {message:?}: {error}"),
                }
                finish(&mut self.nodes, message.from, message.op).unwrap();
            }
            for &(receive, op) in &model.posted {
                assert!(self.nodes[rank].result(op).is_none(), "{receive:?} should be waiting");
                self.nodes[rank].force_end(op);
            }
            for context in [RACING, PACED] {
                assert_eq!(self.nodes[rank].with(|endpoint| endpoint.waiting(context).count()), 0);
            }
        }
    }
}

#[test]
fn messages_are_matched_as_the_model_says() {
    Fabric::for_each(|fabric, random| {
        for _ in 0..how_many(1, 6) {
            let mut traffic = Traffic::new(job(fabric));
            (0..scaled(300, 100)).for_each(|_| traffic.random_step(random));
            traffic.finish_and_compare();
        }
    });
}
