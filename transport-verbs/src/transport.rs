//! The [`Transport`] trait over one port.

use std::os::fd::BorrowedFd;

use weftlink_transport::{
    Access, Atomic, Attributes, Capabilities, CostLine, Error, ErrorKind, Event, Header, Key,
    LinkId, Local, Memory, MemoryKind, Post, RegionId, Remote, RemoteId, Result, SendOptions,
    Token, Transport,
};

use crate::config::Config;
use crate::ibv::{Domain, Registration, sys};
use crate::links::{Links, Operation, Transfer};
use crate::port::Port;
use crate::regions::Regions;
use crate::windows::Windows;
use crate::wire::{self, Address, MAX_PAYLOAD};

// Estimates, not yet measured on an adapter. Beyond the wire, a message pays for being copied.
const MESSAGE_OVERHEAD: CostLine = CostLine { fixed_ns: 1_500.0, bytes_per_ns: 10.0 };
/// A transfer pays for a window, and for the buffers that miss the cache. It wins from 100 KiB.
const WINDOW_OVERHEAD: CostLine = CostLine { fixed_ns: 10_000.0, bytes_per_ns: 60.0 };
/// Without windows, one end registers every time. It wins from 500 KiB.
const REGISTERING_OVERHEAD: CostLine = CostLine { fixed_ns: 40_000.0, bytes_per_ns: 40.0 };
/// What a port that does not give its speed is taken to have.
const SLOWEST_MEGABITS: u32 = 1_000;

pub(crate) struct VerbsTransport {
    /// Declared before the regions, so that the queue pairs go first.
    links: Links,
    regions: Regions,
    attributes: Attributes,
    /// What it offers on host memory.
    access: Access,
    takes_dma_bufs: bool,
    /// A peer-memory module serves only devices that do their own DMA.
    takes_peer_memory: bool,
}

impl VerbsTransport {
    /// The port's context must not serve another transport, which would take its events.
    pub(crate) fn open(port: Port, config: &Config, ports: usize) -> Result<Self> {
        let route = port.route()?;
        let wire_bytes_per_ns = f64::from(port.megabits.max(SLOWEST_MEGABITS)) / 8000.0;
        let with_wire = |overhead: CostLine| CostLine {
            bytes_per_ns: (overhead.bytes_per_ns.recip() + wire_bytes_per_ns.recip()).recip(),
            ..overhead
        };
        let mut attributes = Attributes::new(MAX_PAYLOAD, with_wire(MESSAGE_OVERHEAD));
        attributes.capabilities =
            Capabilities::ORDERED | Capabilities::REVOKE | Capabilities::ABORT;
        attributes.max_transfer = route.max_message.min(1 << 30);
        attributes.needs_local_region = true;

        let mut access = Access::all();
        access.set(Access::ATOMIC, route.context.limits.atomic_cap != sys::IBV_ATOMIC_NONE);
        if !route.context.library.is_fork_safe {
            // After a fork, the device might be left with the child's copy of a caller's page.
            access = Access::empty();
        }
        let domain = Domain::new(route.context.clone())?;
        let links = Links::new(&domain, route, config, ports)?;
        // Soft-RoCE checks neither a window's bounds, nor that no packet is using it as it ends.
        let wants_windows = config.memory_windows.unwrap_or(!route.context.is_soft_roce());
        let windows = (wants_windows && route.context.has_windows()).then(|| {
            Windows::open(&domain, route, *links.address())
                .inspect_err(|cause| log::info!("{} uses no memory windows: {cause}", port.name()))
        });
        let windows = windows.and_then(Result::ok);
        attributes.capabilities.set(Capabilities::NEST, windows.is_some());
        attributes.target_must_poll = false;
        attributes.one_sided_cost =
            with_wire(if windows.is_some() { WINDOW_OVERHEAD } else { REGISTERING_OVERHEAD });
        let takes_dma_bufs = Registration::takes_dma_bufs(&domain);
        let takes_peer_memory = !route.context.is_soft_roce();
        let regions = Regions::new(domain, windows, config.ordering_flag());
        Ok(Self { links, regions, attributes, access, takes_dma_bufs, takes_peer_memory })
    }

