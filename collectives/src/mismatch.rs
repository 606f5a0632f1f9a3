//! Finding ranks whose calls differ.
//!
//! Usually a receive gets a message with another fingerprint. But such ranks may also run plans
//! that never meet. Then either a message is left over, which its receiver finds when it stalls or
//! ends a later collective; or everybody waits, and a stalled rank sends a *notice* of its call.

use std::ptr::{NonNull, slice_from_raw_parts_mut};

use weftlink_engine::{Endpoint, Envelope, Error, Outcome, Selector, Sink};

use crate::Call;
use crate::executor::Execution;

/// Set in the tag of a notice, so that no plan receives it.
const NOTICE: u64 = 1 << 63;
const EMPTY: *mut [u8] = slice_from_raw_parts_mut(NonNull::dangling().as_ptr(), 0);

impl Execution<'_> {
    /// Looks through the messages that no receive has taken, and drops the notices that are spent.
    #[cold]
    pub(crate) fn find_mismatch(&self, endpoint: &mut Endpoint) -> Option<Error> {
        let Envelope { context, tag: current, .. } = self.envelope;
        loop {
            let is_notice = |stray: &Outcome| stray.tag & NOTICE != 0;
            let differs =
                |stray: &Outcome| self.own_stamp(stray).is_some_and(|own| own != stray.stamp);
            let stray = endpoint.waiting(context).find(|stray| {
                let number = stray.tag & !NOTICE;
                number < current || number == current && (is_notice(stray) || differs(stray))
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
    pub(crate) fn send_notices(&mut self, endpoint: &mut Endpoint) {
        if self.noticed_in.replace(self.rounds.start) == Some(self.rounds.start) {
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
    fn own_stamp(&self, message: &Outcome) -> Option<u64> {
        match self.envelope.tag.checked_sub(message.tag & !NOTICE)? {
            0 => Some(self.envelope.stamp),
            1 => Some(self.previous_stamp),
            _ => None,
        }
    }

    #[cold]
    pub(crate) fn mismatch(&self, endpoint: &Endpoint, got: Outcome) -> Error {
        let own = self.own_stamp(&got);
        let describe = |stamp: Option<u64>| {
            stamp
                .and_then(Call::from_fingerprint)
                .map_or("something else".to_owned(), |call| call.to_string())
        };
        let (ours, theirs) =
            (describe(own), describe(Some(got.stamp).filter(|&stamp| Some(stamp) != own)));
        let (us, them) = (endpoint.name(self.peers[self.shape.rank]), endpoint.name(got.peer));
        let when =
            if got.tag & !NOTICE < self.envelope.tag { "in an earlier collective, " } else { "" };
        Error::Mismatch(format!("{when}{us} called {ours}, but {them} called {theirs}"))
    }
}
