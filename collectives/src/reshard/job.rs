//! Who does what for one cell.
//!
//! Some terms of a cell have to be reduced, and the result given to every replica of a term of the
//! destination. That is a *job*. It is cut into *shares*, and the *owner* of each gathers its terms,
//! reduces them once, and spreads the result. With k terms and m receivers that moves at most
//! k + m − 1 times the cell, where sending every term to every receiver moves k × m times it.

use std::ops::Range;

use super::Planner;
use super::layout::balanced;
use super::side::{Cell, Seat};

pub(super) struct Job<'a> {
    pub(super) planner: &'a Planner<'a>,
    pub(super) cell: &'a Cell,
    /// Those of the source, in order.
    pub(super) terms: &'a [usize],
    /// The term of the destination.
    pub(super) target: usize,
}

pub(super) struct Share {
    pub(super) owner: usize,
    /// The replica of the source that it is made from.
    pub(super) replica: usize,
    /// Of the cell's, which are counted with the last dimension varying fastest.
    pub(super) bytes: Range<usize>,
    /// How many of them move in a round.
    pub(super) piece: usize,
}

impl Job<'_> {
    /// The rank that has a replica of `terms[index]`.
    pub(super) fn contributor(&self, index: usize, replica: usize) -> usize {
        let shard = self.cell.within[0].shard;
        self.planner.sides[0].rank_at(Seat { shard, term: self.terms[index], replica })
    }

    fn receiver(&self, replica: usize) -> usize {
        let shard = self.cell.within[1].shard;
        self.planner.sides[1].rank_at(Seat { shard, term: self.target, replica })
    }

    pub(super) fn receivers(&self) -> impl Iterator<Item = usize> {
        (0..self.planner.sides[1].replicas.len()).map(|replica| self.receiver(replica))
    }

    fn seat(&self, side: usize, rank: usize) -> Option<Seat> {
        self.planner.sides[side].seat(rank).filter(|it| it.shard == self.cell.within[side].shard)
    }

    /// The replica in which a rank has one of the terms.
    pub(super) fn replica_of(&self, rank: usize) -> Option<usize> {
        let seat = self.seat(0, rank)?;
        self.terms.binary_search(&seat.term).is_ok().then_some(seat.replica)
    }

    pub(super) fn is_receiver(&self, rank: usize) -> bool {
        self.seat(1, rank).is_some_and(|seat| seat.term == self.target)
    }

    /// Whether there is nothing to reduce, and the rank has the cell in its input.
    pub(super) fn has_result(&self, rank: usize) -> bool {
        self.terms.len() == 1 && self.replica_of(rank).is_some()
    }

    /// Which side the owners are taken from, and how many ranks the job has there.
    ///
    /// Where the meshes share ranks, the smaller team is the likelier to belong to both sides, which
    /// saves a transfer. But a much larger mesh has more links to share the work among.
    fn owning_team(&self) -> (usize, usize) {
        let [source, destination] = &self.planner.sides;
        let teams = [self.terms.len() * source.replicas.len(), destination.replicas.len()];
        let meshes = [source.ranks.len(), destination.ranks.len()];
        let smaller = usize::from(teams[1] < teams[0]);
        let side = if meshes[1 - smaller] > 2 * meshes[smaller] { 1 - smaller } else { smaller };
        (side, teams[side])
    }

    /// Each cell gets as much of a rank's scratch memory as it is of the rank's shard.
    fn piece(&self, shares: usize) -> usize {
        let Planner { grain, element, .. } = *self.planner;
        let shard = |side: usize| self.cell.within[side].extents.iter().product::<usize>();
        let fraction = self.cell.elements() as f64 / shard(0).max(shard(1)) as f64;
        let piece = (grain.scratch as f64 * fraction) as usize / shares.max(self.terms.len() + 1);
        (piece.clamp(grain.least_piece, grain.segment) / element).max(1) * element
    }

    /// The cells of a shard take turns, so that each rank of the team owns about as much.
    pub(super) fn shares(&self) -> impl Iterator<Item = Share> {
        let (Planner { grain, element, .. }, within) = (self.planner, &self.cell.within);
        let ((side, team), elements) = (self.owning_team(), self.cell.elements());
        let most = (elements * element / grain.least_share).clamp(1, elements);
        let count = team.div_ceil(within[side].cells).min(most);
        let (piece, replicas) = (self.piece(count), self.planner.sides[0].replicas.len());
        (0..count).map(move |index| {
            let turn = |side: usize| within[side].ordinal * count + index;
            let (member, terms) = (turn(side) % team, self.terms.len());
            let owner = match side {
                0 => self.contributor(member % terms, member / terms),
                _ => self.receiver(member),
            };
            let part = balanced(&(0..elements), index, count);
            Share {
                owner,
                replica: self.replica_of(owner).unwrap_or(turn(0) % replicas),
                bytes: part.start * element..part.end * element,
                piece,
            }
        })
    }
}
