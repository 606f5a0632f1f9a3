//! Sends what is queued for each peer, until its link is busy.

use std::collections::HashMap;

use weftlink_transport::{Post, SendOptions};

use super::bulk::Push;
use super::lane::Lane;
use super::op::{OpId, Ops, Role};
use super::peer::{Peer, State};
use super::rails::Route;
use super::rma::{Exposed, Service};
use super::trace::{self, Tracer};
use super::{Config, Core, Endpoint, PeerId};
use crate::wire::{Header, Payload, kind};

/// Something short that the peer may be waiting for. It needs no credit.
pub(super) enum Urgent {
    /// `hold` is an op that is not complete until this has gone.
    Message { header: Header, payload: Payload, hold: Option<OpId> },
    /// A matched receive has to get the rest of its message.
    Fetch(OpId),
}

impl Urgent {
    pub(super) fn held(&self) -> Option<OpId> {
        match self {
            Self::Message { hold, .. } => *hold,
            Self::Fetch(_) => None,
        }
    }
}

/// Something that the peer has asked for, and that may be long.
#[derive(Clone, Copy)]
pub(super) enum Bulk {
    Push(Push),
    Serve(Service),
}

/// The link takes no more for now.
pub(super) struct Busy;

/// What it takes to send to one peer.
pub(super) struct Pump<'a> {
    pub(super) lanes: &'a mut [Lane],
    pub(super) peer: &'a mut Peer,
    pub(super) ops: &'a mut Ops,
    pub(super) windows: &'a mut HashMap<u64, Exposed>,
    pub(super) tracer: &'a Tracer,
    pub(super) config: &'a Config,
    /// The caller is about to post more, so the transport may batch.
    pub(super) more: bool,
    pub(super) happened: bool,
}

impl Pump<'_> {
    /// The lane of the peer's matched traffic.
    pub(super) fn lane(&self) -> &Lane {
        &self.lanes[self.peer.lane]
    }

    /// Sends one message. If it is not on its way at once, it holds `op` until it is.
    pub(super) fn post(
        &mut self,
        header: Header,
        payload: &[u8],
        op: Option<OpId>,
        more: bool,
    ) -> Result<(), Busy> {
        self.post_by(Route::Main, (header, payload), op, more)
    }

    pub(super) fn post_by(
        &mut self,
        route: Route,
        message: (Header, &[u8]),
        op: Option<OpId>,
        more: bool,
    ) -> Result<(), Busy> {
        let paced = message.0.kind == kind::DATA && !self.config.crowded;
        let options = SendOptions::new(op.map(OpId::token), more || self.more).paced(paced);
        let post = match trace::is_on() {
            true => self.post_traced(message, options, route),
            false => self.peer.post(self.lanes, message, options, route),
        };
        self.note(post, op)?;
        self.peer.tally.link.sent.add(message.1.len());
        Ok(())
    }

    pub(super) fn note(&mut self, post: Post, op: Option<OpId>) -> Result<(), Busy> {
        match (post, op) {
            (Post::Busy, _) => {
                self.peer.tally.retries += 1;
                return Err(Busy);
            }
            (Post::Pending, Some(op)) => self.ops.hold(op),
            _ => {}
        }
        self.happened = true;
        Ok(())
    }

    /// Queues a message from within [`fetch`](Self::fetch). It goes in the same run.
    pub(super) fn tell(&mut self, header: Header, payload: Payload, hold: Option<OpId>) {
        self.peer.urgent.push_back(Urgent::Message { header, payload, hold });
        hold.into_iter().for_each(|op| self.ops.hold(op));
    }

    fn run(&mut self) -> Result<(), Busy> {
        let Some(rails) = &mut self.peer.rails else { return self.run_queues() };
        let beats = rails.send_beats(self.lanes);
        rails.repeat(self.lanes, &mut self.happened)?;
        self.run_queues().and(beats)
    }

    fn run_queues(&mut self) -> Result<(), Busy> {
        while let Some(urgent) = self.peer.urgent.pop_front() {
            let sent = match &urgent {
                Urgent::Message { header, payload, hold } => {
                    self.post(*header, payload, *hold, false)
                }
                Urgent::Fetch(op) => self.fetch(*op),
            };
            if sent.is_err() {
                self.peer.urgent.push_front(urgent);
                return Err(Busy);
            }
            if let Some(op) = urgent.held() {
                self.ops.let_go(op);
            }
        }
        // An offer's eager part never waits for credit, so it is out before any more of it.
        while let Some(&op) = self.peer.sends.front() {
            let finished = match self.ops.live(op).map(|op| op.role) {
                Some(Role::Send) => self.announce(op)?,
                Some(_) if self.ops.table[op].is_direct_access() && self.access_directly(op)? => {
                    true
                }
                Some(Role::Put) => self.put(op)?,
                Some(Role::Query(query)) => self.query(op, query)?,
                _ => true,
            };
            if !finished {
                break;
            }
            self.peer.sends.pop_front();
            if trace::is_on() {
                self.trace_dequeue(op);
            }
        }
        let writes = if self.peer.writes.is_empty() { Ok(()) } else { self.post_writes() };
        while let Some(&bulk) = self.peer.bulk.front() {
            match bulk {
                Bulk::Push(push) => self.push(push)?,
                Bulk::Serve(service) => self.serve(service)?,
            }
            self.peer.bulk.pop_front();
        }
        if self.peer.credit.needs_own_message() {
            self.post(Header::new(kind::CREDIT, 0, 0), &[], None, false)?;
        }
        writes
    }
}

