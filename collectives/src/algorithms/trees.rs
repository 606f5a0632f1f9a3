//! The trees that several algorithms share.

use crate::plan::{Shape, Span, Steps};

/// The one order in which *ordered* algorithms combine the ranks.
///
/// The ranks are folded into a power of two of *leaves*: each of the first few leaves is two
/// neighbouring ranks, and the others are one. Then leaves whose numbers differ in bit 0 are
/// combined, then those that differ in bit 1, and so on. Lower ranks are always on the left.
#[derive(Clone, Copy)]
pub(crate) struct Fold {
    /// The number of leaves is 2 to this power.
    pub(crate) levels: usize,
    /// How many leaves are two ranks.
    pub(crate) pairs: usize,
}

impl Fold {
    #[inline(always)]
    pub(crate) fn of(ranks: usize) -> Self {
        let levels = ranks.ilog2() as usize;
        Self { levels, pairs: ranks - (1 << levels) }
    }

    /// How many rounds the folding takes: 0 or 1.
    #[inline(always)]
    pub(super) fn rounds(self) -> usize {
        usize::from(self.pairs > 0)
    }

    #[inline(always)]
    pub(super) fn is_paired(self, rank: usize) -> bool {
        rank < 2 * self.pairs
    }

    #[inline(always)]
    pub(super) fn leaf_of(self, rank: usize) -> usize {
        if self.is_paired(rank) { rank / 2 } else { rank - self.pairs }
    }

    #[inline(always)]
    pub(crate) fn first_rank(self, leaf: usize) -> usize {
        leaf + leaf.min(self.pairs)
    }

    #[inline(always)]
    pub(crate) fn last_rank(self, leaf: usize) -> usize {
        self.first_rank(leaf + 1) - 1
    }

    /// Folds the pairs in round 0 and unfolds them in round `last`, for an allreduce. The second
    /// rank of a pair acts for both, and keeps their sum in `sum`. Returns the number of this round
    /// among those in between, unless this rank has no part in it.
    #[inline(always)]
    pub(super) fn around(
        self,
        shape: &Shape<'_>,
        (round, last): (usize, usize),
        sum: Span,
        steps: &mut dyn Steps,
    ) -> Option<usize> {
        let rank = shape.rank;
        let (is_first, is_second) = (rank.is_multiple_of(2), !rank.is_multiple_of(2));
        if self.pairs == 0 {
            return Some(round);
        } else if round != 0 && round != last {
            return (is_second || !self.is_paired(rank)).then(|| round - 1);
        }
        match (round, is_first) {
            _ if !self.is_paired(rank) => {}
            (0, true) => steps.send(rank + 1, shape.input()),
            (0, false) => steps.receive_reduce(rank - 1, sum, shape.input()),
            (_, true) => steps.receive(rank + 1, shape.output()),
            (_, false) => steps.send(rank - 1, shape.output()),
        }
        None
    }
}

/// A k-nomial tree, for k = 2 to the power `bits`.
///
/// Number the ranks from the root, in base k. A rank's parent is its number without its lowest digit
/// that is not 0, and the place of that digit is the *level* of the edge between them.
#[derive(Clone, Copy)]
pub(super) struct Knomial {
    pub(super) bits: usize,
}

impl Knomial {
    #[inline(always)]
    pub(super) fn levels(self, shape: &Shape<'_>) -> usize {
        if self.bits == 1 { shape.doublings() } else { shape.doublings().div_ceil(self.bits) }
    }

    /// How far behind this rank its parent is, if their edge has this level.
    #[inline(always)]
    pub(super) fn parent(self, shape: &Shape<'_>, level: usize) -> Option<usize> {
        let (number, shift) = (shape.behind(shape.root), level * self.bits);
        let distance = number % (1 << (shift + self.bits));
        (distance != 0 && distance.is_multiple_of(1 << shift)).then_some(distance)
    }

    /// How far ahead of this rank its children of this level are.
    #[inline(always)]
    pub(super) fn children(self, shape: &Shape<'_>, level: usize) -> impl Iterator<Item = usize> {
        let (number, shift) = (shape.behind(shape.root), level * self.bits);
        let width = 1 << (shift + self.bits);
        let reach = if number.is_multiple_of(width) { width.min(shape.ranks - number) } else { 0 };
        (1..).map(move |digit| digit << shift).take_while(move |&distance| distance < reach)
    }
}

/// Two binary trees over the same nodes, in which no node has children in both.
///
/// Give the nodes the labels 1 to n. In a tree whose labels are in order from left to right, a
/// node's *height* is the number of zeros that its label ends in, so the odd ones are the leaves.
/// The second tree has every label one higher, which makes leaves of the other half.
#[derive(Clone, Copy)]
pub(super) struct DoubleTree {
    pub(super) nodes: usize,
    /// 0 or 1.
    pub(super) tree: usize,
}

impl DoubleTree {
    fn label(self, node: usize) -> usize {
        (node + self.tree) % self.nodes + 1
    }

    fn node(self, label: usize) -> usize {
        (label - 1 + self.nodes - self.tree) % self.nodes
    }

    /// The height of the top.
    pub(super) fn levels(self) -> usize {
        self.nodes.ilog2() as usize
    }

    pub(super) fn height(self, node: usize) -> usize {
        self.label(node).trailing_zeros() as usize
    }

    /// The first node of this height.
    pub(super) fn at_height(self, height: usize) -> usize {
        self.node(1 << height)
    }

    pub(super) fn parent(self, node: usize) -> Option<usize> {
        let label = self.label(node);
        let above = (self.height(node) + 1..=self.levels()).map(|h| label >> h << h | 1 << h);
        above.into_iter().find(|&label| label <= self.nodes).map(|label| self.node(label))
    }

    /// The left child, which every node above a leaf has, and the right.
    pub(super) fn children(self, node: usize) -> [Option<usize>; 2] {
        let label = self.label(node);
        let mut distances = (0..self.height(node)).rev().map(|height| 1 << height);
        let left = distances.clone().next().map(|distance| label - distance);
        let right = distances.find(|distance| label + distance <= self.nodes).map(|d| label + d);
        [left, right].map(|label| label.map(|label| self.node(label)))
    }
}

/// Where a rank keeps a partial result that it sends while it receives the next: they alternate
/// between the output and the scratch buffer, starting so that the last lands in the output.
#[derive(Clone, Copy)]
pub(super) struct Relay {
    /// How many times this rank receives and reduces.
    pub(super) reductions: usize,
    /// Whether it starts from a copy of its input.
    is_copied: bool,
}

impl Relay {
    /// `sends_input` is whether the input is being sent during the first reduction.
    #[inline(always)]
    pub(super) fn new(shape: &Shape<'_>, reductions: usize, sends_input: bool) -> Self {
        // In place, that reduction cannot write the output.
        Self { reductions, is_copied: shape.in_place && sends_input && reductions % 2 == 1 }
    }

    #[inline(always)]
    pub(super) fn begin(self, shape: &Shape<'_>, steps: &mut dyn Steps) {
        if self.is_copied || self.reductions == 0 {
            let into = if self.is_copied { shape.slots(0, 1) } else { shape.output() };
            steps.copy(shape.input(), into);
        }
    }

    /// The partial result after this many reductions.
    #[inline(always)]
    pub(super) fn after(self, shape: &Shape<'_>, done: usize) -> Span {
        match (self.reductions - done) % 2 {
            _ if done == 0 && !self.is_copied => shape.input(),
            0 => shape.output(),
            _ => shape.slots(0, 1),
        }
    }
}
