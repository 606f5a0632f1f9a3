//! Allreduce round a ring, for large vectors.
//!
//! The vector is cut into one part per rank. Each part goes once round the ring, and every rank
//! adds its share as it passes; then the finished part goes round again. A rank sends under twice
//! the vector, however many ranks there are, and needs no scratch memory.
//!
//! A slice has a segment for each rank, so a part is still in the cache when it is sent on.

use crate::plan::{Algorithm, Shape, Span, Steps};

pub(super) struct AllreduceRing;

impl Algorithm for AllreduceRing {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment * shape.ranks
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        (2 * (shape.ranks - 1)).max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (input, output) = (shape.input(), shape.output());
        if shape.ranks == 1 {
            return steps.copy(input, output);
        }
        let part = |vector: Span, behind: usize| {
            vector.part(shape.behind(behind % shape.ranks), shape.ranks, shape.element)
        };
        // Each round sends on the part that the round before it received.
        steps.send(shape.ahead(1), part(if round == 0 { input } else { output }, round));
        if round < shape.ranks - 1 {
            steps.receive_reduce(shape.behind(1), part(output, round + 1), part(input, round + 1));
        } else {
            steps.receive(shape.behind(1), part(output, round + 1));
        }
    }
}
