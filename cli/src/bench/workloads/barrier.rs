//! The barrier, whose only result is that no rank leaves it early.

use std::time::Duration;

use weftlink::{Communicator, Result, Window};

use super::{Started, Workload};
use crate::bench::data::Pattern;

/// Gives the other ranks time to leave a barrier that would let them.
const LATENESS: Duration = Duration::from_millis(2);

struct Barrier<'a> {
    world: &'a Communicator,
    /// Rank 0's word counts the ranks that have entered the checked barriers.
    arrivals: Window,
    checks: u64,
}

pub(in crate::bench) fn barrier(world: &Communicator, _: usize) -> Started<'_> {
    Ok(Box::new(Barrier { world, arrivals: world.window(size_of::<u64>())?, checks: 0 }))
}

impl Workload for Barrier<'_> {
    fn prepare(&mut self, _: usize, _: Pattern) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, iterations: u64) -> Result<()> {
        (0..iterations).try_for_each(|_| self.world.barrier())
    }

    /// Runs one more barrier, to which the last rank comes late.
    fn count_wrong(&mut self, _: u64) -> Result<u64> {
        if self.world.rank() + 1 == self.world.size() {
            std::thread::sleep(LATENESS);
        }
        self.arrivals.fetch_add(1, 0, 0)?;
        self.world.barrier()?;
        self.checks += 1;
        Ok((self.arrivals.fetch_add(0, 0, 0)? != self.checks * self.world.size() as u64).into())
    }
}
