//! Connections: conversations with peers that belong to no job.
//!
//! A connection is a context at each end, so any number of them share one peer's links. The end
//! that closes first says `HANG_UP`, and the other answers in kind. After the answer nothing more
//! comes for the context, and what nobody received is dropped.

use std::collections::{HashMap, HashSet};

use weftlink_bootstrap::Secret;

use super::lane::LOOPBACK;
use super::op::{Role, Stage};
use super::peer::{self, Peer, State};
use super::{Core, Endpoint, Envelope, Fault, PeerId, Selector};
use crate::wire::{Header, kind};
use crate::{Address, Error, PeerName, Result};

/// The contexts below this are for channels.
const FIRST_CONTEXT: u32 = 1 << 31;

/// What an endpoint with no shared secret lets others connect to it with.
pub(crate) type Key = [u8; 32];

/// The sessions that an endpoint has lost most recently, or zeros.
pub(crate) type LostSessions = [[u8; 8]; 16];

/// One end of a two-way conversation, from a [`Listener`](crate::Listener) or a
/// [`Connector`](crate::Connector). It lasts until [`Endpoint::hang_up`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    peer: PeerId,
    inbound: u32,
    outbound: u32,
}

impl Connection {
    /// A context below those of connections, which both ends use by agreement. It is never hung up.
    #[doc(hidden)]
    #[inline(always)]
    pub fn agreed(peer: PeerId, context: u32) -> Self {
        Self { peer, inbound: context, outbound: context }
    }

    /// The other end's endpoint.
    #[inline(always)]
    pub fn peer(self) -> PeerId {
        self.peer
    }

    /// What a message to the other end is sent with.
    #[inline(always)]
    pub fn envelope(self, tag: u64) -> Envelope {
        Envelope { context: self.outbound, tag, stamp: 0 }
    }

    /// What a message from the other end is received with. `None` is any tag.
    #[inline(always)]
    pub fn selector(self, tag: Option<u64>) -> Selector {
        Selector { peer: Some(self.peer), context: self.inbound, tag }
    }
}

/// What each end tells the other in order to make a connection.
pub(crate) struct Card {
    pub(crate) address: Address,
    pub(crate) key: Option<Key>,
    /// Where its messages are to be sent.
    pub(crate) context: u32,
    /// The other end may still be waiting for the links of one of them to return.
    pub(crate) lost: LostSessions,
}

#[derive(Default)]
pub(super) struct Connections {
    pub(super) key: Option<Key>,
    /// What the links to a peer are made with, where that is not this endpoint's own secret.
    pub(super) secrets: HashMap<PeerId, Secret>,
    /// By inbound context.
    entries: HashMap<u32, Entry>,
    /// How many of them the other end has closed, and this one has not.
    half_closed: usize,
    opened: u32,
    /// The peers that were added for a connection, and for nothing else.
    guests: HashSet<PeerId>,
    /// How many entries and guests there may be before the next sweep.
    sweep_above: usize,
    lost: LostSessions,
}

impl Connections {
    pub(super) fn note_loss(&mut self, peer: PeerId, session: u64) {
        if self.guests.contains(&peer) {
            self.lost.rotate_right(1);
            self.lost[0] = session.to_le_bytes();
        }
    }
}

#[derive(Default)]
struct Entry {
    /// Unknown until the other end's card has come.
    peer: Option<PeerId>,
    is_closed_here: bool,
    is_closed_there: bool,
}

impl Endpoint {
    /// Sets a context aside for a connection.
    pub(crate) fn new_card(&mut self) -> Card {
        self.sweep_connections();
        let Connections { entries, opened, key, lost, .. } = &mut self.core.connections;
        while entries.contains_key(&(FIRST_CONTEXT | *opened)) {
            *opened = opened.wrapping_add(1);
        }
        let context = FIRST_CONTEXT | *opened;
        *opened = opened.wrapping_add(1);
        entries.insert(context, Entry::default());
        Card { address: self.address.clone(), key: *key, context, lost: *lost }
    }

    /// Frees the context of a card that has led to no connection.
    pub(crate) fn discard_card(&mut self, context: u32) {
        self.core.forget_connection(context);
    }

