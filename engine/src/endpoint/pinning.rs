//! Registrations of callers' buffers that give peers no access, for fabrics that need them.

use weftlink_memory::{PinningLimits, RegistrationCache};
use weftlink_transport::{RegionId, Transport};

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
    cache: RegistrationCache,
    largest_piece: usize,
}

impl Pins {
    pub(super) fn new(limits: PinningLimits) -> Self {
        Self { cache: RegistrationCache::new(limits), largest_piece: limits.largest_piece }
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
        self.cache.pin(transport, address, len).ok().map(Pin)
    }

    pub(super) fn misses(&self) -> u64 {
        self.cache.misses()
    }

    pub(super) fn unpin(&mut self, transport: &mut dyn Transport, pin: Pin) {
        self.cache.unpin(transport, pin.0);
    }

    pub(super) fn maintain(&mut self, transport: &mut dyn Transport) {
        self.cache.maintain(transport);
    }
}
