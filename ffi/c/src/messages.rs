//! Messages from one rank to another.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use weftlink::{Any, Communicator, Gpu, Source, Tag};
use weftlink_engine::{RawBuffer, Ticket};

use crate::arguments::{self, bad, communicator, give};
use crate::requests::{check_status, report, start, wait};
use crate::result::{Failed, boundary};
use crate::{weftlink_comm, weftlink_request, weftlink_result, weftlink_status};

/// As the source of a receive, any rank.
pub const WEFTLINK_ANY_SOURCE: c_int = -1;
/// As the tag of a receive, any tag. No message can be sent with it.
pub const WEFTLINK_ANY_TAG: u64 = 0xFFFF_FFFF_FFFF_FFFF;

/// # Safety
/// `data` stays valid and unchanged until the ticket has been waited for.
#[inline(always)]
unsafe fn post_send(
    comm: &Communicator,
    (data, bytes): (*const c_void, usize),
    (to, tag): (c_int, u64),
    may_batch: bool,
) -> Result<Ticket, Failed> {
    if tag == WEFTLINK_ANY_TAG {
        return Err(bad("a message cannot be sent with WEFTLINK_ANY_TAG"));
    }
    let (data, to) = (arguments::buffer("data", data, bytes)?, arguments::rank(to)?);
    let channel = comm.channel();
    // SAFETY: the caller's promise.
    unsafe {
        if Gpu::may_be_in_use() {
            return apart(move || {
                channel.post_send_from(RawBuffer::detect(data)?, to, tag, may_batch)
            });
        }
        Ok(channel.post_send(data, to, tag, may_batch)?)
    }
}

/// Keeps the code for GPUs out of the usual path, where it would cost a tenth more instructions.
#[inline(never)]
fn apart<T>(call: impl FnOnce() -> weftlink::Result<T>) -> Result<T, Failed> {
    Ok(call()?)
}

#[inline(always)]
fn selector(source: c_int, tag: u64) -> Result<(Source, Tag), Failed> {
    let source =
        if source == WEFTLINK_ANY_SOURCE { Any.into() } else { arguments::rank(source)?.into() };
    Ok((source, if tag == WEFTLINK_ANY_TAG { Any.into() } else { tag.into() }))
}

/// # Safety
/// `buffer` stays valid and otherwise unused until the ticket has been waited for.
#[inline(always)]
unsafe fn post_recv(
    comm: &Communicator,
    (buffer, bytes): (*mut c_void, usize),
    (source, tag): (c_int, u64),
) -> Result<Ticket, Failed> {
    let (buffer, channel) = (arguments::buffer("buffer", buffer, bytes)?, comm.channel());
    let (source, tag) = selector(source, tag)?;
    // SAFETY: the caller's promise.
    unsafe {
        if Gpu::may_be_in_use() {
            return apart(move || channel.post_recv_into(RawBuffer::detect(buffer)?, source, tag));
        }
        Ok(channel.post_recv(buffer, source, tag)?)
    }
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
        wait(comm, post_send(comm, (data, bytes), (to, tag), false)?, null_mut())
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
        let (buffer, channel) = (arguments::buffer("buffer", buffer, bytes)?, comm.channel());
        let (source, tag) = selector(source, tag)?;
        let outcome = match Gpu::may_be_in_use() {
            true => apart(move || {
                let ticket = channel.post_recv_into(RawBuffer::detect(buffer)?, source, tag)?;
                channel.endpoint().wait(ticket)
            })?,
            false => channel.recv_raw(buffer, source, tag)?,
        };
        report(status, || channel.status(outcome));
        Ok(())
    })
}

/// Starts a send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_start_send(
    comm: *const weftlink_comm,
    data: *const c_void,
    bytes: usize,
    to: c_int,
    tag: u64,
    request: *mut weftlink_request,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid, and `data` until the request has ended.
    unsafe { start(request, || post_send(communicator(comm)?, (data, bytes), (to, tag), true)) }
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
    // SAFETY: the caller's pointers are valid, and `buffer` until the request has ended.
    unsafe { start(request, || post_recv(communicator(comm)?, (buffer, bytes), (source, tag))) }
}

/// Waits for a message and describes it, without receiving it. `status` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_probe(
    comm: *const weftlink_comm,
    source: c_int,
    tag: u64,
    status: *mut weftlink_status,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        let (comm, (source, tag)) = (communicator(comm)?, selector(source, tag)?);
        check_status(status)?;
        let found = comm.probe(source, tag)?;
        report(status, || found);
        Ok(())
    })
}

/// The same without waiting. `*found` becomes 1 if there is a message, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weftlink_try_probe(
    comm: *const weftlink_comm,
    source: c_int,
    tag: u64,
    found: *mut c_int,
    status: *mut weftlink_status,
) -> weftlink_result {
    // SAFETY: the caller's pointers are valid during the call.
    boundary(|| unsafe {
        give(("found", found), 0, || {
            let (comm, (source, tag)) = (communicator(comm)?, selector(source, tag)?);
            check_status(status)?;
            Ok(comm.try_probe(source, tag)?.inspect(|&it| report(status, || it)).is_some().into())
        })
    })
}
