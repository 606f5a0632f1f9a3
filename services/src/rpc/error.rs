//! Why a call failed, and whether it may have run.

use std::fmt::{self, Display};

/// The result of a remote call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What has gone wrong with a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The server has no method of that name.
    UnknownMethod,
    /// The argument or the reply is not of the method's type, or a range or a buffer is wrong.
    Invalid,
    /// The argument or the reply is over the server's limit.
    TooLarge,
    /// The server is full. Try again later.
    Busy,
    /// The server is shutting down.
    ShuttingDown,
    /// No connection could be made.
    NoConnection,
    /// The connection ended during the call.
    ConnectionLost,
    /// The deadline has passed.
    Timeout,
    /// The client has given the call up.
    Cancelled,
    /// The handler returned an error, or gave no reply.
    Failed,
    /// The handler panicked.
    Panicked,
    /// The handle belongs to the process that this one was forked from.
    Forked,
}

/// A call's failure. Its text names the method, the server and the cause.
#[derive(Clone)]
pub struct Error(Box<Details>);

/// The same as `Display`, so that `unwrap` and `main` show the cause and the remedy.
impl fmt::Debug for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

#[derive(Clone, Debug)]
struct Details {
    kind: ErrorKind,
    may_have_run: bool,
    cause: String,
    /// The method and the server, once the error has reached its caller.
    call: Option<String>,
}

impl Error {
    #[cold]
    pub(super) fn new(kind: ErrorKind, may_have_run: bool, cause: impl Display) -> Self {
        Self(Box::new(Details { kind, may_have_run, cause: cause.to_string(), call: None }))
    }

    pub(crate) fn before_running(kind: ErrorKind, cause: impl Display) -> Self {
        Self::new(kind, false, cause)
    }

    pub(crate) fn after_running(kind: ErrorKind, cause: impl Display) -> Self {
        Self::new(kind, true, cause)
    }

    pub(super) fn forked() -> Self {
        let cause = "this is a forked child, and only its parent can use that; make its own";
        Self::before_running(ErrorKind::Forked, cause)
    }

    #[cold]
    pub(super) fn of_call(mut self, method: &str, server: &str) -> Self {
        self.0.call = Some(format!("{method:?} at {server}"));
        self
    }

    /// What has gone wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// False if the handler certainly did not run and never will, so that the call can be repeated
    /// whatever it does. Otherwise it has run at most once, and may still be running.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// The cause alone. For [`ErrorKind::Failed`] it is the handler's own text.
    pub fn cause(&self) -> &str {
        &self.0.cause
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { may_have_run, cause, call, .. } = &*self.0;
        let Some(call) = call else { return formatter.write_str(cause) };
        let fate = if *may_have_run { "failed, and may have run" } else { "did not run" };
        write!(formatter, "the call of {call} {fate}: {cause}")
    }
}

impl std::error::Error for Error {}
