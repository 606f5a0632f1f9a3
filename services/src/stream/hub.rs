//! An endpoint and its streams behind a lock, and the thread that serves them while nobody calls.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use slab::Slab;
use smallvec::SmallVec;
use weftlink_engine::{Connection, Endpoint, Error, Result, SharedEndpoint};
use weftlink_transport::fork;

use super::listener::Door;
use super::{Change, Mux, StreamId};
use crate::waking::{unparker, wake};

/// How long a dropped endpoint goes on with its sends.
const LAST_SENDS: Duration = Duration::from_secs(30);
/// A blocking call polls for this long before it leaves the waiting to the thread.
const SPIN_FOR: Duration = Duration::from_micros(100);
/// While calls are being made, the thread only looks in this often, and no message wakes it.
const NAP: Duration = Duration::from_millis(1);

/// The tasks that wait for a stream.
#[derive(Default)]
pub(super) struct Waiting {
    pub(super) readers: Vec<Waker>,
    pub(super) writers: Vec<Waker>,
}

#[derive(Default)]
pub(super) struct State {
    pub(super) mux: Mux,
    /// By a stream's owner.
    pub(super) waiting: Slab<Waiting>,
    pub(super) accepted: VecDeque<(StreamId, Connection, IpAddr)>,
    pub(super) accepting: Vec<Waker>,
    /// Those who wait for the links to drain, which no event announces.
    pub(super) flushing: Vec<Waker>,
    pub(super) is_listening: bool,
    pub(super) woken: Vec<Waker>,
    /// Whether a call has been made since the thread looked in, and has not been left to it.
    is_attended: bool,
    thread: Rest,
    is_over: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Rest {
    #[default]
    Awake,
    Napping,
    Asleep,
}

impl State {
    pub(super) fn add_stream(&mut self, window: usize) -> Result<StreamId> {
        let id = self.mux.invite(self.waiting.vacant_key() as u64, window);
        let id = id.ok_or_else(|| Error::out_of_memory("open another stream"))?;
        self.waiting.insert(Waiting::default());
        Ok(id)
    }

    pub(super) fn remove_stream(&mut self, endpoint: &mut Endpoint, id: StreamId) {
        let Waiting { readers, writers } = self.waiting.remove(self.mux[id].owner as usize);
        // Dropping a waker could run the user's code.
        self.woken.extend(readers.into_iter().chain(writers));
        self.mux.remove(endpoint, id);
    }

    pub(super) fn waiting_for(&mut self, id: StreamId) -> &mut Waiting {
        &mut self.waiting[self.mux[id].owner as usize]
    }

    fn take_changes(&mut self, endpoint: &mut Endpoint) {
        while let Some((id, change)) = self.mux.next_change() {
            let flow = &self.mux[id];
            if flow.is_linked && !flow.is_reading() {
                self.mux.count_read(endpoint, id, 0);
            }
            let Waiting { readers, writers } = &mut self.waiting[self.mux[id].owner as usize];
            if change != Change::ROOM {
                self.woken.append(readers);
            }
            if change != Change::BYTES {
                self.woken.append(writers);
            }
        }
    }
}

pub(super) struct Core {
    pub(super) endpoint: SharedEndpoint,
    state: Mutex<State>,
    bell: OwnedFd,
    generation: u32,
}

impl Core {
    /// Runs `action` under the lock.
    pub(super) fn with<T>(&self, action: impl FnOnce(&mut Endpoint, &mut State) -> T) -> T {
        let mut state = self.lock();
        // SAFETY: nothing in this crate moves the endpoint.
        let mut endpoint = unsafe { self.endpoint.lock_endpoint() };
        let value = action(&mut endpoint, &mut state);
        state.take_changes(&mut endpoint);
        let woken = std::mem::take(&mut state.woken);
        drop((endpoint, state));
        wake(woken);
        value
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ring(&self, state: &mut State) {
        if std::mem::take(&mut state.thread) != Rest::Awake {
            // It fails only if it has been rung 2^64 times.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    fn serve(&self, mut door: Option<Door>) {
        loop {
            door.take_if(|_| !self.lock().is_listening);
            let soonest = door.as_mut().map(|door| door.admit(self));
            let mut handles = SmallVec::<[RawFd; 8]>::from_slice(&[self.bell.as_raw_fd()]);
            let rest = self.with(|endpoint, state| {
                state.mux.maintain(endpoint);
                state.take_changes(endpoint);
                if !state.flushing.is_empty() && state.mux.is_drained(endpoint) {
                    state.woken.append(&mut state.flushing);
                }
                let (thread, longest) = if std::mem::take(&mut state.is_attended) {
                    (Rest::Napping, Some(NAP))
                } else {
                    let armed = endpoint.prepare_to_sleep(&mut handles);
                    let is_covered = |it| it && state.flushing.is_empty();
                    let longest = armed.map(|it| state.mux.longest_sleep(is_covered(it)));
                    (Rest::Asleep, longest.unwrap_or(Some(Duration::ZERO)))
                };
                state.thread = thread;
                (!state.is_over).then_some(longest)
            });
            let Some(longest) = rest else { return };
            let longest = longest.into_iter().chain(soonest).min();
            let borrow = |&handle| {
                // SAFETY: the bell and the transports live as long as `self`.
                PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(handle) }, PollFlags::IN)
            };
            let mut polled: SmallVec<[_; 8]> = handles.iter().map(borrow).collect();
            let longest = longest.and_then(|it| Timespec::try_from(it).ok());
            // An interrupted sleep is just a short one.
            let _ = rustix::event::poll(&mut polled, longest.as_ref());
            if !polled[0].revents().is_empty() {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
            }
        }
    }
}

/// What streams and listeners keep alive. The thread holds only the core.
pub(super) struct Hub {
    pub(super) core: Arc<Core>,
    thread: Option<JoinHandle<()>>,
}

impl Hub {
    pub(super) fn share(endpoint: Endpoint) -> SharedEndpoint {
        SharedEndpoint::new(endpoint, LAST_SENDS)
    }

