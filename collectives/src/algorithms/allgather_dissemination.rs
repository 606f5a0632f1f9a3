//! Allgather by dissemination, after Bruck, for small blocks.
//!
//! Before round k a rank has the 2^k blocks from its own onwards. It gives them to the rank 2^k
//! behind, and gets the next 2^k from the rank that far ahead. Blocks go straight to their places,
//! so a run of them that wraps round the end of the output is two messages.

use crate::plan::Buffer::{Input, Output};
use crate::plan::{Algorithm, Shape, Span, Steps};

pub(super) struct AllgatherDissemination;

fn run(shape: &Shape, first: usize, count: usize) -> impl Iterator<Item = Span> {
    let before_end = count.min(shape.ranks - first);
    let wrapped = (count > before_end).then(|| Output.blocks(shape.len, 0, count - before_end));
    std::iter::once(Output.blocks(shape.len, first, before_end)).chain(wrapped)
}

impl Algorithm for AllgatherDissemination {
    fn rounds(shape: &Shape) -> usize {
        shape.doublings().max(1)
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        let distance = 1 << round;
        let count = distance.min(shape.ranks - distance);
        let (to, from) = (shape.behind(distance), shape.ahead(distance));
        if round > 0 {
            run(shape, shape.rank, count).for_each(|blocks| steps.send(to, blocks));
        } else if count > 0 {
            steps.send(to, Input.span(0, shape.len));
        }
        if count > 0 {
            run(shape, from, count).for_each(|blocks| steps.receive(from, blocks));
        }
        if round == 0 {
            steps.copy(Input.span(0, shape.len), Output.blocks(shape.len, shape.rank, 1));
        }
    }
}
