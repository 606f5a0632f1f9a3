//! A call to verify, and what each of its outputs has to hold.

use std::ops::Range;

use fastrand::Rng;

use super::machine::{Cells, Machine};
use super::values::{Forest, Tree, Value};
use crate::blocks::Varying;
use crate::{Blocks, Hosts, Kind};

#[derive(Debug)]
pub(crate) struct Case {
    pub(crate) kind: Kind,
    pub(crate) hosts: Hosts,
    pub(crate) root: usize,
    /// The elements of the vector or of a block, or the most that a varying block has.
    pub(crate) count: usize,
    pub(crate) element: usize,
    pub(crate) segment: usize,
    pub(crate) in_place: Vec<bool>,
    /// For the lengths and the places of varying blocks.
    pub(crate) seed: u64,
}

/// One rank's blocks of input and of output, in elements.
pub(super) type Sides = [Vec<Range<usize>>; 2];

impl Case {
    pub(super) fn ranks(&self) -> usize {
        self.hosts.ranks()
    }

    /// The elements that one rank gives another. A quarter of varying blocks are empty.
    fn count(&self, from: usize, to: usize) -> usize {
        let pair = match self.kind {
            Kind::GatherVarying | Kind::AllgatherVarying => (from, 0),
            Kind::ScatterVarying | Kind::ReduceScatterVarying => (0, to),
            Kind::AlltoallVarying if self.in_place.contains(&true) => (from.min(to), from.max(to)),
            Kind::AlltoallVarying => (from, to),
            _ => return self.count,
        };
        let mut random = Rng::with_seed(self.seed ^ (pair.0 << 20 | pair.1) as u64);
        [0, self.count, random.usize(..=self.count), self.count.min(1)][random.usize(..4)]
    }

    pub(super) fn sides(&self, rank: usize) -> Sides {
        let ranks = self.ranks();
        let blocks: [_; 2] = self.kind.blocks(rank == self.root, 2).into();
        [0, 1].map(|side| {
            let count =
                |other| if side == 0 { self.count(rank, other) } else { self.count(other, rank) };
            // Varying blocks have gaps between them, and each rank starts with another one.
            let (gap, first) = if self.kind.is_varying() { (1, rank) } else { (0, 0) };
            let mut ranges = vec![0..0; [0, 1, ranks][blocks[side]]];
            let mut end = 0;
            for other in (0..ranges.len()).map(|index| (index + first) % ranks) {
                let block = if blocks[side] == 1 { 0 } else { other };
                ranges[block] = end..end + count(other);
                end = ranges[block].end + gap;
            }
            ranges
        })
    }

    pub(super) fn varying(&self, rank: usize, sides: &Sides) -> Option<Varying> {
        let blocks: [_; 2] = self.kind.blocks(rank == self.root, 2).into();
        let side = |side: usize| {
            let ranges = sides[side].iter().filter(|_| blocks[side] == 2);
            let (counts, starts): (Vec<_>, Vec<_>) = ranges.map(|it| (it.len(), it.start)).unzip();
            Blocks::at(&counts, &starts).unwrap()
        };
        self.kind.is_varying().then(|| Varying { sides: [0, 1].map(side), unit: self.element })
    }

    pub(super) fn is_in_place(&self, rank: usize, sides: &Sides) -> bool {
        self.in_place[rank] && sides.iter().all(|side| !side.is_empty())
    }

    /// A rank's memory before the call. An element's name says which it is of which block.
    pub(super) fn machine(&self, rank: usize, sides: &Sides, scratch: usize) -> Machine {
        let lens = [0, 1].map(|side| sides[side].iter().map(|it| it.end).max().unwrap_or(0));
        let start = |side: usize| match sides[1 - side].get(rank) {
            _ if !self.is_in_place(rank, sides) => side * lens[0],
            Some(own) if sides[side].len() == 1 => own.start,
            _ => 0,
        };
        let end = lens[0] + lens[1];
        let buffer = |side: usize| start(side)..start(side) + lens[side];
        let buffers = [buffer(0), buffer(1), end..end + scratch / self.element];
        let mut memory = vec![None; buffers[2].end];
        let source = usize::from(self.kind == Kind::Broadcast && rank == self.root);
        for (block, range) in sides[source].iter().enumerate() {
            for (index, cell) in range.clone().enumerate() {
                let value = Value { tree: rank as Tree, element: self.name(block, index) };
                memory[buffers[source].start + cell] = Some(value);
            }
        }
        Machine { memory, buffers, element: self.element, messages: Vec::new() }
    }

    fn name(&self, block: usize, index: usize) -> u32 {
        (block * self.count + index) as u32
    }

    /// Checks one rank's memory after the call, against a copy from before.
    pub(super) fn check(
        &self,
        (rank, sides): (usize, &Sides),
        (machine, mut expected): (&Machine, Vec<Option<Value>>),
        is_ordered: bool,
        forest: &mut Forest,
    ) -> Result<(), String> {
        let (kind, ranks) = (self.kind, self.ranks());
        let (sums, ordered) = match kind {
            Kind::ExclusiveScan if rank == 0 => (0, None),
            Kind::ExclusiveScan => (rank, is_ordered.then(|| forest.ordered_prefix(rank))),
            Kind::Scan => (rank + 1, is_ordered.then(|| forest.ordered_prefix(rank + 1))),
            _ => (ranks, (is_ordered && kind.reduces()).then(|| forest.ordered_sum())),
        };
        let source_block = if kind.blocks(true, 2).0 == 2 { rank } else { 0 };
        for (block, range) in sides[1].iter().enumerate().filter(|_| sums > 0) {
            for (index, cell) in range.clone().enumerate() {
                let cell = machine.buffers[1].start + cell;
                let fault = |fault: &str| format!("element {index} of block {block} {fault}");
                let got = machine.memory[cell].ok_or_else(|| fault("is never written"))?;
                let tree = if kind.reduces() {
                    forest.check_holds(got.tree, sums).map_err(|it| fault(&it))?;
                    ordered.unwrap_or(got.tree)
                } else {
                    (if kind.blocks(true, 2).1 == 2 { block } else { self.root }) as Tree
                };
                let due = Value { tree, element: self.name(source_block, index) };
                if got != due {
                    let is_order = kind.reduces() && got.element == due.element;
                    return Err(fault(if is_order {
                        "is combined out of order"
                    } else {
                        "holds another"
                    }));
                }
                expected[cell] = Some(due);
            }
        }
        let callers: Cells = 0..machine.buffers[2].start;
        if machine.memory[callers.clone()] != expected[callers] {
            return Err("something changes outside the output's blocks".to_owned());
        }
        Ok(())
    }
}
