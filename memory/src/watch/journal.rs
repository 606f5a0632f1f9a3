//! The ranges that have lost their pages lately.
//!
//! A thread that unmaps watched memory waits for the monitor, perhaps with the allocator's lock,
//! and the monitor waits for this one. So nothing is allocated or freed under it.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) struct Journal(Mutex<Ring>);

pub(crate) struct Ring {
    ranges: Box<[Range<usize>]>,
    written: usize,
}

impl Ring {
    pub(crate) fn push(&mut self, range: Range<usize>) {
        self.ranges[self.written % Journal::CAPACITY] = range;
        self.written += 1;
    }
}

impl Journal {
    pub(crate) const CAPACITY: usize = 4096;

    pub(super) fn new() -> Self {
        Self(Mutex::new(Ring { ranges: vec![0..0; Self::CAPACITY].into(), written: 0 }))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Ring> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The range that follows the `read` ones. A reader that has fallen too far behind is told
    /// that all memory has changed.
    pub(crate) fn next(&self, read: &mut usize) -> Option<Range<usize>> {
        let ring = self.lock();
        match ring.written - *read {
            0 => None,
            1..=Self::CAPACITY => {
                *read += 1;
                Some(ring.ranges[(*read - 1) % Self::CAPACITY].clone())
            }
            _ => {
                *read = ring.written;
                Some(0..usize::MAX)
            }
        }
    }
}
