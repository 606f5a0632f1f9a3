//! Works out which jobs a rank has a part in. Its time follows the ranks, and not the elements.

mod lines;

use self::lines::Lines;
use super::Conversion;
use super::job::Job;
use super::plan::Plan;
use super::side::{Cell, Seat, Side};
use crate::{Chooser, Op};

/// How finely a conversion is cut up, in bytes. It is the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grain {
    /// The longest message.
    pub(crate) segment: usize,
    /// What a rank has for each of packing, reducing and unpacking, unless pieces get too short.
    pub(crate) scratch: usize,
    pub(crate) least_piece: usize,
    /// A shorter share would cost more in messages than it saves.
    pub(crate) least_share: usize,
    /// What a rank copies for itself in a round, from each cell.
    pub(crate) local_piece: usize,
}

impl Grain {
    pub(crate) fn of(chooser: &Chooser) -> Self {
        Self {
            segment: chooser.segment(),
            scratch: ((4 << 20) + (32 << 10) * chooser.hosts.ranks()).min(32 << 20),
            least_piece: 4 << 10,
            least_share: 32 << 10,
            local_piece: 256 << 10,
        }
    }
}

pub(crate) struct Planner<'a> {
    pub(super) sides: [Side<'a>; 2],
    pub(super) element: usize,
    pub(super) grain: Grain,
}

impl<'a> Planner<'a> {
    /// For a conversion that has been checked.
    pub(crate) fn new(conversion: &Conversion<'a>, grain: Grain) -> Self {
        let sides = conversion.layouts.map(|layout| Side::new(layout, conversion.shape));
        Self { sides, element: conversion.data_type.size(), grain }
    }

    /// Every rank takes the cells, their jobs and their shares in the same order.
    pub(crate) fn plan(&self, rank: usize) -> Plan {
        let [source, destination] = &self.sides;
        let seats = [source.seat(rank), destination.seat(rank)];
        let mut cells = Vec::new();
        if let Some(Seat { shard, .. }) = seats[0] {
            cells.extend(source.shards_met(shard, destination).into_iter().map(|it| [shard, it]));
        }
        if let Some(Seat { shard, .. }) = seats[1] {
            cells.extend(destination.shards_met(shard, source).into_iter().map(|it| [it, shard]));
        }
        cells.sort_unstable();
        cells.dedup();

        let (mut lines, all_terms) = (Lines::new(rank), Vec::from_iter(0..source.terms.len()));
        for shards in cells {
            let cell = &Cell::new(&self.sides, shards);
            let own = [0, 1].map(|side| seats[side].filter(|seat| seat.shard == shards[side]));
            let first = self.target_of(cell, 0);
            let targets = self
                .keeps_terms_apart()
                .then(|| Vec::from_iter(all_terms.iter().map(|&term| self.target_of(cell, term))));
            let given = own[0].map(|seat| targets.as_ref().map_or(first, |all| all[seat.term]));
            let taken = own[1].map(|seat| seat.term).filter(|&term| Some(term) != given);
            for target in [given.min(taken), given.max(taken)].into_iter().flatten() {
                let some_terms: Vec<_>;
                let terms = match &targets {
                    Some(targets) => {
                        some_terms =
                            (0..targets.len()).filter(|&it| targets[it] == target).collect();
                        &some_terms[..]
                    }
                    None if target == first => &all_terms[..],
                    None => &[],
                };
                let job = Job { planner: self, cell, terms, target };
                match terms {
                    [] => lines.fill(&job, self.ignoring(target, first)),
                    _ => lines.add(&job),
                }
            }
        }
        let len = |side: usize| {
            let (seat, side) = (seats[side], &self.sides[side]);
            side.ranks.contains(&rank).then(|| seat.map_or(0, |seat| side.len_of(seat.shard)))
        };
        Plan { lens: [len(0), len(1)], ..lines.finish() }
    }

    /// Whether the destination is partial in the same way, so that terms need not be reduced.
    fn keeps_terms_apart(&self) -> bool {
        let [source, destination] = &self.sides;
        let mut ops = source.partials.iter().chain(&destination.partials).map(|it| it.1);
        destination.partials.first().is_some_and(|first| ops.all(|op| op == first.1))
    }

    /// The term of the destination that one of the source goes to. If it can, it stays on its rank.
    fn target_of(&self, cell: &Cell, term: usize) -> usize {
        let ([source, destination], [from, to]) = (&self.sides, &cell.within);
        let targets = destination.terms.len();
        if targets == 1 {
            return 0;
        }
        let seats = (0..source.replicas.len()).filter_map(|replica| {
            destination.seat(source.rank_at(Seat { shard: from.shard, term, replica }))
        });
        let stays = seats.into_iter().find(|seat| seat.shard == to.shard);
        stays.map_or((to.ordinal * source.terms.len() + term) % targets, |seat| seat.term)
    }

    /// The operation whose identity an empty term of the destination holds. That is the first which
    /// combines it with the term that has the values, or with one that stands for that.
    fn ignoring(&self, mut empty: usize, mut full: usize) -> Op {
        let mut partials = self.sides[1].partials.iter().rev();
        let differing = partials.find(|&&(size, _)| {
            let differs = empty % size != full % size;
            (empty, full) = (empty / size, full / size);
            differs
        });
        differing.expect("two terms differ on some axis").1
    }
}
