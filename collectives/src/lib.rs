//! Weftlink's collectives: plans, their executor, the reduction kernels, and the communicator.

mod algorithms;
mod call;
mod choice;
mod communicator;
mod executor;
mod mismatch;
mod plan;
mod reduce;

pub use call::{Call, Collective};
pub use choice::Fabric;
pub use communicator::Communicator;
pub use reduce::{DataType, Element, Op};