    /// The secret that all its peers know, if there is one.
    pub fn shared_secret(&self) -> Option<Secret> {
        self.core.connections.key.is_none().then(|| self.secret.clone())
    }

    /// Joins a context of ours to the other end's card, and starts the links to it.
    pub(crate) fn open_connection(&mut self, inbound: u32, theirs: Card) -> Connection {
        let Card { address, key, context: outbound, lost } = theirs;
        let is_broken = |peer: &Peer| match peer.state {
            State::Gone => !peer.has_left,
            _ => peer.session.is_some_and(|session| lost.contains(&session.to_le_bytes())),
        };
        // Its links broke, and yet it lives. Its earlier connections stay broken.
        if let Some(&old) = self.core.peer_ids.get(&address.id())
            && self.core.connections.guests.contains(&old)
            && self.core.peers.get(old).is_some_and(is_broken)
        {
            self.lose_peer(old, self.core.peers[old].lost("it has closed its links to us"), false);
            self.remove_guest(old);
        }
        let known = self.core.peer_ids.get(&address.id()).copied();
        let known = known.filter(|&peer| self.core.peers[peer].address.is_some());
        let peer = known.unwrap_or_else(|| {
            let peer = self.add_peer(address, None);
            self.core.newcomers.retain(|&newcomer| newcomer != peer);
            self.core.connections.guests.insert(peer);
            self.core.connections.secrets.extend(key.map(|key| (peer, Secret::from_key(&key))));
            peer
        });
        self.core.connections.entries.entry(inbound).or_default().peer = Some(peer);
        self.connect(peer);
        Connection { peer, inbound, outbound }
    }

    /// Whether a new connection's peer has a link, or has had one and may have sent on it.
    pub(crate) fn is_linked(&self, connection: Connection) -> Result<bool> {
        let peer = self.core.peers.get(connection.peer).ok_or_else(peer::removed)?;
        if peer.state == State::Ready || peer.lane != LOOPBACK {
            return Ok(true);
        }
        peer.check().map(|()| false)
    }

    /// To be called before a send on a connection.
    ///
    /// # Errors
    /// [`Error::Abandoned`] if the other end has hung up.
    #[inline(always)]
    pub fn check_can_send(&self, connection: Connection) -> Result<()> {
        let Connections { half_closed, entries, .. } = &self.core.connections;
        if *half_closed > 0 && entries.get(&connection.inbound).is_some_and(|it| it.is_closed_there)
        {
            return Err(hung_up(self.name(connection.peer)));
        }
        Ok(())
    }

    /// To be called before a receive on a connection.
    ///
    /// # Errors
    /// [`Error::Abandoned`] if the other end has hung up, and has left no message with this tag.
    #[inline(always)]
    pub fn check_can_receive(&self, connection: Connection, tag: Option<u64>) -> Result<()> {
        self.check_can_send(connection).or_else(|error| {
            let waiting = self.core.peers.get(connection.peer).map(|peer| &peer.queues.unexpected);
            waiting.filter(|it| it.has_one_for(&connection.selector(tag))).map(drop).ok_or(error)
        })
    }

    /// Drops the messages with this tag that wait on a connection. The sender of a long one is not
    /// told, and has to withdraw it.
    pub fn discard_waiting(&mut self, connection: Connection, tag: u64) {
        let Connection { peer, inbound, .. } = connection;
        let is_meant = |it: &Envelope| (it.context, it.tag) == (inbound, tag);
        if self.core.peers.contains_key(peer) {
            while self.core.drop_unexpected(peer, |message| is_meant(&message.envelope)) {}
        }
    }

    /// Closes a connection. Its unfinished operations at both ends fail, and their tickets still
    /// have to be taken. The other end can receive the messages whose sends had succeeded.
    pub fn hang_up(&mut self, connection: Connection) {
        let Connection { peer, inbound, outbound } = connection;
        let entry = self.core.connections.entries.get_mut(&inbound);
        let Some(entry) = entry.filter(|entry| !entry.is_closed_here) else { return };
        let is_closed_there = entry.is_closed_there;
        entry.is_closed_here = !is_closed_there;
        let unfinished = self.core.ops.live_ids(|op| {
            op.peer == peer
                && (op.role == Role::Send && op.envelope.context == outbound
                    || op.is_receive() && op.envelope.context == inbound)
        });
        unfinished.into_iter().for_each(|id| self.core.withdraw(id, Error::StaleRequest));
        if is_closed_there || self.check_peer(peer).is_err() {
            self.core.forget_connection(inbound);
        } else {
            self.core.say_hang_up(peer, (inbound, outbound), false);
        }
        if self.core.peers.contains_key(peer) {
            self.pump_now(peer, false);
        }
    }

