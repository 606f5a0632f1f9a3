bitflags::bitflags! {
    /// What a transport does beyond sending and polling. Its one-sided operations depend on the
    /// memory, so [`remote_access`](crate::Transport::remote_access) gives those.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Capabilities: u32 {
        /// The messages of one link arrive in the order in which they were sent.
        const ORDERED = 1;
        /// Importing a key to [shared](crate::MemoryKind::Shared) memory gives a pointer to it, or
        /// fails if the key has been revoked.
        const MAP = 1 << 1;
        /// Once [`deregister`](crate::Transport::deregister) returns, no peer's operation changes
        /// the region, and none that could have read later contents succeeds. Writes to
        /// [shared](crate::MemoryKind::Shared) memory that are under way are the exception.
        const REVOKE = 1 << 2;
        /// Once [`disconnect`](crate::Transport::disconnect) returns, the same holds for all that
        /// comes over that link, and no local buffer of an operation on it is touched.
        const ABORT = 1 << 3;
        /// [`register_within`](crate::Transport::register_within) costs much less than
        /// [`register`](crate::Transport::register).
        const NEST = 1 << 4;
    }
}

/// The time of a transfer, as a straight line through its size. These are constants of the
/// fabric, never timings of this run, so that every rank draws the same conclusions from them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CostLine {
    /// Nanoseconds that an empty transfer takes.
    pub fixed_ns: f64,
    /// Bytes per nanosecond, which is also GB/s.
    pub bytes_per_ns: f64,
}

impl CostLine {
    /// Nanoseconds to move `bytes`.
    pub fn time_ns(&self, bytes: usize) -> f64 {
        self.fixed_ns + bytes as f64 / self.bytes_per_ns
    }
}

/// A transport's capabilities, limits and costs. They never change while it is open.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attributes {
    /// What it does beyond sending and polling.
    pub capabilities: Capabilities,
    /// The largest payload of one message: at least 1,024 bytes, and the same at both ends.
    pub max_payload: usize,
    /// The largest read or write.
    pub max_transfer: usize,
    /// Whether the local side of a one-sided operation must lie in a registered region.
    pub needs_local_region: bool,
    /// Whether an idle [`poll`](crate::Transport::poll) makes a system call. The engine keeps
    /// such a transport off the path of the others while it has no traffic.
    pub poll_enters_kernel: bool,
    /// Whether a read or a write may have to wait until its target polls.
    pub target_must_poll: bool,
    /// The cost of moving bytes from one buffer to another as messages.
    pub message_cost: CostLine,
    /// The cost of moving heap memory by a read or a write, with its registration.
    pub one_sided_cost: CostLine,
}

impl Attributes {
    /// A transport with no optional capability. Set the other fields afterwards.
    pub fn new(max_payload: usize, message_cost: CostLine) -> Self {
        Self {
            capabilities: Capabilities::empty(),
            max_payload,
            max_transfer: usize::MAX,
            needs_local_region: false,
            poll_enters_kernel: false,
            target_must_poll: true,
            message_cost,
            one_sided_cost: message_cost,
        }
    }
}
