//! A client's calls, from their start until their results are taken.
//!
//! A call waits in the queue until there is a connection with room in its window. It is sent once,
//! and keeps its slot until the server has replied, even if its caller has given it up.

mod at_once;
mod lending;
mod reading;
mod trace;

use std::collections::VecDeque;
use std::task::Waker;

use slab::Slab;
use weftlink_engine::{Endpoint, RawBuffer, Ticket};

use self::reading::{lost, malformed};
use self::trace::Trace;
use crate::rpc::clock::{self, MILLISECOND, NEVER, Ticks, Time};
use crate::rpc::hub::{State, Woken};
use crate::rpc::line::{Line, Spare};
use crate::rpc::wire::{self, Header, Summons, Terms};
use crate::rpc::{Error, ErrorKind, Result, Span};

/// What a caller asks for.
pub(super) struct Order {
    pub(super) method: u64,
    pub(super) argument: Argument,
    /// The input and the output. Their lengths are already at the end of the argument.
    pub(super) lent: Option<Box<[Span; 2]>>,
    pub(super) timeout: Time,
    pub(super) is_one_way: bool,
}

pub(super) enum Argument {
    /// Its caller waits, so it leaves at once.
    Borrowed(*const [u8]),
    /// It may be one of many, and wait for the next poll.
    Owned(Vec<u8>),
}

// SAFETY: the bytes are lent to the client, not to a thread.
unsafe impl Send for Argument {}

