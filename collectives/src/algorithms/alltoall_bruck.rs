//! All-to-all by Bruck's algorithm, for small blocks on many ranks.
//!
//! A block for the rank i ahead has to travel i places. It is kept at place i of the scratch buffer
//! wherever it is, and in round k every block whose i has bit k set jumps 2^k ranks, all in one
//! message. That is log n messages for n − 1, at the price of forwarding each block several times.

use super::rotation;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AlltoallBruck;

/// The runs of places that jump this far: the first, how many, and how many jump before them.
fn jumping(ranks: usize, distance: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    let firsts = (distance..ranks).step_by(2 * distance);
    firsts.map(move |first| (first, distance.min(ranks - first), (first - distance) / 2))
}

impl Algorithm for AlltoallBruck {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.gathered_slice()
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings() + 1
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        // At most half of all places jump at once.
        let (ranks, distance) = (shape.ranks, 1 << round);
        let (outgoing, incoming) = (ranks, ranks + ranks / 2);
        if round == 0 {
            rotation::pack(shape, steps);
        } else {
            for (first, count, before) in jumping(ranks, distance / 2) {
                steps.copy(shape.slots(incoming + before, count), shape.slots(first, count));
            }
        }
        if round < shape.doublings() {
            let mut total = 0;
            for (first, count, before) in jumping(ranks, distance) {
                steps.copy(shape.slots(first, count), shape.slots(outgoing + before, count));
                total += count;
            }
            steps.send(shape.ahead(distance), shape.slots(outgoing, total));
            steps.receive(shape.behind(distance), shape.slots(incoming, total));
        } else {
            for place in 0..ranks {
                let block = shape.output.span(shape.behind(place) * shape.whole, shape.len);
                steps.copy(shape.slots(place, 1), block);
            }
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        2 * shape.ranks * shape.len
    }
}
