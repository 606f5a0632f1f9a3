use std::fmt;
use std::time::Duration;

use weftlink_transport::settings::SettingError;

/// The result of a Weftlink call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a peer is called in errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PeerName {
    /// Its rank in the job.
    Rank(usize),
    /// It belongs to no job. The number is part of its endpoint's random id.
    Unranked(u64),
    /// The server that this rank has handed a communicator's collectives to.
    OffloadServer,
}

impl PeerName {
    /// Such as "rank 1 and rank 2". Of a long list it gives the first few, and a count.
    #[doc(hidden)]
    pub fn list(names: &[Self]) -> String {
        const MOST_LISTED: usize = 16;
        let mut words = Vec::from_iter(names.iter().take(MOST_LISTED).map(Self::to_string));
        words.extend(
            (names.len() > MOST_LISTED).then(|| format!("{} more", names.len() - MOST_LISTED)),
        );
        match words.split_last() {
            Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(", ")),
            _ => words.concat(),
        }
    }
}

impl fmt::Display for PeerName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => write!(formatter, "rank {rank}"),
            Self::Unranked(id) => write!(formatter, "peer {id:016x}"),
            Self::OffloadServer => formatter.write_str("the offload server"),
        }
    }
}

/// Why a job could not start. Its text names the cause and the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct StartUpError(weftlink_bootstrap::Error);

impl StartUpError {
    /// Whether the time ran out before every rank, or the launcher, had been heard from.
    pub fn is_timeout(&self) -> bool {
        use weftlink_bootstrap::Error::{LauncherTimeout, Timeout, Unreachable};
        matches!(self.0, Timeout { .. } | LauncherTimeout { .. } | Unreachable { .. })
    }
}