    /// Whether all that has been sent would arrive if the process ended now.
    pub fn is_drained(&mut self) -> bool {
        let mut ready = self.core.peers.values().filter(|peer| peer.state == State::Ready);
        ready.all(|peer| peer.is_drained(&mut self.lanes))
    }

    /// Forgets the peers that are gone, once no connection needs them. It costs a constant time for
    /// each connection that is made.
    fn sweep_connections(&mut self) {
        let count = |it: &Connections| it.entries.len() + it.guests.len();
        if count(&self.core.connections) <= self.core.connections.sweep_above {
            return;
        }
        let Core { connections, peers, .. } = &self.core;
        let is_gone = |peer| peers.get(peer).is_none_or(|peer| peer.state == State::Gone);
        let mut unneeded = HashSet::<PeerId>::from_iter(connections.guests.iter().copied());
        unneeded.retain(|&guest| is_gone(guest));
        let mut unanswered = Vec::new();
        for (&context, entry) in &connections.entries {
            match entry.peer {
                Some(peer) if !entry.is_closed_here => drop(unneeded.remove(&peer)),
                Some(peer) if is_gone(peer) => unanswered.push(context),
                _ => {}
            }
        }
        unanswered.into_iter().for_each(|context| self.core.forget_connection(context));
        unneeded.into_iter().for_each(|guest| self.remove_guest(guest));
        self.core.connections.sweep_above = 2 * count(&self.core.connections);
    }

    fn remove_guest(&mut self, guest: PeerId) {
        self.remove_peer(guest);
        self.core.connections.guests.remove(&guest);
    }
}

impl Core {
    /// It waits in the queue if the peer has no link yet.
    fn say_hang_up(&mut self, to: PeerId, (ours, theirs): (u32, u32), is_answer: bool) {
        let header = Header::new(kind::HANG_UP, ours.into(), is_answer.into());
        self.tell_once_linked(to, Header { context: theirs, ..header }, &[]);
    }

    pub(super) fn on_hang_up(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let (inbound, outbound) = (header.context, header.tag as u32);
        let entry = self.connections.entries.get_mut(&inbound);
        let entry = entry.filter(|it| it.peer.is_none_or(|peer| peer == from));
        let Some(entry) = entry.filter(|entry| !entry.is_closed_there) else { return Ok(()) };
        if entry.is_closed_here {
            // It is the answer, or one that crossed ours and does as well.
            self.forget_connection(inbound);
            return Ok(());
        }
        if header.stamp != 0 {
            return Err(Fault::Protocol("it answered what was not said"));
        }
        entry.is_closed_there = true;
        self.connections.half_closed += 1;
        // A send that was accepted may have arrived whole. If it has not, the peer has said so.
        let hopeless = self.ops.live_ids(|op| {
            let context = op.envelope.context;
            op.peer == from
                && (op.role == Role::Send && context == outbound && op.stage != Stage::Accepted
                    || op.is_receive() && context == inbound && op.stage == Stage::Waiting)
        });
        let error = hung_up(self.peers[from].name);
        hopeless.into_iter().for_each(|id| self.withdraw(id, error.clone()));
        self.say_hang_up(from, (inbound, outbound), true);
        Ok(())
    }

    fn forget_connection(&mut self, inbound: u32) {
        let Some(entry) = self.connections.entries.remove(&inbound) else { return };
        self.connections.half_closed -= usize::from(entry.is_closed_there);
        if let Some(peer) = entry.peer.filter(|&peer| self.peers.contains_key(peer)) {
            while self.drop_unexpected(peer, |message| message.envelope.context == inbound) {}
        }
    }
}

#[cold]
fn hung_up(peer: PeerName) -> Error {
    Error::Abandoned { peer, cause: "it has closed the connection".to_owned() }
}
