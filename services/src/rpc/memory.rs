//! The buffers that a call lends, and that a handler pulls into and pushes from.

use std::ptr::slice_from_raw_parts_mut;
use std::sync::Arc;

use bytemuck::Pod;
use weftlink_engine::RawBuffer;
use weftlink_memory::SharedBuffer;
use weftlink_memory::device::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Gpu};

/// Some bytes, of the host or of a GPU.
///
/// It is neither [`Readable`] nor [`Writable`]: generic code can get one, and keep it for ever.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    gpu: Option<Gpu>,
    bytes: *mut [u8],
}

// SAFETY: it only says where the bytes are. Whoever made it vouches for their use.
unsafe impl Send for Span {}

impl Span {
    pub(super) const EMPTY: Self =
        Self { gpu: None, bytes: slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0) };

    fn of<T>(gpu: Option<Gpu>, start: *const T, len: usize) -> Self {
        Self { gpu, bytes: slice_from_raw_parts_mut(start.cast_mut().cast(), len * size_of::<T>()) }
    }

    pub(super) fn len(self) -> usize {
        self.bytes.len()
    }

    pub(super) fn whole(self) -> RawBuffer {
        RawBuffer::on(self.gpu, self.bytes)
    }

    /// `None` unless it lies within.
    pub(super) fn part(self, offset: u64, len: u64) -> Option<RawBuffer> {
        offset.checked_add(len).filter(|&end| end <= self.len() as u64)?;
        let start = self.bytes.cast::<u8>().wrapping_add(offset as usize);
        Some(Self::of(self.gpu, start, len as usize).whole())
    }
}

/// Memory that C lends.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Foreign(Span);

impl Foreign {
    /// # Safety
    /// The bytes stay valid, and otherwise unused, for as long as a call or a transfer has it.
    pub unsafe fn detect(bytes: *mut [u8]) -> weftlink_transport::Result<Self> {
        let gpu = if bytes.is_empty() { None } else { Gpu::holding(bytes.cast())? };
        Ok(Self(Span { gpu, bytes }))
    }
}

pub(super) mod sealed {
    use super::Span;

    /// The bytes stay where they are when their owner is moved.
    pub trait Readable {
        fn span(&self) -> Span;
    }

    pub trait Writable {
        fn span_mut(&mut self) -> Span;
    }
}

/// Plain data that can be sent by reference: a slice, a [`Vec`], a [`SharedBuffer`], device memory,
/// an [`Arc`] of one of them, or `()` for none.
pub trait Readable: sealed::Readable {}

/// Plain data that can be written by reference: a slice, a [`Vec`], a [`SharedBuffer`], device
/// memory, or `()` for none.
pub trait Writable: sealed::Writable {}

impl<M: sealed::Readable + ?Sized> Readable for M {}
impl<M: sealed::Writable + ?Sized> Writable for M {}

macro_rules! readable {
    ($gpu:expr, $($type:ty),*) => {$(
        impl<T: Pod> sealed::Readable for $type {
            fn span(&self) -> Span {
                let gpu: fn(&Self) -> Option<Gpu> = $gpu;
                Span::of::<T>(gpu(self), self.as_ptr(), self.len())
            }
        }
    )*};
}

macro_rules! writable {
    ($gpu:expr, $($type:ty),*) => {$(
        readable!($gpu, $type);

        impl<T: Pod> sealed::Writable for $type {
            fn span_mut(&mut self) -> Span {
                let (gpu, len): (fn(&Self) -> Option<Gpu>, _) = ($gpu, self.len());
                Span::of::<T>(gpu(self), self.as_mut_ptr(), len)
            }
        }
    )*};
}

writable!(|_| None, [T], Vec<T>, SharedBuffer<T>);
writable!(|it| Some(it.gpu()), DeviceBuffer<T>, DeviceSliceMut<'_, T>);
readable!(|it| Some(it.gpu()), DeviceSlice<'_, T>);

impl<M: sealed::Readable + ?Sized> sealed::Readable for Arc<M> {
    fn span(&self) -> Span {
        (**self).span()
    }
}

impl sealed::Readable for () {
    fn span(&self) -> Span {
        Span::EMPTY
    }
}

impl sealed::Writable for () {
    fn span_mut(&mut self) -> Span {
        Span::EMPTY
    }
}

impl sealed::Readable for Foreign {
    fn span(&self) -> Span {
        self.0
    }
}

impl sealed::Writable for Foreign {
    fn span_mut(&mut self) -> Span {
        self.0
    }
}
