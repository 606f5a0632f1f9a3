//! Runs a plan on an endpoint, as far as it can go without waiting.

mod background;
mod delegated;
mod devices;
mod history;
mod mismatch;
mod poster;
mod prepared;
mod remote;
mod resharding;
mod rows;
mod scratch;
mod staging;
mod trace;
mod widening;

use std::ops::Range;

use smallvec::SmallVec;
use weftlink_engine::{Endpoint, Envelope, Error, Outcome, PeerId, PeerName, Result, Ticket};

pub(crate) use self::background::Background;
pub use self::delegated::{Delegate, Delegated, Order};
use self::poster::Poster;
pub(crate) use self::prepared::{Bound, Plan};
pub(crate) use self::remote::Remote;
pub(crate) use self::resharding::{Accepted, Resharding};
pub(crate) use self::scratch::Scratch;
use crate::blocks::Varying;
use crate::group::Group;
use crate::plan::{Algorithm, Buffer, Layout, Shape, Span, Steps};
use crate::reduce::Kernel;

/// A send or a receive of the current round.
#[derive(Clone, Copy)]
struct Unfinished {
    ticket: Ticket,
    peer: PeerId,
    /// The length that a receive must get, or `None` for a send.
    expected: Option<usize>,
}

/// A rank's memory, by [`Buffer`].
#[derive(Clone, Copy)]
struct Memory([*mut [u8]; 3]);

impl Memory {
    #[inline(always)]
    fn resolve(&self, span: Span) -> *mut [u8] {
        let buffer = self.0[span.buffer as usize];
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

    /// An operand that is as long as `into`.
    #[inline(always)]
    fn operand(&self, operand: Span, into: Span) -> *const u8 {
        self.resolve(Span { len: into.len, ..operand }).cast()
    }

    /// # Safety
    /// The buffers are valid, and the step keeps the rules of a plan.
    #[inline(always)]
    unsafe fn copy(&self, from: Span, into: Span) {
        let (source, target) = (self.operand(from, into), self.resolve_to_write(into).cast::<u8>());
        if source != target {
            // SAFETY: the caller's promise.
            unsafe { weftlink_transport::copy::bytes(source, target, into.len) };
        }
    }
}

/// The messages of one collective.
struct Traffic<'a> {
    group: &'a Group,
    /// The tag is the collective's number on its communicator, and the stamp its fingerprint.
    envelope: Envelope,
    memory: Memory,
    kernel: Kernel,
    element: u8,
    unfinished: SmallVec<[Unfinished; 16]>,
    /// Whether this round has stalled and sent notices.
    has_sent_notices: bool,
    /// Whether a round may wait a few microseconds for its message, since nothing else has to run.
    may_block: bool,
}

/// One collective on one rank.
pub(crate) struct Execution<'a> {
    algorithm: &'static dyn Algorithm,
    name: &'static str,
    shape: Shape<'a>,
    slice: usize,
    /// Those of this slice that have not begun.
    rounds: Range<usize>,
    traffic: Traffic<'a>,
}

impl<'a> Execution<'a> {
    /// `scratch` has at least the plan's bytes.
    #[inline(always)]
    pub(crate) fn new(
        group: &'a Group,
        (plan, bound): (&Plan, &Bound),
        varying: Option<&'a Varying>,
        number: u64,
        scratch: *mut [u8],
    ) -> Self {
        Self {
            algorithm: plan.algorithm,
            name: plan.name,
            shape: Shape {
                root: bound.call.root,
                in_place: bound.in_place,
                layout: varying.map_or(Layout::Even, Layout::Varying),
                ..Shape::first(&group.chooser.hosts, group.rank, bound.whole, plan.cut)
            },
            slice: plan.cut.slice,
            rounds: 0..plan.rounds,
            traffic: Traffic {
                group,
                envelope: Envelope { context: group.context, tag: number, stamp: plan.stamp },
                memory: Memory([bound.input.cast_mut(), bound.output, scratch]),
                kernel: plan.kernel,
                element: plan.cut.element as u8,
                unfinished: SmallVec::new(),
                has_sent_notices: false,
                may_block: false,
            },
        }
    }

    /// For a caller that only waits for it, on host memory.
    #[inline(always)]
    pub(crate) fn allow_blocking(&mut self, may_block: bool) {
        self.traffic.may_block = may_block;
    }

    /// Returns whether the collective has finished.
    ///
    /// # Safety
    /// The buffers stay valid until it has, or until every unfinished ticket has been cancelled.
    #[inline(always)]
    pub(crate) unsafe fn advance(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        while self.traffic.reap(endpoint)? {
            let Some(round) = self.next_round() else {
                return self.traffic.check_left_overs(endpoint).map(|()| true);
            };
            // Or a rank that has found an earlier mismatch would first let the others finish.
            if round > 0 {
                self.traffic.check_left_overs(endpoint)?;
            }
            if weftlink_tracing::is_on() {
                self.trace_round(endpoint, round);
            }
            let mut poster = Poster::new(&mut self.traffic, endpoint);
            self.algorithm.round(&self.shape, round, &mut poster);
            poster.finish()?;
        }
        Ok(false)
    }

