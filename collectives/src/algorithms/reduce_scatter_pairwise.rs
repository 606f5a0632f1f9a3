//! Reduce-scatter by sending each block straight to its rank, for large blocks.
//!
//! In round k each rank sends the rank k ahead its block, straight from the input, and adds to its
//! own block what the rank k behind sends. Nothing is copied or forwarded. A long block is done a
//! segment at a time, so that the sum stays in the cache from one round to the next.

use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceScatterPairwise;

impl Algorithm for ReduceScatterPairwise {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        (shape.ranks - 1).max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (to, from) = (shape.ahead(round + 1), shape.behind(round + 1));
        if let Some(block) = shape.input_block(to).filter(|_| shape.ranks > 1) {
            steps.send(to, block);
        }
        let Some(own) = shape.input_block(shape.rank) else { return };
        let sum = shape.output.like(own);
        if shape.ranks == 1 {
            return steps.copy(own, sum);
        }
        steps.receive_reduce(from, sum, if round == 0 { own } else { sum });
    }
}
