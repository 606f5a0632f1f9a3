//! An op is one operation, from its post until its outcome is taken.

use std::task::Waker;

use slotmap::Key as _;

use super::bulk::{Asking, Direct, Exposure, Grant, Reading, Supplying, WholePins};
pub(super) use super::op_table::OpId;
use super::op_table::OpTable;
use super::placement::{Placement, Registrations, Stagings};
use super::rma::WindowQuery;
use super::trace::Traced;
use super::{Combine, Endpoint, Envelope, PeerId};

use crate::{Error, PeerName, Result};

/// Names a posted operation until its outcome is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the buffer is in use until the outcome has been taken"]
#[repr(transparent)]
pub struct Ticket(u64);

impl Ticket {
    /// A send or a window access that succeeded while it was posted.
    pub const DONE: Self = Self(0);

    /// The ticket as a number, which is 0 for [`DONE`](Self::DONE).
    pub fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`to_bits`](Self::to_bits). Any other number is a stale ticket.
    pub fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline(always)]
    pub(super) fn of(id: OpId) -> Self {
        Self(id.bits())
    }

    #[inline(always)]
    pub(super) fn id(self) -> OpId {
        OpId::from_bits(self.0)
    }
}

/// What a receive got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// The sender.
    pub peer: PeerId,
    /// The message's tag.
    pub tag: u64,
    /// The message's stamp, or the word that an atomic operation found.
    pub stamp: u64,
    /// The message's length in bytes.
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Send,
    Receive { any_tag: bool },
    Put,
    Query(WindowQuery),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// The peer knows nothing of it: a send is queued, or a receive is unmatched.
    Waiting,
    /// Announced or matched.
    Started,
    /// The receiver has asked for the rest.
    Accepted,
    /// The protocol is over. It is complete once nothing holds it.
    Ended,
}

pub(super) struct Op {
    pub(super) role: Role,
    pub(super) stage: Stage,
    /// Whether the message's sender is likely to poll until it has gone.
    pub(super) is_attended: bool,
    /// Its posts that have not completed, and the replies about it that are still queued.
    pub(super) holds: u32,
    /// Null for an any-source receive until it is matched.
    pub(super) peer: PeerId,
    /// For a window access, the tag is the window and the stamp the offset.
    pub(super) envelope: Envelope,
    pub(super) buffer: *mut u8,
    /// The buffer's length, and then, once a receive is matched, the message's.
    pub(super) len: usize,
    /// How much has gone or come.
    pub(super) moved: usize,
    pub(super) eager: usize,
    /// The op at the other end. Until a receive is matched, its place in the order of posting.
    pub(super) partner: u64,
    pub(super) combine: Option<Combine>,
    /// What a small message never needs.
    pub(super) extra: Option<Box<Extra>>,
}

#[derive(Default)]
pub(super) struct Extra {
    pub(super) error: Option<Error>,
    pub(super) waker: Option<Waker>,
    pub(super) placement: Placement,
    pub(super) pins: WholePins,
    /// For the sender: its buffer, as the receiver may read it.
    pub(super) offered: Option<(Exposure, Grant)>,
    pub(super) supplying: Supplying,
    /// For the receiver: the sender's grant, until it is imported.
    pub(super) grant: Option<Box<Grant>>,
    pub(super) reading: Option<Reading>,
    pub(super) asking: Asking,
    /// For an access to borrowed memory that the fabric makes by itself.
    pub(super) direct: Option<Box<Direct>>,
    /// It has been withdrawn, and is held until its peer has stopped using its keys.
    pub(super) awaits_halt: bool,
    pub(super) trace: Option<Box<Traced>>,
}

impl Op {
    #[inline(always)]
    pub(super) fn new(
        role: Role,
        peer: PeerId,
        envelope: Envelope,
        buffer: *mut u8,
        len: usize,
    ) -> Self {
        let (stage, combine, extra) = (Stage::Waiting, None, None);
        Self {
            role,
            stage,
            is_attended: false,
            holds: 0,
            peer,
            envelope,
            buffer,
            len,
            moved: 0,
            eager: 0,
            partner: 0,
            combine,
            extra,
        }
    }

    pub(super) fn vacant() -> Self {
        Self::new(Role::Send, PeerId::null(), Envelope::default(), std::ptr::null_mut(), 0)
    }

    #[inline(always)]
    pub(super) fn is_complete(&self) -> bool {
        self.stage == Stage::Ended && self.holds == 0
    }

