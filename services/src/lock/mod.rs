//! Named locks with leases and fencing tokens, and shared 64-bit objects.
//!
//! A server is one polling thread of the RPC layer, which owns its table and so takes no lock. A
//! request that has to wait is a call that is answered later.

mod client;
mod error;
mod options;
mod server;
pub(crate) mod wire;

pub use self::client::{Acquiring, Client, Lease, Object};
pub use self::error::{Error, Result};
pub use self::options::Options;
pub use self::server::{Config, Server};
