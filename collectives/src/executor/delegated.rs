//! A collective that another process runs. This one still counts, traces and describes it.

use std::sync::Arc;

use weftlink_engine::{Endpoint, Error, PeerName, SharedEndpoint, Task, Ticket};

use super::background::execute;
use super::{Bound, Execution, Plan, Scratch};
use crate::blocks::Varying;
use crate::group::Group;
use crate::{Blocks, Call};

/// What runs a communicator's collectives elsewhere.
pub trait Delegate: Send + Sync {
    /// Makes the task of a collective. Calls come in the order of their numbers.
    ///
    /// # Safety
    /// The endpoint is the communicator's. The buffers stay valid, and otherwise unused, until the
    /// task has finished or given up.
    unsafe fn take(&self, endpoint: &mut Endpoint, collective: Delegated) -> Box<dyn Task>;
}

/// All that it takes to run a collective as its caller would have, but for its buffers.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// How many came before it on its communicator.
    pub number: u64,
    /// The collective.
    pub call: Call,
    /// Its place among those of the call's kind.
    pub algorithm: usize,
    /// How much it sends at a time.
    pub segment: usize,
    /// The blocks of the input and of the output, if they vary, and the bytes in their elements.
    pub blocks: ([Blocks; 2], usize),
}

/// A collective that has been counted, and has to be finished or given up.
pub struct Delegated {
    /// It is never advanced. It borrows from the group, which is dropped after it.
    execution: Execution<'static>,
    group: Arc<Group>,
    /// What to do.
    pub order: Order,
    /// What is read, and what is written. Either may be empty.
    pub buffers: [*mut [u8]; 2],
}

// SAFETY: its raw pointers are buffers that were lent to it, and not to a thread.
unsafe impl Send for Delegated {}

impl Delegated {
    /// # Safety
    /// As for [`Background::start`](super::Background::start).
    pub(crate) unsafe fn start(
        endpoint: &SharedEndpoint,
        group: &Arc<Group>,
        delegate: &dyn Delegate,
        (plan, bound): (Plan, Bound),
        varying: Option<Arc<Varying>>,
    ) -> Ticket {
        let algorithm = bound.call.kind.algorithms().position(|name| name == plan.name);
        let algorithm = algorithm.expect("a plan has one of its kind's algorithms");
        let blocks = varying.map_or_else(Default::default, |it| (it.sides.clone(), it.unit));
        let hand_over = |endpoint: &mut Endpoint| {
            let number = group.ledger_mut(endpoint).calls.enter(plan.stamp);
            // SAFETY: the group is kept beside it.
            let execution =
                unsafe { execute(group, (&plan, &bound), &None, number, &mut Scratch::default()) };
            if weftlink_tracing::is_on() {
                execution.trace_begin(endpoint, &bound);
            }
            let order =
                Order { number, call: bound.call, algorithm, segment: plan.cut.segment, blocks };
            let buffers = bound.lent(group.rank, &plan);
            // SAFETY: the caller's promise.
            unsafe {
                delegate.take(endpoint, Self { execution, group: group.clone(), order, buffers })
            }
        };
        // SAFETY: the caller's promise, and the endpoint stays in its place.
        unsafe { endpoint.start_task(group.context, endpoint.with_endpoint(hand_over)) }
    }

    /// Fails if this or an earlier collective has failed at any rank.
    ///
    /// # Errors
    /// That one's.
    pub fn check(&self, endpoint: &Endpoint) -> weftlink_engine::Result<()> {
        endpoint.check_process()?;
        endpoint.check_context(self.group.context, self.order.number)
    }

    /// Counts it as a success.
    pub fn finish(&self, endpoint: &mut Endpoint) {
        if weftlink_tracing::is_on() {
            self.execution.trace_end(endpoint, None);
        }
        self.group.ledger_mut(endpoint).calls.leave(self.order.number);
    }

    /// Fails it everywhere, for this reason or else as cancelled.
    pub fn give_up(&mut self, endpoint: &mut Endpoint, error: Option<Error>) -> Error {
        self.execution.give_up(endpoint, error).0
    }

    /// Who has not done their part, in words. If every rank has, that is the `delegate`.
    pub fn describe_wait(
        &self,
        endpoint: &Endpoint,
        delegate: weftlink_engine::PeerId,
    ) -> (String, Vec<PeerName>) {
        self.execution.describe_wait_for(endpoint, &[delegate])
    }
}
