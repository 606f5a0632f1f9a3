//! Owned forms of liburma's objects.
//!
//! Each keeps alive those that it was made from, so however they are dropped, they are deleted in
//! the order that UMDK documents. One transport owns them all, and uses them through `&mut`.

pub(crate) mod abi;
mod context;
mod device;
mod jetty;
mod library;
mod queues;
mod segment;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

pub(crate) use self::context::{Context, DeviceEvent};
pub(crate) use self::device::{Eid, Facts};
pub(crate) use self::jetty::{Jetty, Target, Work};
pub(crate) use self::library::{Library, Release};
pub(crate) use self::queues::{CompletionQueue, ReceiveQueue};
pub(crate) use self::segment::{Mapping, Segment, Slots};

/// A pointer from the library, and the function that frees it.
struct Handle<T> {
    pointer: NonNull<T>,
    delete: unsafe extern "C" fn(*mut T) -> c_int,
    /// Whether the device or a peer could still touch memory through it.
    reaches_memory: bool,
    context: Arc<Context>,
}

// SAFETY: the library ties no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: all references to an object lie inside one transport, which is not `Sync`.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// `create` makes an object of `context`, or gives null, and `delete` is its destructor.
    unsafe fn new(
        context: &Arc<Context>,
        create: impl FnOnce() -> *mut T,
        delete: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let pointer = created(create)?;
        Ok(Self { pointer, delete, reaches_memory: false, context: context.clone() })
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.pointer.as_ptr()
    }

    #[inline]
    fn calls(&self) -> &'static library::Calls {
        &self.context.library.calls
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: what was made from it has gone.
        if self.context.is_ours() && unsafe { (self.delete)(self.as_ptr()) } != 0 {
            self.context.note_refusal(self.reaches_memory);
        }
    }
}

/// Calls a constructor. Not every one sets `errno` when it fails.
fn created<T>(create: impl FnOnce() -> *mut T) -> io::Result<NonNull<T>> {
    // SAFETY: it is this thread's own variable.
    unsafe { *libc::__errno_location() = 0 };
    NonNull::new(create()).ok_or_else(|| match io::Error::last_os_error() {
        cause if cause.raw_os_error() == Some(0) => unexplained(),
        cause => cause,
    })
}

/// A status is an `errno`, or `URMA_FAIL`.
#[inline]
fn check(status: c_int) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1..4096 => Err(io::Error::from_raw_os_error(status)),
        _ => Err(unexplained()),
    }
}

#[cold]
fn unexplained() -> io::Error {
    io::Error::other("liburma refused, and says why in the system log")
}
