//! Allreduce round a ring, for large vectors.
//!
//! The vector is cut into one part per rank. Each part goes once round the ring, and every rank
//! adds its share as it passes; then the finished part goes round again. A rank sends under twice
//! the vector, however many ranks there are, and needs no scratch memory.
//!
//! A long vector is done a slice at a time, so that a part is still in the cache when it is sent on.

use crate::plan::Buffer::{Input, Output};
use crate::plan::{Algorithm, Buffer, Shape, Steps, pieces};

pub(super) struct AllreduceRing;

impl Algorithm for AllreduceRing {
    fn rounds(shape: &Shape) -> usize {
        (pieces(shape.len, shape.segment * shape.ranks) * 2 * (shape.ranks - 1)).max(1)
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let hops = shape.ranks - 1;
        if hops == 0 {
            return steps.copy(Input.span(0, shape.len), Output.span(0, shape.len));
        }
        let (slice, step) = (round / (2 * hops), round % (2 * hops));
        let part = |buffer: Buffer, behind: usize| {
            let slice = buffer.span(0, shape.len).piece(slice, shape.segment * shape.ranks);
            slice.part(shape.behind(behind % shape.ranks), shape.ranks, shape.element)
        };
        // Each round sends on the part that the round before it received.
        steps.send(shape.ahead(1), part(if step == 0 { Input } else { Output }, step));
        if step < hops {
            steps.receive_reduce(shape.behind(1), part(Output, step + 1), part(Input, step + 1));
        } else {
            steps.receive(shape.behind(1), part(Output, step + 1));
        }
    }
}
