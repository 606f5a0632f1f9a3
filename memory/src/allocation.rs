//! Every allocation is a mapping of its own part of one sparse memfd.
//!
//! One file means one descriptor, however many allocations there are, and a memfd has no name to
//! leave behind. No part of the file is ever used twice, so a peer that still writes through an
//! old mapping cannot reach anything that is alive.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::process::{Pid, Resource, getpid, getrlimit};
use weftlink_transport::{Error, ErrorKind, MemoryKind, Result};

use crate::watch::Process;

struct Arena {
    /// A forked child must not allocate from its parent's file, nor free what is in it.
    owner: Pid,
    file: BorrowedFd<'static>,
    file_len: u64,
    /// By address.
    live: BTreeMap<usize, Live>,
}

struct Live {
    /// Its part of the file.
    part: Range<u64>,
    /// The bytes that were asked for. The rest of the last page is nobody's.
    len: usize,
    /// False once some of its pages have been made private.
    is_shared: bool,
    /// Peers have it mapped for good, so none of its pages may be made private.
    is_kept_shared: bool,
}

impl Arena {
    fn new() -> Result<Self> {
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = rustix::fs::memfd_create("weftlink-memory", flags)?;
            // A file that shrank would give a peer SIGBUS.
            rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK).map(|()| file)
        };
        let file = create().map_err(|cause| Error::system("create shared memory", cause))?;
        let file: &'static OwnedFd = Box::leak(Box::new(file));
        Ok(Self { owner: getpid(), file: file.as_fd(), file_len: 0, live: BTreeMap::new() })
    }

    /// The last allocation that starts at or before an address, unless peers can no longer map it.
    fn shared_from(&self, address: usize) -> Option<(usize, &Live)> {
        let (&start, live) = self.live.range(..=address).next_back()?;
        live.is_shared.then_some((start, live))
    }
}

fn arena() -> MutexGuard<'static, Option<Arena>> {
    static ARENA: Mutex<Option<Arena>> = Mutex::new(None);
    ARENA.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Zeroed, page-aligned bytes that peers can map. It hands out no reference to them.
#[derive(Debug)]
pub struct Allocation {
    address: NonNull<u8>,
    mapped_len: usize,
}

// SAFETY: it owns its mapping, which belongs to no thread.
unsafe impl Send for Allocation {}
// SAFETY: a shared reference gives only the address.
unsafe impl Sync for Allocation {}

impl Allocation {
    /// Allocates at least `len` bytes.
    ///
    /// # Errors
    /// If that is more than the host has, or the system refuses.
    pub fn new(len: usize) -> Result<Self> {
        let refuse = |reason: &str| {
            Error::new(ErrorKind::Exhausted, format_args!("cannot allocate {len} bytes: {reason}"))
        };
        // The kernel would agree to any size, and kill the process when it used the pages.
        let host = rustix::system::sysinfo();
        if len as u128 > (u128::from(host.totalram + host.totalswap)) * u128::from(host.mem_unit) {
            return Err(refuse("that is more memory than this host has"));
        }
        let mapped_len = len.max(1).next_multiple_of(rustix::param::page_size());

        let mut arena = arena();
        let arena = match &mut *arena {
            Some(arena) if arena.owner == getpid() => arena,
            slot => slot.insert(Arena::new()?),
        };
        let part = arena.file_len..arena.file_len + mapped_len as u64;
        // Passing this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| part.end > limit) {
            return Err(refuse("shared memory counts as a file; raise `ulimit -f`"));
        }
        let failed = |cause| Error::system(format_args!("allocate {len} bytes"), cause);
        rustix::fs::ftruncate(arena.file, part.end).map_err(failed)?;
        arena.file_len = part.end;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe {
            rustix::mm::mmap(
                null_mut(),
                mapped_len,
                protection,
                MapFlags::SHARED,
                arena.file,
                part.start,
            )
        };
        let address = NonNull::new(address.map_err(failed)?.cast()).expect("mmap gives no null");
        arena.live.insert(
            address.addr().get(),
            Live { part, len, is_shared: true, is_kept_shared: false },
        );
        Ok(Self { address, mapped_len })
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address.as_ptr()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let start = self.address.addr().get();
        if let Some(process) = Process::existing() {
            process.journal.lock().push(start..start + self.mapped_len);
        }
        if let Some(arena) = arena().as_mut().filter(|arena| arena.owner == getpid())
            && let Some(Live { part, .. }) = arena.live.remove(&start)
        {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, the pages merely stay until the process ends.
            let _ = rustix::fs::fallocate(arena.file, punch, part.start, part.end - part.start);
        }
        // SAFETY: this is the mapping that `new` made, and its owner is gone.
        let _ = unsafe { rustix::mm::munmap(self.as_ptr().cast(), self.mapped_len) };
    }
}

