//! A grant is a region's description, in the link's shared memory, for as long as the peer may
//! use the region. Nothing can stop a process from reading another's memory, so the reader checks
//! afterwards that the grant still stands.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use bytemuck::{Pod, Zeroable};

/// The grants that one end of a link can have out.
pub(crate) const GRANTS: usize = 256;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Terms {
    /// In the owner's address space.
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) access: u64,
    /// The inode of the memfd that holds the region, or 0.
    pub(crate) file: u64,
    pub(crate) file_offset: u64,
    pub(crate) allocation_start: u64,
    pub(crate) allocation_end: u64,
}

#[repr(C)]
pub(crate) struct Grant {
    /// Never the same twice, and 0 while the grant is free.
    pub(crate) serial: AtomicU64,
    terms: [AtomicU64; 7],
}

impl Grant {
    pub(crate) fn issue(&self, serial: u64, terms: Terms) {
        for (shared, value) in self.terms.iter().zip(bytemuck::cast::<_, [u64; 7]>(terms)) {
            shared.store(value, Relaxed);
        }
        self.serial.store(serial, Release);
    }

    pub(crate) fn revoke(&self) {
        self.serial.store(0, Relaxed);
        // Whoever sees the region's next contents must see this too.
        fence(SeqCst);
    }

    /// Whether the grant stood during all earlier reads.
    pub(crate) fn stands(&self, serial: u64) -> bool {
        fence(Acquire);
        serial != 0 && self.serial.load(Acquire) == serial
    }

    pub(crate) fn terms(&self, serial: u64) -> Option<Terms> {
        let stood = self.stands(serial);
        let terms = bytemuck::cast(self.terms.each_ref().map(|shared| shared.load(Relaxed)));
        (stood && self.stands(serial)).then_some(terms)
    }
}
