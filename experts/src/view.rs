//! Borrowed bytes that are never a slice, because they may lie in a window.

use std::marker::PhantomData;
use std::ptr::slice_from_raw_parts_mut;

use bytemuck::Pod;

/// Bytes to read.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a>(*const [u8], PhantomData<&'a [u8]>);

/// Bytes to write, which no [`Source`] overlaps.
pub(crate) struct Target<'a>(*mut [u8], PhantomData<&'a mut [u8]>);

#[inline(always)]
fn part(whole: *mut [u8], offset: usize, len: usize) -> *mut [u8] {
    assert!(offset <= whole.len() && len <= whole.len() - offset, "lengths are checked earlier");
    slice_from_raw_parts_mut(whole.cast::<u8>().wrapping_add(offset), len)
}

impl<'a> Source<'a> {
    pub(crate) fn of(bytes: &'a [u8]) -> Self {
        Self(bytes, PhantomData)
    }

    /// # Safety
    /// The bytes can be read, and nothing in this process writes them, for `'a`.
    pub(crate) unsafe fn from_raw(bytes: *const [u8]) -> Self {
        Self(bytes, PhantomData)
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub(crate) fn as_ptr(self) -> *const u8 {
        self.0.cast()
    }

    #[inline(always)]
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        Self(part(self.0.cast_mut(), offset, len), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn row(self, index: usize, width: usize) -> Self {
        self.part(index * width, width)
    }

    #[inline(always)]
    pub(crate) fn get<T: Pod>(self, index: usize) -> T {
        // SAFETY: the range is checked, and any bytes will do.
        unsafe { self.row(index, size_of::<T>()).as_ptr().cast::<T>().read_unaligned() }
    }
}

impl<'a> Target<'a> {
    pub(crate) fn of(bytes: &'a mut [u8]) -> Self {
        Self(bytes, PhantomData)
    }

    /// # Safety
    /// The bytes can be written, and nothing else in this process uses them, for `'a`.
    pub(crate) unsafe fn from_raw(bytes: *mut [u8]) -> Self {
        Self(bytes, PhantomData)
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.cast()
    }

    #[inline(always)]
    pub(crate) fn part(&mut self, offset: usize, len: usize) -> Target<'_> {
        Target(part(self.0, offset, len), PhantomData)
    }

    #[inline(always)]
    pub(crate) fn row(&mut self, index: usize, width: usize) -> Target<'_> {
        self.part(index * width, width)
    }

    #[inline(always)]
    pub(crate) fn set<T: Pod>(&mut self, index: usize, value: T) {
        // SAFETY: the range is checked.
        unsafe { self.row(index, size_of::<T>()).as_mut_ptr().cast::<T>().write_unaligned(value) }
    }

    /// Fills all of it.
    pub(crate) fn copy_from(&mut self, source: Source<'_>) {
        assert_eq!(self.len(), source.len());
        // SAFETY: they are as long as each other, and a target overlaps no source.
        unsafe { self.as_mut_ptr().copy_from_nonoverlapping(source.as_ptr(), source.len()) }
    }
}
