//! Registrations of callers' buffers that give peers no access, for fabrics that need them.

use rustix::process::{Resource, getrlimit};
use weftlink_transport::{Access, Memory, MemoryKind, RegionId, Transport};

/// Keeps some memory registered until it is given to [`Pins::unpin`].
///
/// After a cancellation that may happen later than the buffer's return to its owner.
pub(super) struct Pin(RegionId);

impl Pin {
    pub(super) fn region(&self) -> RegionId {
        self.0
    }
}

/// One transport's pins.
pub(super) struct Pins {
    largest_piece: usize,
}

impl Pins {
    pub(super) fn new() -> Self {
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        Self { largest_piece: (limit as usize / 8).max(64 << 10) }
    }

    /// The most to pin at once, so that a few transfers fit under a low `ulimit -l`.
    pub(super) fn largest_piece(&self) -> usize {
        self.largest_piece
    }

    /// # Safety
    /// The memory is valid whenever a post or a nested region uses the pin's region.
    pub(super) unsafe fn pin(
        &mut self,
        transport: &mut dyn Transport,
        address: *mut u8,
        len: usize,
    ) -> Option<Pin> {
        let memory = Memory { address, len, kind: MemoryKind::Host };
        // SAFETY: with no access, only posts and nested regions touch the memory.
        unsafe { transport.register(&memory, Access::empty()) }.ok().map(Pin)
    }

    pub(super) fn unpin(&mut self, transport: &mut dyn Transport, pin: Pin) {
        transport.deregister(pin.0);
    }
}
