//! Allgather by Bruck's algorithm, for small blocks of any lengths and places.
//!
//! It is dissemination in scratch memory, where a rank keeps the blocks packed, from its own
//! onwards. So each of the log n rounds is one message, however the output is laid out, and a last
//! round copies the blocks to their places.

use super::rotation::{places, runs};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllgatherBruck;

impl Algorithm for AllgatherBruck {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings() + 1
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let held = |first, count| places(shape, Shape::output_block, first, count);
        if round == 0 && shape.output_block(shape.rank).is_some() {
            steps.copy(shape.input.like(held(0, 1)), held(0, 1));
        }
        if round < shape.doublings() {
            let distance = 1 << round;
            let count = distance.min(shape.ranks - distance);
            steps.send(shape.behind(distance), held(0, count));
            steps.receive(shape.ahead(distance), held(distance, count));
        } else {
            runs(shape, Shape::output_block, |blocks, places| steps.copy(places, blocks));
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.ranks * shape.len
    }
}
