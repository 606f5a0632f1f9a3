//! Scatter down a binomial tree, for small blocks on many ranks.
//!
//! The root lays the blocks out from its own onwards, so that those of each subtree are side by
//! side. In each round a rank passes the upper half of what it has to a child, in one message. The
//! root sends log n messages for n − 1.

use super::BINOMIAL;
use super::rotation::pack;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ScatterBinomial;

impl Algorithm for ScatterBinomial {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings() + 1
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let from_here = shape.ranks - shape.behind(shape.root);
        if round == 0 && shape.rank == shape.root {
            pack(shape, steps);
        }
        let Some(level) = shape.doublings().checked_sub(round + 1) else {
            return steps.copy(shape.slots(0, 1), shape.output());
        };
        if let Some(parent) = BINOMIAL.parent(shape, level) {
            steps.receive(shape.behind(parent), shape.slots(0, parent.min(from_here)));
        }
        for child in BINOMIAL.children(shape, level) {
            steps.send(shape.ahead(child), shape.slots(child, child.min(from_here - child)));
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.ranks * shape.len
    }
}
