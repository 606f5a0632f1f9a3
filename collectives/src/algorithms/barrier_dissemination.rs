//! Barrier by dissemination.
//!
//! In round k each rank signals the one 2^k ahead and hears from the one 2^k behind. After round k
//! it has heard, at first or second hand, from the 2^(k+1) − 1 ranks behind it.

use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct BarrierDissemination;

impl Algorithm for BarrierDissemination {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        shape.doublings()
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        steps.send(shape.ahead(1 << round), shape.output());
        steps.receive(shape.behind(1 << round), shape.output());
    }
}