    pub(super) fn is_receive(&self) -> bool {
        matches!(self.role, Role::Receive { .. })
    }

    pub(super) fn extra(&mut self) -> &mut Extra {
        self.extra.get_or_insert_default()
    }

    pub(super) fn reading(&mut self) -> Option<&mut Reading> {
        self.extra.as_mut()?.reading.as_mut()
    }

    pub(super) fn awaits_halt(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.awaits_halt)
    }

    pub(super) fn is_direct_access(&self) -> bool {
        self.extra.as_ref().is_some_and(|extra| extra.direct.is_some())
    }

    /// Whether its own reads or writes may be using its buffer.
    pub(super) fn is_transferring(&self) -> bool {
        let has_any = |extra: &Extra| {
            extra.reading.is_some() || !extra.supplying.writes.is_empty() || extra.direct.is_some()
        };
        self.holds > self.awaits_halt().into() && self.extra.as_deref().is_some_and(has_any)
    }

    /// The bytes from `start`, up to `end` and at most `fragment` of them.
    ///
    /// # Safety
    /// The op has not ended, and the slice is gone before it does. Its buffer is host memory.
    pub(super) unsafe fn fragment<'a>(
        &self,
        start: usize,
        end: usize,
        fragment: usize,
    ) -> &'a [u8] {
        let len = end.min(self.len).saturating_sub(start).min(fragment);
        // SAFETY: the poster lent `len` bytes until the op ends.
        unsafe { std::slice::from_raw_parts(self.buffer.add(start.min(self.len)), len) }
    }
}

#[derive(Default)]
pub(super) struct Ops {
    /// Before `detached`, so that the copies have ended before their buffers are freed.
    pub(super) stagings: Stagings,
    pub(super) registrations: Registrations,
    pub(super) table: OpTable,
    /// Ops whose outcome nobody will take, with the buffers to free after them.
    pub(super) detached: Vec<(OpId, Option<Box<dyn Send>>)>,
    /// How many ops have a waker.
    pub(super) awaited: usize,
    /// To be woken once the endpoint's lock is released.
    pub(super) woken: Vec<Waker>,
    /// Something has happened that a sleeping thread should look at.
    pub(super) stirred: bool,
}

impl Ops {
    /// Adds the op that `make` builds. Building it in its place saves a copy, whose wide loads
    /// would wait for the narrow stores before them.
    #[inline(always)]
    pub(super) fn insert(&mut self, make: impl FnOnce() -> Op) -> Result<OpId> {
        let Some((id, op)) = self.table.claim() else { return Err(self.table.refusal()) };
        // A vacant op owns nothing.
        std::mem::forget(std::mem::replace(op, make()));
        Ok(id)
    }

    /// The op, unless it has ended.
    #[inline(always)]
    pub(super) fn live(&mut self, id: OpId) -> Option<&mut Op> {
        self.table.get_mut(id).filter(|op| op.stage != Stage::Ended)
    }

    /// The op that a peer named, if it has been started with that peer and has not ended.
    pub(super) fn named_by(&mut self, peer: PeerId, bits: u64) -> Option<(OpId, &mut Op)> {
        let id = OpId::from_bits(bits);
        Some((id, self.live(id).filter(|op| op.peer == peer && op.stage != Stage::Waiting)?))
    }

    pub(super) fn live_ids(&self, wanted: impl Fn(&Op) -> bool) -> Vec<OpId> {
        let live = self.table.iter().filter(|(_, op)| op.stage != Stage::Ended && wanted(op));
        live.map(|(id, _)| id).collect()
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, id: OpId) {
        self.change(id, |op| op.stage = Stage::Ended);
    }

    /// The first error is the one that is kept.
    #[cold]
    pub(super) fn fail(&mut self, id: OpId, error: Error) {
        self.change(id, |op| {
            op.stage = Stage::Ended;
            op.extra().error.get_or_insert(error);
        });
    }

    pub(super) fn hold(&mut self, id: OpId) {
        self.change(id, |op| op.holds += 1);
    }

    pub(super) fn let_go(&mut self, id: OpId) {
        self.change(id, |op| op.holds -= 1);
    }

