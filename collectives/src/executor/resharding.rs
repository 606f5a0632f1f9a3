//! A conversion as a task of the endpoint. Its copies and reductions are done outside the lock.
//!
//! One that is new to its communicator begins with a barrier that carries its fingerprint. So ranks
//! that differ find out before any output is written, even if their plans would never meet. A rank
//! that refuses its own arguments enters that barrier too, with a fingerprint that says why.

use std::sync::Arc;

use weftlink_engine::{Endpoint, Error, PeerName, Progress, Result, SharedEndpoint, Task, Ticket};
use weftlink_memory::device::Gpu;

use super::devices::Devices;
use super::poster::Poster;
use super::{Bound, Execution, Memory, Plan, Scratch};
use crate::group::Group;
use crate::reduce::{identity, kernel};
use crate::reshard::{Direction, Known, Refusal, Stamp, Work};
use crate::{Call, Kind};

/// What traces call the one algorithm.
const ALGORITHM: &str = "gather-spread";
const EMPTY: *mut [u8] = std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0);

/// A conversion, and buffers that suit it.
pub(crate) struct Accepted {
    pub(crate) stamp: Stamp,
    pub(crate) known: Arc<Known>,
    /// Whether the ranks have yet to compare it.
    pub(crate) is_new: bool,
    /// The input and the output.
    pub(crate) buffers: [*mut [u8]; 2],
    pub(crate) gpus: [Option<Gpu>; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Queued,
    /// For the barrier, or for a round's messages.
    Waiting,
    /// The round's work has been done, and its messages are due.
    Posting,
    /// Every rank has got through it, if only to refuse it alike.
    Ended,
}

pub(crate) struct Resharding {
    /// That of the barrier, which then carries the rounds' messages. It borrows from the group,
    /// which is dropped after it.
    execution: Execution<'static>,
    group: Arc<Group>,
    known: Result<Arc<Known>>,
    stage: Stage,
    round: usize,
    memory: Memory,
    scratch: Scratch,
    devices: Devices,
    /// What went wrong outside the lock.
    failure: Option<Error>,
}

// SAFETY: its raw pointers are its own memory, or buffers that were lent to it and not to a thread.
unsafe impl Send for Resharding {}

impl Resharding {
    /// # Safety
    /// The endpoint is the group's. The buffers stay valid, and otherwise unused, until the ticket
    /// has been waited for or cancelled.
    pub(crate) unsafe fn start(
        endpoint: &SharedEndpoint,
        group: &Arc<Group>,
        call: Result<Accepted, Refusal>,
    ) -> Result<Ticket> {
        let (stamp, known, is_new, [input, output], gpus) = match call {
            Ok(it) => (it.stamp, Ok(it.known), it.is_new, it.buffers, it.gpus),
            Err(it) => (Stamp::refused(it.flaw), Err(it.error), true, [EMPTY; 2], [None; 2]),
        };
        let bound = Bound::even(group, Call::new(Kind::Barrier, 0), EMPTY.cast(), EMPTY.cast())?;
        let barrier = Plan::new(group, &bound)?;
        let rounds = if is_new { barrier.rounds } else { 0 };
        let barrier = Plan { stamp: stamp.0, name: ALGORITHM, rounds, ..barrier };
        // SAFETY: the task keeps the group.
        let lasting = unsafe { &*Arc::as_ptr(group) };
        let enter = |endpoint: &mut Endpoint| {
            let ledger = group.ledger_mut(endpoint);
            let number = ledger.calls.enter(stamp.0);
            if let Ok(known) = &known {
                ledger.conversions.note_use(stamp, number, known.clone());
            }
            let execution = Execution::new(lasting, (&barrier, &bound), None, number, EMPTY);
            if weftlink_tracing::is_on() {
                execution.trace_begin(endpoint, &Bound { input, output, ..bound });
            }
            execution
        };
        let task = Self {
            // SAFETY: the endpoint stays in its place.
            execution: unsafe { endpoint.with_endpoint(enter) },
            group: group.clone(),
            known,
            stage: Stage::Queued,
            round: 0,
            memory: Memory([input, output, EMPTY]),
            scratch: Scratch::default(),
            devices: Devices::new(&Bound { input, output, ..bound }, gpus),
            failure: None,
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { endpoint.start_task(group.context, Box::new(task)) })
    }

