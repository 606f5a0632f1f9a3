//! Finding a server's socket.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use weftlink_engine::{Error, Result};

const DEFAULT_PORT: u16 = 9999;
/// A server that was started together with its job may not be listening yet.
const MAY_BE_STARTING_FOR: Duration = Duration::from_secs(2);
/// Long enough for a lost SYN to be sent twice more.
const CONNECT_WITHIN: Duration = Duration::from_secs(5);

/// Reads `HOST:PORT`, or a host alone, and gives at least one socket.
///
/// # Errors
/// [`Error::Argument`].
pub fn resolve(text: &str) -> Result<Vec<SocketAddr>> {
    let text = text.trim();
    let found = match (text.trim_matches(['[', ']']).parse::<IpAddr>(), text.rsplit_once(':')) {
        (Ok(ip), _) => (ip, DEFAULT_PORT).to_socket_addrs().map(Vec::from_iter),
        (_, Some((host, port))) => {
            format!("{}:{}", host.trim(), port.trim()).to_socket_addrs().map(Vec::from_iter)
        }
        (_, None) => (text, DEFAULT_PORT).to_socket_addrs().map(Vec::from_iter),
    };
    let found =
        found.and_then(|it| if it.is_empty() { Err(ErrorKind::NotFound.into()) } else { Ok(it) });
    found.map_err(|cause| {
        Error::Argument(format!(
            "{text:?} is not an offload server's address: {cause}; give HOST or HOST:PORT"
        ))
    })
}

/// The first of a server's sockets that listens, and this host's address on the way there.
pub(crate) fn reach(server: &str) -> Result<(SocketAddr, IpAddr)> {
    let (sockets, began) = (resolve(server)?, Instant::now());
    let knock = |socket: &SocketAddr| {
        Ok((*socket, TcpStream::connect_timeout(socket, CONNECT_WITHIN)?.local_addr()?.ip()))
    };
    loop {
        let first: std::io::Result<_> = knock(&sockets[0]);
        match sockets[1..].iter().fold(first, |found, socket| found.or_else(|_| knock(socket))) {
            Ok(found) => return Ok(found),
            Err(_) if began.elapsed() < MAY_BE_STARTING_FOR => {
                std::thread::sleep(Duration::from_millis(20))
            }
            Err(cause) => {
                let remedy = "start `weftlink offload serve` there";
                return Err(Error::no_connection(sockets[0], format_args!("{cause}; {remedy}")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_type_them() {
        for (text, socket) in [
            ("127.0.0.1", "127.0.0.1:9999"),
            (" 127.0.0.1 : 80\r\n", "127.0.0.1:80"),
            ("::1", "[::1]:9999"),
            ("[::1]", "[::1]:9999"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(resolve(text).unwrap(), [socket.parse().unwrap()], "{text:?}");
        }
        for text in ["127.0.0.1:", "127.0.0.1:70000", "127.0.0.1:http"] {
            assert!(resolve(text).unwrap_err().to_string().contains(text));
        }
    }
}
