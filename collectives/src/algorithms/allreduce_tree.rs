//! Allreduce, or a barrier, as a reduce and then a broadcast, for ranks that share cores.
//!
//! It takes twice the rounds of doubling, but sends only 2(n − 1) messages in all, where doubling
//! sends n log n. That is what counts when ranks have to take turns.

use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllreduceTree {
    pub(super) reduce: &'static dyn Algorithm,
    pub(super) broadcast: &'static dyn Algorithm,
}

impl Algorithm for AllreduceTree {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        self.reduce.slice(shape)
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.reduce.rounds(shape) + self.broadcast.rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        match round.checked_sub(self.reduce.rounds(shape)) {
            None => self.reduce.round(shape, round, steps),
            Some(round) => self.broadcast.round(shape, round, steps),
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        self.reduce.scratch_bytes(shape)
    }

    fn is_ordered(&self) -> bool {
        self.reduce.is_ordered()
    }
}
