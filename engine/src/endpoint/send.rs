//! Sending: a message that fits one payload goes whole, and any other is offered.

use weftlink_transport::{Post, SendOptions};

use super::lane::LOOPBACK;
use super::op::{Op, OpId, Role, Stage};
use super::peer::{self, State};
use super::pump::{Busy, Pump};
use super::rails::Route;
use super::{Endpoint, PeerId, Ticket, trace};
use crate::Result;
use crate::wire::{self, Header, Offer, kind};

/// Between two polls, this many non-blocking sends to a peer leave at once. A caller that posts
/// more is streaming, and gains from the transport's batching.
const SENDS_BEFORE_BATCHING: u32 = 2;

/// A shorter message gains less from a second rail than it loses by arriving out of order.
const SHORTEST_STRIPED: usize = 64 << 10;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    /// Keeps different users of one endpoint apart.
    pub context: u32,
    /// What receives choose by.
    pub tag: u64,
    /// A word that is delivered with the message and plays no part in matching.
    pub stamp: u64,
}

impl Envelope {
    #[inline(always)]
    pub(super) fn header(self, kind: u8) -> Header {
        Header { context: self.context, ..Header::new(kind, self.tag, self.stamp) }
    }

    #[inline(always)]
    pub(super) fn of(header: &Header) -> Self {
        Self { context: header.context, tag: header.tag, stamp: header.stamp }
    }
}

impl Endpoint {
    /// Starts a send. `may_batch` is for a caller that may do other things before it polls. The send
    /// can then wait for the next poll if it is one of many.
    ///
    /// # Errors
    /// If the peer is gone, the context was aborted, or too many requests are unfinished.
    ///
    /// # Safety
    /// `data` stays valid and unchanged until the outcome has been taken or the ticket cancelled.
    #[inline(always)]
    pub unsafe fn post_send(
        &mut self,
        to: PeerId,
        envelope: Envelope,
        data: *const [u8],
        may_batch: bool,
    ) -> Result<Ticket> {
        self.core.check_context(envelope.context, envelope.tag)?;
        let peer = self.core.peers.get_mut(to).ok_or_else(peer::removed)?;
        let mut more = false;
        if may_batch {
            let (poll, earlier) = peer.burst;
            let earlier = if poll == self.polls { earlier } else { 0 };
            peer.burst = (self.polls, earlier.saturating_add(1));
            more = earlier >= SENDS_BEFORE_BATCHING;
        }
        let lane = &self.lanes[peer.lane];
        let op = move || Op::new(Role::Send, to, envelope, data.cast_mut().cast(), data.len());
        if peer.state == State::Ready
            && data.len() <= lane.fragment.min(lane.eager_limit)
            && peer.sends.is_empty()
            && peer.urgent.is_empty()
            && peer.credit.affords(data.len())
            && !trace::is_on()
            && let Some(next) = self.core.ops.table.next_id()
        {
            let options = SendOptions::new(Some(next.token()), more);
            // SAFETY: the caller's promise.
            let message = (envelope.header(kind::EAGER), unsafe { &*data });
            let post = peer.post(&mut self.lanes, message, options, Route::Main);
            // An endpoint's own messages need a poll, which a sleeping thread must hear of.
            self.core.ops.stirred |= peer.lane == LOOPBACK || post == Post::Pending;
            if post != Post::Busy {
                peer.credit.spend(data.len());
                peer.tally.sent_at_once.add(data.len());
                if post == Post::Done {
                    return Ok(Ticket::DONE);
                }
                let held = || Op { stage: Stage::Ended, holds: 1, ..op() };
                return self.core.ops.insert(held).map(Ticket::of);
            }
        }
        self.queue(Op { is_attended: !may_batch, ..op() }, more)
    }

