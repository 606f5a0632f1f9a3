//! Allreduce by halving and doubling, after Rabenseifner, for large vectors on many ranks.
//!
//! In round k a rank and the one whose number differs in bit k divide what they are both in charge
//! of: each sends one half, and adds what it gets to the other. After log n rounds each has a
//! finished part, and the same swaps in reverse spread the parts. That sends as little as a ring
//! does, in 2 log n rounds. Surplus ranks beyond a power of two sit it out, as in doubling.

use super::trees::Fold;
use crate::plan::{Algorithm, Shape, Span, Steps};

pub(super) struct AllreduceHalvingDoubling;

impl Algorithm for AllreduceHalvingDoubling {
    /// Longer on more ranks, so that the last halves are still worth a message.
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment << Fold::of(shape.ranks).levels.min(5)
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        let fold = Fold::of(shape.ranks);
        (2 * (fold.levels + fold.rounds())).max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (fold, last) = (Fold::of(shape.ranks), self.rounds(shape) - 1);
        let Some(step) = fold.around(shape, (round, last), shape.output(), steps) else { return };
        if fold.levels == 0 {
            return steps.copy(shape.input(), shape.output());
        }
        let (leaf, level) = (fold.leaf_of(shape.rank), step.min(2 * fold.levels - 1 - step));
        let share = |vector, leaf: usize| {
            let half = |span: Span, bit| span.part(leaf >> bit & 1, 2, shape.element);
            (0..=level).fold(vector, half)
        };
        let other = leaf ^ 1 << level;
        let partner = fold.last_rank(other);
        if step < fold.levels {
            let is_fresh = level == 0 && !fold.is_paired(shape.rank);
            let partial = if is_fresh { shape.input() } else { shape.output() };
            steps.send(partner, share(partial, other));
            steps.receive_reduce(partner, share(shape.output(), leaf), share(partial, leaf));
        } else {
            steps.send(partner, share(shape.output(), leaf));
            steps.receive(partner, share(shape.output(), other));
        }
    }

    fn is_ordered(&self) -> bool {
        true
    }
}
