//! Allgather round a ring, for large blocks.
//!
//! Each rank passes to the next the block that it has just received, starting with its own. Only
//! neighbours talk, so one message at a time leaves each host. Long blocks go a segment at a time,
//! so that each is sent on from the cache.

use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllgatherRing;

impl Algorithm for AllgatherRing {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        (shape.ranks - 1).max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let passed_on = shape.output_block(shape.behind(round));
        if shape.ranks > 1 {
            if let Some(block) = passed_on {
                steps
                    .send(shape.ahead(1), if round == 0 { shape.input.like(block) } else { block });
            }
            if let Some(block) = shape.output_block(shape.behind(round + 1)) {
                steps.receive(shape.behind(1), block);
            }
        }
        if let Some(own) = passed_on.filter(|_| round == 0) {
            steps.copy(shape.input.like(own), own);
        }
    }
}
