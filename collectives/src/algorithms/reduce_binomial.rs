//! Reduce up a binomial tree, in the order of the ranks, for small vectors.
//!
//! It is half of recursive doubling: of the two ranks that would swap in round k, only one sends,
//! and then has finished. The one that receives is the one whose bit k is the same as the root's,
//! so the sum ends at the root, and yet the operands are combined alike for every root.

use super::trees::Fold;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceBinomial;

impl Algorithm for ReduceBinomial {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings().max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let Shape { rank, root, .. } = *shape;
        if shape.ranks == 1 {
            return steps.copy(shape.input(), shape.output());
        }
        let fold = Fold::of(shape.ranks);
        let (leaf, root_leaf) = (fold.leaf_of(rank), fold.leaf_of(root));
        let holder = |leaf| if leaf == root_leaf { root } else { fold.first_rank(leaf) };
        let sum = if rank == root { shape.output() } else { shape.slots(0, 1) };
        let (partner, receives, is_fresh) = match round.checked_sub(fold.rounds()) {
            None if fold.is_paired(rank) => (rank ^ 1, holder(leaf) == rank, true),
            Some(level)
                if holder(leaf) == rank && (leaf ^ root_leaf).is_multiple_of(1 << level) =>
            {
                let is_fresh = level == 0 && !fold.is_paired(rank);
                (holder(leaf ^ 1 << level), (leaf ^ root_leaf) >> level & 1 == 0, is_fresh)
            }
            _ => return,
        };
        let partial = if is_fresh { shape.input() } else { sum };
        if receives {
            steps.receive_reduce(partner, sum, partial);
        } else {
            steps.send(partner, partial);
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.len
    }

    fn is_ordered(&self) -> bool {
        true
    }

    /// Rank 0 is always in a pair, if any is.
    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        if round < Fold::of(shape.ranks).rounds() { 0 } else { shape.root }
    }
}
