//! A device answers for a process until nothing has its file open or mapped. So a forked child
//! must have neither, or it would hide its parent's death.

use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Once;

use weftlink_transport::fork::Private;

/// # Safety
/// The result is dropped before the device's descriptor is closed.
pub(super) unsafe fn keep_from_children(device: RawFd) -> Private<BorrowedFd<'static>> {
    static ONCE: Once = Once::new();
    // SAFETY: the C library forgets the handler if this code is unloaded.
    ONCE.call_once(|| unsafe {
        libc::pthread_atfork(Some(keep_mappings), None, None);
    });
    // SAFETY: the caller's promise.
    Private::new(unsafe { BorrowedFd::borrow_raw(device) })
}

/// The driver maps its queues by itself, so they have to be looked for.
extern "C" fn keep_mappings() {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    for line in maps.lines().filter(|line| line.contains(" /dev/infiniband/uverbs")) {
        let mut bounds = line.split(['-', ' ']).map(|bound| usize::from_str_radix(bound, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            // SAFETY: this changes nothing here, and no child may use its parent's verbs objects.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTFORK) };
        }
    }
}
