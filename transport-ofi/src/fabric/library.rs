//! Loading libfabric, and wording its errors.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::fmt::Display;
use std::sync::{Mutex, PoisonError};

use weftlink_transport::{Error, ErrorKind, Result};

use super::{signals, sys};

pub(super) const DEFAULT_FILE: &str = "libfabric.so.1";
const OLDEST_VERSION: u32 = 1 << 16 | 17;
/// The first interface with which EFA uses its device's RDMA. Its structures are those of 1.17.
const NEWEST_INTERFACE: u32 = 1 << 16 | 18;

pub(super) struct Library {
    pub(super) exports: sys::Exports,
    version: u32,
}

impl Library {
    /// It is never unloaded, because providers leave threads and exit handlers behind.
    pub(super) fn load(file: &str) -> Result<&'static Self> {
        static LOADED: Mutex<BTreeMap<String, &'static Library>> = Mutex::new(BTreeMap::new());
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let library = match loaded.get(file) {
            Some(library) => *library,
            None => {
                let library = &*Box::leak(Box::new(Self::open(file)?));
                loaded.insert(file.to_owned(), library);
                library
            }
        };
        if library.version < OLDEST_VERSION {
            let cause =
                format_args!("{file} is libfabric {}; install 1.17 or later", library.version());
            return Err(Error::new(ErrorKind::Unavailable, cause));
        }
        Ok(library)
    }

    fn open(file: &str) -> Result<Self> {
        // SAFETY: the file is libfabric, whose exports have kept their types since 1.0.
        let exports =
            signals::preserved(|| unsafe { sys::Exports::new(file) }).map_err(|cause| {
                let cause = format_args!(
                    "cannot load libfabric: {cause}; install it (Debian: libfabric1), \
                 or set WEFTLINK_OFI_LIBRARY to the path of {DEFAULT_FILE}"
                );
                Error::new(ErrorKind::Unavailable, cause)
            })?;
        // SAFETY: it returns a constant.
        Ok(Self { version: unsafe { exports.fi_version() }, exports })
    }

    pub(super) fn version(&self) -> String {
        format!("{}.{}", self.version >> 16, self.version & 0xffff)
    }

    pub(super) fn interface(&self) -> u32 {
        self.version.min(NEWEST_INTERFACE)
    }

    /// The text of a positive error code.
    pub(super) fn describe(&self, code: i32) -> String {
        // SAFETY: it returns a static string for any code.
        unsafe { text(self.exports.fi_strerror(code)) }
    }

    /// Turns the status of a call that tried to do `action` into a result.
    pub(super) fn check(&self, action: impl Display, status: isize) -> Result<()> {
        if status >= 0 { Ok(()) } else { Err(self.error(action, status)) }
    }

    #[cold]
    pub(super) fn error(&self, action: impl Display, status: isize) -> Error {
        let code = -status as i32;
        let (kind, remedy) = match code {
            libc::EMFILE | libc::ENFILE => (ErrorKind::Exhausted, "raise `ulimit -n`"),
            libc::ENOMEM => (ErrorKind::Exhausted, "raise `ulimit -l`, or free some memory"),
            libc::ENOSPC => (ErrorKind::Exhausted, "make room in /dev/shm, or run fewer ranks"),
            libc::ENETDOWN => (ErrorKind::Unavailable, "bring the device's port up"),
            libc::ENOSYS | libc::EOPNOTSUPP => (ErrorKind::Unsupported, "use another provider"),
            _ => (ErrorKind::System, "FI_LOG_LEVEL=warn makes libfabric say more"),
        };
        Error::new(
            kind,
            format_args!("libfabric cannot {action}: {}; {remedy}", self.describe(code)),
        )
    }
}

/// # Safety
/// `string` is null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}
