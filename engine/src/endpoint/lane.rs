//! A lane is one transport, with what the engine knows of its links.

use weftlink_memory::PinningLimits;
use weftlink_transport::{
    Access, Attributes, Capabilities, Key, LinkId, Memory, MemoryKind, RegionId, Transport,
};

use super::PeerId;
use super::counters::Registration;
use super::handshake::Handshake;
use super::loopback::Loopback;
use super::pinning::{Pin, Pins};
use super::placement::{Reach, SLOT_LEN};
use super::reorder::Reorder;

/// The lane on which an endpoint talks to itself.
pub(super) const LOOPBACK: usize = 0;

pub(super) const SHORTEST_EAGER_LIMIT: usize = 128 << 10;
const LONGEST_EAGER_LIMIT: usize = 256 << 10;
const _: () = assert!(LONGEST_EAGER_LIMIT <= SLOT_LEN, "a whole message is staged at once");

/// How many idle polls a lane gets after its last use.
const WARM_POLLS: u32 = 4096;

pub(super) struct Lane {
    pub(super) transport: Box<dyn Transport>,
    /// `progress` polls the lane while this is above zero.
    pub(super) warmth: u32,
    /// What an idle poll takes from `warmth`: 0 for a lane that is always polled.
    pub(super) cooling: u32,
    pub(super) links: Vec<Link>,
    pub(super) attributes: Attributes,
    /// The payload of one fragment. No element of a reduction straddles two, and no line of 128
    /// bytes, whose last word a GPU may be polling.
    pub(super) fragment: usize,
    /// How much of a message is sent without asking the receiver.
    pub(super) eager_limit: usize,
    pub(super) open_links: usize,
    pub(super) backend: String,
    pub(super) pins: Pins,
    /// The pump empties it.
    pub(super) registered: Vec<Registration>,
    pub(super) reach: Reach,
}

#[derive(Default)]
pub(super) struct Link {
    pub(super) user: LinkUser,
    pub(super) reorder: Reorder,
}

#[derive(Default)]
pub(super) enum LinkUser {
    #[default]
    Nobody,
    Handshake(Box<Handshake>),
    /// The only link of a peer.
    Peer(PeerId),
    /// The link of one of a peer's rails.
    Rail(PeerId, u8),
}

impl Lane {
    pub(super) fn new(
        backend: String,
        transport: Box<dyn Transport>,
        max_payload: usize,
        pinning: PinningLimits,
    ) -> Self {
        let attributes = transport.attributes().clone();
        // Enough to keep the fabric busy for the few crossings that asking the receiver takes.
        let cost = attributes.message_cost;
        let in_flight = (8.0 * cost.fixed_ns * cost.bytes_per_ns) as usize;
        Self {
            transport,
            warmth: 0,
            cooling: 1,
            links: Vec::new(),
            fragment: max_payload / 128 * 128,
            eager_limit: in_flight
                .clamp(SHORTEST_EAGER_LIMIT, LONGEST_EAGER_LIMIT)
                .next_power_of_two(),
            attributes,
            open_links: 0,
            backend,
            pins: Pins::new(pinning),
            registered: Vec::new(),
            reach: Reach::default(),
        }
    }

    pub(super) fn loopback(pinning: PinningLimits) -> Self {
        let transport = Box::new(Loopback::new());
        let max_payload = transport.attributes().max_payload;
        Self::new("self".to_owned(), transport, max_payload, pinning)
    }

    #[inline(always)]
    pub(super) fn warm(&mut self) {
        self.warmth = WARM_POLLS;
    }

    pub(super) fn open_link(&mut self, link: LinkId, user: LinkUser) {
        let index = link.0 as usize;
        if self.links.len() <= index {
            self.links.resize_with(index + 1, Link::default);
        }
        self.links[index] = Link { user, reorder: Reorder::default() };
        self.open_links += 1;
        self.warm();
    }

    /// Disconnects a link, and returns who used it.
    pub(super) fn close_link(&mut self, link: LinkId) -> LinkUser {
        let user = std::mem::take(&mut self.links[link.0 as usize]).user;
        if !matches!(user, LinkUser::Nobody) {
            self.transport.disconnect(link);
            self.open_links -= 1;
            self.warm();
        }
        user
    }

    pub(super) fn has(&self, capabilities: Capabilities) -> bool {
        self.attributes.capabilities.contains(capabilities)
    }

    /// Whether the fabric may be given a caller's buffer. Every exit from a call has to end all
    /// access to it, also when the peer has stalled.
    pub(super) fn can_take_buffers_back(&self) -> bool {
        self.has(Capabilities::REVOKE | Capabilities::ABORT)
    }

    pub(super) fn one_sided_is_faster(&self, len: usize) -> bool {
        self.attributes.one_sided_cost.time_ns(len) < self.attributes.message_cost.time_ns(len)
    }

    pub(super) fn can_expose(&self, kind: &MemoryKind<'_>, access: Access) -> bool {
        self.can_take_buffers_back() && self.transport.remote_access(kind).contains(access)
    }

    /// The most of a buffer to register at once.
    pub(super) fn largest_piece(&self) -> usize {
        if self.attributes.needs_local_region { self.pins.largest_piece() } else { usize::MAX }
    }

    /// # Safety
    /// As for [`Pins::pin`].
    pub(super) unsafe fn pin(&mut self, address: *mut u8, len: usize) -> Option<Pin> {
        let (started, misses) = (Registration::start(), self.pins.misses());
        // SAFETY: the caller's promise.
        let pin = unsafe { self.pins.pin(&mut *self.transport, address, len) }?;
        if self.pins.misses() > misses {
            self.registered.push(Registration::new(started, address, len));
        }
        Some(pin)
    }

    pub(super) fn unpin(&mut self, pin: Option<Pin>) {
        if let Some(pin) = pin {
            self.pins.unpin(&mut *self.transport, pin);
        }
    }

    /// Lets the peer of `link` use some memory, which may lie `within` a pinned region. If that
    /// fails, messages carry the bytes instead.
    ///
    /// # Safety
    /// The memory stays valid until the region has been deregistered.
    pub(super) unsafe fn expose(
        &mut self,
        memory: &Memory<'_>,
        within: Option<RegionId>,
        access: Access,
        link: LinkId,
    ) -> Option<(RegionId, Key)> {
        if !self.can_expose(&memory.kind, access) {
            return None;
        }
        let started = Registration::start();
        // SAFETY: the caller's promise, and deregistering revokes.
        let region = unsafe {
            match within {
                Some(pinned) => self.transport.register_within(pinned, memory, access),
                None => self.transport.register(memory, access),
            }
        };
        let region = region.ok()?;
        self.registered.push(Registration::new(started, memory.address, memory.len));
        match self.transport.export(region, link) {
            Ok(key) => Some((region, key)),
            Err(_) => {
                self.transport.deregister(region);
                None
            }
        }
    }
}
