//! Peers: adding them, sending to them, and losing them.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;

use weftlink_bootstrap::Secret;
use weftlink_transport::{ErrorKind, LinkId, Post, SendOptions};

use super::counters::Tally;
use super::credit::Credit;
use super::lane::{LOOPBACK, Lane, LinkUser};
use super::matching::Queues;
use super::op::OpId;
use super::pump::{Bulk, Urgent};
use super::rails::{Rails, Route};
use super::{Core, Endpoint, loopback, trace};
use crate::wire::{EndpointId, Header};
use crate::{Address, Error, PeerName, Result};

slotmap::new_key_type! {
    /// One of an endpoint's peers. The id of a peer that was removed never names another.
    pub struct PeerId;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum State {
    Unconnected,
    Connecting,
    Ready,
    Gone,
}

/// One of a peer's links.
#[derive(Clone, Copy)]
pub(super) struct Path {
    pub(super) lane: usize,
    pub(super) link: LinkId,
    /// What both ends call it: 0, unless the peer has rails.
    pub(super) name: u64,
    /// On rails, the speed of its slower end.
    pub(super) bytes_per_ns: f64,
}

pub(super) struct Peer {
    pub(super) state: State,
    /// Whether it is in the pump's list.
    pub(super) active: bool,
    /// The lane of its matched traffic.
    pub(super) lane: usize,
    /// Its link, unless it has `rails`.
    link: LinkId,
    pub(super) rails: Option<Box<Rails>>,
    pub(super) next_sequence: u32,
    pub(super) credit: Credit,
    /// The poll count at its last non-blocking send, and how many there have been since that poll.
    pub(super) burst: (u32, u32),
    pub(super) tally: Tally,

    /// The pump's queues, the most pressing first.
    pub(super) urgent: VecDeque<Urgent>,
    pub(super) sends: VecDeque<OpId>,
    /// Sends, each with the slot of one of its writes.
    pub(super) writes: VecDeque<(OpId, usize)>,
    pub(super) bulk: VecDeque<Bulk>,

    pub(super) queues: Queues,
    /// The peer's op whose eager part is arriving, and the receive that takes it.
    pub(super) arriving: Option<(u64, OpId)>,
    /// The receives that it may write to, by the number of the part.
    pub(super) invitations: HashMap<u32, OpId>,
    last_invitation: u32,

    pub(super) name: PeerName,
    pub(super) id: EndpointId,
    /// The name of its first link. A later link joins only if both ends still know it.
    pub(super) session: Option<u64>,
    pub(super) address: Option<Address>,
    /// Why it is gone, or, while it is not, why the pump must drop it.
    pub(super) error: Option<Error>,
    /// How often it has dropped a link before answering on it.
    pub(super) redials: u8,
    pub(super) has_left: bool,
    pub(super) told_goodbye: bool,
    /// The sequence number, kind and request of the last packet whose start was traced.
    pub(super) last_traced: Option<(u32, u8, u64)>,
}

impl Peer {
    fn new(id: EndpointId) -> Self {
        Self {
            state: State::Unconnected,
            active: false,
            lane: LOOPBACK,
            link: loopback::LINK,
            rails: None,
            next_sequence: 0,
            credit: Credit::default(),
            burst: (0, 0),
            tally: Tally::default(),
            urgent: VecDeque::new(),
            sends: VecDeque::new(),
            writes: VecDeque::new(),
            bulk: VecDeque::new(),
            queues: Queues::default(),
            arriving: None,
            invitations: HashMap::new(),
            last_invitation: 0,
            name: PeerName::Unranked(bytemuck::pod_read_unaligned(&id[..8])),
            id,
            session: None,
            address: None,
            error: None,
            redials: 0,
            has_left: false,
            told_goodbye: false,
            last_traced: None,
        }
    }

    #[cold]
    pub(super) fn lost(&self, cause: impl Display) -> Error {
        Error::PeerLost { peer: self.name, cause: cause.to_string() }
    }

    #[cold]
    pub(super) fn left(&self) -> Error {
        self.lost("it has finished")
    }

    /// Why nothing more can be done with it, if that is so.
    #[inline(always)]
    pub(super) fn check(&self) -> Result<()> {
        match (self.state, &self.error) {
            (State::Gone, Some(error)) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The links that can be used. This and the next two are for a peer that is ready.
    pub(super) fn paths(&self) -> impl Iterator<Item = Path> {
        self.only_path().into_iter().chain(self.rails.iter().flat_map(|rails| rails.paths()))
    }

    pub(super) fn main_path(&self) -> Option<Path> {
        self.rails.as_ref().map_or(self.only_path(), |rails| rails.main_path())
    }

    pub(super) fn path_named(&self, name: u64) -> Option<Path> {
        self.rails.as_ref().map_or(self.only_path(), |rails| rails.path_named(name))
    }

    pub(super) fn only_path(&self) -> Option<Path> {
        let path = Path { lane: self.lane, link: self.link, name: 0, bytes_per_ns: 0.0 };
        self.rails.is_none().then_some(path)
    }

    pub(super) fn follow_main_rail(&mut self) {
        self.lane = self.main_path().map_or(self.lane, |path| path.lane);
    }

    pub(super) fn has_doomed_rail(&self) -> bool {
        self.rails.as_ref().is_some_and(|rails| rails.has_doomed)
    }

    /// Numbers a part that the peer may write to a receive. None is 0.
    pub(super) fn invite(&mut self, receive: OpId) -> u32 {
        self.last_invitation = self.last_invitation.wrapping_add(1).max(1);
        self.invitations.insert(self.last_invitation, receive);
        self.last_invitation
    }

    /// Sends one message, which takes along all the credit that is owed.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        lanes: &mut [Lane],
        (mut header, payload): (Header, &[u8]),
        options: SendOptions,
        route: Route,
    ) -> Post {
        header.sequence = self.next_sequence;
        header.credit = self.credit.owed();
        let mut raw = weftlink_transport::Header::default();
        header.write(&mut raw);
        let sent = match &mut self.rails {
            None => {
                let lane = &mut lanes[self.lane];
                lane.warm();
                lane.transport.send(self.link, &raw, payload, options)
            }
            Some(rails) => Ok(rails.post(lanes, (&raw, payload), options, route)),
        };
        match sent {
            Ok(Post::Busy) => Post::Busy,
            Ok(post) => {
                self.next_sequence = self.next_sequence.wrapping_add(1);
                self.credit.mark_returned();
                post
            }
            Err(cause) => {
                // A link that closed may still have messages for us. Its end comes after them.
                if cause.kind() != ErrorKind::Closed {
                    self.error = Some(self.lost(cause));
                }
                Post::Busy
            }
        }
    }
}

#[cold]
pub(super) fn removed() -> Error {
    Error::PeerLost { peer: PeerName::Unranked(0), cause: "it has been removed".to_owned() }
}

impl Core {
    /// The peer with this id, and whether it is new.
    pub(super) fn find_or_add(&mut self, id: EndpointId) -> (PeerId, bool) {
        let known = self.peer_ids.len();
        let peer = *self.peer_ids.entry(id).or_insert_with(|| self.peers.insert(Peer::new(id)));
        (peer, self.peer_ids.len() > known)
    }

    /// Tells the pump to look at a peer.
    #[inline]
    pub(super) fn activate(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        self.ops.stirred = true;
        if !peer.active && peer.state == State::Ready {
            peer.active = true;
            self.active.push(id);
        }
    }

    /// Makes a peer that has a link usable.
    pub(super) fn make_ready(&mut self, id: PeerId, lane: usize, link: LinkId, next_sequence: u32) {
        let peer = &mut self.peers[id];
        (peer.state, peer.lane, peer.link, peer.next_sequence) =
            (State::Ready, lane, link, next_sequence);
        peer.tally.link.lane = Some(lane);
        // So that the first message that comes early does not allocate on a warm path.
        peer.queues.reserve();
        peer.sends.reserve(4);
        self.active.reserve(1 + self.active.capacity().min(self.peers.len()));
        self.matcher.stock_pool();
        self.announce_crashes_to(id);
        self.announce_aborts_to(id);
        self.activate(id);
    }
}

impl Endpoint {
    /// Adds a peer, which may be this endpoint itself. It is connected when it is first used.
    pub fn add_peer(&mut self, address: Address, name: Option<PeerName>) -> PeerId {
        let (id, is_new) = self.core.find_or_add(address.id());
        let is_self = address.id() == self.address.id();
        let peer = &mut self.core.peers[id];
        peer.name = name.unwrap_or(peer.name);
        peer.address = Some(address);
        self.core.tracer.meet(peer, is_self);
        if is_self && is_new {
            self.core.own = id;
            self.lanes[LOOPBACK].open_link(loopback::LINK, LinkUser::Peer(id));
            self.core.make_ready(id, LOOPBACK, loopback::LINK, 0);
        }
        id
    }

    /// Adds a peer that has another secret, and so cannot dial this endpoint. It has to
    /// [`accept`](Self::accept) it.
    pub fn add_foreign_peer(&mut self, address: Address, name: PeerName, secret: Secret) -> PeerId {
        let id = self.add_peer(address, Some(name));
        self.core.connections.secrets.insert(id, secret);
        id
    }

    /// The next peer that has connected, and proved that it knows the secret, without being added.
    pub fn accept(&mut self) -> Option<PeerId> {
        self.core.newcomers.pop_front()
    }

    /// Disconnects a peer and forgets it. Its operations fail, and its messages are dropped.
    pub fn remove_peer(&mut self, id: PeerId) {
        let Some(peer) = self.core.peers.get(id) else { return };
        self.lose_peer(id, peer.lost("it has been removed"), false);
        while self.core.drop_unexpected(id, |_| true) {}
        self.core.forget_blame(id);
        self.core.connections.secrets.remove(&id);
        self.core.newcomers.retain(|&newcomer| newcomer != id);
        self.core.active.retain(|&active| active != id);
        if let Some(peer) = self.core.peers.remove(id) {
            self.core.peer_ids.remove(&peer.id);
        }
    }

    /// What a peer is called in errors.
    pub fn name(&self, peer: PeerId) -> PeerName {
        self.core.peers.get(peer).map_or(PeerName::Unranked(0), |peer| peer.name)
    }

    /// Fails if the peer is known to be gone.
    ///
    /// # Errors
    /// [`Error::PeerLost`].
    #[inline]
    pub fn check_peer(&self, peer: PeerId) -> Result<()> {
        self.core.peers.get(peer).ok_or_else(removed)?.check()
    }

    /// Ends a peer's links and fails its operations. Messages that arrived whole can still be
    /// received. `crashed` is whether it went without a goodbye after it had been connected.
    #[cold]
    pub(super) fn lose_peer(&mut self, id: PeerId, error: Error, crashed: bool) {
        if self.core.is_gone(id) {
            return;
        }
        let (error, crashed) = self.core.explain_loss(id, error, crashed);
        let peer = &mut self.core.peers[id];
        // A peer closes its link, with no goodbye of its own, when it hears ours.
        let crashed = crashed && !peer.told_goodbye;
        if let Some(rails) = &mut peer.rails {
            rails.close(&mut self.lanes);
            self.core.railed.retain(|&railed| railed != id);
        } else if peer.state == State::Ready {
            self.lanes[peer.lane].close_link(peer.link);
        }
        if trace::is_on() {
            self.core.tracer.disconnect(peer.name, crashed, &error.to_string());
        }
        if let Some(session) = peer.session.filter(|_| !peer.has_left) {
            self.core.connections.note_loss(id, session);
        }
        (peer.state, peer.error) = (State::Gone, Some(error.clone()));
        peer.sends.clear();
        peer.writes.clear();
        peer.bulk.clear();
        peer.queues.posted.retain(|_| false);
        let (endpoint_id, urgent) = (peer.id, std::mem::take(&mut peer.urgent));
        for op in self.core.ops.live_ids(|op| op.peer == id) {
            self.core.ops.fail(op, error.clone());
        }
        let halting =
            self.core.ops.table.iter().filter(|(_, op)| op.peer == id && op.awaits_halt());
        for op in Vec::from_iter(halting.map(|(op, _)| op)) {
            self.core.stop_awaiting_halt(op);
        }
        urgent.iter().filter_map(Urgent::held).for_each(|op| self.core.ops.let_go(op));
        self.core.ops.stirred = true;
        self.end_handshakes_with(endpoint_id);
        self.core.stir_agreements();
        if crashed {
            self.core.note_crash(id);
            self.core.spread_rumour(id, &error);
        }
    }
}
