//! The steps of a request: its packets, reads and writes, at both ends.

use weftlink_tracing::events;
use weftlink_transport::{Post, SendOptions, Token};

use super::{Tracer, rank_of};
use crate::endpoint::Core;
use crate::endpoint::PeerId;
use crate::endpoint::lane::LinkUser;
use crate::endpoint::op::{Op, OpId, Ops};
use crate::endpoint::peer::{Path, Peer};
use crate::endpoint::pump::Pump;
use crate::endpoint::rails::Route;
use crate::wire::{self, Header, kind};

#[derive(Clone, Copy, PartialEq)]
enum Class {
    Eager,
    Control(&'static str),
    /// With its `way`.
    Segment(&'static str),
    Read,
}

impl Class {
    /// `None` for what keeps a link up, and concerns no request.
    fn of(header: &Header) -> Option<Self> {
        Some(Self::Control(match header.kind {
            kind::EAGER => return Some(Self::Eager),
            kind::MORE | kind::DATA | kind::PUT => return Some(Self::Segment("message")),
            kind::OFFER => "offer",
            kind::ACCEPT => "accept",
            kind::DONE => "done",
            kind::WITHDRAW => "withdraw",
            kind::CREDIT => "credit",
            kind::ABORT => "abort",
            kind::GOODBYE => "goodbye",
            kind::RAIL_DOWN => "rail_down",
            kind::QUERY => "query",
            kind::REPLY => "reply",
            _ => return None,
        }))
    }
}

/// One packet, read or write.
#[derive(Clone, Copy)]
pub(in crate::endpoint) struct Step {
    class: Class,
    peer: i64,
    lane: usize,
    rail: u32,
    comm: u32,
    sequence: u32,
    size: u64,
    request: u64,
    peer_request: u64,
}

/// The request of a packet's sender and that of its receiver, as far as the packet names them.
fn requests_named_by(header: &Header, payload: &[u8]) -> (u64, u64) {
    match header.kind {
        // Both payloads start with it.
        kind::OFFER | kind::QUERY => (wire::split(payload).map_or(0, |(op, _)| op), 0),
        kind::MORE | kind::WITHDRAW => (header.tag, 0),
        kind::ACCEPT => (header.stamp, header.tag),
        kind::DATA | kind::DONE | kind::REPLY => (0, header.tag),
        _ => (0, 0),
    }
}

/// Records a step as one of three events, by its class.
macro_rules! record {
    ($step:expr, $tracer:expr, $Eager:ident $(+ $request:ident)?, $Control:ident, $Segment:ident) => {{
        let Step { class, peer, lane, rail, comm, sequence, size, request, peer_request } = *$step;
        let (origin, device) = (&$tracer.origin, &$tracer.devices[lane]);
        let segment =
            |way| events::$Segment { origin, peer, device, rail, comm, sequence, way, size, request };
        match class {
            Class::Eager => events::$Eager {
                origin, peer, device, rail, comm, sequence, size, $($request: request)?
            }
            .record(),
            Class::Control(kind) => events::$Control {
                origin, peer, device, rail, comm, sequence, kind, request, peer_request,
            }
            .record(),
            Class::Segment(way) => segment(way).record(),
            Class::Read => segment("read").record(),
        }
    }};
}

impl Step {
    fn new(class: Class, peer: &Peer, (lane, rail): (usize, usize), size: usize) -> Self {
        let (peer, rail, size) = (rank_of(peer.name), rail as u32, size as u64);
        Self { class, peer, lane, rail, comm: 0, sequence: 0, size, request: 0, peer_request: 0 }
    }

    pub(super) fn of_mapping(peer: &Peer, size: usize) -> Self {
        Self::new(Class::Segment("map"), peer, (peer.lane, 0), size)
    }

    fn of_packet(peer: &Peer, place: (usize, usize), header: &Header, len: usize) -> Option<Self> {
        let has_context = matches!(header.kind, kind::EAGER | kind::OFFER | kind::ABORT);
        let comm = if has_context { header.context } else { 0 };
        let step = Self::new(Class::of(header)?, peer, place, len);
        Some(Self { comm, sequence: header.sequence, ..step })
    }

    /// Makes it a step of this request, if there is one.
    fn within(self, ops: &Ops, request: u64) -> Self {
        let op = ops.table.get(OpId::from_bits(request)).filter(|_| request != 0);
        Self { request, comm: op.map_or(self.comm, |op| op.envelope.context), ..self }
    }

    pub(super) fn start(&self, tracer: &Tracer) {
        record!(self, tracer, EagerSendStart + request, ControlSendStart, SegmentSendStart);
    }

    pub(super) fn finish(&self, tracer: &Tracer) {
        if self.class == Class::Read {
            return self.arrive(tracer);
        }
        record!(self, tracer, EagerSendFinish + request, ControlSendFinish, SegmentSendFinish);
    }

    pub(super) fn arrive(&self, tracer: &Tracer) {
        record!(self, tracer, EagerRecv, ControlRecv, SegmentRecv);
    }
}

impl Pump<'_> {
    /// Posts a packet between its events. Its start comes first, so that it never arrives earlier.
    #[cold]
    pub(in crate::endpoint) fn post_traced(
        &mut self,
        (header, payload): (Header, &[u8]),
        options: SendOptions,
        route: Route,
    ) -> Post {
        let rails = self.peer.rails.as_ref();
        let place = rails.map_or(Some((self.peer.lane, 0)), |rails| rails.first_choice(route));
        let numbered = Header { sequence: self.peer.next_sequence, ..header };
        let step =
            place.and_then(|place| Step::of_packet(self.peer, place, &numbered, payload.len()));
        let Some(step) = step else {
            return self.peer.post(self.lanes, (header, payload), options, route);
        };
        let (named, peer_request) = requests_named_by(&header, payload);
        let request = options.token.map_or(named, |token| token.0);
        let mut step = Step { peer_request, ..step.within(self.ops, request) };

        // A packet that the transport has no room for is tried at every poll.
        let attempt = Some((step.sequence, header.kind, request));
        if std::mem::replace(&mut self.peer.last_traced, attempt) != attempt {
            step.start(self.tracer);
        }
        let post = self.peer.post(self.lanes, (header, payload), options, route);
        if let Some((lane, rail)) = self.peer.rails.as_ref().and_then(|rails| rails.last_used()) {
            (step.lane, step.rail) = (lane, rail as u32);
        }
        self.follow(step, post, options.token);
        post
    }

    /// Finishes a step that has been posted, now or when it completes.
    fn follow(&mut self, step: Step, post: Post, token: Option<Token>) {
        let op = token.and_then(|token| self.ops.table.get_mut(OpId::from_token(token).0));
        match (post, token, op.and_then(Op::traced)) {
            (Post::Busy, ..) => {}
            (Post::Pending, Some(token), Some(traced)) => traced.pending.push_back((token, step)),
            _ => step.finish(self.tracer),
        }
    }

    fn transfer(&self, class: Class, (path, len): (Path, usize), token: Token) -> Step {
        let step = Step::new(class, self.peer, (path.lane, self.peer.rail_of(path)), len);
        step.within(self.ops, OpId::from_token(token).0.bits())
    }

    /// Before a write's first try, with no `post`, and after each.
    #[cold]
    pub(in crate::endpoint) fn trace_write(
        &mut self,
        part: (Path, usize),
        token: Token,
        post: Option<Post>,
    ) {
        let step = self.transfer(Class::Segment("write"), part, token);
        match post {
            None => step.start(self.tracer),
            Some(post) => self.follow(step, post, Some(token)),
        }
    }

    #[cold]
    pub(in crate::endpoint) fn trace_read(
        &mut self,
        piece: (Path, usize),
        token: Token,
        post: Post,
    ) {
        self.follow(self.transfer(Class::Read, piece, token), post, Some(token));
    }

    #[cold]
    pub(in crate::endpoint) fn trace_mapped_read(&self, whole: (Path, usize), token: Token) {
        self.transfer(Class::Segment("map"), whole, token).arrive(self.tracer);
    }
}

impl Core {
    /// A packet comes from a transport, perhaps ahead of its turn.
    #[cold]
    #[inline(never)]
    pub(in crate::endpoint) fn trace_arrival(
        &self,
        (lane, user): (usize, &LinkUser),
        raw: &weftlink_transport::Header,
        payload: &[u8],
    ) {
        let (peer, rail) = match *user {
            LinkUser::Peer(peer) => (&self.peers[peer], 0),
            LinkUser::Rail(peer, rail) => (&self.peers[peer], rail.into()),
            _ => return,
        };
        let header = Header::read(raw);
        let Some(step) = Step::of_packet(peer, (lane, rail), &header, payload.len()) else {
            return;
        };
        let (peer_request, named) = requests_named_by(&header, payload);
        let request = match peer.arriving {
            Some((partner, id)) if header.kind == kind::MORE && partner == peer_request => {
                id.bits()
            }
            _ => named,
        };
        Step { peer_request, ..step.within(&self.ops, request) }.arrive(&self.tracer);
    }

    /// The peer has written a part of a receive.
    #[cold]
    pub(in crate::endpoint) fn trace_written(&self, from: PeerId, id: OpId, part: (Path, usize)) {
        let (peer, (path, len)) = (&self.peers[from], part);
        let step = Step::new(Class::Segment("write"), peer, (path.lane, peer.rail_of(path)), len);
        step.within(&self.ops, id.bits()).arrive(&self.tracer);
    }

    /// An op's packets share a token, so each completion is taken for the oldest on its lane.
    #[cold]
    pub(in crate::endpoint) fn trace_completion(
        &mut self,
        lane: usize,
        token: Token,
        failed: bool,
    ) {
        let (id, _) = OpId::from_token(token);
        let (origin, device) = (&self.tracer.origin, &self.tracer.devices[lane]);
        let (request, context) = (id.bits(), token.0);
        events::Completion { origin, device, request, context, failed: failed.into() }.record();
        if let Some(traced) = self.ops.table.get_mut(id).and_then(Op::traced)
            && let Some(at) =
                traced.pending.iter().position(|(its, step)| *its == token && step.lane == lane)
            && let Some((_, step)) = traced.pending.remove(at)
            && !failed
        {
            step.finish(&self.tracer);
        }
    }
}
