//! The private descriptors, for a library whose host program does not know that they exist.

use std::os::fd::RawFd;

use super::private;

/// Whether a [`Private`](super::Private) owns this descriptor.
pub fn is_private(descriptor: RawFd) -> bool {
    private().contains(&descriptor)
}

/// All those that one does.
pub fn all() -> Vec<RawFd> {
    private().iter().copied().collect()
}

/// Closes them all, in a forked child.
///
/// # Safety
/// Their owners are never used or dropped again.
pub unsafe fn close_all() {
    let descriptors = std::mem::take(&mut *private());
    for descriptor in descriptors {
        // SAFETY: the caller's promise.
        unsafe { libc::close(descriptor) };
    }
}
