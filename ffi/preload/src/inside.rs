//! Whether a thread is running this library's code.
//!
//! While it is, the C functions that it calls are the C library's, and the program's signal handlers
//! wait. So no handler meets a lock that its own thread holds, or jumps out of a half-done call.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, compiler_fence};

use crate::own;

/// Atomics, because signal handlers use it too. Each set has bit `n - 1` for signal `n`.
struct Thread {
    is_inside: AtomicBool,
    /// The signals that have come while it was inside, and are pending again.
    deferred: AtomicU64,
    /// Those of them that the program has not blocked itself.
    to_unblock: AtomicU64,
    /// What ends its sleep.
    bell: AtomicI32,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            is_inside: AtomicBool::new(false),
            deferred: AtomicU64::new(0),
            to_unblock: AtomicU64::new(0),
            bell: AtomicI32::new(-1),
        }
    };
}

#[inline]
pub(crate) fn is_inside() -> bool {
    THREAD.with(|thread| thread.is_inside.load(Relaxed))
}

#[inline]
pub(crate) fn errno() -> c_int {
    // SAFETY: it points to this thread's variable.
    unsafe { *libc::__errno_location() }
}

#[inline]
pub(crate) fn set_errno(value: c_int) {
    // SAFETY: it points to this thread's variable.
    unsafe { *libc::__errno_location() = value };
}

fn signals_in(set: u64) -> impl Iterator<Item = c_int> {
    (1..=64).filter(move |signal| set & 1 << (signal - 1) != 0)
}

/// For a signal handler: notes a signal that it has blocked and raised again.
pub(crate) fn defer(signal: c_int, was_blocked: bool) {
    THREAD.with(|thread| {
        thread.deferred.fetch_or(1 << (signal - 1), Relaxed);
        thread.to_unblock.fetch_or(u64::from(!was_blocked) << (signal - 1), Relaxed);
        own::ring(thread.bell.load(Relaxed));
    });
}

/// Dropping it runs the handlers that have waited, and restores `errno`.
pub(crate) struct Inside {
    was_inside: bool,
    errno: c_int,
}

impl Inside {
    #[inline]
    pub(crate) fn enter() -> Self {
        let was_inside = is_inside();
        THREAD.with(|thread| thread.is_inside.store(true, Relaxed));
        compiler_fence(SeqCst);
        Self { was_inside, errno: errno() }
    }

    pub(crate) fn deferred_signals(&self) -> impl Iterator<Item = c_int> + use<> {
        signals_in(THREAD.with(|thread| thread.deferred.load(Relaxed)))
    }

    #[inline]
    pub(crate) fn is_interrupted(&self) -> bool {
        THREAD.with(|thread| thread.deferred.load(Relaxed)) != 0
    }

    /// Has a signal ring this bell, so that none slips in between a last look and a sleep.
    pub(crate) fn listen_for_signals(&self, bell: Option<RawFd>) {
        THREAD.with(|thread| thread.bell.store(bell.unwrap_or(-1), Relaxed));
        compiler_fence(SeqCst);
    }
}

#[cold]
fn run_deferred_handlers(thread: &Thread) {
    thread.deferred.store(0, Relaxed);
    // SAFETY: zeros are the empty set.
    unsafe {
        let mut set = std::mem::zeroed();
        for signal in signals_in(thread.to_unblock.swap(0, Relaxed)) {
            libc::sigaddset(&mut set, signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
    }
}

impl Drop for Inside {
    #[inline]
    fn drop(&mut self) {
        compiler_fence(SeqCst);
        THREAD.with(|thread| {
            thread.is_inside.store(self.was_inside, Relaxed);
            compiler_fence(SeqCst);
            if !self.was_inside && thread.deferred.load(Relaxed) != 0 {
                run_deferred_handlers(thread);
            }
        });
        set_errno(self.errno);
    }
}

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

unsafe extern "C-unwind" {
    /// Unwinds if the thread has been cancelled.
    pub(crate) safe fn pthread_testcancel();
}

/// Runs something of the library's own, in the middle of which the thread must not end.
pub(crate) fn uncancellable<T>(action: impl FnOnce() -> T) -> T {
    const DISABLE: c_int = 1;
    let mut before = 0;
    // SAFETY: the pointer is to a local.
    unsafe { pthread_setcancelstate(DISABLE, &mut before) };
    let value = action();
    // SAFETY: the same.
    unsafe { pthread_setcancelstate(before, &mut before) };
    value
}
