//! Reduce-scatter by halving, on any number of ranks, for small blocks.
//!
//! Each rank copies its blocks so that place i holds the one for the rank i ahead. In each round it
//! sends the upper half of what it still has to the rank that far ahead, for whom those are the
//! lower places, and adds what the rank that far behind sends. After log n rounds one place is left.

use crate::plan::Buffer::{Input, Output, Scratch};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceScatterHalving;

impl Algorithm for ReduceScatterHalving {
    fn rounds(shape: &Shape) -> usize {
        shape.doublings() + 2
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let Shape { rank, ranks, len, .. } = *shape;
        if round == 0 {
            steps.copy(Input.blocks(len, rank, ranks - rank), Scratch.blocks(len, 0, ranks - rank));
            steps.copy(Input.blocks(len, 0, rank), Scratch.blocks(len, ranks - rank, rank));
        } else if round <= shape.doublings() {
            let (held, kept) = (ranks.div_ceil(1 << (round - 1)), ranks.div_ceil(1 << round));
            let lower = Scratch.blocks(len, 0, held - kept);
            steps.send(shape.ahead(kept), Scratch.blocks(len, kept, held - kept));
            steps.receive_reduce(shape.behind(kept), lower, lower);
        } else {
            steps.copy(Scratch.span(0, len), Output.span(0, len));
        }
    }

    fn scratch_bytes(shape: &Shape) -> usize {
        shape.ranks * shape.len
    }
}