    pub(super) fn start(endpoint: SharedEndpoint, door: Option<Door>) -> Result<Arc<Self>> {
        let refused = |cause| weftlink_transport::Error::system("start a stream's thread", cause);
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = bell.map_err(|cause| refused(io::Error::from(cause)))?;
        let state = State { is_listening: door.is_some(), ..State::default() }.into();
        let core = Arc::new(Core { endpoint, state, bell, generation: fork::watch() });
        let served = core.clone();
        let serve = move || served.serve(door);
        let thread = weftlink_transport::thread::spawn_without_signals("weftlink-stream", serve);
        Ok(Arc::new(Self { core, thread: Some(thread.map_err(refused)?) }))
    }

    /// Runs `action` for a caller, who thereby makes the progress that the thread otherwise would.
    pub(super) fn call<T>(
        &self,
        action: impl FnOnce(&mut Endpoint, &mut State) -> T,
    ) -> io::Result<T> {
        if self.core.generation != fork::generation() {
            return Err(io::Error::other(Error::Forked));
        }
        Ok(self.core.with(|endpoint, state| {
            state.is_attended = true;
            let value = action(endpoint, state);
            // The call may have taken the wake-up that the thread sleeps for.
            if state.thread == Rest::Asleep || !state.is_attended {
                self.core.ring(state);
            }
            value
        }))
    }

    /// Tries `step` once. If it gives nothing, `list` is where the task waits.
    pub(super) fn poll<T>(
        &self,
        context: &Context<'_>,
        step: impl FnOnce(&mut Endpoint, &mut State) -> Option<io::Result<T>>,
        list: impl FnOnce(&mut State) -> &mut Vec<Waker>,
    ) -> Poll<io::Result<T>> {
        let mut waker = Some(context.waker().clone());
        let value = self.call(|endpoint, state| {
            let value = step(endpoint, state);
            if value.is_none() {
                let list = list(state);
                let is_new = |waker: &mut Waker| !list.iter().any(|old| old.will_wake(waker));
                let new = waker.take_if(is_new);
                list.extend(new);
                state.is_attended = false;
            }
            value
        })?;
        value.map_or(Poll::Pending, Poll::Ready)
    }

    /// Tries `step` until it gives a value, or the time is up.
    pub(super) fn block<T>(
        &self,
        timeout: Option<Duration>,
        mut step: impl FnMut(&mut Endpoint, &mut State) -> Option<io::Result<T>>,
        list: impl Fn(&mut State) -> &mut Vec<Waker>,
    ) -> io::Result<T> {
        thread_local! {
            static WAKER: Waker = unparker();
        }
        let mut began = None;
        loop {
            if let Some(value) = self.call(&mut step)? {
                return value;
            }
            let waited = began.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = timeout.unwrap_or(Duration::MAX).checked_sub(waited) else {
                return Err(io::ErrorKind::TimedOut.into());
            };
            if waited < SPIN_FOR / 10 {
                std::hint::spin_loop();
            } else if waited >= SPIN_FOR
                && let Ok(waker) = WAKER.try_with(Waker::clone)
            {
                match self.poll(&Context::from_waker(&waker), &mut step, &list) {
                    Poll::Ready(value) => return value,
                    Poll::Pending => std::thread::park_timeout(left),
                }
            } else {
                std::thread::yield_now();
            }
        }
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        let stopped = self.call(|_, state| (state.is_over, state.is_attended) = (true, false));
        let Some(thread) = self.thread.take() else { return };
        if stopped.is_err() {
            return std::mem::forget(thread);
        }
        // A waker that the thread runs may drop the last stream.
        if thread.thread().id() != std::thread::current().id() {
            let _ = thread.join();
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.with(|endpoint, state| state.mux.detach(endpoint));
    }
}
