//! Checks of what C passes in.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{NonNull, slice_from_raw_parts_mut};

use weftlink::Communicator;
use weftlink_engine::RawBuffer;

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
/// `comm` is null, or has been made and not finished.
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

/// A buffer of the host or of a GPU.
#[inline(always)]
pub(crate) fn anywhere(
    name: &str,
    start: *const c_void,
    bytes: usize,
) -> Result<RawBuffer, Failed> {
    Ok(RawBuffer::detect(buffer(name, start, bytes)?)?)
}

/// # Safety
/// `start` is null, or points to `count` values that last for `'a`.
pub(crate) unsafe fn array<'a, T>(
    name: &str,
    start: *const T,
    count: usize,
) -> Result<&'a [T], Failed> {
    buffer(name, start.cast(), count.saturating_mul(size_of::<T>()))?;
    // SAFETY: the caller's promise.
    Ok(if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count) } })
}

/// # Safety
/// `text` is null, or a C string that lasts for `'a`.
pub(crate) unsafe fn text<'a>(name: &str, text: *const c_char) -> Result<&'a str, Failed> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(required(name, text.cast_mut())?.as_ptr()) };
    text.to_str().map_err(|_| bad(format_args!("{name} is not UTF-8")))
}

/// Checks a struct whose first field is its size.
///
/// # Safety
/// `place` is null, or that field can be read.
#[inline(always)]
pub(crate) unsafe fn sized<T>(name: &str, place: *const T) -> Result<NonNull<T>, Failed> {
    let place = required(name, place.cast_mut())?;
    // SAFETY: the caller's promise.
    match unsafe { place.cast::<usize>().read() } {
        size if size < size_of::<T>() => {
            Err(bad(format_args!("{name}.size is {size}; set it to the struct's sizeof")))
        }
        _ => Ok(place),
    }
}

/// Gives the caller what `make` does, or `empty` if that fails. The place is checked first.
///
/// # Safety
/// `place` is null, or can be written.
#[inline(always)]
pub(crate) unsafe fn give<T>(
    (name, place): (&str, *mut T),
    empty: T,
    make: impl FnOnce() -> Result<T, Failed>,
) -> Result<(), Failed> {
    let place = required(name, place)?;
    // SAFETY: the caller's promise.
    unsafe {
        place.write(empty);
        place.write(make()?);
    }
    Ok(())
}

/// Frees a handle. Null is ignored.
///
/// # Safety
/// It came from `Box::into_raw`, and is not used again.
pub(crate) unsafe fn free<T>(handle: *mut T) -> Result<(), Failed> {
    if !handle.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(handle) });
    }
    Ok(())
}

/// Writes a C string.
///
/// # Safety
/// `place` is null, or `size` bytes can be written there.
pub(crate) unsafe fn give_text(text: &str, place: *mut c_char, size: usize) -> Result<(), Failed> {
    if size <= text.len() {
        let needed = text.len() + 1;
        return Err(bad(format_args!("the name needs {needed} bytes, and was given {size}")));
    }
    let place = required("name", place)?.cast::<u8>();
    // SAFETY: the caller's promise.
    unsafe {
        place.as_ptr().copy_from_nonoverlapping(text.as_ptr(), text.len());
        place.add(text.len()).write(0);
    }
    Ok(())
}
