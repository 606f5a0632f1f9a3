use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};

use rustix::fs::SealFlags;
use rustix::mm::{MapFlags, ProtFlags};
use weftlink_transport::{Error, ErrorKind, Result};

/// A shared mapping of part of a memfd.
pub(crate) struct Mapping {
    address: NonNull<u8>,
    len: usize,
}

// SAFETY: it owns its mapping, which belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Refuses a file that is too short or could shrink: touching it would raise SIGBUS.
    pub(crate) fn new(file: BorrowedFd<'_>, part: Range<u64>) -> Result<Self> {
        let failed = |cause| Error::system("map shared memory", cause);
        let sealed = rustix::fs::fcntl_get_seals(file).is_ok_and(|s| s.contains(SealFlags::SHRINK));
        let file_len = rustix::fs::fstat(file).map_err(failed)?.st_size as u64;
        if !sealed || part.is_empty() || part.end > file_len {
            let message = "the peer's shared memory is too short, or not sealed against shrinking";
            return Err(Error::new(ErrorKind::Protocol, message));
        }
        let len = (part.end - part.start) as usize;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe {
            rustix::mm::mmap(null_mut(), len, protection, MapFlags::SHARED, file, part.start)
        };
        let address = NonNull::new(address.map_err(failed)?.cast()).expect("mmap gives no null");
        Ok(Self { address, len })
    }

    pub(crate) fn address(&self) -> NonNull<u8> {
        self.address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and its owner is gone.
        let _ = unsafe { rustix::mm::munmap(self.address.as_ptr().cast(), self.len) };
    }
}
