//! Runs a plan with the user's operation, which must not be called under the endpoint's lock.
//!
//! Each round is named twice. Outside the lock, its copies and reductions are done: the rules of a
//! plan let them all go first. Under the lock, its messages are posted, and one that is to be
//! reduced is received into a staging buffer. It is reduced before the next round.

use weftlink_engine::{Endpoint, Result, Sink};

use super::{Execution, Memory, Poster, Scratch};
use crate::plan::{Span, Steps};
use crate::reduce::UserKernel;

/// A message that waits to be reduced.
struct Arrival {
    data: *mut [u8],
    into: *mut [u8],
    with: *const u8,
    is_left: bool,
}

pub(super) struct Staging {
    kernel: UserKernel,
    buffer: Scratch,
    /// The part of the buffer that this round's arrivals have not taken.
    free: *mut [u8],
    spare: Scratch,
    arrivals: Vec<Arrival>,
}

impl Staging {
    pub(super) fn new(kernel: UserKernel) -> Self {
        let (mut buffer, spare) = (Scratch::default(), Scratch::default());
        Self { kernel, free: buffer.at_least(0), buffer, spare, arrivals: Vec::new() }
    }

    /// Reduces the last round's arrivals, and does the local steps of the next, if there is one.
    ///
    /// # Safety
    /// The execution's buffers are valid, and none of its messages is under way.
    pub(super) unsafe fn work(&mut self, execution: &Execution<'_>, round: Option<usize>) {
        for Arrival { data, into, with, is_left } in self.arrivals.drain(..) {
            let (arrived, len) = (data.cast::<u8>().cast_const(), data.len());
            let (left, right) = if is_left { (arrived, with) } else { (with, arrived) };
            // SAFETY: the caller's promise.
            unsafe { self.kernel.apply(into, left, right, &mut self.spare.at_least(len)[..len]) };
        }
        let mut local = Local { memory: execution.traffic.memory, staging: self, needed: 0 };
        round.into_iter().for_each(|round| execution.name_steps(round, &mut local));
        let needed = local.needed;
        self.free = self.buffer.at_least(needed);
    }

    /// Posts the messages of the round that [`work`](Self::work) was last given.
    ///
    /// # Safety
    /// As for [`Execution::advance`].
    pub(super) unsafe fn post(
        &mut self,
        execution: &mut Execution<'_>,
        round: usize,
        endpoint: &mut Endpoint,
    ) -> Result<()> {
        let poster = Poster { traffic: &mut execution.traffic, endpoint, error: None };
        let mut messages = Messages { poster, staging: self };
        execution.algorithm.round(&execution.shape, round, &mut messages);
        messages.poster.finish()
    }
}

/// Exists only inside [`Staging::work`].
struct Local<'a> {
    memory: Memory,
    staging: &'a mut Staging,
    needed: usize,
}

impl Steps for Local<'_> {
    fn send(&mut self, _: usize, _: Span) {}

    fn receive(&mut self, _: usize, _: Span) {}

    fn receive_reduce(&mut self, _: usize, into: Span, _: Span) {
        self.needed += into.len;
    }

    fn copy(&mut self, from: Span, into: Span) {
        // SAFETY: see the type's comment.
        unsafe { self.memory.copy(from, into) };
    }

    fn reduce(&mut self, into: Span, left: Span, right: Span) {
        let (left, right) = (self.memory.operand(left, into), self.memory.operand(right, into));
        let spare = &mut self.staging.spare.at_least(into.len)[..into.len];
        // SAFETY: see the type's comment.
        unsafe {
            self.staging.kernel.apply(self.memory.resolve_to_write(into), left, right, spare)
        };
    }
}

struct Messages<'a, 'group> {
    poster: Poster<'a, 'group>,
    staging: &'a mut Staging,
}

impl Steps for Messages<'_, '_> {
    fn send(&mut self, to: usize, data: Span) {
        self.poster.send(to, data);
    }

    fn receive(&mut self, from: usize, into: Span) {
        self.poster.receive(from, into);
    }

    fn receive_reduce(&mut self, from: usize, into: Span, with: Span) {
        let (start, free) = (self.staging.free.cast::<u8>(), self.staging.free.len());
        let rest = free.checked_sub(into.len).expect("a round is named alike both times");
        self.staging.free = std::ptr::slice_from_raw_parts_mut(start.wrapping_add(into.len), rest);
        let (data, traffic) =
            (std::ptr::slice_from_raw_parts_mut(start, into.len), &*self.poster.traffic);
        self.staging.arrivals.push(Arrival {
            data,
            into: traffic.memory.resolve_to_write(into),
            with: traffic.memory.operand(with, into),
            is_left: from < traffic.group.rank,
        });
        self.poster.post_receive(from, Sink { buffer: data, combine: None });
    }

    fn copy(&mut self, _: Span, _: Span) {}

    fn reduce(&mut self, _: Span, _: Span, _: Span) {}
}
