//! One rank's part in a conversion, as the body of a loop.
//!
//! Each *line* of the body does one thing to some bytes of a cell, a piece in each round. A line
//! whose piece comes from a message runs a round later than that message's, so gathering, reducing
//! and spreading overlap. A round's work comes before its messages, and otherwise the
//! [rules](crate::plan) are those of any plan.

use std::ops::Range;

use super::walk::{Rows, Walk};
use crate::Op;
use crate::plan::{Buffer, Place, Span};

/// Which bytes of a cell a line handles in which round.
#[derive(Clone)]
pub(super) struct Pace {
    pub(super) bytes: Range<usize>,
    pub(super) piece: usize,
    pub(super) delay: usize,
}

impl Pace {
    pub(super) fn later(&self) -> Self {
        Self { delay: self.delay + 1, ..self.clone() }
    }

    pub(super) fn rounds(&self) -> usize {
        self.delay + self.bytes.len().div_ceil(self.piece)
    }

    fn piece_in(&self, round: usize) -> Option<Range<usize>> {
        let done = round.checked_sub(self.delay)?.saturating_mul(self.piece);
        let len = self.bytes.len().saturating_sub(done).min(self.piece);
        (len > 0).then(|| self.bytes.start + done..self.bytes.start + done + len)
    }
}

/// A place in the input or the output is that of the whole cell. One in scratch memory is a *slot*,
/// which holds each piece in turn.
fn locate(place: Place, piece: &Range<usize>, offset: usize, len: usize) -> Span {
    place.span(if place.buffer == Buffer::Scratch { offset - piece.start } else { offset }, len)
}

pub(super) enum Chore {
    Copy { from: Place, into: Place, walk: Walk },
    Reduce { op: Op, into: Place, left: Place, right: Place },
    Identity { op: Op, into: Place },
}

/// What a [`Chore`] comes to in one round.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// The spans reach from the first row to the last.
    Copy {
        from: Span,
        into: Span,
        rows: Rows,
    },
    Reduce {
        op: Op,
        into: Span,
        left: Span,
        right: Span,
    },
    /// Fills scratch memory with the value that an operation ignores.
    Identity {
        op: Op,
        into: Span,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Direction {
    Receive,
    Send,
}

pub(super) struct Transfer {
    pub(super) direction: Direction,
    pub(super) peer: usize,
    pub(super) place: Place,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub(super) chores: Vec<(Pace, Chore)>,
    pub(super) transfers: Vec<(Pace, Transfer)>,
    pub(crate) rounds: usize,
    pub(crate) scratch_bytes: usize,
    /// The elements of the input and of the output, if the rank is in that mesh.
    pub(crate) lens: [Option<usize>; 2],
}

impl Plan {
    pub(crate) fn work<E>(
        &self,
        round: usize,
        mut take: impl FnMut(Work) -> Result<(), E>,
    ) -> Result<(), E> {
        for (pace, chore) in &self.chores {
            let Some(piece) = pace.piece_in(round) else { continue };
            let span = |place| locate(place, &piece, piece.start, piece.len());
            match *chore {
                Chore::Copy { from, into, ref walk } => {
                    for (offsets, rows) in walk.rows(piece.clone()) {
                        let from = locate(from, &piece, offsets[0], rows.extent(0));
                        let into = locate(into, &piece, offsets[1], rows.extent(1));
                        take(Work::Copy { from, into, rows })?;
                    }
                }
                Chore::Reduce { op, into, left, right } => {
                    take(Work::Reduce {
                        op,
                        into: span(into),
                        left: span(left),
                        right: span(right),
                    })?;
                }
                Chore::Identity { op, into } => take(Work::Identity { op, into: span(into) })?,
            }
        }
        Ok(())
    }

    /// Those between two ranks are in the same order on both.
    pub(crate) fn messages(&self, round: usize) -> impl Iterator<Item = (Direction, usize, Span)> {
        self.transfers.iter().filter_map(move |(pace, transfer)| {
            let piece = pace.piece_in(round)?;
            let span = locate(transfer.place, &piece, piece.start, piece.len());
            Some((transfer.direction, transfer.peer, span))
        })
    }

    /// The bytes of all its messages.
    pub(crate) fn traffic(&self, direction: Direction) -> usize {
        let that_way = self.transfers.iter().filter(|(_, it)| it.direction == direction);
        that_way.fold(0, |sum, (pace, _)| sum.saturating_add(pace.bytes.len()))
    }
}
