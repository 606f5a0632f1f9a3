//! Peers: adding them, connecting on first use, and losing them.

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;

use weftlink_transport::{ErrorKind, LinkId, Post, SendOptions};

use super::credit::Credit;
use super::lane::{LOOPBACK, Lane, LinkUser};
use super::matching::Queues;
use super::op::OpId;
use super::pump::{Bulk, Urgent};
use super::{Core, Endpoint, loopback};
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

pub(super) struct Peer {
    pub(super) state: State,
    /// Whether it is in the pump's list.
    pub(super) active: bool,
    pub(super) lane: usize,
    pub(super) link: LinkId,
    pub(super) next_sequence: u32,
    pub(super) credit: Credit,
    /// The poll count at its last non-blocking send, and how many there have been since that poll.
    pub(super) burst: (u32, u32),

    /// The pump's queues, the most pressing first.
    pub(super) urgent: VecDeque<Urgent>,
    pub(super) sends: VecDeque<OpId>,
    pub(super) bulk: VecDeque<Bulk>,

    pub(super) queues: Queues,
    /// The peer's op whose eager part is arriving, and the receive that takes it.
    pub(super) arriving: Option<(u64, OpId)>,
    /// The receives that it may write to, by notification value.
    pub(super) invitations: HashMap<u32, OpId>,
    pub(super) last_invitation: u32,

    pub(super) name: PeerName,
    pub(super) id: EndpointId,
    address: Option<Address>,
    /// Why it is gone, or, while it is not, why the pump must drop it.
    pub(super) error: Option<Error>,
    pub(super) has_left: bool,
    pub(super) told_goodbye: bool,
}

impl Peer {
    fn new(id: EndpointId) -> Self {
        Self {
            state: State::Unconnected,
            active: false,
            lane: LOOPBACK,
            link: loopback::LINK,
            next_sequence: 0,
            credit: Credit::default(),
            burst: (0, 0),
            urgent: VecDeque::new(),
            sends: VecDeque::new(),
            bulk: VecDeque::new(),
            queues: Queues::default(),
            arriving: None,
            invitations: HashMap::new(),
            last_invitation: 0,
            name: PeerName::Unranked(bytemuck::pod_read_unaligned(&id[..8])),
            id,
            address: None,
            error: None,
            has_left: false,
            told_goodbye: false,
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

    /// Sends one message, which takes along all the credit that is owed.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        lane: &mut Lane,
        mut header: Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Post {
        header.sequence = self.next_sequence;
        header.credit = self.credit.owed();
        lane.warm();
        let mut raw = weftlink_transport::Header::default();
        header.write(&mut raw);
        match lane.transport.send(self.link, &raw, payload, options) {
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
        // So that the first message that comes early does not allocate on a warm path.
        peer.queues.reserve();
        peer.sends.reserve(4);
        self.active.reserve(1 + self.active.capacity().min(self.peers.len()));
        self.matcher.stock_pool();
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
        if is_self && is_new {
            self.lanes[LOOPBACK].open_link(loopback::LINK, LinkUser::Peer(id));
            self.core.make_ready(id, LOOPBACK, loopback::LINK, 0);
        }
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
    pub(crate) fn check_peer(&self, peer: PeerId) -> Result<()> {
        self.core.peers.get(peer).ok_or_else(removed)?.check()
    }

    /// The lane that a peer has or would get.
    pub(super) fn lane_to(&self, id: PeerId) -> Result<usize> {
        let peer = self.core.peers.get(id).ok_or_else(removed)?;
        if peer.state == State::Ready { Ok(peer.lane) } else { Ok(self.best_lane(peer)?.0) }
    }

    fn best_lane<'a>(&self, peer: &'a Peer) -> Result<(usize, &'a [u8])> {
        let theirs = || peer.address.iter().flat_map(Address::lanes);
        let usable = self.lanes.iter().enumerate().find_map(|(index, lane)| {
            let (_, address) = theirs().find(|(name, _)| *name == lane.name.as_bytes())?;
            lane.transport.reaches(address).then_some((index, address))
        });
        usable.ok_or_else(|| {
            let ours: Vec<_> = self.lanes[1..].iter().map(|lane| lane.name.as_str()).collect();
            let theirs: Vec<_> = theirs().map(|(name, _)| String::from_utf8_lossy(name)).collect();
            peer.lost(format_args!(
                "no backend reaches it (this process has [{}], and it has [{}]); \
                 check WEFTLINK_BACKEND on both",
                ours.join(", "),
                theirs.join(", ")
            ))
        })
    }

    /// Starts to connect, unless that has happened.
    #[cold]
    pub(super) fn connect(&mut self, id: PeerId) {
        let Some(peer) = self.core.peers.get(id).filter(|peer| peer.state == State::Unconnected)
        else {
            return;
        };
        self.core.ops.stirred = true;
        let started = self.best_lane(peer).and_then(|(lane, address)| {
            let link =
                self.lanes[lane].transport.connect(address).map_err(|cause| peer.lost(cause))?;
            Ok((lane, link))
        });
        match started {
            Ok((lane, link)) => {
                self.core.peers[id].state = State::Connecting;
                self.say_hello(id, lane, link);
            }
            // It may have connected to us, sent its messages and left, with that link still unread.
            Err(_) if self.may_have_selected(self.core.peers[id].id) => {
                self.core.peers[id].state = State::Connecting;
            }
            Err(error) => self.lose_peer(id, error, false),
        }
    }

    /// Ends a peer's links and fails its operations. Messages that arrived whole can still be
    /// received. `crashed` is whether it went without a goodbye after it had been connected.
    #[cold]
    pub(super) fn lose_peer(&mut self, id: PeerId, error: Error, crashed: bool) {
        let Some(peer) = self.core.peers.get_mut(id).filter(|peer| peer.state != State::Gone)
        else {
            return;
        };
        if peer.state == State::Ready {
            self.lanes[peer.lane].close_link(peer.link);
        }
        (peer.state, peer.error) = (State::Gone, Some(error.clone()));
        peer.sends.clear();
        peer.bulk.clear();
        peer.queues.posted.clear();
        let (endpoint_id, urgent) = (peer.id, std::mem::take(&mut peer.urgent));
        for op in self.core.ops.live_ids(|op| op.peer == id) {
            self.core.ops.fail(op, error.clone());
        }
        urgent.iter().filter_map(Urgent::held).for_each(|op| self.core.ops.let_go(op));
        self.core.ops.stirred = true;
        self.end_handshakes_with(endpoint_id);
        if crashed {
            self.core.note_crash(id);
        }
    }
}
