//! A fabric in memory that moves no bytes, and checks what the engine asks of it.

use std::collections::VecDeque;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use slab::Slab;
use weftlink_transport::fuzz::{Guarded, Input};
use weftlink_transport::{
    Access, Attributes, Backend, Capabilities, CostLine, Device, Error, ErrorKind, Event,
    Header as RawHeader, Key, LinkId, Local, Memory, MemoryKind, Options, Post, RegionId, Remote,
    RemoteId, Result, SendOptions, Token, Transport,
};

use super::peers::{Peers, secret};
use crate::address::LaneAddress;
use crate::wire::{EndpointId, Header};
use crate::{Address, Domain, Endpoint, Offer};

pub(super) const MAX_PAYLOAD: usize = 32 << 10;
const MAX_LINKS: usize = 16;
const DEVICES: [&str; 2] = ["first", "second"];
const COST: CostLine = CostLine { fixed_ns: 100.0, bytes_per_ns: 10.0 };

/// A key is an access, with a flag if it is mapped, and the binary logarithm of its length.
pub(super) const KEY: [u8; 2] = [Access::all().bits(), 19];
pub(super) const MAPPED_KEY: [u8; 2] = [KEY[0] | IS_MAPPED, 12];
const IS_MAPPED: u8 = 0x80;

/// What kind of fabric it is.
#[derive(Clone, Copy, Default)]
pub(super) struct Settings {
    /// 0 is as 1.
    pub(super) rails: usize,
    pub(super) is_unordered: bool,
    pub(super) prefers_one_sided: bool,
    pub(super) needs_pins: bool,
    pub(super) completes_later: bool,
}

impl Settings {
    pub(super) fn read(input: &mut Input<'_>) -> Self {
        let [has_rails, is_unordered, prefers_one_sided, needs_pins, completes_later] =
            input.flags();
        let rails = 1 + usize::from(has_rails);
        Self { rails, is_unordered, prefers_one_sided, needs_pins, completes_later }
    }
}

/// What a poll will give.
pub(super) enum Due {
    Message(RawHeader, Vec<u8>),
    Other(Event<'static>),
}

pub(super) struct Link {
    pub(super) lane: usize,
    /// Neither end has closed it.
    is_open: bool,
}

/// A post that has yet to complete.
struct Pending {
    link: usize,
    token: Token,
    buffer: Range<usize>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) settings: Settings,
    pub(super) links: Vec<Link>,
    pub(super) peers: Peers,
    /// By lane, with the link that each names.
    due: [VecDeque<(Option<usize>, Due)>; DEVICES.len()],
    pending: Vec<Pending>,
    /// How many of the next posts are busy.
    pub(super) busy_posts: u8,
    pub(super) transfers: usize,
    /// If there is one, it is the answer to each request for a window's key.
    pub(super) window_key: Option<Vec<u8>>,
    /// The memory that the engine has been given.
    lent: Vec<Range<usize>>,
    regions: Slab<(Range<usize>, Access)>,
    imports: Slab<(usize, Option<Guarded>)>,
}

fn span(start: *const u8, len: usize) -> Range<usize> {
    start.addr()..start.addr() + len
}

fn ended() -> Error {
    Error::new(ErrorKind::Closed, "the link has ended")
}

impl State {
    pub(super) fn add_link(&mut self, lane: usize) -> Option<usize> {
        let link = Some(self.links.len()).filter(|&link| link < MAX_LINKS)?;
        self.links.push(Link { lane, is_open: true });
        self.peers.add_link();
        Some(link)
    }

    pub(super) fn queue(&mut self, link: usize, due: Due) {
        if let Link { lane, is_open: true } = self.links[link] {
            self.due[lane].push_back((Some(link), due));
        }
    }

    pub(super) fn close(&mut self, link: usize) {
        self.queue(link, Due::Other(Event::Closed { link: LinkId(link as u32), cause: ended() }));
        self.links[link].is_open = false;
    }

    /// Completes the pending post that the input names.
    pub(super) fn complete(&mut self, input: &mut Input<'_>) {
        let (index, [fails]) = (input.index(self.pending.len()), input.flags());
        let Some(Pending { link, token, .. }) = index.map(|it| self.pending.remove(it)) else {
            return;
        };
        let result = if fails { Err(ended()) } else { Ok(()) };
        let completed = Due::Other(Event::Completed { token, result });
        self.due[self.links[link].lane].push_back((None, completed));
    }

