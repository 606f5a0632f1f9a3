//! A userfaultfd, and the thread that copies its events to the journal.
//!
//! Ranges are registered for write protection, which is never turned on. So no page fault ever
//! comes here, not even the kernel's own, which a plain user could not serve. What comes is every
//! `munmap`, `mremap`, `brk`, `MAP_FIXED` and discarding `madvise`, whose caller waits until its
//! event has been read.

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use linux_raw_sys::general::{
    UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_EVENT_UNMAP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM, UFFD_USER_MODE_ONLY,
    UFFDIO_REGISTER_MODE_WP, uffd_msg, uffdio_api, uffdio_range, uffdio_register,
    uffdio_writeprotect,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_WRITEPROTECT};
use rustix::event::{PollFd, PollFlags};
use rustix::mm::{MapFlags, ProtFlags, UserfaultfdFlags};
use weftlink_transport::thread::spawn_without_signals;

use super::Journal;

/// The last is not used. It came with Linux 5.19, before which a write to a pinned page could
/// replace it with a copy, and no event would say so.
const FEATURES: u32 = UFFD_FEATURE_EVENT_UNMAP
    | UFFD_FEATURE_EVENT_REMOVE
    | UFFD_FEATURE_EVENT_REMAP
    | UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
/// How long to wait for another thread's unmapping, before registering afresh instead.
const PATIENCE: Duration = Duration::from_micros(200);

/// It lasts as long as the process. Closing the descriptor would not end the events while a
/// forked child has a copy, and whoever then freed memory would wait for ever.
pub(super) struct Monitor {
    file: Arc<OwnedFd>,
    /// A watched page that is never touched.
    spare_page: Range<usize>,
}

fn kernel_range(range: &Range<usize>) -> uffdio_range {
    uffdio_range { start: range.start as u64, len: range.len() as u64 }
}

impl Monitor {
    pub(super) fn start(journal: &'static Journal) -> io::Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: it is never used to change any memory.
        let file = Arc::new(unsafe { rustix::mm::userfaultfd(flags) }?);
        let mut monitor = Self { file: file.clone(), spare_page: 0..0 };
        let wanted = uffdio_api { api: UFFD_API.into(), features: FEATURES.into(), ioctls: 0 };
        // SAFETY: that is the request's argument.
        unsafe { monitor.control(UFFDIO_API, wanted) }?;

        let (anywhere, len) = (std::ptr::null_mut(), rustix::param::page_size());
        // SAFETY: a new mapping, where the kernel chooses.
        let page = unsafe {
            rustix::mm::mmap_anonymous(anywhere, len, ProtFlags::READ, MapFlags::PRIVATE)
        }?;
        monitor.spare_page = page.addr()..page.addr() + len;
        monitor.watch(&monitor.spare_page)?;

        // A thread allocates as it starts, so nothing else is watched until it has.
        let started = Arc::new(Barrier::new(2));
        let has_started = started.clone();
        spawn_without_signals("weftlink-unmap", move || {
            // The C library does not unload a module while such a destructor is due.
            thread_local!(static KEEP_LOADED: Box<u8> = Box::new(0));
            KEEP_LOADED.with(|_| has_started.wait());
            listen(&file, journal)
        })?;
        started.wait();
        Ok(monitor)
    }

    /// # Safety
    /// `T` is the argument of the request.
    unsafe fn control<T>(&self, request: u32, mut argument: T) -> io::Result<()> {
        // SAFETY: the caller's promise.
        match unsafe { libc::ioctl(self.file.as_raw_fd(), request as _, &raw mut argument) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// It fails if another userfaultfd has any of the range.
    pub(super) fn watch(&self, range: &Range<usize>) -> io::Result<()> {
        let (range, mode) = (kernel_range(range), UFFDIO_REGISTER_MODE_WP.into());
        // SAFETY: that is the request's argument.
        unsafe { self.control(UFFDIO_REGISTER, uffdio_register { range, mode, ioctls: 0 }) }
    }

    /// The kernel unmaps first and tells us afterwards, so a third thread can have been given the
    /// same address in between. From before the unmapping until its event has been read, though,
    /// it refuses any change of protection. Returns whether one was allowed in time.
    pub(super) fn settle(&self) -> bool {
        let nothing = uffdio_writeprotect { range: kernel_range(&self.spare_page), mode: 0 };
        let mut since = None;
        // SAFETY: that is the request's argument.
        while unsafe { self.control(UFFDIO_WRITEPROTECT, nothing) }.is_err() {
            if since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return false;
            }
            std::thread::yield_now();
        }
        true
    }
}

/// It must not allocate, free or unmap: it would wait for itself.
fn listen(file: &OwnedFd, journal: &Journal) -> ! {
    let mut bytes = [0; size_of::<uffd_msg>()];
    loop {
        // A failure is only an early wake-up.
        let _ = rustix::event::poll(&mut [PollFd::new(file, PollFlags::IN)], None);
        // Reading lets the unmapping thread go on, and its next lookup must wait for the entry.
        let mut ring = journal.lock();
        if rustix::io::read(file, &mut bytes) != Ok(bytes.len()) {
            continue;
        }
        // SAFETY: a message is plain numbers, and so is each member of its union.
        let (start, end) = unsafe {
            let message = bytes.as_ptr().cast::<uffd_msg>().read_unaligned();
            match message.event.into() {
                UFFD_EVENT_REMAP => {
                    (message.arg.remap.from, message.arg.remap.from + message.arg.remap.len)
                }
                _ => (message.arg.remove.start, message.arg.remove.end),
            }
        };
        ring.push(start as usize..end as usize);
    }
}
