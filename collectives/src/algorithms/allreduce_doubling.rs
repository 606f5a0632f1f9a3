//! Allreduce by recursive doubling, for small vectors.
//!
//! In round k each rank swaps its whole partial result with the rank whose number differs in bit k,
//! so log n rounds are enough. That needs a power of two: each surplus rank first gives its vector
//! to a neighbour, sits the doubling out, and gets the result back.
//!
//! A partial result is being sent while the next is written, so they alternate between the output
//! and the scratch buffer, starting so that the last lands in the output.

use crate::plan::Buffer::{Input, Output, Scratch};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllreduceDoubling;

impl Algorithm for AllreduceDoubling {
    #[inline(always)]
    fn rounds(shape: &Shape) -> usize {
        // Without a surplus rank or a last copy, there are only the doublings.
        let doublings = shape.ranks.ilog2() as usize;
        if shape.ranks.is_power_of_two() && !shape.in_place {
            doublings.max(1)
        } else {
            doublings + 2
        }
    }

    #[inline(always)]
    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let (rank, len) = (shape.rank, shape.len);
        let doublings = shape.ranks.ilog2() as usize;
        let surplus = shape.ranks - (1 << doublings);
        let is_paired = rank < 2 * surplus;
        if is_paired && rank % 2 == 0 {
            match round {
                0 => steps.send(rank + 1, Input.span(0, len)),
                1 => steps.receive(rank + 1, Output.span(0, len)),
                _ => {}
            }
            return;
        }

        let reductions = doublings + usize::from(is_paired);
        // In place, the first swap cannot be received into the output, which is being sent.
        let ends_in_scratch = shape.in_place && !is_paired && reductions % 2 == 1;
        let after = |done: usize| match (reductions - done) % 2 == usize::from(ends_in_scratch) {
            _ if done == 0 => Input.span(0, len),
            true => Output.span(0, len),
            false => Scratch.span(0, len),
        };
        if is_paired && round == 0 {
            steps.receive_reduce(rank - 1, after(1), after(0));
        } else if round < reductions {
            let number = if is_paired { rank / 2 } else { rank - surplus };
            let other = number ^ 1 << (round - usize::from(is_paired));
            let partner = if other < surplus { 2 * other + 1 } else { other + surplus };
            steps.send(partner, after(round));
            steps.receive_reduce(partner, after(round + 1), after(round));
        } else if round == reductions {
            if is_paired {
                steps.send(rank - 1, after(reductions));
            }
            steps.copy(after(reductions), Output.span(0, len));
        }
    }

    #[inline(always)]
    fn scratch_bytes(shape: &Shape) -> usize {
        if shape.ranks > 2 || shape.in_place { shape.len } else { 0 }
    }
}
