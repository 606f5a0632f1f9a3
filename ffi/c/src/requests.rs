//! Operations under way, and how they end.

use std::ffi::c_int;

use weftlink::{Communicator, Status};
use weftlink_engine::Ticket;

use crate::arguments::{self, communicator, give, required};
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_result};

/// An operation under way. Its buffers must be left alone until it has ended. It advances only
/// during calls on its job, and is waited for on the communicator that it, or its window, is of.
pub type weftlink_request = u64;

/// A request with nothing left to wait for.
pub const WEFTLINK_REQUEST_DONE: weftlink_request = 0;

/// A message that was received, or that waits to be.
#[repr(C)]
pub struct weftlink_status {
    /// Set this to `sizeof(weftlink_status)`.
    pub size: usize,
    /// The message's length.
    pub bytes: usize,
    /// Its tag.
    pub tag: u64,
    /// The rank that sent it.
    pub source: c_int,
}

/// Checks a status, which may be null, before anything starts, so that no message is lost to it.
///
/// # Safety
/// `status` is null, or its `size` can be read.
#[inline(always)]
pub(crate) unsafe fn check_status(status: *mut weftlink_status) -> Result<(), Failed> {
    // SAFETY: the caller's promise.
    if status.is_null() { Ok(()) } else { unsafe { arguments::sized("status", status) }.map(drop) }
}

/// # Safety
/// `status` has passed [`check_status`].
#[inline(always)]
pub(crate) unsafe fn report(status: *mut weftlink_status, got: impl FnOnce() -> Status) {
    if !status.is_null() {
        let got = got();
        // SAFETY: the caller's promise.
        unsafe {
            ((*status).bytes, (*status).tag, (*status).source) =
                (got.bytes, got.tag, got.source as c_int)
        };
    }
}

/// # Safety
/// `status` has passed [`check_status`].
#[inline(always)]
pub(crate) unsafe fn wait(
    comm: &Communicator,
    ticket: Ticket,
    status: *mut weftlink_status,
) -> Result<(), Failed> {
    let outcome = comm.channel().endpoint().wait(ticket)?;
    // SAFETY: the caller's promise.
    unsafe { report(status, || comm.channel().status(outcome)) };
    Ok(())
}

/// The body of a call that starts an operation.
///
/// # Safety
/// `request` is null, or can be written.
#[inline(always)]
pub(crate) unsafe fn start(
    request: *mut weftlink_request,
    post: impl FnOnce() -> Result<Ticket, Failed>,
) -> weftlink_result {
    // SAFETY: the caller's promise.
    boundary(|| unsafe {
        give(("request", request), WEFTLINK_REQUEST_DONE, || post().map(Ticket::to_bits))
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

/// Makes progress without waiting. If the request has ended, it does as weftlink_wait, so that
/// `*request` is WEFTLINK_REQUEST_DONE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_test(
    comm: *const weftlink_comm,
    request: *mut weftlink_request,
    status: *mut weftlink_status,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let (channel, request) = (communicator(comm)?.channel(), required("request", request)?);
        check_status(status)?;
        if let Some(outcome) = channel.endpoint().test(Ticket::from_bits(request.read())) {
            request.write(WEFTLINK_REQUEST_DONE);
            let outcome = outcome?;
            report(status, || channel.status(outcome));
        }
        Ok(())
    })
}

/// Gives a request up, and sets it to WEFTLINK_REQUEST_DONE. Its buffers are then free. It may have
/// ended already, and a message that it took is then lost. Cancelling a collective fails it, and the
/// later ones of its communicator, on every rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_cancel(
    comm: *const weftlink_comm,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let (channel, request) = (communicator(comm)?.channel(), required("request", request)?);
        channel.endpoint().cancel(&[Ticket::from_bits(request.replace(WEFTLINK_REQUEST_DONE))]);
        Ok(())
    })
}
