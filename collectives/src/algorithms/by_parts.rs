//! An allreduce or a reduce as a reduce-scatter and then a gather, for large vectors.
//!
//! Each rank sums one part of the vector, so that all share the work, and then gives it to those who
//! want the result. If both halves are pairwise, nothing is ever forwarded. On memory that the ranks
//! can map, that is the *direct* form: a rank sums its part straight from the others' inputs, and
//! they copy it straight from its output.

use crate::plan::{Algorithm, Layout, Shape, Steps};

pub(super) struct ByParts {
    pub(super) reduce_scatter: &'static dyn Algorithm,
    pub(super) gather: &'static dyn Algorithm,
    /// Whether only the root has an output.
    pub(super) is_rooted: bool,
}

/// The shape in which the vector's parts are the blocks.
fn of_parts<'a>(shape: &Shape<'a>) -> Shape<'a> {
    let len = shape.input().part(0, shape.ranks, shape.element).len;
    Shape { layout: Layout::Parts, whole: shape.len, len, ..*shape }
}

impl Algorithm for ByParts {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        self.reduce_scatter.slice(shape) * shape.ranks
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.reduce_scatter.rounds(shape) + self.gather.rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let mut parts = of_parts(shape);
        let mut own = shape.output().part(shape.rank, shape.ranks, shape.element);
        if self.is_rooted && shape.rank != shape.root {
            own = shape.scratch(0, own.len);
            parts.scratch += parts.len;
        }
        match round.checked_sub(self.reduce_scatter.rounds(shape)) {
            None => {
                self.reduce_scatter.round(&Shape { output: own.start(), ..parts }, round, steps)
            }
            Some(round) => {
                self.gather.round(
                    &Shape { input: own.start(), len: own.len, ..parts },
                    round,
                    steps,
                );
            }
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        let parts = of_parts(shape);
        usize::from(self.is_rooted) * parts.len + self.reduce_scatter.scratch_bytes(&parts)
    }

    fn swaps(&self) -> bool {
        true
    }

    fn is_ordered(&self) -> bool {
        self.reduce_scatter.is_ordered()
    }
}
