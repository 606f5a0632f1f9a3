//! A rail fails, or returns.

use std::fmt::Display;

use weftlink_transport::unwind;

use super::Rail;
use crate::PeerName;

use crate::endpoint::pump::Urgent;
use crate::endpoint::trace::{self, Tracer};
use crate::endpoint::{Core, Endpoint, Fault, PeerId};
use crate::wire::{Header, kind};

const MAX_CAUSE_BYTES: usize = 512;

/// Why a rail has no link.
pub(super) struct News {
    /// The link that failed, or `None` if none could be made.
    pub(super) link: Option<u64>,
    /// The lane and the rail.
    place: (usize, usize),
    pub(super) cause: String,
    pub(super) ticks: u32,
}

impl Rail {
    pub(super) fn log_news(&mut self, peer: PeerName, tracer: &Tracer) {
        if let Some(News { cause, place, .. }) = self.news.take()
            && !std::mem::replace(&mut self.is_logged_down, true)
        {
            unwind::contain(|| {
                log::warn!("the rail to {peer} {cause}; the other rails take its work")
            });
            self.tally.failures += 1;
            if trace::is_on() {
                tracer.rail_failure(peer, place, &format!("the rail to {peer} {cause}"));
            }
        }
    }
}

impl Core {
    /// Starts to use a rail's link.
    #[cold]
    pub(in crate::endpoint) fn confirm_rail(&mut self, id: PeerId, index: usize) {
        let Self { peers, tracer, .. } = self;
        let (name, Some(rails)) = (peers[id].name, &mut peers[id].rails) else { return };
        let rail = &mut rails.rails[index];
        let Some(link) = &mut rail.link else { return };
        link.is_confirmed = true;
        let lane = link.path.lane;
        rail.news.take_if(|news| news.link.is_none());
        rail.log_news(name, tracer);
        if trace::is_on() {
            tracer.connect(name, (lane, index));
        }
        let is_back = std::mem::take(&mut rail.is_logged_down);
        (rails.is_established, rails.watch.has_asked) = (true, false);
        rails.choose_main();
        if is_back {
            unwind::contain(|| {
                log::warn!("the rail to {name} through {} is in use again", self.devices[lane])
            });
        }
        self.peers[id].follow_main_rail();
        self.activate(id);
    }

    /// The peer has closed a link, or has heard that we did. So it lives, and the rail is at fault.
    pub(in crate::endpoint) fn on_rail_down(
        &mut self,
        from: PeerId,
        header: &Header,
        cause: &[u8],
    ) -> Result<(), Fault> {
        let (peer, fails_over) = (&mut self.peers[from], self.rail_settings.failover);
        let rails = peer.rails.as_mut().filter(|_| cause.len() <= MAX_CAUSE_BYTES);
        let rails = rails.ok_or(Fault::Protocol("it sent a malformed notice about a rail"))?;
        let mut open = rails.rails.iter_mut().filter_map(|rail| rail.link.as_mut());
        if let Some(link) = open.find(|link| link.path.name == header.tag) {
            let cause = String::from_utf8_lossy(cause).replace(char::is_control, " ");
            link.doom.get_or_insert(format!("{} says: {cause}", peer.name));
            (link.was_closed_by_peer, rails.has_doomed) = (true, true);
            self.activate(from);
        } else if let Some(rail) = rails.rails.iter_mut().find(|rail| {
            fails_over && rail.news.as_ref().is_some_and(|news| news.link == Some(header.tag))
        }) {
            rail.log_news(peer.name, &self.tracer);
        }
        Ok(())
    }

    /// Notes that no link could be made for a rail.
    pub(in crate::endpoint) fn note_failed_dial(
        &mut self,
        id: PeerId,
        (index, lane): (usize, usize),
        cause: &dyn Display,
    ) {
        let rails = self.peers[id].rails.as_mut().filter(|rails| rails.is_vacant(index));
        if let Some(rails) = rails {
            let cause = format!("through {} cannot be connected: {cause}", self.devices[lane]);
            rails.rails[index].news.get_or_insert(News {
                link: None,
                place: (lane, index),
                cause,
                ticks: 0,
            });
        }
    }
}

impl Endpoint {
    #[cold]
    pub(in crate::endpoint) fn close_doomed_rails(&mut self, id: PeerId) {
        self.core.rails(id).has_doomed = false;
        for index in 0..self.core.rails(id).count() {
            let link = self.core.rails(id).rails[index].link.as_mut();
            if let Some(cause) = link.and_then(|link| link.doom.take()) {
                self.fail_rail(id, index, &cause);
            }
        }
    }

    /// Closes a rail's link, which ends the peer's access through it, and only then moves its work.
    #[cold]
    pub(in crate::endpoint) fn fail_rail(&mut self, id: PeerId, index: usize, cause: &dyn Display) {
        let Core { peers, devices, rail_settings, tracer, .. } = &mut self.core;
        let peer = &mut peers[id];
        let Some(rails) = &mut peer.rails else { return };
        let Some(link) = rails.rails[index].link.take() else { return };
        self.lanes[link.path.lane].close_link(link.path.link);
        rails.choose_main();
        rails.sent.strand(index);
        rails.last_failure = cause.to_string();
        if link.is_confirmed {
            let cause = format!("through {} has failed: {cause}", devices[link.path.lane]);
            let rail = &mut rails.rails[index];
            let place = (link.path.lane, index);
            rail.news = Some(News { link: Some(link.path.name), place, cause, ticks: 0 });
            if link.was_closed_by_peer && rail_settings.failover {
                rail.log_news(peer.name, tracer);
            }
        }

        let cause = rails.last_failure.clone();
        let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_BYTES)];
        peer.follow_main_rail();
        // Their parts on this link have to be asked for again.
        let mut receives = Vec::from_iter(peer.invitations.values().copied());
        receives.sort_unstable();
        receives.dedup();
        let other_end = peer.id;
        self.core.tell(id, Header::new(kind::RAIL_DOWN, link.path.name, 0), cause.as_bytes(), None);
        self.core.peers[id].urgent.extend(receives.into_iter().map(Urgent::Fetch));
        self.select_links(other_end);
        self.lose_if_no_rail_is_left(id);
    }

    /// Loses a peer whose last link has ended, unless a rail that was down before may work by now.
    pub(in crate::endpoint) fn lose_if_no_rail_is_left(&mut self, id: PeerId) {
        let peer = &self.core.peers[id];
        let Some(rails) = peer.rails.as_ref().filter(|rails| !rails.has_links()) else { return };
        let was_down_before = |rail: &Rail| rail.is_logged_down || !rail.has_had_link;
        let may_return = self.core.rail_settings.failover
            && !(peer.has_left || peer.told_goodbye)
            && rails.rails.iter().any(was_down_before);
        if !may_return && !self.may_yet_connect(peer.id) {
            self.lose_last_rail(id);
        }
    }

    pub(super) fn lose_last_rail(&mut self, id: PeerId) {
        let peer = &self.core.peers[id];
        let Some(rails) = &peer.rails else { return };
        let (cause, count) = (&rails.last_failure, rails.count());
        let error = match peer.has_left {
            true => peer.left(),
            false => peer.lost(format_args!("{cause} (that was the last of its {count} rails)")),
        };
        self.lose_peer(id, error, !peer.has_left);
    }
}
