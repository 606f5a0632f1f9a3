//! The wrapping transport.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;

use super::backlog::Backlog;
use super::choices::Choices;
use super::ledger::Ledger;
use super::operation::{Held, Operation, Transfer, Verb};
use crate::{
    Access, Atomic, Attributes, Capabilities, Error, ErrorKind, Event, Header, Key, LinkId, Local,
    Memory, MemoryKind, Post, RegionId, Remote, RemoteId, Result, SendOptions, Token, Transport,
};

pub(super) struct ChaosTransport {
    inner: Box<dyn Transport>,
    choices: Choices,
    attributes: Attributes,
    random: Rng,
    ledger: Ledger,
    registrations: Arc<AtomicU64>,
    /// Messages wait here, at the receiver, because a sender need not poll again.
    events: Backlog<Held>,
    unstarted: Backlog<Operation>,
    lent: (Header, Vec<u8>),
    busy_until_poll: bool,
    /// Whether a post was refused on a whim since the last attempt to sleep.
    feigned_busy: bool,
    /// While somebody may be asleep nothing is put off, for the handle would not show it.
    armed: bool,
}

impl ChaosTransport {
    pub(super) fn new(
        inner: Box<dyn Transport>,
        choices: Choices,
        random: Rng,
        registrations: Arc<AtomicU64>,
    ) -> Self {
        Self {
            attributes: choices.restrict(inner.attributes()),
            inner,
            choices,
            random,
            ledger: Ledger::default(),
            registrations,
            events: Backlog::new(),
            unstarted: Backlog::new(),
            lent: Default::default(),
            busy_until_poll: false,
            feigned_busy: false,
            armed: false,
        }
    }

    fn one_in(&mut self, odds: u8) -> bool {
        !self.armed && self.random.u8(..odds) == 0
    }

    fn feigns_busy(&mut self) -> bool {
        self.busy_until_poll |= self.one_in(12) || self.unstarted.is_full();
        self.feigned_busy |= self.busy_until_poll;
        self.busy_until_poll
    }

    fn has_backlog(&self) -> bool {
        !self.events.is_empty() || !self.unstarted.is_empty()
    }

    fn complete_later(&mut self, token: Token, result: Result<()>) {
        self.events.push(Held::Other(Event::Completed { token, result }), &mut self.random);
    }

    /// Passes on the wrapped transport's answer to a post, or makes it pending.
    fn answer(&mut self, token: Token, answer: Result<Post>) -> Result<Post> {
        if answer == Ok(Post::Done) && !self.events.is_full() && self.one_in(2) {
            self.complete_later(token, Ok(()));
            return Ok(Post::Pending);
        }
        if answer != Ok(Post::Pending) {
            self.ledger.end_post(token);
        }
        answer
    }

