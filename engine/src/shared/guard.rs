//! What the lock protects, and what is done when it is released.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::task::Waker;

use weftlink_transport::fork;

use super::Inner;
use super::lock::{BiasedLock, Held};
use super::tasks::{Tasks, is_task};
use super::wait::Alarm;
use crate::{Endpoint, Outcome, Result, Ticket};

/// Its calls take the tickets of ops and of tasks alike.
pub(crate) struct State {
    // Before the tasks, so that the transports are gone before the memory that they may touch.
    pub(super) endpoint: Endpoint,
    pub(super) tasks: Tasks,
    /// The threads that sleep until something happens.
    pub(super) sleepers: Vec<Arc<Alarm>>,
    pub(super) spare_alarms: Vec<Arc<Alarm>>,
    pub(super) sleeps_before_yielding: u32,
}

impl State {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            tasks: Tasks::default(),
            // Ready for one sleeper, so that a call which happens to wait long allocates nothing.
            sleepers: Vec::with_capacity(1),
            spare_alarms: Alarm::new().into_iter().collect(),
            sleeps_before_yielding: 0,
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, ticket: Ticket) -> Option<Result<Outcome>> {
        if is_task(ticket) { self.tasks.take(ticket) } else { self.endpoint.take(ticket) }
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.endpoint.is_awaited() || self.tasks.is_awaited()
    }

    /// Returns a waker to drop outside the lock, and false if the operation is already complete.
    pub(crate) fn wake_on_completion(
        &mut self,
        ticket: Ticket,
        waker: Waker,
    ) -> (Option<Waker>, bool) {
        if is_task(ticket) {
            self.tasks.set_waker(ticket, Some(waker))
        } else {
            self.endpoint.wake_on_completion(ticket, waker)
        }
    }

    /// Lets an operation run on with nobody waiting. Returns what to drop outside the lock.
    pub(crate) fn detach(
        &mut self,
        ticket: Ticket,
        buffer: Option<Box<dyn Send>>,
        has_waker: bool,
    ) -> (Option<Waker>, Option<Box<dyn Send>>) {
        if is_task(ticket) {
            self.endpoint.stir();
            return (self.tasks.set_waker(ticket, None).0, self.tasks.detach(ticket, buffer));
        }
        let waker = has_waker.then(|| self.endpoint.forget_waker(ticket));
        self.endpoint.detach(ticket, buffer);
        (waker.flatten(), None)
    }
}

/// The locked endpoint.
pub struct Guard<'a> {
    /// Not a `&mut` to the state, which would claim to be exclusive after the lock is released.
    pub(super) inner: &'a Inner,
    held: ManuallyDrop<Held<'a>>,
}

impl Inner {
    #[inline(always)]
    pub(super) fn own_lock(&self) -> &BiasedLock {
        if self.generation.load(Acquire) != fork::generation() {
            self.disown();
        }
        // SAFETY: it is replaced only before this process first gets here.
        unsafe { &*self.lock.get() }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> Guard<'_> {
        Guard { inner: self, held: ManuallyDrop::new(self.own_lock().acquire()) }
    }

    pub(super) fn visit(&self) -> Guard<'_> {
        Guard { inner: self, held: ManuallyDrop::new(self.own_lock().visit()) }
    }
}

impl Guard<'_> {
    #[inline(always)]
    pub(crate) fn state(&mut self) -> &mut State {
        // SAFETY: the lock is held, and the borrow of the guard is exclusive.
        unsafe { &mut *self.inner.state.get() }
    }

    /// Whether anything runs in the background that has to be advanced after each event.
    #[inline(always)]
    pub fn has_tasks(&mut self) -> bool {
        self.state().tasks.is_busy()
    }

    /// Advances the tasks, unlocks, and then does what may run the user's code: wakers and chores.
    #[cold]
    fn unlock_and_wake(&mut self) {
        loop {
            let State { endpoint, tasks, sleepers, .. } = self.state();
            tasks.advance(endpoint, false);
            let (woken, chore) = (endpoint.take_woken(), tasks.next_chore());
            if endpoint.take_stirred() {
                sleepers.drain(..).for_each(|alarm| alarm.ring());
            }
            // SAFETY: the guard is being dropped, and locks again before it touches the state.
            unsafe { ManuallyDrop::drop(&mut self.held) };
            for waker in woken {
                // The caller may have buffers in flight, and must not be unwound past them.
                catch_unwind(AssertUnwindSafe(|| waker.wake())).unwrap_or_else(std::mem::forget);
            }
            let Some(chore) = chore else { return };
            let (generation, returned) = (fork::generation(), chore.run());
            self.held = ManuallyDrop::new(self.inner.own_lock().acquire());
            // The user's code may have forked.
            if let Some(returned) = returned.filter(|_| generation == fork::generation()) {
                let State { endpoint, tasks, .. } = self.state();
                tasks.put_back(returned, endpoint);
            }
        }
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let State { endpoint, tasks, sleepers, .. } = self.state();
        if sleepers.is_empty() && !endpoint.has_woken() && !tasks.is_busy() {
            // SAFETY: the guard is being dropped, and does not touch the state again.
            unsafe { ManuallyDrop::drop(&mut self.held) };
        } else {
            self.unlock_and_wake();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Endpoint;

    #[inline(always)]
    fn deref(&self) -> &Endpoint {
        // SAFETY: the lock is held.
        unsafe { &(*self.inner.state.get()).endpoint }
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Endpoint {
        &mut self.state().endpoint
    }
}
