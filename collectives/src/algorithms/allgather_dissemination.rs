//! Allgather by dissemination, for small blocks of one length.
//!
//! Before round k a rank has the 2^k blocks from its own onwards. It gives them to the rank 2^k
//! behind, and gets the next 2^k from the rank that far ahead. Blocks go straight to their places,
//! so a run of them that wraps round the end of the output is two messages.

use crate::plan::{Algorithm, Shape, Span, Steps};

pub(super) struct AllgatherDissemination;

fn run(shape: &Shape<'_>, first: usize, count: usize) -> impl Iterator<Item = Span> {
    let blocks = |first, count| shape.output.span(first * shape.len, count * shape.len);
    let before_end = count.min(shape.ranks - first);
    let wrapped = (count > before_end).then(|| blocks(0, count - before_end));
    std::iter::once(blocks(first, before_end)).chain(wrapped)
}

impl Algorithm for AllgatherDissemination {
    /// Slices would part the blocks of a run.
    fn slice(&self, _: &Shape<'_>) -> usize {
        usize::MAX
    }

    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings().max(1)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let distance = 1 << round;
        let count = distance.min(shape.ranks - distance);
        let (to, from) = (shape.behind(distance), shape.ahead(distance));
        if round > 0 {
            run(shape, shape.rank, count).for_each(|blocks| steps.send(to, blocks));
        } else if count > 0 {
            steps.send(to, shape.input());
        }
        if count > 0 {
            run(shape, from, count).for_each(|blocks| steps.receive(from, blocks));
        }
        if round == 0 {
            steps.copy(shape.input(), shape.output.span(shape.rank * shape.len, shape.len));
        }
    }
}
