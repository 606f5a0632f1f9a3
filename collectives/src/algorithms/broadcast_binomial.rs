//! Broadcast down a binomial tree, for small messages.
//!
//! Number the ranks from the root. A rank's parent is its number without its lowest set bit, and
//! its children are its number plus each lower bit. The ranks that have the data double at each
//! step. Each segment goes down the tree in turn, while the next one arrives.

use crate::plan::Buffer::Output;
use crate::plan::{Algorithm, Shape, Steps, pieces};

/// A rank's place in the tree.
pub(super) struct Node {
    /// Its distance from the root.
    pub(super) number: usize,
    /// Its subtree is the numbers from its own up to its own plus this, where those exist.
    pub(super) width: usize,
    ranks: usize,
}

impl Node {
    pub(super) fn of(shape: &Shape) -> Self {
        let number = shape.behind(shape.root);
        let width = if number == 0 {
            shape.ranks.next_power_of_two()
        } else {
            1 << number.trailing_zeros()
        };
        Self { number, width, ranks: shape.ranks }
    }

    /// How far behind its parent is.
    pub(super) fn parent(&self) -> Option<usize> {
        (self.number != 0).then_some(self.width)
    }

    /// How far ahead each child is, which is also its width. The widest comes first.
    pub(super) fn children(&self) -> impl Iterator<Item = usize> {
        let distances = (0..self.width.ilog2()).rev().map(|bit| 1 << bit);
        distances.filter(|distance| self.number + distance < self.ranks)
    }
}

pub(super) struct BroadcastBinomial;

impl Algorithm for BroadcastBinomial {
    fn rounds(shape: &Shape) -> usize {
        pieces(shape.len, shape.segment) + 1
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let node = Node::of(shape);
        let segment = |index| Output.span(0, shape.len).piece(index, shape.segment);
        if round > 0 {
            node.children().for_each(|child| steps.send(shape.ahead(child), segment(round - 1)));
        }
        if let Some(parent) = node.parent().filter(|_| round + 1 < Self::rounds(shape)) {
            steps.receive(shape.behind(parent), segment(round));
        }
    }
}