    fn check_registration(&self, memory: &Memory<'_>, access: Access) -> Result<()> {
        assert!(memory.len > 0, "a region is empty");
        if access.intersects(self.choices.hidden_access) {
            let cause = format_args!("{:?} is not offered", access & self.choices.hidden_access);
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        Ok(())
    }

    fn assert_shown(&self, access: Access) {
        assert!(!self.choices.hidden_access.contains(access), "{access:?} is not offered");
    }

    /// # Safety
    /// As for the method of the trait that the transfer stands for.
    unsafe fn transfer(&mut self, transfer: Transfer, token: Token) -> Result<Post> {
        self.assert_shown(transfer.verb.access());
        let (len, limit) = (transfer.local.len, self.attributes.max_transfer);
        assert!(len <= limit, "a transfer of {len} bytes exceeds the limit of {limit}");
        self.ledger.check_local(transfer.local, self.attributes.needs_local_region);
        let link = self.ledger.link_of(transfer.remote)?;
        // SAFETY: the caller's promise.
        unsafe { self.post(link, Some(transfer), token) }
    }

    /// # Safety
    /// As for [`transfer`](Self::transfer).
    unsafe fn post(
        &mut self,
        link: LinkId,
        transfer: Option<Transfer>,
        token: Token,
    ) -> Result<Post> {
        self.ledger.check_link(link)?;
        if self.feigns_busy() {
            return Ok(Post::Busy);
        }
        let token = self.ledger.begin_post(token, link, transfer);
        let operation = Operation { link, transfer, token };
        if self.one_in(2) || self.unstarted.iter().any(|older| older.must_precede(&operation)) {
            self.unstarted.push(operation, &mut self.random);
            return Ok(Post::Pending);
        }
        // SAFETY: the caller's promise.
        let answer = unsafe { operation.start(&mut *self.inner) };
        self.answer(token, answer)
    }

    fn start_one_operation(&mut self) {
        let Some(position) = self.unstarted.pick(false, &mut self.random, Operation::must_precede)
        else {
            return;
        };
        let operation = *self.unstarted.get(position);
        // SAFETY: its post has not ended, and `disconnect` would have removed it.
        match unsafe { operation.start(&mut *self.inner) } {
            Ok(Post::Busy) => return,
            Ok(Post::Pending) => {}
            ended => self.complete_later(operation.token, ended.map(drop)),
        }
        self.unstarted.remove(position);
    }
}

// SAFETY: its pointers are to local buffers, whose contract names no thread.
unsafe impl Send for ChaosTransport {}

// SAFETY: only the wrapped transport touches the caller's memory. An operation that was put off
// starts before its post ends and before its link is disconnected, or never.
unsafe impl Transport for ChaosTransport {
    fn attributes(&self) -> &Attributes {
        &self.attributes
    }

    fn address(&self) -> &[u8] {
        self.inner.address()
    }

    fn reaches(&self, address: &[u8]) -> bool {
        self.inner.reaches(address)
    }

    fn connect(&mut self, address: &[u8]) -> Result<LinkId> {
        self.inner.connect(address).inspect(|&link| self.ledger.add_link(link))
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.ledger.check_link(link).is_err() || self.inner.is_drained(link)
    }

    fn disconnect(&mut self, link: LinkId) {
        self.ledger.remove_link(link, self.attributes.capabilities.contains(Capabilities::ABORT));
        self.inner.disconnect(link);
        self.events.remove_where(|event| event.link() == Some(link));
        for operation in self.unstarted.remove_where(|operation| operation.link == link) {
            let cause = Error::new(ErrorKind::Closed, "the link was disconnected at this end");
            self.complete_later(operation.token, Err(cause));
        }
    }

    fn send(
        &mut self,
        link: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        self.ledger.check_link(link)?;
        let (len, limit) = (payload.len(), self.attributes.max_payload);
        if len > limit {
            let cause = format_args!("a payload of {len} bytes exceeds {limit}");
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        if self.feigns_busy() {
            return Ok(Post::Busy);
        }
        let token = options.token.map(|token| self.ledger.begin_post(token, link, None));
        let answer = self.inner.send(link, header, payload, SendOptions { token, ..options });
        match token {
            Some(token) => self.answer(token, answer),
            None => answer,
        }
    }

    fn poll(&mut self) -> Option<Event<'_>> {
        self.busy_until_poll = false;
        if !self.events.is_full() {
            self.start_one_operation();
        }
        // Even with a full backlog, since the wrapped transport may hold messages until a poll.
        // One event then leaves for the one that came.
        for _ in 0..self.random.u8(1..4) {
            let Some(event) = self.inner.poll() else { break };
            self.events.push(Held::copy_of(event), &mut self.random);
            if self.events.is_full() {
                break;
            }
        }
        let hurry = self.armed || self.events.is_full();
        let ordered = self.attributes.capabilities.contains(Capabilities::ORDERED);
        let must_precede = |older: &Held, later: &Held| older.must_precede(later, ordered);
        let position = self.events.pick(hurry, &mut self.random, must_precede)?;
        self.armed = false;
        let mut event = self.events.remove(position).into_event(&mut self.lent);
        match &mut event {
            Event::Accepted { link } => self.ledger.add_link(*link),
            Event::Closed { link, cause } => self.ledger.close_link(*link, cause),
            Event::Completed { token, .. } => *token = self.ledger.end_post(*token),
            Event::Message { .. } | Event::Notified { .. } => {}
        }
        Some(event)
    }

