//! An allocator whose memory the other processes of a host can map.

mod allocation;
mod buffer;

pub use allocation::{Allocation, kind_of};
pub use buffer::SharedBuffer;
