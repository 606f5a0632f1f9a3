//! Runs a plan on an endpoint, as far as it can go without waiting.

use smallvec::SmallVec;
use weftlink_engine::{Combine, Endpoint, Envelope, Error, PeerId, Result, Selector, Sink, Ticket};

use crate::Call;
use crate::algorithms::Choice;
use crate::plan::{Buffer, Shape, Span, Steps};
use crate::reduce::Kernel;

/// A send or a receive of the current round.
#[derive(Clone, Copy)]
pub(crate) struct Unfinished {
    pub(crate) ticket: Ticket,
    peer: PeerId,
    /// The length that a receive must get, or `None` for a send.
    expected: Option<usize>,
}

/// One collective on one rank.
pub(crate) struct Execution<'a> {
    pub(crate) call: Call,
    pub(crate) choice: Choice,
    pub(crate) shape: Shape,
    pub(crate) peers: &'a [PeerId],
    /// The tag is the collective's number on its communicator, and the stamp its fingerprint.
    pub(crate) envelope: Envelope,
    /// The fingerprint of the collective before this one.
    pub(crate) previous_stamp: u64,
    /// The last round in which it stalled and sent notices.
    pub(crate) noticed_in: Option<usize>,
    /// By [`Buffer`].
    pub(crate) buffers: [*mut [u8]; 3],
    pub(crate) kernel: Option<Kernel>,
    pub(crate) rounds: std::ops::Range<usize>,
    pub(crate) unfinished: SmallVec<[Unfinished; 16]>,
}

impl Execution<'_> {
    /// Returns whether the collective has finished.
    ///
    /// # Safety
    /// The buffers stay valid until it has, or until every unfinished ticket has been cancelled.
    #[inline(always)]
    pub(crate) unsafe fn advance(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        loop {
            let mut index = 0;
            while let Some(&Unfinished { ticket, expected, .. }) = self.unfinished.get(index) {
                let Some(outcome) = endpoint.take(ticket) else {
                    index += 1;
                    continue;
                };
                self.unfinished.swap_remove(index);
                match outcome {
                    Ok(got)
                        if expected.is_none_or(|len| {
                            got.len == len && got.stamp == self.envelope.stamp
                        }) => {}
                    Ok(got) => return Err(self.mismatch(endpoint, got)),
                    Err(error) => return Err(self.explain(endpoint, error)),
                }
            }
            if !self.unfinished.is_empty() {
                return Ok(false);
            }
            let Some(round) = self.rounds.next() else {
                let stray = endpoint.has_waiting().then(|| self.find_mismatch(endpoint));
                return stray.flatten().map_or(Ok(true), Err);
            };
            let (choice, shape) = (self.choice, self.shape);
            let mut poster = Poster { execution: self, endpoint, error: None };
            choice.round(&shape, round, &mut poster);
            if let Some(error) = poster.error {
                return Err(self.explain(endpoint, *error));
            }
        }
    }

    /// Prefers the first cause to its consequence, such as a peer that left after a mismatch.
    #[cold]
    fn explain(&self, endpoint: &mut Endpoint, error: Error) -> Error {
        let aborted = endpoint.check_context(self.envelope.context, self.envelope.tag).err();
        aborted.or_else(|| self.find_mismatch(endpoint)).unwrap_or(error)
    }

    pub(crate) fn awaited_peers(&self) -> SmallVec<[PeerId; 16]> {
        let mut peers: SmallVec<_> = self.unfinished.iter().map(|step| step.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Who has not done their part, in words.
    #[cold]
    pub(crate) fn describe_wait(&self, endpoint: &Endpoint) -> String {
        let names: Vec<_> =
            self.awaited_peers().into_iter().map(|peer| endpoint.name(peer).to_string()).collect();
        format!("{} in {}", names.join(" and "), self.call)
    }

    #[inline(always)]
    fn resolve(&self, span: Span) -> *mut [u8] {
        let buffer = self.buffers[span.buffer as usize];
        assert!(
            span.offset <= buffer.len() && span.len <= buffer.len() - span.offset,
            "a plan overran a buffer"
        );
        std::ptr::slice_from_raw_parts_mut(buffer.cast::<u8>().wrapping_add(span.offset), span.len)
    }

    #[inline(always)]
    fn resolve_to_write(&self, span: Span) -> *mut [u8] {
        assert!(span.buffer != Buffer::Input, "a plan wrote to the input");
        self.resolve(span)
    }
}

/// Posts a round's steps as the algorithm names them. It exists only inside `advance`, whose
/// caller vouches for the buffers; the steps of a round keep out of each other's way.
struct Poster<'a, 'peers> {
    execution: &'a mut Execution<'peers>,
    endpoint: &'a mut Endpoint,
    error: Option<Box<Error>>,
}

impl Poster<'_, '_> {
    #[inline(always)]
    fn track(&mut self, posted: Result<Ticket>, peer: PeerId, expected: Option<usize>) {
        match posted {
            Ok(Ticket::DONE) => {}
            Ok(ticket) => self.execution.unfinished.push(Unfinished { ticket, peer, expected }),
            Err(error) => drop(self.error.get_or_insert(Box::new(error))),
        }
    }

    #[inline(never)]
    fn post_receive(&mut self, from: usize, sink: Sink) {
        let (peer, Envelope { context, tag, .. }) =
            (self.execution.peers[from], self.execution.envelope);
        // SAFETY: see the type's comment.
        let posted = unsafe {
            self.endpoint.post_receive(Selector { peer: Some(peer), context, tag: Some(tag) }, sink)
        };
        self.track(posted, peer, Some(sink.buffer.len()));
    }
}

impl Steps for Poster<'_, '_> {
    #[inline(never)]
    fn send(&mut self, to: usize, data: Span) {
        let (peer, data) = (self.execution.peers[to], self.execution.resolve(data));
        // SAFETY: see the type's comment.
        let posted = unsafe { self.endpoint.post_send(peer, self.execution.envelope, data, false) };
        self.track(posted, peer, None);
    }

    #[inline(always)]
    fn receive(&mut self, from: usize, into: Span) {
        self.post_receive(
            from,
            Sink { buffer: self.execution.resolve_to_write(into), combine: None },
        );
    }

    #[inline(always)]
    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        let execution = &*self.execution;
        let combine = Combine {
            kernel: execution.kernel.expect("only a reduction's plans reduce"),
            with: execution.resolve(Span { len: into.len, ..with }).cast(),
            element: execution.shape.element as u8,
            arrival_is_left: from < execution.shape.rank,
        };
        self.post_receive(
            from,
            Sink { buffer: execution.resolve_to_write(into), combine: Some(combine) },
        );
    }

    #[inline]
    fn copy(&mut self, from: Span, into: Span) {
        let source = self.execution.resolve(Span { len: into.len, ..from }).cast::<u8>();
        let target = self.execution.resolve_to_write(into).cast::<u8>();
        if source != target {
            // SAFETY: see the type's comment.
            unsafe { weftlink_transport::copy::bytes(source, target, into.len) };
        }
    }
}
