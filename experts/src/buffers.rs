//! The caller's memory. What lies on a GPU is worked on in a copy on the host.

use std::marker::PhantomData;
use std::ptr::slice_from_raw_parts_mut;

use bytemuck::Pod;
use weftlink_engine::{Error, Result};
use weftlink_memory::SharedBuffer;
use weftlink_memory::device::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Gpu};

use crate::view::{Source, Target};

/// One rank's tokens, of which there may be none, and their experts.
#[derive(Clone, Copy, Debug)]
pub struct Batch<'a, T> {
    pub(crate) tokens: Input<'a, T>,
    pub(crate) choices: Input<'a, i32>,
    pub(crate) weights: Input<'a, f32>,
}

impl<'a, T> Batch<'a, T> {
    /// Each token has `hidden` elements, `top_k` choices and `top_k` weights. A choice is an expert,
    /// or [`MASKED`](crate::MASKED). An expert that a token chooses twice gets it twice.
    pub fn new(
        tokens: impl Into<Input<'a, T>>,
        choices: impl Into<Input<'a, i32>>,
        weights: impl Into<Input<'a, f32>>,
    ) -> Self {
        Self { tokens: tokens.into(), choices: choices.into(), weights: weights.into() }
    }
}

/// Elements that a call reads: a reference to a slice, an array, a [`Vec`], a [`SharedBuffer`] or
/// a [`DeviceBuffer`], or a [`DeviceSlice`].
#[derive(Clone, Copy, Debug)]
pub struct Input<'a, T>(Place, PhantomData<&'a [T]>);

/// Elements that a call writes: a mutable reference to a slice, an array, a [`Vec`], a
/// [`SharedBuffer`] or a [`DeviceBuffer`], or a [`DeviceSliceMut`].
#[derive(Debug)]
pub struct Output<'a, T>(Place, PhantomData<&'a mut [T]>);

#[derive(Clone, Copy, Debug)]
struct Place {
    bytes: *mut [u8],
    gpu: Option<Gpu>,
}

// SAFETY: the memory belongs to no thread, and the two wrappers keep the rules of borrowing.
unsafe impl Send for Place {}
// SAFETY: as for `Send`.
unsafe impl Sync for Place {}

impl Place {
    fn of<T>(start: *const T, len: usize, gpu: Option<Gpu>) -> Self {
        Self { bytes: slice_from_raw_parts_mut(start.cast_mut().cast(), len * size_of::<T>()), gpu }
    }

    fn detect(bytes: *mut [u8]) -> Result<Self> {
        let gpu = if bytes.is_empty() { None } else { Gpu::holding(bytes.cast())? };
        gpu.map(|gpu| gpu.allocation_of(bytes)).transpose()?;
        Ok(Self { bytes, gpu })
    }

    fn first(self, len: usize) -> *mut [u8] {
        assert!(len <= self.bytes.len(), "lengths are checked earlier");
        slice_from_raw_parts_mut(self.bytes.cast(), len)
    }
}

macro_rules! in_host {
    ($([$($generics:tt)*] $container:ty;)*) => {$(
        impl<'a, T: Pod, $($generics)*> From<&'a $container> for Input<'a, T> {
            fn from(all: &'a $container) -> Self {
                Self(Place::of(all.as_ptr(), all.len(), None), PhantomData)
            }
        }

        impl<'a, T: Pod, $($generics)*> From<&'a mut $container> for Output<'a, T> {
            fn from(all: &'a mut $container) -> Self {
                let len = all.len();
                Self(Place::of(all.as_mut_ptr(), len, None), PhantomData)
            }
        }
    )*};
}

in_host! { [] [T]; [const N: usize] [T; N]; [] Vec<T>; [] SharedBuffer<T>; }

impl<'a, T: Pod> From<DeviceSlice<'a, T>> for Input<'a, T> {
    fn from(all: DeviceSlice<'a, T>) -> Self {
        Self(Place::of(all.as_ptr(), all.len(), Some(all.gpu())), PhantomData)
    }
}

impl<'a, T: Pod> From<&'a DeviceBuffer<T>> for Input<'a, T> {
    fn from(all: &'a DeviceBuffer<T>) -> Self {
        all.slice(..).into()
    }
}

impl<'a, T: Pod> From<DeviceSliceMut<'a, T>> for Output<'a, T> {
    fn from(mut all: DeviceSliceMut<'a, T>) -> Self {
        Self(Place::of(all.as_mut_ptr(), all.len(), Some(all.gpu())), PhantomData)
    }
}

impl<'a, T: Pod> From<&'a mut DeviceBuffer<T>> for Output<'a, T> {
    fn from(all: &'a mut DeviceBuffer<T>) -> Self {
        all.slice_mut(..).into()
    }
}

impl<'a, T> Input<'a, T> {
    /// Memory of any kind, at any alignment.
    ///
    /// # Errors
    /// If it starts on a GPU, and runs past what is allocated there.
    ///
    /// # Safety
    /// It stays valid, and nothing writes it, for `'a`.
    #[doc(hidden)]
    pub unsafe fn from_raw(bytes: *mut [u8]) -> Result<Self> {
        Ok(Self(Place::detect(bytes)?, PhantomData))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.len()
    }

    /// Its first `len` bytes, or a copy of them.
    pub(crate) fn on_host<'b>(&self, len: usize, copy: &'b mut Vec<u8>) -> Result<Source<'b>>
    where
        'a: 'b,
    {
        let bytes = self.0.first(len);
        // SAFETY: they are borrowed for `'a`.
        let Some(gpu) = self.0.gpu else { return Ok(unsafe { Source::from_raw(bytes) }) };
        resize(copy, len)?;
        // SAFETY: both are borrowed, and have this length.
        unsafe { gpu.copy(bytes.cast(), copy.as_mut_ptr(), len) }?;
        Ok(Source::of(copy))
    }
}

impl<T> Output<'_, T> {
    /// As for [`Input::from_raw`].
    ///
    /// # Safety
    /// It stays valid, and nothing else uses it, for as long as the result is in use.
    #[doc(hidden)]
    pub unsafe fn from_raw(bytes: *mut [u8]) -> Result<Self> {
        Ok(Self(Place::detect(bytes)?, PhantomData))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.0.bytes.len()
    }

    /// Has `write` make all of its first `len` bytes, in their place or in a copy.
    pub(crate) fn fill<R>(
        self,
        len: usize,
        copy: &mut Vec<u8>,
        write: impl FnOnce(Target<'_>) -> Result<R>,
    ) -> Result<R> {
        let bytes = self.0.first(len);
        // SAFETY: they are borrowed exclusively.
        let Some(gpu) = self.0.gpu else { return write(unsafe { Target::from_raw(bytes) }) };
        resize(copy, len)?;
        let value = write(Target::of(copy))?;
        // SAFETY: both are borrowed, and have this length.
        unsafe { gpu.copy(copy.as_ptr(), bytes.cast(), len) }?;
        Ok(value)
    }
}

/// Changes a buffer's length, and gives an error where [`Vec::resize`] would end the process.
pub(crate) fn resize<T: Pod>(buffer: &mut Vec<T>, len: usize) -> Result<()> {
    buffer.try_reserve(len.saturating_sub(buffer.len())).map_err(|_| {
        let bytes = len.saturating_mul(size_of::<T>());
        Error::out_of_memory(format_args!("allocate {bytes} bytes for tokens"))
    })?;
    buffer.resize(len, T::zeroed());
    Ok(())
}
