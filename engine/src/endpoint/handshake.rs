//! Turns a link into a peer's link.
//!
//! Each end proves that it knows the secret, by a MAC over both ids and both nonces:
//! `HELLO`, `CHALLENGE`, `PROOF`. Two endpoints may connect to each other at the same time, so the
//! one with the lower id then `SELECT`s the first link that was proved, and the other closes the
//! rest. Nothing else is sent before that.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::{Duration, Instant};

use weftlink_transport::{LinkId, Post, SendOptions};

use super::lane::LinkUser;
use super::peer::State;
use super::{Endpoint, Fault, PeerId};
use crate::wire::{self, EndpointId, Header, Hello, Nonce, kind};

/// A connector answers only when it polls, and may compute for a long time first. So a link that
/// has proved nothing is dropped only when it is this old and many others wait too.
const STRANGER_PATIENCE: Duration = Duration::from_secs(30);
const MAX_PATIENT_STRANGERS: usize = 256;

pub(super) struct Handshake {
    /// The peer that this endpoint is connecting to, or `None` if it accepted the link.
    connecting_to: Option<PeerId>,
    hello: Option<Hello>,
    acceptor_nonce: Nonce,
    proved: bool,
    outbox: VecDeque<(u8, Vec<u8>)>,
    next_sequence: u32,
    started: Instant,
}

impl Handshake {
    fn new(connecting_to: Option<PeerId>) -> Box<Self> {
        Box::new(Self {
            connecting_to,
            hello: None,
            acceptor_nonce: Nonce::default(),
            proved: false,
            outbox: VecDeque::new(),
            next_sequence: 0,
            started: Instant::now(),
        })
    }

    /// Who the other end is, or says it is.
    fn other_end(&self) -> Option<EndpointId> {
        self.hello.map(
            |hello| if self.connecting_to.is_some() { hello.acceptor } else { hello.connector },
        )
    }

    fn signed<'a>(&'a self, role: &'a str, hello: &'a Hello) -> [&'a [u8]; 3] {
        [role.as_bytes(), bytemuck::bytes_of(hello), &self.acceptor_nonce]
    }
}

const ACCEPTOR: &str = "weftlink link 1 acceptor";
const CONNECTOR: &str = "weftlink link 1 connector";

impl Endpoint {
    fn handshake(&mut self, lane: usize, link: LinkId) -> Option<&mut Handshake> {
        match &mut self.lanes[lane].links[link.0 as usize].user {
            LinkUser::Handshake(handshake) => Some(handshake),
            _ => None,
        }
    }

    fn start_handshake(&mut self, lane: usize, link: LinkId, handshake: Box<Handshake>) {
        self.lanes[lane].open_link(link, LinkUser::Handshake(handshake));
        self.greetings.push((lane, link));
        self.choose_lanes_to_poll();
    }

    pub(super) fn say_hello(&mut self, peer: PeerId, lane: usize, link: LinkId) {
        let mut handshake = Handshake::new(Some(peer));
        let nonce = weftlink_bootstrap::random_bytes();
        let (connector, acceptor) = (self.address.id(), self.core.peers[peer].id);
        let hello = Hello { connector, acceptor, nonce: nonce.clone().unwrap_or_default() };
        handshake.hello = Some(hello);
        handshake.outbox.push_back((kind::HELLO, bytemuck::bytes_of(&hello).to_vec()));
        self.start_handshake(lane, link, handshake);
        match nonce {
            Ok(_) => drop(self.send_greetings()),
            Err(cause) => self.end_handshake(lane, link, cause),
        }
    }

    pub(super) fn await_hello(&mut self, lane: usize, link: LinkId) {
        self.start_handshake(lane, link, Handshake::new(None));
    }

