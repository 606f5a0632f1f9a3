//! Starting and finishing.

use std::ffi::c_int;

use weftlink::Communicator;

use crate::arguments::{communicator, required};
use crate::result::boundary;
use crate::weftlink_result;

/// The ranks of a job, as one of them sees it.
pub struct weftlink_comm(pub(crate) Communicator);

/// Joins the job that the WEFTLINK_ variables describe, or starts a job of one if they describe
/// none. On failure `*comm` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_init(comm: *mut *mut weftlink_comm) -> weftlink_result {
    boundary(|| {
        let comm = required("the place for the communicator", comm)?;
        // SAFETY: the caller passes a pointer that can be written.
        unsafe {
            comm.write(std::ptr::null_mut());
            comm.write(Box::into_raw(Box::new(weftlink_comm(weftlink::init()?))));
        }
        Ok(())
    })
}

/// Delivers what this rank has sent, cancels its receives, and frees the communicator, which no
/// other thread may be using. It is not a collective. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_finish(comm: *mut weftlink_comm) -> weftlink_result {
    boundary(|| {
        if !comm.is_null() {
            // SAFETY: it came from `weftlink_init`, and is not used again.
            drop(unsafe { Box::from_raw(comm) });
        }
        Ok(())
    })
}

/// This process's rank, from 0; or -1 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_rank(comm: *const weftlink_comm) -> c_int {
    // SAFETY: the caller passes a live communicator, or null.
    unsafe { communicator(comm) }.map_or(-1, |comm| comm.rank() as c_int)
}

/// The number of ranks; or -1 for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_size(comm: *const weftlink_comm) -> c_int {
    // SAFETY: the caller passes a live communicator, or null.
    unsafe { communicator(comm) }.map_or(-1, |comm| comm.size() as c_int)
}
