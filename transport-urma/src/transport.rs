//! The [`Transport`] trait over one device.

use std::os::fd::BorrowedFd;

use weftlink_transport::{
    Access, Atomic, Attributes, Capabilities, CostLine, Error, ErrorKind, Event, Header, Key,
    LinkId, Local, Memory, MemoryKind, Post, RegionId, Remote, RemoteId, Result, SendOptions,
    Token, Transport,
};

use crate::links::{Links, Operation};
use crate::wire;

// Estimates, never measured on a device. A message pays for being copied, and a transfer for
// registering its buffers. The lines cross at about 1 MiB.
const MESSAGE_COST: CostLine = CostLine { fixed_ns: 1_400.0, bytes_per_ns: 10.0 };
const TRANSFER_COST: CostLine = CostLine { fixed_ns: 60_000.0, bytes_per_ns: 25.0 };

pub(crate) struct UrmaTransport {
    links: Links,
    attributes: Attributes,
    /// What it offers on host memory.
    offered: Access,
}

impl UrmaTransport {
    pub(crate) fn new(links: Links) -> Self {
        let profile = &links.context().profile;
        let mut attributes = Attributes::new(profile.scheme.max_payload(), MESSAGE_COST);
        attributes.capabilities =
            Capabilities::ORDERED | Capabilities::REVOKE | Capabilities::ABORT;
        (attributes.max_transfer, attributes.one_sided_cost) =
            (profile.max_transfer, TRANSFER_COST);
        attributes.needs_local_region = true;
        let offered = if profile.has_atomics { Access::all() } else { !Access::ATOMIC };
        Self { links, attributes, offered }
    }

    /// # Safety
    /// As for the trait's method for this operation.
    unsafe fn transfer(
        &mut self,
        operation: (Operation, Option<u32>),
        local: Local,
        (remote, offset): (RemoteId, usize),
        token: Token,
    ) -> Result<Post> {
        let is_atomic = matches!(operation.0, Operation::Atomic(_));
        let lengths = if is_atomic { 8..=8 } else { 0..=self.attributes.max_transfer };
        if !lengths.contains(&local.len) {
            let cause = format_args!("a buffer of {} bytes is not within {lengths:?}", local.len);
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        // SAFETY: the caller's promise.
        unsafe { self.links.transfer(operation, local, (remote, offset as u64), token) }
    }
}

// SAFETY: a peer's device reaches only pages that lie wholly in a region, through a segment that is
// unregistered when the region or the link ends, and the CPU checks every other access. As
// `Access` permits, the device also lets a writer read, and a user of atomics do both. A caller's
// buffer is only ever given to its link's own jetty, and `disconnect` and dropping return only
// after the device has flushed or deleted that. Frames are checked before use, and their
// numbers give the order, which the fabric need not keep.
unsafe impl Transport for UrmaTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        bytemuck::bytes_of(&self.links.address)
    }

    fn reaches(&self, address: &[u8]) -> bool {
        wire::decode("address", address).is_ok_and(|to| self.links.address.obstacle(&to).is_none())
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.links.connect(wire::decode("address", address)?)
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.links.is_drained(link)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.links.disconnect(link);
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        _: SendOptions,
    ) -> Result<Post> {
        let (len, most) = (payload.len(), self.attributes.max_payload);
        if len > most {
            return Err(Error::new(ErrorKind::Invalid, format_args!("{len} bytes exceed {most}")));
        }
        // SAFETY: the length has been checked.
        unsafe { self.links.send(link, header, payload) }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.links.poll()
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
        let is_host = matches!(kind, MemoryKind::Host | MemoryKind::Shared { .. });
        if is_host { self.offered } else { Access::empty() }
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        if self.remote_access(&memory.kind).is_empty() || !self.offered.contains(access) {
            let cause = format_args!("URMA registers only host memory, for {:?}", self.offered);
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        self.links.register(memory, access)
    }

    fn deregister(&mut self, region: RegionId) {
        self.links.regions.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        // SAFETY: whoever registered the region has promised.
        unsafe { self.links.export(region, link) }
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.links.import(link, key, self.offered)
    }

    fn release(&mut self, remote: RemoteId) {
        self.links.regions.release(remote);
    }

    unsafe fn read(
        &mut self,
        into: Local,
        from: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer((Operation::Read, None), into, (from, offset), token) }
    }

    unsafe fn write(
        &mut self,
        from: Local,
        into: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer((Operation::Write, notify), from, (into, offset), token) }
    }

    unsafe fn atomic(
        &mut self,
        result: Local,
        target: RemoteId,
        offset: usize,
        atomic: Atomic,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer((Operation::Atomic(atomic), None), result, (target, offset), token) }
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        self.links.flush(link, token)
    }
}
