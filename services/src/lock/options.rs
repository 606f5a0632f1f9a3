use std::time::Duration;

/// How a lock is to be taken. By default it is exclusive, with a lease of 10 s.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(super) is_shared: bool,
    pub(super) is_fair: bool,
    pub(super) owner: Option<u64>,
    pub(super) lease: Duration,
    pub(super) timeout: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The defaults.
    pub const fn new() -> Self {
        let lease = Duration::from_secs(10);
        Self { is_shared: false, is_fair: false, owner: None, lease, timeout: None }
    }

    /// For reading: any number can hold it so, while nobody holds it exclusively.
    pub const fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// First come, first served: this request passes none that waits, and none passes it. Otherwise
    /// a reader joins those that hold the lock, even if a writer is waiting.
    pub const fn fair(self) -> Self {
        Self { is_fair: true, ..self }
    }

    /// Lets the same `owner` of the same client take it again while it holds it. Each of those grants
    /// has the first one's token, and a release of its own. The number is the caller's choice, such as
    /// a thread's or a transaction's.
    pub const fn reentrant(self, owner: u64) -> Self {
        Self { owner: Some(owner), ..self }
    }

    /// How long it is held unless it is renewed: from 1 ms up to the server's limit.
    pub const fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// How long to wait for it. The default is `WEFTLINK_TIMEOUT`.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}
