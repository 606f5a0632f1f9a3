//! The atomics and cells of the rings, or loom's models of them.

use std::cell::UnsafeCell;

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
#[cfg(not(loom))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

pub(crate) use weftlink_transport::fence as asymmetric;
use weftlink_transport::{Header, copy};

/// Keeps a value off the cache lines of its neighbours, which some CPUs fetch in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

/// Bytes that two processes use in turn.
#[repr(C)]
pub(crate) struct Bytes<const N: usize> {
    bytes: UnsafeCell<[u8; N]>,
    /// One for each 64 bytes, through which loom sees every access.
    #[cfg(loom)]
    witnesses: Vec<loom::cell::UnsafeCell<()>>,
}

// SAFETY: the accessors are unsafe, and their callers take turns.
unsafe impl<const N: usize> Sync for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    /// # Safety
    /// The range lies within `N`, and nobody else is using it.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, offset: usize, source: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe { copy::bytes(source.as_ptr(), self.place(offset, source.len()), source.len()) };
    }

    /// The start of a range that the caller is about to write.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub(crate) unsafe fn place(&self, offset: usize, len: usize) -> *mut u8 {
        debug_assert!(offset + len <= N);
        #[cfg(loom)]
        self.witnesses(offset, len).iter().for_each(|cell| cell.with_mut(|_| ()));
        // SAFETY: the caller's promise.
        unsafe { self.bytes.get().cast::<u8>().add(offset) }
    }

    /// # Safety
    /// A header fits in `N`, and nobody else is using its place at the start.
    #[inline(always)]
    pub(crate) unsafe fn write_header(&self, header: &Header) {
        #[cfg(loom)]
        self.witnesses(0, header.len()).iter().for_each(|cell| cell.with_mut(|_| ()));
        // SAFETY: the caller's promise.
        copy::set_header_words(
            unsafe { &mut *self.bytes.get().cast() },
            copy::header_words(header),
        );
    }

    /// # Safety
    /// The range lies within `N`, and nobody writes it while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn read(&self, offset: usize, len: usize) -> &[u8] {
        debug_assert!(offset + len <= N);
        #[cfg(loom)]
        self.witnesses(offset, len).iter().for_each(|cell| cell.with(|_| ()));
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.bytes.get().cast::<u8>().add(offset), len) }
    }

    #[cfg(loom)]
    fn witnesses(&self, offset: usize, len: usize) -> &[loom::cell::UnsafeCell<()>] {
        &self.witnesses[offset / 64..(offset + len).div_ceil(64)]
    }
}

#[cfg(test)]
impl<const N: usize> Default for Bytes<N> {
    fn default() -> Self {
        Self {
            bytes: UnsafeCell::new([0; N]),
            #[cfg(loom)]
            witnesses: (0..N.div_ceil(64)).map(|_| loom::cell::UnsafeCell::new(())).collect(),
        }
    }
}
