//! Ending a thread's long waits early, for a host language whose signals are only ever noted.

use std::cell::Cell;
use std::time::Duration;

/// How often a wait asks whether to end.
pub(super) const ASKED_EVERY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
enum Watch {
    None,
    Asking(*const dyn Fn() -> bool),
    Interrupted,
}

thread_local!(static WATCH: Cell<Watch> = const { Cell::new(Watch::None) });

/// Runs `body`, whose blocking calls ask `should_end` about every 50 ms, outside the lock. Once it
/// has said yes, they end as at a timeout, but with [`Cancelled`](crate::Error::Cancelled).
pub fn interruptible<T>(should_end: &dyn Fn() -> bool, body: impl FnOnce() -> T) -> T {
    struct Restore(Watch);
    impl Drop for Restore {
        fn drop(&mut self) {
            WATCH.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is taken away on every exit.
    let should_end = unsafe {
        std::mem::transmute::<&dyn Fn() -> bool, *const (dyn Fn() -> bool + 'static)>(should_end)
    };
    let _restore = Restore(WATCH.replace(Watch::Asking(should_end)));
    body()
}

pub(super) fn is_possible() -> bool {
    !matches!(WATCH.get(), Watch::None)
}

pub(super) fn has_happened() -> bool {
    matches!(WATCH.get(), Watch::Interrupted)
}

/// It runs the user's code, so the lock must not be held.
pub(super) fn ask() -> bool {
    // SAFETY: `interruptible` still borrows it, further up this thread's stack.
    if matches!(WATCH.get(), Watch::Asking(should_end) if unsafe { (*should_end)() }) {
        WATCH.set(Watch::Interrupted);
    }
    has_happened()
}
