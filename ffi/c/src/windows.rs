//! Memory that other ranks can read, write and update.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use weftlink::Window;
use weftlink_engine::Ticket;

use crate::arguments::{self, anywhere, communicator, free, give, required};
use crate::requests::start;
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_request, weftlink_result};

/// Zeroed bytes on each rank, which every rank reaches, its own included, through the calls below.
/// Accesses that overlap, unless all are atomic or all are reads, need a flush and a message or
/// barrier between them. Between hosts the owner serves an access, during any of its own calls.
pub struct weftlink_window(Window);

/// # Safety
/// `window` is null, or has been made and not freed.
unsafe fn opened<'a>(window: *const weftlink_window) -> Result<&'a Window, Failed> {
    // SAFETY: the caller's promise.
    Ok(&unsafe { required("the window", window.cast_mut())?.as_ref() }.0)
}

/// # Safety
/// As for [`opened`] and [`Window::post_put`].
unsafe fn post_put(
    window: *const weftlink_window,
    (data, bytes): (*const c_void, usize),
    (rank, offset): (c_int, usize),
) -> Result<Ticket, Failed> {
    let (data, rank) = (anywhere("data", data, bytes)?, arguments::rank(rank)?);
    // SAFETY: the caller's promise.
    Ok(unsafe { opened(window)?.post_put(data, rank, offset) }?)
}

/// # Safety
/// As for [`opened`] and [`Window::post_get`].
unsafe fn post_get(
    window: *const weftlink_window,
    (buffer, bytes): (*mut c_void, usize),
    (rank, offset): (c_int, usize),
) -> Result<Ticket, Failed> {
    let (buffer, rank) = (anywhere("buffer", buffer, bytes)?, arguments::rank(rank)?);
    // SAFETY: the caller's promise.
    Ok(unsafe { opened(window)?.post_get(buffer, rank, offset) }?)
}

/// # Safety
/// As for [`opened`].
unsafe fn wait(window: *const weftlink_window, ticket: Ticket) -> Result<(), Failed> {
    // SAFETY: the caller's promise.
    Ok(unsafe { opened(window) }?.endpoint().wait(ticket).map(drop)?)
}

/// Makes a window in which this rank has `bytes` bytes. It is a collective, and the ranks' lengths
/// may differ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_window_create(
    comm: *const weftlink_comm,
    bytes: usize,
    window: *mut *mut weftlink_window,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("window", window), null_mut(), || {
            Ok(Box::into_raw(Box::new(weftlink_window(communicator(comm)?.window(bytes)?))))
        })
    })
}

/// Frees a window. It is not a collective, so call a barrier first. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_window_free(window: *mut weftlink_window) -> weftlink_result {
    // SAFETY: it came from `weftlink_window_create`, and is not used again.
    boundary(|| unsafe { free(window) })
}

/// Gives the length of a rank's part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_window_bytes(
    window: *const weftlink_window,
    rank: c_int,
    bytes: *mut usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("bytes", bytes), 0, || Ok(opened(window)?.bytes(arguments::rank(rank)?)?))
    })
}

/// Copies `data` to `offset` in a rank's part. It returns when `data` may be reused; the bytes are
/// sure to be there after a flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_put(
    window: *const weftlink_window,
    data: *const c_void,
    bytes: usize,
    rank: c_int,
    offset: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, which waits for the ticket.
    boundary(|| unsafe { wait(window, post_put(window, (data, bytes), (rank, offset))?) })
}

/// Fills `buffer` from `offset` in a rank's part.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_get(
    window: *const weftlink_window,
    buffer: *mut c_void,
    bytes: usize,
    rank: c_int,
    offset: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, which waits for the ticket.
    boundary(|| unsafe { wait(window, post_get(window, (buffer, bytes), (rank, offset))?) })
}

/// Starts a put.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_put(
    window: *const weftlink_window,
    data: *const c_void,
    bytes: usize,
    rank: c_int,
    offset: usize,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and `data` until the request has ended.
    unsafe { start(request, || post_put(window, (data, bytes), (rank, offset))) }
}

/// Starts a get.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_get(
    window: *const weftlink_window,
    buffer: *mut c_void,
    bytes: usize,
    rank: c_int,
    offset: usize,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and `buffer` until the request has ended.
    unsafe { start(request, || post_get(window, (buffer, bytes), (rank, offset))) }
}

/// Adds to the 64-bit word at `offset`, a multiple of 8, and gives its earlier value.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_fetch_add(
    window: *const weftlink_window,
    addend: u64,
    rank: c_int,
    offset: usize,
    earlier: *mut u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("earlier", earlier), 0, || {
            Ok(opened(window)?.fetch_add(addend, arguments::rank(rank)?, offset)?)
        })
    })
}

/// Stores `desired` in that word if it holds `expected`, and gives its earlier value either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_compare_swap(
    window: *const weftlink_window,
    expected: u64,
    desired: u64,
    rank: c_int,
    offset: usize,
    earlier: *mut u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("earlier", earlier), 0, || {
            Ok(opened(window)?.compare_swap(expected, desired, arguments::rank(rank)?, offset)?)
        })
    })
}

/// Waits until every put that this rank has started to `rank` can be seen there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_flush(
    window: *const weftlink_window,
    rank: c_int,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe { Ok(opened(window)?.flush(arguments::rank(rank)?)?) })
}
