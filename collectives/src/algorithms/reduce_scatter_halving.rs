//! Reduce-scatter by halving, on any number of ranks, for small blocks.
//!
//! Each rank copies its blocks so that place i holds the one for the rank i ahead. In each round it
//! sends the upper half of what it still has to the rank that far ahead, for whom those are the
//! lower places, and adds what the rank that far behind sends. After log n rounds one place is left.

use super::rotation::{pack, places};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceScatterHalving;

impl Algorithm for ReduceScatterHalving {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings().max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        if round == 0 {
            pack(shape, steps);
        }
        let (held, kept) = (shape.ranks.div_ceil(1 << round), shape.ranks.div_ceil(2 << round));
        let at = |first, count| places(shape, Shape::input_block, first, count);
        if held == 1 {
            return steps.copy(at(0, 1), shape.output.like(at(0, 1)));
        }
        let lower = at(0, held - kept);
        // A varying block that has ended has no place in the output.
        let is_result = kept == 1 && lower.len > 0;
        steps.send(shape.ahead(kept), at(kept, held - kept));
        let into = if is_result { shape.output.like(lower) } else { lower };
        steps.receive_reduce(shape.behind(kept), into, lower);
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.ranks * shape.len
    }
}
