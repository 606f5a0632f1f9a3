//! The language in which algorithms are written.
//!
//! An algorithm is a pure function from a [`Shape`] and a round's number to that round's steps, so
//! a plan is never stored. The executor runs the steps, the verifier proves them, and the simulator
//! prices them. The rules are:
//!
//! - A message is sent and received in rounds of the same number. So every plan finishes even if
//!   no send can end before its receive has started.
//! - A copy or a reduction is done when it is named. A message is under way from then until the
//!   round ends, and meanwhile nothing else writes what it reads, or touches what it writes.
//! - A round starts when the one before it has ended on this rank. Ranks do not otherwise keep step.
//!
//! A long call is cut into *slices*, which hold the same part of every block and are done one after
//! the other. An algorithm sees one slice, so its scratch memory is bounded at any size.

use crate::blocks::Varying;
use crate::hosts::Hosts;

/// The most scratch memory for a slice of every rank's block.
const GATHERED_BYTES: usize = 2 << 20;

/// One of a rank's three buffers. In place, the input and the output share memory: the shorter is
/// this rank's block of the longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    Input,
    Output,
    Scratch,
}

impl Buffer {
    #[inline(always)]
    pub(crate) fn span(self, offset: usize, len: usize) -> Span {
        Span { buffer: self, offset, len }
    }
}

/// Some bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub(crate) buffer: Buffer,
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl Span {
    #[inline(always)]
    pub(crate) fn start(self) -> Place {
        Place { buffer: self.buffer, offset: self.offset }
    }

    /// Parts `first..end` of `parts` nearly equal ones, cut between elements.
    #[inline]
    pub(crate) fn parts(self, first: usize, end: usize, parts: usize, element: usize) -> Self {
        let elements = self.len / element;
        let start =
            |index: usize| (elements / parts * index + index.min(elements % parts)) * element;
        self.start().span(start(first), start(end) - start(first))
    }

    #[inline]
    pub(crate) fn part(self, index: usize, parts: usize, element: usize) -> Self {
        self.parts(index, index + 1, parts, element)
    }
}

/// Where something starts in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) buffer: Buffer,
    pub(crate) offset: usize,
}

impl Place {
    #[inline(always)]
    pub(crate) fn span(self, offset: usize, len: usize) -> Span {
        self.buffer.span(self.offset + offset, len)
    }

    /// From here, as long as another span.
    #[inline(always)]
    pub(crate) fn like(self, other: Span) -> Span {
        self.span(0, other.len)
    }
}

/// How many pieces `len` bytes make. An empty call has one too, so that ranks compare their calls.
#[inline(always)]
pub(crate) fn pieces(len: usize, piece: usize) -> usize {
    if len <= piece { 1 } else { len.div_ceil(piece) }
}

/// Where the blocks lie in a buffer that has one for each rank.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layout<'a> {
    /// Each is [`Shape::whole`] bytes long, and follows the one before.
    Even,
    /// They are the nearly equal parts of [`Shape::whole`] bytes.
    Parts,
    /// As the caller said. [`Shape::whole`] is the longest that this rank knows of.
    Varying(&'a Varying),
}

/// All that an algorithm knows. Ranks differ only in `rank` and `in_place`, and in the lengths that
/// not all of them know.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape<'a> {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) root: usize,
    /// The bytes of the vector, or of one block, before slicing.
    pub(crate) whole: usize,
    /// Where this slice starts in it.
    pub(crate) start: usize,
    /// This slice's length.
    pub(crate) len: usize,
    pub(crate) element: usize,
    /// How much a pipelined algorithm sends at a time: a multiple of the element.
    pub(crate) segment: usize,
    pub(crate) in_place: bool,
    /// This slice of the vector, or of the first block.
    pub(crate) input: Place,
    pub(crate) output: Place,
    /// Where the free part of the scratch buffer starts.
    pub(crate) scratch: usize,
    pub(crate) layout: Layout<'a>,
    pub(crate) hosts: &'a Hosts,
}

impl<'a> Shape<'a> {
    /// The first slice of a call, for a rank that is not in place.
    #[inline(always)]
    pub(crate) fn first(hosts: &'a Hosts, rank: usize, whole: usize, cut: Cut) -> Self {
        Self {
            rank,
            ranks: hosts.ranks(),
            root: 0,
            whole,
            start: 0,
            len: whole.min(cut.slice),
            element: cut.element,
            segment: cut.segment,
            in_place: false,
            input: Place { buffer: Buffer::Input, offset: 0 },
            output: Place { buffer: Buffer::Output, offset: 0 },
            scratch: 0,
            layout: Layout::Even,
            hosts,
        }
    }

    /// Moves on to the next slice, if there is one.
    ///
    /// A varying block ends with a piece that is not full, even an empty one. So two ranks that
    /// disagree on its length always find out.
    #[inline(always)]
    pub(crate) fn next_slice(&mut self, slice: usize) -> bool {
        let start = self.start + self.len;
        if self.len < slice || start == self.whole && !matches!(self.layout, Layout::Varying(_)) {
            return false;
        }
        (self.start, self.input.offset, self.output.offset) = (start, start, start);
        self.len = slice.min(self.whole - start);
        true
    }

    /// The rank `distance` places after this one. The distance is at most the number of ranks.
    #[inline(always)]
    pub(crate) fn ahead(&self, distance: usize) -> usize {
        let rank = self.rank + distance;
        if rank >= self.ranks { rank - self.ranks } else { rank }
    }

    /// The rank `distance` places before this one.
    #[inline(always)]
    pub(crate) fn behind(&self, distance: usize) -> usize {
        self.ahead(self.ranks - distance)
    }

