//! Checks of what C passes in.

use std::ffi::{c_int, c_void};
use std::ptr::{NonNull, slice_from_raw_parts_mut};

use weftlink::Communicator;

use crate::result::Failed;
use crate::{WEFTLINK_ERROR_ARGUMENT, WEFTLINK_ERROR_RANK, weftlink_comm};

#[cold]
pub(crate) fn bad(message: impl ToString) -> Failed {
    Failed::new(WEFTLINK_ERROR_ARGUMENT, message)
}

#[inline(always)]
pub(crate) fn required<T>(name: &str, pointer: *mut T) -> Result<NonNull<T>, Failed> {
    #[cold]
    fn null(name: &str) -> Failed {
        bad(format_args!("{name} is NULL"))
    }
    NonNull::new(pointer).ok_or_else(|| null(name))
}

/// # Safety
/// `comm` is null, or from `weftlink_init` and not finished.
#[inline(always)]
pub(crate) unsafe fn communicator<'a>(
    comm: *const weftlink_comm,
) -> Result<&'a Communicator, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the communicator", comm.cast_mut())?.as_ref() }.0)
}

/// A buffer, whose pointer is never null.
#[inline(always)]
pub(crate) fn buffer(name: &str, start: *const c_void, bytes: usize) -> Result<*mut [u8], Failed> {
    if bytes > isize::MAX as usize || start.addr().checked_add(bytes).is_none() {
        return Err(bad(format_args!("{name} cannot be {bytes} bytes long")));
    }
    let start =
        if bytes == 0 { NonNull::dangling() } else { required(name, start.cast_mut().cast())? };
    Ok(slice_from_raw_parts_mut(start.as_ptr(), bytes))
}

/// The library checks the upper bound.
#[inline(always)]
pub(crate) fn rank(rank: c_int) -> Result<usize, Failed> {
    usize::try_from(rank).map_err(|_| {
        Failed::new(
            WEFTLINK_ERROR_RANK,
            format_args!("rank {rank} is out of range: ranks count from 0"),
        )
    })
}
