//! Broadcast as a scatter and then an allgather, for large messages.
//!
//! A tree makes the root send the whole message to each of its log n children. Here the message is
//! cut into one part per rank. The tree carries to each child only its subtree's parts, and then
//! the parts go round a ring. No rank sends more than twice the message.

use super::BINOMIAL;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BroadcastScatter;

impl Algorithm for BroadcastScatter {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment * shape.ranks
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings() + shape.ranks - 1
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (number, ranks) = (shape.behind(shape.root), shape.ranks);
        let parts = |first, count: usize| {
            shape.output().parts(first, (first + count).min(ranks), ranks, shape.element)
        };
        if let Some(level) = shape.doublings().checked_sub(round + 1) {
            if let Some(parent) = BINOMIAL.parent(shape, level) {
                steps.receive(shape.behind(parent), parts(number, parent));
            }
            for child in BINOMIAL.children(shape, level) {
                steps.send(shape.ahead(child), parts(number + child, child));
            }
            return;
        }
        // The root has every part, so the ring is open just before it.
        let passed_on = (number + ranks - (round - shape.doublings())) % ranks;
        if number + 1 < ranks {
            steps.send(shape.ahead(1), parts(passed_on, 1));
        }
        if number != 0 {
            steps.receive(shape.behind(1), parts((passed_on + ranks - 1) % ranks, 1));
        }
    }
}
