//! Where a tensor lies, and the plans that convert it from one layout to another.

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
pub use self::conversion::Conversion;
pub use self::layout::{Layout, Mesh, Placement};
#[cfg(test)]
pub(crate) use self::plan::Plan;
pub(crate) use self::plan::{Direction, Work};
pub(crate) use self::planner::{Grain, Planner};
pub use self::price::{Estimate, Load};
pub(crate) use self::stamp::{Flaw, NAME, Refusal, Stamp};
pub(crate) use self::walk::Rows;
