//! Gather up a binomial tree, for small blocks on many ranks.
//!
//! A rank's subtree is itself and the ranks just after it, so it keeps their blocks side by side in
//! scratch memory, and passes them all to its parent in one message. The root gets log n messages
//! for n − 1, and then copies the blocks to their places.

use super::BINOMIAL;
use super::rotation::runs;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct GatherBinomial;

impl Algorithm for GatherBinomial {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings() + 1
    }

    fn round(&self, shape: &Shape<'_>, level: usize, steps: &mut dyn Steps) {
        let from_here = shape.ranks - shape.behind(shape.root);
        if level == 0 {
            steps.copy(shape.input(), shape.slots(0, 1));
        }
        if let Some(parent) = BINOMIAL.parent(shape, level) {
            steps.send(shape.behind(parent), shape.slots(0, parent.min(from_here)));
        }
        for child in BINOMIAL.children(shape, level) {
            steps.receive(shape.ahead(child), shape.slots(child, child.min(from_here - child)));
        }
        if level == shape.doublings() && shape.rank == shape.root {
            runs(shape, Shape::output_block, |blocks, places| steps.copy(places, blocks));
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.ranks * shape.len
    }
}
