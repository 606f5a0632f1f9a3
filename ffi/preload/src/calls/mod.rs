//! The C functions that the library stands in for.
//!
//! Each has the contract of the one that it replaces, and that is what every `unsafe` operation in
//! their bodies rests on. A panic would abort the program.

/// Defines C functions. In each body, `real` makes the same call to the C library, and `NAME::real`
/// any other. A thread that is inside gets the C library's.
macro_rules! interpose {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:pat_param| $body:expr;)*) => {$(
        pub(crate) mod $name {
            #[allow(unused_imports)]
            use super::*;

            next_definition!($name);

            #[inline]
            pub(crate) unsafe fn real($($argument: $type),*) -> $result {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> $result;
                // SAFETY: it is the C function of this name, and the caller keeps its contract.
                unsafe { std::mem::transmute::<usize, Function>(NEXT.address())($($argument),*) }
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the program keeps the function's contract.
            unsafe {
                let real = move || $name::real($($argument),*);
                if crate::inside::is_inside() {
                    return crate::inside::uncancellable(real);
                }
                let $real = real;
                $body
            }
        }
    )*};
}

/// Defines `NEXT`, which is looked up as the library loads, since `dlsym` takes a lock.
macro_rules! next_definition {
    ($name:ident) => {
        pub(crate) static NEXT: crate::calls::Next =
            crate::calls::Next::new(concat!(stringify!($name), "\0"));

        #[used]
        #[unsafe(link_section = ".init_array")]
        static LOOK_UP: extern "C" fn() = {
            extern "C" fn look_up() {
                NEXT.address();
            }
            look_up
        };
    };
}

mod descriptors;
mod epoll;
mod escapes;
mod io;
pub(crate) mod options;
pub(crate) mod poll;
pub(crate) mod signals;
mod threads;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Result;

use crate::inside::{self, Inside};
use crate::world::{self, World};

/// The definition of a function that comes after this library's.
pub(crate) struct Next {
    name: &'static str,
    address: AtomicUsize,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    #[inline]
    fn address(&self) -> usize {
        match self.address.load(Relaxed) {
            0 => self.look_up(),
            address => address,
        }
    }

    /// Another library's constructor may call a function before ours have run.
    #[cold]
    fn look_up(&self) -> usize {
        extern "C" fn missing() -> isize {
            inside::set_errno(libc::ENOSYS);
            -1
        }
        // SAFETY: the name ends with a zero.
        let mut address =
            unsafe { libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr().cast()) } as usize;
        if address == 0 {
            // SAFETY: it takes no pointer. The program must not find this error.
            unsafe { libc::dlerror() };
            address = missing as extern "C" fn() -> isize as usize;
        }
        self.address.store(address, Relaxed);
        address
    }
}

/// A result as C gives it.
#[inline]
fn returned(outcome: Result<usize>) -> isize {
    outcome.map_or_else(
        |errno| (inside::set_errno(errno.raw_os_error()), -1).1,
        |count| count as isize,
    )
}

#[inline]
fn with_world<T>(action: impl FnOnce(&mut World) -> T) -> T {
    let inside = Inside::enter();
    action(&mut world::lock(&inside))
}
