//! Broadcast down two binary trees, after Sanders, Speck and Träff, for large messages on many ranks.
//!
//! The root gives half of the message to the top of each tree, in short pieces that go down all
//! levels at once. A rank has children in at most one tree, so it sends two halves and receives two.
//! That is as little as any rank can, and the first piece still arrives after log n hops.

use super::allreduce_double_tree::pieces_in_half;
use super::trees::DoubleTree;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BroadcastDoubleTree;

/// The trees' nodes are the ranks after the root.
fn rank_of(shape: &Shape<'_>, node: usize) -> usize {
    (shape.root + 1 + node) % shape.ranks
}

impl Algorithm for BroadcastDoubleTree {
    /// It is a pipeline of its own, which would drain between slices.
    fn slice(&self, _: &Shape<'_>) -> usize {
        usize::MAX
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        match shape.ranks - 1 {
            0 => 0,
            nodes => pieces_in_half(shape) + DoubleTree { nodes, tree: 0 }.levels(),
        }
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let count = pieces_in_half(shape);
        for half in [0, 1] {
            let tree = DoubleTree { nodes: shape.ranks - 1, tree: half };
            // The piece that a node, or else the root, sends now.
            let sent_by = |node: Option<usize>| {
                let first = node.map_or(0, |node| 1 + tree.levels() - tree.height(node));
                let index = round.checked_sub(first).filter(|&index| index < count)?;
                Some(shape.output().part(half, 2, shape.element).part(index, count, shape.element))
            };
            let node = shape.behind(shape.root).checked_sub(1);
            let top = [Some(tree.at_height(tree.levels())), None];
            if let Some(piece) = sent_by(node) {
                for child in node.map_or(top, |node| tree.children(node)).into_iter().flatten() {
                    steps.send(rank_of(shape, child), piece);
                }
            }
            if let Some(parent) = node.map(|node| tree.parent(node))
                && let Some(piece) = sent_by(parent)
            {
                steps.receive(parent.map_or(shape.root, |node| rank_of(shape, node)), piece);
            }
        }
    }

    fn swaps(&self) -> bool {
        true
    }

    /// The highest node that is still sending.
    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        let tree = DoubleTree { nodes: shape.ranks - 1, tree: 0 };
        let height = (self.rounds(shape) - round).min(tree.levels());
        if round == 0 { shape.root } else { rank_of(shape, tree.at_height(height)) }
    }
}
