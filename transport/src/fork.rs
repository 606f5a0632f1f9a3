//! Keeping a forked child out of its parent's job.
//!
//! Peers learn of a death when the kernel closes its sockets, which it does only once no process has
//! them. So a child's copies are replaced by something harmless before `fork` returns.

pub mod descriptors;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static PRIVATE: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// Held across a fork, so that the child has a whole set.
    static HELD: Cell<Option<MutexGuard<'static, BTreeSet<RawFd>>>> = const { Cell::new(None) };
}

/// A number that is different in a child that was forked after [`watch`].
#[inline(always)]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Starts to notice forks, and gives the [`generation`].
pub fn watch() -> u32 {
    static ONCE: Once = Once::new();
    // SAFETY: the C library forgets the handlers if this code is unloaded.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child));
    });
    generation()
}

fn private() -> MutexGuard<'static, BTreeSet<RawFd>> {
    PRIVATE.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before() {
    // The storage is gone only while the thread exits.
    let _ = HELD.try_with(|held| held.set(Some(private())));
}

extern "C" fn in_parent() {
    let _ = HELD.try_with(Cell::take);
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    let Ok(Some(private)) = HELD.try_with(Cell::take) else { return };
    let Some(&first) = private.first() else { return };
    // SAFETY: the child has one thread, and each of these numbers is open again afterwards, for its
    // owner to close. Closing one first makes room for the stand-in.
    unsafe {
        libc::close(first);
        let harmless = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for &descriptor in private.iter() {
            libc::dup3(harmless, descriptor, libc::O_CLOEXEC);
        }
        if harmless != first {
            libc::close(harmless);
        }
    }
}

/// A socket, or another descriptor, that a forked child does not get.
#[derive(Debug)]
pub struct Private<T: AsFd>(T);

impl<T: AsFd> Private<T> {
    /// Keeps it from the children that are forked from now on.
    pub fn new(owner: T) -> Self {
        watch();
        private().insert(owner.as_fd().as_raw_fd());
        Self(owner)
    }
}

impl<T: AsFd> Drop for Private<T> {
    fn drop(&mut self) {
        private().remove(&self.0.as_fd().as_raw_fd());
    }
}

impl<T: AsFd> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: AsFd> DerefMut for Private<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
