//! Giving up: on one operation, or on a context, whose other users are then told.

use super::faults::cause;
use super::matching::Announcement;
use super::op::{OpId, Role, Stage};
use super::peer::State;
use super::{Core, Endpoint, Envelope, Fault, PeerId, Ticket, trace};
use crate::wire::{Header, kind, verdict};
use crate::{Error, Result};

/// How many aborted contexts are remembered that no communicator here uses.
const MOST_UNUSED: usize = 1 << 10;

pub(super) struct AbortedContext {
    context: u32,
    first_tag: u64,
    error: Error,
    reach: Reach,
    /// Greater for a later one.
    serial: u64,
}

/// Whom this endpoint tells of an abort.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    /// Those whose messages it stops.
    Partners,
    /// Every peer that it has a link to, now or later.
    Linked,
    /// The same, and they pass it on.
    Everyone,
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
            self.core.withdraw_and_halt(id, Error::StaleRequest);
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
        self.core.abort((context, first_tag), error, Reach::Linked);
    }

    /// Fails every operation of a context at every rank of the job.
    pub(crate) fn abort_everywhere(&mut self, context: u32, error: Error) {
        self.core.abort((context, 0), error, Reach::Everyone);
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
        if self.aborts.is_empty() {
            return Ok(());
        }
        self.find_abort(context, tag).map_or(Ok(()), |index| Err(self.aborts[index].error.clone()))
    }

    #[inline(never)]
    fn find_abort(&self, context: u32, tag: u64) -> Option<usize> {
        let index = self.aborts.binary_search_by_key(&context, |abort| abort.context).ok()?;
        (self.aborts[index].first_tag <= tag).then_some(index)
    }

    /// Returns whether nothing can ever receive a message, which then holds no credit.
    #[cold]
    pub(super) fn refuse_if_aborted(&mut self, from: PeerId, message: &Announcement) -> bool {
        let Some(index) = self.find_abort(message.envelope.context, message.envelope.tag) else {
            return false;
        };
        self.peers[from].credit.consume(message.eager);
        self.activate(from);
        // Otherwise it has been told already.
        if self.aborts[index].reach == Reach::Partners {
            self.announce(index, vec![from]);
        }
        true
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
                self.ops.fail(id, self.abandoned_by(from, "it cancelled its send"));
            }
        }
        Ok(())
    }

    fn abort(&mut self, (context, first_tag): (u32, u64), error: Error, reach: Reach) {
        self.forget_old_abort();
        let serial = self.aborts.iter().map(|abort| abort.serial + 1).max().unwrap_or(0);
        let new = AbortedContext { context, first_tag, error, reach, serial };
        let mut partners = Vec::new();
        let index = match self.aborts.binary_search_by_key(&context, |abort| abort.context) {
            Ok(index) => {
                let old = &mut self.aborts[index];
                if old.first_tag > first_tag {
                    *old = AbortedContext { reach: old.reach.max(reach), ..new };
                } else if old.reach < reach {
                    old.reach = reach;
                } else {
                    return;
                }
                index
            }
            Err(index) => {
                self.aborts.insert(index, new);
                index
            }
        };
        let AbortedContext { first_tag, reach, ref error, .. } = self.aborts[index];
        let error = error.clone();
        let is_affected =
            |envelope: &Envelope| envelope.context == context && envelope.tag >= first_tag;
        let affected = self
            .ops
            .live_ids(|op| (op.role == Role::Send || op.is_receive()) && is_affected(&op.envelope));
        let started =
            affected.iter().map(|&id| &self.ops.table[id]).filter(|op| op.stage != Stage::Waiting);
        partners.extend(started.map(|op| op.peer));
        partners.extend(self.drop_all_unexpected(is_affected));
        if reach > Reach::Partners {
            partners
                .extend(self.peers.iter().filter(|it| it.1.state == State::Ready).map(|it| it.0));
        }
        // The cause goes first, or a peer would blame this endpoint for the withdrawal.
        self.announce(index, partners);
        affected.into_iter().for_each(|id| self.withdraw_and_halt(id, error.clone()));
    }

    fn forget_old_abort(&mut self) {
        let is_unused = |(_, abort): &(usize, &AbortedContext)| !self.is_in_use(abort.context);
        let unused = || self.aborts.iter().enumerate().filter(is_unused);
        if self.aborts.len() > MOST_UNUSED
            && unused().count() > MOST_UNUSED
            && let Some((oldest, _)) = unused().min_by_key(|(_, abort)| abort.serial)
        {
            self.aborts.remove(oldest);
        }
    }

    fn announce(&mut self, index: usize, mut peers: Vec<PeerId>) {
        let AbortedContext { context, first_tag, ref error, reach, .. } = self.aborts[index];
        let header = Header::new(kind::ABORT, first_tag, (reach == Reach::Everyone).into());
        let payload = cause::write(error);
        peers.sort_unstable();
        peers.dedup();
        peers
            .into_iter()
            .for_each(|peer| self.tell(peer, Header { context, ..header }, &payload, None));
    }

    pub(super) fn on_abort(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        let error = cause::read(self.peers[from].name, payload)
            .ok_or(Fault::Protocol("it sent a malformed abort"))?;
        let reach = if header.stamp == 0 { Reach::Partners } else { Reach::Everyone };
        self.abort((header.context, header.tag), error, reach);
        Ok(())
    }

    /// Tells a peer that has just connected.
    pub(super) fn announce_aborts_to(&mut self, peer: PeerId) {
        for index in 0..self.aborts.len() {
            if self.aborts[index].reach > Reach::Partners {
                self.announce(index, vec![peer]);
            }
        }
    }
}
