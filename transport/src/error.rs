use std::fmt::Display;
use std::sync::Arc;

/// The result of a transport call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong in a transport, for code to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The backend cannot run here: a library, device or permission is missing.
    Unavailable,
    /// The transport does not offer this operation, or not on this memory.
    Unsupported,
    /// An argument breaks the trait's rules: a malformed address or key, a stale id, a payload
    /// above the limit.
    Invalid,
    /// A key is wrong or revoked, or an access is out of bounds or not permitted.
    Access,
    /// No link could be made to the address.
    Unreachable,
    /// The link has ended.
    Closed,
    /// The peer broke the wire format, or speaks another version of it.
    Protocol,
    /// Descriptors, memory or a table ran out.
    Exhausted,
    /// Any other failure of the system or the device.
    System,
}

/// A transport's failure: a kind, and a message that names the cause and the remedy.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

/// The same as `Display`, so that `unwrap` and `main` show the cause and the remedy.
impl std::fmt::Debug for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, formatter)
    }
}

impl Error {
    /// An error of this kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string().into() }
    }

    /// A system call that failed while trying to do `action`, such as "open a socket".
    #[cold]
    pub fn system(action: impl Display, cause: impl Into<std::io::Error>) -> Self {
        use rustix::io::Errno;
        let cause = cause.into();
        let (kind, remedy) = match Errno::from_io_error(&cause) {
            Some(Errno::MFILE | Errno::NFILE) => (ErrorKind::Exhausted, "; raise `ulimit -n`"),
            Some(Errno::NOMEM | Errno::NOBUFS | Errno::NOSPC) => {
                (ErrorKind::Exhausted, "; free some memory, or raise the memory limit")
            }
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format_args!("cannot {action}: {cause}{remedy}"))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
