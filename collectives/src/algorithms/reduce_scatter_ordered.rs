//! Reduce-scatter in the order of the ranks, on any number of them.
//!
//! Each block goes straight to its rank, as in the pairwise form. But blocks are not added as they
//! come, which would be in another order on every rank. They wait in scratch memory, and a last
//! round adds them up the one tree of all ordered algorithms.

use super::trees::Fold;
use super::{exchange_rounds, exchanges};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceScatterOrdered;

impl Algorithm for ReduceScatterOrdered {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        exchange_rounds(shape) + 1
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let own = shape.input_block(shape.rank);
        let slot = |rank: usize| shape.scratch(rank * shape.len, own.map_or(0, |own| own.len));
        for distance in exchanges(shape, round) {
            if let Some(block) = shape.input_block(shape.ahead(distance)) {
                steps.send(shape.ahead(distance), block);
            }
            if own.is_some() {
                steps.receive(shape.behind(distance), slot(shape.behind(distance)));
            }
        }
        let Some(own) = own.filter(|_| round == exchange_rounds(shape)) else { return };

        // The sum of a run of ranks is kept in the slot of the first.
        let sum = |first: usize, end: usize| match end - first {
            1 if first == shape.rank => own,
            _ => slot(first),
        };
        let mut join = |first, middle, end| {
            let into =
                if end - first == shape.ranks { shape.output.like(own) } else { slot(first) };
            steps.reduce(into, sum(first, middle), sum(middle, end));
        };
        let fold = Fold::of(shape.ranks);
        (0..fold.pairs).for_each(|leaf| join(2 * leaf, 2 * leaf + 1, 2 * leaf + 2));
        for width in (0..fold.levels).map(|level| 1 << level) {
            for leaf in (0..1 << fold.levels).step_by(2 * width) {
                let [first, middle, end] = [0, 1, 2].map(|at| fold.first_rank(leaf + at * width));
                join(first, middle, end);
            }
        }
        if shape.ranks == 1 {
            steps.copy(own, shape.output.like(own));
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.ranks * shape.len
    }

    fn is_ordered(&self) -> bool {
        true
    }
}
