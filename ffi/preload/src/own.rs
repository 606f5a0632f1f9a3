//! The library's own descriptors, of which the program knows nothing.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::event::{EventfdFlags, epoll};
use rustix::io::Result;
use rustix::process::{Resource, getrlimit};
use weftlink_transport::fork::{Private, descriptors};

use crate::kernel::borrow;
use crate::table::{self, Entry};

/// Programs choose low numbers for `dup2`, and some count on getting the lowest that is free.
const OUT_OF_THE_WAY: u64 = 512;

pub(crate) type Own = Private<OwnedFd>;

static SOME_EXIST: AtomicBool = AtomicBool::new(false);

#[inline]
pub(crate) fn may_exist() -> bool {
    SOME_EXIST.load(Relaxed)
}

pub(crate) fn duplicate(fd: impl AsFd) -> Result<Own> {
    SOME_EXIST.store(true, Relaxed);
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let lowest = OUT_OF_THE_WAY.min(limit / 2) as RawFd;
    rustix::io::fcntl_dupfd_cloexec(fd, lowest).map(Private::new)
}

pub(crate) fn bell() -> Result<Own> {
    duplicate(rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}

pub(crate) fn epoll_set() -> Result<Own> {
    duplicate(epoll::create(epoll::CreateFlags::CLOEXEC)?)
}

/// It fails only for a bell that rings already.
pub(crate) fn ring(bell: RawFd) {
    if bell >= 0 {
        let _ = rustix::io::write(borrow(bell), &1u64.to_ne_bytes());
    }
}

pub(crate) fn silence(bell: &Own) {
    let _ = rustix::io::read(bell, &mut [0; 8]);
}

pub(crate) fn is_own(fd: RawFd) -> bool {
    table::get(fd) == Some(Entry::Own) || descriptors::is_private(fd)
}

/// In order.
pub(crate) fn all() -> Vec<RawFd> {
    let mut all = descriptors::all();
    all.extend(table::all().filter(|&(_, entry)| entry == Entry::Own).map(|(fd, _)| fd));
    all.sort_unstable();
    all.dedup();
    all
}

/// For a forked child.
///
/// # Safety
/// Their owners are never used or dropped again.
pub(crate) unsafe fn close_all() {
    for (fd, _) in table::all().filter(|&(_, entry)| entry == Entry::Own) {
        table::put(fd, None);
        if !descriptors::is_private(fd) {
            // SAFETY: the caller's promise.
            unsafe { rustix::io::close(fd) };
        }
    }
    // SAFETY: the same.
    unsafe { descriptors::close_all() };
}
