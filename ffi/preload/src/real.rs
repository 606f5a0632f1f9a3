//! The C library's own functions, which those of this library hide.

use std::ffi::{c_int, c_ulong, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{nfds_t, pollfd, sigset_t, socklen_t, timespec};

use crate::inside;

/// Defines `NEXT`, which is looked up as the library loads, since `dlsym` takes a lock.
macro_rules! next_definition {
    ($name:ident) => {
        pub(crate) static NEXT: crate::real::Next =
            crate::real::Next::new(concat!(stringify!($name), "\0"));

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

/// Defines `NAME::real` for each function.
macro_rules! declare_real {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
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
    )*};
}

// Those that the layers under `calls` need.
declare_real! {
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, len: *mut socklen_t) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int;
    fn poll(fds: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn ppoll(fds: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: *const sigset_t) -> c_int;
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
}

/// The definition of a function that comes after this library's.
pub(crate) struct Next {
    name: &'static str,
    address: AtomicUsize,
}

impl Next {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicUsize::new(0) }
    }

    #[inline]
    pub(crate) fn address(&self) -> usize {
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
