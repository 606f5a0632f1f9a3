//! A server's address, as users write it.

use std::net::{SocketAddr, ToSocketAddrs};

use weftlink_engine::{Error, Result};

/// The sockets that `host:port` names, those of IPv4 first.
pub fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let bad = |cause: &dyn std::fmt::Display| {
        Error::Argument(format!(
            "{address:?} is no server's address: {cause}; give host:port or [IPv6]:port"
        ))
    };
    let found = address.trim().to_socket_addrs();
    let mut sockets = Vec::from_iter(found.map_err(|cause| bad(&cause))?);
    sockets.sort_by_key(|socket| socket.is_ipv6());
    if sockets.is_empty() { Err(bad(&"the name has no address")) } else { Ok(sockets) }
}
