//! Runs a plan with the user's operation or on device memory. Neither that operation nor a wait for
//! a GPU belongs under the endpoint's lock.
//!
//! Each round is named twice. Outside the lock, its copies and reductions are done: the rules of a
//! plan let them all go first. Under the lock, its messages are posted, and one that is to be
//! reduced is received into a staging buffer. It is reduced before the next round.

use weftlink_engine::{Endpoint, Result, Sink};

use super::devices::Devices;
use super::{Execution, Poster, Scratch, Traffic};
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
    /// It takes the place of the plan's kernel.
    user: Option<UserKernel>,
    devices: Devices,
    element: usize,
    buffer: Scratch,
    /// The part of the buffer that this round's arrivals have not taken.
    free: *mut [u8],
    spare: Scratch,
    arrivals: Vec<Arrival>,
}

impl Staging {
    pub(super) fn new(user: Option<UserKernel>, devices: Devices, element: usize) -> Self {
        let (mut buffer, spare) = (Scratch::default(), Scratch::default());
        Self { user, devices, element, free: buffer.bytes(), buffer, spare, arrivals: Vec::new() }
    }

    /// Reduces the last round's arrivals, and does the local steps of the next, if there is one.
    ///
    /// # Safety
    /// The execution's buffers are valid, and none of its messages is under way.
    pub(super) unsafe fn work(
        &mut self,
        execution: &Execution<'_>,
        round: Option<usize>,
    ) -> Result<()> {
        let mut arrivals = std::mem::take(&mut self.arrivals);
        for Arrival { data, into, with, is_left } in arrivals.drain(..) {
            let arrived = data.cast::<u8>().cast_const();
            let (left, right) = if is_left { (arrived, with) } else { (with, arrived) };
            // SAFETY: the caller's promise.
            unsafe { self.reduce(&execution.traffic, (into, left, right)) }?;
        }
        self.arrivals = arrivals;
        let mut local =
            Local { traffic: &execution.traffic, staging: self, needed: 0, result: Ok(()) };
        round.into_iter().for_each(|round| execution.name_steps(round, &mut local));
        let Local { needed, result, .. } = local;
        self.free = self.buffer.at_least(needed)?;
        result
    }

    unsafe fn reduce(
        &mut self,
        traffic: &Traffic<'_>,
        operands: (*mut [u8], *const u8, *const u8),
    ) -> Result<()> {
        let Self { user, devices, element, spare, .. } = self;
        let spare = spare.at_least(if user.is_some() { operands.0.len() } else { 0 })?;
        // SAFETY: the caller's promise, which holds for each piece too.
        unsafe {
            devices.combine(operands, *element, |into, left, right| match user {
                Some(user) => user.apply(into, left, right, &mut spare[..into.len()]),
                None => (traffic.kernel)(into.cast(), left, right, into.len()),
            })
        }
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
        let poster = Poster::new(&mut execution.traffic, endpoint);
        let mut messages = Messages { poster, staging: self };
        execution.algorithm.round(&execution.shape, round, &mut messages);
        messages.poster.finish()
    }
}

/// Exists only inside [`Staging::work`].
struct Local<'a, 'group> {
    traffic: &'a Traffic<'group>,
    staging: &'a mut Staging,
    needed: usize,
    result: Result<()>,
}

impl Steps for Local<'_, '_> {
    fn send(&mut self, _: usize, _: Span) {}

    fn receive(&mut self, _: usize, _: Span) {}

    fn receive_reduce(&mut self, _: usize, into: Span, _: Span) {
        self.needed += into.len;
    }

    fn copy(&mut self, from: Span, into: Span) {
        let memory = &self.traffic.memory;
        let (source, target) = (memory.operand(from, into), memory.resolve_to_write(into));
        if self.result.is_ok() {
            // SAFETY: see the type's comment.
            self.result = unsafe { self.staging.devices.copy(source, target) };
        }
    }

    fn reduce(&mut self, into: Span, left: Span, right: Span) {
        let memory = &self.traffic.memory;
        let operands = (
            memory.resolve_to_write(into),
            memory.operand(left, into),
            memory.operand(right, into),
        );
        if self.result.is_ok() {
            // SAFETY: see the type's comment.
            self.result = unsafe { self.staging.reduce(self.traffic, operands) };
        }
    }
}

struct Messages<'a, 'group> {
    poster: Poster<'a, 'group>,
    staging: &'a mut Staging,
}

impl Steps for Messages<'_, '_> {
    fn send(&mut self, to: usize, data: Span) {
        let data = self.poster.traffic.memory.resolve(data);
        self.poster.send_from(to, self.staging.devices.describe(data));
    }

    fn receive(&mut self, from: usize, into: Span) {
        let buffer = self.poster.traffic.memory.resolve_to_write(into);
        self.poster.receive_into(from, self.staging.devices.describe(buffer), into.len);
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