impl Argument {
    #[inline(always)]
    fn bytes(&self) -> *const [u8] {
        match self {
            Self::Borrowed(bytes) => *bytes,
            Self::Owned(bytes) => bytes.as_slice(),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Moving {
    Argument,
    Input,
    Output,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    /// With this id.
    Sent(u32),
    /// A one-way call with this id, whose argument may still be on its way.
    Leaving(u32),
    Over,
}

struct Entry {
    order: Order,
    stage: Stage,
    deadline: Time,
    /// The operations that may be using its buffers.
    tickets: Vec<(Ticket, Moving)>,
    result: Option<Result<Vec<u8>>>,
    waker: Option<Waker>,
    trace: Option<Box<Trace>>,
}

impl Entry {
    #[inline(always)]
    fn new(order: Order, stage: Stage, deadline: Time) -> Self {
        Self { order, stage, deadline, tickets: Vec::new(), result: None, waker: None, trace: None }
    }

    /// A failure does not wait for the transfers, which its taker ends.
    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.result.as_ref().is_some_and(|result| self.tickets.is_empty() || result.is_err())
    }
}

/// A call that has been taken out.
pub(super) struct Ended {
    pub(super) result: Result<Vec<u8>>,
    /// Operations that have to be ended before the argument and the lent buffers are free.
    pub(super) stalled: Option<Box<(Vec<Ticket>, Argument)>>,
}

#[derive(Default)]
pub(super) struct Calls {
    line: Option<Line>,
    terms: Terms,
    pub(super) is_dialling: bool,
    pub(super) is_stopping: bool,
    entries: Slab<Entry>,
    queued: VecDeque<usize>,
    /// For each slot, its call's id, and that call's key while someone waits for the reply.
    window: Slab<(u32, Option<usize>)>,
    /// The calls that have tickets.
    moving: Vec<usize>,
    sent: u32,
    /// No deadline is sooner.
    pub(super) next_deadline: Time,
    /// How many calls have a waker.
    pub(super) awaited: usize,
    ticks: Ticks,
    pub(super) spare: Spare,
    woken: Woken,
}

impl State for Calls {
    #[inline(always)]
    fn woken(&mut self) -> &mut Woken {
        &mut self.woken
    }
}

impl Calls {
    /// Gives the call's key and its deadline.
    ///
    /// # Safety
    /// What the order points to stays valid until the call has been taken out, and its stalled
    /// operations have been ended.
    pub(super) unsafe fn start(
        &mut self,
        endpoint: &mut Endpoint,
        name: &str,
        order: Order,
    ) -> (usize, Time) {
        self.catch_up_on_a_new_tick(endpoint);
        let (timeout, deadline) = (order.timeout, self.ticks.deadline(order.timeout));
        self.next_deadline = self.next_deadline.min(deadline);
        let key = self.entries.insert(Entry::new(order, Stage::Queued, deadline));
        if weftlink_tracing::is_on() {
            self.entries[key].trace = Some(Trace::new(name));
        }
        if self.queued.is_empty() && self.has_room() {
            self.send(endpoint, key, timeout);
        } else {
            self.queued.push_back(key);
        }
        (key, deadline)
    }

    /// A server that has gone meanwhile should show now, while a call has certainly not run.
    #[inline(always)]
    fn catch_up_on_a_new_tick(&mut self, endpoint: &mut Endpoint) {
        if self.ticks.look() {
            endpoint.catch_up();
            self.advance(endpoint);
        }
    }

    /// The header of a call that is to have the next slot of the window.
    #[inline(always)]
    fn summons(&self, order: &Order, time_left: Time) -> Summons {
        Summons {
            id: self.sent << wire::SLOT_BITS | self.window.vacant_key() as u32,
            method: order.method,
            timeout: time_left.div_ceil(MILLISECOND).min(wire::NO_TIMEOUT.into()) as u32,
            is_one_way: order.is_one_way,
            lends: order.lent.is_some(),
        }
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.line.is_some() && self.window.len() < self.terms.window as usize
    }

    fn send(&mut self, endpoint: &mut Endpoint, key: usize, time_left: Time) {
        let summons @ Summons { id, is_one_way, lends, .. } =
            self.summons(&self.entries[key].order, time_left);
        let (entry, Some(line)) = (&mut self.entries[key], &self.line) else { return };
        let (argument, header) = (&entry.order.argument, Header::Call(summons));
        let bytes = argument.bytes();
        let len = bytes.len() - usize::from(lends) * wire::PAIR_BYTES;
        if len > self.terms.max_message as usize || time_left == 0 {
            return self.refuse(key, len);
        }
        self.sent = self.sent.wrapping_add(1);
        if let Some(trace) = &mut entry.trace {
            trace.begin(endpoint, line, id, len);
        }
        let may_batch = matches!(argument, Argument::Owned(_));
        // SAFETY: the promise to `start`.
        let ticket = match unsafe { line.post(endpoint, header, RawBuffer::host(bytes), may_batch) }
        {
            Ok(ticket) => ticket,
            Err(cause) => {
                self.queued.push_front(key);
                // Replies may have come before the end.
                self.read(endpoint);
                return self.lose(endpoint, &lost(cause));
            }
        };
        self.window.insert((id, None));
        self.await_reply(key, (id, is_one_way), ticket);
    }

    /// For a call that has been posted, and has its slot.
    #[inline(always)]
    fn await_reply(&mut self, key: usize, (id, is_one_way): (u32, bool), ticket: Ticket) {
        self.window[wire::slot_of(id)].1 = (!is_one_way).then_some(key);
        self.entries[key].stage = Stage::Sent(id);
        self.watch(key, ticket, Moving::Argument);
        if is_one_way {
            self.settle(key, Ok(Vec::new()));
            self.entries[key].stage = Stage::Leaving(id);
        }
    }

    #[cold]
    fn refuse(&mut self, key: usize, len: usize) {
        let limit = self.terms.max_message as usize;
        let cause = format!(
            "its argument has {len} bytes, and the server's limit is {limit}; \
             lend it, or raise the server's max_message_bytes"
        );
        let error = match len > limit {
            true => Error::before_running(ErrorKind::TooLarge, cause),
            false => Error::before_running(ErrorKind::Timeout, "its deadline had passed"),
        };
        self.settle(key, Err(error));
    }

    #[inline(always)]
    fn watch(&mut self, key: usize, ticket: Ticket, what: Moving) {
        if ticket != Ticket::DONE {
            let tickets = &mut self.entries[key].tickets;
            self.moving.extend(tickets.is_empty().then_some(key));
            tickets.push((ticket, what));
        }
    }

    #[inline(always)]
    fn settle(&mut self, key: usize, result: Result<Vec<u8>>) {
        let entry = &mut self.entries[key];
        (entry.stage, entry.result) = (Stage::Over, Some(result));
        self.wake_if_ready(key);
    }

    #[inline(always)]
    fn wake_if_ready(&mut self, key: usize) {
        let entry = &mut self.entries[key];
        if entry.waker.is_some() && entry.is_ready() {
            self.awaited -= 1;
            self.woken.add(&mut entry.waker);
        }
    }

    pub(super) fn wake_when_ready(&mut self, key: usize, waker: &Waker) {
        let place = &mut self.entries[key].waker;
        self.awaited += usize::from(place.is_none());
        self.woken.replace(place, waker);
    }

    /// Fails a call unless it is ready, and tells the server if that has it.
    #[cold]
    pub(super) fn give_up(
        &mut self,
        endpoint: &mut Endpoint,
        key: usize,
        kind: ErrorKind,
        cause: &str,
    ) {
        let entry = &self.entries[key];
        if entry.is_ready() {
            return;
        }
        entry.tickets.iter().for_each(|&(ticket, _)| endpoint.withdraw(ticket));
        let stage = entry.stage;
        match (stage, &mut self.line) {
            (Stage::Queued, _) => {
                let place = self.queued.iter().position(|&queued| queued == key);
                place.and_then(|place| self.queued.remove(place));
            }
            (Stage::Sent(id) | Stage::Leaving(id), Some(line)) => {
                if let Some(slot) = self.window.get_mut(wire::slot_of(id)).filter(|it| it.0 == id) {
                    slot.1 = None;
                    line.send(endpoint, Header::Cancel { id }, &mut Vec::new());
                }
            }
            _ => {}
        }
        self.settle(key, Err(Error::new(kind, stage != Stage::Queued, cause)));
        endpoint.stir();
    }

    /// Fails the calls whose deadlines have passed.
    #[cold]
    pub(super) fn expire(&mut self, endpoint: &mut Endpoint) {
        let now = clock::now();
        if now < self.next_deadline {
            return;
        }
        let unready = || self.entries.iter().filter(|(_, entry)| !entry.is_ready());
        let late = Vec::from_iter(unready().filter(|it| it.1.deadline <= now).map(|it| it.0));
        let later = unready().map(|(_, entry)| entry.deadline).filter(|&deadline| deadline > now);
        self.next_deadline = later.min().unwrap_or(NEVER);
        for key in late {
            let Entry { order, stage, .. } = &self.entries[key];
            let awaited = match (stage, &self.line) {
                (Stage::Queued, None) => "a connection",
                (Stage::Queued, Some(_)) => "the server to answer earlier calls",
                _ => "the server",
            };
            let after = std::time::Duration::from_nanos(order.timeout);
            let cause = format!("it timed out after {after:?} waiting for {awaited}");
            self.give_up(endpoint, key, ErrorKind::Timeout, &cause);
        }
    }

    #[inline(always)]
    pub(super) fn is_ready(&self, key: usize) -> bool {
        self.entries[key].is_ready()
    }

    /// Takes a call out, if it is ready.
    #[inline(always)]
    pub(super) fn take(&mut self, endpoint: &mut Endpoint, key: usize) -> Option<Ended> {
        if !self.is_ready(key) {
            return None;
        }
        let Entry { order, tickets, result, trace, .. } = self.entries.remove(key);
        let result = result?;
        if let Some(trace) = trace {
            trace.end(endpoint, result.is_err());
        }
        let mut stalled = None;
        if !tickets.is_empty() {
            self.moving.retain(|&moving| moving != key);
            let mut tickets = Vec::from_iter(tickets.into_iter().map(|(ticket, _)| ticket));
            tickets.iter().for_each(|&ticket| endpoint.withdraw(ticket));
            tickets.retain(|&ticket| endpoint.take(ticket).is_none());
            stalled = (!tickets.is_empty()).then(|| Box::new((tickets, order.argument)));
        }
        Some(Ended { result, stalled })
    }

    /// Acts on all that has happened.
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint) {
        if endpoint.has_waiting() || self.line.as_ref().is_some_and(Line::is_receiving) {
            self.read(endpoint);
        }
        if !self.moving.is_empty() {
            self.reap(endpoint);
        }
        if let Some(line) = &mut self.line {
            line.flush(endpoint);
            if let Err(cause) = line.check(endpoint) {
                self.lose(endpoint, &lost(cause));
            }
        }
        if !self.queued.is_empty() {
            self.send_queued(endpoint);
        }
    }

    #[inline(never)]
    fn send_queued(&mut self, endpoint: &mut Endpoint) {
        while self.has_room()
            && let Some(key) = self.queued.pop_front()
        {
            self.send(endpoint, key, self.entries[key].deadline.saturating_sub(clock::now()));
        }
    }

    pub(super) fn has_queued(&self) -> bool {
        !self.queued.is_empty()
    }

    /// If this says so, the caller has to dial, and then to call [`end_dialling`](Self::end_dialling).
    #[inline(always)]
    pub(super) fn must_dial(&mut self) -> bool {
        self.line.is_none() && self.has_queued() && !std::mem::replace(&mut self.is_dialling, true)
    }

    /// `None` leaves it to the next thread that waits.
    pub(super) fn end_dialling(
        &mut self,
        endpoint: &mut Endpoint,
        made: weftlink_engine::Result<Option<(Line, Terms)>>,
    ) {
        self.is_dialling = false;
        match made {
            Ok(Some((line, terms))) => (self.line, self.terms) = (Some(line), terms),
            Ok(None) => {}
            Err(cause) => {
                let error = Error::before_running(ErrorKind::NoConnection, cause);
                while let Some(key) = self.queued.pop_front() {
                    self.settle(key, Err(error.clone()));
                }
            }
        }
        self.advance(endpoint);
        endpoint.stir();
    }

    pub(super) fn backend(&self, endpoint: &Endpoint) -> Option<String> {
        Some(endpoint.route(self.line.as_ref()?.connection.peer()).ok()?.0.to_owned())
    }
}
