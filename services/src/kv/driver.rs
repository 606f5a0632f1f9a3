//! The agent's thread, and how the program's threads take turns with it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use weftlink_engine::{Connection, Endpoint, Error, Listener, Result, SharedEndpoint};
use weftlink_transport::{fork, unwind};

use super::book::Book;
use super::event::Events;
use super::peer::Facts;
use super::session::{GRACE, Session};
use super::{Event, Peer, lock};
use crate::turns::Turns;
use crate::waking::wake;

/// An idle thread looks only when the engine's sleep ends, which is every 50 ms.
const LOOK_FOR_CALLERS_EVERY: Duration = Duration::from_millis(1);
const NAP: Duration = Duration::from_micros(200);

pub(super) struct Shared {
    // First, so that the transports are gone before the memory that they may touch.
    pub(super) endpoint: SharedEndpoint,
    /// Taken only under the endpoint's lock.
    book: Mutex<Book>,
    pub(super) events: Arc<Events>,
    pub(super) timeout: Duration,
    generation: u32,
    pub(super) turns: Turns,
}

impl Shared {
    pub(super) fn new(mut endpoint: Endpoint, timeout: Duration) -> Self {
        // The program wants the cores, so the thread yields where a rank would spin.
        endpoint.config_mut().crowded = true;
        Self {
            endpoint: SharedEndpoint::new(endpoint, GRACE),
            book: Mutex::default(),
            events: Arc::default(),
            timeout,
            generation: fork::watch(),
            turns: Turns::default(),
        }
    }

    pub(super) fn check_process(&self) -> Result<()> {
        if self.generation == fork::generation() { Ok(()) } else { Err(Error::Forked) }
    }

    /// Runs `action` under the lock, and has the thread look at what it has done.
    pub(super) fn with<T>(
        &self,
        action: impl FnOnce(&mut Endpoint, &mut Book) -> Result<T>,
    ) -> Result<T> {
        self.locked(|endpoint| {
            endpoint.stir();
            action(endpoint, &mut lock(&self.book))
        })
    }

    /// The same for what leaves the thread no work, so that it can sleep on.
    pub(super) fn locked<T>(&self, action: impl FnOnce(&mut Endpoint) -> Result<T>) -> Result<T> {
        self.check_process()?;
        // SAFETY: nothing in this crate moves the endpoint.
        self.turns.take(|| unsafe { self.endpoint.with_endpoint(action) })
    }

    /// Waits for transfers that are being ended, which takes at most their grace. It does the work
    /// itself, for the thread may have stopped, or may be the caller.
    pub(super) fn drive_until(
        &self,
        mut is_over: impl FnMut(&mut Endpoint, &mut Book) -> bool,
    ) -> Result<()> {
        while !self.with(|endpoint, book| {
            Ok(is_over(endpoint, book) || {
                endpoint.catch_up();
                book.advance(endpoint, Instant::now());
                is_over(endpoint, book)
            })
        })? {
            std::thread::sleep(NAP);
        }
        Ok(())
    }

    pub(super) fn add_peer(
        self: &Arc<Self>,
        connection: Connection,
        has_called: bool,
    ) -> Result<Peer> {
        self.with(|endpoint, book| {
            book.last_id += 1;
            let route = endpoint.route(connection.peer());
            let peer = Peer(Arc::new(Facts {
                agent: Arc::downgrade(self),
                id: book.last_id,
                name: endpoint.name(connection.peer()),
                backend: route.map(|(backend, _)| backend.to_owned()).unwrap_or_default(),
                generation: self.generation,
                loss: OnceLock::new(),
            }));
            unwind::contain(|| log::info!("connected with {peer:?}"));
            if has_called {
                self.events.add(Event::Connected(peer.clone()));
            }
            let mut session =
                Session::new(connection, peer.clone(), self.events.clone(), self.timeout);
            session.greet(endpoint);
            book.sessions.insert(peer.id(), session);
            Ok(peer)
        })
    }

    pub(super) fn stop(&self) -> Result<()> {
        self.with(|_, book| {
            book.is_stopping = true;
            Ok(())
        })
    }

    /// The thread's whole life.
    pub(super) fn run(self: Arc<Self>, listener: Listener) {
        // After a panic, too, those who wait for a transfer must learn that it has ended.
        let cause = match catch_unwind(AssertUnwindSafe(|| self.serve(listener))) {
            Ok(()) => "the agent at this end has been dropped",
            Err(_) => "the agent at this end has panicked; please report this",
        };
        let deadline = Instant::now() + GRACE;
        let _ = self.drive_until(|endpoint, book| {
            for session in book.sessions.values_mut() {
                session.close(endpoint, Error::peer_lost(session.peer.name(), cause));
            }
            // The process may end next, and that would lose what is still on its way.
            book.sessions.is_empty() && (endpoint.is_drained() || Instant::now() > deadline)
        });
        self.wake();
    }

    fn serve(self: &Arc<Self>, mut listener: Listener) {
        let patient = self.endpoint.with_timeout(Duration::MAX);
        let hasty = self.endpoint.with_timeout(LOOK_FOR_CALLERS_EVERY);
        let (mut looked, mut has_callers) = (Instant::now(), false);
        let (mut is_stopping, mut has_woken) = (false, false);
        while !is_stopping {
            let (waiter, mut must_accept) = (if has_callers { &hasty } else { &patient }, false);
            // SAFETY: nothing in this crate moves the endpoint.
            waiter.wait_locked(unsafe { waiter.lock_endpoint() }, |endpoint, _| {
                let (mut book, now) = (lock(&self.book), Instant::now());
                let happened = book.advance(endpoint, now);
                (is_stopping, has_woken) = (book.is_stopping, !book.woken.is_empty());
                if now >= looked + LOOK_FOR_CALLERS_EVERY {
                    (looked, has_callers) = (now, listener.has_callers());
                    must_accept = has_callers;
                }
                let is_wanted = self.turns.is_wanted();
                // A new wait after each piece of work, or the engine would take it for idleness.
                (happened || is_wanted || must_accept || is_stopping || has_woken)
                    .then(|| endpoint.progress())
            });
            if std::mem::take(&mut has_woken) {
                self.wake();
            }
            if must_accept {
                self.accept(&mut listener);
            }
            self.turns.make_way();
        }
    }

    fn accept(self: &Arc<Self>, listener: &mut Listener) {
        let accepted = listener.accept().and_then(|accepted| {
            accepted.map(|(connection, _)| self.add_peer(connection, true)).transpose()
        });
        if let Err(error) = accepted {
            log::info!("a KV-cache agent could not accept a peer: {error}");
        }
    }

    fn wake(&self) {
        wake(self.with(|_, book| Ok(std::mem::take(&mut book.woken))).unwrap_or_default());
    }
}
