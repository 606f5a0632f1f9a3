//! The clients of one polling thread, and their open calls.
//!
//! Calls are read as they come, so that deadlines start and cancellations are seen. Each client has
//! a queue of its own, and the clients take turns.

mod ending;
mod reading;

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use slotmap::SecondaryMap;
use weftlink_engine::{Connection, Endpoint, PeerId};
use weftlink_tracing::events;

use super::transfers::Transfers;
use crate::rpc::ErrorKind;
use crate::rpc::clock::{MILLISECOND, Ticks, Time};
use crate::rpc::hub::{State, Woken};
use crate::rpc::line::{Line, Spare};
use crate::rpc::wire::{self, Header, Terms};

/// While a client has this much in open arguments, or in replies that it has not taken, its calls
/// are left unread. The engine's credit then holds it back.
const CLIENT_BYTES: usize = 4 << 20;
const SWEEP_EVERY: Time = 100 * MILLISECOND;

/// Names a call for ever.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct CallKey {
    peer: PeerId,
    pub(super) client: u64,
    pub(super) id: u32,
}

/// A call, as its handler gets it.
#[derive(Default)]
pub(super) struct Arrival {
    pub(super) key: CallKey,
    pub(super) method: u64,
    pub(super) argument: Vec<u8>,
    pub(super) deadline: Time,
    /// The lengths of its input and of its output.
    pub(super) lent: [u64; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    Started,
}

pub(super) struct Open {
    id: u32,
    stage: Stage,
    is_one_way: bool,
    bytes: usize,
    deadline: Time,
    /// Why nobody wants its reply any more.
    pub(super) ending: Option<ErrorKind>,
    pub(super) waker: Option<Waker>,
}

pub(super) struct Session {
    /// No other client of this process has it.
    number: u64,
    pub(super) line: Line,
    /// By slot.
    open: Vec<Option<Open>>,
    open_calls: usize,
    open_bytes: usize,
    queued: VecDeque<Arrival>,
    has_turn: bool,
    is_busy: bool,
}

impl Session {
    #[inline(always)]
    fn is_clogged(&self) -> bool {
        self.line.backlog() > CLIENT_BYTES
    }

    #[inline(always)]
    fn call(&mut self, id: u32) -> Option<&mut Open> {
        self.open.get_mut(wire::slot_of(id))?.as_mut().filter(|open| open.id == id)
    }

    fn keys(&self, is_meant: impl Fn(&Open) -> bool) -> Vec<CallKey> {
        let (peer, client) = (self.line.connection.peer(), self.number);
        let meant = self.open.iter().flatten().filter(|it| it.ending.is_none() && is_meant(it));
        meant.map(|open| CallKey { peer, client, id: open.id }).collect()
    }
}

#[derive(Default)]
pub(super) struct Sessions {
    terms: Terms,
    capacity: usize,
    sessions: SecondaryMap<PeerId, Session>,
    /// The clients that have calls queued.
    turns: VecDeque<PeerId>,
    /// Those whose lines are not idle.
    busy: Vec<PeerId>,
    /// It counts the calls of clients that have gone, too.
    open_calls: usize,
    pub(super) transfers: Transfers,
    /// The started calls that have been given up since the poller last looked.
    pub(super) cancelled: Vec<CallKey>,
    pub(super) woken_tasks: Vec<usize>,
    /// Once the server is shutting down, when it stops waiting.
    pub(super) close_by: Option<Time>,
    pub(super) ticks: Ticks,
    next_sweep: Time,
    heard: Vec<PeerId>,
    pub(super) spare: Spare,
    pub(super) woken: Woken,
}

impl State for Sessions {
    #[inline(always)]
    fn woken(&mut self) -> &mut Woken {
        &mut self.woken
    }
}

impl Sessions {
    pub(super) fn new(terms: Terms, capacity: usize) -> Self {
        Self { terms, capacity, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.sessions.len()
    }

    /// Greets a client, or sends it on to another port.
    pub(super) fn add(
        &mut self,
        endpoint: &mut Endpoint,
        connection: Connection,
        port: Option<u16>,
    ) {
        static LAST_NUMBER: AtomicU64 = AtomicU64::new(0);
        // The new peer may have the place of one that is gone.
        self.sweep(endpoint);
        let peer = connection.peer();
        self.close(endpoint, peer);
        let mut line = Line::new(connection);
        let greeting = port.map_or(Header::Welcome(self.terms), |port| Header::Redirect { port });
        line.send(endpoint, greeting, &mut Vec::new());
        let session = Session {
            number: LAST_NUMBER.fetch_add(1, Relaxed) + 1,
            line,
            open: Vec::new(),
            open_calls: 0,
            open_bytes: 0,
            queued: VecDeque::new(),
            has_turn: false,
            is_busy: false,
        };
        self.sessions.insert(peer, session);
        self.enlist(peer);
    }

    /// Puts a client on the lists that it belongs on.
    #[inline(always)]
    pub(super) fn enlist(&mut self, peer: PeerId) {
        let Some(session) = self.sessions.get_mut(peer) else { return };
        if !session.is_busy && !session.line.is_idle() {
            session.is_busy = true;
            self.busy.push(peer);
        }
        if !session.has_turn && !session.queued.is_empty() && !session.is_clogged() {
            session.has_turn = true;
            self.turns.push_back(peer);
        }
    }

    #[inline(always)]
    pub(super) fn session_of(&mut self, key: CallKey) -> Option<&mut Session> {
        self.sessions.get_mut(key.peer).filter(|session| session.number == key.client)
    }

    /// Why nobody wants this call's reply any more. Until there is a reason, `waker` waits for one.
    pub(super) fn ending_of(&mut self, key: CallKey, waker: Option<&Waker>) -> Option<ErrorKind> {
        let session = self.sessions.get_mut(key.peer).filter(|it| it.number == key.client);
        let Some(open) = session.and_then(|session| session.call(key.id)) else {
            return Some(ErrorKind::ConnectionLost);
        };
        if let Some(waker) = waker.filter(|_| open.ending.is_none()) {
            self.woken.replace(&mut open.waker, waker);
        }
        open.ending
    }

    /// Returns whether the kernel has ticked. [`advance`](Self::advance) must follow.
    #[inline(always)]
    pub(super) fn look_at_clock(&mut self, endpoint: &mut Endpoint) -> bool {
        let has_ticked = self.ticks.look();
        if has_ticked {
            self.on_tick(endpoint);
        }
        has_ticked
    }

    /// Acts on all that has happened.
    #[inline(always)]
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint) {
        if !self.busy.is_empty() {
            self.tend_busy(endpoint);
        }
        if endpoint.has_waiting() {
            if let [peer] = *endpoint.waiting_peers() {
                self.hear(endpoint, peer);
            } else {
                let mut heard = std::mem::take(&mut self.heard);
                heard.extend_from_slice(endpoint.waiting_peers());
                heard.drain(..).for_each(|peer| self.hear(endpoint, peer));
                self.heard = heard;
            }
        }
        self.transfers.reap(endpoint, &mut self.woken);
    }

