//! Blocks in scratch memory, packed so that place i holds the block of the rank i ahead.

use crate::plan::{Layout, Shape, Span, Steps};

/// [`Shape::input_block`] or [`Shape::output_block`].
type Side<'a> = fn(&Shape<'a>, usize) -> Option<Span>;

/// Places `first..first + count`.
#[inline]
pub(super) fn places<'a>(shape: &Shape<'a>, side: Side<'a>, first: usize, count: usize) -> Span {
    if matches!(shape.layout, Layout::Even) {
        return shape.slots(first, count);
    }
    let len = |place| side(shape, shape.ahead(place)).map_or(0, |block| block.len);
    shape.scratch((0..first).map(len).sum(), (first..first + count).map(len).sum())
}

/// Gives each run of blocks that is in one piece on both sides: the run, and its places.
#[inline]
pub(super) fn runs<'a>(shape: &Shape<'a>, side: Side<'a>, mut each: impl FnMut(Span, Span)) {
    let Shape { rank, ranks, len, .. } = *shape;
    if matches!(shape.layout, Layout::Even) && len == shape.whole {
        let Some(first) = side(shape, 0).map(Span::start) else { return };
        each(first.span(rank * len, (ranks - rank) * len), shape.slots(0, ranks - rank));
        return each(first.span(0, rank * len), shape.slots(ranks - rank, rank));
    }
    let mut offset = 0;
    for block in (0..ranks).filter_map(|place| side(shape, shape.ahead(place))) {
        each(block, shape.scratch(offset, block.len));
        offset += block.len;
    }
}

/// Copies the input's blocks to their places.
#[inline]
pub(super) fn pack(shape: &Shape<'_>, steps: &mut dyn Steps) {
    runs(shape, Shape::input_block, |blocks, places| steps.copy(blocks, places));
}
