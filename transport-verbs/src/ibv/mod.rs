//! Owned forms of libibverbs' objects.
//!
//! Each object keeps alive those that it was made from, so they can be dropped in any order.

mod completion_queue;
mod context;
mod fork;
mod memory;
mod queue_pair;
mod window;

#[allow(warnings, unreachable_pub, clippy::all, clippy::undocumented_unsafe_blocks)]
pub(crate) mod sys {
    include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
}

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::process::{Resource, getrlimit};
use weftlink_transport::{Error, ErrorKind, Result};

pub(crate) use self::completion_queue::CompletionQueue;
pub(crate) use self::context::{Context, DeviceEvent, Domain};
pub(crate) use self::memory::{Registration, Slots};
pub(crate) use self::queue_pair::{AddressHandle, QueuePair, SharedReceiveQueue};
pub(crate) use self::window::Window;

pub(crate) struct Library {
    pub(crate) calls: sys::Library,
    /// Whether registered memory stays with this process when it forks.
    pub(crate) is_fork_safe: bool,
}

/// Loads the library. It is never unloaded, because it keeps pointers into its drivers.
pub(crate) fn load(name: &str) -> Result<&'static Library> {
    static LOADED: Mutex<BTreeMap<String, &'static Library>> = Mutex::new(BTreeMap::new());
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(library) = loaded.get(name) {
        return Ok(library);
    }
    // SAFETY: a library with all these symbols is libibverbs, whose ABI is stable.
    let calls = unsafe { sys::Library::new(name) }.map_err(|cause| {
        let cause = format_args!(
            "cannot load libibverbs: {cause}; install rdma-core 35 or newer (on Debian, \
             ibverbs-providers), or give its path in WEFTLINK_VERBS_LIBRARY"
        );
        Error::new(ErrorKind::Unavailable, cause)
    })?;
    // SAFETY: neither has a precondition. Recent kernels copy pinned pages themselves.
    let is_fork_safe = unsafe {
        calls.ibv_is_fork_initialized() != sys::IBV_FORK_DISABLED || calls.ibv_fork_init() == 0
    };
    Ok(loaded
        .entry(name.to_owned())
        .or_insert(Box::leak(Box::new(Library { calls, is_fork_safe }))))
}

impl Library {
    pub(crate) fn describe_status(&self, status: sys::ibv_wc_status) -> String {
        // SAFETY: it gives a static string for any number.
        unsafe { text(self.calls.ibv_wc_status_str(status)) }
    }
}

/// # Safety
/// It must point to a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}

/// The process that made something. A forked child shares the parent's objects in the kernel, and
/// must leave them alone when it drops its copies.
#[derive(Clone, Copy)]
pub(crate) struct Creator(u32);

impl Creator {
    pub(crate) fn this_process() -> Self {
        Self(std::process::id())
    }

    pub(crate) fn is_this_process(self) -> bool {
        self.0 == std::process::id()
    }
}

/// A pointer from the library, and the function that frees it.
struct Handle<T> {
    pointer: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    creator: Creator,
}

// SAFETY: the library's calls are thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// `pointer` is what a constructor has just returned, and `destroy` is its destructor.
    unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = NonNull::new(pointer).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { pointer, destroy, creator: Creator::this_process() })
    }

    fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        if self.creator.is_this_process() {
            // SAFETY: its dependents have gone. So this fails only if the kernel has taken the
            // device away, and that has ended all access too.
            unsafe { (self.destroy)(self.as_ptr()) };
        }
    }
}

/// The result of a call that returns an `errno`, or, in some drivers, a negative number.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

fn make_nonblocking(descriptor: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl_setfl(descriptor, OFlags::NONBLOCK)?)
}

/// How many bytes this process may pin, unless there is no limit.
pub(crate) fn memlock_limit() -> Option<u64> {
    getrlimit(Resource::Memlock).current
}

pub(crate) fn describe_memlock_limit() -> String {
    memlock_limit().map_or("unlimited".to_owned(), |bytes| format!("{} KiB", bytes >> 10))
}

/// The failure of a call that pins memory, as registering and making any queue do.
#[cold]
fn pinning_error(action: impl std::fmt::Display, cause: io::Error) -> Error {
    // The kernel answers EPERM where the limit is zero.
    let is_short = matches!(cause.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    if !is_short || memlock_limit().is_none() {
        return Error::system(action, cause);
    }
    let cause = format_args!(
        "cannot {action}: {cause}; locked memory is limited to {}, so raise `ulimit -l`",
        describe_memlock_limit()
    );
    Error::new(ErrorKind::Exhausted, cause)
}
