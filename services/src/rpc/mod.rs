//! Remote calls.
//!
//! A call is one message and its reply another, on a connection of the engine's. Each end keeps its
//! state in a hub, under its endpoint's lock, and runs the user's code only outside that lock.

mod client;
pub(crate) mod clock;
mod error;
mod hub;
mod line;
mod memory;
mod method;
mod server;
pub(crate) mod wire;

pub(crate) use self::client::with_buffers;
pub use self::client::{Call, Client, LendingCall};
pub use self::error::{Error, ErrorKind, Result};
pub use self::memory::{Readable, Span, Writable};
pub use self::method::Method;
pub(crate) use self::method::id_of;
pub(crate) use self::server::{CallKey, Handlers};
pub use self::server::{
    Config, HandlerError, Request, Responder, RunOn, Server, Service, Site, Transfer,
};

/// The sockets that `host:port` names, those of IPv4 first.
#[doc(hidden)]
pub fn resolve(address: &str) -> weftlink_engine::Result<Vec<std::net::SocketAddr>> {
    let bad = |cause: &dyn std::fmt::Display| {
        weftlink_engine::Error::Argument(format!(
            "{address:?} is no server's address: {cause}; give host:port or [IPv6]:port"
        ))
    };
    let found = std::net::ToSocketAddrs::to_socket_addrs(address.trim());
    let mut sockets = Vec::from_iter(found.map_err(|cause| bad(&cause))?);
    sockets.sort_by_key(|socket| socket.is_ipv6());
    if sockets.is_empty() { Err(bad(&"the name has no address")) } else { Ok(sockets) }
}
