//! Installing signal handlers.

use std::ffi::c_int;

use libc::sighandler_t;

use crate::signals::{install, regain};

interpose! {
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =
        |_| install(number, new, old);
    fn signal(number: c_int, new: sighandler_t) -> sighandler_t = |real| regain(number, real());
    fn bsd_signal(number: c_int, new: sighandler_t) -> sighandler_t = |real| regain(number, real());
    fn sysv_signal(number: c_int, new: sighandler_t) -> sighandler_t = |real| regain(number, real());
    fn __sysv_signal(number: c_int, new: sighandler_t) -> sighandler_t =
        |real| regain(number, real());
    fn sigset(number: c_int, new: sighandler_t) -> sighandler_t = |real| regain(number, real());
}
