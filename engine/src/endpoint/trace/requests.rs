//! A request's begin, its time in the queue, its match and its end.

use std::collections::VecDeque;

use weftlink_tracing::events;
use weftlink_transport::{Atomic, Token};

use super::{Step, Tracer, rank_of};
use crate::endpoint::matching::Announcement;
use crate::endpoint::op::{Extra, Op, OpId, Role};
use crate::endpoint::pump::Pump;
use crate::endpoint::{Core, Endpoint, Envelope, PeerId, Place, WindowQuery};
use crate::{Error, Result};

/// What is kept of an op whose begin was traced.
pub(in crate::endpoint) struct Traced {
    request: u64,
    role: Role,
    comm: u32,
    /// For a receive, the length of the message that it took.
    size: u64,
    is_queued: bool,
    /// Its posts that have yet to complete.
    pub(super) pending: VecDeque<(Token, Step)>,
}

impl Op {
    pub(super) fn traced(&mut self) -> Option<&mut Traced> {
        self.extra.as_mut()?.trace.as_deref_mut()
    }
}

impl Tracer {
    /// A put, if `query` is `None`.
    fn begin_access(
        &self,
        (peer, device): (i64, &str),
        query: Option<WindowQuery>,
        (request, offset, size): (u64, u64, u64),
    ) {
        let (origin, caller) = (&self.origin, weftlink_tracing::trace_label());
        let atomic = |operation| {
            events::AtomicBegin { origin, peer, device, operation, offset, request, caller }
                .record();
        };
        match query {
            None => {
                events::PutBegin { origin, peer, device, offset, size, request, caller }.record()
            }
            Some(WindowQuery::Get) => {
                events::GetBegin { origin, peer, device, offset, size, request, caller }.record();
            }
            Some(WindowQuery::Atomic(Atomic::FetchAdd(_))) => atomic("fetch_add"),
            Some(WindowQuery::Atomic(Atomic::CompareSwap { .. })) => atomic("compare_swap"),
            Some(WindowQuery::Flush) => {
                events::FlushBegin { origin, peer, device, request, caller }.record();
            }
            Some(WindowQuery::Attach) => {}
        }
    }
}

impl Core {
    #[cold]
    pub(in crate::endpoint) fn trace_begin(&mut self, id: OpId) {
        let Op { role, peer: to, envelope, len, .. } = self.ops.table[id];
        let Envelope { context: comm, tag, stamp } = envelope;
        let (origin, caller) = (&self.tracer.origin, weftlink_tracing::trace_label());
        let (other @ (peer, device), request, size) = (self.trace_peer(to), id.bits(), len as u64);
        match role {
            Role::Send => {
                let number = self.peers[to].tally.sends();
                events::SendBegin {
                    origin,
                    peer,
                    device,
                    comm,
                    tag,
                    number,
                    size,
                    request,
                    caller,
                }
                .record();
            }
            Role::Receive { any_tag } => {
                let tag = if any_tag { u64::MAX } else { tag };
                events::RecvBegin { origin, peer, device, comm, tag, size, request, caller }
                    .record();
            }
            Role::Put => self.tracer.begin_access(other, None, (request, stamp, size)),
            // It is part of making a window, and no caller's request.
            Role::Query(WindowQuery::Attach) => return,
            Role::Query(query) => {
                self.tracer.begin_access(other, Some(query), (request, stamp, size))
            }
        }
        let pending = VecDeque::new();
        let traced = Traced { request, role, comm, size: 0, is_queued: false, pending };
        self.ops.table[id].extra().trace = Some(Box::new(traced));
    }

    /// After the pump's first try of an op.
    #[cold]
    pub(in crate::endpoint) fn trace_if_queued(&mut self, id: OpId) {
        let op = &mut self.ops.table[id];
        if let Some(peer) = self.peers.get(op.peer).filter(|peer| peer.sends.back() == Some(&id))
            && let Some(traced) = op.traced()
        {
            traced.is_queued = true;
            let (origin, peer) = (&self.tracer.origin, rank_of(peer.name));
            events::QueueInsert { origin, peer, request: traced.request }.record();
        }
    }

