//! Pinned host memory, and asynchronous copies between it and a GPU.

use std::ptr::{null_mut, slice_from_raw_parts_mut};

use rustix::mm::{MapFlags, ProtFlags};
use weftlink_transport::{Error, Result};

use super::{Copier, Gpu};

/// Which way a copy goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the GPU into a slot.
    ToHost,
    /// From a slot to the GPU.
    ToDevice,
}

/// Slots of pinned memory, each with at most one copy under way. The copies wait for none of the
/// program's kernels, which may be waiting for them. Dropping it waits for the copies.
pub struct Stager {
    /// First, so that the memory is unpinned before it is unmapped.
    copier: Box<dyn Copier>,
    memory: Mapping,
    slot_len: usize,
    is_copying: Box<[bool]>,
}

/// Ours and not the runtime's, so that it stays valid if the program resets the device.
struct Mapping(*mut [u8]);

// SAFETY: it owns its pages.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours. A failure would only leak it.
        let _ = unsafe { rustix::mm::munmap(self.0.cast(), self.0.len()) };
    }
}

impl Stager {
    /// Pins the slots. That may wait for the GPU's running kernels.
    ///
    /// # Errors
    /// If the system or the runtime refuses.
    pub fn new(gpu: Gpu, slots: usize, slot_len: usize) -> Result<Self> {
        let (len, rights) = (slots * slot_len, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: a new mapping, where the kernel chooses.
        let start =
            unsafe { rustix::mm::mmap_anonymous(null_mut(), len, rights, MapFlags::PRIVATE) }
                .map_err(|cause| Error::system("map staging buffers", cause))?;
        let memory = Mapping(slice_from_raw_parts_mut(start.cast(), len));
        // SAFETY: the copier is dropped before the mapping.
        let copier = unsafe { gpu.driver().copier(memory.0, slots) }?;
        Ok(Self { copier, memory, slot_len, is_copying: vec![false; slots].into() })
    }

    /// A slot's bytes.
    ///
    /// # Panics
    /// If its copy has not been seen to end.
    pub fn bytes(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.is_copying[slot]);
        // SAFETY: the slot lies within the mapping, and no copy uses it.
        unsafe { &mut *self.slot(slot) }
    }

    fn slot(&self, slot: usize) -> *mut [u8] {
        let start = self.memory.0.cast::<u8>().wrapping_add(slot * self.slot_len);
        slice_from_raw_parts_mut(start, self.slot_len)
    }

    /// Starts a copy between the start of a slot and `device`.
    ///
    /// # Errors
    /// If the runtime fails. No copy is then under way.
    ///
    /// # Safety
    /// `device` is memory of the GPU, and stays valid for the copy until that has ended.
    pub unsafe fn start(
        &mut self,
        slot: usize,
        direction: Direction,
        device: *mut [u8],
    ) -> Result<()> {
        assert!(!self.is_copying[slot] && (1..=self.slot_len).contains(&device.len()));
        // SAFETY: the caller's promise, and the slot is long enough and free.
        unsafe { self.copier.start(slot, direction, slot * self.slot_len, device) }?;
        self.is_copying[slot] = true;
        Ok(())
    }

    /// How a slot's copy has ended, if it has.
    pub fn test(&mut self, slot: usize) -> Option<Result<()>> {
        let is_done = if self.is_copying[slot] { self.copier.is_done(slot) } else { Ok(true) };
        self.is_copying[slot] = is_done == Ok(false);
        (!self.is_copying[slot]).then(|| is_done.map(drop))
    }

    /// Waits until a slot's copy has ended.
    ///
    /// # Errors
    /// If it has failed.
    pub fn wait(&mut self, slot: usize) -> Result<()> {
        if std::mem::take(&mut self.is_copying[slot]) { self.copier.wait(slot) } else { Ok(()) }
    }
}

impl Drop for Stager {
    fn drop(&mut self) {
        (0..self.is_copying.len()).for_each(|slot| drop(self.wait(slot)));
    }
}
