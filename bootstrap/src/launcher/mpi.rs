//! What an MPI library in this process has done, for it shares the launcher's channel with us.

use std::ffi::c_int;

use libloading::os::unix::Library;

use super::processes::mapped_file;

pub(super) fn was_initialized() -> bool {
    ask("MPI_Initialized")
}

pub(super) fn was_finalized() -> bool {
    ask("MPI_Finalized")
}

fn ask(question: &str) -> bool {
    let mut answer = 0;
    // SAFETY: the MPI standard gives both calls this type, and allows them at any time.
    unsafe {
        let call =
            Library::this().get::<unsafe extern "C" fn(*mut c_int) -> c_int>(question.as_bytes());
        call.is_ok_and(|call| call(&raw mut answer) == 0 && answer != 0)
    }
}

pub(super) fn is_running() -> bool {
    was_initialized() && !was_finalized()
}

pub(super) fn is_loaded() -> bool {
    mapped_file("self", &["libmpi"]).is_some()
}

/// Whether this process has an MPI or PMI library, or is Python, which may import one at any time.
pub(super) fn may_be_used() -> bool {
    mapped_file("self", &["libmpi", "libpmi.", "libpmi2", "python", "libpython"]).is_some()
}