    pub(super) fn lend(&mut self, buffer: *mut [u8]) {
        self.lent.push(span(buffer.cast(), buffer.len()));
    }

    pub(super) fn take_back(&mut self, buffer: *mut [u8]) {
        let buffer = span(buffer.cast(), buffer.len());
        self.lent.retain(|lent| *lent != buffer);
        let exposed = self.regions.iter().filter(|(_, (_, access))| !access.is_empty());
        let mut in_use =
            exposed.map(|(_, (range, _))| range).chain(self.pending.iter().map(|it| &it.buffer));
        assert!(!in_use.any(|it| buffer.contains(&it.start)), "the fabric still has a buffer");
    }

    fn assert_is_lent(&self, range: &Range<usize>) {
        let holds = |lent: &Range<usize>| lent.start <= range.start && range.end <= lent.end;
        assert!(self.lent.iter().any(holds), "the fabric is given memory that is in no buffer");
    }

    pub(super) fn assert_is_idle(&self) {
        assert!(self.regions.is_empty() && self.imports.is_empty(), "a region or import is left");
    }

    pub(super) fn has_written_a_mapping(&self) -> bool {
        self.imports
            .iter()
            .flat_map(|(_, (_, mapping))| mapping)
            .any(|it| it.contents().contains(&1))
    }

    fn post(&mut self, link: usize, token: Option<Token>, buffer: Range<usize>) -> Result<Post> {
        if !self.links[link].is_open {
            return Err(ended());
        } else if self.busy_posts > 0 {
            self.busy_posts -= 1;
            return Ok(Post::Busy);
        }
        let Some(token) = token.filter(|_| self.settings.completes_later) else {
            return Ok(Post::Done);
        };
        self.pending.push(Pending { link, token, buffer });
        Ok(Post::Pending)
    }

    /// An import's id has its link in the upper half, and its place in the lower.
    fn transfer(
        &mut self,
        local: Local,
        (remote, offset): (u64, usize),
        token: Token,
    ) -> Result<Post> {
        let (len, mapping) = &self.imports[remote as u32 as usize];
        assert!(offset + local.len <= *len, "a transfer reaches outside its key");
        let buffer = span(local.address, local.len);
        // A reduction through a mapping ends with a read of one byte of the engine's own.
        if mapping.is_none() || local.len > 1 {
            self.assert_is_lent(&buffer);
        }
        self.transfers += 1;
        self.post((remote >> 32) as usize, Some(token), buffer)
    }
}

#[derive(Clone, Default)]
pub(super) struct Fabric(Arc<Mutex<State>>);

impl Fabric {
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// That of an endpoint on this fabric.
pub(super) fn address(id: EndpointId, rails: usize) -> Address {
    let lanes = DEVICES[..rails].iter().map(|name| name.as_bytes());
    let lane = |device| LaneAddress { backend: b"memory", device, address: device };
    Address::new(id, lanes.map(lane)).unwrap()
}

/// An endpoint on a new fabric.
pub(super) fn open(settings: Settings) -> (Endpoint, Fabric) {
    let (fabric, mut options) = (Fabric::default(), Options::default());
    let settings = Settings { rails: settings.rails.max(1), ..settings };
    fabric.state().settings = settings;
    options.settings.set("WEFTLINK_LTTNG", "off");
    options.settings.set("WEFTLINK_REGISTRATION_CACHE", "off");
    let offer = |device| Offer { backend: fabric.name().to_owned(), device, cost: COST };
    let offers = Vec::from_iter(fabric.devices(&options).unwrap().into_iter().map(offer));
    let domain = Domain::new(&[Arc::new(fabric.clone())], None, secret()).unwrap();
    (domain.open_on(&offers, &options).unwrap(), fabric)
}

impl Backend for Fabric {
    fn name(&self) -> &str {
        "memory"
    }

    fn devices(&self, _: &Options) -> Result<Vec<Device>> {
        let names = &DEVICES[..self.state().settings.rails];
        Ok(names.iter().map(|&name| Device::new(name, "")).collect())
    }

