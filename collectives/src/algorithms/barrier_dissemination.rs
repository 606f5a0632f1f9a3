//! Barrier by dissemination.
//!
//! In round k each rank signals the one 2^k ahead and hears from the one 2^k behind. After round k
//! it has heard, at first or second hand, from the 2^(k+1) − 1 ranks behind it.

use crate::plan::Buffer::Output;
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BarrierDissemination;

impl Algorithm for BarrierDissemination {
    fn rounds(shape: &Shape) -> usize {
        shape.doublings()
    }

    fn round(shape: &Shape, round: usize, steps: &mut impl Steps) {
        steps.send(shape.ahead(1 << round), Output.span(0, 0));
        steps.receive(shape.behind(1 << round), Output.span(0, 0));
    }
}