    fn maintain(&mut self) -> bool {
        let found = self.inner.maintain() || self.has_backlog();
        self.armed &= !found;
        found
    }

    fn wait_handle(&self) -> Option<BorrowedFd<'_>> {
        self.inner.wait_handle().filter(|_| !self.choices.hidden_wait_handle)
    }

    fn arm(&mut self) -> bool {
        let has_room = std::mem::take(&mut self.feigned_busy) || self.busy_until_poll;
        if self.choices.hidden_wait_handle || has_room || self.has_backlog() || self.one_in(8) {
            return false;
        }
        let armed = self.inner.arm();
        self.armed |= armed;
        armed
    }

    fn remote_access(&self, kind: &MemoryKind<'_>) -> Access {
        self.inner.remote_access(kind) - self.choices.hidden_access
    }

    unsafe fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        self.check_registration(memory, access)?;
        // SAFETY: the caller's promise, which fewer capabilities only make stronger.
        let region = unsafe { self.inner.register(memory, access) }?;
        self.ledger.add_region(region, memory, access, None);
        self.registrations.fetch_add(1, Ordering::Relaxed);
        Ok(region)
    }

    unsafe fn register_within(
        &mut self,
        pinned: RegionId,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<RegionId> {
        self.ledger.check_part(pinned, memory);
        self.check_registration(memory, access)?;
        // SAFETY: as in `register`.
        let region = unsafe { self.inner.register_within(pinned, memory, access) }?;
        self.ledger.add_region(region, memory, access, Some(pinned));
        Ok(region)
    }

    fn deregister(&mut self, region: RegionId) {
        self.ledger.remove_region(region);
        self.inner.deregister(region);
    }

    fn export(&mut self, region: RegionId, link: LinkId) -> Result<Key> {
        if !self.ledger.has_region(region) {
            return Err(Error::new(ErrorKind::Invalid, format_args!("{region:?} is stale")));
        }
        self.ledger.check_link(link)?;
        self.inner.export(region, link)
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        self.ledger.check_link(link)?;
        let mut remote = self.inner.import(link, key)?;
        self.ledger.add_import(remote.id, link);
        remote.access -= self.choices.hidden_access;
        remote.mapped.take_if(|_| !self.attributes.capabilities.contains(Capabilities::MAP));
        Ok(remote)
    }

    fn release(&mut self, remote: RemoteId) {
        self.ledger.remove_import(remote);
        self.inner.release(remote);
    }

    unsafe fn read(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Transfer { verb: Verb::Read, local, remote, offset }, token) }
    }

    unsafe fn write(
        &mut self,
        local: Local,
        remote: RemoteId,
        offset: usize,
        notify: Option<u32>,
        token: Token,
    ) -> Result<Post> {
        let verb = Verb::Write { notify };
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Transfer { verb, local, remote, offset }, token) }
    }

    unsafe fn atomic(
        &mut self,
        result: Local,
        remote: RemoteId,
        offset: usize,
        operation: Atomic,
        token: Token,
    ) -> Result<Post> {
        assert_eq!(result.len, 8, "an atomic operation's result is eight bytes long");
        let verb = Verb::Atomic(operation);
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Transfer { verb, local: result, remote, offset }, token) }
    }

    fn flush(&mut self, link: LinkId, token: Token) -> Result<Post> {
        self.assert_shown(Access::WRITE);
        // SAFETY: a flush has no buffer.
        unsafe { self.post(link, None, token) }
    }
}
