//! Reduce up a k-nomial tree, for small vectors.
//!
//! In each round a rank hears from up to k − 1 children at once, so log n rounds to the base k are
//! enough. The first child's vector is added as it arrives. The others wait in scratch memory and
//! are added in turn, so that the order does not depend on who was first.

use super::trees::Knomial;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ReduceKnomial(pub(super) Knomial);

impl Algorithm for ReduceKnomial {
    fn slice(&self, shape: &Shape<'_>) -> usize {
        shape.segment.min((2 << 20) >> self.0.bits)
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        self.0.levels(shape) + 1
    }

    fn round(&self, shape: &Shape<'_>, level: usize, steps: &mut dyn Steps) {
        let tree = self.0;
        let sum = if shape.rank == shape.root { shape.output() } else { shape.slots(0, 1) };
        if shape.ranks == 1 {
            return steps.copy(shape.input(), sum);
        }
        if level > 0 {
            for slot in 1..tree.children(shape, level - 1).count() {
                steps.reduce(sum, sum, shape.slots(slot, 1));
            }
        }
        let has_sum = level > 0 && tree.children(shape, 0).next().is_some();
        let partial = if has_sum { sum } else { shape.input() };
        if let Some(parent) = tree.parent(shape, level) {
            steps.send(shape.behind(parent), partial);
        }
        for (slot, child) in tree.children(shape, level).enumerate() {
            match slot {
                0 => steps.receive_reduce(shape.ahead(child), sum, partial),
                _ => steps.receive(shape.ahead(child), shape.slots(slot, 1)),
            }
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        (shape.ranks.min(1 << self.0.bits) - 1) * shape.len
    }
}
