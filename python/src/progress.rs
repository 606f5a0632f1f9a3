//! A job's unfinished operations, and the thread that moves them while Python computes.
//!
//! Whoever takes an operation out of the book has its ticket, and must end it. That is a thread that
//! waits for it, or else this module's, which never takes the GIL. It stands aside while any other
//! thread is in a call, since two on one endpoint only slow each other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use pyo3::{Py, PyAny};
use weftlink::transport::fork;
use weftlink::transport::thread::spawn_without_signals;
use weftlink::{Error, Result, Status};
use weftlink_engine::{Channel, Outcome, SharedEndpoint, Ticket};

use crate::errors::no_thread;
use crate::waiting::{LINGER, drop_soon, lock, poll};

/// The thread leaves a new operation alone for this long, as most are waited for at once.
const NAP: Duration = Duration::from_micros(500);
const LONGEST_ROUND: Duration = Duration::from_secs(1);
/// The end of a timeout, or its second half, is spent in a wait that asks who is at fault.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// What the handle to an operation shares with whoever ends it.
#[derive(Default)]
pub(crate) struct Operation {
    id: u64,
    pub(crate) result: OnceLock<Result<Status>>,
    /// For a thread that is waiting for it.
    pub(crate) is_cancelled: AtomicBool,
    callback: Mutex<Option<Py<PyAny>>>,
}

/// Dropping one takes the endpoint's lock, so that is never done under the book's.
pub(crate) struct Running {
    operation: Arc<Operation>,
    ticket: Ticket,
    channel: Channel,
    /// Tells its communicator from the others.
    group: usize,
    is_receive: bool,
    /// When its last wait begins, if it has a callback, and so may never be waited for.
    due: Option<Instant>,
    /// Keeps the buffers alive.
    _owner: Py<PyAny>,
}

impl Running {
    fn last_wait(&self) -> Duration {
        LAST_WAIT.min(self.channel.endpoint().timeout() / 2)
    }
}

/// Another thread is in a call for as long as this lives.
pub(crate) struct Visit<'a>(&'a AtomicUsize);

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Progress {
    generation: u32,
    book: Mutex<BTreeMap<u64, Running>>,
    next_id: AtomicU64,
    visitors: AtomicUsize,
    thread: OnceLock<Thread>,
    is_parked: AtomicBool,
    has_new_deadline: AtomicBool,
    is_stopping: AtomicBool,
    /// Those of operations that have ended, for a Python thread to call.
    callbacks: Mutex<VecDeque<Py<PyAny>>>,
    has_callbacks: Condvar,
}

