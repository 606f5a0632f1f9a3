//! Scan by recursive doubling, after Hillis and Steele, for small vectors.
//!
//! Before round k a rank has the sum of the 2^k ranks that end with itself. It sends that to the
//! rank 2^k higher, and adds that of the rank 2^k lower, which doubles its reach. That is the fewest
//! rounds, but n log n messages.

use super::trees::Relay;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ScanDoubling;

impl Algorithm for ScanDoubling {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings().max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let (rank, distance) = (shape.rank, 1 << round);
        let reductions = (usize::BITS - rank.leading_zeros()) as usize;
        let relay = Relay::new(shape, reductions, rank + 1 < shape.ranks);
        if round == 0 && rank > 0 {
            relay.begin(shape, steps);
        }
        let partial = relay.after(shape, round.min(reductions));
        if rank + distance < shape.ranks {
            steps.send(rank + distance, partial);
        }
        if rank >= distance {
            steps.receive_reduce(rank - distance, relay.after(shape, round + 1), partial);
        } else if round == 0 {
            steps.copy(shape.input(), shape.output());
        }
    }

    fn scratch_bytes(&self, shape: &Shape<'_>) -> usize {
        shape.len
    }

    /// The first that receives.
    fn pacemaker(&self, shape: &Shape<'_>, round: usize) -> usize {
        (1 << round).min(shape.ranks - 1)
    }
}
