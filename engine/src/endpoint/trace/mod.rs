//! The engine's trace events. Everything here is called only if tracing [`is_on`].
//!
//! The short cuts for small messages hold no events. While tracing is on, a send takes the way of a
//! queued one, and every op is given an `extra`, which keeps it off the other short cuts.

mod packets;
mod requests;

pub(super) use weftlink_tracing::is_on;
use weftlink_tracing::{Origin, events};

pub(super) use self::packets::Step;
pub(super) use self::requests::Traced;
use super::counters::Registration;
use super::lane::{LOOPBACK, Lane};
use super::peer::{Peer, State};
use super::{Core, Endpoint, PeerId};
use crate::wire::EndpointId;
use crate::{Error, PeerName};

/// The `peer` of a receive from any.
const ANY: i64 = -1;

/// What events call this endpoint and its lanes.
#[derive(Default)]
pub(super) struct Tracer {
    origin: Origin,
    devices: Vec<String>,
}

/// One with no rank gets a number that JSON's readers can hold.
fn rank_of(name: PeerName) -> i64 {
    match name {
        PeerName::Rank(rank) => rank as i64,
        PeerName::Unranked(id) => ANY - 1 - (id >> 16) as i64,
        PeerName::OffloadServer => ANY,
    }
}

fn leading_word(id: &EndpointId) -> u64 {
    bytemuck::pod_read_unaligned(&id[..8])
}

impl Tracer {
    pub(super) fn new(id: &EndpointId, lanes: &[Lane], devices: &[String]) -> Self {
        let name = |(index, (lane, device)): (usize, (&Lane, &String))| match index {
            LOOPBACK => device.clone(),
            _ => format!("{}/{device}", lane.backend),
        };
        Self {
            origin: Origin { job: 0, rank: rank_of(PeerName::Unranked(leading_word(id))) },
            devices: lanes.iter().zip(devices).enumerate().map(name).collect(),
        }
    }

    /// A job is known by the random id of its rank 0.
    pub(super) fn meet(&mut self, peer: &Peer, is_self: bool) {
        if is_self {
            self.origin.rank = rank_of(peer.name);
        }
        if peer.name == PeerName::Rank(0) {
            self.origin.job = leading_word(&peer.id);
        }
    }

    pub(super) fn device(&self, lane: Option<usize>) -> &str {
        lane.map_or("", |lane| &self.devices[lane])
    }

    #[cold]
    pub(super) fn connect(&self, peer: PeerName, (lane, rail): (usize, usize)) {
        let Self { origin, devices } = self;
        let (peer, device, rail) = (rank_of(peer), &devices[lane], rail as u32);
        events::Connect { origin, peer, device, rail }.record();
    }

    #[cold]
    pub(super) fn disconnect(&self, peer: PeerName, crashed: bool, cause: &str) {
        let (origin, peer) = (&self.origin, rank_of(peer));
        events::Disconnect { origin, peer, failed: crashed.into(), cause }.record();
    }

    #[cold]
    pub(super) fn rail_failure(&self, peer: PeerName, place: (usize, usize), cause: &str) {
        let Self { origin, devices } = self;
        let (peer, device, rail) = (rank_of(peer), &devices[place.0], place.1 as u32);
        events::RailFailure { origin, peer, device, rail, cause }.record();
    }

    #[cold]
    pub(super) fn registration(&self, peer: PeerName, place: (usize, usize), made: &Registration) {
        events::MemoryRegister {
            origin: &self.origin,
            peer: rank_of(peer),
            device: &self.devices[place.0],
            rail: place.1 as u32,
            address: made.address as u64,
            size: made.len as u64,
            duration: made.took.as_nanos() as u64,
        }
        .record();
    }
}

impl Core {
    /// The fields `peer` and `device` for a peer's matched traffic.
    fn trace_peer(&self, id: PeerId) -> (i64, &str) {
        self.peers.get(id).map_or((ANY, ""), |peer| {
            let lane = peer.tally.link.lane.and(Some(peer.lane));
            (rank_of(peer.name), self.tracer.device(lane))
        })
    }

    /// `request` is 0 for a call that failed before it had one.
    #[cold]
    pub(super) fn trace_error(&self, peer: PeerId, (comm, request): (u32, u64), cause: &Error) {
        let (origin, peer) = (&self.tracer.origin, self.trace_peer(peer).0);
        events::Error { origin, peer, comm, request, cause: &cause.to_string() }.record();
    }
}

impl Endpoint {
    /// Whose trace events this endpoint's are. A layer above gives it to its own.
    pub fn trace_origin(&self) -> &Origin {
        &self.core.tracer.origin
    }

    /// What trace events call a peer.
    pub fn trace_rank(&self, peer: PeerId) -> i64 {
        self.core.trace_peer(peer).0
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if !is_on() {
            return;
        }
        self.core.trace_the_ends_that_nobody_took();
        for peer in self.core.peers.values() {
            if peer.state == State::Ready && peer.lane != LOOPBACK {
                self.core.tracer.disconnect(peer.name, false, "this endpoint has finished");
            }
        }
    }
}