    /// A thread that always has a call to run would not poll otherwise.
    #[cold]
    fn on_tick(&mut self, endpoint: &mut Endpoint) {
        endpoint.catch_up();
        self.transfers.expire(endpoint, self.ticks.last(), &mut self.woken);
        if self.ticks.last() >= self.next_sweep {
            self.next_sweep = self.ticks.last() + SWEEP_EVERY;
            self.sweep(endpoint);
        }
    }

    /// The oldest call of the client whose turn it is.
    #[inline(always)]
    pub(super) fn next_call(&mut self, endpoint: &mut Endpoint) -> Option<Arrival> {
        loop {
            let peer = self.turns.pop_front()?;
            let session = &mut self.sessions[peer];
            session.has_turn = false;
            if session.is_clogged() {
                continue;
            }
            let Some(arrival) = session.queued.pop_front() else { continue };
            let Some(open) = session.call(arrival.key.id) else { continue };
            let is_late = arrival.deadline < self.ticks.last();
            let Some(kind) = open.ending.or(is_late.then_some(ErrorKind::Timeout)) else {
                open.stage = Stage::Started;
                self.enlist(peer);
                return Some(arrival);
            };
            let mut cause = cause_of(kind).into();
            self.reply(endpoint, arrival.key, Some((kind, false)), &mut cause);
        }
    }

    /// Closes a call. Each that `next_call` has given gets this once.
    #[inline(always)]
    pub(super) fn reply(
        &mut self,
        endpoint: &mut Endpoint,
        key: CallKey,
        failure: Option<(ErrorKind, bool)>,
        bytes: &mut Vec<u8>,
    ) {
        self.open_calls -= 1;
        let session = self.sessions.get_mut(key.peer).filter(|it| it.number == key.client);
        let Some(session) = session else { return };
        let Some(mut open) = session.open[wire::slot_of(key.id)].take() else { return };
        if open.is_one_way || open.ending == Some(ErrorKind::Cancelled) {
            bytes.clear();
        }
        if weftlink_tracing::is_on() && open.stage == Stage::Started {
            let (origin, peer) = (endpoint.trace_origin(), endpoint.trace_rank(key.peer));
            let (size, failed) = (bytes.len() as u64, failure.is_some().into());
            events::HandlingEnd { origin, peer, size, request: key.id.into(), failed }.record();
        }
        session.line.send(endpoint, Header::Reply { id: key.id, failure }, bytes);
        session.open_calls -= 1;
        session.open_bytes -= open.bytes;
        self.woken.add(&mut open.waker);
        self.enlist(key.peer);
    }

    #[cold]
    pub(super) fn trace_begin(endpoint: &Endpoint, arrival: &Arrival, name: &str) {
        let (origin, peer) = (endpoint.trace_origin(), endpoint.trace_rank(arrival.key.peer));
        let (size, request) = (arrival.argument.len() as u64, arrival.key.id.into());
        events::HandlingBegin { origin, peer, name, size, request }.record();
    }
}

pub(super) fn cause_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Busy => "the server is full; try again later, or raise its max_calls_per_thread",
        ErrorKind::ShuttingDown => "the server is shutting down",
        ErrorKind::Timeout => "its deadline has passed at the server",
        ErrorKind::Cancelled => "the client has cancelled it",
        _ => "the connection has ended",
    }
}

impl CallKey {
    pub(super) fn peer(self) -> PeerId {
        self.peer
    }
}
