//! Gives proved links to their peers.
//!
//! Two endpoints may connect to each other at the same time, so the one with the lower id `SELECT`s
//! a link for each rail, and the other closes the rest.

use weftlink_transport::LinkId;

use super::lane::LinkUser;
use super::peer::{Path, State};
use super::rails::Rails;
use super::{Endpoint, Fault, trace};
use crate::wire::{EndpointId, Place, Selection, kind};

impl Endpoint {
    /// Whether the endpoint with this id could take a link.
    pub(super) fn could_adopt(&self, other_end: EndpointId, lane: usize, place: Place) -> bool {
        let peer = self.core.peer_ids.get(&other_end).map(|&peer| &self.core.peers[peer]);
        peer.is_none_or(|peer| self.has_room_for(peer, lane, place))
    }

    /// Selects a proved link for each rail that has none, if that is for this end to do.
    pub(super) fn select_links(&mut self, other_end: EndpointId) {
        if other_end < self.address.id() {
            return;
        }
        let mut selected = self.handshakes_with(other_end, |handshake| handshake.is_selected);
        for (lane, link, place) in self.handshakes_with(other_end, |handshake| handshake.proved) {
            let fits_beside = |&(other_lane, _, other): &(usize, LinkId, Place)| {
                self.lanes[other_lane].backend == self.lanes[lane].backend
                    && other.rails() == place.rails()
                    && other.rail() != place.rail()
            };
            if self.could_adopt(other_end, lane, place)
                && selected.iter().all(fits_beside)
                && let Some(handshake) = self.handshake(lane, link)
            {
                handshake.is_selected = true;
                handshake.outbox.push_back((kind::SELECT, Vec::new()));
                selected.push((lane, link, place));
            }
        }
    }

    /// What a `SELECT` on this link would say now.
    pub(super) fn selection(&self, other_end: EndpointId, link_name: u64) -> Selection {
        let peer = self.core.peer_ids.get(&other_end).map(|&peer| &self.core.peers[peer]);
        match peer.and_then(|peer| peer.session.zip(peer.rails.as_ref())) {
            Some((session, rails)) => {
                Selection { session, is_established: rails.is_established.into() }
            }
            None => Selection { session: link_name, is_established: 0 },
        }
    }

    /// Gives a selected link to its peer.
    pub(super) fn adopt(
        &mut self,
        lane: usize,
        link: LinkId,
        selection: Selection,
    ) -> Result<(), Fault> {
        const TAKEN: Fault = Fault::Protocol("it already has a link");
        let handshake = self.handshake(lane, link).ok_or(TAKEN)?;
        let (other_end, hello) = handshake.other_end().zip(handshake.hello).ok_or(TAKEN)?;
        let (greetings_sent, their_speed) = (handshake.next_sequence, handshake.their_speed);
        if !self.could_adopt(other_end, lane, hello.place) {
            return Err(TAKEN);
        }
        let ours = self.selection(other_end, selection.session);
        if ours.session != selection.session || ours.is_established < selection.is_established {
            return Err(Fault::Protocol("one end has dropped the other, and connected again"));
        }

        let (id, is_new) = self.core.find_or_add(other_end);
        self.core.peers[id].session = Some(ours.session);
        let we_select = self.address.id() < other_end;
        self.greetings.retain(|&greeting| greeting != (lane, link));
        let our_speed = self.lanes[lane].attributes.message_cost.bytes_per_ns;
        let user = &mut self.lanes[lane].links[link.0 as usize].user;
        if hello.place.rails() == 1 {
            *user = LinkUser::Peer(id);
            self.core.make_ready(id, lane, link, greetings_sent);
            if trace::is_on() {
                self.core.tracer.connect(self.core.peers[id].name, (lane, 0));
            }
        } else {
            let (rail, count) = (hello.place.rail(), hello.place.rails());
            *user = LinkUser::Rail(id, rail as u8);
            if self.core.peers[id].state != State::Ready {
                self.core.peers[id].rails = Some(Rails::new(count, &self.core.rail_settings));
                self.core.railed.push(id);
                self.core.make_ready(id, lane, link, 0);
            }
            // Not `clamp`, for the peer's number may be none.
            let bytes_per_ns = their_speed.min(our_speed).max(our_speed / 1000.0);
            let rails = self.core.rails(id);
            rails.add_link(
                rail,
                Path { lane, link, name: hello.link_name(), bytes_per_ns },
                greetings_sent,
            );
            if !we_select {
                rails.owe_confirmation(rail);
                self.core.confirm_rail(id, rail);
            }
        }
        if is_new {
            self.core.newcomers.push_back(id);
        }
        // If the selector closed a spare link, the other end might see that before the choice.
        for (lane, link, place) in self.handshakes_with(other_end, |_| !we_select) {
            if !self.could_adopt(other_end, lane, place) {
                self.close_greeting(lane, link);
            }
        }
        Ok(())
    }
}
