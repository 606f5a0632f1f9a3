//! Giving up: on one operation, or on a context, whose other users are then told.

use super::op::{OpId, Role, Stage};
use super::peer::State;
use super::{Core, Endpoint, Fault, PeerId, Ticket, trace};
use crate::wire::{self, Abort, Header, kind, verdict};
use crate::{Error, PeerName, Result};

const MAX_ABORTED_CONTEXTS: usize = 1 << 16;
const MAX_CAUSE_BYTES: usize = 768;

pub(super) struct AbortedContext {
    context: u32,
    first_tag: u64,
    error: Error,
    /// Whether this endpoint passes it on.
    announced: bool,
}

impl AbortedContext {
    fn message(&self) -> (Header, wire::Payload) {
        let (cause, culprit, text) = match &self.error {
            Error::PeerLost { peer, cause } => (Abort::PEER_LOST, Some(*peer), cause.clone()),
            Error::Abandoned { peer, cause } => (Abort::ABANDONED, Some(*peer), cause.clone()),
            Error::Mismatch(calls) => (Abort::MISMATCH, None, calls.clone()),
            other => (Abort::ABANDONED, None, other.to_string()),
        };
        let rank = if let Some(PeerName::Rank(rank)) = culprit { rank as u64 } else { u64::MAX };
        let text = &text[..text.floor_char_boundary(MAX_CAUSE_BYTES)];
        let header =
            Header { context: self.context, ..Header::new(kind::ABORT, self.first_tag, 0) };
        (header, wire::join(&Abort { cause, rank }, text.as_bytes()))
    }
}

impl Endpoint {
    /// Ends an operation with an error, and tells its peer. The fabric may go on using the buffer
    /// until the outcome can be taken, or until [`force_end`](Self::force_end).
    pub fn withdraw(&mut self, ticket: Ticket) {
        if trace::is_on() {
            self.trace_withdrawal(ticket);
        }
        let id = ticket.id();
        if self.core.ops.live(id).is_some() {
            self.await_halt(id);
            self.core.withdraw(id, Error::StaleRequest);
            self.core.ask_to_halt(id);
        }
    }

    /// Ends all use of a withdrawn operation's buffer, at the price of its peer's link if need be.
    pub fn force_end(&mut self, ticket: Ticket) {
        self.withdraw(ticket);
        self.end_access(ticket);
        self.detach(ticket, None);
    }

    pub(super) fn end_access(&mut self, ticket: Ticket) {
        self.core.stop_awaiting_halt(ticket.id());
        self.core.wait_for_copies(ticket.id());
        let Some(op) = self.core.ops.table.get_mut(ticket.id()) else { return };
        let (peer, in_use) = (op.peer, op.is_transferring());
        if let Some(mut extra) = op.extra.take() {
            self.revoke(peer, &mut extra);
            self.core.ops.table[ticket.id()].extra = Some(extra);
        }
        if let Some(stalled) = self.core.peers.get(peer).filter(|_| in_use) {
            let error = stalled.lost("its link was closed to end a transfer that had stalled");
            self.lose_peer(peer, error, true);
        }
    }

    /// Fails every operation of a context from `first_tag` on, now and later, here and at each
    /// connected peer.
    pub fn abort_context(&mut self, context: u32, first_tag: u64, error: Error) {
        let index = self.core.abort(context, first_tag, error);
        if !std::mem::replace(&mut self.core.aborts[index].announced, true) {
            let (header, payload) = self.core.aborts[index].message();
            let ready = self.core.peers.iter().filter(|(_, peer)| peer.state == State::Ready);
            for peer in ready.map(|(id, _)| id).collect::<Vec<_>>() {
                self.core.tell(peer, header, &payload, None);
            }
        }
    }

    /// Whether every notice that is due to a peer has been handed to its transport.
    pub(crate) fn has_told_all(&self) -> bool {
        self.core.active.iter().all(|&peer| self.core.peers[peer].urgent.is_empty())
    }

