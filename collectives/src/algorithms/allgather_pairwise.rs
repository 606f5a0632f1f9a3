//! Allgather by sending each block straight to every rank, for few ranks or mapped memory.
//!
//! In step k each rank sends its block to the rank k ahead, and gets that of the rank k behind.
//! Nothing is forwarded, so no step waits for another, and a few run at once.

use super::{exchange_rounds, exchanges};
use crate::plan::{Algorithm, Shape, Steps};

pub(super) struct AllgatherPairwise;

impl Algorithm for AllgatherPairwise {
    fn rounds(&self, shape: &Shape<'_>) -> usize {
        exchange_rounds(shape)
    }

    fn round(&self, shape: &Shape<'_>, round: usize, steps: &mut dyn Steps) {
        let own = shape.output_block(shape.rank);
        for distance in exchanges(shape, round) {
            if let Some(own) = own {
                steps.send(shape.ahead(distance), shape.input.like(own));
            }
            if let Some(block) = shape.output_block(shape.behind(distance)) {
                steps.receive(shape.behind(distance), block);
            }
        }
        if let Some(own) = own.filter(|_| round == 0) {
            steps.copy(shape.input.like(own), own);
        }
    }
}
