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
}

impl Poster<'_, '_> {
    #[inline(always)]
    pub(super) fn finish(self) -> Result<()> {
        self.error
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
        let (peer, Envelope { context, tag, .. }) =
            (self.traffic.group.peers[from], self.traffic.envelope);
        // SAFETY: see the type's comment.
        let posted = unsafe {
            self.endpoint.post_receive(Selector { peer: Some(peer), context, tag: Some(tag) }, sink)
        };
        self.track(posted, peer, Some(sink.buffer.len()));
    }

    /// For memory that may be a GPU's.
    pub(super) fn send_from(&mut self, to: usize, data: RawBuffer) {
        let (peer, envelope) = (self.traffic.group.peers[to], self.traffic.envelope);
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_send_from(peer, envelope, data, false) };
        self.track(posted, peer, None);
    }

    pub(super) fn receive_into(&mut self, from: usize, buffer: RawBuffer, len: usize) {
        let (peer, Envelope { context, tag, .. }) =
            (self.traffic.group.peers[from], self.traffic.envelope);
        let selector = Selector { peer: Some(peer), context, tag: Some(tag) };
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