impl Core {
    /// Queues a message that needs no credit.
    pub(super) fn tell(&mut self, to: PeerId, header: Header, payload: &[u8], hold: Option<OpId>) {
        let Some(peer) = self.peers.get_mut(to).filter(|peer| peer.state == State::Ready) else {
            return;
        };
        peer.urgent.push_back(Urgent::Message {
            header,
            payload: Payload::from_slice(payload),
            hold,
        });
        if let Some(op) = hold {
            self.ops.hold(op);
        }
        self.activate(to);
    }

    /// The same, for a peer that the caller may have yet to connect.
    pub(super) fn tell_once_linked(&mut self, to: PeerId, header: Header, payload: &[u8]) {
        if !self.is_gone(to) {
            let payload = Payload::from_slice(payload);
            self.peers[to].urgent.push_back(Urgent::Message { header, payload, hold: None });
            self.activate(to);
        }
    }
}

impl Endpoint {
    /// Serves every active peer. Returns whether anything was sent.
    #[inline(never)]
    pub(super) fn pump(&mut self) -> bool {
        let mut happened = self.core.ops.stagings.is_busy() && self.core.reap_copies();
        let mut index = 0;
        while let Some(&id) = self.core.active.get(index) {
            let (sent, busy) = self.pump_peer(id, false);
            happened |= sent;
            // An active peer keeps the copies polled.
            if busy || self.core.ops.stagings.is_busy() {
                index += 1;
            } else {
                self.core.peers[id].active = false;
                self.core.active.swap_remove(index);
            }
        }
        happened
    }

    /// Sends what a peer has queued without waiting for the next poll.
    pub(super) fn pump_now(&mut self, id: PeerId, more: bool) {
        self.core.ops.stirred = true;
        if self.pump_peer(id, more).1 {
            self.core.activate(id);
        }
    }

    /// Returns whether anything was sent, and whether the link is busy.
    fn pump_peer(&mut self, id: PeerId, more: bool) -> (bool, bool) {
        if self.core.peers[id].has_doomed_rail() {
            self.close_doomed_rails(id);
        }
        let Core { peers, ops, windows, config, tracer, .. } = &mut self.core;
        let peer = &mut peers[id];
        if peer.state != State::Ready {
            return (false, false);
        }
        let mut pump = Pump {
            lanes: &mut self.lanes,
            peer,
            ops,
            windows,
            tracer,
            config,
            more,
            happened: false,
        };
        let busy = pump.run().is_err();
        pump.count_registrations();
        if let Some(error) = pump.peer.error.take() {
            self.lose_peer(id, error, true);
            return (true, false);
        }
        let is_doomed = pump.peer.has_doomed_rail();
        (pump.happened || is_doomed, busy || is_doomed)
    }
}
