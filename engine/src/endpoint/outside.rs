//! Sleeping outside the engine, for a caller that waits for descriptors of its own as well.

use std::os::fd::RawFd;

use super::{Endpoint, PeerId};

impl Endpoint {
    /// Prepares to sleep, and adds the descriptors to sleep on, which live as long as the endpoint.
    /// Returns `None` if there is work to do first, and otherwise whether they cover every lane.
    #[doc(hidden)]
    pub fn prepare_to_sleep(&mut self, handles: &mut impl Extend<RawFd>) -> Option<bool> {
        self.arm(handles)
    }

    /// Takes note of whatever has ended a sleep. Call [`progress`](Self::progress) next.
    #[doc(hidden)]
    pub fn wake_up(&mut self) {
        self.maintain_now();
    }

    /// The longest message to a peer that leaves in one piece, or not at all.
    #[doc(hidden)]
    pub fn longest_whole_message(&self, peer: PeerId) -> Option<usize> {
        let lane = &self.lanes[self.lane_to(peer).ok()?];
        Some(lane.fragment.min(lane.eager_limit))
    }
}
