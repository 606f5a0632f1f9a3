//! A thread that a backend or its vendor's library starts is inside for good, and takes no signal.
//! Its sockets are none of the program's.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use libc::{pthread_attr_t, pthread_t};

use crate::inside::{self, Inside};

type Routine = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
type Create =
    unsafe extern "C" fn(*mut pthread_t, *const pthread_attr_t, Routine, *mut c_void) -> c_int;

next_definition!(pthread_create);

unsafe extern "C-unwind" fn run_inside(start: *mut c_void) -> *mut c_void {
    std::mem::forget(Inside::enter());
    // SAFETY: `pthread_create` has boxed them for this thread.
    unsafe {
        let (routine, argument) = *Box::from_raw(start.cast::<(Routine, *mut c_void)>());
        routine(argument)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut pthread_t,
    attributes: *const pthread_attr_t,
    routine: Routine,
    argument: *mut c_void,
) -> c_int {
    // SAFETY: it is the C function of this name, whose contract the caller keeps. Zeros are a valid set.
    unsafe {
        let create = std::mem::transmute::<usize, Create>(NEXT.address());
        if !inside::is_inside() {
            return create(thread, attributes, routine, argument);
        }
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let start = Box::into_raw(Box::new((routine, argument)));
        let status = create(thread, attributes, run_inside, start.cast());
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        if status != 0 {
            drop(Box::from_raw(start));
        }
        status
    }
}
