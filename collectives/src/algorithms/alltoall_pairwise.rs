//! All-to-all by swapping blocks in pairs, for large blocks, few ranks or varying counts.
//!
//! In step k, the ranks whose numbers add up to k swap blocks; a rank that is its own partner copies.
//! Since each swap is with one partner, it works in place too: the block that goes is first moved
//! out of the way of the one that comes. A few steps run at once, a segment at a time, which bounds
//! the scratch memory for that.

use super::EXCHANGES_AT_ONCE;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AlltoallPairwise;

impl Algorithm for AlltoallPairwise {
    /// Eight of the longest segments would be too much to keep for each call in flight.
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment.min((4 << 20) / shape.ranks.min(EXCHANGES_AT_ONCE))
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.ranks.div_ceil(EXCHANGES_AT_ONCE)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (rank, first) = (shape.rank, round * EXCHANGES_AT_ONCE);
        let mut meets_itself = false;
        for sum in first..(first + EXCHANGES_AT_ONCE).min(shape.ranks) {
            let partner = if sum >= rank { sum - rank } else { sum + shape.ranks - rank };
            if partner == rank {
                meets_itself = true;
                continue;
            }
            if let Some(mut block) = shape.input_block(partner) {
                if shape.in_place {
                    let aside = shape.scratch((sum - first) * shape.len, block.len);
                    steps.copy(block, aside);
                    block = aside;
                }
                steps.send(partner, block);
            }
            if let Some(block) = shape.output_block(partner) {
                steps.receive(partner, block);
            }
        }
        // Last, so that the messages travel meanwhile.
        if meets_itself
            && let Some((from, into)) = shape.input_block(rank).zip(shape.output_block(rank))
        {
            steps.copy(from, into);
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        EXCHANGES_AT_ONCE.min(shape.ranks) * shape.len
    }
}
