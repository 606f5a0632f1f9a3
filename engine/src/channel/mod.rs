mod faults;

use std::sync::Arc;

use bytemuck::Pod;
use weftlink_memory::device::{DeviceSlice, DeviceSliceMut};

use crate::endpoint::Members;
use crate::{
    Envelope, Error, Outcome, OwnedBuffer, PeerId, RawBuffer, Request, Result, Scope, Selector,
    SharedEndpoint, Sink, Source, Tag, Ticket,
};

/// A message that was received, or that waits to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u64,
    /// Its length in bytes.
    pub bytes: usize,
}

/// An endpoint, a numbered list of its peers, and a context that keeps their messages apart from
/// all others. The calls are documented on the communicator, which is built on it.
#[derive(Clone)]
pub struct Channel(Arc<Parts>);

struct Parts {
    endpoint: SharedEndpoint,
    context: u32,
    members: Arc<Members>,
    /// Shared by the handles that differ only in their timeout.
    registration: Arc<faults::Registration>,
}

impl Channel {
    /// A channel whose ranks are the places in `peers`.
    ///
    /// # Panics
    /// If there are no peers.
    pub fn new(endpoint: SharedEndpoint, context: u32, peers: Vec<PeerId>) -> Self {
        assert!(!peers.is_empty(), "a channel needs a member");
        let ranks = peers.iter().enumerate().map(|(rank, &peer)| (peer, rank)).collect();
        Self::of(endpoint, context, Arc::new(Members { peers, ranks }))
    }

    /// A channel with the same members, and another context.
    pub fn with_context(&self, context: u32) -> Self {
        Self::of(self.endpoint().clone(), context, self.0.members.clone())
    }

    fn of(endpoint: SharedEndpoint, context: u32, members: Arc<Members>) -> Self {
        endpoint.with(|endpoint| endpoint.set_members(context, members.clone()));
        let registration = Arc::new(faults::Registration::new(&endpoint, context));
        Self(Arc::new(Parts { endpoint, context, members, registration }))
    }

    /// Its endpoint.
    #[inline(always)]
    pub fn endpoint(&self) -> &SharedEndpoint {
        &self.0.endpoint
    }

    /// Its members, by rank.
    #[inline(always)]
    pub fn peers(&self) -> &[PeerId] {
        &self.0.members.peers
    }

    /// The member with this rank.
    ///
    /// # Errors
    /// [`Error::RankOutOfRange`].
    #[inline(always)]
    pub fn peer(&self, rank: usize) -> Result<PeerId> {
        match self.peers().get(rank) {
            Some(&peer) => Ok(peer),
            None => Err(Error::RankOutOfRange { rank, size: self.peers().len() }),
        }
    }

    #[inline(always)]
    fn envelope(&self, tag: u64) -> Envelope {
        Envelope { context: self.0.context, tag, stamp: 0 }
    }

    #[inline(always)]
    fn selector(&self, source: Source, tag: Tag) -> Result<Selector> {
        let peer = source.0.map(|rank| self.peer(rank)).transpose()?;
        Ok(Selector { peer, context: self.0.context, tag: tag.0 })
    }

    /// The lock has been released, for this takes it.
    #[inline(always)]
    fn note_failure(&self, posted: Result<Ticket>) -> Result<Ticket> {
        posted.map_err(|error| self.endpoint().failed(error))
    }

    /// A receive's outcome in terms of ranks.
    #[inline(always)]
    pub fn status(&self, outcome: Outcome) -> Status {
        // Only a peer that misuses the context is no member, and it gets a rank that none has.
        let source = self.0.members.ranks.get(outcome.peer).copied().unwrap_or(usize::MAX);
        Status { source, tag: outcome.tag, bytes: outcome.len }
    }

