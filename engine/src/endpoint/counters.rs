//! Counters, which are always on. A small message costs two additions at each end.

use std::time::{Duration, Instant};

use super::peer::{self, Path, Peer, State};
use super::pump::Pump;
use super::{Endpoint, PeerId};
use crate::Result;

/// What has passed between this process and one peer, on all communicators together.
///
/// A collective counts as the messages that it is made of. An access to a window is no message, and
/// shows only on the rails, unless it goes through a mapping and so shows nowhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The sends that have been posted.
    pub messages_sent: u64,
    /// Their lengths.
    pub bytes_sent: u64,
    /// The messages that have arrived or been announced, whether or not they have been received.
    pub messages_received: u64,
    /// Their lengths.
    pub bytes_received: u64,
    /// How often a transport had no room for a post, which was then tried again.
    pub retries: u64,
    /// The sends and accesses that now wait for a connection, for credit or for room.
    pub queued_sends: u64,
    /// The receives that now wait for a message from this peer by name.
    pub posted_receives: u64,
    /// The messages that now wait for a receive.
    pub unmatched_messages: u64,
    /// Its links, by the number of the rail. There are none until it is connected.
    pub rails: Vec<RailCounters>,
}

/// What has passed over one rail to a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RailCounters {
    /// The backend and its device, such as `tcp/eth0`. Empty if the rail has never had a link.
    pub device: String,
    /// Whether it is in use now.
    pub is_up: bool,
    /// Whole messages, control messages, segments and writes.
    pub packets_sent: u64,
    /// Their payloads.
    pub bytes_sent: u64,
    /// The same in the other direction, and this process's reads.
    pub packets_received: u64,
    /// Their payloads.
    pub bytes_received: u64,
    /// The packets that were sent again on this rail, because their own had failed.
    pub retries: u64,
    /// How often it has failed while the peer lived.
    pub failures: u64,
    /// How often memory was registered for it. A hit in the registration cache does not count.
    pub registrations: u64,
    /// The packets that are now kept until the peer acknowledges them, as on several rails they are.
    pub unacknowledged_packets: u64,
}

/// How many, and how long together.
#[derive(Clone, Copy, Default)]
pub(super) struct Flow {
    count: u64,
    bytes: u64,
}

impl Flow {
    /// A peer may announce any length.
    #[inline(always)]
    pub(super) fn add(&mut self, len: usize) {
        self.count = self.count.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(len as u64);
    }

    fn and(self, other: Self) -> (u64, u64) {
        (self.count.wrapping_add(other.count), self.bytes.wrapping_add(other.bytes))
    }
}

/// A peer's counts. What takes a short cut is counted once, as both a message and a packet.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) sent_at_once: Flow,
    pub(super) received_whole: Flow,
    /// The other messages.
    pub(super) queued: Flow,
    pub(super) offered: Flow,
    pub(super) retries: u64,
    /// The other packets of its only link. Rails count all of theirs for themselves.
    pub(super) link: RailTally,
}

impl Tally {
    pub(super) fn sends(&self) -> u64 {
        self.sent_at_once.and(self.queued).0
    }

    pub(super) fn receives(&self) -> u64 {
        self.received_whole.and(self.offered).0
    }
}

#[derive(Default)]
pub(super) struct RailTally {
    /// That of its last link.
    pub(super) lane: Option<usize>,
    pub(super) sent: Flow,
    pub(super) received: Flow,
    pub(super) retries: u64,
    pub(super) failures: u64,
    registrations: u64,
}

/// Memory that a lane has registered during this run of the pump.
pub(super) struct Registration {
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) took: Duration,
}

impl Registration {
    /// Reads the clock only for a trace.
    pub(super) fn start() -> Option<Instant> {
        weftlink_tracing::is_on().then(Instant::now)
    }

    pub(super) fn new(started: Option<Instant>, address: *mut u8, len: usize) -> Self {
        let took = started.map_or(Duration::ZERO, |started| started.elapsed());
        Self { address: address.addr(), len, took }
    }
}

impl Peer {
    /// The number of a path's rail.
    pub(super) fn rail_of(&self, path: Path) -> usize {
        self.rails.as_ref().and_then(|rails| rails.number_of(path)).unwrap_or(0)
    }

    pub(super) fn tally_of(&mut self, rail: usize) -> &mut RailTally {
        match &mut self.rails {
            Some(rails) => rails.tally(rail),
            None => &mut self.tally.link,
        }
    }

    pub(super) fn tally_on(&mut self, path: Path) -> &mut RailTally {
        self.tally_of(self.rail_of(path))
    }
}

impl Pump<'_> {
    /// Only the pump registers memory, so whatever is new was for this peer.
    #[inline]
    pub(super) fn count_registrations(&mut self) {
        for lane in 0..self.lanes.len() {
            if !self.lanes[lane].registered.is_empty() {
                self.count_registrations_of(lane);
            }
        }
    }

    #[cold]
    fn count_registrations_of(&mut self, lane: usize) {
        let path = self.peer.paths().find(|path| path.lane == lane);
        let rail = path.map_or(0, |path| self.peer.rail_of(path));
        for registration in self.lanes[lane].registered.drain(..) {
            self.peer.tally_of(rail).registrations += 1;
            if weftlink_tracing::is_on() {
                self.tracer.registration(self.peer.name, (lane, rail), &registration);
            }
        }
    }
}

impl Endpoint {
    /// What has passed between this endpoint and a peer. A peer that is gone keeps its counts.
    ///
    /// # Errors
    /// If the peer has been removed.
    pub fn counters(&self, peer: PeerId) -> Result<Counters> {
        self.check_process()?;
        let peer = self.core.peers.get(peer).ok_or_else(peer::removed)?;
        let Tally { sent_at_once, received_whole, queued, offered, retries, link } = &peer.tally;
        let read = |tally: &RailTally, (sent, received): (Flow, Flow), is_up, kept: usize| {
            let (packets_sent, bytes_sent) = tally.sent.and(sent);
            let (packets_received, bytes_received) = tally.received.and(received);
            RailCounters {
                device: self.core.tracer.device(tally.lane).to_owned(),
                is_up,
                packets_sent,
                bytes_sent,
                packets_received,
                bytes_received,
                retries: tally.retries,
                failures: tally.failures,
                registrations: tally.registrations,
                unacknowledged_packets: kept as u64,
            }
        };
        let rails = match &peer.rails {
            Some(rails) => (rails.tallies())
                .map(|(tally, is_up, kept)| read(tally, Default::default(), is_up, kept))
                .collect(),
            None if link.lane.is_none() => Vec::new(),
            None => {
                vec![read(link, (*sent_at_once, *received_whole), peer.state == State::Ready, 0)]
            }
        };
        let (messages_sent, bytes_sent) = sent_at_once.and(*queued);
        let (messages_received, bytes_received) = received_whole.and(*offered);
        Ok(Counters {
            messages_sent,
            bytes_sent,
            messages_received,
            bytes_received,
            retries: *retries,
            queued_sends: peer.sends.len() as u64,
            posted_receives: peer.queues.posted.len() as u64,
            unmatched_messages: peer.queues.unexpected.len() as u64,
            rails,
        })
    }
}
