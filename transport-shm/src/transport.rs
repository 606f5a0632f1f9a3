use std::collections::VecDeque;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, fence};
use std::time::Instant;

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use slab::Slab;
use weftlink_transport::{
    ACCEPTS_AT_ONCE, Access, Atomic, Attributes, Capabilities, CostLine, Error, ErrorKind, Event,
    HEADER_BYTES, Header, Key, LinkId, Local, Memory, MemoryKind, Options, Post, RegionId, Remote,
    RemoteId, Result, SendOptions, Token, Transport, copy, max_strangers,
};

use crate::address::Address;
use crate::link::{Link, Segment};
use crate::one_sided::{self, Registry};
use crate::ring::{Arrival, MAX_PAYLOAD, RecordKind};
use crate::roster::Roster;
use crate::socket::{self, Heard};
use crate::wake;
use crate::window::window;

/// An end that takes this many records without sleeping is busy enough to spare its peer fences.
const BUSY_RECORDS: u32 = 128;

// What epoll reports: a link's index, or these.
const LISTENER: u64 = u64::MAX;
const NEWCOMER: u64 = 1 << 32;

enum Notice {
    Accepted(usize),
    Ended(usize),
}

pub(crate) struct ShmTransport {
    links: Slab<Link>,
    /// The links whose rings are polled.
    roster: Roster,
    /// The link whose record the last poll lent.
    lent: Option<usize>,
    notices: VecDeque<Notice>,

    attributes: Attributes,
    window: u32,
    address: Address,
    listener: socket::Socket,
    /// Callers are left, for lack of descriptors or for their number, until the next maintenance.
    accept_again: bool,
    /// Accepted sockets whose memfd has not come yet, and when they came.
    newcomers: Slab<(socket::Socket, Instant)>,
    /// The links that may have yet to pass their memfd, oldest first.
    unsent: VecDeque<usize>,
    epoll: OwnedFd,
    registry: Registry,
}

