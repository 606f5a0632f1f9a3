//! Where a tensor lies, for [`Communicator::reshard`](crate::Communicator::reshard).
//!
//! ```
//! # use weftlink_collectives::{Op, reshard::{Layout, Mesh, Placement}};
//! let mesh = Mesh::new([2, 2], 0..4);
//! let layout = Layout::new(&mesh, [Placement::Split(0), Placement::Partial(Op::Sum)]);
//! assert_eq!(layout.shard(&[5, 8], 2)?, Some(vec![3..5, 0..8]));
//! assert_eq!(layout.shard_len(&[5, 8], 4)?, 0);
//! # Ok::<(), weftlink_engine::Error>(())
//! ```

mod cache;
mod conversion;
mod job;
mod layout;
mod plan;
mod planner;
mod price;
mod side;
mod stamp;
mod walk;

pub(crate) use self::cache::{Cache, Known};
#[doc(hidden)]
pub use self::conversion::Conversion;
pub use self::layout::{Layout, Mesh, Placement};
#[cfg(test)]
pub(crate) use self::plan::Plan;
pub(crate) use self::plan::{Direction, Work};
pub(crate) use self::planner::{Grain, Planner};
#[doc(hidden)]
pub use self::price::{Estimate, Load};
pub(crate) use self::stamp::{Flaw, NAME, Refusal, Stamp};
pub(crate) use self::walk::Rows;
