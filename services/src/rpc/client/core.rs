//! What a client's handles share, and how they wait. A caller that blocks does the polling itself.
//! A thread does it for futures, and only while some are awaited.

use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use weftlink_engine::Endpoint;
use weftlink_transport::thread::spawn_without_signals;

use super::calls::{Calls, Ended};
use crate::rpc::clock::{self, Time};
use crate::rpc::hub::{Entry, Hub};
use crate::rpc::{ErrorKind, Result};

pub(super) struct Core {
    pub(super) hub: Hub<Calls>,
    pub(super) service: &'static str,
    pub(super) server: String,
    /// For making a connection.
    pub(super) timeout: Duration,
    driver: OnceLock<Option<JoinHandle<()>>>,
}

/// What the handles keep alive. The thread holds only the core.
pub(super) struct Owner(pub(super) Arc<Core>);

impl Core {
    pub(super) fn new(
        endpoint: Endpoint,
        (service, server): (&'static str, &str),
        timeout: Duration,
    ) -> Self {
        let (hub, server) = (Hub::new(endpoint, Calls::default()), server.trim().to_owned());
        Self { hub, service, server, timeout, driver: OnceLock::new() }
    }

    #[inline(always)]
    fn entry(&self) -> Entry {
        if self.driver.get().is_some() { Entry::Asking } else { Entry::Direct }
    }

    #[inline(always)]
    pub(super) fn with<R>(&self, action: impl FnOnce(&mut Endpoint, &mut Calls) -> R) -> Result<R> {
        self.hub.with(self.entry(), action)
    }

    /// Waits for a call, and takes it out. Its reply takes the place of `reply`.
    #[inline(never)]
    pub(super) fn finish(&self, (key, deadline): (usize, Time), reply: &mut Vec<u8>) -> Result<()> {
        loop {
            let woke = self.hub.wait(self.entry(), deadline, |endpoint, calls| {
                calls.advance(endpoint);
                match calls.take(endpoint, key) {
                    None => calls.must_dial().then_some(None),
                    Some(mut ended) => {
                        if ended.result.is_ok() {
                            calls.spare.keep(std::mem::take(reply));
                        }
                        ended.result.iter_mut().for_each(|bytes| std::mem::swap(bytes, reply));
                        Some(Some(ended))
                    }
                }
            })?;
            match woke {
                Some(Some(ended)) => return self.free_buffers(ended).map(drop),
                Some(None) => self.redial(|calls| calls.is_ready(key)),
                None => self.with(|endpoint, calls| calls.expire(endpoint))?,
            }
        }
    }

    #[inline(always)]
    pub(super) fn free_buffers(&self, ended: Ended) -> Result<Vec<u8>> {
        if let Some(stalled) = ended.stalled {
            self.hub.end_access(&stalled.0);
        }
        ended.result
    }

    /// Gives a call up unless it is over, and takes it out.
    #[cold]
    pub(super) fn cancel(&self, key: usize) -> Result<Vec<u8>> {
        let ended = self.with(|endpoint, calls| {
            calls.give_up(endpoint, key, ErrorKind::Cancelled, "it was cancelled");
            calls.take(endpoint, key)
        })?;
        self.free_buffers(ended.expect("a call that has been given up is ready"))
    }

    /// Connects for the calls in the queue, until the caller `has_no_need`.
    #[cold]
    fn redial(&self, has_no_need: impl Fn(&Calls) -> bool) {
        let made = self.dial(&|| {
            let is_unwanted = self.with(|endpoint, calls| {
                calls.expire(endpoint);
                has_no_need(calls)
            });
            is_unwanted.unwrap_or(true)
        });
        let _ = self.with(|endpoint, calls| calls.end_dialling(endpoint, made));
    }

    /// Has a thread make progress while any call is awaited. False if none can be started.
    pub(super) fn drive(self: &Arc<Self>) -> bool {
        let driver = self.driver.get_or_init(|| {
            let core = self.clone();
            spawn_without_signals("weftlink-call", move || while core.drive_once() == Some(true) {})
                .ok()
        });
        driver.as_ref().map(|driver| driver.thread().unpark()).is_some()
    }

    /// Returns whether to go on.
    fn drive_once(&self) -> Option<bool> {
        let state = |calls: &Calls| (calls.is_stopping, calls.awaited == 0, calls.next_deadline);
        let before = self.hub.with(Entry::Direct, |endpoint, calls| {
            calls.expire(endpoint);
            state(calls)
        });
        let before @ (is_stopping, is_idle, deadline) = before.ok()?;
        if is_stopping {
            return Some(false);
        } else if is_idle {
            std::thread::park();
            return Some(true);
        }
        let must_dial = self.hub.wait(Entry::Direct, deadline, |endpoint, calls| {
            calls.advance(endpoint);
            let must_dial = calls.must_dial();
            (must_dial || state(calls) != before || self.hub.turns.is_wanted()).then_some(must_dial)
        });
        if must_dial.ok()? == Some(true) {
            self.redial(|calls| calls.is_stopping || !calls.has_queued());
        }
        self.hub.turns.make_way();
        Some(true)
    }

    /// Makes progress without waiting, and takes the call out if it is over.
    pub(super) fn test(
        &self,
        (key, deadline): (usize, Time),
        otherwise: impl FnOnce(&mut Endpoint, &mut Calls),
    ) -> Option<Result<Vec<u8>>> {
        let ended = self.with(|endpoint, calls| {
            if !calls.is_ready(key) {
                endpoint.catch_up();
                calls.advance(endpoint);
            }
            if !calls.is_ready(key) && clock::now() >= deadline {
                calls.expire(endpoint);
            }
            calls.take(endpoint, key).or_else(|| {
                otherwise(endpoint, calls);
                None
            })
        });
        ended.transpose().map(|ended| self.free_buffers(ended?))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let Some(Some(driver)) = self.0.driver.get() else { return };
        let stopped = self.0.with(|endpoint, calls| {
            calls.is_stopping = true;
            endpoint.stir();
        });
        if stopped.is_err() {
            return;
        }
        driver.thread().unpark();
        // The last to let go of the core says goodbye, and the process may end right after this. But
        // a waker that the thread woke may have owned the last handle.
        while driver.thread().id() != std::thread::current().id() && !driver.is_finished() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
