//! What one agent needs to know of another.

use weftlink_engine::{Error, ListenerTicket, Result};

/// Where an [`Agent`](super::Agent) listens, and the key to it. Whoever has it, and the agent's
/// secret, can connect.
#[derive(Clone, Copy, Debug)]
pub struct Ticket(pub(super) ListenerTicket);

impl Ticket {
    /// Its length as bytes.
    pub const BYTES: usize = ListenerTicket::BYTES;

    /// Its bytes, which any host can read.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0.to_bytes()
    }

    /// Reads what [`to_bytes`](Self::to_bytes) gave.
    ///
    /// # Errors
    /// [`Error::Argument`] if the bytes are something else, are damaged, or have another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let ticket = ListenerTicket::from_bytes(bytes);
        ticket.map(Self).map_err(|cause| Error::Argument(cause.to_string()))
    }
}
