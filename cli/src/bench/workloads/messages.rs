//! Sends and receives between two ranks.

use weftlink::{Communicator, Result};

use super::{Pair, Started, Workload, only_if};
use crate::bench::data::{Pattern, count_wrong, fill, poison, reserve};

const DATA: u64 = 0;
const ACKNOWLEDGEMENT: u64 = 1;

const MAX_MESSAGES_IN_FLIGHT: usize = 64;
/// Each message in flight needs its own buffer at the receiver.
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;

struct Latency<'a> {
    world: &'a Communicator,
    pair: Pair,
    pattern: Pattern,
    sent: Vec<u8>,
    received: Vec<u8>,
}

pub(in crate::bench) fn latency(world: &Communicator, max_bytes: usize) -> Started<'_> {
    let pair = Pair::of(world);
    let bytes = only_if(pair.partner.is_some(), max_bytes);
    let (sent, received) = (reserve(bytes)?, reserve(bytes)?);
    Ok(Box::new(Latency { world, pair, pattern: Pattern::default(), sent, received }))
}

impl Workload for Latency<'_> {
    fn prepare(&mut self, bytes: usize, pattern: Pattern) -> Result<()> {
        let bytes = only_if(self.pair.partner.is_some(), bytes);
        fill(&mut self.sent, bytes, |index| pattern.value(self.world.rank(), index));
        poison(&mut self.received, bytes);
        self.pattern = pattern;
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        let Self { world, pair, sent, received, .. } = self;
        let Some(partner) = pair.partner else { return Ok(()) };
        for _ in 0..iterations {
            if pair.is_alone() {
                world.scope(|scope| {
                    scope.recv(received, partner, DATA)?;
                    scope.send(sent, partner, DATA).map(drop)
                })?;
            } else if pair.is_origin {
                world.send(sent, partner, DATA)?;
                world.recv(received, partner, DATA)?;
            } else {
                world.recv(received, partner, DATA)?;
                world.send(sent, partner, DATA)?;
            }
        }
        Ok(())
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let Some(partner) = self.pair.partner else { return Ok(0) };
        Ok(count_wrong(&self.received, |index| self.pattern.value(partner, index)))
    }

    fn operations_per_iteration(&self) -> u64 {
        if self.pair.is_alone() { 1 } else { 2 }
    }
}

/// An iteration is a burst of messages, and an empty one back.
struct Stream<'a> {
    world: &'a Communicator,
    pair: Pair,
    pattern: Pattern,
    bytes: usize,
    burst: usize,
    sent: Vec<u8>,
    /// The burst's messages, end to end.
    received: Vec<u8>,
}

pub(in crate::bench) fn stream(world: &Communicator, max_bytes: usize) -> Started<'_> {
    let pair = Pair::of(world);
    let sent = reserve(only_if(pair.is_origin, max_bytes))?;
    let received = reserve(only_if(pair.is_target, max_bytes.max(MAX_BYTES_IN_FLIGHT)))?;
    let pattern = Pattern::default();
    Ok(Box::new(Stream { world, pair, pattern, bytes: 0, burst: 0, sent, received }))
}

impl Workload for Stream<'_> {
    fn prepare(&mut self, bytes: usize, pattern: Pattern) -> Result<()> {
        let burst = (MAX_BYTES_IN_FLIGHT / bytes.max(1)).clamp(1, MAX_MESSAGES_IN_FLIGHT);
        let sent_bytes = only_if(self.pair.is_origin, bytes);
        fill(&mut self.sent, sent_bytes, |index| pattern.value(Pair::ORIGIN, index));
        poison(&mut self.received, only_if(self.pair.is_target, burst * bytes));
        (self.pattern, self.bytes, self.burst) = (pattern, bytes, burst);
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        let Self { world, pair, bytes, burst, sent, received, .. } = self;
        let Some(partner) = pair.partner else { return Ok(()) };
        for _ in 0..iterations {
            world.scope(|scope| {
                let mut rest = &mut received[..];
                for _ in 0..only_if(pair.is_target, *burst) {
                    let message;
                    (message, rest) = rest.split_at_mut(*bytes);
                    scope.recv(message, partner, DATA)?;
                }
                for _ in 0..only_if(pair.is_origin, *burst) {
                    scope.send(sent, partner, DATA)?;
                }
                Ok(())
            })?;
            match (pair.is_origin, pair.is_target) {
                (true, false) => _ = world.recv::<u8>(&mut [], partner, ACKNOWLEDGEMENT)?,
                (false, true) => world.send::<u8>(&[], partner, ACKNOWLEDGEMENT)?,
                _ => {}
            }
        }
        Ok(())
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        let expected = |index| self.pattern.value(Pair::ORIGIN, index);
        let messages = self.received.chunks(self.bytes.max(1));
        Ok(messages.map(|message| count_wrong(message, expected)).sum())
    }

    fn operations_per_iteration(&self) -> u64 {
        self.burst as u64
    }
}
