//! Symbolic values: which ranks' elements a cell holds, and in what order they were combined.

use std::collections::HashMap;

use crate::algorithms::trees::Fold;

/// One rank's input, or two trees combined. Equal trees have equal numbers.
pub(super) type Tree = u32;

/// What an element of a buffer holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub(super) tree: Tree,
    /// The element of the inputs that it is made of.
    pub(super) element: u32,
}

pub(super) struct Forest {
    ranks: usize,
    /// The operands of each tree that is not a rank.
    operands: Vec<(Tree, Tree)>,
    numbers: HashMap<(Tree, Tree), Tree>,
    /// The neighbouring elements of a message nearly always repeat it.
    last: Option<((Tree, Tree), Tree)>,
    /// The trees that have been found to hold exactly the ranks below some number.
    complete: HashMap<Tree, usize>,
}

impl Forest {
    pub(super) fn new(ranks: usize) -> Self {
        let (numbers, complete) = Default::default();
        Self { ranks, operands: Vec::new(), numbers, last: None, complete }
    }

    pub(super) fn combine(&mut self, left: Tree, right: Tree) -> Tree {
        if let Some((_, tree)) = self.last.filter(|(operands, _)| *operands == (left, right)) {
            return tree;
        }
        let tree = *self.numbers.entry((left, right)).or_insert_with(|| {
            self.operands.push((left, right));
            (self.ranks + self.operands.len() - 1) as Tree
        });
        self.last = Some(((left, right), tree));
        tree
    }

    /// Checks that a tree has each rank below `end` once, and no other.
    pub(super) fn check_holds(&mut self, tree: Tree, end: usize) -> Result<(), String> {
        if self.complete.get(&tree) == Some(&end) {
            return Ok(());
        }
        let (mut seen, mut unvisited) = (vec![false; end], vec![tree as usize]);
        while let Some(tree) = unvisited.pop() {
            if let Some(index) = tree.checked_sub(self.ranks) {
                let (left, right) = self.operands[index];
                unvisited.extend([left as usize, right as usize]);
            } else if tree >= end {
                return Err(format!("has a contribution of rank {tree}"));
            } else if std::mem::replace(&mut seen[tree], true) {
                return Err(format!("has the contribution of rank {tree} twice"));
            }
        }
        if let Some(rank) = seen.iter().position(|seen| !seen) {
            return Err(format!("lacks the contribution of rank {rank}"));
        }
        self.complete.insert(tree, end);
        Ok(())
    }

    fn balanced(&mut self, trees: &[Tree]) -> Tree {
        if let [tree] = trees {
            return *tree;
        }
        let (left, right) = trees.split_at(trees.len() / 2);
        let (left, right) = (self.balanced(left), self.balanced(right));
        self.combine(left, right)
    }

    /// The reproducible sum of all ranks.
    pub(super) fn ordered_sum(&mut self) -> Tree {
        let pairs = Fold::of(self.ranks).pairs as Tree;
        let mut leaves: Vec<_> =
            (0..pairs).map(|pair| self.combine(2 * pair, 2 * pair + 1)).collect();
        leaves.extend(2 * pairs..self.ranks as Tree);
        self.balanced(&leaves)
    }

    /// The reproducible sum of the ranks below `end`, in a scan: runs of powers of two, from the left.
    pub(super) fn ordered_prefix(&mut self, end: usize) -> Tree {
        let start = end & (end - 1);
        let run = self.balanced(&Vec::from_iter(start as Tree..end as Tree));
        if start == 0 {
            return run;
        }
        let before = self.ordered_prefix(start);
        self.combine(before, run)
    }
}
