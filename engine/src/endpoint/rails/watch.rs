//! Finding rails that have fallen silent, and trying those that are down.
//!
//! Silence alone proves nothing, for the peer may be computing. So an end whose work has stalled
//! starts a *round*: it asks on every rail, and the peer answers on every rail. A rail fails when it
//! has been silent through several rounds that arrived on others.

use std::time::Instant;

use super::Rails;
use crate::endpoint::peer::State;
use crate::endpoint::{Endpoint, PeerId};
use crate::wire::beat;

/// There is at most one round in a tick, and a timeout has this many ticks.
const SILENT_ROUNDS: u32 = 4;
/// How long a peer that has no link left is dialled, if one may yet be made.
const TICKS_WITHOUT_LINKS: u32 = 8;
/// How many rounds a handshake may take.
const HANDSHAKE_ROUNDS: u32 = 16;
/// The most ticks between two tries of a rail.
const LONGEST_PAUSE: u32 = 8;
/// A peer that is leaving has closed all its links after this many ticks.
const TICKS_BEFORE_LOGGING: u32 = 2;

#[derive(Default)]
pub(super) struct Watch {
    /// The peer has asked or answered since the last tick.
    pub(super) saw_round: bool,
    /// We have asked on the links that there are now, and seen no round since.
    pub(super) has_asked: bool,
    ticks_without_links: u32,
    is_transferring: bool,
    /// The oldest unacknowledged message at the last tick, and the number that the next would get.
    oldest: Option<u32>,
    next_sequence: u32,
}

#[derive(Default)]
pub(super) struct Redial {
    /// The ticks until the next try, and after it.
    ticks_left: u32,
    pause: u32,
}

impl Rails {
    /// Returns whether a round has been seen.
    fn tick(&mut self, expects_parts: bool, next_sequence: u32) -> bool {
        let saw_round = std::mem::take(&mut self.watch.saw_round);
        let (mut was_heard, mut is_stalled) = (false, expects_parts);
        for index in 0..self.rails.len() {
            let rail = &mut self.rails[index];
            let Some(link) = &mut rail.link else { continue };
            // So a rail that flaps is tried less and less often.
            rail.redial.pause = rail.redial.pause.saturating_sub(1);
            is_stalled |= !link.is_confirmed || link.owed_beat.is_some();
            if std::mem::take(&mut link.was_heard) {
                (was_heard, link.silent_rounds) = (true, 0);
            } else if saw_round {
                link.silent_rounds += 1;
                is_stalled = true;
                if link.silent_rounds >= SILENT_ROUNDS {
                    let cause = "it is silent while another rail answers \
                                 (if it is only congested, raise WEFTLINK_RAIL_TIMEOUT)";
                    self.doom(index, cause.to_owned());
                }
            }
        }

        let oldest = self.sent.oldest();
        is_stalled |=
            std::mem::replace(&mut self.watch.oldest, oldest) == oldest && oldest.is_some();
        is_stalled |= std::mem::take(&mut self.watch.is_transferring);
        if std::mem::replace(&mut self.watch.next_sequence, next_sequence) == next_sequence {
            self.sent.shrink();
        }
        let would_dial = was_heard && self.rails.iter().any(|rail| rail.link.is_none());
        self.watch.has_asked &= !saw_round;
        if (is_stalled || would_dial) && self.main.is_some() && !self.watch.has_asked {
            self.watch.has_asked = true;
            self.owe_beat_on_all(beat::QUESTION);
        }
        saw_round
    }
}

impl Endpoint {
    pub(in crate::endpoint) fn watch_rails(&mut self, now: Instant) {
        let tick = self.core.rail_settings.timeout / SILENT_ROUNDS;
        if self.core.railed.is_empty() || now.saturating_duration_since(self.last_rail_tick) < tick
        {
            return;
        }
        self.last_rail_tick = now;
        for (_, op) in self.core.ops.table.iter().filter(|(_, op)| op.is_transferring()) {
            if let Some(rails) = self.core.peers.get_mut(op.peer).and_then(|p| p.rails.as_mut()) {
                rails.watch.is_transferring = true;
            }
        }
        // A peer that is lost leaves the list.
        for index in (0..self.core.railed.len()).rev() {
            self.watch_rails_of(self.core.railed[index]);
        }
    }

    fn watch_rails_of(&mut self, id: PeerId) {
        let peer = &self.core.peers[id];
        let (expects_parts, next_sequence) = (!peer.invitations.is_empty(), peer.next_sequence);
        let (name, other_end) = (peer.name, peer.id);
        let is_leaving = peer.has_left || peer.told_goodbye;
        let fails_over = self.core.rail_settings.failover;
        let Some(rails) = &mut self.core.peers[id].rails else { return };
        let saw_round = rails.tick(expects_parts, next_sequence);
        let has_links = rails.has_links();
        rails.watch.ticks_without_links =
            if has_links { 0 } else { rails.watch.ticks_without_links + 1 };
        if rails.watch.ticks_without_links > TICKS_WITHOUT_LINKS {
            // A handshake that its transport has not given up may be waiting for a peer that computes.
            if !self.may_yet_connect(other_end) {
                self.lose_last_rail(id);
            }
            return;
        }

        let mut vacant = Vec::new();
        for (index, rail) in rails.rails.iter_mut().enumerate() {
            if rail.link.is_none() {
                vacant.push(index);
            }
            let Some(news) = &mut rail.news else { continue };
            news.ticks += 1;
            if news.ticks > TICKS_BEFORE_LOGGING && news.link.is_some() && !fails_over {
                let cause = format!("the rail {}; WEFTLINK_FAILOVER is off", news.cause);
                return self.lose_peer(id, self.core.peers[id].lost(cause), true);
            } else if news.ticks > TICKS_BEFORE_LOGGING && has_links && !is_leaving {
                rail.log_news(name, &self.core.tracer);
            }
        }
        self.core.activate(id);
        if !vacant.is_empty() && saw_round {
            self.age_handshakes(other_end, HANDSHAKE_ROUNDS);
        }
        if fails_over && !is_leaving {
            vacant.into_iter().for_each(|rail| self.try_rail_again(id, rail));
        }
    }

    fn try_rail_again(&mut self, id: PeerId, rail: usize) {
        let peer = &self.core.peers[id];
        if peer.state != State::Ready || self.is_greeting_on(peer.id, rail) {
            return;
        }
        let rails = self.core.rails(id);
        let is_urgent = !rails.has_links();
        let Redial { ticks_left, pause } = &mut rails.rails[rail].redial;
        if *ticks_left > 0 && !is_urgent {
            *ticks_left -= 1;
            return;
        }
        (*ticks_left, *pause) = (*pause, (*pause * 2).clamp(1, LONGEST_PAUSE));
        self.dial_rail(id, rail);
    }
}