/// Everything that can go wrong, with the value or the rank at fault.
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A call named a rank that does not exist.
    #[error("rank {rank} is out of range: the ranks are 0 to {}", size - 1)]
    #[non_exhaustive]
    RankOutOfRange {
        /// The rank that was named.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },

    /// The buffers of one call do not suit each other. Nothing was sent.
    #[error("lengths do not agree: {0}")]
    Length(String),

    /// The operation is not defined for the element type. Nothing was sent.
    #[error("{0}")]
    UnsupportedOp(String),

    /// A list of ranks, or another argument, makes no sense. Nothing was sent.
    #[error("{0}")]
    Argument(String),

    /// The user's own operation panicked, which ended its collective.
    #[error("the user's operation panicked during a reduction")]
    OperationPanicked,

    /// This rank cancelled a request, or a collective by leaving its scope with an error or a panic.
    #[error("{0} was cancelled before it had ended")]
    Cancelled(String),

    /// The ranks made different collective calls.
    #[error("the ranks' calls do not agree: {0}")]
    Mismatch(String),

    /// A message is larger than the buffer that was to receive it. The buffer is unchanged, and
    /// the message waits for another receive.
    #[error(
        "a message of {bytes} bytes from {peer} does not fit a buffer of {capacity} bytes; \
         receive it into a larger one"
    )]
    #[non_exhaustive]
    MessageTooLarge {
        /// Its sender.
        peer: PeerName,
        /// Its length.
        bytes: usize,
        /// The buffer's length in bytes.
        capacity: usize,
    },

    /// An access does not lie within a window. Nothing was changed.
    #[error(
        "{bytes} bytes at offset {offset} lie outside the {window_bytes}-byte window of {peer}"
    )]
    #[non_exhaustive]
    OutsideWindow {
        /// The window's owner.
        peer: PeerName,
        /// Where the access starts, in bytes.
        offset: usize,
        /// Its length.
        bytes: usize,
        /// The window's length.
        window_bytes: usize,
    },

    /// An atomic operation's word is not aligned. Nothing was changed.
    #[error("an atomic operation needs an offset that is a multiple of 8, and {offset} is not")]
    #[non_exhaustive]
    Misaligned {
        /// The offset, in bytes.
        offset: usize,
    },

    /// The owner has dropped its part of a window.
    #[error("{peer} has dropped its window; call a barrier before dropping one")]
    #[non_exhaustive]
    WindowClosed {
        /// The owner.
        peer: PeerName,
    },

    /// A peer has finished, died or become unreachable.
    #[error("{peer} is gone: {cause}")]
    #[non_exhaustive]
    PeerLost {
        /// The peer.
        peer: PeerName,
        /// How that showed.
        cause: String,
    },

    /// A connection to a listener or a server could not be made.
    #[error("no connection could be made with {socket}: {cause}")]
    #[non_exhaustive]
    NoConnection {
        /// The other end's socket.
        socket: std::net::SocketAddr,
        /// Why.
        cause: String,
    },

    /// A peer gave up its side of this transfer or collective.
    #[error("{peer} gave up: {cause}")]
    #[non_exhaustive]
    Abandoned {
        /// The peer.
        peer: PeerName,
        /// Its reason.
        cause: String,
    },

    /// A blocking call took longer than the timeout, and was cancelled.
    #[error(
        "timed out after {after:?} waiting for {waiting_for}; \
         raise WEFTLINK_TIMEOUT if it is only slow"
    )]
    #[non_exhaustive]
    Timeout {
        /// The timeout.
        after: Duration,
        /// What had not happened, and at which rank.
        waiting_for: String,
        /// The ranks that had not done their part, as far as this one could find out.
        absent: Box<[PeerName]>,
    },

    /// A handle was used in a child of the process that made it. The parent's job is unharmed.
    #[error("this is a forked child, and only its parent can use that job; start a job of its own")]
    Forked,

    /// A request was cancelled, or has already been waited for.
    #[error("the request was cancelled, or has already been waited for")]
    StaleRequest,

    /// Too many requests are unfinished.
    #[error("{limit} requests are unfinished, which is the limit; wait for some")]
    #[non_exhaustive]
    TooManyRequests {
        /// The limit.
        limit: usize,
    },

    /// No backend of this build has that name.
    #[error(
        "there is no backend named {name:?}; this build has: {}. Each is a feature of the crate",
        known.join(", ")
    )]
    #[non_exhaustive]
    UnknownBackend {
        /// The name that was asked for.
        name: String,
        /// The names that exist.
        known: Vec<String>,
    },

    /// A backend that was asked for cannot be used here.
    #[error("backend {name} is unavailable: {cause}")]
    #[non_exhaustive]
    BackendUnavailable {
        /// Its name.
        name: String,
        /// Why, and what to do about it.
        cause: weftlink_transport::Error,
    },

    /// A setting is malformed.
    #[error(transparent)]
    Setting(#[from] SettingError),

    /// The job could not start.
    #[error(transparent)]
    StartUp(StartUpError),

    /// Bytes that should describe a peer or a window do not.
    #[error("{0}")]
    Malformed(String),

    /// The system or a device refused.
    #[error(transparent)]
    System(#[from] weftlink_transport::Error),
}

/// The same as `Display`, so that `unwrap` and `main` show the cause and the remedy.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl Error {
    /// For the layers above, which cannot name the variant's fields.
    #[doc(hidden)]
    pub fn rank_out_of_range(rank: usize, size: usize) -> Self {
        Self::RankOutOfRange { rank, size }
    }

    /// The same, for [`Error::Abandoned`].
    #[doc(hidden)]
    pub fn abandoned(peer: PeerName, cause: impl fmt::Display) -> Self {
        Self::Abandoned { peer, cause: cause.to_string() }
    }

    /// The same, for [`Error::PeerLost`].
    #[doc(hidden)]
    pub fn peer_lost(peer: PeerName, cause: impl fmt::Display) -> Self {
        Self::PeerLost { peer, cause: cause.to_string() }
    }

    /// The same, for [`Error::NoConnection`].
    #[doc(hidden)]
    #[cold]
    pub fn no_connection(socket: std::net::SocketAddr, cause: impl fmt::Display) -> Self {
        Self::NoConnection { socket, cause: cause.to_string() }
    }

    /// The same, for [`Error::Timeout`].
    #[doc(hidden)]
    pub fn timeout(after: Duration, waiting_for: String, absent: &[PeerName]) -> Self {
        Self::Timeout { after, waiting_for, absent: absent.into() }
    }

    /// An allocation that was to do `action` has failed.
    #[doc(hidden)]
    #[cold]
    pub fn out_of_memory(action: impl fmt::Display) -> Self {
        weftlink_transport::Error::system(action, rustix::io::Errno::NOMEM).into()
    }
}

#[doc(hidden)]
impl From<weftlink_bootstrap::Error> for Error {
    fn from(error: weftlink_bootstrap::Error) -> Self {
        use weftlink_bootstrap::Error::{BadId, NoSuchRank, Setting};
        match error {
            Setting(error) => Self::Setting(error),
            BadId { .. } | NoSuchRank { .. } => Self::Argument(error.to_string()),
            error => Self::StartUp(StartUpError(error)),
        }
    }
}