impl Progress {
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.generation == fork::generation() { Ok(()) } else { Err(Error::Forked) }
    }

    pub(crate) fn visit(&self) -> Visit<'_> {
        self.visitors.fetch_add(1, Relaxed);
        Visit(&self.visitors)
    }

    pub(crate) fn adopt(
        &self,
        (channel, group): (&Channel, usize),
        (ticket, is_receive): (Ticket, bool),
        owner: Py<PyAny>,
    ) -> Arc<Operation> {
        let id = self.next_id.fetch_add(1, Relaxed);
        let operation = Arc::new(Operation { id, ..Operation::default() });
        let running = Running {
            operation: operation.clone(),
            ticket,
            channel: channel.clone(),
            group,
            is_receive,
            due: None,
            _owner: owner,
        };
        if ticket == Ticket::DONE {
            self.end(running, Ok(Outcome::default()));
            return operation;
        }
        lock(&self.book).insert(id, running);
        if self.is_parked.swap(false, SeqCst) {
            self.wake();
        }
        operation
    }

    fn wake(&self) {
        self.thread.get().map(Thread::unpark);
    }

    fn claim(&self, operation: &Operation) -> Option<Running> {
        lock(&self.book).remove(&operation.id)
    }

    fn claim_all(&self, mut is_meant: impl FnMut(&Running) -> bool) -> Vec<Running> {
        lock(&self.book).extract_if(.., |_, running| is_meant(running)).map(|it| it.1).collect()
    }

    fn end(&self, running: Running, outcome: Result<Outcome>) {
        let Running { operation, channel, .. } = &running;
        operation.result.get_or_init(|| outcome.map(|outcome| channel.status(outcome)));
        let callback = lock(&operation.callback).take();
        callback.into_iter().for_each(|callback| self.hand_over(callback));
    }

    fn hand_over(&self, callback: Py<PyAny>) {
        lock(&self.callbacks).push_back(callback);
        self.has_callbacks.notify_one();
    }

    /// Has the callback handed over once the operation has ended, which it now does by its timeout.
    /// Gives back any that it replaces.
    pub(crate) fn watch(&self, operation: &Operation, callback: Py<PyAny>) -> Option<Py<PyAny>> {
        let mut place = lock(&operation.callback);
        if operation.result.get().is_some() {
            self.hand_over(callback);
            return None;
        }
        let replaced = place.replace(callback);
        drop(place);
        if let Some(running) = lock(&self.book).get_mut(&operation.id) {
            let patience = running.channel.endpoint().timeout() - running.last_wait();
            running.due.get_or_insert(Instant::now() + patience);
        }
        self.has_new_deadline.store(true, Relaxed);
        self.wake();
        replaced
    }

    /// Blocks for a callback. There is none once the job has ended.
    pub(crate) fn next_callback(&self) -> Option<Py<PyAny>> {
        let is_idle = |it: &mut VecDeque<_>| it.is_empty() && !self.is_stopping.load(Relaxed);
        let waited = self.has_callbacks.wait_while(lock(&self.callbacks), is_idle);
        waited.unwrap_or_else(PoisonError::into_inner).pop_front()
    }

    /// Ends an operation, by the timeout of its communicator unless there is another.
    pub(crate) fn wait(
        &self,
        operation: &Operation,
        timeout: Option<Duration>,
        should_end: &dyn Fn() -> bool,
    ) -> Result<Status> {
        let Some(running) = self.claim(operation) else {
            let began = Instant::now();
            let late = |after| Error::timeout(after, "another thread's wait".to_owned(), &[]);
            let late = || timeout.filter(|&it| began.elapsed() > it).map(late).map(Err);
            return poll(should_end, || operation.result.get().cloned().or_else(late))?;
        };
        let (_visit, endpoint) = (self.visit(), running.channel.endpoint());
        let outcome =
            endpoint.with_timeout(timeout.unwrap_or(endpoint.timeout())).wait(running.ticket);
        self.end(running, outcome);
        operation.result.wait().clone()
    }

    pub(crate) fn cancel(&self, operation: &Operation) {
        operation.is_cancelled.store(true, Relaxed);
        self.cancel_claimed(Vec::from_iter(self.claim(operation)));
    }

    fn cancel_claimed(&self, claimed: Vec<Running>) {
        let Some(first) = claimed.first() else { return };
        let (_visit, endpoint) = (self.visit(), first.channel.endpoint().clone());
        let outcomes = Vec::from_iter(claimed.iter().map(|it| endpoint.test(it.ticket)));
        let unfinished = claimed.iter().zip(&outcomes).filter(|(_, outcome)| outcome.is_none());
        // As after a timeout, a transfer that has stalled gets little time to stop.
        let urgent = Error::timeout(Duration::ZERO, String::new(), &[]);
        endpoint.cancel_after(&Vec::from_iter(unfinished.map(|it| it.0.ticket)), Some(&urgent));
        for (running, outcome) in claimed.into_iter().zip(outcomes) {
            self.end(running, outcome.unwrap_or(Err(Error::Cancelled("the call".to_owned()))));
        }
    }

    /// Ends a communicator's operations. Other ranks may need those that send, which get some time.
    pub(crate) fn end_group(&self, group: usize, should_end: &dyn Fn() -> bool) {
        let began = Instant::now();
        let is_needed = |running: &Running| running.group == group && !running.is_receive;
        let is_over = || !lock(&self.book).values().any(is_needed) || began.elapsed() >= LINGER;
        // An interruption only makes it sooner.
        let _ = poll(should_end, || is_over().then_some(()));
        self.cancel_claimed(self.claim_all(|running| running.group == group));
    }

    fn run(&self, endpoint: &SharedEndpoint) {
        while !self.is_stopping.load(SeqCst) {
            self.is_parked.store(true, SeqCst);
            if lock(&self.book).is_empty() {
                std::thread::park();
                continue;
            }
            self.is_parked.store(false, SeqCst);
            if !self.has_new_deadline.swap(false, Relaxed) {
                std::thread::park_timeout(NAP);
            }
            while self.make_progress(endpoint) {
                self.time_out();
            }
            self.time_out();
        }
    }

    /// Returns whether to go on at once.
    fn make_progress(&self, endpoint: &SharedEndpoint) -> bool {
        self.has_new_deadline.store(false, Relaxed);
        let next_due = lock(&self.book).values().filter_map(|running| running.due).min();
        let time_left = next_due.map(|due| due.saturating_duration_since(Instant::now()));
        let round = time_left.unwrap_or(LONGEST_ROUND).min(LONGEST_ROUND);
        let (mut ended, mut outcomes) = (Vec::new(), Vec::new());
        let goes_on = endpoint.with_timeout(round).wait_in_background(|take| {
            ended = self.claim_all(|it| take(it.ticket).map(|it| outcomes.push(it)).is_some());
            let is_needed = self.visitors.load(Relaxed) == 0
                && !self.is_stopping.load(Relaxed)
                && !lock(&self.book).is_empty();
            (!is_needed || !ended.is_empty() || self.has_new_deadline.load(Relaxed))
                .then_some(is_needed)
        });
        for (running, outcome) in ended.into_iter().zip(outcomes) {
            self.end(running, outcome.map_err(|error| endpoint.failed(error)));
        }
        goes_on.unwrap_or(true)
    }

    fn time_out(&self) {
        let now = Instant::now();
        for running in self.claim_all(|running| running.due.is_some_and(|due| due <= now)) {
            let (endpoint, last_wait) = (running.channel.endpoint(), running.last_wait());
            let time_left = last_wait.saturating_sub(now.elapsed());
            let mut outcome = endpoint.with_timeout(time_left).wait(running.ticket);
            if let Err(Error::Timeout { after, .. }) = &mut outcome {
                *after = endpoint.timeout();
            }
            self.end(running, outcome);
        }
    }
}

