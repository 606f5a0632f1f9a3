//! What one call asks for, and the checks that it makes sense.

use std::fmt;

use weftlink_engine::Error;

use super::layout::volume;
use super::{Flaw, Layout, NAME, Placement, Refusal};
use crate::DataType;
use crate::reduce::kernel;

/// A tensor, where it is, and where it is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conversion<'a> {
    /// The whole tensor's.
    pub shape: &'a [usize],
    /// Its elements'.
    pub data_type: DataType,
    /// The source's and the destination's.
    pub layouts: [&'a Layout; 2],
}

impl Conversion<'_> {
    /// For a communicator of this many ranks.
    pub(crate) fn check(&self, ranks: usize) -> Result<(), Refusal> {
        let Self { shape, data_type, layouts } = *self;
        if volume(shape.iter().copied().chain([data_type.size()])).is_none() {
            let cause = format!("a tensor of {shape:?} {data_type} is larger than any memory");
            return Err(Flaw::Shape.because(cause));
        }
        for (layout, which) in layouts.into_iter().zip(["the source", "the destination"]) {
            layout.check(which, shape)?;
            if let Some(&rank) = layout.mesh.ranks.iter().find(|&&rank| rank >= ranks) {
                let error = Error::rank_out_of_range(rank, ranks);
                return Err(Refusal { flaw: Flaw::RankOutOfRange, error });
            }
            let lacks_kernel = |placement: &Placement| match *placement {
                Placement::Partial(op) => kernel(data_type, op).is_none(),
                _ => false,
            };
            if layout.placements.iter().any(lacks_kernel) {
                let cause = format!("{which} layout is partial, which {data_type} cannot be");
                return Err(Flaw::Placement.because(cause));
            }
        }
        Ok(())
    }

    /// Checks it, and does no more.
    ///
    /// # Errors
    /// As for [`Communicator::reshard`](crate::Communicator::reshard) on this many ranks.
    pub fn validate(&self, ranks: usize) -> Result<(), Error> {
        self.check(ranks).map_err(|refusal| refusal.error)
    }
}

impl fmt::Display for Conversion<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { shape, data_type, layouts: [from, to] } = self;
        write!(formatter, "{NAME} of {shape:?} {data_type} from {from} to {to}")
    }
}
