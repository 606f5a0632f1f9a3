//! Listening at the root's address, and connecting to it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};

use rustix::io::Errno;
use socket2::{Domain, Socket, Type};
use weftlink_transport::listen_at;

use crate::Error;
use crate::connection::Connection;

/// The distinct addresses of `host:port`, in the resolver's order of preference.
pub(crate) fn resolve(root: impl ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    let mut addresses = Vec::new();
    for address in root.to_socket_addrs()? {
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(addresses)
}

/// Whether `root` is a host's name that resolves only to loopback, as its own does on Debian.
/// Other hosts know that name by another address.
pub(crate) fn is_hidden_by_loopback(root: &str, addresses: &[SocketAddr]) -> bool {
    let host = root.rsplit_once(':').map_or(root, |(host, _)| host).to_lowercase();
    let means_loopback = root.parse::<SocketAddr>().is_ok()
        || host.split(['.', '-']).any(|part| part.starts_with("localhost") || part == "loopback");
    !means_loopback && addresses.iter().all(|address| address.ip().is_loopback())
}

/// The address that stands for all of this host's.
pub(crate) fn everywhere() -> IpAddr {
    match Socket::new(Domain::IPV6, Type::STREAM, None) {
        Ok(_) => Ipv6Addr::UNSPECIFIED.into(),
        Err(_) => Ipv4Addr::UNSPECIFIED.into(),
    }
}

/// Listens wherever a rank may come that calls `root`.
pub(crate) fn listen_as(root: &str) -> Result<Vec<TcpListener>, Error> {
    let unknown = |cause: io::Error| Error::Listen { root: root.into(), cause: cause.to_string() };
    match &resolve(root).map_err(unknown)?[..] {
        addresses @ [first, ..] if is_hidden_by_loopback(root, addresses) => {
            listen(root, &[SocketAddr::new(everywhere(), first.port())])
        }
        addresses => listen(root, addresses),
    }
}

/// Listens at each of the addresses that is this host's.
fn listen(root: &str, addresses: &[SocketAddr]) -> Result<Vec<TcpListener>, Error> {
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

/// Starts to connect. The connection becomes writable when that has ended.
pub(crate) fn dial(address: SocketAddr) -> io::Result<Connection> {
    dial_from(open(address)?, address)
}

fn dial_from(socket: Socket, address: SocketAddr) -> io::Result<Connection> {
    socket.set_nonblocking(true)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Connection::new(socket),
        Err(cause) => Err(cause.into()),
    }
}

/// Reuse lets the root bind a port that a rank has connected to itself.
pub(crate) fn open(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::net::TcpStream;

    use super::*;
    use crate::deadline::Deadline;
    use crate::tests::{PATIENCE, reserve};

    #[test]
    fn a_connection_to_itself_is_refused() {
        let (socket, address) = reserve("127.0.0.1:0");
        let connection = dial_from(socket, address).unwrap();
        Deadline::after(PATIENCE).wait([connection.writable()]).unwrap();
        assert_eq!(connection.check_dial().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }

    #[test]
    fn the_root_listens_at_every_address_that_it_can() {
        let (_first, first) = reserve("127.0.0.1:0");
        let (_second, second) = reserve("127.0.0.2:0");
        // A link-local address with no interface can never be bound.
        let unusable = "[fe80::1]:1".parse().unwrap();
        let _listeners = listen("node:1", &[unusable, first, second]).unwrap();
        TcpStream::connect(first).unwrap();
        TcpStream::connect(second).unwrap();
        let message = listen("node:1", &[unusable]).unwrap_err().to_string();
        assert!(message.contains("node:1") && message.contains("own host"), "{message}");
    }

    #[test]
    fn only_a_hosts_own_name_opens_the_root_to_other_hosts() {
        let [loopback, public] = ["127.0.1.1:1", "10.0.0.1:1"].map(|it| it.parse().unwrap());
        assert!(is_hidden_by_loopback("node0:1", &[loopback]));
        assert!(!is_hidden_by_loopback("node0:1", &[loopback, public]));
        for root in ["127.0.1.1:1", "[::1]:1", "LocalHost:1", "ip6-localhost:1", "a.localhost:1"] {
            assert!(!is_hidden_by_loopback(root, &[loopback]), "{root}");
        }
    }
}
