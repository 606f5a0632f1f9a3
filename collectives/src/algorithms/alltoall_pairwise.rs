//! All-to-all by direct exchange, for large blocks or few ranks.
//!
//! In step k, the ranks whose numbers add up to k swap blocks; a rank that is its own partner copies.
//! Since each swap is with one partner, it works in place too: the block that comes waits in the
//! scratch buffer until the one that it replaces has gone. A few steps run at once, a segment at a
//! time, which bounds that buffer.

use crate::plan::Buffer::{Input, Output, Scratch};
use crate::plan::{Algorithm, Buffer, Shape, Steps, pieces};

const STEPS_AT_ONCE: usize = 8;

pub(super) struct AlltoallPairwise;

impl Algorithm for AlltoallPairwise {
    fn rounds(shape: &Shape) -> usize {
        (pieces(shape.len, shape.segment) * shape.ranks.div_ceil(STEPS_AT_ONCE))
            << usize::from(shape.in_place)
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let (exchange, is_unstaging) =
            if shape.in_place { (round / 2, round % 2 == 1) } else { (round, false) };
        let batches = shape.ranks.div_ceil(STEPS_AT_ONCE);
        let (segment, first) = (exchange / batches, exchange % batches * STEPS_AT_ONCE);
        let block =
            |buffer: Buffer, rank| buffer.blocks(shape.len, rank, 1).piece(segment, shape.segment);
        let staged =
            |slot: usize| Scratch.span(slot * shape.len.min(shape.segment), block(Input, 0).len);

        let sums = first..(first + STEPS_AT_ONCE).min(shape.ranks);
        let partners = sums.map(|sum| {
            if sum >= shape.rank { sum - shape.rank } else { sum + shape.ranks - shape.rank }
        });
        for (slot, partner) in
            partners.clone().enumerate().filter(|&(_, partner)| partner != shape.rank)
        {
            if is_unstaging {
                steps.copy(staged(slot), block(Output, partner));
            } else {
                steps.send(partner, block(Input, partner));
                steps.receive(
                    partner,
                    if shape.in_place { staged(slot) } else { block(Output, partner) },
                );
            }
        }
        // Last, so that the messages travel meanwhile.
        if !shape.in_place && partners.clone().any(|partner| partner == shape.rank) {
            steps.copy(block(Input, shape.rank), block(Output, shape.rank));
        }
    }

    fn scratch_bytes(shape: &Shape) -> usize {
        if shape.in_place {
            STEPS_AT_ONCE.min(shape.ranks) * shape.len.min(shape.segment)
        } else {
            0
        }
    }
}