impl ShmTransport {
    pub(crate) fn open(options: &Options) -> Result<Self> {
        let mut attributes =
            Attributes::new(MAX_PAYLOAD, CostLine { fixed_ns: 200.0, bytes_per_ns: 20.0 });
        attributes.capabilities = Capabilities::all();
        attributes.target_must_poll = false;
        attributes.max_transfer = one_sided::MAX_TRANSFER;
        attributes.one_sided_cost = CostLine { fixed_ns: 1500.0, bytes_per_ns: 9.0 };

        let address = Address::new(options)?;
        let listener = socket::listen(&address)?;
        let failed = |cause| Error::system("create an epoll set", cause);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(failed)?;
        // Edge-triggered, so that a connection which cannot be accepted does not prevent sleep.
        let interest = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&epoll, &listener, epoll::EventData::new_u64(LISTENER), interest)
            .map_err(failed)?;
        Ok(Self {
            links: Slab::new(),
            roster: Roster::default(),
            lent: None,
            notices: VecDeque::new(),
            attributes,
            window: window(&options.settings)?,
            address,
            listener,
            accept_again: false,
            newcomers: Slab::new(),
            unsent: VecDeque::new(),
            epoll,
            registry: Registry::new()?,
        })
    }

    fn watch(&self, socket: &OwnedFd, name: u64) -> Result<()> {
        epoll::add(&self.epoll, socket, epoll::EventData::new_u64(name), epoll::EventFlags::IN)
            .map_err(|cause| Error::system("watch a socket", cause))
    }

    /// Closing would not be enough while a forked child has the socket too.
    fn unwatch(&self, socket: &OwnedFd) {
        let _ = epoll::delete(&self.epoll, socket);
    }

    fn add(&mut self, link: Link) -> Result<usize> {
        self.watch(&link.socket, self.links.vacant_key() as u64)?;
        let index = self.links.insert(link);
        self.roster.add(index);
        Ok(index)
    }

    fn accept(&mut self) {
        for _ in 0..ACCEPTS_AT_ONCE {
            let socket = match socket::accept(&self.listener) {
                Ok(socket) => socket,
                Err(errno) => return self.accept_again = errno != Errno::AGAIN,
            };
            let name = NEWCOMER | self.newcomers.vacant_key() as u64;
            if socket::peer_process(&socket).and_then(|_| self.watch(&socket, name)).is_ok() {
                let newcomer = self.newcomers.insert((socket, Instant::now()));
                self.greet(newcomer);
            }
            if !self.newcomers.is_empty()
                && self.newcomers.len() > max_strangers()
                && let Some((oldest, _)) = self.newcomers.iter().min_by_key(|(_, (_, since))| since)
            {
                self.dismiss(oldest);
            }
        }
        // The listener is edge-triggered, so this has it report those that are left.
        let interest = epoll::EventFlags::IN | epoll::EventFlags::ET;
        let _ = epoll::modify(
            &self.epoll,
            &self.listener,
            epoll::EventData::new_u64(LISTENER),
            interest,
        );
    }

    fn dismiss(&mut self, newcomer: usize) -> socket::Socket {
        let (socket, _) = self.newcomers.remove(newcomer);
        self.unwatch(&socket);
        socket
    }

    fn send_segments(&mut self) {
        while let Some(&index) = self.unsent.front() {
            if let Some(link) = self.links.get_mut(index) {
                if link.send_segment().is_err() {
                    // Then the link's end is reported, as for any peer that has gone.
                    let _ = rustix::net::shutdown(&link.socket, rustix::net::Shutdown::Both);
                }
                if link.unsent_segment.is_some() {
                    return;
                }
            }
            self.unsent.pop_front();
        }
    }

    /// Turns a newcomer into a link once its memfd is there. On any failure it is dropped, and the
    /// end that connected reports that.
    fn greet(&mut self, newcomer: usize) {
        let Some(heard) = self.newcomers.get(newcomer).map(|(it, _)| socket::hear(it)) else {
            return;
        };
        if matches!(heard, Heard::Nothing) {
            return;
        }
        let socket = self.dismiss(newcomer);
        if let Heard::Segment(file) = heard
            && let Ok(segment) = Segment::map(file.as_fd())
            && let Ok(index) =
                Link::new(socket, (segment, self.window), true).and_then(|link| self.add(link))
        {
            self.notices.push_back(Notice::Accepted(index));
        }
    }

    fn listen_to(&mut self, index: usize) {
        let Some(link) = self.links.get_mut(index) else { return };
        if let Some(cause) = link.listen() {
            link.ended = Some(cause);
            self.unwatch(&self.links[index].socket);
            self.notices.push_back(Notice::Ended(index));
        }
    }

    #[inline(always)]
    fn release_lent(&mut self) {
        if let Some(index) = self.lent.take() {
            self.links[index].release();
        }
    }

    #[inline(always)]
    fn lend(&mut self, index: usize, arrival: Arrival) -> Event<'_> {
        self.lent = Some(index);
        let Link { consumer, theirs, .. } = &mut self.links[index];
        // SAFETY: the callers have just peeked, and the event borrows `self`, so it is gone before
        // anything can release the record.
        let (header, payload) = unsafe { consumer.take(&theirs.ring, arrival) };
        let link = LinkId(index as u32);
        match arrival.kind() {
            RecordKind::Message => Event::Message { link, header, payload },
            RecordKind::Notification => {
                Event::Notified { link, value: bytemuck::pod_read_unaligned(&header[..4]) }
            }
        }
    }

    #[cold]
    fn next_notice(&mut self) -> Option<Event<'_>> {
        match self.notices.pop_front()? {
            Notice::Accepted(index) => Some(Event::Accepted { link: LinkId(index as u32) }),
            Notice::Ended(index) => {
                let link = &mut self.links[index];
                if let Some(arrival) = link.peek() {
                    self.notices.push_back(Notice::Ended(index));
                    return Some(self.lend(index, arrival));
                }
                let cause = link.ended.clone().unwrap_or_else(socket::closed);
                self.roster.remove(index);
                Some(Event::Closed { link: LinkId(index as u32), cause })
            }
        }
    }
}

/// The link, unless it has ended.
#[inline(always)]
fn live(links: &mut Slab<Link>, link: Option<LinkId>) -> Result<&mut Link> {
    match link.and_then(|link| links.get_mut(link.0 as usize)) {
        Some(link) if link.ended.is_none() => Ok(link),
        Some(_) => Err(socket::closed()),
        None => Err(Error::new(ErrorKind::Invalid, "there is no such link")),
    }
}

