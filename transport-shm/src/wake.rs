//! How one end of a link goes to sleep without missing a wake-up.
//!
//! The sleeper says so and then looks at the rings; its peer changes a ring and then looks for a
//! sleeper. Each needs a fence between the two steps, and on the peer's side that fence would cost
//! more than a small message does. So an end that is kept busy excuses its peer from it, and pays
//! with one heavy fence if it sleeps after all. An end that sleeps often stays on ordinary fences.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sync::{AtomicU32, asymmetric, fence};

/// The owner sleeps until a message comes.
pub(crate) const MESSAGE: u32 = 1;
/// The owner sleeps until there is room for one.
pub(crate) const ROOM: u32 = 1 << 1;
const EXCUSED: u32 = 1 << 2;

/// One end's state, in shared memory. Zero is awake, with ordinary fences.
#[derive(Default)]
#[repr(C)]
pub(crate) struct WakeState(AtomicU32);

impl WakeState {
    /// For the peer, after it has published a message or made room. It gives true once for each
    /// sleep. `light_fence` is whether the asymmetric pair works in the peer's process.
    #[inline(always)]
    pub(crate) fn needs_waking(&self, reason: u32, light_fence: bool) -> bool {
        if light_fence {
            asymmetric::light();
            if self.0.load(Relaxed) == EXCUSED {
                return false;
            }
        }
        fence(SeqCst);
        self.0.load(Relaxed) & reason != 0
            && self.0.fetch_and(!(MESSAGE | ROOM), Relaxed) & reason != 0
    }

    /// For the owner, while it is awake.
    pub(crate) fn excuse_peer(&self) {
        if asymmetric::available() {
            self.0.store(EXCUSED, Relaxed);
        }
    }

    /// For the owner. It must then [`settle`], and look at the rings once more before it sleeps.
    /// Returns whether the peer was excused.
    pub(crate) fn announce_sleep(&self, reasons: u32) -> bool {
        self.0.swap(reasons, Relaxed) & EXCUSED != 0
    }
}

/// Orders any number of announcements before what follows. After false, sleeping is not safe.
pub(crate) fn settle(any_peer_was_excused: bool) -> bool {
    fence(SeqCst);
    !any_peer_was_excused || asymmetric::heavy()
}

#[cfg(all(test, loom))]
mod tests {
    use std::sync::Arc;

    use loom::sync::Notify;

    use super::*;
    use crate::ring::tests::{try_pop, try_push};
    use crate::ring::{Consumer, Producer, Ring};

    #[derive(Default)]
    struct End {
        state: WakeState,
        /// Like the socket, it remembers a wake-up that comes before the sleep.
        bell: Notify,
    }

    impl End {
        fn wake(&self, reason: u32, light_fence: bool) {
            if self.state.needs_waking(reason, light_fence) {
                self.bell.notify();
            }
        }

        /// Never spins, so a lost wake-up is a deadlock, which loom reports.
        fn sleep_until(&self, reason: u32, mut done: impl FnMut() -> bool) {
            while !done() {
                assert!(settle(self.state.announce_sleep(reason)));
                if done() {
                    return;
                }
                self.bell.wait();
            }
        }
    }

    #[test]
    fn loom_no_wake_up_is_lost_for_a_message_or_for_room() {
        for (excused, light_fence) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut model = loom::model::Builder::new();
            model.preemption_bound.get_or_insert(3);
            model.check(move || {
                let shared = Arc::new((Ring::boxed(), End::default(), End::default()));
                let (ring, sender, receiver) = &*shared;
                if excused {
                    sender.state.excuse_peer();
                    receiver.state.excuse_peer();
                }
                let for_sender = shared.clone();
                let sending = loom::thread::spawn(move || {
                    let (ring, sender, receiver) = &*for_sender;
                    let mut producer = Producer::default();
                    for number in 0..3 {
                        sender.sleep_until(ROOM, || try_push(&mut producer, ring, number, 8));
                        receiver.wake(MESSAGE, light_fence);
                    }
                });
                let mut consumer = Consumer::default();
                for number in 0..3 {
                    receiver.sleep_until(MESSAGE, || try_pop(&mut consumer, ring, number, 8));
                    sender.wake(ROOM, light_fence);
                }
                sending.join().unwrap();
            });
        }
    }
}
