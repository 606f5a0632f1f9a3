//! The window that rows are written into.
//!
//! A rank's part is a *slot* for each rank that writes to it. A slot is two *areas* for dispatches
//! and two for combines, so that a writer which is one call ahead need not wait for the reader.
//! Pages that are never written take no memory.

use std::time::Duration;

use weftlink_collectives::Communicator;
use weftlink_engine::{Result, Window};

use super::Direction;

/// No two writers share a cache line, nor a pair of them that is fetched together.
const AREA_ALIGNMENT: usize = 128;

pub(super) struct Slots {
    pub(super) window: Window,
    /// How many rows an area holds.
    pub(super) capacity: usize,
    /// By direction.
    area_bytes: [usize; 2],
}

impl Slots {
    /// It is a collective. Only the number of `slots` may differ between the ranks.
    pub(super) fn new(
        (communicator, timeout): (&Communicator, Duration),
        slots: usize,
        capacity: usize,
        widths: [usize; 2],
    ) -> Result<Self> {
        let area_bytes = widths.map(|width| (capacity * width).next_multiple_of(AREA_ALIGNMENT));
        let bytes = slots.saturating_mul(2 * (area_bytes[0] + area_bytes[1]));
        let mut window = communicator.window(bytes)?;
        window.set_timeout(timeout);
        Ok(Self { window, capacity, area_bytes })
    }

    /// It saturates, because a peer says which slot is ours, and the window checks what is written.
    pub(super) fn offset(&self, slot: usize, direction: Direction, area: usize) -> usize {
        let [dispatch, combine] = self.area_bytes;
        let within = match direction {
            Direction::Dispatch => area * dispatch,
            Direction::Combine => 2 * dispatch + area * combine,
        };
        slot.saturating_mul(2 * (dispatch + combine)).saturating_add(within)
    }
}
