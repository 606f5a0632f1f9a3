//! The memory that a collective is given.

use bytemuck::Pod;
use weftlink_memory::SharedBuffer;

pub(crate) use self::sealed::{Borrowed, Lent, Owned, Slice};

mod sealed {
    /// With no input, the call is in place.
    pub struct Lent<T> {
        pub input: Option<*const [T]>,
        pub output: *mut [T],
    }

    pub trait Slice<T> {
        fn slice(&self) -> &[T];
        fn slice_mut(&mut self) -> &mut [T];
    }

    pub trait Borrowed<T> {
        fn lend(self) -> Lent<T>;
    }

    /// The memory stays where it is when its owner is moved.
    pub trait Owned<T> {
        fn input(&mut self) -> &mut [T];
        fn output(&self) -> &[T];
        fn lend(&mut self) -> Lent<T>;
    }
}

/// Borrowed memory for a collective: `(&input, &mut output)`, or `&mut data` in place, or `()` for
/// a barrier. Each is a slice, an array, a [`Vec`] or a [`SharedBuffer`].
pub trait Buffers<T>: Borrowed<T> {}

/// Memory that a collective owns while it runs: `(input, output)`, or `data` in place, or `()` for
/// a barrier. Each is a [`Vec`] or a [`SharedBuffer`].
pub trait OwnedBuffers<T>: Owned<T> + Send + 'static {}

macro_rules! slices {
    ($([$($generics:tt)*] $container:ty;)*) => {$(
        impl<T: Pod, $($generics)*> Slice<T> for $container {
            #[inline(always)]
            fn slice(&self) -> &[T] {
                self
            }

            #[inline(always)]
            fn slice_mut(&mut self) -> &mut [T] {
                self
            }
        }
    )*};
}

slices! { [] [T]; [const N: usize] [T; N]; [] Vec<T>; [] SharedBuffer<T>; }

impl Buffers<u8> for () {}
impl Borrowed<u8> for () {
    #[inline(always)]
    fn lend(self) -> Lent<u8> {
        Lent { input: None, output: &mut [] }
    }
}

impl<T, Data: Slice<T> + ?Sized> Buffers<T> for &mut Data {}
impl<T, Data: Slice<T> + ?Sized> Borrowed<T> for &mut Data {
    #[inline(always)]
    fn lend(self) -> Lent<T> {
        Lent { input: None, output: self.slice_mut() }
    }
}

impl<T, I: Slice<T> + ?Sized, O: Slice<T> + ?Sized> Buffers<T> for (&I, &mut O) {}
impl<T, I: Slice<T> + ?Sized, O: Slice<T> + ?Sized> Borrowed<T> for (&I, &mut O) {
    #[inline(always)]
    fn lend(self) -> Lent<T> {
        Lent { input: Some(self.0.slice()), output: self.1.slice_mut() }
    }
}

impl OwnedBuffers<u8> for () {}
impl Owned<u8> for () {
    fn input(&mut self) -> &mut [u8] {
        &mut []
    }

    fn output(&self) -> &[u8] {
        &[]
    }

    fn lend(&mut self) -> Lent<u8> {
        Borrowed::lend(())
    }
}

macro_rules! owned {
    ($($data:ident),*; $(($input:ident, $output:ident)),*) => {
        $(
            impl<T: Pod + Send> OwnedBuffers<T> for $data<T> {}
            impl<T: Pod> Owned<T> for $data<T> {
                fn input(&mut self) -> &mut [T] {
                    self
                }

                fn output(&self) -> &[T] {
                    self
                }

                fn lend(&mut self) -> Lent<T> {
                    Borrowed::lend(self)
                }
            }
        )*
        $(
            impl<T: Pod + Send> OwnedBuffers<T> for ($input<T>, $output<T>) {}
            impl<T: Pod> Owned<T> for ($input<T>, $output<T>) {
                fn input(&mut self) -> &mut [T] {
                    &mut self.0
                }

                fn output(&self) -> &[T] {
                    &self.1
                }

                fn lend(&mut self) -> Lent<T> {
                    Borrowed::lend((&self.0, &mut self.1))
                }
            }
        )*
    };
}

owned! {
    Vec, SharedBuffer;
    (Vec, Vec), (Vec, SharedBuffer), (SharedBuffer, Vec), (SharedBuffer, SharedBuffer)
}
