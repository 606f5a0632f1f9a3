//! Finding ranks whose calls differ.
//!
//! Usually a receive gets a message with another fingerprint. But such ranks may also run plans
//! that never meet. Then either a message is left over, which its receiver finds when it stalls or
//! ends a later collective; or everybody waits, and a stalled rank sends a *notice* of its call.

use std::ptr::{NonNull, slice_from_raw_parts_mut};

use weftlink_engine::{Endpoint, Envelope, Error, Outcome, PeerId, Result, Selector, Sink};

use super::Traffic;
use crate::Call;
use crate::group::Group;

/// Set in the tag of a notice, so that no plan receives it.
pub(super) const NOTICE: u64 = 1 << 63;
const EMPTY: *mut [u8] = slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0);
/// How many waiting messages a collective looks at when it ends. More are those of ranks that are
/// far ahead, and looking through them every time would take time that grows as their square.
const LOOKED_AT: usize = 64;

impl Traffic<'_> {
    #[inline(always)]
    pub(super) fn check_left_overs(&self, endpoint: &mut Endpoint) -> Result<()> {
        let stray = endpoint.has_waiting().then(|| self.find_mismatch(endpoint, LOOKED_AT));
        stray.flatten().map_or(Ok(()), Err)
    }

    /// Prefers the first cause to its consequence, such as a peer that left after a mismatch.
    #[cold]
    pub(super) fn explain(&self, endpoint: &mut Endpoint, peer: PeerId, error: Error) -> Error {
        let Envelope { context, tag, stamp } = self.envelope;
        let aborted = endpoint.check_context(context, tag).err();
        aborted.or_else(|| self.find_mismatch(endpoint, usize::MAX)).unwrap_or_else(
            || match error {
                Error::MessageTooLarge { bytes: len, .. } => {
                    self.mismatch(endpoint, Outcome { peer, tag, stamp, len })
                }
                error => error,
            },
        )
    }

    /// Looks through the messages that no receive has taken, and drops the notices that are spent.
    #[cold]
    pub(super) fn find_mismatch(&self, endpoint: &mut Endpoint, most: usize) -> Option<Error> {
        let Envelope { context, tag: current, .. } = self.envelope;
        loop {
            let calls = &self.group.ledger(endpoint).calls;
            let is_notice = |stray: &Outcome| stray.tag & NOTICE != 0;
            let differs = |stray: &Outcome| {
                self.own_stamp(endpoint, stray).is_some_and(|own| own != stray.stamp)
            };
            let stray = endpoint.waiting(context).take(most).find(|stray| {
                let number = stray.tag & !NOTICE;
                number < current && calls.has_ended(number)
                    || number == current && (is_notice(stray) || differs(stray))
            })?;
            if !is_notice(&stray) || differs(&stray) {
                return Some(self.mismatch(endpoint, stray));
            }
            let selector = Selector { peer: Some(stray.peer), context, tag: Some(stray.tag) };
            // SAFETY: the buffer is empty.
            let ticket =
                unsafe { endpoint.post_receive(selector, Sink { buffer: EMPTY, combine: None }) };
            endpoint.take(ticket.ok()?)?.ok()?;
        }
    }

    /// Tells the ranks that this one waits for what it has called, once in each round.
    #[cold]
    pub(super) fn send_notices(&mut self, endpoint: &mut Endpoint) {
        if std::mem::replace(&mut self.has_sent_notices, true) {
            return;
        }
        let envelope = Envelope { tag: self.envelope.tag | NOTICE, ..self.envelope };
        for peer in self.awaited_peers() {
            // SAFETY: the message is empty. If it cannot be sent, the round's own steps fail too.
            if let Ok(ticket) = unsafe { endpoint.post_send(peer, envelope, EMPTY, false) } {
                endpoint.detach(ticket, None);
            }
        }
    }

    /// This rank's fingerprint for the collective that a message belongs to, if it is still known.
    fn own_stamp(&self, endpoint: &Endpoint, message: &Outcome) -> Option<u64> {
        match message.tag & !NOTICE {
            number if number == self.envelope.tag => Some(self.envelope.stamp),
            number => self.group.ledger(endpoint).calls.stamp_of(number),
        }
    }

    #[cold]
    pub(super) fn mismatch(&self, endpoint: &Endpoint, got: Outcome) -> Error {
        let is_earlier = got.tag & !NOTICE < self.envelope.tag;
        self.group.mismatch(endpoint, (self.own_stamp(endpoint, &got), got), is_earlier)
    }
}

impl Group {
    /// The error for a message that does not suit this rank's `own` fingerprint.
    pub(super) fn mismatch(
        &self,
        endpoint: &Endpoint,
        (own, got): (Option<u64>, Outcome),
        is_earlier: bool,
    ) -> Error {
        let (us, them) = (endpoint.name(self.peers[self.rank]), endpoint.name(got.peer));
        let when = if is_earlier { "in an earlier collective, " } else { "" };
        let varies = own.and_then(Call::from_fingerprint).is_some_and(|own| own.kind.is_varying());
        let ours = self.describe(endpoint, own, None);
        Error::Mismatch(if own == Some(got.stamp) && varies {
            format!(
                "{when}{us} and {them} called {ours} with different counts for the block from {them}"
            )
        } else {
            let theirs =
                self.describe(endpoint, Some(got.stamp).filter(|&it| Some(it) != own), own);
            format!("{when}{us} called {ours}, but {them} called {theirs}")
        })
    }
}
