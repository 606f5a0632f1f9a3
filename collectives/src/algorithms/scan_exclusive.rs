//! An exclusive scan, from any inclusive one.
//!
//! Each rank first hands its input to the next, which puts it in its output. An inclusive scan of
//! those, in place and without rank 0, then leaves each rank with the sum of all before it.

use crate::plan::{Algorithm, Shape, Steps, Team};

pub(super) struct ScanExclusive(pub(super) &'static dyn Algorithm);

/// The shape among all ranks but the first.
fn shifted<'a>(shape: &Shape<'a>) -> Shape<'a> {
    let (rank, ranks) = (shape.rank.saturating_sub(1), (shape.ranks - 1).max(1));
    Shape { rank, ranks, input: shape.output, in_place: true, ..*shape }
}

impl Algorithm for ScanExclusive {
    /// A slice is set aside in scratch memory, which bounds it.
    fn slice(&self, shape: &Shape<'_>) -> usize {
        self.0.slice(shape).min(2 << 20).min(16 * shape.segment)
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        1 + if shape.ranks > 2 { self.0.rounds(&shifted(shape)) } else { 0 }
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let rank = shape.rank;
        if round == 0 && rank + 1 < shape.ranks {
            let own = if shape.in_place && rank > 0 { shape.slots(0, 1) } else { shape.input() };
            if own != shape.input() {
                steps.copy(shape.input(), own);
            }
            steps.send(rank + 1, own);
        }
        match round {
            _ if rank == 0 => {}
            0 => steps.receive(rank - 1, shape.output()),
            _ => self.0.round(
                &shifted(shape),
                round - 1,
                &mut Team { steps, rank_of: |rank| rank + 1 },
            ),
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.len.max(self.0.scratch_bytes(&shifted(shape)))
    }

    fn is_ordered(&self) -> bool {
        self.0.is_ordered()
    }

    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        round.checked_sub(1).map_or(0, |round| self.0.pacemaker(&shifted(shape), round) + 1)
    }
}
