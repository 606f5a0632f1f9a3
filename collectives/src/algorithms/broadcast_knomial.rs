//! Broadcast down a k-nomial tree, for small messages.
//!
//! In each round every rank that has the data sends it to k − 1 that do not, so log n rounds to the
//! base k are enough. k = 2 is the binomial tree, which sends the least from each rank. A higher k
//! saves rounds when a message takes longer to arrive than to send. When k is at least n, every
//! rank gets the data from the root itself: on mapped memory, by copying it out of the root's buffer.

use super::trees::Knomial;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BroadcastKnomial(pub(super) Knomial);

impl Algorithm for BroadcastKnomial {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.0.levels(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let level = self.0.levels(shape) - 1 - round;
        if let Some(parent) = self.0.parent(shape, level) {
            return steps.receive(shape.behind(parent), shape.output());
        }
        for child in self.0.children(shape, level) {
            steps.send(shape.ahead(child), shape.output());
        }
    }
}
