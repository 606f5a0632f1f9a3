//! The endpoint's lock is not fair, so a thread that polls without end makes way for those that ask.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Default)]
pub(crate) struct Turns {
    asked: AtomicU64,
    over: AtomicU64,
}

impl Turns {
    /// Runs something that takes the lock.
    pub(crate) fn take<T>(&self, action: impl FnOnce() -> T) -> T {
        struct Turn<'a>(&'a AtomicU64);
        impl Drop for Turn<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Relaxed);
            }
        }
        self.asked.fetch_add(1, Relaxed);
        let _turn = Turn(&self.over);
        action()
    }

    /// Whether the thread that polls should stop, and [make way](Self::make_way).
    #[inline(always)]
    pub(crate) fn is_wanted(&self) -> bool {
        self.asked.load(Relaxed) != self.over.load(Relaxed)
    }

    /// Waits until each turn that has been asked for so far is over.
    #[inline(always)]
    pub(crate) fn make_way(&self) {
        let asked = self.asked.load(Relaxed);
        while self.over.load(Relaxed) < asked {
            std::thread::yield_now();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_that_panics_is_over() {
        let turns = Turns::default();
        assert!(turns.take(|| turns.is_wanted()));
        assert!(std::panic::catch_unwind(|| turns.take(|| panic!("on purpose"))).is_err());
        assert!(!turns.is_wanted());
    }
}
