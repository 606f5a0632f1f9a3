//! Gather by sending each block straight to the root, for large blocks or varying counts.
//!
//! The root has to take in every block anyway, and here none is forwarded or copied twice. No rank
//! needs to know another's count. The root takes a few at a time, so that it is not flooded.

use super::{exchange_rounds, exchanges};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct GatherFlat;

impl Algorithm for GatherFlat {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        exchange_rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        if shape.rank != shape.root {
            if exchanges(shape, round).contains(&shape.behind(shape.root)) {
                steps.send(shape.root, shape.input());
            }
            return;
        }
        for from in exchanges(shape, round).map(|distance| shape.ahead(distance)) {
            shape.output_block(from).into_iter().for_each(|block| steps.receive(from, block));
        }
        if let Some(own) = shape.output_block(shape.rank).filter(|_| round == 0) {
            steps.copy(shape.input.like(own), own);
        }
    }
}
