//! Leaving without losing what was sent. It is not collective, and waits for a peer only as long
//! as that peer has something of ours to receive.

use super::lane::LOOPBACK;
use super::op::Role;
use super::peer::State;
use super::{Core, Endpoint, Fault, PeerId};
use crate::Error;
use crate::wire::{Header, kind, verdict};

impl Endpoint {
    /// Stops receiving. Messages are refused from now on, so two endpoints that both close with
    /// unmatched sends do not wait for each other.
    pub(crate) fn start_closing(&mut self) {
        self.core.closing = true;
        for id in self.core.ops.live_ids(|op| !matches!(op.role, Role::Send | Role::Put)) {
            self.core.withdraw(id, Error::StaleRequest);
        }
        for peer in self.core.backlogged_peers().to_vec() {
            self.core.refuse_unexpected(peer);
        }
    }

    /// Says goodbye to each peer that has nothing more coming, and returns whether it is all over.
    pub(crate) fn finish_closing(&mut self) -> bool {
        if self.core.ops.table.iter().any(|(_, op)| !op.is_complete()) {
            return false;
        }
        let mut drained = true;
        for id in self.core.peers.keys().collect::<Vec<_>>() {
            let peer = &mut self.core.peers[id];
            if peer.state != State::Ready || peer.lane == LOOPBACK {
                continue;
            }
            if !std::mem::replace(&mut peer.told_goodbye, true) {
                self.core.tell(id, Header::new(kind::GOODBYE, 0, 0), &[], None);
                self.pump_now(id, false);
            }
            let peer = &self.core.peers[id];
            drained &= peer.state != State::Ready
                || peer.urgent.is_empty() && self.lanes[peer.lane].transport.is_drained(peer.link);
        }
        if drained {
            self.say_goodbye_to_handshakes();
        }
        drained
    }
}

impl Core {
    pub(super) fn refuse_unexpected(&mut self, from: PeerId) {
        while let Some(message) = self.dequeue_unexpected(from, 0) {
            let message = message.announcement;
            if message.eager < message.len {
                self.tell(
                    from,
                    Header::new(kind::DONE, message.partner, verdict::LEAVING.into()),
                    &[],
                    None,
                );
            }
        }
    }

    pub(super) fn on_goodbye(&mut self, from: PeerId) -> Result<(), Fault> {
        let peer = &mut self.peers[from];
        peer.has_left = true;
        // A goodbye can overtake the notification of a write. The link's end cannot.
        if peer.invitations.is_empty() { Err(Fault::Left) } else { Ok(()) }
    }
}
