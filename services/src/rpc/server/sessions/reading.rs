//! Reading what clients have sent.

use weftlink_engine::{Endpoint, PeerId};

use super::{Arrival, CLIENT_BYTES, CallKey, Open, Session, Sessions, Stage, cause_of};
use crate::rpc::ErrorKind;
use crate::rpc::clock::{MILLISECOND, NEVER, Ticks, Time};
use crate::rpc::line::{Line, Message};
use crate::rpc::wire::{self, Header, Summons, Terms};

const MALFORMED: &str = "it sent a message that is malformed or over the limit";

impl Session {
    #[inline(always)]
    fn has_slot(&self, id: u32, terms: Terms) -> bool {
        let slot = wire::slot_of(id);
        slot < terms.window as usize && !matches!(self.open.get(slot), Some(Some(_)))
    }

    /// Gives its key and its deadline.
    #[inline(always)]
    fn open_call(
        &mut self,
        Summons { id, timeout, is_one_way, .. }: Summons,
        (stage, bytes): (Stage, usize),
        ticks: &Ticks,
    ) -> (CallKey, Time) {
        let deadline = match timeout {
            wire::NO_TIMEOUT => NEVER,
            _ => ticks.deadline(Time::from(timeout) * MILLISECOND),
        };
        let slot = wire::slot_of(id);
        if self.open.len() <= slot {
            self.open.resize_with(slot + 1, || None);
        }
        self.open[slot] =
            Some(Open { id, stage, is_one_way, bytes, deadline, ending: None, waker: None });
        self.open_calls += 1;
        self.open_bytes += bytes;
        (CallKey { peer: self.line.connection.peer(), client: self.number, id }, deadline)
    }
}

impl Sessions {
    /// The short way, for a plain call that comes while nothing else needs attention. It skips the
    /// queues, and takes the place of `arrival`. After `None`, nothing has changed.
    #[inline(always)]
    pub(in crate::rpc::server) fn take_lone_call(
        &mut self,
        endpoint: &mut Endpoint,
        arrival: &mut Arrival,
    ) -> Option<()> {
        let &[peer] = endpoint.waiting_peers() else { return None };
        let is_calm = self.turns.is_empty()
            && self.busy.is_empty()
            && self.open_calls < self.capacity
            && self.close_by.is_none();
        let session = self.sessions.get_mut(peer).filter(|_| is_calm)?;
        let (Some(Header::Call(summons)), found) = session.line.peek(endpoint)? else {
            return None;
        };
        let is_plain = !summons.lends
            && found.len <= self.terms.max_message as usize
            && session.open_bytes <= CLIENT_BYTES
            && session.has_slot(summons.id, self.terms)
            && endpoint.waiting_count(peer) == 1
            && endpoint.take_whole(session.line.connection, &mut arrival.argument);
        is_plain.then_some(())?;
        (arrival.key, arrival.deadline) =
            session.open_call(summons, (Stage::Started, arrival.argument.capacity()), &self.ticks);
        (arrival.method, arrival.lent) = (summons.method, [0; 2]);
        self.open_calls += 1;
        Some(())
    }

    #[inline(never)]
    pub(super) fn tend_busy(&mut self, endpoint: &mut Endpoint) {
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

    #[inline(never)]
    pub(super) fn hear(&mut self, endpoint: &mut Endpoint, peer: PeerId) {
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
        summons @ Summons { id, method, is_one_way, lends, .. }: Summons,
        mut argument: Vec<u8>,
    ) -> Result<(), String> {
        let clients = self.sessions.len();
        let session = &mut self.sessions[peer];
        if !session.has_slot(id, self.terms) {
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
        let (key, deadline) =
            session.open_call(summons, (Stage::Queued, argument.capacity()), &self.ticks);
        self.open_calls += 1;
        session.queued.push_back(Arrival { key, method, argument, deadline, lent });
        Ok(())
    }
}

#[cold]
fn refuse(endpoint: &mut Endpoint, line: &mut Line, id: u32, kind: ErrorKind) {
    let header = Header::Reply { id, failure: Some((kind, false)) };
    line.send(endpoint, header, &mut cause_of(kind).into());
}
