//! Weftlink's C API. These doc comments become `include/weftlink.h`.

// The types carry their C names, and the header states the rules for pointers once.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod collectives;
mod communicators;
mod described;
/// cbindgen:ignore
mod dpu;
mod experts;
mod faults;
mod job;
mod kv;
mod lock;
mod memory;
mod messages;
mod reductions;
mod requests;
mod reshard;
mod result;
mod rpc;
mod tracing;
mod windows;

pub use collectives::*;
pub use communicators::*;
pub use described::*;
pub use experts::*;
pub use faults::*;
pub use job::*;
pub use kv::*;
pub use lock::*;
pub use memory::*;
pub use messages::*;
pub use reductions::*;
pub use requests::*;
pub use reshard::*;
pub use result::*;
pub use rpc::*;
pub use tracing::*;
pub use windows::*;
