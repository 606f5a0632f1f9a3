//! The C functions that the library stands in for.
//!
//! Each has the contract of the one that it replaces, and that is what every `unsafe` operation in
//! their bodies rests on. A panic would abort the program.

/// Defines C functions. In each body, `real` makes the same call to the C library, and `NAME::real`
/// any other. A thread that is inside gets the C library's.
macro_rules! interpose {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = |$real:pat_param| $body:expr;)*) => {$(
        declare_real! { fn $name($($argument: $type),*) -> $result; }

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

mod descriptors;
mod epoll;
mod escapes;
mod io;
pub(crate) mod options;
mod poll;
mod signals;
mod threads;

use rustix::io::Result;

use crate::inside::{self, Inside};
use crate::world::{self, World};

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
