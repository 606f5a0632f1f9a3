//! Wakers, which are the user's code.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::task::{Wake, Waker};
use std::thread::Thread;

/// One that panics stops neither the others nor the caller, who may have buffers in flight.
pub(crate) fn wake(wakers: Vec<Waker>) {
    for waker in wakers {
        catch_unwind(AssertUnwindSafe(|| waker.wake())).unwrap_or_else(std::mem::forget);
    }
}

/// A waker that unparks this thread.
pub(crate) fn unparker() -> Waker {
    struct Unparker(Thread);
    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    Arc::new(Unparker(std::thread::current())).into()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn a_waker_that_panics_does_not_keep_the_next_asleep() {
        struct Faulty(AtomicUsize);
        impl Wake for Faulty {
            fn wake(self: Arc<Self>) {
                self.0.fetch_add(1, Relaxed);
                panic!("on purpose");
            }
        }
        let faulty = Arc::new(Faulty(0.into()));
        wake(vec![faulty.clone().into(); 2]);
        assert_eq!(faulty.0.load(Relaxed), 2);
    }
}