    fn open(&self, device: &Device, _: &Options) -> Result<Box<dyn Transport>> {
        let (settings, mut attributes) =
            (self.state().settings, Attributes::new(MAX_PAYLOAD, COST));
        attributes.capabilities = Capabilities::all();
        attributes.capabilities.set(Capabilities::ORDERED, !settings.is_unordered);
        attributes.capabilities.set(Capabilities::NEST, settings.needs_pins);
        attributes.needs_local_region = settings.needs_pins;
        attributes.max_transfer = 4 * MAX_PAYLOAD;
        attributes.one_sided_cost.bytes_per_ns *=
            if settings.prefers_one_sided { 2.0 } else { 1.0 };
        let lane = usize::from(device.name != DEVICES[0]);
        Ok(Box::new(Port { fabric: self.clone(), lane, attributes, lent: Default::default() }))
    }
}

struct Port {
    fabric: Fabric,
    lane: usize,
    attributes: Attributes,
    lent: (RawHeader, Vec<u8>),
}

// SAFETY: it touches no memory but its own.
unsafe impl Transport for Port {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        DEVICES[self.lane].as_bytes()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        DEVICES.iter().any(|name| name.as_bytes() == address)
    }

    fn connect(&mut self, _: &[u8]) -> Result<LinkId> {
        let link = self.fabric.state().add_link(self.lane);
        link.map(|link| LinkId(link as u32)).ok_or_else(ended)
    }

    fn is_drained(&mut self, _: LinkId) -> bool {
        true
    }

    fn disconnect(&mut self, LinkId(link): LinkId) {
        let (link, State { links, due, pending, .. }) = (link as usize, &mut *self.fabric.state());
        links[link].is_open = false;
        due[self.lane].retain(|(named, _)| *named != Some(link));
        for Pending { token, .. } in pending.extract_if(.., |it| it.link == link) {
            let completed = Event::Completed { token, result: Err(ended()) };
            due[self.lane].push_back((None, Due::Other(completed)));
        }
    }

    fn send(
        &mut self,
        LinkId(link): LinkId,
        header: &RawHeader,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        let (mut state, bytes) = (self.fabric.state(), span(payload.as_ptr(), payload.len()));
        assert!(payload.len() <= MAX_PAYLOAD);
        if state.lent.iter().any(|lent| lent.contains(&bytes.start)) {
            state.assert_is_lent(&bytes);
        }
        let post = state.post(link as usize, options.token, 0..0)?;
        if post != Post::Busy {
            state.hear(link as usize, Header::read(header), payload);
        }
        Ok(post)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        match self.fabric.state().due[self.lane].pop_front()? {
            (_, Due::Other(event)) => Some(event),
            (link, Due::Message(header, payload)) => {
                self.lent = (header, payload);
                let (link, (header, payload)) = (LinkId(link? as u32), &self.lent);
                Some(Event::Message { link, header, payload })
            }
        }
    }

    fn maintain(&mut self) -> bool {
        !self.fabric.state().due[self.lane].is_empty()
    }

    fn remote_access(&self, _: &MemoryKind<'_>) -> Access {
        Access::all()
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        let (mut state, range) = (self.fabric.state(), span(memory.address, memory.len));
        if !access.is_empty() {
            state.assert_is_lent(&range);
        }
        Ok(RegionId(state.regions.insert((range, access)) as u64))
    }

    fn deregister(&mut self, region: RegionId) {
        self.fabric.state().regions.remove(region.0 as usize);
    }

    fn export(&mut self, _: RegionId, _: LinkId) -> Result<Key> {
        Ok(KEY.into_iter().collect())
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let &[flags, log_len @ ..20] = key else {
            return Err(Error::new(ErrorKind::Invalid, "it is no key"));
        };
        let (len, access) = (1 << log_len, Access::from_bits_truncate(flags));
        let mut mapping = (flags & IS_MAPPED != 0).then(|| Guarded::new(len));
        let mapped = mapping.as_mut().and_then(|it| NonNull::new(it.raw().cast()));
        let place = self.fabric.state().imports.insert((len, mapping));
        Ok(Remote { id: RemoteId(u64::from(link.0) << 32 | place as u64), len, access, mapped })
    }

    fn release(&mut self, remote: RemoteId) {
        self.fabric.state().imports.remove(remote.0 as u32 as usize);
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        self.fabric.state().transfer(local, (remote.0, offset), token)
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        _: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        self.fabric.state().transfer(local, (remote.0, offset), token)
    }
}
