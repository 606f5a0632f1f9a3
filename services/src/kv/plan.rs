//! Cuts a layer of a transfer into messages. Both ends work out the same cuts, so this is part of
//! the wire format.

use std::ops::Range;

use super::layout::{Layout, Order, Strides};

/// Shorter pieces cost more as messages of their own than packing them does.
const SHORTEST_ALONE: usize = 8 << 10;
const PACKED_BYTES: usize = 64 << 10;
const MOST_PACKED_PIECES: usize = 1024;
/// Merging more would gain nothing, and hold up whatever else is for the peer.
const LONGEST_MERGED: usize = 4 << 20;

/// An end of a transfer, or the way in which a flow of pages goes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Source,
    Destination,
}

/// Pairs are by [`Side`].
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    strides: [usize; 2],
    /// Its index is a place in the lists of pages.
    is_pages: bool,
}

/// Walks over *pieces*, which are the longest parts of a page that are one run at both ends.
pub(super) struct Plan {
    /// In the order of the source's memory, the outermost first.
    axes: [Axis; 4],
    pages: [Vec<u32>; 2],
    /// Where the first common head starts.
    starts: [usize; 2],
    piece_bytes: usize,
    /// The next piece.
    index: [usize; 4],
}

/// A message of a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Cut {
    pub(super) len: usize,
    pub(super) ends_layer: bool,
}

impl Plan {
    /// The layouts and the pages have been checked, and the lists are as long as each other.
    pub(super) fn new(layouts: [&Layout; 2], pages: [Vec<u32>; 2]) -> Result<Self, String> {
        let [source, destination] = layouts;
        let common = source.common_heads(destination)?;
        let strides = layouts.map(Layout::strides);
        let axis = |count, stride: fn(&Strides) -> usize| Axis {
            count,
            strides: strides.each_ref().map(stride),
            is_pages: false,
        };
        let mut axes = [
            Axis { is_pages: true, ..axis(pages[0].len(), |it| it.page) },
            axis(source.planes, |it| it.plane),
            axis(common.len(), |it| it.head),
            axis(source.tokens, |it| it.token),
        ];
        if source.planes_apart {
            axes.swap(0, 1);
        }
        if source.order == Order::TokensFirst {
            axes.swap(2, 3);
        }
        let mut piece_bytes = source.cell_bytes();
        for axis in axes.iter_mut().rev() {
            if axis.is_pages || axis.count > 1 && axis.strides != [piece_bytes; 2] {
                break;
            }
            piece_bytes *= std::mem::replace(&mut axis.count, 1);
        }
        let starts = [0, 1].map(|it| (common.start - layouts[it].heads.start) * strides[it].head);
        Ok(Self { axes, pages, starts, piece_bytes, index: [0; 4] })
    }

    /// The bytes that move of each layer.
    pub(super) fn layer_bytes(&self) -> usize {
        self.axes.iter().fold(self.piece_bytes, |bytes, axis| bytes.saturating_mul(axis.count))
    }

    /// Gives the next message, and where in one side's layer its bytes lie. After a layer's last
    /// comes the first of the next. A layer with no pages has one empty message.
    pub(super) fn next(&mut self, side: Side, runs: &mut Vec<Range<usize>>) -> Cut {
        runs.clear();
        let (piece, mut len) = (self.piece_bytes, 0);
        if self.pages[0].is_empty() {
            return Cut { len, ends_layer: true };
        }
        let packed_len = PACKED_BYTES.min(piece.saturating_mul(MOST_PACKED_PIECES));
        let mut offsets = self.offsets();
        loop {
            let start = offsets[side as usize];
            match runs.last_mut() {
                Some(last) if last.end == start => last.end += piece,
                _ => runs.push(start..start + piece),
            }
            len += piece;
            if !self.step() {
                return Cut { len, ends_layer: true };
            }
            let ends = std::mem::replace(&mut offsets, self.offsets()).map(|start| start + piece);
            let goes_on = if piece < SHORTEST_ALONE {
                len + piece <= packed_len
            } else {
                offsets == ends && len + piece <= LONGEST_MERGED
            };
            if !goes_on {
                return Cut { len, ends_layer: false };
            }
        }
    }

    fn offsets(&self) -> [usize; 2] {
        let mut offsets = self.starts;
        for (axis, &index) in self.axes.iter().zip(&self.index) {
            for (side, offset) in offsets.iter_mut().enumerate() {
                let place = if axis.is_pages { self.pages[side][index] as usize } else { index };
                *offset += place * axis.strides[side];
            }
        }
        offsets
    }

    /// Returns false if it has gone back to the start of a layer.
    fn step(&mut self) -> bool {
        self.axes.iter().zip(&mut self.index).rev().any(|(axis, index)| {
            *index = if *index + 1 < axis.count { *index + 1 } else { 0 };
            *index > 0
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: usize = 1024;

    /// The runs of each message of a layer at the source, as starts and lengths in KiB.
    fn cuts(layouts: [&Layout; 2], pages: [&[u32]; 2]) -> Vec<Vec<(usize, usize)>> {
        let mut plan = Plan::new(layouts, pages.map(Vec::from)).unwrap();
        let (mut messages, mut runs) = (Vec::new(), Vec::new());
        loop {
            let cut = plan.next(Side::Source, &mut runs);
            messages.push(runs.iter().map(|run| (run.start / KIB, run.len() / KIB)).collect());
            if cut.ends_layer {
                return messages;
            }
        }
    }

    #[test]
    fn pages_are_merged_where_they_are_adjacent_at_both_ends() {
        let layout = Layout::new(1, 300, 32 * KIB);
        let found = cuts([&layout; 2], [&[4, 5, 6, 7, 9], &[0, 1, 2, 8, 9]]);
        assert_eq!(found, [[(128, 96)], [(224, 32)], [(288, 32)]]);
        let all = Vec::from_iter(0..130);
        assert_eq!(cuts([&layout; 2], [&all; 2]), [[(0, 4096)], [(4096, 64)]]);
    }

    #[test]
    fn planes_that_lie_apart_are_merged_one_by_one() {
        let layout = Layout::new(1, 10, 32 * KIB).planes_apart(2);
        assert_eq!(cuts([&layout; 2], [&[1, 2], &[5, 6]]), [[(16, 32)], [(176, 32)]]);
    }

    #[test]
    fn some_heads_are_one_run_or_are_packed() {
        let [all, some] = [(32, 0..8), (16, 4..8)]
            .map(|(kib, heads)| Layout::new(1, 4, kib * KIB).heads(heads, 8));
        assert_eq!(cuts([&all, &some], [&[1, 2], &[0, 1]]), [[(48, 16)], [(80, 16)]]);
        let [all, some] = [all, some].map(|layout| layout.tokens(4, Order::TokensFirst));
        assert_eq!(cuts([&all, &some], [&[1], &[0]]), [[(36, 4), (44, 4), (52, 4), (60, 4)]]);
        assert_eq!(cuts([&some, &all], [&[1], &[0]]), [[(16, 16)]]);
    }
}