    /// Starts a send from raw memory.
    ///
    /// # Errors
    /// As for [`Endpoint::post_send`](crate::Endpoint::post_send), or a rank out of range.
    ///
    /// # Safety
    /// `data` stays valid and unchanged until the ticket has been waited for or cancelled.
    #[inline(always)]
    pub unsafe fn post_send(
        &self,
        data: *const [u8],
        to: usize,
        tag: u64,
        may_batch: bool,
    ) -> Result<Ticket> {
        let (peer, envelope) = (self.peer(to)?, self.envelope(tag));
        // SAFETY: the caller's promise.
        let posted = unsafe { self.endpoint().lock().post_send(peer, envelope, data, may_batch) };
        self.note_failure(posted)
    }

    /// The same, from memory of any kind.
    ///
    /// # Errors
    /// As for [`Endpoint::post_send_from`](crate::Endpoint::post_send_from), or a rank out of
    /// range.
    ///
    /// # Safety
    /// As for [`post_send`](Self::post_send).
    #[inline(always)]
    pub unsafe fn post_send_from(
        &self,
        data: RawBuffer,
        to: usize,
        tag: u64,
        may_batch: bool,
    ) -> Result<Ticket> {
        let (peer, envelope) = (self.peer(to)?, self.envelope(tag));
        // SAFETY: the caller's promise.
        let posted =
            unsafe { self.endpoint().lock().post_send_from(peer, envelope, data, may_batch) };
        self.note_failure(posted)
    }

    /// Starts a receive into raw memory.
    ///
    /// # Errors
    /// As for [`Endpoint::post_receive`](crate::Endpoint::post_receive), or a rank out of range.
    ///
    /// # Safety
    /// `buffer` stays valid and otherwise unused until the ticket has been waited for or cancelled.
    #[inline(always)]
    pub unsafe fn post_recv(&self, buffer: *mut [u8], source: Source, tag: Tag) -> Result<Ticket> {
        let (selector, sink) = (self.selector(source, tag)?, Sink { buffer, combine: None });
        // SAFETY: the caller's promise.
        let posted = unsafe { self.endpoint().lock().post_receive(selector, sink) };
        self.note_failure(posted)
    }

    /// The same, into memory of any kind.
    ///
    /// # Errors
    /// As for [`Endpoint::post_receive_into`](crate::Endpoint::post_receive_into), or a rank out of
    /// range.
    ///
    /// # Safety
    /// As for [`post_recv`](Self::post_recv).
    #[inline(always)]
    pub unsafe fn post_recv_into(
        &self,
        buffer: RawBuffer,
        source: Source,
        tag: Tag,
    ) -> Result<Ticket> {
        let selector = self.selector(source, tag)?;
        // SAFETY: the caller's promise.
        let posted = unsafe { self.endpoint().lock().post_receive_into(selector, buffer) };
        self.note_failure(posted)
    }

    /// Sends, and returns when `data` may be reused.
    pub fn send(&self, data: &[u8], to: usize, tag: u64) -> Result<()> {
        // SAFETY: `wait` ends all use of the buffer on every exit.
        let ticket = unsafe { self.post_send(data, to, tag, false) }?;
        self.endpoint().wait(ticket).map(drop)
    }

    /// Receives one message.
    pub fn recv(&self, buffer: &mut [u8], source: Source, tag: Tag) -> Result<Status> {
        // SAFETY: it is borrowed.
        unsafe { self.recv_raw(buffer, source, tag) }.map(|outcome| self.status(outcome))
    }

    /// The same, into raw host memory.
    ///
    /// # Errors
    /// As for [`post_recv`](Self::post_recv) and [`SharedEndpoint::wait`].
    ///
    /// # Safety
    /// `buffer` is valid, and otherwise unused, during the call.
    #[inline(always)]
    pub unsafe fn recv_raw(&self, buffer: *mut [u8], source: Source, tag: Tag) -> Result<Outcome> {
        let (selector, sink) = (self.selector(source, tag)?, Sink { buffer, combine: None });
        let mut guard = self.endpoint().lock();
        // SAFETY: the caller's promise, and `wait` ends all use of the buffer on every exit.
        let posted = unsafe {
            if !guard.has_tasks()
                && let Some(outcome) = guard.receive_at_once(&selector, &sink)
            {
                return Ok(outcome);
            }
            guard.post_receive(selector, sink)
        };
        drop(guard);
        self.endpoint().wait(self.note_failure(posted)?)
    }

