//! What each descriptor is to this library. A look-up takes no lock; a change needs the world's.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64};

use slotmap::{Key as _, KeyData};

slotmap::new_key_type! {
    pub(crate) struct SocketKey;
    pub(crate) struct SetKey;
}

/// The kernel's usual limit. Pages that are never touched take no memory.
const DESCRIPTORS: usize = 1 << 20;
/// In a key's index, which is far smaller.
const IS_SET: u64 = 1 << 31;
/// No key has version 0.
const OWN: u64 = 1;

static TABLE: [AtomicU64; DESCRIPTORS] = [const { AtomicU64::new(0) }; _];
static HIGHEST: AtomicI32 = AtomicI32::new(-1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Entry {
    Socket(SocketKey),
    /// An epoll set.
    Set(SetKey),
    /// One that the endpoint sleeps on.
    Own,
}

#[inline]
pub(crate) fn get(fd: RawFd) -> Option<Entry> {
    match TABLE.get(fd as usize)?.load(Acquire) {
        0 => None,
        OWN => Some(Entry::Own),
        bits if bits & IS_SET == 0 => Some(Entry::Socket(KeyData::from_ffi(bits).into())),
        bits => Some(Entry::Set(KeyData::from_ffi(bits ^ IS_SET).into())),
    }
}

#[inline]
pub(crate) fn socket(fd: RawFd) -> Option<SocketKey> {
    if let Entry::Socket(key) = get(fd)? { Some(key) } else { None }
}

#[inline]
pub(crate) fn epoll_set(fd: RawFd) -> Option<SetKey> {
    if let Entry::Set(key) = get(fd)? { Some(key) } else { None }
}

pub(crate) fn has_place_for(fd: RawFd) -> bool {
    (fd as usize) < DESCRIPTORS
}

pub(crate) fn put(fd: RawFd, entry: Option<Entry>) {
    let bits = match entry {
        None => 0,
        Some(Entry::Own) => OWN,
        Some(Entry::Socket(key)) => key.data().as_ffi(),
        Some(Entry::Set(key)) => key.data().as_ffi() | IS_SET,
    };
    if let Some(slot) = TABLE.get(fd as usize) {
        HIGHEST.store(HIGHEST.load(Relaxed).max(fd), Relaxed);
        slot.store(bits, Release);
    }
}

/// No descriptor from this one up has an entry.
pub(crate) fn limit() -> usize {
    (HIGHEST.load(Relaxed) + 1) as usize
}

/// The descriptors in a range that have an entry.
pub(crate) fn within(range: RangeInclusive<RawFd>) -> impl Iterator<Item = (RawFd, Entry)> {
    let last = HIGHEST.load(Relaxed).min(*range.end());
    (*range.start()..=last).filter_map(|fd| Some((fd, get(fd)?)))
}

pub(crate) fn all() -> impl Iterator<Item = (RawFd, Entry)> {
    within(0..=RawFd::MAX)
}
