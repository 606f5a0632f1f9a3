//! A polling thread: it accepts clients, reads their calls, and runs handlers between its polls.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use weftlink_engine::Listener;
use weftlink_tracing::Origin;

use super::sessions::Sessions;
use super::{CallKey, Request};
use crate::rpc::clock::{self, NEVER, Time};
use crate::rpc::hub::{Entry, Hub};

/// How often the listener is served while it has callers.
const ACCEPT_EVERY: Time = 200_000;
/// After an error, such as a lack of descriptors.
const ACCEPT_AGAIN_AFTER: Time = 20 * clock::MILLISECOND;

thread_local!(static POLLED: Cell<*const Home> = const { Cell::new(std::ptr::null()) });

/// What a polling thread shares with the requests that it has given out.
pub(super) struct Home {
    pub(super) hub: Hub<Sessions>,
    pub(super) max_message: usize,
    /// The longest that a transfer may take.
    pub(super) timeout: Duration,
}

impl Home {
    #[inline(always)]
    pub(super) fn entry(&self) -> Entry {
        if std::ptr::eq(POLLED.get(), self) { Entry::Direct } else { Entry::Asking }
    }
}

/// What one polling thread serves. None of this is called under the lock but `name_of`.
pub(crate) trait Handlers {
    /// Replies, or defers.
    fn handle(&mut self, request: &mut Request);

    fn name_of(&self, method: u64) -> Option<&str>;

    fn on_start(&mut self, _: Origin) {}

    /// Nobody wants the reply to a deferred call any more.
    fn on_cancelled(&mut self, _: CallKey) {}

    fn on_task_woken(&mut self, _: usize) {}

    /// When `on_alarm` is due.
    fn alarm(&self) -> Time {
        NEVER
    }

    fn on_alarm(&mut self) {}

    /// No more calls will be read, and the server waits for the open ones.
    fn on_closing(&mut self) {}
}

pub(super) struct Poller {
    // First, so that the home's is the last handle to the endpoint.
    listener: Option<Listener>,
    /// The ports of the threads that get a share of this one's callers.
    others: Vec<u16>,
    accepted: usize,
    next_accept: Time,
    home: Arc<Home>,
}

impl Poller {
    pub(super) fn new(home: Arc<Home>, listener: Listener, others: Vec<u16>) -> Self {
        Self { listener: Some(listener), others, accepted: 0, next_accept: NEVER, home }
    }

    /// The thread's whole life. Returns whether every call has had its reply.
    pub(super) fn run(mut self, mut handlers: impl Handlers) -> bool {
        POLLED.set(Arc::as_ptr(&self.home));
        // After a panic, too, the clients must learn of the end.
        let served = catch_unwind(AssertUnwindSafe(|| self.serve(&mut handlers)));
        self.listener = None;
        let _ =
            self.home.hub.with(Entry::Direct, |endpoint, sessions| sessions.close_all(endpoint));
        drop(handlers);
        let deadline = clock::after(Duration::from_millis(200));
        // A request that lives on keeps the endpoint open, and nobody polls it after this.
        let _ = self.home.hub.wait(Entry::Direct, deadline, |it, _| it.is_drained().then_some(()));
        matches!(served, Ok(Some(true)))
    }

