//! Messages from one rank to another.

use std::ffi::{c_int, c_void};

use weftlink::{Any, Communicator};
use weftlink_engine::Ticket;

use crate::arguments::{self, bad, communicator, required};
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_result};

/// As the source of a receive, any rank.
pub const WEFTLINK_ANY_SOURCE: c_int = -1;
/// As the tag of a receive, any tag. No message can be sent with it.
pub const WEFTLINK_ANY_TAG: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// An operation under way. Its buffer must be left alone until it has been waited for.
pub type weftlink_request = u64;

/// A request with nothing left to wait for.
pub const WEFTLINK_REQUEST_DONE: weftlink_request = 0;

/// A message that was received.
#[repr(C)]
pub struct weftlink_status {
    /// Set this to `sizeof(weftlink_status)`, so that later releases can add fields.
    pub size: usize,
    /// The message's length.
    pub bytes: usize,
    /// Its tag.
    pub tag: u64,
    /// The rank that sent it.
    pub source: c_int,
}

/// # Safety
/// `data` stays valid and unchanged until the ticket has been waited for.
#[inline(always)]
unsafe fn post_send(
    comm: &Communicator,
    data: *const [u8],
    to: c_int,
    tag: u64,
    may_batch: bool,
) -> Result<Ticket, Failed> {
    if tag == WEFTLINK_ANY_TAG {
        return Err(bad("a message cannot be sent with WEFTLINK_ANY_TAG"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.channel().post_send(data, arguments::rank(to)?, tag, may_batch) }?)
}

/// # Safety
/// `buffer` stays valid and otherwise unused until the ticket has been waited for.
#[inline(always)]
unsafe fn post_recv(
    comm: &Communicator,
    buffer: *mut [u8],
    source: c_int,
    tag: u64,
) -> Result<Ticket, Failed> {
    let source =
        if source == WEFTLINK_ANY_SOURCE { Any.into() } else { arguments::rank(source)?.into() };
    let tag = if tag == WEFTLINK_ANY_TAG { Any.into() } else { tag.into() };
    // SAFETY: the caller's promise.
    Ok(unsafe { comm.channel().post_recv(buffer, source, tag) }?)
}

/// Checks a status before anything starts, so that no message is lost to a bad one.
///
/// # Safety
/// `status` is null, or its `size` can be read.
#[inline(always)]
unsafe fn check_status(status: *mut weftlink_status) -> Result<(), Failed> {
    // SAFETY: the caller's promise.
    match (!status.is_null()).then(|| unsafe { (*status).size }) {
        Some(size) if size < size_of::<weftlink_status>() => {
            Err(bad(format_args!("status.size is {size}; set it to sizeof(weftlink_status)")))
        }
        _ => Ok(()),
    }
}

/// # Safety
/// `status` has passed `check_status`.
#[inline(always)]
unsafe fn wait(
    comm: &Communicator,
    ticket: Ticket,
    status: *mut weftlink_status,
) -> Result<(), Failed> {
    let outcome = comm.channel().endpoint().wait(ticket)?;
    if !status.is_null() {
        let got = comm.channel().status(outcome);
        // SAFETY: the caller's promise.
        unsafe {
            ((*status).bytes, (*status).tag, (*status).source) =
                (got.bytes, got.tag, got.source as c_int)
        };
    }
    Ok(())
}

/// Sends a message, and returns when `data` may be reused. That may be only after the message has
/// been received.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_send(
    comm: *const weftlink_comm,
    data: *const c_void,
    bytes: usize,
    to: c_int,
    tag: u64,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, which waits for the ticket.
    boundary(|| unsafe {
        let comm = communicator(comm)?;
        let ticket = post_send(comm, arguments::buffer("data", data, bytes)?, to, tag, false)?;
        wait(comm, ticket, std::ptr::null_mut())
    })
}

/// Receives one message of at most `bytes` bytes. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_recv(
    comm: *const weftlink_comm,
    buffer: *mut c_void,
    bytes: usize,
    source: c_int,
    tag: u64,
    status: *mut weftlink_status,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, which waits for the ticket.
    boundary(|| unsafe {
        let comm = communicator(comm)?;
        check_status(status)?;
        wait(
            comm,
            post_recv(comm, arguments::buffer("buffer", buffer, bytes)?, source, tag)?,
            status,
        )
    })
}

/// Starts a send. Operations advance only during calls on the communicator.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_send(
    comm: *const weftlink_comm,
    data: *const c_void,
    bytes: usize,
    to: c_int,
    tag: u64,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and `data` until the request has been waited for.
    boundary(|| unsafe {
        let (comm, request) = (communicator(comm)?, required("request", request)?);
        request.write(WEFTLINK_REQUEST_DONE);
        request.write(
            post_send(comm, arguments::buffer("data", data, bytes)?, to, tag, true)?.to_bits(),
        );
        Ok(())
    })
}

/// Starts a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_recv(
    comm: *const weftlink_comm,
    buffer: *mut c_void,
    bytes: usize,
    source: c_int,
    tag: u64,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and `buffer` until the request has been waited for.
    boundary(|| unsafe {
        let (comm, request) = (communicator(comm)?, required("request", request)?);
        request.write(WEFTLINK_REQUEST_DONE);
        request.write(
            post_recv(comm, arguments::buffer("buffer", buffer, bytes)?, source, tag)?.to_bits(),
        );
        Ok(())
    })
}

/// Waits for a request, and sets it to WEFTLINK_REQUEST_DONE whether it succeeds or fails.
/// `status` may be NULL, and means something only for a receive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_wait(
    comm: *const weftlink_comm,
    request: *mut weftlink_request,
    status: *mut weftlink_status,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let (comm, request) = (communicator(comm)?, required("request", request)?);
        check_status(status)?;
        wait(comm, Ticket::from_bits(request.replace(WEFTLINK_REQUEST_DONE)), status)
    })
}

/// Waits for `count` requests, and sets each to WEFTLINK_REQUEST_DONE. If one fails, the rest are
/// cancelled, so all their buffers are free either way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_wait_all(
    comm: *const weftlink_comm,
    requests: *mut weftlink_request,
    count: usize,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call, and `requests` has `count` entries.
    // A ticket is a transparent number.
    boundary(|| unsafe {
        let endpoint = communicator(comm)?.channel().endpoint();
        if count == 0 {
            return Ok(());
        }
        arguments::buffer("requests", requests.cast(), count.saturating_mul(size_of::<Ticket>()))?;
        Ok(endpoint.wait_all(std::slice::from_raw_parts_mut(requests.cast::<Ticket>(), count))?)
    })
}