/// What the communicators of a job have in common. It outlives them, so it closes the endpoint.
pub(crate) struct Job {
    pub(crate) progress: Arc<Progress>,
    endpoint: Option<SharedEndpoint>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Job {
    pub(crate) fn new(endpoint: &SharedEndpoint) -> Self {
        let progress = Arc::new(Progress { generation: fork::watch(), ..Progress::default() });
        Self { progress, endpoint: Some(endpoint.clone()), thread: Mutex::default() }
    }

    /// A program whose calls all block never has the thread.
    pub(crate) fn start_thread(&self) -> Result<()> {
        let mut thread = lock(&self.thread);
        if let (None, Some(endpoint)) = (&*thread, &self.endpoint) {
            let (progress, endpoint) = (self.progress.clone(), endpoint.clone());
            let started = spawn_without_signals("weftlink-async", move || progress.run(&endpoint));
            let started = thread.insert(started.map_err(no_thread)?);
            self.progress.thread.get_or_init(|| started.thread().clone());
        }
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let thread = self.thread.get_mut().unwrap_or_else(PoisonError::into_inner).take();
        let progress = &self.progress;
        if progress.check_process().is_err() {
            // A forked child does not have the thread, which may have held any of the locks.
            return std::mem::forget((thread, progress.clone()));
        }
        progress.cancel_claimed(progress.claim_all(|_| true));
        progress.is_stopping.store(true, SeqCst);
        progress.wake();
        drop(thread.map(JoinHandle::join));
        drop(lock(&progress.callbacks));
        progress.has_callbacks.notify_all();
        drop_soon(self.endpoint.take());
    }
}
