//! A collective as a task of the endpoint, which advances during any call.

use std::sync::Arc;

use weftlink_engine::{Endpoint, Error, PeerName, Progress, Result, SharedEndpoint, Task, Ticket};
use weftlink_memory::device::Gpu;

use super::devices::Devices;
use super::staging::Staging;
use super::widening::Widening;
use super::{Bound, Execution, Plan, Scratch};
use crate::Reduction;
use crate::blocks::Varying;
use crate::group::Group;
use crate::reduce::UserKernel;
use crate::reduce::finish::finish;

#[derive(Clone, Copy)]
enum Stage {
    /// It has no scratch memory yet, so that those which wait in the queue hold none.
    Queued,
    Running,
    /// Work outside the lock is due, before this round or else at the end.
    Reducing(Option<usize>),
    /// That has been done, and the round's messages are due.
    Posting(usize),
    /// The plan has ended, or a widened one has not begun.
    Between,
    Finished,
}

pub(crate) struct Background {
    /// It borrows from the group and the blocks, which are dropped after it and never move.
    execution: Execution<'static>,
    group: Arc<Group>,
    varying: Option<Arc<Varying>>,
    stage: Stage,
    plan: Plan,
    bound: Bound,
    scratch: Scratch,
    staging: Option<Staging>,
    widening: Option<Widening>,
    /// For widening and finishing.
    devices: Devices,
    /// What went wrong outside the lock.
    failure: Option<Error>,
}

// SAFETY: its raw pointers are its own memory, or buffers that were lent to it and not to a thread.
unsafe impl Send for Background {}

impl Background {
    /// # Safety
    /// The endpoint is the group's. The buffers stay valid, and otherwise unused, until the ticket
    /// has been waited for or cancelled. They are aligned for a widened or a user's operation.
    pub(crate) unsafe fn start(
        endpoint: &SharedEndpoint,
        group: &Arc<Group>,
        (plan, bound): (Plan, Bound),
        varying: Option<Arc<Varying>>,
        (user, gpus): (Option<UserKernel>, [Option<Gpu>; 2]),
    ) -> Ticket {
        let widening = match bound.call.reduction {
            Reduction::Widened(data_type, op) => {
                let place = (group.rank, group.peers.len());
                Some(Widening::new(bound, varying.as_deref(), place, (data_type, op)))
            }
            _ => None,
        };
        // SAFETY: the endpoint stays in its place.
        let number =
            unsafe { endpoint.with_endpoint(|it| group.ledger_mut(it).calls.enter(plan.stamp)) };
        let mut scratch = Scratch::default();
        let devices = Devices::new(&bound, gpus);
        // A widened plan runs on the host's memory.
        let is_staged = user.is_some() || devices.are_used() && widening.is_none();
        let task = Self {
            // SAFETY: the task keeps both.
            execution: unsafe { execute(group, (&plan, &bound), &varying, number, &mut scratch) },
            group: group.clone(),
            varying,
            stage: Stage::Queued,
            plan,
            bound,
            scratch,
            staging: is_staged
                .then(|| Staging::new(user, Devices::new(&bound, gpus), plan.cut.element)),
            devices,
            failure: None,
            widening,
        };
        if weftlink_tracing::is_on() {
            // SAFETY: the endpoint stays in its place.
            unsafe { endpoint.with_endpoint(|it| task.execution.trace_begin(it, &bound)) };
        }
        // SAFETY: the caller's promise.
        unsafe { endpoint.start_task(group.context, Box::new(task)) }
    }

    fn number(&self) -> u64 {
        self.execution.traffic.envelope.tag
    }

    /// Begins the plan on the next chunk, or on the whole.
    fn restart(&mut self, bound: &Bound) {
        let (number, plan) = (self.number(), (&self.plan, bound));
        // SAFETY: the task keeps the group and the blocks.
        self.execution =
            unsafe { execute(&self.group, plan, &self.varying, number, &mut self.scratch) };
        self.execution.rounds = 0..self.plan.algorithm.rounds(&self.execution.shape);
        self.stage = Stage::Running;
    }

