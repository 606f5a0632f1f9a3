//! The memory that a collective is given.

use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

use bytemuck::Pod;
use weftlink_engine::{InDevice, InHost};
use weftlink_memory::SharedBuffer;
use weftlink_memory::device::{DeviceBuffer, DeviceSlice, DeviceSliceMut, Gpu};

pub(crate) use self::sealed::{Borrowed, Lent, Ownable, Owned, Readable, Writable};

mod sealed {
    use weftlink_memory::device::Gpu;

    /// With no input, the call is in place.
    pub struct Lent<T> {
        pub input: Option<*const [T]>,
        pub output: *mut [T],
        /// Where the input and the output lie.
        pub gpus: [Option<Gpu>; 2],
    }

    pub trait Readable<T> {
        fn elements(&self) -> *const [T];
        fn place(&self) -> Option<Gpu>;
    }

    pub trait Writable<T>: Readable<T> {
        /// `InHost` or `InDevice`.
        type Memory;
        fn elements_mut(&mut self) -> *mut [T];
    }

    /// The memory stays where it is when its owner is moved.
    pub trait Ownable<T>: Writable<T> + Send + 'static {}

    pub trait Borrowed<T> {
        /// That of the output.
        type Memory;
        fn lend(self) -> Lent<T>;
    }

    pub trait Owned<T> {
        fn input(&mut self) -> (*mut [T], Option<Gpu>);
        fn output(&self) -> (*const [T], Option<Gpu>);
        fn lend(&mut self) -> Lent<T>;
    }
}

/// Borrowed memory for a collective: `(&input, &mut output)`, or `&mut data` in place, or `()` for
/// a barrier. Each is a slice, an array, a [`Vec`], a [`SharedBuffer`], or a [`DeviceBuffer`] or a
/// slice of one.
pub trait Buffers<T>: Borrowed<T> {}

/// Memory that a collective owns while it runs: `(input, output)`, or `data` in place, or `()` for
/// a barrier. Each is a [`Vec`], a [`SharedBuffer`] or a [`DeviceBuffer`].
pub trait OwnedBuffers<T>: Owned<T> + Send + 'static {}

macro_rules! in_host {
    ($([$($generics:tt)*] $container:ty;)*) => {$(
        impl<T: Pod, $($generics)*> Readable<T> for $container {
            #[inline(always)]
            fn elements(&self) -> *const [T] {
                &self[..]
            }

            #[inline(always)]
            fn place(&self) -> Option<Gpu> {
                None
            }
        }

        impl<T: Pod, $($generics)*> Writable<T> for $container {
            type Memory = InHost;

            #[inline(always)]
            fn elements_mut(&mut self) -> *mut [T] {
                &mut self[..]
            }
        }
    )*};
}

in_host! { [] [T]; [const N: usize] [T; N]; [] Vec<T>; [] SharedBuffer<T>; }

macro_rules! in_device {
    ($($readable:ty),*; $($writable:ty),*) => {
        $(impl<T: Pod> Readable<T> for $readable {
            fn elements(&self) -> *const [T] {
                slice_from_raw_parts(self.as_ptr(), self.len())
            }

            fn place(&self) -> Option<Gpu> {
                Some(self.gpu())
            }
        })*
        $(impl<T: Pod> Writable<T> for $writable {
            type Memory = InDevice;

            fn elements_mut(&mut self) -> *mut [T] {
                slice_from_raw_parts_mut(self.as_mut_ptr(), self.len())
            }
        })*
    };
}

in_device! {
    DeviceBuffer<T>, DeviceSlice<'_, T>, DeviceSliceMut<'_, T>;
    DeviceBuffer<T>, DeviceSliceMut<'_, T>
}

impl Buffers<u8> for () {}
impl Borrowed<u8> for () {
    type Memory = InHost;

    #[inline(always)]
    fn lend(self) -> Lent<u8> {
        Lent { input: None, output: &mut [], gpus: [None; 2] }
    }
}

impl<T, Data: Writable<T> + ?Sized> Buffers<T> for &mut Data {}
impl<T, Data: Writable<T> + ?Sized> Borrowed<T> for &mut Data {
    type Memory = Data::Memory;

    #[inline(always)]
    fn lend(self) -> Lent<T> {
        Lent { gpus: [self.place(); 2], input: None, output: self.elements_mut() }
    }
}

impl<T, I: Readable<T> + ?Sized, O: Writable<T> + ?Sized> Buffers<T> for (&I, &mut O) {}
impl<T, I: Readable<T> + ?Sized, O: Writable<T> + ?Sized> Borrowed<T> for (&I, &mut O) {
    type Memory = O::Memory;

    #[inline(always)]
    fn lend(self) -> Lent<T> {
        let gpus = [self.0.place(), self.1.place()];
        Lent { input: Some(self.0.elements()), output: self.1.elements_mut(), gpus }
    }
}

impl OwnedBuffers<u8> for () {}
impl Owned<u8> for () {
    fn input(&mut self) -> (*mut [u8], Option<Gpu>) {
        (Borrowed::lend(()).output, None)
    }

    fn output(&self) -> (*const [u8], Option<Gpu>) {
        (Borrowed::lend(()).output.cast_const(), None)
    }

    fn lend(&mut self) -> Lent<u8> {
        Borrowed::lend(())
    }
}

macro_rules! owned {
    ($($data:ident),*) => {$(
        impl<T: Pod + Send> Ownable<T> for $data<T> {}
        impl<T: Pod + Send> OwnedBuffers<T> for $data<T> {}
        impl<T: Pod> Owned<T> for $data<T> {
            fn input(&mut self) -> (*mut [T], Option<Gpu>) {
                (self.elements_mut(), self.place())
            }

            fn output(&self) -> (*const [T], Option<Gpu>) {
                (self.elements(), self.place())
            }

            fn lend(&mut self) -> Lent<T> {
                Borrowed::lend(self)
            }
        }
    )*};
}

owned!(Vec, SharedBuffer, DeviceBuffer);

impl<T, I: Ownable<T>, O: Ownable<T>> OwnedBuffers<T> for (I, O) {}
impl<T, I: Ownable<T>, O: Ownable<T>> Owned<T> for (I, O) {
    fn input(&mut self) -> (*mut [T], Option<Gpu>) {
        (self.0.elements_mut(), self.0.place())
    }

    fn output(&self) -> (*const [T], Option<Gpu>) {
        (self.1.elements(), self.1.place())
    }

    fn lend(&mut self) -> Lent<T> {
        Borrowed::lend((&self.0, &mut self.1))
    }
}
