//! An allocator whose memory the other processes of a host can map, and a cache of registrations.

mod allocation;
mod buffer;
mod cache;
mod watch;

pub use allocation::{Allocation, kind_of};
pub use buffer::SharedBuffer;
pub use cache::{PinningLimits, RegistrationCache};
