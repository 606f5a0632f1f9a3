//! A mutex that costs no locked instruction while one thread uses it.
//!
//! A locked instruction waits for the stores before it, and ours have to reach another core, so an
//! ordinary mutex would cost more than a small message does. This lock is *biased* to a thread that
//! keeps taking it: that thread raises a flag and checks that it is still the owner, with only a
//! light fence in between. Any other thread takes a real mutex, ends the bias, issues the heavy
//! fence, and waits for the flag to fall. Each time that happens, the bias is harder to earn.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use self::primitives::{AtomicBool, AtomicUsize, Mutex, MutexGuard, fence, thread_id, yield_now};

/// How many different threads can ever own the bias. Each has a flag of its own, because a former
/// owner may still raise and lower its flag at any later time.
const SEATS: usize = if cfg!(loom) { 2 } else { 8 };
/// As the owner, it says that the users take turns by themselves. No thread has that id.
const UNSHARED: usize = usize::MAX;
const FIRST_STREAK: u64 = if cfg!(loom) { 1 } else { 16 };

pub(super) struct BiasedLock {
    /// The owner's thread id times `SEATS`, plus its seat; or 0.
    owner: AtomicUsize,
    inside: [AtomicBool; SEATS],
    contended: Mutex<Contention>,
}

pub(super) struct Contention {
    seated: [usize; SEATS],
    last_thread: usize,
    streak: u64,
    streak_needed: u64,
}

pub(super) enum Held<'a> {
    Biased(&'a AtomicBool),
    Contended { _guard: MutexGuard<'a, Contention> },
}

impl BiasedLock {
    pub(super) fn new() -> Self {
        let streak_needed = if fence::available() { FIRST_STREAK } else { u64::MAX };
        Self {
            owner: AtomicUsize::new(0),
            inside: std::array::from_fn(|_| AtomicBool::new(false)),
            contended: Mutex::new(Contention {
                seated: [0; SEATS],
                last_thread: 0,
                streak: 0,
                streak_needed,
            }),
        }
    }

    #[inline(always)]
    pub(super) fn acquire(&self) -> Held<'_> {
        let owner = self.owner.load(Relaxed);
        if owner == UNSHARED {
            return Held::Biased(&self.inside[0]);
        }
        let thread = thread_id();
        if owner / SEATS == thread {
            let inside = &self.inside[owner % SEATS];
            assert!(!inside.load(Relaxed), "an endpoint was locked twice by one thread");
            inside.store(true, Relaxed);
            fence::light();
            if self.owner.load(Relaxed) == owner {
                return Held::Biased(inside);
            }
            inside.store(false, Release);
        }
        self.contend(thread)
    }

    /// From now on, [`acquire`](Self::acquire) excludes nobody. `visit` must not be called.
    pub(super) fn stop_excluding(&self) {
        self.owner.store(UNSHARED, Relaxed);
    }

    pub(super) fn excludes(&self) -> bool {
        self.owner.load(Relaxed) != UNSHARED
    }

    /// Takes the lock for a thread that comes only while the others are away. The bias is no harder
    /// to earn afterwards.
    pub(super) fn visit(&self) -> Held<'_> {
        let mut state = self.exclude_others(1);
        state.streak = 0;
        Held::Contended { _guard: state }
    }

    /// If that ends a bias, the next one takes `penalty` times as long to earn.
    fn exclude_others(&self, penalty: u64) -> MutexGuard<'_, Contention> {
        let mut state = self.contended.lock().unwrap_or_else(PoisonError::into_inner);
        let owner = self.owner.load(Relaxed);
        if owner != 0 {
            self.owner.store(0, Relaxed);
            if !fence::heavy() {
                // The call worked when the lock was made, so a filter has been installed since.
                // Any store reaches the other cores in far less time than this.
                std::thread::sleep(std::time::Duration::from_millis(10));
                state.streak_needed = u64::MAX;
            }
            while self.inside[owner % SEATS].load(Acquire) {
                yield_now();
            }
            state.streak_needed = state.streak_needed.saturating_mul(penalty);
        }
        state
    }

    #[cold]
    fn contend(&self, thread: usize) -> Held<'_> {
        let mut state = self.exclude_others(if cfg!(loom) { 1 } else { 4 });
        state.streak = if state.last_thread == thread { state.streak + 1 } else { 1 };
        state.last_thread = thread;
        if state.streak >= state.streak_needed
            && let Some(seat) =
                state.seated.iter().position(|&seated| seated == thread || seated == 0)
        {
            state.seated[seat] = thread;
            self.inside[seat].store(true, Relaxed);
            self.owner.store(thread * SEATS + seat, Relaxed);
            return Held::Biased(&self.inside[seat]);
        }
        Held::Contended { _guard: state }
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Self::Biased(inside) = self {
            inside.store(false, Release);
        }
    }
}

