//! Result codes, the last error's text, and the boundary that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use weftlink::Error;
use weftlink::transport::{self, ErrorKind};

/// WEFTLINK_OK, or a WEFTLINK_ERROR_ code. Later releases may add codes.
pub type weftlink_result = c_int;

/// Success.
pub const WEFTLINK_OK: weftlink_result = 0;
/// A null pointer, or a value that is out of range or does not suit the others.
pub const WEFTLINK_ERROR_ARGUMENT: weftlink_result = 1;
/// A rank is out of range.
pub const WEFTLINK_ERROR_RANK: weftlink_result = 2;
/// The ranks made different collective calls.
pub const WEFTLINK_ERROR_MISMATCH: weftlink_result = 3;
/// A message is larger than its receive. It waits for another.
pub const WEFTLINK_ERROR_MESSAGE_TOO_LARGE: weftlink_result = 4;
/// A rank has finished, died or become unreachable.
pub const WEFTLINK_ERROR_PEER_LOST: weftlink_result = 5;
/// A rank gave up its side of this transfer or collective, or has freed its window.
pub const WEFTLINK_ERROR_ABANDONED: weftlink_result = 6;
/// The call took longer than WEFTLINK_TIMEOUT or its handle's own, and was cancelled.
pub const WEFTLINK_ERROR_TIMEOUT: weftlink_result = 7;
/// A WEFTLINK_ variable is malformed.
pub const WEFTLINK_ERROR_SETTING: weftlink_result = 8;
/// A backend is unknown, or unavailable here.
pub const WEFTLINK_ERROR_BACKEND: weftlink_result = 9;
/// The job could not start.
pub const WEFTLINK_ERROR_START_UP: weftlink_result = 10;
/// The system or a GPU's runtime refused or is missing, or a resource ran out.
pub const WEFTLINK_ERROR_SYSTEM: weftlink_result = 11;
/// A fault in Weftlink itself.
pub const WEFTLINK_ERROR_INTERNAL: weftlink_result = 12;
/// The handle belongs to the process that this one was forked from.
pub const WEFTLINK_ERROR_FORKED: weftlink_result = 13;
/// A server is full or has just restarted, or a lock is taken. Nothing was done, so try again later.
pub const WEFTLINK_ERROR_BUSY: weftlink_result = 14;
/// The handler of a remote call has failed.
pub const WEFTLINK_ERROR_HANDLER: weftlink_result = 15;
/// A lease has been lost, or a lock server's object no longer exists.
pub const WEFTLINK_ERROR_GONE: weftlink_result = 16;
/// The program has given this up itself.
pub const WEFTLINK_ERROR_CANCELLED: weftlink_result = 17;
/// No connection could be made with a server or an agent, so nothing was done.
pub const WEFTLINK_ERROR_NO_CONNECTION: weftlink_result = 18;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// The message of this thread's last failed call, or "". It lasts until the next one fails.
#[unsafe(no_mangle)]
pub extern "C" fn weftlink_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A failure whose message has been recorded.
pub(crate) struct Failed(weftlink_result);

impl Failed {
    #[cold]
    pub(crate) fn new(code: weftlink_result, message: impl ToString) -> Self {
        let text = CString::new(message.to_string().replace('\0', "")).unwrap_or_default();
        // The storage is gone only while the thread exits.
        let _ = LAST_ERROR.try_with(|last| last.replace(text));
        Self(code)
    }
}

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match &error {
            Error::RankOutOfRange { .. } => WEFTLINK_ERROR_RANK,
            Error::Argument(_)
            | Error::Length(_)
            | Error::UnsupportedOp(_)
            | Error::OutsideWindow { .. }
            | Error::Misaligned { .. }
            | Error::StaleRequest => WEFTLINK_ERROR_ARGUMENT,
            Error::System(cause) if cause.kind() == ErrorKind::Invalid => WEFTLINK_ERROR_ARGUMENT,
            Error::Mismatch(_) => WEFTLINK_ERROR_MISMATCH,
            Error::MessageTooLarge { .. } => WEFTLINK_ERROR_MESSAGE_TOO_LARGE,
            Error::PeerLost { .. } => WEFTLINK_ERROR_PEER_LOST,
            Error::Abandoned { .. } | Error::WindowClosed { .. } => WEFTLINK_ERROR_ABANDONED,
            Error::Cancelled(_) => WEFTLINK_ERROR_CANCELLED,
            Error::NoConnection { .. } => WEFTLINK_ERROR_NO_CONNECTION,
            Error::Timeout { .. } => WEFTLINK_ERROR_TIMEOUT,
            Error::StartUp(cause) if cause.is_timeout() => WEFTLINK_ERROR_TIMEOUT,
            Error::Setting(_) => WEFTLINK_ERROR_SETTING,
            Error::UnknownBackend { .. } | Error::BackendUnavailable { .. } => {
                WEFTLINK_ERROR_BACKEND
            }
            Error::StartUp(_) | Error::Malformed(_) => WEFTLINK_ERROR_START_UP,
            Error::Forked => WEFTLINK_ERROR_FORKED,
            Error::OperationPanicked => WEFTLINK_ERROR_INTERNAL,
            _ => WEFTLINK_ERROR_SYSTEM,
        };
        Self::new(code, error)
    }
}

impl From<transport::Error> for Failed {
    #[cold]
    fn from(error: transport::Error) -> Self {
        Error::from(error).into()
    }
}

/// The body of every exported function.
#[inline(always)]
pub(crate) fn boundary(body: impl FnOnce() -> Result<(), Failed>) -> weftlink_result {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => WEFTLINK_OK,
        Ok(Err(Failed(code))) => code,
        Err(_) => Failed::new(WEFTLINK_ERROR_INTERNAL, "Weftlink panicked; please report this").0,
    }
}