    fn serve(&mut self, handlers: &mut impl Handlers) -> Option<bool> {
        let home = self.home.clone();
        let (hub, mut request) = (&home.hub, Request::vacant(home.clone()));
        handlers.on_start(hub.with(Entry::Direct, |endpoint, _| *endpoint.trace_origin()).ok()?);
        let (mut close_by, mut tasks) = (NEVER, Vec::new());
        loop {
            let alarm = handlers.alarm().min(self.next_accept).min(close_by);
            let has_chores = hub.wait(Entry::Direct, alarm, |endpoint, sessions| {
                let has_ticked = sessions.look_at_clock(endpoint);
                request.is_open = sessions.take_lone_call(endpoint, &mut request.arrival).is_some();
                sessions.advance(endpoint);
                let has_chores = !sessions.woken_tasks.is_empty()
                    || !sessions.cancelled.is_empty()
                    || sessions
                        .close_by
                        .is_some_and(|time| time != close_by || sessions.is_drained())
                    || sessions.ticks.last() >= alarm
                    || has_ticked && self.has_new_callers();
                if !request.is_open
                    && let Some(arrival) = sessions.next_call(endpoint)
                {
                    if weftlink_tracing::is_on() {
                        let name = handlers.name_of(arrival.method).unwrap_or_default();
                        Sessions::trace_begin(endpoint, &arrival, name);
                    }
                    sessions.spare.keep(std::mem::replace(&mut request.arrival, arrival).argument);
                    request.is_open = true;
                }
                (request.is_open || has_chores || hub.turns.is_wanted()).then_some(has_chores)
            });
            if request.is_open {
                answer(&mut request, |request| handlers.handle(request));
                // The handler has swapped it for another.
                if request.is_deferred || !Arc::ptr_eq(&request.home, &home) {
                    request = Request::vacant(home.clone());
                }
            }
            if has_chores.ok()? != Some(false) {
                let is_drained = self.do_chores(handlers, &mut close_by, &mut tasks)?;
                if is_drained || close_by != NEVER && clock::now() >= close_by {
                    return Some(is_drained);
                }
            }
            if hub.turns.is_wanted() {
                hub.turns.make_way();
                // Threads that keep asking must not keep the fabric from being polled.
                hub.with(Entry::Direct, |endpoint, _| endpoint.progress()).ok()?;
            }
        }
    }

    fn has_new_callers(&mut self) -> bool {
        let is_new =
            self.next_accept == NEVER && self.listener.as_ref().is_some_and(Listener::has_callers);
        if is_new {
            self.next_accept = 0;
        }
        is_new
    }

    /// Returns whether the server is closing, and has drained.
    #[inline(never)]
    fn do_chores(
        &mut self,
        handlers: &mut impl Handlers,
        close_by: &mut Time,
        tasks: &mut Vec<usize>,
    ) -> Option<bool> {
        let chores = self.home.hub.with(Entry::Direct, |endpoint, sessions| {
            // A task that keeps waking itself must not keep the fabric from being polled.
            endpoint.progress();
            std::mem::swap(tasks, &mut sessions.woken_tasks);
            (std::mem::take(&mut sessions.cancelled), sessions.close_by, sessions.is_drained())
        });
        let (cancelled, closing, is_drained) = chores.ok()?;
        cancelled.into_iter().for_each(|key| handlers.on_cancelled(key));
        tasks.drain(..).for_each(|task| handlers.on_task_woken(task));
        if let Some(time) = closing.filter(|time| time != close_by) {
            (*close_by, self.listener, self.next_accept) = (time, None, NEVER);
            handlers.on_closing();
        }
        let now = clock::now();
        if now >= handlers.alarm() {
            handlers.on_alarm();
        }
        if now >= self.next_accept {
            self.next_accept = self.accept().map_or(NEVER, |pause| clock::now() + pause);
        }
        Some(closing.is_some() && is_drained)
    }

    /// Gives the time until the listener has to be served again.
    fn accept(&mut self) -> Option<Time> {
        let listener = self.listener.as_mut()?;
        match listener.accept() {
            Ok(None) => listener.has_callers().then_some(ACCEPT_EVERY),
            Ok(Some((connection, ip))) => {
                let thread = self.accepted % (self.others.len() + 1);
                let port = thread.checked_sub(1).map(|other| self.others[other]);
                self.accepted += 1;
                log::debug!("a server has a client at {ip}");
                let hub = &self.home.hub;
                hub.with(Entry::Direct, |endpoint, it| it.add(endpoint, connection, port)).ok()?;
                Some(0)
            }
            Err(error) => {
                log::warn!("a server could not accept a client: {error}");
                Some(ACCEPT_AGAIN_AFTER)
            }
        }
    }
}

/// Runs a handler, and fails the call if that neither replies nor defers.
#[inline(always)]
pub(super) fn answer(request: &mut Request, handler: impl FnOnce(&mut Request)) {
    match catch_unwind(AssertUnwindSafe(|| handler(request))) {
        Ok(()) if request.is_open => request.reject_as_unanswered(),
        Ok(()) => {}
        Err(panic) => request.reject_for_panic(&*panic),
    }
}
