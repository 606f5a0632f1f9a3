use std::time::{Duration, Instant};

/// What an endpoint takes from its host, other than its transports. A simulation supplies its own,
/// and so decides all that happens.
pub trait Environment: Send + Sync {
    /// The time.
    fn now(&self) -> Instant;

    /// Returns when a transport may have an event, or after `longest`.
    fn sleep(&self, longest: Duration);

    /// The id of a new endpoint. Their order decides which end of a link selects it.
    fn endpoint_id(&self) -> [u8; 16];
}
