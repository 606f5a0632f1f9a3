//! Device memory for safe Rust. It is never a slice, because the CPU cannot touch it.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::ptr::slice_from_raw_parts_mut;

use bytemuck::Pod;
use weftlink_transport::{Error, ErrorKind, Result};

use super::Gpu;

/// Elements in a GPU's memory, which are freed with it.
#[derive(Debug)]
pub struct DeviceBuffer<T> {
    elements: Elements<T>,
}

/// Elements in a GPU's memory, borrowed for reading.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<'a, T> {
    elements: Elements<T>,
    borrow: PhantomData<&'a [T]>,
}

/// Elements in a GPU's memory, borrowed for writing.
#[derive(Debug)]
pub struct DeviceSliceMut<'a, T> {
    elements: Elements<T>,
    borrow: PhantomData<&'a mut [T]>,
}

#[derive(Clone, Copy, Debug)]
struct Elements<T> {
    gpu: Gpu,
    all: *mut [T],
}

// SAFETY: device memory belongs to no thread, and its wrappers keep the rules of borrowing.
unsafe impl<T: Send> Send for Elements<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for Elements<T> {}

impl<T: Pod> Elements<T> {
    fn at(start: *mut T, len: usize) -> Result<Self> {
        let bytes =
            slice_from_raw_parts_mut(start.cast::<u8>(), len.saturating_mul(size_of::<T>()));
        Ok(Self { gpu: Gpu::holding_all(bytes)?, all: slice_from_raw_parts_mut(start, len) })
    }

    fn part(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let (end, len) = (range.end_bound(), self.all.len());
        let end = match end {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        assert!(start <= end && end <= len, "{start}..{end} is out of range for {len} elements");
        let first = self.all.cast::<T>().wrapping_add(start);
        Self { all: slice_from_raw_parts_mut(first, end - start), ..self }
    }

    /// # Safety
    /// One of the two is these elements, and the other as long as `host_len` says.
    unsafe fn copy(self, source: *const T, target: *mut T, host_len: usize) -> Result<()> {
        let len = self.all.len();
        if host_len != len {
            let message = format!("the host has {host_len} elements, but the device has {len}");
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        // SAFETY: the caller's promise.
        unsafe { self.gpu.copy(source.cast(), target.cast(), len * size_of::<T>()) }
    }
}

macro_rules! reading {
    ($($name:ident $(<$own:lifetime>)? => $lifetime:lifetime),*) => {$(
        impl<$($own,)? T: Pod> $name<$($own,)? T> {
            /// The GPU that holds it.
            pub fn gpu(&self) -> Gpu {
                self.elements.gpu
            }

            /// The number of elements.
            pub fn len(&self) -> usize {
                self.elements.all.len()
            }

            /// Whether there are none.
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// The device pointer, for kernels.
            pub fn as_ptr(&self) -> *const T {
                self.elements.all.cast()
            }

            /// Some of the elements.
            ///
            /// # Panics
            /// If the range does not lie within them.
            pub fn slice(&self, range: impl RangeBounds<usize>) -> DeviceSlice<$lifetime, T> {
                DeviceSlice { elements: self.elements.part(range), borrow: PhantomData }
            }

            /// Copies the elements to the host.
            ///
            /// # Errors
            /// If the lengths differ, or the runtime fails.
            pub fn copy_to(&self, host: &mut [T]) -> Result<()> {
                // SAFETY: both are borrowed.
                unsafe { self.elements.copy(self.as_ptr(), host.as_mut_ptr(), host.len()) }
            }

            /// A copy of the elements on the host.
            ///
            /// # Errors
            /// If the runtime fails.
            pub fn to_vec(&self) -> Result<Vec<T>> {
                let mut host = vec![T::zeroed(); self.len()];
                self.copy_to(&mut host).map(|()| host)
            }
        }

        impl<$($own,)? 'b, T: Pod> From<&'b $name<$($own,)? T>> for DeviceSlice<'b, T> {
            fn from(all: &'b $name<$($own,)? T>) -> Self {
                all.slice(..)
            }
        }
    )*};
}

macro_rules! writing {
    ($($name:ident $(<$own:lifetime>)?),*) => {$(
        impl<$($own,)? T: Pod> $name<$($own,)? T> {
            /// The device pointer, for kernels that write.
            pub fn as_mut_ptr(&mut self) -> *mut T {
                self.elements.all.cast()
            }

            /// Some of the elements, to write.
            ///
            /// # Panics
            /// If the range does not lie within them.
            pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> DeviceSliceMut<'_, T> {
                DeviceSliceMut { elements: self.elements.part(range), borrow: PhantomData }
            }

            /// Copies elements from the host.
            ///
            /// # Errors
            /// If the lengths differ, or the runtime fails.
            pub fn copy_from(&mut self, host: &[T]) -> Result<()> {
                // SAFETY: both are borrowed.
                unsafe { self.elements.copy(host.as_ptr(), self.as_mut_ptr(), host.len()) }
            }
        }

        impl<$($own,)? 'b, T: Pod> From<&'b mut $name<$($own,)? T>> for DeviceSliceMut<'b, T> {
            fn from(all: &'b mut $name<$($own,)? T>) -> Self {
                all.slice_mut(..)
            }
        }
    )*};
}

