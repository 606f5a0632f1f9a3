//! Leaving without losing what was sent. It is not collective, and waits for a peer only as long
//! as that peer has something of ours to receive.

use super::lane::{LOOPBACK, Lane};
use super::op::{Op, Role, Stage};
use super::peer::{Peer, State};
use super::{Core, Endpoint, Fault, PeerId};
use crate::Error;
use crate::wire::{Header, kind, verdict};

impl Endpoint {
    /// Stops receiving. Messages are refused from now on, so two endpoints that both close with
    /// unmatched sends do not wait for each other.
    pub(crate) fn start_closing(&mut self) {
        // This may be the only rank that a neighbour's crash has shown to.
        if self.core.peers.len() > 2 {
            self.maintain_now();
            self.catch_up();
        }
        self.core.closing = true;
        for id in self.core.ops.live_ids(|op| !matches!(op.role, Role::Send | Role::Put)) {
            self.core.withdraw(id, Error::StaleRequest);
            self.core.ops.table[id].end_mapped_writes(&mut self.lanes);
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
        let mut drained = self.say_goodbye();
        if drained && !self.core.railed.is_empty() {
            // A rail that has failed counts as drained, until a poll says that it has.
            self.maintain_now();
            self.catch_up();
            drained = self.say_goodbye();
        }
        if drained {
            self.say_farewell();
        }
        drained
    }

    /// Returns whether all that was said will arrive.
    fn say_goodbye(&mut self) -> bool {
        let mut drained = true;
        for id in self.core.peers.keys().collect::<Vec<_>>() {
            let peer = &mut self.core.peers[id];
            if peer.state != State::Ready || peer.lane == LOOPBACK || peer.is_unconfirmed() {
                continue;
            }
            if !std::mem::replace(&mut peer.told_goodbye, true) {
                self.core.tell(id, Header::new(kind::GOODBYE, 0, 0), &[], None);
                self.pump_now(id, false);
            }
            let peer = &self.core.peers[id];
            drained &= peer.state != State::Ready || peer.is_drained(&mut self.lanes);
        }
        drained
    }

    /// The other end may already count a link as connected, and would take its end for a crash.
    fn say_farewell(&mut self) {
        let unconfirmed = self.core.peers.values().filter(|peer| peer.is_unconfirmed());
        for (lane, link, sequence) in
            unconfirmed.flat_map(|peer| &peer.rails).flat_map(|rails| rails.unconfirmed())
        {
            let farewell = Header { sequence, ..Header::new(kind::FAREWELL, 0, 0) };
            // If it cannot go, the link's end has to do.
            let _ =
                self.lanes[lane].transport.send(link, &farewell.to_raw(), &[], Default::default());
        }
        self.say_farewell_to_handshakes();
    }
}

impl Peer {
    /// Whether all that it has been sent or told will arrive. It must be ready.
    pub(super) fn is_drained(&self, lanes: &mut [Lane]) -> bool {
        self.urgent.is_empty()
            && match &self.rails {
                Some(rails) => rails.is_drained(lanes),
                None => self.paths().all(|path| lanes[path.lane].transport.is_drained(path.link)),
            }
    }

    pub(super) fn is_confirmed(&self) -> bool {
        self.state == State::Ready && !self.is_unconfirmed()
    }

    /// Whether it has yet to use any of its rails, which it does only when it polls.
    fn is_unconfirmed(&self) -> bool {
        self.rails.as_ref().is_some_and(|rails| !rails.is_established)
    }
}

impl Core {
    pub(super) fn refuse_unexpected(&mut self, from: PeerId) {
        let oldest = |core: &Self| Some(core.peers[from].queues.unexpected.iter().next()?.0);
        while let Some(message) = oldest(self).and_then(|it| self.dequeue_unexpected(from, it)) {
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
        // It would have refused any message that it had not received whole. The end of the last
        // write may be seen here only later.
        let was_received =
            |op: &Op| op.peer == from && op.role == Role::Send && op.stage == Stage::Accepted;
        self.ops.live_ids(was_received).into_iter().for_each(|id| self.ops.succeed(id));
        let peer = &mut self.peers[from];
        peer.has_left = true;
        // A goodbye can overtake the notification of a write. The link's end cannot. On rails, the
        // sender has waited to hear that its writes arrived.
        if peer.invitations.is_empty() || peer.rails.is_some() { Err(Fault::Left) } else { Ok(()) }
    }
}
