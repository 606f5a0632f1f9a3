//! A Weftlink backend on Unix sockets. It implements only what every backend must: links, a send
//! and a poll. The engine builds the rest on those, one-sided operations included.
//!
//! A link is a `SOCK_SEQPACKET` connection, and a message is one packet: its header, then its
//! payload.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::ErrorKind::{ConnectionReset, WouldBlock};
use std::io::{self, IoSlice, Read};
use std::os::unix::ffi::OsStrExt;

use socket2::{Domain, SockAddr, Socket, Type};
use weftlink::transport::{
    Attributes, Backend, Capabilities, CostLine, Device, Error, ErrorKind, Event, HEADER_BYTES,
    Header, LinkId, Options, Post, Result, SendOptions, Transport,
};

const VERSION: u8 = 1;
const MAX_PAYLOAD: usize = 16 << 10;
/// The length of the name that Linux chooses for a socket.
const NAME_BYTES: usize = 5;

/// The backend, which a job registers.
pub struct Unix;

impl Backend for Unix {
    fn name(&self) -> &str {
        "unix"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        Ok(vec![Device::new("sockets", "Unix sockets, within one host")])
    }

    fn open(&self, _: &Device, _: &Options) -> Result<Box<dyn Transport>> {
        let transport = UnixTransport::open().map_err(|cause| Error::system("listen", cause))?;
        Ok(Box::new(transport))
    }
}

struct Link {
    socket: Socket,
    is_closed: bool,
}

struct UnixTransport {
    attributes: Attributes,
    /// The version, what tells this host and network namespace from others, and the listener's name.
    address: Vec<u8>,
    listener: Socket,
    /// A link's id is its place here.
    links: Vec<Option<Link>>,
    accepted: VecDeque<LinkId>,
    polled_last: usize,
    /// Holds the message that the last poll has lent.
    packet: Vec<u8>,
}

fn new_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::SEQPACKET.nonblocking(), None)
}

fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the peer's socket has closed")
}

impl UnixTransport {
    fn open() -> io::Result<Self> {
        let listener = new_socket()?;
        listener.bind(&SockAddr::unix("")?)?;
        listener.listen(i32::MAX)?;
        let mut address = vec![VERSION];
        address.extend(std::fs::read("/proc/sys/kernel/random/boot_id")?);
        address.extend(std::fs::read_link("/proc/self/ns/net")?.as_os_str().as_bytes());
        address.extend(listener.local_addr()?.as_abstract_namespace().unwrap_or_default());

        let cost = CostLine { fixed_ns: 5_000.0, bytes_per_ns: 2.0 };
        let mut attributes = Attributes::new(MAX_PAYLOAD, cost);
        attributes.capabilities = Capabilities::ORDERED;
        attributes.poll_enters_kernel = true;
        let (links, accepted, packet) =
            (Vec::new(), VecDeque::new(), vec![0; HEADER_BYTES + MAX_PAYLOAD]);
        Ok(Self { attributes, address, listener, links, accepted, polled_last: 0, packet })
    }

    /// The listener's name, if the rest of the address is the same as ours.
    fn name_in<'a>(&self, address: &'a [u8]) -> Option<&'a [u8]> {
        let name = address.strip_prefix(&self.address[..self.address.len() - NAME_BYTES])?;
        (name.len() == NAME_BYTES).then_some(name)
    }

    fn add(&mut self, socket: Socket) -> LinkId {
        let index = self.links.iter().position(Option::is_none).unwrap_or_else(|| {
            self.links.push(None);
            self.links.len() - 1
        });
        self.links[index] = Some(Link { socket, is_closed: false });
        LinkId(index as u32)
    }
}

// SAFETY: it touches only its own memory, checks the length of what a peer sends, and claims only
// the order that these sockets keep.
unsafe impl Transport for UnixTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        &self.address
    }

    fn reaches(&self, address: &[u8]) -> bool {
        self.name_in(address).is_some()
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let invalid = || Error::new(ErrorKind::Invalid, "this is no address of a socket here");
        let name = [&[0], self.name_in(address).ok_or_else(invalid)?].concat();
        let socket = new_socket().map_err(|cause| Error::system("open a socket", cause))?;
        let connected =
            SockAddr::unix(OsStr::from_bytes(&name)).and_then(|listener| socket.connect(&listener));
        connected.map_err(|cause| {
            Error::new(ErrorKind::Unreachable, format_args!("the peer does not listen: {cause}"))
        })?;
        Ok(self.add(socket))
    }

    /// A packet is in its receiver's queue as soon as it has been sent.
    fn is_drained(&mut self, _: LinkId) -> bool {
        true
    }

    fn disconnect(&mut self, link: LinkId) {
        self.links.get_mut(link.0 as usize).map(Option::take);
        self.accepted.retain(|&other| other != link);
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        _: SendOptions,
    ) -> Result<Post> {
        if payload.len() > MAX_PAYLOAD {
            return Err(Error::new(ErrorKind::Invalid, "the payload is above the limit"));
        }
        let link = self.links.get(link.0 as usize).and_then(Option::as_ref);
        let link = link.filter(|link| !link.is_closed).ok_or_else(ended)?;
        let parts = [IoSlice::new(header), IoSlice::new(payload)];
        match link.socket.send_vectored_with_flags(&parts, libc::MSG_NOSIGNAL) {
            Ok(_) => Ok(Post::Done),
            Err(cause) if cause.kind() == WouldBlock => Ok(Post::Busy),
            Err(_) => Err(ended()),
        }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        if let Some(link) = self.accepted.pop_front() {
            return Some(Event::Accepted { link });
        }
        // Each poll starts after the link of the one before, so that none starves another.
        for _ in 0..self.links.len() {
            self.polled_last = (self.polled_last + 1) % self.links.len();
            let id = LinkId(self.polled_last as u32);
            let Some(link) = self.links[self.polled_last].as_mut().filter(|link| !link.is_closed)
            else {
                continue;
            };
            match link.socket.read(&mut self.packet) {
                Ok(len) if len >= HEADER_BYTES => {
                    let (header, payload) = self.packet[..len].split_first_chunk()?;
                    return Some(Event::Message { link: id, header, payload });
                }
                // A reset is reported once, ahead of the packets that are still to be read.
                Err(cause) if matches!(cause.kind(), WouldBlock | ConnectionReset) => {}
                _ => {
                    link.is_closed = true;
                    return Some(Event::Closed { link: id, cause: ended() });
                }
            }
        }
        None
    }

    fn maintain(&mut self) -> bool {
        let known = self.accepted.len();
        while let Ok((socket, _)) = self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)
        {
            let link = self.add(socket);
            self.accepted.push_back(link);
        }
        self.accepted.len() > known
    }
}