#[cfg(not(loom))]
mod primitives {
    use std::cell::Cell;
    pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize};
    pub(super) use std::sync::{Mutex, MutexGuard};
    pub(super) use std::thread::yield_now;

    pub(super) use weftlink_transport::fence;

    /// Above zero, and never the same for two threads.
    #[inline(always)]
    pub(super) fn thread_id() -> usize {
        static LAST: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static ID: Cell<usize> = const { Cell::new(0) });
        ID.with(|id| {
            if id.get() == 0 {
                id.set(LAST.fetch_add(1, super::Relaxed) + 1);
            }
            id.get()
        })
    }
}

#[cfg(loom)]
mod primitives {
    pub(super) use loom::sync::atomic::{AtomicBool, AtomicUsize};
    pub(super) use loom::sync::{Mutex, MutexGuard};
    pub(super) use loom::thread::yield_now;

    pub(super) use weftlink_transport::fence;

    pub(super) fn thread_id() -> usize {
        static LAST: std::sync::atomic::AtomicUsize = std::sync::atomic::AtomicUsize::new(0);
        loom::thread_local!(static ID: usize = LAST.fetch_add(1, super::Relaxed) + 1);
        ID.with(|id| *id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(not(loom))]
    #[test]
    fn more_threads_than_seats_lose_no_update() {
        let (lock, count) = (BiasedLock::new(), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for _ in 0..SEATS + 3 {
                scope.spawn(|| {
                    for _ in 0..100_000 {
                        let _held = lock.acquire();
                        count.store(count.load(Relaxed) + 1, Relaxed);
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), (SEATS + 3) * 100_000);
    }

    #[cfg(not(loom))]
    #[test]
    fn a_thread_alone_earns_the_bias_again_after_a_visit() {
        let lock = BiasedLock::new();
        let is_biased_after =
            |count| (0..count).map(|_| matches!(lock.acquire(), Held::Biased(_))).last();
        assert_eq!(is_biased_after(FIRST_STREAK + 1), Some(fence::available()));
        std::thread::scope(|scope| scope.spawn(|| drop(lock.acquire())).join().unwrap());
        assert_eq!(is_biased_after(1), Some(false));
        assert_eq!(is_biased_after(4 * FIRST_STREAK), Some(fence::available()));
        drop(lock.visit());
        assert_eq!(is_biased_after(1), Some(false));
        assert_eq!(is_biased_after(4 * FIRST_STREAK), Some(fence::available()));
    }

    #[cfg(loom)]
    #[test]
    fn loom_the_bias_passes_between_threads_without_a_race() {
        let mut model = loom::model::Builder::new();
        model.preemption_bound.get_or_insert(3);
        model.check(|| {
            let shared = std::rc::Rc::new((BiasedLock::new(), loom::cell::Cell::new(0)));
            let work = move |shared: &(BiasedLock, loom::cell::Cell<u32>)| {
                for _ in 0..3 {
                    let _held = shared.0.acquire();
                    shared.1.set(shared.1.get() + 1);
                }
            };
            let for_other = shared.clone();
            let other = loom::thread::spawn(move || work(&for_other));
            work(&shared);
            other.join().unwrap();
            assert_eq!(shared.1.get(), 6);
        });
    }
}
