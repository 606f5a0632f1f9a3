use std::time::Duration;

use crate::rpc;

/// The result of a call of the lock service.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call of the lock service failed. Unless it is [`Call`](Self::Call), nothing was changed.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Others held the lock until the timeout.
    #[error("the lock {name:?} was not free within {after:?}")]
    #[non_exhaustive]
    Timeout {
        /// The lock, or the first of a batch.
        name: String,
        /// The timeout.
        after: Duration,
    },

    /// The server has restarted, and grants nothing until its earlier leases have run out.
    #[error(
        "the lock server has restarted, and grants nothing for another {left:.1?}; wait longer"
    )]
    #[non_exhaustive]
    Recovering {
        /// How long that will still take.
        left: Duration,
    },

    /// The token is not that of a current grant.
    #[error(
        "the lock {name:?} is not held with token {token}: it has been released, its lease has run \
         out, or its server has restarted"
    )]
    #[non_exhaustive]
    NotHeld {
        /// The lock.
        name: String,
        /// The token.
        token: u64,
    },

    /// The server does not have the object.
    #[error("there is no object {name:?}: it has been removed, or its server has restarted")]
    #[non_exhaustive]
    NoObject {
        /// The object.
        name: String,
    },

    /// The request makes no sense, or is past a limit.
    #[error("{0}")]
    Refused(String),

    /// The server did not answer. If the request may have run, a lock that it took is free again
    /// within its lease.
    #[error(transparent)]
    Call(#[from] rpc::Error),
}

/// The same as `Display`, so that `unwrap` and `main` show the cause and the remedy.
impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}
