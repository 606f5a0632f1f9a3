//! Blocks of different lengths.

use std::ops::Range;
use std::sync::Arc;

use weftlink_engine::{Error, Result};

/// Where each rank's block lies in a buffer, in elements. No two overlap. It is cheap to clone.
///
/// The default has no blocks, for a rank that is not the root of a gather or a scatter.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Blocks(Arc<[Range<usize>]>);

impl Blocks {
    /// Blocks with these counts, one after the other.
    ///
    /// # Errors
    /// [`Error::Length`] if they add up to more than any buffer holds.
    pub fn packed(counts: &[usize]) -> Result<Self> {
        let mut end = 0;
        let next = |(rank, &count)| block(rank, end, count).inspect(|block| end = block.end);
        counts.iter().enumerate().map(next).collect::<Result<_>>().map(Self)
    }

    /// Blocks with these counts, which start at these displacements, in any order.
    ///
    /// # Errors
    /// [`Error::Length`] if the lists differ in length, or if blocks overflow or overlap.
    pub fn at(counts: &[usize], displacements: &[usize]) -> Result<Self> {
        if counts.len() != displacements.len() {
            let (counts, displacements) = (counts.len(), displacements.len());
            let message = format!("there are {counts} counts, but {displacements} displacements");
            return Err(Error::Length(message));
        }
        // An empty block is nowhere, so its displacement may be anything.
        let place = |rank: usize| if counts[rank] == 0 { 0 } else { displacements[rank] };
        let blocks = (0..counts.len()).map(|rank| block(rank, place(rank), counts[rank]));
        let blocks = blocks.collect::<Result<Arc<[_]>>>()?;

        let mut order: Vec<_> = (0..counts.len()).filter(|&rank| counts[rank] > 0).collect();
        order.sort_by_key(|&rank| blocks[rank].start);
        match order.windows(2).find(|pair| blocks[pair[0]].end > blocks[pair[1]].start) {
            Some(&[first, second]) => Err(Error::Length(format!(
                "the blocks of ranks {first} and {second} overlap: they are elements {:?} and {:?}",
                blocks[first], blocks[second]
            ))),
            _ => Ok(Self(blocks)),
        }
    }

    /// They may overlap, for a plan that is given only a slice of each.
    pub(crate) fn unchecked(ranges: impl Iterator<Item = Range<usize>>) -> Self {
        Self(ranges.collect())
    }

    /// Each rank's elements.
    pub fn ranges(&self) -> &[Range<usize>] {
        &self.0
    }

    /// How many elements a buffer needs in order to hold them all.
    pub fn extent(&self) -> usize {
        self.0.iter().map(|block| block.end).max().unwrap_or(0)
    }
}

fn block(rank: usize, start: usize, count: usize) -> Result<Range<usize>> {
    let end = start.checked_add(count).filter(|&end| end <= isize::MAX as usize);
    end.map(|end| start..end).ok_or_else(|| {
        Error::Length(format!(
            "the block of rank {rank}, {count} elements from element {start}, overflows any buffer"
        ))
    })
}

/// The blocks of a call's input and output. A side that is not a block for each rank has none.
#[derive(Clone, Debug)]
pub(crate) struct Varying {
    pub(crate) sides: [Blocks; 2],
    /// The bytes in one of their elements.
    pub(crate) unit: usize,
}

impl Varying {
    pub(crate) fn bytes(&self, side: usize, rank: usize) -> Range<usize> {
        let block = &self.sides[side].0[rank];
        block.start * self.unit..block.end * self.unit
    }

    /// The bytes in every block of both sides.
    pub(crate) fn lengths(&self) -> impl Iterator<Item = usize> {
        self.sides.iter().flat_map(Blocks::ranges).map(|block| block.len() * self.unit)
    }
}