/// Says whether a range of host memory lies within one [`Allocation`], and where.
pub fn kind_of(address: *const u8, len: usize) -> MemoryKind<'static> {
    let find = |arena: &Arena| {
        let (start, Live { part, .. }) = arena.shared_from(address.addr())?;
        let offset = part.start.checked_add((address.addr() - start) as u64)?;
        (offset.checked_add(len as u64)? <= part.end).then(|| MemoryKind::Shared {
            file: arena.file,
            offset,
            allocation: part.clone(),
        })
    };
    arena().as_ref().and_then(find).unwrap_or(MemoryKind::Host)
}

/// Says that peers will go on using their mappings of the [`Allocation`] at an address.
pub fn keep_shared(address: *const u8) {
    if let Some(arena) = arena().as_mut()
        && let Some((start, live)) = arena.live.range_mut(..=address.addr()).next_back()
    {
        live.is_kept_shared |= address.addr() - start < live.len;
    }
}

/// The part of some bytes that [`make_private`] can take: it lies in an [`Allocation`], and shares no
/// page with any of its other bytes.
pub fn part_in_own_pages(bytes: *const [u8]) -> Range<usize> {
    let (page, end) = (rustix::param::page_size(), bytes.addr() + bytes.len());
    let arena = arena();
    let live = arena.as_ref().and_then(|arena| arena.shared_from(bytes.addr()));
    let Some((start, live)) =
        live.filter(|(start, live)| !live.is_kept_shared && end <= start + live.len)
    else {
        return 0..0;
    };
    let is_last = start + live.len == end;
    let (first, end) =
        (bytes.addr().next_multiple_of(page), if is_last { end } else { end / page * page });
    if first < end { first - bytes.addr()..end - bytes.addr() } else { 0..0 }
}

