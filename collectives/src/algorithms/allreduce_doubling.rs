//! Allreduce by recursive doubling, for small vectors.
//!
//! In round k each rank swaps its whole partial result with the rank whose number differs in bit k,
//! so log n rounds are enough. That needs a power of two: each surplus rank first gives its vector
//! to a neighbour, sits the doubling out, and gets the result back.

use super::trees::{Fold, Relay};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllreduceDoubling;

impl Algorithm for AllreduceDoubling {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        let fold = Fold::of(shape.ranks);
        (fold.levels + 2 * fold.rounds()).max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let fold = Fold::of(shape.ranks);
        // The usual case gets a copy of the code from which the compiler drops the folding.
        if fold.pairs == 0 {
            name_round(Fold { pairs: 0, ..fold }, shape, round, steps);
        } else {
            name_round(fold, shape, round, steps);
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.len
    }

    fn is_ordered(&self) -> bool {
        true
    }
}

#[inline(always)]
fn name_round(fold: Fold, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
    let folded = usize::from(fold.is_paired(shape.rank));
    let relay = Relay::new(shape, fold.levels + folded, folded == 0);
    let sum = relay.after(shape, folded);
    let Some(level) = fold.around(shape, (round, fold.levels + 1), sum, steps) else { return };
    if level == 0 {
        relay.begin(shape, steps);
    }
    if level < fold.levels {
        let partner = fold.last_rank(fold.leaf_of(shape.rank) ^ 1 << level);
        let partial = relay.after(shape, level + folded);
        steps.send(partner, partial);
        steps.receive_reduce(partner, relay.after(shape, level + folded + 1), partial);
    }
}