    fn work(&mut self) -> Result<()> {
        let Self { known: Ok(known), memory, devices, .. } = self else { return Ok(()) };
        let data_type = known.conversion().data_type;
        // SAFETY: the starter vouched for the buffers, no message is under way, and the spans of
        // a step are the same or lie apart.
        known.plan.work(self.round, |work| unsafe {
            match work {
                Work::Copy { from, into, rows } => {
                    let (from, into) = (memory.resolve(from), memory.resolve_to_write(into));
                    devices.copy_rows(from.cast(), into.cast(), rows)
                }
                Work::Reduce { op, into, left, right } => {
                    let kernel = kernel(data_type, op).expect("the layouts have been checked");
                    let (left, right) = (memory.operand(left, into), memory.operand(right, into));
                    let operands = (memory.resolve_to_write(into), left, right);
                    devices.combine(operands, data_type.size(), |into, left, right| {
                        kernel(into.cast(), left, right, into.len());
                    })
                }
                Work::Identity { op, into } => {
                    identity::fill(&mut *memory.resolve_to_write(into), data_type, op);
                    Ok(())
                }
            }
        })
    }

    fn post(&mut self, endpoint: &mut Endpoint) -> Result<()> {
        if weftlink_tracing::is_on() {
            self.execution.trace_round(endpoint, self.round);
        }
        let mut poster = Poster::new(&mut self.execution.traffic, endpoint);
        for (direction, peer, span) in self.known.iter().flat_map(|it| it.plan.messages(self.round))
        {
            match direction {
                Direction::Send => {
                    poster.send_from(peer, self.devices.describe(self.memory.resolve(span)));
                }
                Direction::Receive => {
                    let buffer = self.devices.describe(self.memory.resolve_to_write(span));
                    poster.receive_into(peer, buffer, span.len);
                }
            }
        }
        poster.finish()
    }

    fn end(&mut self, endpoint: &mut Endpoint) -> Result<Progress> {
        self.stage = Stage::Ended;
        if weftlink_tracing::is_on() {
            self.execution.trace_end(endpoint, self.known.as_ref().err());
        }
        let ledger = self.group.ledger_mut(endpoint);
        ledger.calls.leave(self.execution.traffic.envelope.tag);
        ledger.return_scratch(std::mem::take(&mut self.scratch));
        self.known.as_ref().map(|_| Progress::Finished).map_err(Error::clone)
    }
}

impl Task for Resharding {
    fn advance(&mut self, endpoint: &mut Endpoint, stalled: bool) -> Result<Progress> {
        self.failure.take().map_or(Ok(()), Err)?;
        let plan = self.known.as_ref().map(|known| &known.plan);
        let (rounds, scratch_bytes) = plan.map_or((0, 0), |it| (it.rounds, it.scratch_bytes));
        match std::mem::replace(&mut self.stage, Stage::Waiting) {
            Stage::Queued => {
                let envelope = self.execution.traffic.envelope;
                endpoint.check_process()?;
                endpoint.check_context(envelope.context, envelope.tag)?;
                self.scratch = self.group.ledger_mut(endpoint).take_scratch();
                self.memory.0[2] = self.scratch.at_least(scratch_bytes)?;
            }
            Stage::Posting => {
                self.post(endpoint)?;
                self.round += 1;
            }
            Stage::Waiting | Stage::Ended => {}
        }
        // SAFETY: the barrier has no buffers, and the starter vouched for the others.
        if !unsafe { self.execution.advance(endpoint) }? {
            if stalled {
                self.execution.check_stall(endpoint)?;
            }
            return Ok(Progress::Waiting);
        } else if self.round == rounds {
            return self.end(endpoint);
        }
        self.stage = Stage::Posting;
        Ok(Progress::NeedsUnlocking)
    }

    fn work_unlocked(&mut self) {
        self.failure = self.work().err();
    }

    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>) {
        let (error, unfinished) = match (self.stage, error) {
            (Stage::Ended, Some(error)) => (error, Vec::new()),
            (_, error) => self.execution.give_up(endpoint, error),
        };
        (self.known.as_ref().err().cloned().unwrap_or(error), unfinished)
    }

    fn describe(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        self.execution.describe_wait(endpoint)
    }
}
