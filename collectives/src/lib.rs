//! Weftlink's collectives: plans, their executor, verifier and simulator, the reduction kernels,
//! and the communicator.

mod algorithms;
mod blocks;
mod buffers;
mod call;
mod choice;
mod collective;
mod communicator;
mod executor;
#[cfg(test)]
mod formats;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzz;
mod group;
mod hosts;
mod plan;
mod reduce;
pub mod reshard;
mod simulator;
mod tuning;
#[cfg(any(test, fuzzing))]
mod verifier;

pub use blocks::Blocks;
pub use buffers::{Buffers, OwnedBuffers};
pub use call::{Call, Kind, Reduction, hash};
pub use choice::{Candidate, Chooser, Question};
pub use collective::Collective;
pub use communicator::{Agreement, Communicator, Persistent, Planned, ScopedCollective, Untyped};
#[doc(hidden)]
pub use executor::{Delegate, Delegated, Order};
pub use hosts::Hosts;
pub use reduce::{DataType, Element, Locatable, Located, Op, Operation, UserKernel, UserOp};
pub use simulator::{Cluster, ClusterError, Link};
pub use tuning::Tuning;