    fn work(&mut self) -> Result<()> {
        match (self.stage, &mut self.staging, &mut self.widening) {
            (Stage::Reducing(round), Some(staging), _) => {
                // SAFETY: the starter vouched for the buffers, and the last round has ended.
                unsafe { staging.work(&self.execution, round) }?;
                let end = if self.plan.needs_finishing { Stage::Between } else { Stage::Finished };
                self.stage = round.map_or(end, Stage::Posting);
            }
            (_, _, Some(widening)) => {
                // SAFETY: as above.
                match unsafe { widening.next(&self.plan, &mut self.devices) }? {
                    Some((chunk, blocks)) => {
                        // The execution is replaced before the blocks that it borrows are dropped.
                        let _earlier =
                            self.varying.as_mut().map(|it| std::mem::replace(it, blocks.into()));
                        self.restart(&chunk);
                    }
                    None => self.stage = Stage::Finished,
                }
            }
            _ => {
                if let Reduction::BuiltIn(data_type, op) = self.bound.call.reduction {
                    let (output, ranks) = (self.bound.output, self.plan.contributions);
                    let start = output.cast::<u8>().cast_const();
                    // SAFETY: as above.
                    unsafe {
                        self.devices.combine(
                            (output, start, start),
                            data_type.size(),
                            |piece, from, _| {
                                std::ptr::copy(from, piece.cast(), piece.len());
                                finish(&mut *piece, data_type, op, ranks);
                            },
                        )
                    }?;
                }
                self.stage = Stage::Finished;
            }
        }
        Ok(())
    }
}

/// # Safety
/// The result is dropped before the group and the blocks are.
pub(super) unsafe fn execute(
    group: &Arc<Group>,
    planned: (&Plan, &Bound),
    varying: &Option<Arc<Varying>>,
    number: u64,
    scratch: &mut Scratch,
) -> Execution<'static> {
    // SAFETY: the caller's promise.
    let (group, varying) =
        unsafe { (&*Arc::as_ptr(group), varying.as_ref().map(|it| &*Arc::as_ptr(it))) };
    Execution::new(group, planned, varying, number, scratch.bytes())
}

impl Task for Background {
    fn advance(&mut self, endpoint: &mut Endpoint, stalled: bool) -> Result<Progress> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        loop {
            let execution = &mut self.execution;
            match (self.stage, &mut self.staging) {
                (Stage::Queued, _) => {
                    let envelope = execution.traffic.envelope;
                    endpoint.check_process()?;
                    endpoint.check_context(envelope.context, envelope.tag)?;
                    self.scratch = self.group.ledger_mut(endpoint).take_scratch();
                    execution.traffic.memory.0[2] =
                        self.scratch.at_least(self.plan.scratch_bytes)?;
                    self.stage =
                        if self.widening.is_some() { Stage::Between } else { Stage::Running };
                }
                // SAFETY: the starter vouched for the buffers.
                (Stage::Running, None) if unsafe { execution.advance(endpoint) }? => {
                    let has_more = self.widening.is_some() || self.plan.needs_finishing;
                    self.stage = if has_more { Stage::Between } else { Stage::Finished };
                }
                (Stage::Running, Some(_)) if execution.traffic.reap(endpoint)? => {
                    let round = execution.next_round();
                    if round.is_none() {
                        execution.traffic.check_left_overs(endpoint)?;
                    }
                    self.stage = Stage::Reducing(round);
                }
                (Stage::Running, _) if stalled => {
                    return execution.check_stall(endpoint).map(|()| Progress::Waiting);
                }
                (Stage::Running, _) => return Ok(Progress::Waiting),
                (Stage::Posting(round), Some(staging)) => {
                    if weftlink_tracing::is_on() {
                        execution.trace_round(endpoint, round);
                    }
                    self.stage = Stage::Running;
                    // SAFETY: as above.
                    unsafe { staging.post(execution, round, endpoint) }?;
                }
                (Stage::Finished, _) => {
                    if weftlink_tracing::is_on() {
                        execution.trace_end(endpoint, None);
                    }
                    let (number, ledger) = (self.number(), self.group.ledger_mut(endpoint));
                    ledger.calls.leave(number);
                    ledger.return_scratch(std::mem::take(&mut self.scratch));
                    return Ok(Progress::Finished);
                }
                _ => return Ok(Progress::NeedsUnlocking),
            }
        }
    }

    fn work_unlocked(&mut self) {
        self.failure = self.work().err();
    }

    fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> (Error, Vec<Ticket>) {
        self.execution.give_up(endpoint, error)
    }

    fn describe(&self, endpoint: &Endpoint) -> (String, Vec<PeerName>) {
        self.execution.describe_wait(endpoint)
    }
}