    #[inline(always)]
    fn change(&mut self, id: OpId, change: impl FnOnce(&mut Op)) {
        let Some(op) = self.table.get_mut(id) else { return };
        change(op);
        self.stirred = true;
        if op.extra.is_some()
            && op.is_complete()
            && let Some(waker) = op.extra().waker.take()
        {
            self.awaited -= 1;
            self.woken.push(waker);
        }
    }

    /// Returns the waker that it had, for the caller to drop outside the lock.
    pub(super) fn set_waker(&mut self, id: OpId, waker: Option<Waker>) -> Option<Waker> {
        let Some(op) = self.table.get_mut(id) else { return waker };
        self.awaited += usize::from(waker.is_some());
        let old = std::mem::replace(&mut op.extra().waker, waker);
        self.awaited -= usize::from(old.is_some());
        self.stirred |= self.awaited == 0;
        old
    }
}

impl Endpoint {
    /// The operation's outcome, if it is complete. Its buffer is then free, and its ticket stale.
    #[inline(always)]
    pub fn take(&mut self, ticket: Ticket) -> Option<Result<Outcome>> {
        if ticket == Ticket::DONE {
            return Some(Ok(Outcome::default()));
        }
        let Some(op) = self.core.ops.table.get_mut(ticket.id()) else {
            return Some(Err(Error::StaleRequest));
        };
        if !op.is_complete() {
            return None;
        }
        let Envelope { tag, stamp, .. } = op.envelope;
        let outcome = Outcome { peer: op.peer, tag, stamp, len: op.len };
        let extra = op.extra.take();
        self.core.ops.table.remove(ticket.id());
        Some(match extra {
            None => Ok(outcome),
            Some(extra) => self.clean_up(outcome.peer, extra).map(|()| outcome),
        })
    }

    /// Lets an operation run on with nobody waiting for it, and frees `buffer` after it. Its
    /// memory must stay valid until it ends.
    pub fn detach(&mut self, ticket: Ticket, buffer: Option<Box<dyn Send>>) {
        if self.take(ticket).is_none() {
            self.core.ops.detached.push((ticket.id(), buffer));
        }
    }

    pub(super) fn free_detached(&mut self) {
        let mut detached = std::mem::take(&mut self.core.ops.detached);
        detached.retain(|(id, _)| self.take(Ticket::of(*id)).is_none());
        self.core.ops.detached = detached;
    }

    /// What an unfinished operation is waiting for, in words, and the peer at fault.
    pub fn describe(&self, ticket: Ticket) -> (String, Vec<PeerName>) {
        let Some(op) = self.core.ops.table.get(ticket.id()) else { return Default::default() };
        let (words, peer) = (self.describe_op(op), Some(op.peer).filter(|peer| !peer.is_null()));
        let words = match peer.and_then(|peer| self.whereabouts(peer)) {
            Some(whereabouts) => format!("{words}; {whereabouts}"),
            None => words,
        };
        (words, peer.iter().map(|&peer| self.name(peer)).collect())
    }

    pub(crate) fn describe_source(&self, peer: Option<PeerId>) -> String {
        peer.map_or_else(|| "any rank".to_owned(), |peer| self.name(peer).to_string())
    }

    /// Returns a waker to drop outside the lock, and false if the operation is already complete.
    pub(crate) fn wake_on_completion(
        &mut self,
        ticket: Ticket,
        waker: Waker,
    ) -> (Option<Waker>, bool) {
        if self.core.ops.table.get(ticket.id()).is_none_or(Op::is_complete) {
            return (Some(waker), false);
        }
        (self.core.ops.set_waker(ticket.id(), Some(waker)), true)
    }

    /// Returns the waker, to drop outside the lock.
    pub(crate) fn forget_waker(&mut self, ticket: Ticket) -> Option<Waker> {
        self.core.ops.set_waker(ticket.id(), None)
    }

    pub(crate) fn is_awaited(&self) -> bool {
        self.core.ops.awaited > 0 || self.core.lendings.served > 0
    }

    #[inline(always)]
    pub(crate) fn has_woken(&self) -> bool {
        !self.core.ops.woken.is_empty()
    }

    pub(crate) fn take_woken(&mut self) -> Vec<Waker> {
        std::mem::take(&mut self.core.ops.woken)
    }

    /// Whether anything has happened since the last call that a sleeping thread should look at.
    pub(crate) fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.core.ops.stirred)
    }

    /// Has the threads that sleep in a wait run their steps again, once the lock is released.
    pub fn stir(&mut self) {
        self.core.ops.stirred = true;
    }
}
