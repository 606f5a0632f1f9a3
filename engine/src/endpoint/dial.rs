//! Choosing the backend and the devices that lead to a peer, and starting links through them.

use weftlink_transport::ErrorKind;

use super::lane::{LOOPBACK, Lane};
use super::peer::{self, Peer, State};
use super::{Endpoint, PeerId, rails};
use crate::wire::Place;
use crate::{Address, Result};

const FIRST_LANE: usize = LOOPBACK + 1;

impl Endpoint {
    /// The lane that a peer's matched traffic has, or would get.
    pub(super) fn lane_to(&self, id: PeerId) -> Result<usize> {
        let peer = self.core.peers.get(id).ok_or_else(peer::removed)?;
        if peer.state == State::Ready {
            return Ok(peer.lane);
        }
        Ok(self
            .routes(peer, FIRST_LANE)?
            .iter()
            .map(|&(lane, _)| lane)
            .fold(usize::MAX, usize::min))
    }

    /// For each rail of the best backend that reaches a peer, our lane and the peer's address.
    /// Backends before the lane `first` are passed over.
    fn routes<'a>(&self, peer: &'a Peer, mut first: usize) -> Result<Vec<(usize, &'a [u8])>> {
        let theirs = || peer.address.iter().flat_map(Address::lanes);
        let backends = self.lanes[first..].chunk_by(|a, b| a.backend == b.backend);
        for lanes in backends.clone() {
            let theirs = theirs().filter(|lane| lane.backend == lanes[0].backend.as_bytes());
            let theirs = Vec::from_iter(theirs.take(weftlink_transport::MAX_DEVICES));
            let our_names = self.core.devices[first..][..lanes.len()].iter().map(String::as_bytes);
            let names =
                [our_names.collect(), Vec::from_iter(theirs.iter().map(|lane| lane.device))];
            // Both ends put the same one first.
            let us = usize::from(self.address.id() > peer.id);
            let them = 1 - us;
            let pairs = rails::pair([&names[us], &names[them]], |pair| {
                lanes[pair[us]].transport.reaches(theirs[pair[them]].address)
            });
            if !pairs.is_empty() {
                return Ok(pairs
                    .iter()
                    .map(|pair| (first + pair[us], theirs[pair[them]].address))
                    .collect());
            }
            first += lanes.len();
        }
        let ours = Vec::from_iter(backends.map(|lanes| lanes[0].backend.as_str()));
        let mut theirs = Vec::from_iter(theirs().map(|lane| String::from_utf8_lossy(lane.backend)));
        theirs.dedup();
        Err(peer.lost(format_args!(
            "no backend reaches it (this process has [{}], and it has [{}]); \
             check WEFTLINK_BACKEND and WEFTLINK_DEVICES on both",
            ours.join(", "),
            theirs.join(", ")
        )))
    }

    /// Starts to connect, unless that has happened. All rails are tried at once, for any may be down.
    #[cold]
    pub(super) fn connect(&mut self, id: PeerId) {
        let Some(peer) = self.core.peers.get(id).filter(|peer| peer.state == State::Unconnected)
        else {
            return;
        };
        self.core.ops.stirred = true;
        let (mut started, mut failure) = (Vec::new(), None);
        let mut routes = self
            .routes(peer, FIRST_LANE)
            .map_err(|error| failure = Some(error))
            .unwrap_or_default();
        while let Some(&(tried, _)) = routes.first() {
            let mut is_denied = true;
            for (rail, &(lane, address)) in routes.iter().enumerate() {
                let link = self.lanes[lane].transport.connect(address);
                is_denied &= link.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::System);
                match link {
                    Ok(link) => started.push((lane, link, Place::new(rail, routes.len()))),
                    Err(cause) => failure = Some(peer.lost(cause)),
                }
            }
            if !is_denied {
                break;
            }
            // A security policy may keep two containers from sharing memory, and allow them TCP.
            let last = self.lanes.iter().rposition(|it| it.backend == self.lanes[tried].backend);
            routes = self.routes(peer, last.unwrap_or(tried) + 1).unwrap_or_default();
        }
        let other_end = peer.id;
        self.core.peers[id].state = State::Connecting;
        for (lane, link, place) in started {
            self.say_hello(id, (lane, link), place);
        }
        // It may have connected to us, sent its messages and left, with that link still unread.
        if let Some(error) = failure
            && self.core.peers[id].state == State::Connecting
            && !self.may_yet_connect(other_end)
        {
            self.give_up_dialling(id, error);
        }
    }

    /// Starts a link for a vacant rail. Only an end that has the other's address can.
    pub(super) fn dial_rail(&mut self, id: PeerId, rail: usize) {
        let peer = &self.core.peers[id];
        let is_in_use = |lane: &Lane| lane.backend == self.lanes[peer.lane].backend;
        let first = self.lanes.iter().position(is_in_use).unwrap_or(0).max(FIRST_LANE);
        let routes = self.routes(peer, first).unwrap_or_default();
        let place = Place::new(rail, routes.len());
        let Some(&(lane, address)) = routes.get(rail) else { return };
        if self.has_room_for(peer, lane, place) {
            match self.lanes[lane].transport.connect(address) {
                Ok(link) => self.say_hello(id, (lane, link), place),
                Err(cause) => self.core.note_failed_dial(id, (rail, lane), &cause),
            }
        }
    }

    /// Whether a peer could take a link on this lane and in this place.
    pub(super) fn has_room_for(&self, peer: &Peer, lane: usize, place: Place) -> bool {
        match (peer.state, &peer.rails) {
            (State::Unconnected | State::Connecting, _) => true,
            (State::Ready, Some(rails)) => {
                self.lanes[lane].backend == self.lanes[peer.lane].backend
                    && rails.count() == place.rails()
                    && rails.is_vacant(place.rail())
            }
            _ => false,
        }
    }
}
