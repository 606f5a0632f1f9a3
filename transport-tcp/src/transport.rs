//! The [`Transport`] trait over TCP.

use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use weftlink_transport::{
    Access, Attributes, Capabilities, CostLine, Error, ErrorKind, Event, Header, Key, LinkId,
    Local, Memory, MemoryKind, Ports, Post, RegionId, Remote, RemoteId, Result, SendOptions, Token,
    Transport,
};

use crate::address::Address;
use crate::links::Links;
use crate::regions::{Import, Imports, Regions};
use crate::silence::Silence;
use crate::socket::{self, Span};
use crate::wire::{MAX_PAYLOAD, Role};

// Both were measured on loopback. Messages pay for a copy out of the inbox.
const MESSAGE_COST: CostLine = CostLine { fixed_ns: 4_400.0, bytes_per_ns: 6.5 };
const WRITE_COST: CostLine = CostLine { fixed_ns: 4_700.0, bytes_per_ns: 7.3 };

pub(crate) struct TcpTransport {
    attributes: Attributes,
    address: Address,
    encoded_address: Vec<u8>,
    links: Links,
    regions: Regions,
    imports: Imports,
}

impl TcpTransport {
    pub(crate) fn open(
        ip: IpAddr,
        ports: Ports,
        megabits: Option<u32>,
        silence: Silence,
    ) -> Result<Self> {
        let wire_bytes_per_ns = megabits.map_or(f64::MAX, |speed| f64::from(speed) / 8000.0);
        // Both lines are slowed alike, for a write saves the same copy on any wire.
        let slowed = |cost: CostLine| CostLine {
            bytes_per_ns: cost.bytes_per_ns
                * (wire_bytes_per_ns / WRITE_COST.bytes_per_ns).min(1.0),
            ..cost
        };
        let (listener, bound) = socket::listen(ip, ports)?;
        let address = Address::new(bound)?;
        let mut attributes = Attributes::new(MAX_PAYLOAD, slowed(MESSAGE_COST));
        attributes.capabilities =
            Capabilities::ORDERED | Capabilities::REVOKE | Capabilities::ABORT;
        attributes.poll_enters_kernel = true;
        attributes.one_sided_cost = slowed(WRITE_COST);
        Ok(Self {
            attributes,
            address,
            encoded_address: address.encode(),
            links: Links::new(listener, address.instance, silence)?,
            regions: Regions::new(),
            imports: Imports::new(),
        })
    }
}

// SAFETY: its pointers are to regions and local buffers, whose contracts name no thread.
unsafe impl Send for TcpTransport {}

// SAFETY: the kernel copies only during this type's own calls. Each copy into a region follows a
// check of its key, bounds and registration, and a link's buffers are forgotten when it ends.
unsafe impl Transport for TcpTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        &self.encoded_address
    }

    fn reaches(&self, address: &[u8]) -> bool {
        Address::decode(address).is_ok_and(|peer| self.address.reaches(&peer))
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let peer = Address::decode(address)?;
        if !self.address.reaches(&peer) {
            let cause = format_args!(
                "{} is on another host, and cannot be reached from {}; \
                 give both hosts addresses on a network that they share",
                peer.socket,
                self.address.socket.ip()
            );
            return Err(Error::new(ErrorKind::Unreachable, cause));
        }
        Ok(self.links.add(socket::dial(peer.socket)?, peer.socket, Role::Caller, peer.instance))
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.links.with(link, |link, events| Ok(link.is_drained(events))).unwrap_or(true)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.links.disconnect(link);
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        if payload.len() > MAX_PAYLOAD {
            let cause = format_args!("a payload of {} bytes exceeds {MAX_PAYLOAD}", payload.len());
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        self.links.with(link, |link, events| link.send(header, payload, options, events))
    }

    fn send_several(&mut self, link: LinkId, messages: &[(Header, &[u8])]) -> Option<usize> {
        if messages.iter().any(|(_, payload)| payload.len() > MAX_PAYLOAD) {
            return None;
        }
        self.links.with(link, |link, events| link.send_several(messages, events)).ok()
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.links.poll(&self.regions)
    }

    fn maintain(&mut self) -> bool {
        self.links.maintain()
    }

    fn wait_handle(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.wait_handle())
    }

    fn arm(&mut self) -> bool {
        self.links.arm()
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        match kind {
            MemoryKind::Host | MemoryKind::Shared { .. } => Access::WRITE,
            _ => Access::empty(),
        }
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        let offered = self.remote_access(&memory.kind);
        if offered.is_empty() || !offered.contains(access) {
            let cause = "TCP registers only host memory, and only for writes";
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        self.regions.register(Span { address: memory.address, len: memory.len }, access)
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.regions.export(region, self.links.get(link)?.serial)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let import = Import::decode(key, link, self.links.get(link)?.serial)?;
        let id = self.imports.insert(import)?;
        Ok(Remote { id, len: import.len, access: import.access, mapped: None })
    }

    fn release(&mut self, remote: RemoteId) {
        self.imports.remove(remote);
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let import = self.imports.get(remote)?;
        if !self.links.get(import.link).is_ok_and(|link| link.serial == import.link_serial) {
            return Err(Error::new(ErrorKind::Closed, "the link to the region's owner has ended"));
        }
        let write = import.write(offset, local.len, notify)?;
        let source = Span { address: local.address, len: local.len };
        // SAFETY: the caller keeps `local` valid until the post has ended or its link is aborted.
        self.links
            .with(import.link, |link, events| unsafe { link.write(write, source, token, events) })
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        self.links.with(link, |link, events| link.flush(token, events))
    }
}
