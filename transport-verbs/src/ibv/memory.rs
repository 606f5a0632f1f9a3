//! Registered memory.

use std::io;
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
        let calls = domain.calls();
        // SAFETY: the caller's promise, and the domain is kept.
        unsafe {
            let region =
                calls.ibv_reg_mr_iova2(domain.handle.as_ptr(), address.cast(), len, base, flags);
            let handle = Handle::new(region, calls.ibv_dereg_mr)?;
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