    /// Fails if the context was aborted at or before this tag.
    ///
    /// # Errors
    /// The error that it was aborted with.
    #[inline(always)]
    pub fn check_context(&self, context: u32, tag: u64) -> Result<()> {
        self.core.check_context(context, tag)
    }
}

impl Core {
    #[inline(always)]
    pub(super) fn check_context(&self, context: u32, tag: u64) -> Result<()> {
        match self.aborts.iter().find(|abort| abort.context == context && abort.first_tag <= tag) {
            Some(abort) => Err(abort.error.clone()),
            None => Ok(()),
        }
    }

    #[cold]
    pub(super) fn withdraw(&mut self, id: OpId, error: Error) {
        let Some(op) = self.ops.live(id) else { return };
        let (peer, partner) = (op.peer, op.partner);
        match (op.role, op.stage) {
            (Role::Receive { .. }, Stage::Waiting) => self.dequeue_posted(id),
            (Role::Receive { .. }, _) => {
                self.tell(
                    peer,
                    Header::new(kind::DONE, partner, verdict::REFUSED.into()),
                    &[],
                    None,
                );
            }
            (Role::Send, Stage::Started | Stage::Accepted) => {
                self.tell(peer, Header::new(kind::WITHDRAW, id.bits(), 0), &[], None);
            }
            // The pump skips an op that has ended, and a late reply finds nothing.
            _ => self.activate(peer),
        }
        self.ops.fail(id, error);
    }

    pub(super) fn on_withdraw(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let partner = header.tag;
        if !self.drop_unexpected(from, |message| message.partner == partner) {
            let matched = self.ops.live_ids(|op| {
                op.is_receive()
                    && op.stage != Stage::Waiting
                    && op.peer == from
                    && op.partner == partner
            });
            for id in matched {
                let cause = "it cancelled its send".to_owned();
                self.ops.fail(id, Error::Abandoned { peer: self.peers[from].name, cause });
            }
        }
        Ok(())
    }

    /// Returns the context's place in `aborts`.
    fn abort(&mut self, context: u32, first_tag: u64, error: Error) -> usize {
        let abort = AbortedContext { context, first_tag, error: error.clone(), announced: false };
        let index = match self.aborts.iter().position(|abort| abort.context == context) {
            Some(index) if self.aborts[index].first_tag <= first_tag => return index,
            Some(index) => {
                self.aborts[index] = abort;
                index
            }
            None => {
                self.aborts.push(abort);
                self.aborts.len() - 1
            }
        };
        let affected = self.ops.live_ids(|op| {
            (op.role == Role::Send || op.is_receive())
                && op.envelope.context == context
                && op.envelope.tag >= first_tag
        });
        let (header, payload) = self.aborts[index].message();
        for id in affected {
            // The cause goes first, or the peer would blame this endpoint for the withdrawal.
            if self.ops.table[id].stage != Stage::Waiting {
                self.tell(self.ops.table[id].peer, header, &payload, None);
            }
            self.withdraw(id, error.clone());
        }
        index
    }

    pub(super) fn on_abort(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let (Abort { cause: code, rank }, text) = wire::split(payload)
            .filter(|(_, text)| {
                text.len() <= MAX_CAUSE_BYTES && self.aborts.len() < MAX_ABORTED_CONTEXTS
            })
            .ok_or(Fault::Protocol("it sent a malformed abort"))?;
        let peer =
            if rank == u64::MAX { self.peers[from].name } else { PeerName::Rank(rank as usize) };
        let cause = String::from_utf8_lossy(text).into_owned();
        let error = match code {
            Abort::PEER_LOST => Error::PeerLost { peer, cause },
            Abort::MISMATCH => Error::Mismatch(cause),
            _ => Error::Abandoned { peer, cause },
        };
        self.abort(header.context, header.tag, error);
        Ok(())
    }

    /// Tells a peer that has just connected.
    pub(super) fn announce_aborts_to(&mut self, peer: PeerId) {
        let announced = self.aborts.iter().filter(|abort| abort.announced);
        for (header, payload) in announced.map(AbortedContext::message).collect::<Vec<_>>() {
            self.tell(peer, header, &payload, None);
        }
    }
}
