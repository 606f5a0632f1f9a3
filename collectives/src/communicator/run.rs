//! Running one collective to its end.

use bytemuck::Pod;
use weftlink_engine::{Endpoint, Error, Guard, Result, SharedEndpoint};
use weftlink_memory::device::Gpu;

use super::Communicator;
use crate::blocks::Varying;
use crate::buffers::Lent;
use crate::executor::{Bound, Execution, Plan, Scratch};
use crate::group::Ledger;
use crate::reduce::finish::finish;
use crate::{Buffers, Call, Collective, Reduction};

/// Cancels what is still in flight on any exit, before the buffers go back to their owners.
struct Running<'a> {
    execution: Execution<'a>,
    endpoint: &'a SharedEndpoint,
}

impl Drop for Running<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.execution.has_unfinished() {
            self.cancel();
        }
    }
}

impl Running<'_> {
    #[cold]
    fn cancel(&mut self) {
        self.endpoint.cancel(&self.execution.take_unfinished());
    }

    /// Tells the other ranks, which may be waiting for this one. No error means the timeout.
    #[cold]
    fn fail(&mut self, error: Option<Error>) -> Error {
        let execution = &self.execution;
        let abort = |endpoint: &mut Endpoint| {
            let error =
                error.unwrap_or_else(|| self.endpoint.timed_out(execution.describe_wait(endpoint)));
            execution.abort(endpoint, &error);
            error
        };
        // SAFETY: the endpoint stays in its place.
        let error = unsafe { self.endpoint.with_endpoint(abort) };
        let error = self.endpoint.failed(error);
        self.endpoint.cancel_after(&self.execution.take_unfinished(), Some(&error));
        error
    }
}

impl Communicator {
    /// Runs a collective, and returns when this rank's part has ended.
    ///
    /// # Errors
    /// [`Error::Length`], [`Error::RankOutOfRange`] or [`Error::UnsupportedOp`], before anything is
    /// sent. Then [`Error::Mismatch`], [`Error::PeerLost`], [`Error::Abandoned`],
    /// [`Error::OperationPanicked`] or [`Error::Timeout`].
    #[inline(always)]
    pub fn run<T: Pod>(&self, collective: &Collective<T>, buffers: impl Buffers<T>) -> Result<()> {
        let lent = buffers.lend();
        if collective.varying.is_some() || needs_task(collective.call, lent.gpus) {
            return self.run_unusual(collective, &lent);
        }
        let (call, input, output) = self.count(collective.call, &lent)?;
        // SAFETY: the buffers are borrowed, and have the call's lengths.
        unsafe { self.run_raw(call, input, output) }
    }

    #[inline(never)]
    fn run_unusual<T: Pod>(&self, collective: &Collective<T>, lent: &Lent<T>) -> Result<()> {
        let planned = self.prepare(collective, lent)?;
        // SAFETY: the buffers are borrowed.
        unsafe { self.run_planned(collective, planned, lent.gpus) }
    }

    /// # Safety
    /// The buffers are valid, on these GPUs, and nothing else uses them during the call.
    pub(super) unsafe fn run_planned<T>(
        &self,
        collective: &Collective<T>,
        (plan, bound): (Plan, Bound),
        gpus: [Option<Gpu>; 2],
    ) -> Result<()> {
        if needs_task(collective.call, gpus) || self.delegate.is_some() {
            // SAFETY: the caller's promise, and `wait` ends all use of the buffers on every exit.
            let ticket = unsafe { self.launch(collective, (plan, bound), gpus) };
            return self.channel.endpoint().wait(ticket).map(drop);
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.run_bound(&bound, plan.stamp, collective.varying.as_deref().map(|it| (it, &plan)))
        }
    }

    /// Runs a collective on raw host memory. It is in place if the shorter of the input and the output
    /// is this rank's block of the longer. A barrier has neither, and a broadcast only an output.
    ///
    /// # Errors
    /// As for [`run`](Self::run), or [`Error::Length`] if the two overlap in any other way.
    ///
    /// # Safety
    /// For the lengths that [`Call::bytes`] gives, `input` is readable and `output` writable, and
    /// nothing else uses them during the call. Neither is null. The blocks do not vary, and any
    /// reduction is [`Reduction::BuiltIn`].
    #[doc(hidden)]
    #[inline(always)]
    pub unsafe fn run_raw(&self, call: Call, input: *const u8, output: *mut u8) -> Result<()> {
        // This much is inlined, because most of it is known where the call is made.
        let bound = Bound::even(&self.group, call, input, output)?;
        // SAFETY: the caller's promise.
        unsafe { self.run_bound(&bound, call.fingerprint(), None) }
    }

