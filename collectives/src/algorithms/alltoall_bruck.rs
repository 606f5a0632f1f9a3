//! All-to-all by Bruck's algorithm, for small blocks on many ranks.
//!
//! A block for the rank i ahead has to travel i places. It is kept at place i of the scratch buffer
//! wherever it is, and in step k every block whose i has bit k set jumps 2^k ranks, all in one
//! message. That is log n messages for n − 1, at the price of forwarding each block several times.

use crate::plan::Buffer::{Input, Output, Scratch};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AlltoallBruck;

impl Algorithm for AlltoallBruck {
    fn rounds(shape: &Shape) -> usize {
        3 * shape.doublings() + 2
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let Shape { rank, ranks, len, .. } = *shape;
        if round == 0 {
            steps.copy(Input.blocks(len, rank, ranks - rank), Scratch.blocks(len, 0, ranks - rank));
            steps.copy(Input.blocks(len, 0, rank), Scratch.blocks(len, ranks - rank, rank));
            return;
        }
        if round + 1 == Self::rounds(shape) {
            for place in 0..ranks {
                steps.copy(
                    Scratch.blocks(len, place, 1),
                    Output.blocks(len, shape.behind(place), 1),
                );
            }
            return;
        }

        // The places with this bit set come in runs. At most half of all places have it.
        let distance = 1 << ((round - 1) / 3);
        let runs = (distance..ranks)
            .step_by(2 * distance)
            .map(|first| (first, distance.min(ranks - first)));
        let (outgoing, incoming) = (ranks, ranks + ranks / 2);
        let packed = |start: usize, first: usize, count| {
            Scratch.blocks(len, start + (first - distance) / 2, count)
        };
        match (round - 1) % 3 {
            0 => runs.for_each(|(first, count)| {
                steps.copy(Scratch.blocks(len, first, count), packed(outgoing, first, count));
            }),
            1 => {
                let count = runs.map(|(_, count)| count).sum();
                steps.send(shape.ahead(distance), Scratch.blocks(len, outgoing, count));
                steps.receive(shape.behind(distance), Scratch.blocks(len, incoming, count));
            }
            _ => runs.for_each(|(first, count)| {
                steps.copy(packed(incoming, first, count), Scratch.blocks(len, first, count));
            }),
        }
    }

    fn scratch_bytes(shape: &Shape) -> usize {
        2 * shape.ranks * shape.len
    }
}
