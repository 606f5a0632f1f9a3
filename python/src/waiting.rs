//! Waiting without the GIL, in a way that Ctrl-C ends.

use std::cell::Cell;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use weftlink::transport::thread::spawn_without_signals;
use weftlink::{Error, Result};
use weftlink_engine::interruptible;

use crate::errors::{Raises, no_thread};

/// How often a wait that sleeps looks for a signal.
pub(crate) const SIGNALS_EVERY: Duration = Duration::from_millis(50);
/// How long closing waits for other ranks, so that no exit hangs.
pub(crate) const LINGER: Duration = Duration::from_secs(5);
const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// No invariant here depends on a holder that has panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs blocking calls without the GIL. They end early once `is_given_up`, or when a signal's handler
/// raises, and that exception is then the result. `body` gets the same question, for its own waits.
pub(crate) fn blocking<T: Send>(
    python: Python<'_>,
    is_given_up: impl Fn() -> bool + Send,
    body: impl FnOnce(&dyn Fn() -> bool) -> Result<T> + Send,
) -> Raises<T> {
    python.detach(move || {
        let raised = Cell::new(None);
        let should_end = || {
            let handled = Python::try_attach(|python| python.check_signals());
            handled.and_then(Result::err).map(|error| raised.set(Some(error))).is_some()
                || is_given_up()
        };
        let result = interruptible(&should_end, || body(&should_end));
        match raised.take() {
            Some(error) => Err(error.into()),
            None => Ok(result?),
        }
    })
}

/// Waits for something that announces itself to nobody.
pub(crate) fn poll<T>(
    should_end: &dyn Fn() -> bool,
    mut look: impl FnMut() -> Option<T>,
) -> Result<T> {
    let began = Instant::now();
    let mut last_asked = began;
    loop {
        if let Some(value) = look() {
            return Ok(value);
        } else if last_asked.elapsed() >= SIGNALS_EVERY {
            if should_end() {
                return Err(Error::Cancelled("the wait".to_owned()));
            }
            last_asked = Instant::now();
        }
        std::thread::sleep((began.elapsed() / 8).clamp(SHORTEST_NAP, LONGEST_NAP));
    }
}

/// Runs a call that nothing can interrupt on a thread of its own, which Ctrl-C leaves behind.
pub(crate) fn apart<T: Send + 'static>(
    should_end: &dyn Fn() -> bool,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    spawn_without_signals("weftlink-call", move || drop(sender.send(call()))).map_err(no_thread)?;
    receive(should_end, &receiver)?
}

pub(crate) fn receive<T>(should_end: &dyn Fn() -> bool, from: &mpsc::Receiver<T>) -> Result<T> {
    loop {
        match from.recv_timeout(SIGNALS_EVERY) {
            Ok(value) => return Ok(value),
            Err(RecvTimeoutError::Timeout) if !should_end() => {}
            Err(_) => return Err(Error::Cancelled("the wait".to_owned())),
        }
    }
}

/// Drops what may be the last handle to an endpoint, which then delivers what has been sent.
pub(crate) fn drop_soon<T>(handle: T) {
    let began = Instant::now();
    interruptible(&|| began.elapsed() >= LINGER, || drop(handle));
}
