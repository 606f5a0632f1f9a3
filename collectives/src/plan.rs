//! The language in which algorithms are written.
//!
//! An algorithm is a pure function from a [`Shape`] and a round's number to that round's steps, so
//! a plan is never stored. The steps of one round run at the same time: nothing that one writes is
//! touched by another. A round starts when the one before it has ended on this rank. Every plan
//! finishes even if no send can end before its receive has started.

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

    /// `count` blocks of `block` bytes, from block `first`.
    #[inline(always)]
    pub(crate) fn blocks(self, block: usize, first: usize, count: usize) -> Span {
        self.span(first * block, count * block)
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
    /// Part `index` of `parts` nearly equal ones, cut between elements.
    #[inline]
    pub(crate) fn part(self, index: usize, parts: usize, element: usize) -> Self {
        let elements = self.len / element;
        let start =
            |index: usize| (elements / parts * index + index.min(elements % parts)) * element;
        self.buffer.span(self.offset + start(index), start(index + 1) - start(index))
    }

    /// Piece `index`, when the span is cut into pieces of `piece` bytes.
    #[inline(always)]
    pub(crate) fn piece(self, index: usize, piece: usize) -> Self {
        self.buffer.span(self.offset + index * piece, piece.min(self.len - index * piece))
    }
}

/// How many pieces `len` bytes make. An empty call has one too, so that ranks compare their calls.
#[inline(always)]
pub(crate) fn pieces(len: usize, piece: usize) -> usize {
    if len <= piece { 1 } else { len.div_ceil(piece) }
}

/// All that an algorithm knows. Only `rank` and `in_place` may differ between ranks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub(crate) rank: usize,
    pub(crate) ranks: usize,
    pub(crate) root: usize,
    /// The vector's length in bytes, or that of one rank's block.
    pub(crate) len: usize,
    pub(crate) element: usize,
    /// How much a pipelined algorithm sends at a time: a multiple of 64 bytes.
    pub(crate) segment: usize,
    pub(crate) in_place: bool,
}

impl Shape {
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
        self.ranks.next_power_of_two().ilog2() as usize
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
}

pub(crate) trait Algorithm {
    fn rounds(shape: &Shape) -> usize;

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps);

    fn scratch_bytes(_: &Shape) -> usize {
        0
    }
}
