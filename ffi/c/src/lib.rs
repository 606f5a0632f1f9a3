//! Weftlink's C API. These doc comments become `include/weftlink.h`.

// The types carry their C names, and the header states the rules for pointers once.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod collectives;
mod job;
mod messages;
mod result;
mod tracing;

pub use collectives::*;
pub use job::*;
pub use messages::*;
pub use result::*;
pub use tracing::*;
