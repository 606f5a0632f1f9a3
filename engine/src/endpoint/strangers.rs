//! Drops callers that prove nothing, so that they cannot use up descriptors or memory.
//!
//! A peer speaks only when it polls, and may compute for a long time first. Until its `HELLO` has
//! come it looks like a stranger, so if it is dropped it dials again. After that it is never dropped
//! for being slow: it may send messages right behind its `PROOF`.

use weftlink_transport::{Error, ErrorKind, LinkId};

use super::lane::LinkUser;
use super::peer::State;
use super::{Endpoint, Fault, PeerId};

/// About ten seconds, not counting any time in which this end has not looked.
const WATCHES_OF_PATIENCE: u32 = 100;
const MAX_REDIALS: u8 = 16;
/// Only a `FAREWELL` can overtake a `HELLO`.
const MAX_EARLY_BYTES: usize = 1 << 10;

impl Endpoint {
    fn is_stranger(&self, (lane, link): (usize, LinkId)) -> bool {
        let user = &self.lanes[lane].links[link.0 as usize].user;
        matches!(user, LinkUser::Handshake(handshake) if handshake.hello.is_none())
    }

    /// Makes room for the callers that the transports are about to accept.
    pub(super) fn limit_strangers(&mut self) {
        if self.greetings.len() > self.max_strangers {
            let mut strangers = self.greetings.clone();
            strangers.retain(|&greeting| self.is_stranger(greeting));
            strangers.truncate(strangers.len().saturating_sub(self.max_strangers));
            strangers.into_iter().for_each(|(lane, link)| drop(self.close_greeting(lane, link)));
        }
    }

    /// Drops those that have stayed silent, or have only replayed the `HELLO` of a linked peer.
    pub(super) fn watch_strangers(&mut self) {
        for (lane, link) in self.greetings.clone() {
            let Some(handshake) = self.handshake(lane, link) else { continue };
            handshake.watches = handshake.watches.saturating_add(1);
            let is_unproved = handshake.connecting_to.is_none() && !handshake.proved;
            let (is_late, hello) = (handshake.watches > WATCHES_OF_PATIENCE, handshake.hello);
            if is_unproved
                && is_late
                && hello.is_none_or(|it| !self.could_adopt(it.connector, lane, it.place))
            {
                self.close_greeting(lane, link);
            }
        }
    }

    /// Fails if a stranger has sent messages that would have to be kept.
    pub(super) fn check_stranger(&self, lane: usize, link: LinkId) -> Result<(), Fault> {
        let kept = self.lanes[lane].links[link.0 as usize].reorder.early_bytes();
        if kept > MAX_EARLY_BYTES && self.is_stranger((lane, link)) {
            return Err(Fault::Protocol("it has not said hello"));
        }
        Ok(())
    }

    #[cold]
    pub(super) fn on_greeting_closed(&mut self, lane: usize, link: LinkId, cause: &Error) {
        if let Some(handshake) = self.handshake(lane, link) {
            let is_unanswered = handshake.connecting_to.is_some() && !handshake.proved;
            handshake.was_dropped = is_unanswered && cause.kind() == ErrorKind::Closed;
        }
        self.end_handshake(lane, link, cause);
    }

    /// Connects afresh, unless that has been tried too often. A peer that has ended refuses.
    pub(super) fn redial(&mut self, id: PeerId) -> bool {
        let peer = &mut self.core.peers[id];
        let may_redial = peer.redials < MAX_REDIALS;
        if may_redial {
            (peer.redials, peer.state) = (peer.redials + 1, State::Unconnected);
            self.connect(id);
        }
        may_redial
    }
}
