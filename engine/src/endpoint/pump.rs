//! Sends what is queued for each peer, until its link is busy.

use std::collections::HashMap;

use smallvec::SmallVec;
use weftlink_transport::{Post, SendOptions};

use super::lane::Lane;
use super::op::{OpId, Ops, Role};
use super::peer::{Peer, State};
use super::rma::{Exposed, Service};
use super::{Core, Endpoint, PeerId};
use crate::wire::{Header, kind};

/// Something short that the peer may be waiting for. It needs no credit.
pub(super) enum Urgent {
    /// `hold` is an op that is not complete until this has gone.
    Message { header: Header, payload: SmallVec<[u8; 32]>, hold: Option<OpId> },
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
    /// The rest of a message.
    Push(OpId),
    Serve(Service),
}

/// The link takes no more for now.
pub(super) struct Busy;

/// What it takes to send to one peer.
pub(super) struct Pump<'a> {
    pub(super) lane: &'a mut Lane,
    pub(super) peer: &'a mut Peer,
    pub(super) ops: &'a mut Ops,
    pub(super) windows: &'a mut HashMap<u64, Exposed>,

    pub(super) receiver_pulls: bool,
    /// The caller is about to post more, so the transport may batch.
    pub(super) more: bool,
    pub(super) happened: bool,
}

impl Pump<'_> {
    /// Sends one message. If it is not on its way at once, it holds `op` until it is.
    pub(super) fn post(
        &mut self,
        header: Header,
        payload: &[u8],
        op: Option<OpId>,
        more: bool,
    ) -> Result<(), Busy> {
        let options = SendOptions { token: op.map(OpId::token), more: more || self.more };
        let post = self.peer.post(self.lane, header, payload, options);
        self.note(post, op)
    }

    pub(super) fn note(&mut self, post: Post, op: Option<OpId>) -> Result<(), Busy> {
        match (post, op) {
            (Post::Busy, _) => return Err(Busy),
            (Post::Pending, Some(op)) => self.ops.hold(op),
            _ => {}
        }
        self.happened = true;
        Ok(())
    }

    fn run(&mut self) -> Result<(), Busy> {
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
        // An offer's eager part never waits for credit, so it is out before any `Push` runs.
        while let Some(&op) = self.peer.sends.front() {
            let finished = match self.ops.live(op).map(|op| op.role) {
                Some(Role::Send) => self.announce(op)?,
                Some(Role::Put) => self.put(op)?,
                Some(Role::Query(query)) => self.query(op, query)?,
                _ => true,
            };
            if !finished {
                break;
            }
            self.peer.sends.pop_front();
        }
        while let Some(&bulk) = self.peer.bulk.front() {
            match bulk {
                Bulk::Push(op) => self.push(op)?,
                Bulk::Serve(service) => self.serve(service)?,
            }
            self.peer.bulk.pop_front();
        }
        if self.peer.credit.needs_own_message() {
            self.post(Header::new(kind::CREDIT, 0, 0), &[], None, false)?;
        }
        Ok(())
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
            payload: SmallVec::from_slice(payload),
            hold,
        });
        if let Some(op) = hold {
            self.ops.hold(op);
        }
        self.activate(to);
    }
}

impl Endpoint {
    /// Serves every active peer. Returns whether anything was sent.
    #[inline(never)]
    pub(super) fn pump(&mut self) -> bool {
        let mut happened = false;
        let mut index = 0;
        while let Some(&id) = self.core.active.get(index) {
            let (sent, busy) = self.pump_peer(id, false);
            happened |= sent;
            if busy {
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
        let Core { peers, ops, windows, config, .. } = &mut self.core;
        let peer = &mut peers[id];
        if peer.state != State::Ready {
            return (false, false);
        }
        let lane = &mut self.lanes[peer.lane];
        let mut pump = Pump {
            lane,
            peer,
            ops,
            windows,
            receiver_pulls: config.receiver_pulls,
            more,
            happened: false,
        };
        let busy = pump.run().is_err();
        if let Some(error) = pump.peer.error.take() {
            self.lose_peer(id, error, true);
            return (true, false);
        }
        (pump.happened, busy)
    }
}
