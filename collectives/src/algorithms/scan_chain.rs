//! Scan along a chain, for large vectors.
//!
//! Each rank adds its input to what the rank before it sends, and passes that on. The vector goes in
//! short pieces, so all ranks work at once, and each sends it only once. But the first piece takes
//! n − 1 hops.

use crate::plan::{Algorithm, Shape, Span, Steps, pieces};

pub(super) struct ScanChain;

impl Algorithm for ScanChain {
    /// It is a pipeline of its own, which would drain between slices.
    fn slice(&self, _: &Shape<'_>) -> usize {
        usize::MAX
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        pieces(shape.len, shape.droplet()) + shape.ranks.saturating_sub(2)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (rank, count) = (shape.rank, pieces(shape.len, shape.droplet()));
        let piece = |vector: Span, index| vector.part(index, count, shape.element);
        let sent_by = |rank| round.checked_sub(rank).filter(|&index| index < count);
        if let Some(index) = sent_by(rank) {
            let sum = piece(if rank == 0 { shape.input() } else { shape.output() }, index);
            if rank + 1 < shape.ranks {
                steps.send(rank + 1, sum);
            }
            steps.copy(sum, piece(shape.output(), index));
        }
        if let Some(index) = rank.checked_sub(1).and_then(sent_by) {
            steps.receive_reduce(
                rank - 1,
                piece(shape.output(), index),
                piece(shape.input(), index),
            );
        }
    }

    /// The last that has begun to send.
    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        round.min(shape.ranks.saturating_sub(2))
    }
}
