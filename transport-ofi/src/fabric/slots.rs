//! The memory that is lent to the provider. A slot is a frame's buffer and an operation's context.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use weftlink_transport::{Access, Error, Result};

use super::endpoint::Endpoint;
use super::sys;

const SLOTS_PER_CHUNK: usize = 32;
/// Far more than are in use, unless thousands of peers have stalled or gone.
pub(super) const MAX_SLOTS: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot(pub(super) usize);

/// A private mapping. Its pages cost nothing until they are used or registered.
struct Mapping {
    start: *mut u8,
    len: usize,
}

impl Mapping {
    fn new(len: usize) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free place.
        let start = unsafe { mmap_anonymous(null_mut(), len, access, MapFlags::PRIVATE) };
        Ok(Self { start: start.map_err(|cause| Error::system("map buffers", cause))?.cast(), len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `Fabric` closes the endpoint first. Unmapping a whole mapping cannot fail.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

pub(super) struct Slots {
    contexts: Mapping,
    /// With their descriptors, where the provider needs them.
    chunks: Vec<(Mapping, *mut c_void)>,
    stride: usize,
    are_registered: bool,
}

impl Slots {
    pub(super) fn new(max_frame: usize, are_registered: bool) -> Result<Self> {
        let contexts = Mapping::new(MAX_SLOTS * size_of::<sys::fi_context2>())?;
        // An odd number of cache lines, lest all slots begin in the same cache set.
        let stride = (max_frame.div_ceil(64) | 1) * 64;
        Ok(Self { contexts, chunks: Vec::new(), stride, are_registered })
    }

    pub(super) fn len(&self) -> usize {
        self.chunks.len() * SLOTS_PER_CHUNK
    }

    /// Adds a chunk, and returns its slots. There must be fewer than `MAX_SLOTS`.
    pub(super) fn grow(
        &mut self,
        endpoint: &mut Endpoint,
    ) -> Result<impl Iterator<Item = Slot> + use<>> {
        assert!(self.len() < MAX_SLOTS);
        let chunk = Mapping::new(SLOTS_PER_CHUNK * self.stride)?;
        let mut descriptor = null_mut();
        if self.are_registered {
            let (access, uses) = (Access::empty(), sys::FI_SEND | sys::FI_RECV);
            // SAFETY: `Fabric` closes the endpoint before it drops the slots.
            descriptor =
                unsafe { endpoint.register(chunk.start, chunk.len, access, uses) }?.descriptor;
        }
        self.chunks.push((chunk, descriptor));
        Ok((self.len() - SLOTS_PER_CHUNK..self.len()).map(Slot))
    }

    /// Gives up the memory, for a provider that may still use it.
    pub(super) fn leak(&mut self) {
        self.chunks.drain(..).for_each(std::mem::forget);
        self.contexts.len = 0;
    }

    /// The slot's buffer and its descriptor.
    #[inline]
    pub(super) fn buffer(&self, slot: Slot) -> (*mut u8, *mut c_void) {
        let (chunk, descriptor) = &self.chunks[slot.0 / SLOTS_PER_CHUNK];
        (chunk.start.wrapping_add(slot.0 % SLOTS_PER_CHUNK * self.stride), *descriptor)
    }

    pub(super) fn context(&self, slot: Slot) -> *mut c_void {
        self.contexts.start.cast::<sys::fi_context2>().wrapping_add(slot.0).cast()
    }

    /// The slot of a completion's context. Injects and peers' writes have none.
    #[inline]
    pub(super) fn find(&self, context: *mut c_void) -> Option<Slot> {
        let offset = context.addr().wrapping_sub(self.contexts.start.addr());
        Some(Slot(offset / size_of::<sys::fi_context2>())).filter(|slot| slot.0 < self.len())
    }
}
