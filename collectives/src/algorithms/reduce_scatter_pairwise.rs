//! Reduce-scatter by direct exchange, for large blocks.
//!
//! In step k each rank sends the rank k ahead its block, straight from the input, and adds to its
//! own block what the rank k behind sends. Nothing is copied or forwarded. A long block is done a
//! segment at a time, so that the sum stays in the cache from one step to the next.

use crate::plan::Buffer::{Input, Output};
use crate::plan::{Algorithm, Shape, Steps, pieces};

pub(super) struct ReduceScatterPairwise;

impl Algorithm for ReduceScatterPairwise {
    fn rounds(shape: &Shape) -> usize {
        (pieces(shape.len, shape.segment) * (shape.ranks - 1)).max(1)
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let others = shape.ranks - 1;
        if others == 0 {
            return steps.copy(Input.span(0, shape.len), Output.span(0, shape.len));
        }
        let (segment, distance) = (round / others, round % others + 1);
        let input = |rank| Input.blocks(shape.len, rank, 1).piece(segment, shape.segment);
        let sum = Output.span(0, shape.len).piece(segment, shape.segment);
        steps.send(shape.ahead(distance), input(shape.ahead(distance)));
        steps.receive_reduce(
            shape.behind(distance),
            sum,
            if distance == 1 { input(shape.rank) } else { sum },
        );
    }
}
