//! Turns a round's steps into operations of the endpoint.

use weftlink_engine::{
    Combine, Endpoint, Envelope, Error, PeerId, RawBuffer, Result, Selector, Sink, Ticket,
};

use super::{Traffic, Unfinished};
use crate::plan::{Span, Steps};

/// Posts the steps as the algorithm names them. It exists only inside calls whose caller vouches
/// for the buffers; the steps of a round keep out of each other's way.
pub(super) struct Poster<'a, 'group> {
    pub(super) traffic: &'a mut Traffic<'group>,
    pub(super) endpoint: &'a mut Endpoint,
    pub(super) error: Option<Box<(PeerId, Error)>>,
    /// A short receive that may be all that the round has to wait for, and then needs no request.
    held_back: Option<(PeerId, Sink)>,
}

/// A longer receive is posted at once, so that its message can start to move.
const LONGEST_HELD_BACK: usize = 8 << 10;

impl<'a, 'group> Poster<'a, 'group> {
    #[inline(always)]
    pub(super) fn new(traffic: &'a mut Traffic<'group>, endpoint: &'a mut Endpoint) -> Self {
        Self { traffic, endpoint, error: None, held_back: None }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self) -> Result<()> {
        if let Some((peer, sink)) = &self.held_back {
            if self.traffic.unfinished.is_empty()
                && self.error.is_none()
                // SAFETY: see the type's comment.
                && let Some(got) = unsafe { self.endpoint.receive_at_once(&self.selector(*peer), sink) }
            {
                return self.traffic.check(self.endpoint, got, sink.buffer.len());
            }
            self.post_held_back();
        }
        self.error
            .take()
            .map_or(Ok(()), |error| Err(self.traffic.explain(self.endpoint, error.0, error.1)))
    }

    #[inline(always)]
    pub(super) fn track(&mut self, posted: Result<Ticket>, peer: PeerId, expected: Option<usize>) {
        match posted {
            Ok(Ticket::DONE) => {}
            Ok(ticket) => self.traffic.unfinished.push(Unfinished { ticket, peer, expected }),
            Err(error) => drop(self.error.get_or_insert(Box::new((peer, error)))),
        }
    }

    #[inline(always)]
    pub(super) fn post_receive(&mut self, from: usize, sink: Sink) {
        let peer = self.traffic.group.peers[from];
        // Receives from one peer are matched in the order of their posting.
        if self.held_back.is_some() {
            self.post_held_back();
        } else if self.traffic.may_block && sink.buffer.len() <= LONGEST_HELD_BACK {
            return self.held_back = Some((peer, sink));
        }
        self.post_receive_now(peer, &sink);
    }

    fn post_held_back(&mut self) {
        if let Some((peer, sink)) = self.held_back.take() {
            self.post_receive_now(peer, &sink);
        }
    }

    #[inline(never)]
    fn post_receive_now(&mut self, peer: PeerId, sink: &Sink) {
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_receive(self.selector(peer), *sink) };
        self.track(posted, peer, Some(sink.buffer.len()));
    }

    #[inline(always)]
    fn selector(&self, peer: PeerId) -> Selector {
        let Envelope { context, tag, .. } = self.traffic.envelope;
        Selector { peer: Some(peer), context, tag: Some(tag) }
    }

    /// For memory that may be a GPU's.
    pub(super) fn send_from(&mut self, to: usize, data: RawBuffer) {
        let (peer, envelope) = (self.traffic.group.peers[to], self.traffic.envelope);
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_send_from(peer, envelope, data, false) };
        self.track(posted, peer, None);
    }

    pub(super) fn receive_into(&mut self, from: usize, buffer: RawBuffer, len: usize) {
        let peer = self.traffic.group.peers[from];
        let selector = self.selector(peer);
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_receive_into(selector, buffer) };
        self.track(posted, peer, Some(len));
    }
}

impl Steps for Poster<'_, '_> {
    fn send(&mut self, to: usize, data: Span) {
        let (peer, data) = (self.traffic.group.peers[to], self.traffic.memory.resolve(data));
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_send(peer, self.traffic.envelope, data, false) };
        self.track(posted, peer, None);
    }

    fn receive(&mut self, from: usize, into: Span) {
        let buffer = self.traffic.memory.resolve_to_write(into);
        self.post_receive(from, Sink { buffer, combine: None });
    }

    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        let Traffic { memory, kernel, element, group, .. } = &*self.traffic;
        let combine = Combine {
            kernel: *kernel,
            with: memory.operand(with, into),
            element: *element,
            arrival_is_left: from < group.rank,
        };
        self.post_receive(
            from,
            Sink { buffer: memory.resolve_to_write(into), combine: Some(combine) },
        );
    }

    fn copy(&mut self, from: Span, into: Span) {
        // SAFETY: see the type's comment.
        unsafe { self.traffic.memory.copy(from, into) };
    }

    fn reduce(&mut self, into: Span, left: Span, right: Span) {
        let Traffic { memory, kernel, .. } = &*self.traffic;
        let (left, right) = (memory.operand(left, into), memory.operand(right, into));
        // SAFETY: see the type's comment.
        unsafe { kernel(memory.resolve_to_write(into).cast(), left, right, into.len) };
    }
}
