//! Listening at the root's address, and connecting to it.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use crate::Error;
use crate::connection::Connection;

/// The distinct addresses of `host:port`, in the resolver's order of preference.
pub(crate) fn resolve(root: &str) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for address in root.to_socket_addrs()? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Listens at each of `root`'s addresses that is this host's, since a rank may pick any.
pub(crate) fn listen(root: &str, addresses: &[SocketAddr]) -> Result<Vec<Socket>, Error> {
    let mut listeners = Vec::new();
    let mut last_cause = io::Error::from(ErrorKind::AddrNotAvailable);
    for &address in addresses {
        match listen_at(address) {
            Ok(listener) => listeners.push(listener),
            Err(cause) => match Errno::from_io_error(&cause) {
                Some(Errno::ADDRINUSE) => return Err(Error::PortInUse { root: root.to_owned() }),
                Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => last_cause = cause,
                _ => return Err(Error::system(format_args!("listen at {root}"), cause)),
            },
        }
    }
    if listeners.is_empty() {
        return Err(Error::Listen { root: root.to_owned(), cause: last_cause.to_string() });
    }
    Ok(listeners)
}

fn listen_at(address: SocketAddr) -> io::Result<Socket> {
    let listener = open(address)?;
    listener.set_nonblocking(true)?;
    listener.bind(&address.into())?;
    // The kernel lowers this to its limit.
    listener.listen(i32::MAX)?;
    Ok(listener)
}

pub(crate) fn connect(address: SocketAddr, timeout: Duration) -> io::Result<Connection> {
    connect_from(open(address)?, address, timeout)
}

fn connect_from(socket: Socket, address: SocketAddr, timeout: Duration) -> io::Result<Connection> {
    socket.connect_timeout(&address.into(), timeout)?;
    // While nothing listens, the kernel may pick the root's port as our own, and join us to it.
    if socket.local_addr()? == socket.peer_addr()? {
        socket.set_linger(Some(Duration::ZERO))?;
        return Err(Errno::CONNREFUSED.into());
    }
    Connection::new(socket)
}

/// Reuse lets the root bind a port that a launcher reserves, that the last job has just used, or
/// that a rank has connected to itself.
pub(crate) fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{PATIENCE, reserve};

    #[test]
    fn a_connection_to_itself_is_refused() {
        let (socket, address) = reserve("127.0.0.1:0");
        let error = connect_from(socket, address, PATIENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
    }

    #[test]
    fn the_root_listens_at_every_address_that_it_can() {
        let (_first, first) = reserve("127.0.0.1:0");
        let (_second, second) = reserve("127.0.0.2:0");
        // A link-local address with no interface can never be bound.
        let unusable = "[fe80::1]:1".parse().unwrap();
        let _listeners = listen("node:1", &[unusable, first, second]).unwrap();
        connect(first, PATIENCE).unwrap();
        connect(second, PATIENCE).unwrap();
        let message = listen("node:1", &[unusable]).unwrap_err().to_string();
        assert!(message.contains("node:1") && message.contains("own host"), "{message}");
    }
}
