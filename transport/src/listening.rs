//! What all listeners have in common: their ports, and their room for strangers.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::ops::RangeInclusive;

use rustix::process::{Resource, getrlimit};
use socket2::{Domain, Socket, Type};

use crate::settings::{SettingError, Settings};
use crate::{Error, ErrorKind, Result};

const PORTS: &str = "WEFTLINK_PORTS";

/// The most callers that a transport accepts before the engine has had a chance to turn some away.
#[doc(hidden)]
pub const ACCEPTS_AT_ONCE: usize = 32;

/// How many callers that have proved nothing a listener keeps. The rest of the process's
/// descriptors stay free for the job.
#[doc(hidden)]
pub fn max_strangers() -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).clamp(16, 256) as usize
}

/// The ports that may be listened on: `WEFTLINK_PORTS`. By default the kernel chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    bounds: Option<(u16, u16)>,
    /// That of `WEFTLINK_ROOT`, which a later job of the same processes needs again.
    root: Option<u16>,
}

impl Ports {
    /// Reads the setting.
    ///
    /// # Errors
    /// If it is malformed.
    #[doc(hidden)]
    pub fn read(settings: &Settings) -> Result<Self, SettingError> {
        let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0);
        let bounds = settings.parse(PORTS, "a range of ports, such as 20000-20999", |text| {
            let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
            port(first).zip(port(last)).filter(|(first, last)| first <= last)
        })?;
        let root = settings.text("WEFTLINK_ROOT").ok().flatten();
        Ok(Self { bounds, root: root.and_then(|root| port(root.rsplit_once(':')?.1)) })
    }

    /// The range, if one is set.
    pub fn range(self) -> Option<RangeInclusive<u16>> {
        self.bounds.map(|(first, last)| first..=last)
    }

    /// Calls `take` with one port after another, until it finds one that is not in use. With no
    /// range, that port is 0.
    ///
    /// # Errors
    /// [`Invalid`](ErrorKind::Invalid) if all are in use, or else the system's refusal.
    pub fn find<T>(self, ip: IpAddr, take: impl Fn(SocketAddr) -> io::Result<T>) -> Result<T> {
        let refused = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrNotAvailable | io::ErrorKind::InvalidInput => {
                let remedy = "choose an address of this host that `weftlink info` lists";
                let cause = format_args!("cannot listen on {ip}: {cause}; {remedy}");
                Error::new(ErrorKind::Unavailable, cause)
            }
            _ => Error::system(format_args!("listen on {ip}"), cause),
        };
        let Some((first, last)) = self.bounds else {
            return take(SocketAddr::new(ip, 0)).map_err(refused);
        };
        // Processes start at different places, and go round twice: two that take the same port at
        // the same moment may both be refused.
        let start = usize::from(RandomState::new().hash_one(()) as u16) % (first..=last).len();
        let ports = (first..=last).cycle().skip(start).take(2 * (first..=last).len());
        for port in ports.filter(|&port| Some(port) != self.root) {
            match take(SocketAddr::new(ip, port)) {
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
                taken => return taken.map_err(refused),
            }
        }
        let cause = format_args!(
            "cannot listen on {ip}: all of {PORTS}, {first}-{last}, is in use; allow a port for \
             each rank on this host and each of its devices, and one for rank 0's meeting"
        );
        Err(Error::new(ErrorKind::Invalid, cause))
    }

    /// Listens for TCP on one of these ports. The listener never blocks.
    ///
    /// # Errors
    /// As for [`find`](Self::find).
    pub fn listen(self, ip: IpAddr) -> Result<TcpListener> {
        self.find(ip, listen_at)
    }
}

/// Listens for TCP, without ever blocking. The unspecified IPv6 address includes IPv4's.
#[doc(hidden)]
pub fn listen_at(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // A given port may be reserved by a launcher, or be held by the last job's closed connections.
    socket.set_reuse_address(address.port() != 0)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    // The kernel lowers the backlog to its own limit.
    socket.listen(i32::MAX)?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn read(ports: &str, root: &str) -> Result<Ports, SettingError> {
        let mut settings = Settings::default();
        settings.set(PORTS, ports);
        settings.set("WEFTLINK_ROOT", root);
        Ports::read(&settings)
    }

    #[test]
    fn ranges_are_read_as_people_type_them() {
        for text in ["20000-20999", " 20000 - 20999\r\n", "20000:20999"] {
            assert_eq!(read(text, "").unwrap().range(), Some(20000..=20999));
        }
        assert_eq!(read("65535", "").unwrap().range(), Some(65535..=65535));
        assert_eq!(read("", "").unwrap().range(), None);
        for text in ["0-9", "9-8", "1-65536", "1-", "-1", "1,2", "1-2-3", "any"] {
            assert!(read(text, "").unwrap_err().to_string().contains("range of ports"), "{text}");
        }
    }

    #[test]
    fn every_port_but_the_roots_is_tried_before_the_range_is_blamed() {
        let ports = read("65530-65535", "node:65533").unwrap();
        for free in 65529..=65535 {
            let found = ports.find(Ipv4Addr::LOCALHOST.into(), |address| {
                Some(address.port())
                    .filter(|&port| port == free)
                    .ok_or(io::ErrorKind::AddrInUse.into())
            });
            match free {
                65529 | 65533 => assert!(found.unwrap_err().to_string().contains(PORTS)),
                _ => assert_eq!(found, Ok(free)),
            }
        }
    }
}