    fn check_offered(&self, memory: &Memory<'_>, access: Access) -> Result<()> {
        let offered = self.remote_access(&memory.kind);
        if offered.is_empty() || !offered.contains(access) {
            let cause = format_args!("this port registers such memory only for {offered:?}");
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        Ok(())
    }

    /// # Safety
    /// As for the trait's method for this operation.
    unsafe fn transfer(
        &mut self,
        operation: Operation,
        local: Local,
        (remote, offset): (RemoteId, usize),
        token: Token,
    ) -> Result<Post> {
        let (needed, lengths) = match operation {
            Operation::Read => (Access::READ, 0..=self.attributes.max_transfer),
            Operation::Write(_) => (Access::WRITE, 0..=self.attributes.max_transfer),
            Operation::Atomic(_) => (Access::ATOMIC, 8..=8),
        };
        if !lengths.contains(&local.len) {
            let cause =
                format_args!("the local buffer has {} bytes, and must have {lengths:?}", local.len);
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let import = self.regions.remote(remote, needed, offset, local.len)?;
        if !self.links.get(import.link).is_ok_and(|link| link.end == import.key.end) {
            return Err(Error::new(ErrorKind::Closed, "the link to the region's owner has ended"));
        }
        let transfer = Transfer {
            operation,
            local: self.regions.segment(&local)?,
            remote_address: import.key.base.wrapping_add(offset as u64),
            remote_key: import.key.remote_key,
        };
        // SAFETY: the caller's promise.
        unsafe { self.links.transfer(import.link, &transfer, token) }
    }
}

// SAFETY: the device checks every remote access against a registration, and uses a local buffer
// only for the request that names it. Deregistering, unbinding and destroying a queue pair all
// return only once the device has let go, and `disconnect` and dropping do the last at once.
unsafe impl Transport for VerbsTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        bytemuck::bytes_of(self.links.address())
    }

    fn reaches(&self, address: &[u8]) -> bool {
        wire::decode("address", address).is_ok_and(|peer| self.links.address().reaches(&peer))
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let (own, peer) = (self.links.address(), wire::decode::<Address>("address", address)?);
        if !own.reaches(&peer) {
            let cause = format_args!(
                "{peer} ({}) is not on the network of {own} ({}); choose ports on one network with \
                 WEFTLINK_DEVICES and WEFTLINK_VERBS_GID_INDEX",
                peer.network, own.network
            );
            return Err(Error::new(ErrorKind::Unreachable, cause));
        }
        self.links.connect(peer)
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
        options: SendOptions,
    ) -> Result<Post> {
        if payload.len() > MAX_PAYLOAD {
            let cause = format_args!("a payload of {} bytes exceeds {MAX_PAYLOAD}", payload.len());
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        self.links.send(link, header, payload, options)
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
        match kind {
            MemoryKind::Host | MemoryKind::Shared { .. } => self.access,
            MemoryKind::DmaBuf { .. } if self.takes_dma_bufs => self.access,
            MemoryKind::Cuda(_) | MemoryKind::Rocm(_) if self.takes_peer_memory => self.access,
            _ => Access::empty(),
        }
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        self.check_offered(memory, access)?;
        // SAFETY: the caller's promise.
        unsafe { self.regions.register(memory, access) }
    }

    unsafe fn register_within(
        &mut self,
        pinned: RegionId,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<RegionId> {
        self.check_offered(memory, access)?;
        // SAFETY: the caller's promise.
        unsafe { self.regions.register_within(pinned, memory, access) }
    }

    fn deregister(&mut self, region: RegionId) {
        self.regions.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.regions.export(region, self.links.get(link)?.end)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.regions.import((link, self.links.get(link)?.end), key, self.access)
    }

    fn release(&mut self, remote: RemoteId) {
        self.regions.release(remote);
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Operation::Read, local, (remote, offset), token) }
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Operation::Write(notify), local, (remote, offset), token) }
    }

    unsafe fn atomic(
        &mut self,
        result: Local,
        remote: RemoteId,
        offset: usize,
        operation: Atomic,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Operation::Atomic(operation), result, (remote, offset), token) }
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        self.links.flush(link, token)
    }
}
