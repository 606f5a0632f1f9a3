//! The clients of one polling thread, and their open calls.
//!
//! Calls are read as they come, so that deadlines start and cancellations are seen. Each client has
//! a queue of its own, and the clients take turns.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use slotmap::SecondaryMap;
use weftlink_engine::{Connection, Endpoint, PeerId};
use weftlink_tracing::events;

use super::transfers::Transfers;
use crate::rpc::clock::{self, MILLISECOND, NEVER, Ticks, Time};
use crate::rpc::hub::{State, Woken};
use crate::rpc::line::{Line, Message, Spare};
use crate::rpc::wire::{self, Header, Summons, Terms};
use crate::rpc::{Error, ErrorKind};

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

    /// Acts on all that has happened. Returns whether the kernel has ticked.
    #[inline(always)]
    pub(super) fn advance(&mut self, endpoint: &mut Endpoint) -> bool {
        let has_ticked = self.ticks.look();
        if has_ticked {
            self.on_tick(endpoint);
        }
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
        has_ticked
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

    #[inline(never)]
    fn tend_busy(&mut self, endpoint: &mut Endpoint) {
        for index in (0..self.busy.len()).rev() {
            let peer = self.busy[index];
            let session = &mut self.sessions[peer];
            session.line.flush(endpoint);
            let message = session.line.finish(endpoint);
            if session.line.is_idle() {
                session.is_busy = false;
                self.busy.swap_remove(index);
            }
            match message.map_or(Ok(()), |message| self.on_message(endpoint, peer, message)) {
                Ok(()) => self.enlist(peer),
                Err(cause) => self.expel(endpoint, peer, &cause),
            }
        }
    }

    #[inline(always)]
    fn hear(&mut self, endpoint: &mut Endpoint, peer: PeerId) {
        match self.read_all(endpoint, peer) {
            Ok(()) => self.enlist(peer),
            Err(cause) => self.expel(endpoint, peer, &cause),
        }
    }

    #[inline(always)]
    fn read_all(&mut self, endpoint: &mut Endpoint, peer: PeerId) -> Result<(), String> {
        while let Some(session) = self.sessions.get_mut(peer)
            && !session.is_clogged()
            && let Some((header, found)) = session.line.peek(endpoint)
        {
            let longest = match header {
                Some(Header::Call(_)) if session.open_bytes > CLIENT_BYTES => break,
                Some(Header::Call(call)) => {
                    self.terms.max_message as usize + usize::from(call.lends) * wire::PAIR_BYTES
                }
                // Its receive has been withdrawn.
                Some(Header::Pulled { .. }) => {
                    endpoint.discard_waiting(session.line.connection, found.tag);
                    continue;
                }
                _ => 0,
            };
            let header = header.filter(|_| found.len <= longest).ok_or(MALFORMED)?;
            let received = session.line.receive(endpoint, (header, found.len), &mut self.spare);
            if let Some(message) = received.map_err(|cause| cause.to_string())? {
                self.on_message(endpoint, peer, message)?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn on_message(
        &mut self,
        endpoint: &mut Endpoint,
        peer: PeerId,
        (header, bytes): Message,
    ) -> Result<(), String> {
        match header {
            Header::Call(summons) => self.on_call(endpoint, peer, summons, bytes),
            Header::Cancel { id } => {
                let session = &mut self.sessions[peer];
                let key = CallKey { peer, client: session.number, id };
                match session.call(id) {
                    Some(_) => self.give_up(endpoint, key, ErrorKind::Cancelled),
                    None => refuse(endpoint, &mut session.line, id, ErrorKind::Cancelled),
                }
                Ok(())
            }
            _ => Err(MALFORMED.into()),
        }
    }

    #[inline(always)]
    fn on_call(
        &mut self,
        endpoint: &mut Endpoint,
        peer: PeerId,
        Summons { id, method, timeout, is_one_way, lends }: Summons,
        mut argument: Vec<u8>,
    ) -> Result<(), String> {
        let clients = self.sessions.len();
        let (session, slot) = (&mut self.sessions[peer], wire::slot_of(id));
        if slot >= self.terms.window as usize || matches!(session.open.get(slot), Some(Some(_))) {
            return Err("it has made more calls than its window allows".into());
        }
        // There is room for one call of each client, however many the others have.
        let room = self.capacity + if session.open_calls == 0 { clients } else { 0 };
        if self.close_by.is_some() || self.open_calls >= room && !is_one_way {
            let kind = self.close_by.map_or(ErrorKind::Busy, |_| ErrorKind::ShuttingDown);
            refuse(endpoint, &mut session.line, id, kind);
            return Ok(());
        }
        let lent = if lends { wire::pop_pair(&mut argument).ok_or(MALFORMED)? } else { [0; 2] };
        let deadline = match timeout {
            wire::NO_TIMEOUT => NEVER,
            _ => self.ticks.deadline(Time::from(timeout) * MILLISECOND),
        };
        if session.open.len() <= slot {
            session.open.resize_with(slot + 1, || None);
        }
        let (stage, bytes) = (Stage::Queued, argument.capacity());
        session.open[slot] =
            Some(Open { id, stage, is_one_way, bytes, deadline, ending: None, waker: None });
        session.open_calls += 1;
        session.open_bytes += bytes;
        self.open_calls += 1;
        let key = CallKey { peer, client: session.number, id };
        session.queued.push_back(Arrival { key, method, argument, deadline, lent });
        Ok(())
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

    /// Notes that nobody wants a call's reply. It stays open until it has had one.
    #[cold]
    fn give_up(&mut self, endpoint: &mut Endpoint, key: CallKey, kind: ErrorKind) {
        let open = self.sessions[key.peer].call(key.id);
        let Some(open) = open.filter(|open| open.ending.is_none()) else { return };
        open.ending = Some(kind);
        self.woken.add(&mut open.waker);
        if open.stage == Stage::Started {
            self.cancelled.push(key);
            let error = Error::after_running(kind, cause_of(kind));
            self.transfers.fail(endpoint, |it| it.call == key, &error, &mut self.woken);
        }
    }

    /// Finds the calls that are late, and the clients that are gone.
    #[cold]
    fn sweep(&mut self, endpoint: &mut Endpoint) {
        let (now, mut ending, mut gone) = (clock::now(), Vec::new(), Vec::new());
        for (peer, session) in &self.sessions {
            if session.line.check(endpoint).is_err() {
                // Its one-way calls still run.
                let keys = session.keys(|open| !open.is_one_way);
                ending.extend(keys.into_iter().map(|key| (key, ErrorKind::ConnectionLost)));
                let has_more = !session.queued.is_empty()
                    || session.line.is_receiving()
                    || session.line.peek(endpoint).is_some();
                let is_running = |open: &Open| open.is_one_way && open.deadline > now;
                let has_more = has_more || !session.keys(is_running).is_empty();
                // A new peer may be about to get its place.
                let is_removed = endpoint.counters(peer).is_err();
                gone.extend((!has_more || is_removed).then_some(peer));
            } else if session.open_calls > 0 {
                let keys = session.keys(|open| open.deadline <= now);
                ending.extend(keys.into_iter().map(|key| (key, ErrorKind::Timeout)));
            }
        }
        ending.into_iter().for_each(|(key, kind)| self.give_up(endpoint, key, kind));
        gone.into_iter().for_each(|peer| self.close(endpoint, peer));
    }

    #[cold]
    fn expel(&mut self, endpoint: &mut Endpoint, peer: PeerId, cause: &str) {
        log::warn!("a server disconnects {}: {cause}", endpoint.name(peer));
        self.close(endpoint, peer);
    }

    fn close(&mut self, endpoint: &mut Endpoint, peer: PeerId) {
        let keys = self.sessions.get(peer).map(|it| it.keys(|_| true)).unwrap_or_default();
        keys.into_iter().for_each(|key| self.give_up(endpoint, key, ErrorKind::ConnectionLost));
        let Some(session) = self.sessions.remove(peer) else { return };
        self.open_calls -= session.queued.len();
        self.turns.retain(|&other| other != peer);
        self.busy.retain(|&other| other != peer);
        session.line.hang_up(endpoint);
    }

    /// Whether every call has had its reply, and that has left.
    pub(super) fn is_drained(&self) -> bool {
        self.open_calls == 0 && self.busy.is_empty()
    }

    pub(super) fn close_all(&mut self, endpoint: &mut Endpoint) {
        for peer in Vec::from_iter(self.sessions.keys()) {
            let session = &mut self.sessions[peer];
            let has_told_all = session.line.backlog() == 0 && !session.line.has_gap;
            if has_told_all && session.open_calls == session.queued.len() {
                session.line.send(endpoint, Header::Drained, &mut Vec::new());
            }
            self.close(endpoint, peer);
        }
    }
}

const MALFORMED: &str = "it sent a message that is malformed or over the limit";

pub(super) fn cause_of(kind: ErrorKind) -> &'static str {
    match kind {
        ErrorKind::Busy => "the server is full; try again later, or raise its capacity",
        ErrorKind::ShuttingDown => "the server is shutting down",
        ErrorKind::Timeout => "its deadline has passed at the server",
        ErrorKind::Cancelled => "the client has cancelled it",
        _ => "the connection has ended",
    }
}

#[cold]
fn refuse(endpoint: &mut Endpoint, line: &mut Line, id: u32, kind: ErrorKind) {
    let header = Header::Reply { id, failure: Some((kind, false)) };
    line.send(endpoint, header, &mut cause_of(kind).into());
}

impl CallKey {
    pub(super) fn peer(self) -> PeerId {
        self.peer
    }
}