    pub(super) fn on_greeting(
        &mut self,
        (lane, link): (usize, LinkId),
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        const UNEXPECTED: Fault = Fault::Protocol("its handshake is malformed");
        const WRONG_SECRET: Fault = Fault::Protocol("its WEFTLINK_SECRET is not ours");
        let (our_id, secret) = (self.address.id(), self.secret.clone());
        let handshake = self.handshake(lane, link).ok_or(UNEXPECTED)?;
        let we_connected = handshake.connecting_to.is_some();
        match (header.kind, handshake.hello, handshake.proved) {
            (kind::HELLO, None, _) if header.context == wire::VERSION.into() => {
                let (hello, _) = wire::split::<Hello>(payload).ok_or(UNEXPECTED)?;
                if hello.acceptor != our_id || hello.connector == our_id {
                    return Err(UNEXPECTED);
                }
                handshake.hello = Some(hello);
                handshake.acceptor_nonce =
                    weftlink_bootstrap::random_bytes().or(Err(UNEXPECTED))?;
                let mac = secret.sign(&handshake.signed(ACCEPTOR, &hello));
                handshake
                    .outbox
                    .push_back((kind::CHALLENGE, [&handshake.acceptor_nonce[..], &mac].concat()));
                return Ok(());
            }
            (kind::CHALLENGE, Some(hello), false) if we_connected => {
                let mac;
                (handshake.acceptor_nonce, mac) = wire::split(payload).ok_or(UNEXPECTED)?;
                if !secret.verify(&handshake.signed(ACCEPTOR, &hello), mac) {
                    return Err(WRONG_SECRET);
                }
                let proof = secret.sign(&handshake.signed(CONNECTOR, &hello));
                handshake.outbox.push_back((kind::PROOF, proof.to_vec()));
            }
            (kind::PROOF, Some(hello), false) if !we_connected => {
                if !secret.verify(&handshake.signed(CONNECTOR, &hello), payload) {
                    return Err(WRONG_SECRET);
                }
            }
            (kind::SELECT, _, true) if handshake.other_end() < Some(our_id) => {
                return self.adopt(lane, link);
            }
            (kind::GOODBYE, ..) => return Err(Fault::Left),
            _ => return Err(UNEXPECTED),
        }

        handshake.proved = true;
        let other_end = handshake.other_end().ok_or(UNEXPECTED)?;
        let state = self.core.peer_ids.get(&other_end).map(|&peer| self.core.peers[peer].state);
        // A spare link that was still unheard of when the other end selected is ours to close too.
        if state == Some(State::Ready) && other_end < our_id {
            return Err(Fault::Protocol("it already has a link"));
        }
        if state == Some(State::Gone) {
            return Err(Fault::Protocol("it was given up for lost"));
        }
        let proved_links = self.handshakes_with(other_end, |handshake| handshake.proved).len();
        if our_id < other_end && proved_links == 1 && state != Some(State::Ready) {
            self.handshake(lane, link)
                .ok_or(UNEXPECTED)?
                .outbox
                .push_back((kind::SELECT, Vec::new()));
        }
        Ok(())
    }

    /// Gives a selected link to its peer.
    fn adopt(&mut self, lane: usize, link: LinkId) -> Result<(), Fault> {
        const TAKEN: Fault = Fault::Protocol("it selected a second link");
        let handshake = self.handshake(lane, link).ok_or(TAKEN)?;
        let (other_end, next_sequence) =
            (handshake.other_end().ok_or(TAKEN)?, handshake.next_sequence);
        let (peer, is_new) = self.core.find_or_add(other_end);
        if matches!(self.core.peers[peer].state, State::Ready | State::Gone) {
            return Err(TAKEN);
        }
        self.lanes[lane].links[link.0 as usize].user = LinkUser::Peer(peer);
        self.greetings.retain(|&greeting| greeting != (lane, link));
        self.core.make_ready(peer, lane, link, next_sequence);
        if is_new {
            self.core.newcomers.push_back(peer);
        }
        // If the selector closed the spare link, the other end might see that before the choice.
        if other_end < self.address.id() {
            self.end_handshakes_with(other_end);
        }
        Ok(())
    }

