//! Memory to register, with guard bytes on both sides.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use super::lockstep::Checked;
use crate::{Error, Memory, MemoryKind};

/// A multiple of every page size.
const PAGE: usize = 64 << 10;
/// It leaves a region aligned for atomics, and no better.
const GUARD_BYTES: usize = 136;
const GUARD: u8 = 0xa5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Host,
    Shared,
}

/// Transports change it at any time, so it is only ever copied from and to.
pub(super) struct Buffer {
    mapping: *mut u8,
    mapping_len: usize,
    /// The mapping starts one page into it, to show up a backend that ignores offsets.
    file: Option<OwnedFd>,
    pub(super) len: usize,
}

pub(super) fn noise(seed: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

impl Buffer {
    pub(super) fn zeroed(kind: Kind, len: usize) -> Checked<Self> {
        let buffer = Self::map(kind, len).map_err(|cause| Error::system("map a buffer", cause))?;
        for start in [0, GUARD_BYTES + len] {
            // SAFETY: both guards lie in the mapping.
            unsafe { buffer.mapping.add(start).write_bytes(GUARD, GUARD_BYTES) };
        }
        Ok(buffer)
    }

    fn map(kind: Kind, len: usize) -> rustix::io::Result<Self> {
        let mapping_len = (len + 2 * GUARD_BYTES).next_multiple_of(PAGE);
        let (anywhere, rights) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        if kind == Kind::Host {
            // SAFETY: a new mapping, where the kernel chooses.
            let mapping = unsafe {
                rustix::mm::mmap_anonymous(anywhere, mapping_len, rights, MapFlags::PRIVATE)
            }?;
            return Ok(Self { mapping: mapping.cast(), mapping_len, file: None, len });
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = rustix::fs::memfd_create("weftlink-conformance", flags)?;
        rustix::fs::ftruncate(&file, (PAGE + mapping_len) as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        // SAFETY: as above.
        let mapping = unsafe {
            rustix::mm::mmap(anywhere, mapping_len, rights, MapFlags::SHARED, &file, PAGE as u64)
        }?;
        Ok(Self { mapping: mapping.cast(), mapping_len, file: Some(file), len })
    }

    pub(super) fn memory(&self) -> Memory<'_> {
        let kind = self.file.as_ref().map_or(MemoryKind::Host, |file| MemoryKind::Shared {
            file: file.as_fd(),
            offset: (PAGE + GUARD_BYTES) as u64,
            allocation: PAGE as u64..(PAGE + self.mapping_len) as u64,
        });
        Memory { address: self.at(&(0..self.len)), len: self.len, kind }
    }

    /// The same with its guards, as memory to pin.
    pub(super) fn surroundings(&self) -> Memory<'_> {
        Memory { address: self.mapping, len: self.len + 2 * GUARD_BYTES, kind: MemoryKind::Host }
    }

    /// The address of a range, which must lie in the buffer.
    pub(super) fn at(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len);
        self.mapping.wrapping_add(GUARD_BYTES + range.start)
    }

    pub(super) fn load(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: `at` checks the range.
        unsafe { copy_out(self.at(&range), range.len()) }
    }

    pub(super) fn store(&self, offset: usize, bytes: &[u8]) {
        let start = self.at(&(offset..offset + bytes.len()));
        // SAFETY: `at` checks the range, and no slice of the buffer exists.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    pub(super) fn fill(&self, byte: u8) {
        // SAFETY: `at` checks the range.
        unsafe { self.at(&(0..self.len)).write_bytes(byte, self.len) };
    }

    /// Checks the guards, and that the buffer holds `expected` at `offset`.
    pub(super) fn check(&self, offset: usize, expected: &[u8], when: &str) -> Checked {
        for start in [0, GUARD_BYTES + self.len] {
            // SAFETY: both guards lie in the mapping.
            let guard = unsafe { copy_out(self.mapping.add(start), GUARD_BYTES) };
            ensure!(guard == [GUARD; GUARD_BYTES], "a byte outside a region changed {when}");
        }
        let found = self.load(offset..offset + expected.len());
        let first_wrong = || found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        ensure!(found == expected, "byte {} is wrong {when}", offset + first_wrong());
        Ok(())
    }
}

/// # Safety
/// The range must be valid for reads.
pub(super) unsafe fn copy_out(start: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller's promise.
    unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), len) };
    bytes
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and a ring keeps its buffers until its transports are gone.
        // A failure would only leak it.
        let _ = unsafe { rustix::mm::munmap(self.mapping.cast(), self.mapping_len) };
    }
}
