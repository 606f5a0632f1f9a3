//! A layout applied to a shape, and the cells in which two such cut each other.

use std::ops::Range;

use smallvec::SmallVec;

use super::layout::Axis;
use super::{Layout, Placement};
use crate::Op;

pub(super) type Extents = SmallVec<[usize; 4]>;

/// What a rank has. Each is an index into the list of that name.
#[derive(Clone, Copy)]
pub(super) struct Seat {
    pub(super) shard: usize,
    pub(super) term: usize,
    pub(super) replica: usize,
}

/// The split axes of a mesh pick a *shard*, the partial ones a *term* of it, and the others a
/// *replica* of that. Each adds an offset in the mesh's list of ranks. Empty shards are left out.
pub(super) struct Side<'a> {
    pub(super) ranks: &'a [usize],
    /// The parts of each dimension, in order. The shards are the grid of these.
    parts: Vec<Vec<Range<usize>>>,
    shards: Vec<usize>,
    pub(super) terms: Vec<usize>,
    pub(super) replicas: Vec<usize>,
    /// The sizes and operations of the partial axes that have several ranks, in the mesh's order.
    pub(super) partials: Vec<(usize, Op)>,
    /// By rank.
    seats: Vec<Option<Seat>>,
}

/// Every sum of one of `outer` and one of `inner`, with the latter varying faster.
fn sums(outer: &[usize], inner: impl Iterator<Item = usize> + Clone) -> Vec<usize> {
    outer.iter().flat_map(|&first| inner.clone().map(move |second| first + second)).collect()
}

impl<'a> Side<'a> {
    pub(super) fn new(layout: &'a Layout, shape: &[usize]) -> Self {
        let whole = |&len: &usize| Vec::from_iter((len > 0).then_some((0..len, 0)));
        let mut cuts = Vec::from_iter(shape.iter().map(whole));
        let (mut terms, mut replicas, mut partials) = (vec![0], vec![0], Vec::new());
        for Axis { placement, size, stride } in layout.axes().filter(|axis| axis.size > 1) {
            let offsets = (0..size).map(|index| index * stride);
            match placement {
                Placement::Split(dimension) => {
                    let parts = cuts[dimension].iter().flat_map(|(whole, offset)| {
                        (0..size)
                            .map(move |at| (layout.part(whole, at, size), offset + at * stride))
                    });
                    cuts[dimension] = parts.filter(|(part, _)| !part.is_empty()).collect();
                }
                Placement::Broadcast => replicas = sums(&replicas, offsets),
                Placement::Partial(op) => {
                    terms = sums(&terms, offsets);
                    partials.push((size, op));
                }
            }
        }
        let shards = cuts.iter().fold(vec![0], |all, cut| sums(&all, cut.iter().map(|it| it.1)));
        let parts = cuts.into_iter().map(|cut| cut.into_iter().map(|it| it.0).collect()).collect();
        let ranks = &layout.mesh.ranks[..];
        let seats = vec![None; ranks.iter().max().map_or(0, |last| last + 1)];
        let mut side = Self { ranks, parts, shards, terms, replicas, partials, seats };
        for shard in 0..side.shards.len() {
            for term in 0..side.terms.len() {
                for replica in 0..side.replicas.len() {
                    let seat = Seat { shard, term, replica };
                    let rank = side.rank_at(seat);
                    side.seats[rank] = Some(seat);
                }
            }
        }
        side
    }

    /// `None` for a rank that has nothing.
    pub(super) fn seat(&self, rank: usize) -> Option<Seat> {
        *self.seats.get(rank)?
    }

    pub(super) fn rank_at(&self, Seat { shard, term, replica }: Seat) -> usize {
        self.ranks[self.shards[shard] + self.terms[term] + self.replicas[replica]]
    }

    /// Which part of each dimension a shard is.
    fn indexes(&self, mut shard: usize) -> Extents {
        let mut indexes = Extents::from_elem(0, self.parts.len());
        for (index, parts) in indexes.iter_mut().zip(&self.parts).rev() {
            (*index, shard) = (shard % parts.len(), shard / parts.len());
        }
        indexes
    }

    pub(super) fn len_of(&self, shard: usize) -> usize {
        self.parts.iter().zip(self.indexes(shard)).map(|(parts, at)| parts[at].len()).product()
    }

    /// The parts of a dimension that share something with a range of it.
    fn meeting(&self, dimension: usize, range: &Range<usize>) -> Range<usize> {
        let parts = &self.parts[dimension];
        parts.partition_point(|part| part.end <= range.start)
            ..parts.partition_point(|part| part.start < range.end)
    }

    /// The other side's shards that share something with one of this side's.
    pub(super) fn shards_met(&self, shard: usize, other: &Self) -> Vec<usize> {
        let mut met = vec![0];
        for (dimension, index) in self.indexes(shard).into_iter().enumerate() {
            met.iter_mut().for_each(|it| *it *= other.parts[dimension].len());
            met = sums(&met, other.meeting(dimension, &self.parts[dimension][index]));
        }
        met
    }
}

/// What a shard of the source and one of the destination have in common.
pub(super) struct Cell {
    pub(super) extents: Extents,
    /// Where it lies in each.
    pub(super) within: [Within; 2],
}

pub(super) struct Within {
    pub(super) shard: usize,
    /// The shard's.
    pub(super) extents: Extents,
    /// The elements of the shard that come before the cell's first.
    pub(super) start: usize,
    /// How many cells the shard has, and which of them this is.
    pub(super) cells: usize,
    pub(super) ordinal: usize,
}

impl Cell {
    pub(super) fn new(sides: &[Side<'_>; 2], shards: [usize; 2]) -> Self {
        let indexes = [0, 1].map(|side| sides[side].indexes(shards[side]));
        let begin =
            |shard| Within { shard, extents: Extents::new(), start: 0, cells: 1, ordinal: 0 };
        let mut cell = Self { extents: Extents::new(), within: shards.map(begin) };
        for (dimension, at) in indexes[0].iter().zip(&indexes[1]).enumerate() {
            let at = [*at.0, *at.1];
            let parts = [0, 1].map(|side| &sides[side].parts[dimension][at[side]]);
            let start = parts[0].start.max(parts[1].start);
            cell.extents.push(parts[0].end.min(parts[1].end) - start);
            for (side, (within, part)) in cell.within.iter_mut().zip(parts).enumerate() {
                let met = sides[1 - side].meeting(dimension, part);
                within.extents.push(part.len());
                within.start = within.start * part.len() + (start - part.start);
                within.cells *= met.len();
                within.ordinal = within.ordinal * met.len() + (at[1 - side] - met.start);
            }
        }
        cell
    }

    pub(super) fn elements(&self) -> usize {
        self.extents.iter().product()
    }
}