    /// The number of doublings from one rank to all.
    #[inline(always)]
    pub(crate) fn doublings(&self) -> usize {
        (usize::BITS - (self.ranks - 1).leading_zeros()) as usize
    }

    /// The input, where that is one vector or block.
    #[inline(always)]
    pub(crate) fn input(&self) -> Span {
        self.input.span(0, self.len)
    }

    #[inline(always)]
    pub(crate) fn output(&self) -> Span {
        self.output.span(0, self.len)
    }

    #[inline(always)]
    pub(crate) fn scratch(&self, offset: usize, len: usize) -> Span {
        Buffer::Scratch.span(self.scratch + offset, len)
    }

    /// `count` slots of the scratch buffer, each as long as the slice.
    #[inline(always)]
    pub(crate) fn slots(&self, first: usize, count: usize) -> Span {
        self.scratch(first * self.len, count * self.len)
    }

    /// A rank's block of the input, unless it is a varying one that ended in an earlier slice.
    #[inline(always)]
    pub(crate) fn input_block(&self, rank: usize) -> Option<Span> {
        self.block(self.input, 0, rank)
    }

    #[inline(always)]
    pub(crate) fn output_block(&self, rank: usize) -> Option<Span> {
        self.block(self.output, 1, rank)
    }

    #[inline(always)]
    fn block(&self, first: Place, side: usize, rank: usize) -> Option<Span> {
        match self.layout {
            Layout::Even => Some(first.span(rank * self.whole, self.len)),
            _ => self.uneven_block(first, side, rank),
        }
    }

    #[inline(never)]
    fn uneven_block(&self, first: Place, side: usize, rank: usize) -> Option<Span> {
        let Layout::Varying(varying) = self.layout else {
            return Some(first.span(0, self.whole).part(rank, self.ranks, self.element));
        };
        let bytes = varying.bytes(side, rank);
        Some(first.span(bytes.start, bytes.len().checked_sub(self.start)?.min(self.len)))
    }

    /// The slice of an algorithm that keeps one of every rank's in scratch memory.
    pub(crate) fn gathered_slice(&self) -> usize {
        self.segment.min(GATHERED_BYTES / self.ranks)
    }

    /// The piece that goes down a chain or a tree. It is short, for each level adds its time.
    pub(crate) fn droplet(&self) -> usize {
        (self.segment / 8 / self.element).max(1) * self.element
    }
}

/// How a call's bytes are cut up. The last two are multiples of the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    pub(crate) element: usize,
    pub(crate) segment: usize,
    pub(crate) slice: usize,
}

impl Cut {
    pub(crate) fn new(
        algorithm: &dyn Algorithm,
        hosts: &Hosts,
        element: usize,
        segment: usize,
    ) -> Self {
        let round_down = |bytes: usize| (bytes / element).max(1) * element;
        let cut = Self { element, segment: round_down(segment), slice: 0 };
        Self { slice: round_down(algorithm.slice(&Shape::first(hosts, 0, 0, cut))), ..cut }
    }
}

/// Takes the steps of a round. Messages between two ranks are matched in the order of these calls.
pub(crate) trait Steps {
    fn send(&mut self, to: usize, data: Span);

    fn receive(&mut self, from: usize, into: Span);

    /// `into` becomes the message combined with `with`, which may be the same bytes. The lower
    /// rank's operand is on the left, so two ranks that swap operands get the same bits.
    fn receive_reduce(&mut self, from: usize, into: Span, with: Span);

    /// Does nothing if the two are the same bytes.
    fn copy(&mut self, from: Span, into: Span);

    /// `into` may be the same bytes as either operand.
    fn reduce(&mut self, into: Span, left: Span, right: Span);
}

pub(crate) trait Algorithm: Sync {
    /// The most that it does at once. It depends on neither the rank nor the length.
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize;

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps);

    /// Enough for any rank, in place or not, and for any shorter slice.
    fn scratch_bytes(&self, _: &Shape<'_>) -> usize {
        0
    }

    /// Whether it combines the ranks in the one order of [`Fold`](crate::algorithms::Fold), or
    /// for a scan that of its tree. Only such an algorithm is used where the order matters.
    fn is_ordered(&self) -> bool {
        false
    }

    /// Whether ranks wait for each other, though its collective flows only one way.
    fn swaps(&self) -> bool {
        false
    }

    /// Whether it works on ranks that are placed like this.
    fn suits(&self, _: &Hosts) -> bool {
        true
    }

    /// A rank whose host has as much to do in this round as any. The simulator looks there.
    fn pacemaker(&self, shape: &Shape<'_>, _round: usize) -> usize {
        shape.root
    }
}

/// Lets an algorithm run among some of the ranks, which it numbers from 0.
pub(crate) struct Team<'a, F> {
    pub(crate) steps: &'a mut dyn Steps,
    pub(crate) rank_of: F,
}

impl<F: Fn(usize) -> usize> Steps for Team<'_, F> {
    fn send(&mut self, to: usize, data: Span) {
        self.steps.send((self.rank_of)(to), data);
    }

    fn receive(&mut self, from: usize, into: Span) {
        self.steps.receive((self.rank_of)(from), into);
    }

    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        self.steps.receive_reduce((self.rank_of)(from), into, with);
    }

    fn copy(&mut self, from: Span, into: Span) {
        self.steps.copy(from, into);
    }

    fn reduce(&mut self, into: Span, left: Span, right: Span) {
        self.steps.reduce(into, left, right);
    }
}
