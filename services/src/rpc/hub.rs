//! An endpoint, and more state under the same lock. A second lock would cost more than a message.

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::task::Waker;
use std::time::Duration;

use weftlink_engine::{Endpoint, Guard, SharedEndpoint, Ticket};
use weftlink_transport::fork;

use super::clock::{self, Time};
use super::{Error, Result};
use crate::turns::Turns;
use crate::waking::wake;

/// How long a dropped endpoint goes on with its sends.
const LAST_SENDS: Duration = Duration::from_secs(2);
/// A wait reads no clock until it has lasted this long.
const BRIEF: Duration = Duration::from_micros(90);

/// The wakers that are to be woken once the lock is released.
#[derive(Default)]
pub(super) struct Woken(Vec<Waker>);

impl Woken {
    #[inline(always)]
    pub(super) fn add(&mut self, place: &mut Option<Waker>) {
        if let Some(waker) = place.take() {
            self.0.push(waker);
        }
    }

    /// An old waker is woken, because dropping it here could run the user's code.
    pub(super) fn replace(&mut self, place: &mut Option<Waker>, waker: &Waker) {
        if !place.as_ref().is_some_and(|old| old.will_wake(waker)) {
            self.0.extend(place.replace(waker.clone()));
        }
    }

    #[inline(always)]
    fn take(&mut self) -> Option<Vec<Waker>> {
        (!self.0.is_empty()).then(|| std::mem::take(&mut self.0))
    }
}

pub(super) trait State: Send {
    fn woken(&mut self) -> &mut Woken;
}

/// Whether a thread has to ask for its [turn](Turns).
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Entry {
    Direct,
    Asking,
}

pub(super) struct Hub<T> {
    // First, so that the transports are gone before the memory that they may touch.
    pub(super) endpoint: SharedEndpoint,
    brief: SharedEndpoint,
    state: OfProcess<T>,
    pub(super) turns: Turns,
}

/// A fork may have caught it half changed, so a child neither uses nor drops it.
struct OfProcess<T> {
    value: ManuallyDrop<UnsafeCell<T>>,
    generation: u32,
}

impl<T> Drop for OfProcess<T> {
    fn drop(&mut self) {
        if self.generation == fork::generation() {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

// SAFETY: the state is `Send`, and reached only under the endpoint's lock.
unsafe impl<T: Send> Sync for OfProcess<T> {}

impl<T: State> Hub<T> {
    pub(super) fn new(endpoint: Endpoint, state: T) -> Self {
        let endpoint = SharedEndpoint::new(endpoint, LAST_SENDS);
        let state = OfProcess { value: ManuallyDrop::new(state.into()), generation: fork::watch() };
        let brief = endpoint.with_timeout(BRIEF);
        Self { endpoint, brief, state, turns: Turns::default() }
    }

    #[inline(always)]
    pub(super) fn is_forked(&self) -> bool {
        self.state.generation != fork::generation()
    }

    #[inline(always)]
    fn lock(&self, entry: Entry) -> Result<Guard<'_>> {
        if self.is_forked() {
            return Err(Error::forked());
        }
        // SAFETY: nothing in this crate moves the endpoint.
        let lock = || unsafe { self.endpoint.lock_endpoint() };
        Ok(if entry == Entry::Direct { lock() } else { self.turns.take(lock) })
    }

    /// Runs `action` under the lock. It fails only in a forked child.
    #[inline(always)]
    pub(super) fn with<R>(
        &self,
        entry: Entry,
        action: impl FnOnce(&mut Endpoint, &mut T) -> R,
    ) -> Result<R> {
        let mut guard = self.lock(entry)?;
        // SAFETY: the lock is held.
        let state = unsafe { &mut *self.state.value.get() };
        let (value, woken) = (action(&mut guard, state), state.woken().take());
        drop(guard);
        woken.into_iter().for_each(wake);
        Ok(value)
    }

    /// Makes progress until `step` gives a value, or `None` at the deadline.
    #[inline(always)]
    pub(super) fn wait<R>(
        &self,
        entry: Entry,
        deadline: Time,
        mut step: impl FnMut(&mut Endpoint, &mut T) -> Option<R>,
    ) -> Result<Option<R>> {
        let mut patient = None;
        loop {
            let (mut value, mut woken) = (None, None);
            let waiter = patient.as_ref().unwrap_or(&self.brief);
            waiter.wait_locked(self.lock(entry)?, |endpoint, _| {
                // SAFETY: a step runs under the lock.
                let state = unsafe { &mut *self.state.value.get() };
                (value, woken) = (step(endpoint, state), state.woken().take());
                (value.is_some() || woken.is_some()).then_some(())
            });
            woken.into_iter().for_each(wake);
            if value.is_some() {
                return Ok(value);
            }
            match clock::until(deadline) {
                Duration::ZERO => return Ok(None),
                left => patient = Some(self.endpoint.with_timeout(left)),
            }
        }
    }

    /// Ends all use of these operations' buffers, at the price of a link that has stalled.
    #[cold]
    pub(super) fn end_access(&self, tickets: &[Ticket]) {
        // The shorter grace, for a server has other clients.
        let stalled = weftlink_engine::Error::timeout(Duration::ZERO, String::new(), &[]);
        self.turns.take(|| self.endpoint.cancel_after(tickets, Some(&stalled)));
    }
}
