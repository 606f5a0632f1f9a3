//! Scan up and down a tree, after Brent and Kung. It is the ordered scan.
//!
//! Number the ranks from 1. On the way up, in round k each multiple of 2^(k+1) adds the sum of the
//! rank 2^k lower, so that rank m ends with the sum of as many ranks as m's lowest set bit. The powers
//! of two have then finished. On the way down, each finished rank completes the one that is half of
//! its last step higher. That takes twice the rounds of doubling, but under 2n messages.

use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ScanTree;

/// How far a round's messages go, and the number of the first rank that receives one.
fn stride(shape: &Shape<'_>, round: usize) -> (usize, usize) {
    if round < shape.ranks.ilog2() as usize {
        return (1 << round, 2 << round);
    }
    let distance = 1 << (ScanTree.rounds(shape) - 1 - round);
    (distance, 3 * distance)
}

impl Algorithm for ScanTree {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        let down = (shape.ranks / 3).checked_ilog2().map_or(0, |level| level + 1);
        (shape.ranks.ilog2() + down).max(1) as usize
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (number, (distance, first)) = (shape.rank + 1, stride(shape, round));
        let receives = |number: usize| {
            (first..=shape.ranks).contains(&number) && (number - first).is_multiple_of(2 * distance)
        };
        // An odd rank hears nothing until the last round, and an even one in the first.
        let is_fresh = round == 0 || number % 2 == 1;
        let partial = if is_fresh { shape.input() } else { shape.output() };
        if receives(number + distance) {
            steps.send(shape.rank + distance, partial);
        }
        if receives(number) {
            steps.receive_reduce(shape.rank - distance, shape.output(), partial);
        } else if (round, number) == (0, 1) {
            steps.copy(shape.input(), shape.output());
        }
    }

    fn is_ordered(&self) -> bool {
        true
    }

    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        stride(shape, round).1.min(shape.ranks) - 1
    }
}
