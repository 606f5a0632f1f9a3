//! The way through a block that lies in two larger ones.

use std::ops::Range;

use smallvec::SmallVec;

/// Rows of one length, which are evenly spaced in a source and in a target.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub(crate) count: usize,
    pub(crate) len: usize,
    pub(crate) strides: [usize; 2],
}

impl Rows {
    /// The bytes from the start of the first to the end of the last, on one side.
    pub(crate) fn extent(&self, side: usize) -> usize {
        (self.count - 1) * self.strides[side] + self.len
    }
}

/// Dimensions are merged wherever both sides allow it, so that rows are long.
#[derive(Clone)]
pub(super) struct Walk {
    row: usize,
    /// The counts and strides of the other dimensions, from the fastest.
    steps: SmallVec<[(usize, [usize; 2]); 1]>,
}

impl Walk {
    pub(super) fn new(extents: &[usize], outer: [&[usize]; 2], element: usize) -> Self {
        let (mut walk, mut strides) = (Self { row: element, steps: SmallVec::new() }, [element; 2]);
        for (dimension, &count) in extents.iter().enumerate().rev() {
            match walk.steps.last_mut() {
                _ if count == 1 => {}
                None if strides == [walk.row; 2] => walk.row *= count,
                Some((inner, steps)) if strides == steps.map(|it| it * *inner) => *inner *= count,
                _ => walk.steps.push((count, strides)),
            }
            strides = [0, 1].map(|side| strides[side] * outer[side][dimension]);
        }
        walk
    }

    pub(super) fn is_one_row(&self) -> bool {
        self.steps.is_empty()
    }

    /// Some of the block's bytes as rows, with their offsets from the block's start on each side.
    pub(super) fn rows(&self, mut bytes: Range<usize>) -> impl Iterator<Item = ([usize; 2], Rows)> {
        let (inner, strides) = self.steps.first().copied().unwrap_or((1, [0; 2]));
        std::iter::from_fn(move || {
            if bytes.is_empty() {
                return None;
            }
            let (mut index, skipped) = (bytes.start / self.row, bytes.start % self.row);
            let len = (self.row - skipped).min(bytes.len());
            let whole_rows = (inner - index % inner).min(bytes.len() / self.row);
            let count = if len == self.row { whole_rows } else { 1 };
            let mut offsets = [skipped; 2];
            for &(count, strides) in &self.steps {
                offsets = [0, 1].map(|side| offsets[side] + index % count * strides[side]);
                index /= count;
            }
            bytes.start += count * len;
            Some((offsets, Rows { count, len, strides }))
        })
    }
}
