//! Allreduce up and down two binary trees, after Sanders, Speck and Träff, for very many ranks.
//!
//! In one binary tree the leaves would only send and the others do double work. So each half of the
//! vector takes a tree of its own, and the leaves of one are the inner nodes of the other. The halves
//! go in short pieces, which are summed on the way up and copied on the way down, all levels at
//! once. A rank sends about as little as in a ring, but the first piece is back after 2 log n hops.

use super::trees::DoubleTree;
use crate::plan::{Algorithm, Shape, Span, Steps, pieces};

pub(super) struct AllreduceDoubleTree;

pub(super) fn pieces_in_half(shape: &Shape<'_>) -> usize {
    pieces(shape.output().part(0, 2, shape.element).len, shape.droplet())
}

impl Algorithm for AllreduceDoubleTree {
    /// It is a pipeline of its own, which would drain between slices.
    fn slice(&self, _: &Shape<'_>) -> usize {
        usize::MAX
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        let levels = DoubleTree { nodes: shape.ranks, tree: 0 }.levels();
        if levels == 0 { 1 } else { pieces_in_half(shape) + 2 * levels - 1 }
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        if shape.ranks == 1 {
            return steps.copy(shape.input(), shape.output());
        }
        let count = pieces_in_half(shape);
        for half in [0, 1] {
            let tree = DoubleTree { nodes: shape.ranks, tree: half };
            // The piece that is due now, at a place that the first reaches in round `first`.
            let due = |vector: Span, first: usize| {
                let index = round.checked_sub(first).filter(|&index| index < count)?;
                Some(vector.part(half, 2, shape.element).part(index, count, shape.element))
            };
            // When the first piece goes up to a node, and when it goes down from it.
            let up = |node| tree.height(node) - 1;
            let down = |node| 2 * tree.levels() - tree.height(node);
            let waiting = |sum: Span| shape.scratch(half * shape.len.min(shape.droplet()), sum.len);
            let (rank, [left, right]) = (shape.rank, tree.children(shape.rank));

            if right.is_some()
                && let Some(sum) = due(shape.output(), up(rank) + 1)
            {
                steps.reduce(sum, sum, waiting(sum));
            }
            if let Some(left) = left
                && let Some(sum) = due(shape.output(), up(rank))
                && let Some(own) = due(shape.input(), up(rank))
            {
                steps.receive_reduce(left, sum, own);
                right.into_iter().for_each(|right| steps.receive(right, waiting(sum)));
            }
            if let Some(parent) = tree.parent(rank) {
                let partial = if left.is_some() { shape.output() } else { shape.input() };
                due(partial, up(parent)).into_iter().for_each(|sum| steps.send(parent, sum));
                if let Some(result) = due(shape.output(), down(parent)) {
                    steps.receive(parent, result);
                }
            }
            if let Some(result) = due(shape.output(), down(rank)) {
                [left, right].into_iter().flatten().for_each(|child| steps.send(child, result));
            }
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        2 * shape.len.min(shape.droplet())
    }

    /// A node at the front of the pipeline while it fills, and at its back while it drains.
    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        let tree = DoubleTree { nodes: shape.ranks, tree: 0 };
        tree.at_height((round + 1).min(self.rounds(shape) - round).min(tree.levels()))
    }
}
