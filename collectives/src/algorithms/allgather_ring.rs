//! Allgather round a ring, for large blocks.
//!
//! Each rank passes to the next the block that it has just received, starting with its own. Only
//! neighbours talk. Long blocks go a segment at a time, so that each is sent on from the cache.

use crate::plan::Buffer::{Input, Output};
use crate::plan::{Algorithm, Shape, Steps, pieces};

pub(super) struct AllgatherRing;

impl Algorithm for AllgatherRing {
    fn rounds(shape: &Shape) -> usize {
        pieces(shape.len, shape.segment) * (shape.ranks - 1).max(1)
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let hops = (shape.ranks - 1).max(1);
        let (segment, step) = (round / hops, round % hops);
        let own = Input.span(0, shape.len).piece(segment, shape.segment);
        let block = |behind| {
            Output.blocks(shape.len, shape.behind(behind), 1).piece(segment, shape.segment)
        };
        if shape.ranks > 1 {
            steps.send(shape.ahead(1), if step == 0 { own } else { block(step) });
            steps.receive(shape.behind(1), block(step + 1));
        }
        if step == 0 {
            steps.copy(own, block(0));
        }
    }
}
