//! Scatter by sending each block straight from the root, for large blocks or varying counts.
//!
//! The root has to send every block anyway, and here none is forwarded or copied twice. No rank
//! needs to know another's count. On mapped memory the ranks all copy their blocks at once.

use super::{exchange_rounds, exchanges};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct ScatterFlat;

impl Algorithm for ScatterFlat {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        exchange_rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        if shape.rank != shape.root {
            if exchanges(shape, round).contains(&shape.behind(shape.root)) {
                steps.receive(shape.root, shape.output());
            }
            return;
        }
        for to in exchanges(shape, round).map(|distance| shape.ahead(distance)) {
            shape.input_block(to).into_iter().for_each(|block| steps.send(to, block));
        }
        if let Some(own) = shape.input_block(shape.rank).filter(|_| round == 0) {
            steps.copy(own, shape.output.like(own));
        }
    }
}
