//! Registered memory.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::sync::Arc;

use rustix::mm::{Advice, MapFlags, ProtFlags};
use weftlink_transport::{Error, Result};

use super::{Creator, Domain, Handle, pinning_error, sys};

pub(crate) struct Registration {
    pub(super) handle: Handle<sys::ibv_mr>,
    _domain: Arc<Domain>,
    /// The address by which work requests, ours and peers', name the first byte.
    pub(crate) base: u64,
    pub(crate) local_key: u32,
    pub(crate) remote_key: u32,
}

impl Registration {
    /// `base` must have the offset in a page that `address` has.
    ///
    /// # Safety
    /// The memory stays valid for `flags` for as long as the device can be asked to use it.
    pub(crate) unsafe fn new(
        domain: &Arc<Domain>,
        (address, len): (*mut u8, usize),
        base: u64,
        flags: sys::ibv_access_flags,
    ) -> io::Result<Self> {
        let (calls, handle) = (domain.calls(), domain.handle.as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            Self::adopt(
                domain,
                calls.ibv_reg_mr_iova2(handle, address.cast(), len, base, flags),
                base,
            )
        }
    }

    /// `base` must have the offset in a page that `offset` has. `flags` allow no window.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub(crate) unsafe fn of_dma_buf(
        domain: &Arc<Domain>,
        (file, offset, len): (BorrowedFd<'_>, u64, usize),
        base: u64,
        flags: sys::ibv_access_flags,
    ) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::import(domain, (file.as_raw_fd(), offset, len), base, flags) }
    }

    /// Whether the kernel and the driver know dma-bufs. If they do, they find fault with the file.
    pub(crate) fn takes_dma_bufs(domain: &Arc<Domain>) -> bool {
        // SAFETY: there is no such descriptor, so nothing is registered.
        let refusal = unsafe { Self::import(domain, (-1, 0, 0), 0, 0) }.err();
        let code = refusal.and_then(|cause| cause.raw_os_error());
        !matches!(code, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT))
    }

    unsafe fn import(
        domain: &Arc<Domain>,
        (file, offset, len): (RawFd, u64, usize),
        base: u64,
        flags: sys::ibv_access_flags,
    ) -> io::Result<Self> {
        let (calls, handle) = (domain.calls(), domain.handle.as_ptr());
        // SAFETY: the caller's promise.
        unsafe {
            Self::adopt(
                domain,
                calls.ibv_reg_dmabuf_mr(handle, offset, len, base, file, flags as _),
                base,
            )
        }
    }

    /// Takes what a registration has just returned.
    unsafe fn adopt(domain: &Arc<Domain>, region: *mut sys::ibv_mr, base: u64) -> io::Result<Self> {
        // SAFETY: the caller's promise, and the domain is kept.
        unsafe {
            let handle = Handle::new(region, domain.calls().ibv_dereg_mr)?;
            let (local_key, remote_key) = ((*region).lkey, (*region).rkey);
            Ok(Self { handle, _domain: domain.clone(), base, local_key, remote_key })
        }
    }

    pub(crate) fn failure(len: usize, cause: io::Error) -> Error {
        pinning_error(format_args!("register {len} bytes"), cause)
    }
}

/// Registered buffers of one size.
pub(crate) struct Slots {
    /// Declared first, so that the device lets go of the memory before it is unmapped.
    pub(crate) registration: Registration,
    mapping: Mapping,
    slot_len: usize,
}

impl Slots {
    pub(crate) fn new(
        domain: &Arc<Domain>,
        count: usize,
        slot_len: usize,
        flags: sys::ibv_access_flags,
    ) -> Result<Self> {
        let len = count * slot_len;
        let mapping = Mapping::new(len).map_err(|cause| Error::system("map buffers", cause))?;
        let flags = flags | sys::IBV_ACCESS_LOCAL_WRITE;
        // SAFETY: the mapping outlives the registration.
        let registration =
            unsafe { Registration::new(domain, (mapping.start, len), mapping.start as u64, flags) }
                .map_err(|cause| Registration::failure(len, cause))?;
        Ok(Self { registration, mapping, slot_len })
    }

    /// The address of a range of a slot.
    #[inline]
    pub(crate) fn at(&self, slot: u32, offset: usize, len: usize) -> *mut u8 {
        let start = slot as usize * self.slot_len + offset;
        assert!(offset + len <= self.slot_len && start + len <= self.mapping.len);
        self.mapping.start.wrapping_add(start)
    }

    /// The same range, for a work request.
    #[inline]
    pub(crate) fn segment(&self, slot: u32, offset: usize, len: usize) -> sys::ibv_sge {
        let addr = self.at(slot, offset, len) as u64;
        sys::ibv_sge { addr, length: len as u32, lkey: self.registration.local_key }
    }
}

struct Mapping {
    start: *mut u8,
    len: usize,
    creator: Creator,
}

// SAFETY: it owns its pages.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(len: usize) -> rustix::io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, where the kernel chooses.
        let start =
            unsafe { rustix::mm::mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE) }?;
        let mapping = Self { start: start.cast(), len, creator: Creator::this_process() };
        // SAFETY: this changes nothing here. It spares a fork from copying the pages.
        unsafe { rustix::mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.creator.is_this_process() {
            // SAFETY: the mapping is ours. A failure would only leak it.
            let _ = unsafe { rustix::mm::munmap(self.start.cast(), self.len) };
        }
    }
}
