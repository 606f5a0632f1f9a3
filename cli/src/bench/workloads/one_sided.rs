//! One rank's accesses to another's window.

use weftlink::{Communicator, Result, Window};

use super::{Pair, Started, Workload, only_if};
use crate::bench::data::{Pattern, count_wrong, fill, poison, reserve};

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Put,
    Get,
}

struct Transfer {
    direction: Direction,
    pair: Pair,
    pattern: Pattern,
    window: Window,
    /// The origin's side of the transfer.
    local: Vec<u8>,
    /// The target's copy of its window, which cannot be a slice.
    mirror: Vec<u8>,
}

pub(in crate::bench) fn put(world: &Communicator, max_bytes: usize) -> Started<'_> {
    Transfer::start(Direction::Put, world, max_bytes)
}

pub(in crate::bench) fn get(world: &Communicator, max_bytes: usize) -> Started<'_> {
    Transfer::start(Direction::Get, world, max_bytes)
}

impl Transfer {
    fn start(direction: Direction, world: &Communicator, max_bytes: usize) -> Started<'_> {
        let pair = Pair::of(world);
        let local = reserve(only_if(pair.is_origin, max_bytes))?;
        let mirror = reserve(only_if(pair.is_target, max_bytes))?;
        let window = world.window(only_if(pair.is_target, max_bytes))?;
        Ok(Box::new(Self { direction, pair, pattern: Pattern::default(), window, local, mirror }))
    }

    fn source_rank(&self) -> usize {
        if self.direction == Direction::Put { Pair::ORIGIN } else { self.pair.target }
    }
}

impl Workload for Transfer {
    fn prepare(&mut self, bytes: usize, pattern: Pattern) -> Result<()> {
        let rank = self.source_rank();
        let local = (&mut self.local, only_if(self.pair.is_origin, bytes));
        let mirror = (&mut self.mirror, only_if(self.pair.is_target, bytes));
        let ((source, source_len), (destination, destination_len)) =
            if self.direction == Direction::Put { (local, mirror) } else { (mirror, local) };
        fill(source, source_len, |index| pattern.value(rank, index));
        poison(destination, destination_len);
        if self.pair.is_target {
            self.window.put(&self.mirror, self.pair.target, 0)?;
            self.window.flush(self.pair.target)?;
        }
        self.pattern = pattern;
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        let Self { direction, pair, window, local, .. } = self;
        if !pair.is_origin {
            return Ok(());
        }
        (0..iterations).try_for_each(|_| match direction {
            Direction::Put => {
                window.put(local, pair.target, 0).and_then(|()| window.flush(pair.target))
            }
            Direction::Get => window.get(local, pair.target, 0),
        })
    }

    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        if self.pair.is_target {
            self.window.get(&mut self.mirror, self.pair.target, 0)?;
        }
        let expected = |index| self.pattern.value(self.source_rank(), index);
        Ok(count_wrong(&self.local, expected) + count_wrong(&self.mirror, expected))
    }
}

struct Atomic {
    pair: Pair,
    window: Window,
    /// What the word held when it was prepared.
    first: u64,
    /// What the next fetch should find.
    next: u64,
    wrong_fetches: u64,
}

/// Has bits in both halves of the word.
const ADDEND: u64 = 0x0000_0101_0000_0001;

pub(in crate::bench) fn atomic(world: &Communicator, bytes: usize) -> Started<'_> {
    let (pair, window) = (Pair::of(world), world.window(bytes)?);
    Ok(Box::new(Atomic { pair, window, first: 0, next: 0, wrong_fetches: 0 }))
}

impl Workload for Atomic {
    fn prepare(&mut self, _: usize, pattern: Pattern) -> Result<()> {
        let first = pattern.noise(self.pair.target, 0);
        (self.first, self.next, self.wrong_fetches) = (first, first, 0);
        if self.pair.is_target {
            self.window.put(&[first], self.pair.target, 0)?;
            self.window.flush(self.pair.target)?;
        }
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        if !self.pair.is_origin {
            return Ok(());
        }
        for _ in 0..iterations {
            let found = self.window.fetch_add(ADDEND, self.pair.target, 0)?;
            self.wrong_fetches += u64::from(found != self.next);
            self.next = self.next.wrapping_add(ADDEND);
        }
        Ok(())
    }

    fn count_wrong(&mut self, iterations: u64) -> Result<u64> {
        let last = self.first.wrapping_add(ADDEND.wrapping_mul(iterations));
        let ends_wrong =
            self.pair.is_target && self.window.fetch_add(0, self.pair.target, 0)? != last;
        Ok(self.wrong_fetches + u64::from(ends_wrong))
    }
}