    #[inline(always)]
    fn next_round(&mut self) -> Option<usize> {
        self.traffic.has_sent_notices = false;
        loop {
            if let Some(round) = self.rounds.next() {
                return Some(round);
            } else if !self.shape.next_slice(self.slice) {
                return None;
            }
            self.rounds = 0..self.algorithm.rounds(&self.shape);
        }
    }

    fn name_steps(&self, round: usize, steps: &mut dyn Steps) {
        self.algorithm.round(&self.shape, round, steps);
    }

    /// Looks for a reason why nothing has happened for so long.
    #[cold]
    pub(crate) fn check_stall(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        endpoint.check_context(self.traffic.envelope.context, self.traffic.envelope.tag)?;
        self.traffic.send_notices(endpoint);
        self.traffic.find_mismatch(endpoint, usize::MAX).map_or(Ok(()), Err)
    }

    /// Who has not done their part, in words.
    #[cold]
    pub(crate) fn describe_wait(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        self.describe_wait_for(endpoint, &self.traffic.awaited_peers())
    }

    fn describe_wait_for(
        &self,
        endpoint: &Endpoint,
        awaited: &[PeerId],
    ) -> (String, Vec<PeerName>) {
        let Envelope { context, tag: number, .. } = self.traffic.envelope;
        let (absent, details) = endpoint.absentees((context, number), awaited);
        let (names, colon) = (PeerName::list(&absent), if details.is_empty() { "" } else { ": " });
        let call = self.describe(endpoint);
        (format!("{names} in {call} (collective {number}){colon}{details}"), absent)
    }

    fn describe(&self, endpoint: &Endpoint) -> String {
        self.traffic.group.describe(endpoint, Some(self.traffic.envelope.stamp), None)
    }

    /// What a [`Task`](weftlink_engine::Task) does to give up.
    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>) {
        let is_cancelled = error.is_none();
        let error = error.unwrap_or_else(|| Error::Cancelled(self.describe(endpoint)));
        // A scope cancels its collectives when another of its calls has failed.
        let reason = (is_cancelled && endpoint.failure().is_some())
            .then(|| endpoint.reason_to_give_up(&error.to_string()));
        self.abort(endpoint, reason.as_ref().unwrap_or(&error));
        (error, self.take_unfinished())
    }

    /// Fails this collective and all later ones, here and at the ranks that may be waiting for it.
    #[cold]
    pub(crate) fn abort(&self, endpoint: &mut Endpoint, error: &Error) {
        let Envelope { context, tag, .. } = self.traffic.envelope;
        if weftlink_tracing::is_on() {
            self.trace_end(endpoint, Some(error));
        }
        self.traffic.group.ledger_mut(endpoint).calls.fail(tag);
        endpoint.abort_context(context, tag, error.clone());
    }

    #[inline(always)]
    pub(crate) fn has_unfinished(&self) -> bool {
        !self.traffic.unfinished.is_empty()
    }

    /// The operations that have to be cancelled before the buffers go back to their owners.
    pub(crate) fn take_unfinished(&mut self) -> Vec<Ticket> {
        self.traffic.unfinished.drain(..).map(|step| step.ticket).collect()
    }
}

impl Traffic<'_> {
    /// Takes the outcomes of the round's messages, and returns whether it has ended.
    #[inline(always)]
    fn reap(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        let mut index = 0;
        while let Some(&Unfinished { ticket, peer, expected }) = self.unfinished.get(index) {
            let Some(outcome) = endpoint.take(ticket) else {
                index += 1;
                continue;
            };
            self.unfinished.swap_remove(index);
            match (outcome, expected) {
                (Ok(got), Some(len)) => self.check(endpoint, got, len)?,
                (Ok(_), None) => {}
                (Err(error), _) => return Err(self.explain(endpoint, peer, error)),
            }
        }
        Ok(index == 0)
    }

    /// Fails unless a message is of this call, and has this length.
    #[inline(always)]
    fn check(&mut self, endpoint: &mut Endpoint, got: Outcome, len: usize) -> Result<()> {
        let is_ours = got.len == len && got.stamp == self.envelope.stamp;
        if is_ours { Ok(()) } else { Err(self.mismatch(endpoint, got)) }
    }

    fn awaited_peers(&self) -> SmallVec<[PeerId; 16]> {
        let mut peers: SmallVec<_> = self.unfinished.iter().map(|step| step.peer).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }
}