/// Moves some bytes of an [`Allocation`] to private pages at the same address, out of the reach of
/// a peer that may yet write through its mapping. All of the allocation then counts as heap memory.
///
/// # Safety
/// They are what [`part_in_own_pages`] gave, and nothing else in this process is using them.
pub unsafe fn make_private(bytes: *mut [u8]) {
    let mut arena = arena();
    let Some(Arena { file, live, .. }) = arena.as_mut().filter(|_| !bytes.is_empty()) else {
        return;
    };
    let Some((&start, live)) = live.range_mut(..=bytes.addr()).next_back() else { return };
    live.is_shared = false;
    if let Some(process) = Process::existing() {
        process.journal.lock().push(start..start + (live.part.end - live.part.start) as usize);
    }
    let (protection, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
    // SAFETY: the caller's promise, so only its own bytes and padding are replaced.
    let replaced =
        unsafe { rustix::mm::mmap_anonymous(bytes.cast(), bytes.len(), protection, flags) };
    if replaced.is_err() {
        // The bytes may be unmapped now, and their owner is about to use them.
        std::alloc::handle_alloc_error(
            std::alloc::Layout::array::<u8>(bytes.len()).expect("they exist"),
        );
    }
    // SAFETY: they have just been mapped.
    let (mut rest, mut offset) =
        (unsafe { &mut *bytes }, live.part.start + (bytes.addr() - start) as u64);
    while let Ok(read @ 1..) =
        rustix::io::retry_on_intr(|| rustix::io::pread(*file, &mut *rest, offset))
    {
        (rest, offset) = (&mut rest[read..], offset + read as u64);
    }
}

/// The addresses of the [`Allocation`] that holds all of a range, if this process made one.
pub(crate) fn allocation_around(range: &Range<usize>) -> Option<Range<usize>> {
    let arena = arena();
    let arena = arena.as_ref().filter(|arena| arena.owner == getpid())?;
    let (start, Live { part, .. }) = arena.shared_from(range.start)?;
    Some(start..start + (part.end - part.start) as usize).filter(|whole| range.end <= whole.end)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::tests::alone;

    fn place(
        allocation: &Allocation,
        skip: usize,
        len: usize,
    ) -> Option<(BorrowedFd<'static>, u64)> {
        match kind_of(allocation.as_ptr().wrapping_add(skip), len) {
            MemoryKind::Shared { file, offset, .. } => Some((file, offset)),
            _ => None,
        }
    }

    #[test]
    fn the_file_shows_what_the_owner_wrote_until_it_is_freed() {
        let _alone = alone();
        let allocation = Allocation::new(10_000).unwrap();
        // SAFETY: within the allocation.
        unsafe { allocation.as_ptr().add(9_000).write(42) };
        let (file, offset) = place(&allocation, 9_000, 1).unwrap();
        let mut byte = [0];
        rustix::io::pread(file, &mut byte, offset).unwrap();
        assert_eq!(byte, [42]);

        drop(allocation);
        rustix::io::pread(file, &mut byte, offset).unwrap();
        assert_eq!(byte, [0]);
        let next = Allocation::new(10_000).unwrap();
        assert!(place(&next, 0, 1).unwrap().1 > offset, "a freed part was used again");
    }

    #[test]
    fn private_pages_keep_their_bytes_and_miss_later_writes_to_the_file() {
        let _alone = alone();
        let page = rustix::param::page_size();
        let allocation = Allocation::new(3 * page + 5).unwrap();
        let part = |start: usize, end: usize| {
            std::ptr::slice_from_raw_parts_mut(allocation.as_ptr().wrapping_add(start), end - start)
        };
        assert_eq!(part_in_own_pages(part(1, 3 * page + 4)), page - 1..3 * page - 1);
        assert_eq!(part_in_own_pages(part(page, 3 * page + 5)), 0..2 * page + 5);
        assert_eq!(part_in_own_pages(part(1, page + 1)), 0..0);
        assert_eq!(part_in_own_pages(&vec![0; 3 * page][..]), 0..0);
        let window = Allocation::new(page).unwrap();
        keep_shared(window.as_ptr());
        assert_eq!(part_in_own_pages(std::ptr::slice_from_raw_parts(window.as_ptr(), page)), 0..0);

        let (file, offset) = place(&allocation, 0, 1).unwrap();
        rustix::io::pwrite(file, &vec![1; 3 * page + 5], offset).unwrap();
        // SAFETY: they are whole pages and the allocation's end, and nothing uses them.
        unsafe { make_private(part(page, 3 * page + 5)) };
        rustix::io::pwrite(file, &vec![2; 3 * page + 5], offset).unwrap();
        // SAFETY: all of the allocation.
        let bytes = unsafe { &*part(0, 3 * page + 5) };
        assert_eq!(bytes, [vec![2; page], vec![1; 2 * page + 5]].concat());
        assert!(place(&allocation, 0, 1).is_none());
    }

    #[test]
    fn other_memory_is_not_taken_for_shared() {
        let _alone = alone();
        let allocation = Allocation::new(1).unwrap();
        assert!(place(&allocation, 0, allocation.mapped_len).is_some());
        assert!(place(&allocation, 1, allocation.mapped_len).is_none());
        assert!(matches!(kind_of([0; 8].as_ptr(), 8), MemoryKind::Host));
    }

    #[test]
    fn more_than_the_host_has_is_refused() {
        for len in [1 << 46, usize::MAX] {
            let error = Allocation::new(len).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Exhausted);
            assert!(error.to_string().contains(&len.to_string()));
        }
    }
}