    /// Sends from device memory.
    pub fn send_device<T: Pod>(&self, data: DeviceSlice<'_, T>, to: usize, tag: u64) -> Result<()> {
        // SAFETY: `wait` ends all use of the buffer on every exit.
        let ticket = unsafe { self.post_send_from(data.into(), to, tag, false) }?;
        self.endpoint().wait(ticket).map(drop)
    }

    /// Receives one message into device memory.
    pub fn recv_device<T: Pod>(
        &self,
        mut buffer: DeviceSliceMut<'_, T>,
        source: Source,
        tag: Tag,
    ) -> Result<Status> {
        // SAFETY: `wait` ends all use of the buffer on every exit.
        let ticket = unsafe { self.post_recv_into((&mut buffer).into(), source, tag) }?;
        self.endpoint().wait(ticket).map(|outcome| self.status(outcome))
    }

    /// Waits for a message, and leaves it to be received.
    pub fn probe(&self, source: Source, tag: Tag) -> Result<Status> {
        let selector = self.selector(source, tag)?;
        let found = self.endpoint().wait_until(|endpoint, stalled| {
            endpoint.probe(selector).transpose().or_else(|| {
                let watched =
                    (stalled && source.0.is_none()).then(|| endpoint.watch_group(selector.context));
                watched?.err().map(Err)
            })
        });
        let found = found.unwrap_or_else(|| {
            let (source, absent) = self.endpoint().with(|endpoint| {
                let absent = selector.peer.iter().map(|&peer| endpoint.name(peer));
                (endpoint.describe_source(selector.peer), absent.collect())
            });
            Err(self.endpoint().timed_out((format!("a message from {source}"), absent)))
        });
        Ok(self.status(found.map_err(|error| self.endpoint().failed(error))?))
    }

    /// Looks for a message without waiting.
    pub fn try_probe(&self, source: Source, tag: Tag) -> Result<Option<Status>> {
        let selector = self.selector(source, tag)?;
        let found = self.endpoint().with(|endpoint| {
            endpoint.catch_up();
            endpoint.probe(selector)
        });
        Ok(found
            .map_err(|error| self.endpoint().failed(error))?
            .map(|outcome| self.status(outcome)))
    }

    /// Starts a send of a buffer that the request then owns.
    pub fn start_send<B: OwnedBuffer>(&self, buffer: B, to: usize, tag: u64) -> Request<B> {
        // SAFETY: the request keeps the buffer, untouched, for as long as the ticket is in use.
        Request::start(self, buffer, |bytes| unsafe { self.post_send_from(bytes, to, tag, true) })
    }

    /// Starts a receive into a buffer that the request then owns.
    pub fn start_recv<B: OwnedBuffer>(
        &self,
        buffer: B,
        source: Source,
        tag: Tag,
    ) -> Request<B, Status> {
        // SAFETY: as in `start_send`.
        Request::start(self, buffer, |bytes| unsafe { self.post_recv_into(bytes, source, tag) })
    }

    /// Runs `body`, which can start operations on borrowed slices, and then waits for them all.
    pub fn scope<'env, T>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
    ) -> Result<T> {
        Scope::run(self, body)
    }
}

/// A slice's bytes, as the pointer that a post takes.
#[inline(always)]
pub(crate) fn raw_bytes<T: Pod>(slice: &mut [T]) -> *mut [u8] {
    bytemuck::cast_slice_mut::<T, u8>(slice)
}