// SAFETY: peers reach this process's memory only through grants, which `deregister`, `disconnect`
// and dropping revoke, and every operation here finishes before it returns. What a peer writes in
// the shared memory is bounded before it is used as a length or an index.
unsafe impl Transport for ShmTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        bytemuck::bytes_of(&self.address)
    }

    fn reaches(&self, address: &[u8]) -> bool {
        Address::parse(address).is_ok_and(|address| address.host == self.address.host)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        let socket = socket::connect(&Address::parse(address)?)?;
        let (segment, file) = Segment::create()?;
        let mut link = Link::new(socket, (segment, self.window), false)?;
        link.unsent_segment = Some(file);
        link.send_segment()?;
        let is_unsent = link.unsent_segment.is_some();
        let index = self.add(link)?;
        self.unsent.extend(is_unsent.then_some(index));
        Ok(LinkId(index as u32))
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.send_segments();
        // The peer keeps the ring mapped, or finds it waiting in its socket.
        live(&mut self.links, Some(link)).map_or(true, |link| link.unsent_segment.is_none())
    }

    fn disconnect(&mut self, id: LinkId) {
        let index = id.0 as usize;
        self.release_lent();
        let Some(link) = self.links.try_remove(index) else { return };
        self.registry.disconnect(id, &link);
        self.unwatch(&link.socket);
        self.roster.remove(index);
        self.notices.retain(|(Notice::Accepted(named) | Notice::Ended(named))| *named != index);
    }

    fn send(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        #[cold]
        fn too_long(len: usize) -> Error {
            let message = format!("a payload of {len} bytes is above the limit of {MAX_PAYLOAD}");
            Error::new(ErrorKind::Invalid, message)
        }
        if payload.len() > MAX_PAYLOAD {
            return Err(too_long(payload.len()));
        }
        let link = live(&mut self.links, Some(id))?;
        // SAFETY: the length was just checked.
        let post = unsafe { link.push(RecordKind::Message, (header, payload), options.paced) };
        if link.activity.is_idle {
            // An answer is likely.
            self.roster.wake(id.0 as usize, link);
        }
        Ok(post)
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.release_lent();
        if !self.notices.is_empty() {
            return self.next_notice();
        }
        let (index, arrival) = self.roster.find(&mut self.links)?;
        Some(self.lend(index, arrival))
    }

    fn maintain(&mut self) -> bool {
        let mut space = [MaybeUninit::uninit(); 64];
        let ready = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()));
        let ready = ready.map_or(&[][..], |(ready, _)| ready);
        for event in ready {
            match event.data.u64() {
                LISTENER => self.accept_again = true,
                name if name & NEWCOMER != 0 => self.greet((name ^ NEWCOMER) as usize),
                index => self.listen_to(index as usize),
            }
        }
        if self.accept_again {
            self.accept();
        }
        self.send_segments();
        for (_, link) in self.links.iter_mut().filter(|(_, link)| link.taken_awake >= BUSY_RECORDS)
        {
            link.taken_awake = 0;
            link.ours.wake.0.excuse_peer();
        }
        self.roster.rest_the_quiet(&mut self.links);
        self.roster.wake_the_called(&mut self.links)
            || !ready.is_empty()
            || !self.notices.is_empty()
    }

    fn wait_handle(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> bool {
        self.release_lent();
        let Self { links, roster, notices, .. } = self;
        let excused = roster.all().fold(false, |any, index| links[index].announce_sleep() | any);
        wake::settle(excused)
            && notices.is_empty()
            && !roster.wake_the_called(links)
            && !roster.all().any(|index| links[index].has_work())
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        one_sided::access_to(kind)
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        self.registry.register(memory, access)
    }

    fn deregister(&mut self, region: RegionId) {
        for (link, grant) in self.registry.deregister(region) {
            let link = &mut self.links[link.0 as usize];
            link.ours.grants[usize::from(grant)].revoke();
            link.free_grants.push(grant);
        }
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        self.registry.export(region, link, live(&mut self.links, Some(link))?)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.registry.import(link, live(&mut self.links, Some(link))?, key)
    }

    fn release(&mut self, remote: RemoteId) {
        self.registry.release(remote);
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        _: Token,
    ) -> Result<Post> {
        let import = self.registry.check(remote, Access::READ, offset, local.len)?;
        live(&mut self.links, import.link)?;
        // SAFETY: the range was just checked, and the caller vouches for `local`.
        unsafe { import.read(local, offset) }.map(|()| Post::Done)
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        _: Token,
    ) -> Result<Post> {
        let import = self.registry.check(remote, Access::WRITE, offset, local.len)?;
        let link = live(&mut self.links, import.link)?;
        // `Busy` must mean that nothing happened.
        if notify.is_some() && !link.has_free_slot() {
            return Ok(Post::Busy);
        }
        // SAFETY: the range was just checked, and the caller vouches for `local`.
        unsafe { copy::overlapping(local.address, import.mapped_at(offset)?, local.len) };
        let Some(value) = notify else { return Ok(Post::Done) };
        let mut header = [0; HEADER_BYTES];
        header[..4].copy_from_slice(&value.to_ne_bytes());
        // SAFETY: the payload is empty.
        Ok(unsafe { link.push(RecordKind::Notification, (&header, &[]), false) })
    }

    unsafe fn atomic(
        &mut self,
        result: Local,
        remote: RemoteId,
        offset: usize,
        operation: Atomic,
        _: Token,
    ) -> Result<Post> {
        let import = self.registry.check(remote, Access::ATOMIC, offset, 8)?;
        live(&mut self.links, import.link)?;
        let word = import.mapped_at(offset)?.cast::<u64>();
        if !word.is_aligned() || result.len != 8 {
            let message = format!("an atomic needs 8 aligned bytes, which offset {offset} is not");
            return Err(Error::new(ErrorKind::Access, message));
        }
        // SAFETY: the word is mapped and aligned, and the caller vouches for `result`.
        unsafe {
            result
                .address
                .cast::<u64>()
                .write_unaligned(operation.apply(AtomicU64::from_ptr(word)));
        }
        Ok(Post::Done)
    }

    fn flush(&mut self, link: LinkId, _: Token) -> Result<Post> {
        live(&mut self.links, Some(link))?;
        fence(SeqCst);
        Ok(Post::Done)
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        for (index, link) in &self.links {
            self.registry.disconnect(LinkId(index as u32), link);
        }
    }
}