    /// Puts an op at the end of its peer's queue, connecting if need be.
    #[inline(never)]
    pub(super) fn queue(&mut self, op: Op, more: bool) -> Result<Ticket> {
        let to = op.peer;
        if self.core.peers.get(to).is_some_and(|peer| peer.state == State::Unconnected) {
            self.connect(to);
        }
        // A rank that only sends has had no reason to poll, so credit may be waiting for it.
        if self.core.peers.get(to).is_some_and(|peer| {
            peer.sends.is_empty()
                && !peer.credit.affords(op.len.min(self.lanes[peer.lane].eager_limit))
        }) {
            self.catch_up();
            self.core.check_context(op.envelope.context, op.envelope.tag)?;
        }
        self.check_peer_to_post(to, op.envelope.context)?;
        let message_len = (op.role == Role::Send).then_some(op.len);
        let id = self.core.ops.insert(|| op)?;
        let is_traced = trace::is_on();
        if is_traced {
            self.core.trace_begin(id);
        }
        let peer = &mut self.core.peers[to];
        message_len.into_iter().for_each(|len| peer.tally.queued.add(len));
        peer.sends.push_back(id);
        self.pump_now(to, more);
        if is_traced {
            self.core.trace_if_queued(id);
        }
        Ok(Ticket::of(id))
    }

    /// Fails if the peer is known to be gone, and traces that.
    pub(super) fn check_peer_to_post(&self, peer: PeerId, context: u32) -> Result<()> {
        self.check_peer(peer).inspect_err(|error| {
            if trace::is_on() {
                self.core.trace_error(peer, (context, 0), error);
            }
        })
    }
}

impl Pump<'_> {
    /// Sends a message's first part. Returns false if it has to wait for credit.
    pub(super) fn announce(&mut self, id: OpId) -> Result<bool, Busy> {
        let op = &self.ops.table[id];
        if op.stage == Stage::Waiting {
            if !self.peer.credit.affords(0) {
                return Ok(false);
            }
            let (len, header, lane) = (op.len, op.envelope.header(kind::EAGER), self.peer.lane);
            let is_direct = op.extra.is_some() && op.is_direct((lane, &mut self.lanes[lane]), len);
            if len <= self.lane().fragment.min(self.lane().eager_limit)
                && self.peer.credit.affords(len)
                && !is_direct
            {
                // SAFETY: the op is live, and the transport copies the bytes.
                let data = unsafe { self.ops.outgoing(id, 0..len, len) }?;
                self.post(header, data, Some(id), false)?;
                self.peer.credit.spend(len);
                self.ops.succeed(id);
                return Ok(true);
            }
            self.offer(id, is_direct)?;
        }
        let Op { moved: mut next, eager, .. } = self.ops.table[id];
        let route = if eager >= SHORTEST_STRIPED { Route::Any } else { Route::Main };
        self.stream(id, Header::new(kind::MORE, id.bits(), 0), (&mut next, eager), route)?;
        if eager == self.ops.table[id].len {
            self.ops.succeed(id);
        }
        Ok(true)
    }

    /// A direct one has no eager part and no grant, so that all of it is written.
    fn offer(&mut self, id: OpId, is_direct: bool) -> Result<(), Busy> {
        let grant = if is_direct { wire::Payload::new() } else { self.grant_to_read(id) };
        let op = &self.ops.table[id];
        let eager = if is_direct { 0 } else { op.len.min(self.lane().eager_limit) };
        let eager = if grant.is_empty() && self.peer.credit.affords(eager) { eager } else { 0 };
        let is_attended = op.is_attended.into();
        let offer = Offer { op: id.bits(), len: op.len, eager: eager as u32, is_attended };
        let payload = wire::join(&offer, &grant);
        self.post(op.envelope.header(kind::OFFER), &payload, Some(id), eager > 0)?;
        self.peer.credit.spend(eager);
        let op = &mut self.ops.table[id];
        (op.stage, op.eager) = (Stage::Started, eager);
        Ok(())
    }

    /// Sends an op's bytes from `next` up to `end`, as fragments with this header and their offset.
    pub(super) fn stream(
        &mut self,
        id: OpId,
        header: Header,
        (next, end): (&mut usize, usize),
        route: Route,
    ) -> Result<(), Busy> {
        while *next < end {
            // SAFETY: the op is live, and the transport copies the fragment.
            let fragment = unsafe { self.ops.outgoing(id, *next..end, self.lane().fragment) }?;
            let header = Header { stamp: *next as u64, ..header };
            self.post_by(route, (header, fragment), Some(id), false)?;
            *next += fragment.len();
            self.ops.table[id].moved += fragment.len();
        }
        self.ops.release_staged(id);
        Ok(())
    }
}
