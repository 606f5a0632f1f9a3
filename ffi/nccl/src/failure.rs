//! Result codes with their causes, and the boundary that no panic crosses.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use weftlink::Error;
use weftlink::transport::ErrorKind;

use crate::abi::{
    Code, ncclInternalError, ncclInvalidArgument, ncclInvalidUsage, ncclRemoteError, ncclSuccess,
    ncclSystemError,
};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// One word, so that results stay in registers.
#[derive(Clone, Debug)]
pub(crate) struct Failure(Arc<(Code, String)>);

impl Failure {
    #[cold]
    pub(crate) fn new(code: Code, cause: impl Display) -> Self {
        Self(Arc::new((code, cause.to_string())))
    }

    #[cold]
    pub(crate) fn argument(cause: impl Display) -> Self {
        Self::new(ncclInvalidArgument, cause)
    }

    #[cold]
    pub(crate) fn usage(cause: impl Display) -> Self {
        Self::new(ncclInvalidUsage, cause)
    }

    /// The same, after some words on where it happened.
    #[cold]
    pub(crate) fn at(&self, place: impl Display) -> Self {
        Self::new(self.0.0, format_args!("{place}: {self}"))
    }
}

impl Display for Failure {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.0.1)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::MessageTooLarge { bytes, capacity, .. } => {
                return Self::usage(format_args!(
                    "a send of {bytes} bytes is larger than its receive of {capacity}; the ranks' \
                     calls, or their NCCL_ variables, do not agree"
                ));
            }
            Error::PeerLost { .. }
            | Error::Abandoned { .. }
            | Error::NoConnection { .. }
            | Error::Timeout { .. } => ncclRemoteError,
            Error::Length(_) | Error::Malformed(_) => ncclInvalidArgument,
            Error::System(cause) if cause.kind() == ErrorKind::Invalid => ncclInvalidArgument,
            Error::Setting(_) | Error::UnknownBackend { .. } | Error::StartUp(_) => {
                ncclInvalidUsage
            }
            _ => ncclSystemError,
        };
        Self::new(code, error)
    }
}

/// The body of every call.
#[inline(always)]
pub(crate) fn boundary(call: &'static str, body: impl FnOnce() -> Result<()>) -> Code {
    #[cold]
    fn report(call: &str, failure: &Failure) -> Code {
        crate::logger::warn(format_args!("{call}: {failure}"));
        failure.0.0
    }
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => ncclSuccess,
        Ok(Err(failure)) => report(call, &failure),
        Err(_) => report(call, &Failure::new(ncclInternalError, "it panicked; please report this")),
    }
}