    /// Sends what the handshakes have queued. Returns whether anything went.
    pub(super) fn send_greetings(&mut self) -> bool {
        let mut sent = false;
        for index in (0..self.greetings.len()).rev() {
            let Some(&(lane, link)) = self.greetings.get(index) else { continue };
            while let Some(kind) = self.send_greeting(lane, link) {
                sent = true;
                if kind == kind::SELECT && self.adopt(lane, link).is_err() {
                    self.end_handshake(lane, link, "it already has a link");
                }
            }
        }
        sent
    }

    fn send_greeting(&mut self, lane: usize, link: LinkId) -> Option<u8> {
        let lane = &mut self.lanes[lane];
        let LinkUser::Handshake(handshake) = &mut lane.links[link.0 as usize].user else {
            return None;
        };
        let &(kind, ref payload) = handshake.outbox.front()?;
        let (sequence, context) = (handshake.next_sequence, wire::VERSION.into());
        let mut header = weftlink_transport::Header::default();
        Header { kind, sequence, context, ..Header::default() }.write(&mut header);
        // After an error the link's end is reported by a poll.
        let post = lane.transport.send(link, &header, payload, SendOptions::default());
        if matches!(post, Ok(Post::Busy) | Err(_)) {
            return None;
        }
        handshake.next_sequence += 1;
        handshake.outbox.pop_front();
        lane.warm();
        Some(kind)
    }

    /// The other end may already count a link as connected, and would take its end for a crash.
    pub(super) fn say_goodbye_to_handshakes(&mut self) {
        self.send_greetings();
        for (lane, link) in self.greetings.clone() {
            if let Some(handshake) = self.handshake(lane, link) {
                handshake.outbox.retain(|(kind, _)| *kind != kind::SELECT);
                handshake.outbox.push_back((kind::GOODBYE, Vec::new()));
            }
        }
        self.send_greetings();
    }

    fn handshakes_with(
        &mut self,
        other_end: EndpointId,
        wanted: impl Fn(&Handshake) -> bool,
    ) -> Vec<(usize, LinkId)> {
        let mut links = self.greetings.clone();
        links.retain(|&(lane, link)| {
            self.handshake(lane, link)
                .is_some_and(|h| h.other_end() == Some(other_end) && wanted(h))
        });
        links
    }

    /// Whether the other end could be using a link already. It cannot before we have spoken on it.
    pub(super) fn may_have_selected(&mut self, other_end: EndpointId) -> bool {
        !self.handshakes_with(other_end, |handshake| handshake.next_sequence > 0).is_empty()
    }

    pub(super) fn end_handshakes_with(&mut self, other_end: EndpointId) {
        for (lane, link) in self.handshakes_with(other_end, |_| true) {
            self.close_greeting(lane, link);
        }
    }

    fn close_greeting(&mut self, lane: usize, link: LinkId) -> LinkUser {
        self.greetings.retain(|&greeting| greeting != (lane, link));
        self.lanes[lane].close_link(link)
    }

    /// Closes a link whose handshake failed. Its peer is lost if no other link can still serve.
    pub(super) fn end_handshake(&mut self, lane: usize, link: LinkId, cause: impl Display) {
        if let LinkUser::Handshake(handshake) = self.close_greeting(lane, link)
            && let Some(other_end) = handshake.other_end()
            && let Some(&peer) = self.core.peer_ids.get(&other_end)
            && self.core.peers[peer].state == State::Connecting
            && !self.may_have_selected(other_end)
        {
            self.lose_peer(peer, self.core.peers[peer].lost(cause), false);
        }
    }

    pub(super) fn drop_strangers(&mut self, now: Instant) {
        if self.greetings.len() <= MAX_PATIENT_STRANGERS {
            return;
        }
        for (lane, link) in self.greetings.clone() {
            if self.handshake(lane, link).is_some_and(|handshake| {
                let is_stranger = handshake.connecting_to.is_none() && !handshake.proved;
                is_stranger && now - handshake.started > STRANGER_PATIENCE
            }) {
                self.end_handshake(lane, link, "it did not finish its handshake");
            }
        }
    }
}
