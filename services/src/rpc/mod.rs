//! Remote calls.
//!
//! A call is one message and its reply another, on a connection of the engine's. Each end keeps its
//! state in a hub, under its endpoint's lock, and runs the user's code only outside that lock.

mod client;
pub(crate) mod clock;
mod error;
#[cfg(test)]
mod formats;
mod hub;
mod line;
mod memory;
mod method;
mod server;
pub(crate) mod wire;

pub(crate) use self::client::with_buffers;
pub use self::client::{Call, Client, LendingCall};
pub use self::error::{Error, ErrorKind, Result};
use self::memory::Span;
pub use self::memory::{Foreign, Readable, Writable};
pub use self::method::Method;
pub(crate) use self::method::id_of;
pub(crate) use self::server::{CallKey, Handlers};
pub use self::server::{
    Config, HandlerError, Request, Responder, RunOn, Server, Service, Site, Transfer,
};
