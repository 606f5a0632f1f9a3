use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use weftlink_transport::Result;

use crate::Allocation;

/// A slice in memory that the other ranks of this host can map.
///
/// A large message to or from it is copied only once. Each buffer takes whole pages and
/// a few system calls, so allocate it once and keep it.
pub struct SharedBuffer<T> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> SharedBuffer<T> {
    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    /// If that is more than the host has, or the system refuses.
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= 4096, "an element is aligned to at most a page") };
        let allocation = Allocation::new(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { allocation, len, element: PhantomData })
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the allocation is aligned and holds `len` elements, for which any bytes will do.
        // Peers are never given the right to write it through their mappings.
        unsafe { std::slice::from_raw_parts(self.allocation.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.allocation.as_ptr().cast(), self.len) }
    }
}

impl<T> std::fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}