    #[cold]
    pub(in crate::endpoint) fn trace_match(&mut self, id: OpId, from: PeerId, took: &Announcement) {
        let Some(traced) = self.ops.table[id].traced() else { return };
        traced.size = took.len as u64;
        events::RecvMatch {
            origin: &self.tracer.origin,
            peer: rank_of(self.peers[from].name),
            comm: took.envelope.context,
            tag: took.envelope.tag,
            sequence: took.sequence,
            size: traced.size,
            request: traced.request,
            peer_request: took.partner,
        }
        .record();
    }

    /// It does nothing for an op whose begin was not traced.
    #[inline]
    pub(in crate::endpoint) fn trace_end(&self, peer: PeerId, extra: &Extra) {
        if let Some(traced) = &extra.trace {
            self.trace_end_of(peer, traced, extra.error.as_ref());
        }
    }

    #[cold]
    fn trace_end_of(&self, id: PeerId, traced: &Traced, error: Option<&Error>) {
        let Traced { request, role, comm, size, is_queued, .. } = *traced;
        let (origin, (peer, device)) = (&self.tracer.origin, self.trace_peer(id));
        if is_queued {
            events::QueueRemove { origin, peer, request }.record();
        }
        // Being withdrawn is no error of its own.
        if let Some(error) = error.filter(|error| !matches!(error, Error::StaleRequest)) {
            self.trace_error(id, (comm, request), error);
        }
        let failed = error.is_some().into();
        match role {
            Role::Send => events::SendEnd { origin, peer, device, comm, request, failed }.record(),
            Role::Receive { .. } => {
                events::RecvEnd { origin, peer, device, comm, size, request, failed }.record();
            }
            _ => events::AccessEnd { origin, peer, device, request, failed }.record(),
        }
    }

    pub(super) fn trace_the_ends_that_nobody_took(&self) {
        for (_, op) in self.ops.table.iter() {
            if let Some(Extra { trace: Some(traced), error, .. }) = op.extra.as_deref() {
                let unfinished = (!op.is_complete()).then_some(&Error::StaleRequest);
                self.trace_end_of(op.peer, traced, error.as_ref().or(unfinished));
            }
        }
    }
}

impl Pump<'_> {
    #[cold]
    pub(in crate::endpoint) fn trace_dequeue(&mut self, id: OpId) {
        if let Some(traced) = self.ops.table.get_mut(id).and_then(Op::traced)
            && std::mem::take(&mut traced.is_queued)
        {
            let (origin, peer) = (&self.tracer.origin, rank_of(self.peer.name));
            events::QueueRemove { origin, peer, request: traced.request }.record();
        }
    }
}

impl Endpoint {
    /// Says what an op that its caller gives up, as at a timeout, was still waiting for.
    #[cold]
    pub(in crate::endpoint) fn trace_withdrawal(&mut self, ticket: crate::Ticket) {
        let Some(op) = self.core.ops.live(ticket.id()) else { return };
        let (peer, comm, request) = (op.peer, op.envelope.context, ticket.to_bits());
        let cause = &format!("it was given up while it waited for {}", self.describe(ticket).0);
        let (origin, peer) = (self.trace_origin(), self.trace_rank(peer));
        events::Error { origin, peer, comm, request, cause }.record();
    }

    /// Does an access through a mapping, between its events. It is a put if `query` is `None`.
    #[cold]
    pub(crate) fn trace_mapped_access(
        &self,
        (place, size): (Place, usize),
        query: Option<WindowQuery>,
        access: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (core, request) = (&self.core, 0);
        let (origin, other @ (peer, device)) = (&core.tracer.origin, core.trace_peer(place.peer));
        core.tracer.begin_access(other, query, (request, place.offset as u64, size as u64));
        let copy = Step::of_mapping(&core.peers[place.peer], size);
        if query.is_none() {
            copy.start(&core.tracer);
        }
        let result = access();
        match (&result, query) {
            (Ok(()), None) => copy.finish(&core.tracer),
            (Ok(()), Some(WindowQuery::Get)) => copy.arrive(&core.tracer),
            (Ok(()), _) => {}
            (Err(error), _) => core.trace_error(place.peer, (0, request), error),
        }
        events::AccessEnd { origin, peer, device, request, failed: result.is_err().into() }
            .record();
        result
    }
}
