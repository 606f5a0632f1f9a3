//! Test data, and buffers that notice a write past their ends.

use std::fmt::Display;
use std::ops::{Deref, DerefMut, Range};

use weftlink::SharedBuffer;

const GUARD_BYTES: usize = 128;
const GUARD: u8 = 0xa5;

/// Bytes that depend only on the seed, so that a receiver can tell what was sent.
pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    // Repeating is quicker than generating, and no fragment's length is a multiple of a prime.
    let mut period = vec![0; len.min(4093)];
    fastrand::Rng::with_seed(seed).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len().max(1)));
    bytes.truncate(len);
    bytes
}

/// Like `assert_eq`, but shows only the first difference.
#[track_caller]
pub(crate) fn assert_same(got: &[u8], expected: &[u8], what: impl Display) {
    if got != expected {
        assert_eq!(got.len(), expected.len(), "{what}: the lengths differ");
        let at = got.iter().zip(expected).position(|(a, b)| a != b).unwrap();
        panic!("{what}: byte {at} of {} is {:#x}, not {:#x}", got.len(), got[at], expected[at]);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Memory {
    Heap,
    /// On the heap, at an odd address.
    Odd,
    Shared,
    SharedOdd,
}

/// Bytes between two guards, which are checked when it is dropped.
pub(crate) struct Guarded {
    storage: Box<dyn DerefMut<Target = [u8]>>,
    inside: Range<usize>,
}

impl Guarded {
    pub(crate) fn new(len: usize, memory: Memory) -> Self {
        let total = len + 3 * GUARD_BYTES;
        let mut storage: Box<dyn DerefMut<Target = [u8]>> = match memory {
            Memory::Heap | Memory::Odd => Box::new(vec![0; total]),
            Memory::Shared | Memory::SharedOdd => Box::new(SharedBuffer::zeroed(total).unwrap()),
        };
        storage.fill(GUARD);
        let is_odd = matches!(memory, Memory::Odd | Memory::SharedOdd);
        let start = GUARD_BYTES + storage.as_ptr().align_offset(8) + usize::from(is_odd);
        Self { storage, inside: start..start + len }
    }

    pub(crate) fn holding(bytes: &[u8], memory: Memory) -> Self {
        let mut buffer = Self::new(bytes.len(), memory);
        buffer.copy_from_slice(bytes);
        buffer
    }

    /// Whether nothing has been written from `start` on.
    pub(crate) fn is_untouched_from(&self, start: usize) -> bool {
        self[start..].iter().all(|&byte| byte == GUARD)
    }
}

impl Deref for Guarded {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.inside.clone()]
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.storage[self.inside.clone()]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let (before, after) =
            (&self.storage[..self.inside.start], &self.storage[self.inside.end..]);
        let intact = before.iter().chain(after).all(|&byte| byte == GUARD);
        assert!(intact || std::thread::panicking(), "a byte outside a buffer has changed");
    }
}
