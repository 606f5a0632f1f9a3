//! Weftlink's errors as Python's exceptions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use weftlink::{Error, PeerName};

mod classes {
    pyo3::import_exception!(weftlink._errors, Abandoned);
    pyo3::import_exception!(weftlink._errors, Error);
    pyo3::import_exception!(weftlink._errors, Forked);
    pyo3::import_exception!(weftlink._errors, Mismatch);
    pyo3::import_exception!(weftlink._errors, PeerLost);
    pyo3::import_exception!(weftlink._errors, Timeout);
}

/// What a call gives to Python. Unlike `PyResult`, it takes Weftlink's errors with `?`.
pub(crate) type Raises<T> = Result<T, Exception>;

pub(crate) struct Exception(PyErr);

impl From<Exception> for PyErr {
    fn from(exception: Exception) -> Self {
        exception.0
    }
}

impl From<PyErr> for Exception {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for Exception {
    fn from(error: Error) -> Self {
        // A timeout that the program has given overrules the variable.
        let text = error.to_string().replace("raise WEFTLINK_TIMEOUT", "raise the timeout");
        Self(match error {
            Error::PeerLost { peer, .. } => classes::PeerLost::new_err((text, ranks(&[peer]))),
            Error::Abandoned { peer, .. } => classes::Abandoned::new_err((text, ranks(&[peer]))),
            Error::Timeout { absent, .. } => classes::Timeout::new_err((text, ranks(&absent))),
            Error::StartUp(cause) if cause.is_timeout() => classes::Timeout::new_err(text),
            Error::Mismatch(_) | Error::MessageTooLarge { .. } => classes::Mismatch::new_err(text),
            Error::Forked => classes::Forked::new_err(text),
            Error::RankOutOfRange { .. }
            | Error::Length(_)
            | Error::UnsupportedOp(_)
            | Error::Argument(_)
            | Error::Setting(_)
            | Error::UnknownBackend { .. } => PyValueError::new_err(text),
            _ => classes::Error::new_err(text),
        })
    }
}

fn ranks(peers: &[PeerName]) -> Vec<usize> {
    let rank = |peer: &PeerName| if let PeerName::Rank(rank) = *peer { Some(rank) } else { None };
    peers.iter().filter_map(rank).collect()
}

/// The error of using something that has been closed.
pub(crate) fn closed(what: &str) -> Error {
    Error::Argument(format!("this {what} has been closed; make another"))
}

pub(crate) fn no_thread(cause: std::io::Error) -> Error {
    weftlink::transport::Error::system("start a thread", cause).into()
}