    /// A call whose blocks vary brings its own plan.
    ///
    /// # Safety
    /// The buffers are valid, and nothing else uses them during the call.
    #[inline(never)]
    unsafe fn run_bound(
        &self,
        bound: &Bound,
        stamp: u64,
        varying: Option<(&Varying, &Plan)>,
    ) -> Result<()> {
        if self.delegate.is_some() {
            // SAFETY: the caller's promise.
            return unsafe { self.run_delegated(bound) };
        }
        let (endpoint, group) = (self.channel.endpoint(), &*self.group);
        // Declared first, so that it outlives every operation on it.
        let mut spare;
        // SAFETY: the endpoint stays in its place.
        let mut guard = unsafe { endpoint.lock_endpoint() };
        guard.check_process()?;
        let Ledger { calls, plans, blocking_scratch, .. } = group.ledger_mut(&mut guard);
        let plan = match varying {
            Some((_, plan)) => plan,
            None => plans.get(group, bound, stamp)?,
        };
        let number = calls.count(stamp);
        // Another is under way only if threads race, or if one has failed.
        let is_alone = calls.blocking.is_none();
        let scratch = if is_alone {
            calls.blocking = Some(number);
            blocking_scratch
        } else {
            spare = Scratch::default();
            &mut spare
        };
        let scratch = match scratch.at_least(plan.scratch_bytes) {
            Ok(scratch) => scratch,
            Err(error) => return Err(self.refuse(guard, number, error)),
        };
        let blocks = varying.map(|it| it.0);
        let finishing = plan.needs_finishing.then_some(plan.contributions);
        let execution = Execution::new(group, (plan, bound), blocks, number, scratch);
        let mut running = Running { execution, endpoint };
        running.execution.allow_blocking(!guard.has_tasks());
        if weftlink_tracing::is_on() {
            running.execution.trace_begin(&guard, bound);
        }

        let step = |endpoint: &mut Endpoint, stalled: bool| {
            // SAFETY: the caller vouches for its buffers, and `running` cancels before it ends.
            match unsafe { running.execution.advance(endpoint) } {
                Ok(false) if stalled => {
                    running.execution.check_stall(endpoint).err().map(|error| Some(Box::new(error)))
                }
                Ok(false) => None,
                Ok(true) => {
                    if weftlink_tracing::is_on() {
                        running.execution.trace_end(endpoint, None);
                    }
                    if is_alone {
                        group.ledger_mut(endpoint).calls.blocking = None;
                    }
                    Some(None)
                }
                Err(error) => Some(Some(Box::new(error))),
            }
        };
        match endpoint.wait_locked(guard, step) {
            Some(None) => {}
            failure => return Err(running.fail(failure.flatten().map(|error| *error))),
        }
        if let Some(contributions) = finishing
            && let Reduction::BuiltIn(data_type, op) = bound.call.reduction
        {
            // SAFETY: the caller's promise, and the plan has ended.
            finish(unsafe { &mut *bound.output }, data_type, op, contributions);
        }
        Ok(())
    }

    /// Fails a collective that has been counted, and has posted nothing.
    #[cold]
    fn refuse(&self, mut guard: Guard<'_>, number: u64, error: Error) -> Error {
        self.group.ledger_mut(&mut guard).calls.fail(number);
        guard.abort_context(self.group.context, number, error.clone());
        drop(guard);
        self.channel.endpoint().cancel(&[]);
        error
    }
}

/// Whether some of its work is done outside the endpoint's lock, between rounds.
#[inline(always)]
fn needs_task(call: Call, gpus: [Option<Gpu>; 2]) -> bool {
    gpus[0].is_some()
        || gpus[1].is_some()
        || matches!(call.reduction, Reduction::Widened(..) | Reduction::User { .. })
}
