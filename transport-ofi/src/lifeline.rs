//! The TCP connections that begin and end links. They carry a few records, and never data.

use std::io::{self, ErrorKind as IoKind, Read};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::{Timespec, epoll};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use weftlink_transport::fork::Private;
use weftlink_transport::interfaces::TCP_TIMEOUT;
use weftlink_transport::{Error, ErrorKind, Ports, Result};

use crate::wire::{RECORD_BYTES, Record, VERSION};

const LISTENER: u64 = u64::MAX;
const EVENTS_AT_ONCE: usize = 64;

pub(crate) enum Ready {
    Listener,
    /// The lifeline of the link with this index.
    Link(usize),
}

/// Listens for lifelines, and watches them all.
pub(crate) struct Switchboard {
    listener: Private<Socket>,
    epoll: OwnedFd,
    /// How long a peer's kernel may be silent. It answers for a process that is busy.
    patience: Duration,
    pub(crate) address: SocketAddr,
}

fn new_socket(address: SocketAddr) -> io::Result<Socket> {
    Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)
}

impl Switchboard {
    pub(crate) fn open(ip: IpAddr, ports: Ports, patience: Duration) -> Result<Self> {
        let listener = Private::new(Socket::from(ports.listen(ip)?));
        let open = || -> io::Result<Self> {
            let address = listener.local_addr()?.as_socket().ok_or(IoKind::AddrNotAvailable)?;
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            epoll::add(
                &epoll,
                &listener,
                epoll::EventData::new_u64(LISTENER),
                epoll::EventFlags::IN,
            )?;
            Ok(Self { listener, epoll, patience, address })
        };
        open().map_err(|cause| Error::system(format_args!("listen on {ip}"), cause))
    }

    pub(crate) fn dial(&self, peer: SocketAddr, link: usize) -> Result<Lifeline> {
        let socket = new_socket(peer).map_err(|cause| Error::system("open a socket", cause))?;
        match socket.connect(&peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                Err(unreachable(peer, cause))
            }
            _ => self.watch(socket, link).map_err(|cause| Error::system("watch a socket", cause)),
        }
    }

    /// Short of descriptors, the caller stays in the backlog until a later try.
    pub(crate) fn accept(&self, link: usize) -> Option<Lifeline> {
        let (socket, _) = self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC).ok()?;
        self.watch(socket, link).ok()
    }

    fn watch(&self, socket: Socket, link: usize) -> io::Result<Lifeline> {
        socket.set_tcp_nodelay(true)?;
        let pause = (self.patience / 4).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(pause).with_interval(pause))?;
        socket.set_tcp_user_timeout(Some(self.patience))?;
        // Edge-triggered, so that it says only once that a dial has got through.
        let interest = epoll::EventFlags::IN | epoll::EventFlags::OUT | epoll::EventFlags::ET;
        epoll::add(&self.epoll, &socket, epoll::EventData::new_u64(link as u64), interest)?;
        Ok(Lifeline { socket: Private::new(socket), partial: Vec::new() })
    }

    /// What may have changed. A lifeline must then be read until it has no more.
    pub(crate) fn ready(&self) -> impl Iterator<Item = Ready> + use<> {
        let none =
            epoll::Event { flags: epoll::EventFlags::empty(), data: epoll::EventData::new_u64(0) };
        let mut events = [none; EVENTS_AT_ONCE];
        let count = epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).unwrap_or(0);
        events.into_iter().take(count).map(|event| match { event.data }.u64() {
            LISTENER => Ready::Listener,
            link => Ready::Link(link as usize),
        })
    }
}

pub(crate) fn unreachable(peer: SocketAddr, cause: impl std::fmt::Display) -> Error {
    let cause = format_args!(
        "cannot link to {peer}: {cause}; the peer has ended, or a firewall blocks TCP to it"
    );
    Error::new(ErrorKind::Unreachable, cause)
}

pub(crate) struct Lifeline {
    socket: Private<Socket>,
    partial: Vec<u8>,
}

impl Lifeline {
    /// Whether the dial has got through.
    pub(crate) fn is_connected(&self) -> bool {
        self.socket.peer_addr().is_ok()
    }

    /// Each end says two records in all, for which a socket always has room. If this fails, the
    /// next `hear` does too.
    pub(crate) fn say(&self, record: &Record) {
        let sent = self.socket.send_with_flags(&record.encode(), libc::MSG_NOSIGNAL);
        if sent.ok() != Some(RECORD_BYTES) {
            self.hang_up();
        }
    }

    /// Unlike closing, this also works while a forked child has the socket.
    pub(crate) fn hang_up(&self) {
        // It fails only if the connection is gone already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// The next whole record. The end of the connection is an error.
    pub(crate) fn hear(&mut self) -> Result<Option<Record>> {
        while self.partial.len() < RECORD_BYTES {
            let mut bytes = [0; RECORD_BYTES];
            match (&*self.socket).read(&mut bytes[self.partial.len()..]) {
                Ok(0) => return Err(Error::new(ErrorKind::Closed, "the peer's process has ended")),
                Ok(len) => self.partial.extend(&bytes[..len]),
                Err(cause) if cause.kind() == IoKind::WouldBlock => return Ok(None),
                Err(cause) if cause.kind() == IoKind::TimedOut => {
                    let cause = format_args!(
                        "the peer's host does not answer: it or the network has failed; \
                         if that is only congested, raise {TCP_TIMEOUT}"
                    );
                    return Err(Error::new(ErrorKind::Closed, cause));
                }
                Err(cause) => {
                    let cause = format_args!("the peer's process or host is gone: {cause}");
                    return Err(Error::new(ErrorKind::Closed, cause));
                }
            }
        }
        Record::decode(&std::mem::take(&mut self.partial)).map(Some).ok_or_else(|| {
            let cause = format_args!(
                "the peer does not speak version {VERSION} of the ofi backend; \
                 run the same release of Weftlink at both ends"
            );
            Error::new(ErrorKind::Protocol, cause)
        })
    }
}