reading!(DeviceBuffer => '_, DeviceSlice<'a> => 'a, DeviceSliceMut<'a> => '_);
writing!(DeviceBuffer, DeviceSliceMut<'a>);

impl<T: Pod> DeviceBuffer<T> {
    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    /// If the GPU has no room for them.
    pub fn zeroed(gpu: Gpu, len: usize) -> Result<Self> {
        let start = gpu.driver().allocate_zeroed(len.saturating_mul(size_of::<T>()).max(1))?;
        Ok(Self { elements: Elements { gpu, all: slice_from_raw_parts_mut(start.cast(), len) } })
    }

    /// Allocates a copy of some elements of the host.
    ///
    /// # Errors
    /// If the GPU has no room for them.
    pub fn from_slice(gpu: Gpu, host: &[T]) -> Result<Self> {
        let mut buffer = Self::zeroed(gpu, host.len())?;
        buffer.copy_from(host).map(|()| buffer)
    }
}

impl<T> Drop for DeviceBuffer<T> {
    fn drop(&mut self) {
        // SAFETY: `zeroed` allocated it, and nothing borrows it any more.
        unsafe { self.elements.gpu.driver().free(self.elements.all.cast()) };
    }
}

impl<T: Pod> DeviceSlice<'_, T> {
    /// Borrows device memory that something else has allocated.
    ///
    /// # Errors
    /// If no GPU runtime is loaded, or this is not all memory of one GPU.
    ///
    /// # Safety
    /// It stays allocated, and nothing writes it, for as long as the result is in use. Kernels
    /// that wrote it have finished.
    pub unsafe fn from_raw_parts(start: *const T, len: usize) -> Result<Self> {
        Ok(Self { elements: Elements::at(start.cast_mut(), len)?, borrow: PhantomData })
    }

    /// The same, for memory whose GPU is known.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts), and it is all memory of this GPU.
    #[doc(hidden)]
    pub unsafe fn on(gpu: Gpu, all: *const [T]) -> Self {
        Self { elements: Elements { gpu, all: all.cast_mut() }, borrow: PhantomData }
    }
}

impl<T: Pod> DeviceSliceMut<'_, T> {
    /// Borrows device memory that something else has allocated.
    ///
    /// # Errors
    /// If no GPU runtime is loaded, or this is not all memory of one GPU.
    ///
    /// # Safety
    /// It stays allocated, and nothing else uses it, for as long as the result is in use. Kernels
    /// that used it have finished.
    pub unsafe fn from_raw_parts(start: *mut T, len: usize) -> Result<Self> {
        Ok(Self { elements: Elements::at(start, len)?, borrow: PhantomData })
    }

    /// The same, for memory whose GPU is known.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts), and it is all memory of this GPU.
    #[doc(hidden)]
    pub unsafe fn on(gpu: Gpu, all: *mut [T]) -> Self {
        Self { elements: Elements { gpu, all }, borrow: PhantomData }
    }

    /// The elements before `middle`, and the rest.
    ///
    /// # Panics
    /// If there are fewer than `middle`.
    pub fn split_at(self, middle: usize) -> (Self, Self) {
        let part = |elements| Self { elements, borrow: PhantomData };
        (part(self.elements.part(..middle)), part(self.elements.part(middle..)))
    }
}
