//! Sends and grouped receives. Each slot is a receive of the engine, with NCCL's tag.

use std::ffi::c_int;

use weftlink_engine::{Endpoint, RawBuffer, Ticket};

use crate::abi::NCCL_NET_MAX_REQUESTS;
use crate::failure::{Failure, Result};
use crate::handle::{Handle, Kind, Table};
use crate::port::{Book, Comm, Memory, Port};

/// The most slots of a receive.
pub(crate) const MAX_GROUP: usize = 8;
/// Beyond these, a comm says to try again. They are more than NCCL needs.
const MAX_RECEIVES: usize = 4 * NCCL_NET_MAX_REQUESTS;
const MAX_SENDS: usize = MAX_RECEIVES * MAX_GROUP;

/// This much host memory gains nothing from its registration, so the engine need not look that up.
const ALWAYS_COPIED: usize = 4096;

/// A buffer as NCCL names it.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) bytes: *mut [u8],
    pub(crate) tag: c_int,
    /// Null if it has not been registered.
    pub(crate) memory: Handle,
}

#[derive(Default)]
pub(crate) struct Request {
    pub(crate) comm: Handle,
    failure: Option<Failure>,
    count: usize,
    slots: [Slot; MAX_GROUP],
}

#[derive(Clone, Copy)]
struct Slot {
    /// `DONE` once its outcome has been taken.
    ticket: Ticket,
    memory: Handle,
    size: c_int,
}

impl Default for Slot {
    fn default() -> Self {
        Self { ticket: Ticket::DONE, memory: Handle::NULL, size: 0 }
    }
}

impl Request {
    pub(crate) fn names(&self, memory: Handle) -> bool {
        self.slots[..self.count].iter().any(|slot| slot.memory == memory)
    }

    /// Takes the outcomes that there are, and returns whether that is all of them.
    #[inline(always)]
    pub(crate) fn settle(&mut self, endpoint: &mut Endpoint) -> bool {
        let mut is_settled = true;
        for slot in self.slots[..self.count].iter_mut().filter(|it| it.ticket != Ticket::DONE) {
            match endpoint.take(slot.ticket) {
                // No sender posts more than fits an `int`.
                Some(Ok(outcome)) => slot.size = outcome.len as c_int,
                Some(Err(error)) => _ = self.failure.get_or_insert_with(|| error.into()),
                None => {
                    is_settled = false;
                    continue;
                }
            }
            slot.ticket = Ticket::DONE;
        }
        is_settled
    }

    /// Adds a slot. A failed post shows when the request is tested: the peer may only have closed
    /// first, which is no error unless somebody waits for the request.
    #[inline(always)]
    fn add(&mut self, buffer: Buffer, posted: weftlink::Result<Ticket>) {
        let ticket = posted.unwrap_or_else(|error| {
            self.failure.get_or_insert_with(|| error.into());
            Ticket::DONE
        });
        self.slots[self.count] =
            Slot { ticket, memory: buffer.memory, size: buffer.bytes.len() as c_int };
        self.count += 1;
    }
}

impl Buffer {
    #[inline(always)]
    fn tag(self) -> u64 {
        self.tag.cast_unsigned().into()
    }

    #[inline(always)]
    fn resolve(self, memories: &mut Table<Option<Memory>>) -> Result<RawBuffer> {
        if self.bytes.is_empty() {
            return Ok(RawBuffer::host(self.bytes));
        }
        if self.memory == Handle::NULL {
            return Ok(RawBuffer::detect(self.bytes)?);
        }
        let Memory { registration, addresses, is_host } =
            memories.find(self.memory).ok_or_else(|| self.memory.refused("memory handle"))?;
        let (start, len) = (self.bytes.addr(), self.bytes.len());
        if start < addresses.start || start + len > addresses.end {
            return Err(outside(start, len, addresses));
        }
        if *is_host && len <= ALWAYS_COPIED {
            return Ok(RawBuffer::host(self.bytes));
        }
        Ok(RawBuffer::within(*registration, self.bytes))
    }
}

#[cold]
fn outside(start: usize, len: usize, registered: &std::ops::Range<usize>) -> Failure {
    Failure::argument(format_args!(
        "{len} bytes at {start:#x} lie outside their registration, which is {registered:#x?}"
    ))
}

impl Comm {
    /// Whether it has fewer than `limit` requests.
    #[inline(always)]
    fn has_room(&self, limit: usize) -> Result<bool> {
        match &self.failure {
            Some(failure) => Err(failure.at("the comm has failed")),
            None => Ok(self.unfinished.len() < limit),
        }
    }
}

/// Starts a request. The trace events of what is posted next have it as their `caller`.
#[inline(always)]
fn start<'a>(
    (handle, comm): (Handle, &mut Comm),
    requests: &'a mut Table<Request>,
) -> Result<(Handle, &'a mut Request)> {
    let (name, request) = requests.claim(Kind::Request, handle.port())?;
    (request.comm, request.failure, request.count) = (handle, None, 0);
    comm.unfinished.push_back(name);
    if weftlink_tracing::is_on() {
        weftlink_tracing::set_trace_label(name.0);
    }
    Ok((name, request))
}

impl Port {
    /// Gives the request, or null for "try again".
    ///
    /// # Safety
    /// The buffer stays valid and unchanged until the request is done, has failed or is cancelled.
    #[inline(always)]
    pub(crate) unsafe fn send(&self, handle: Handle, buffer: Buffer) -> Result<Handle> {
        self.with(|endpoint, Book { comms, memories, requests, .. }| {
            let comm = comms.find(handle).filter(|_| handle.is(Kind::SendComm));
            let comm = comm.ok_or_else(|| handle.refused("send comm"))?;
            let (connection, data) = (comm.connection, buffer.resolve(memories)?);
            if !comm.has_room(MAX_SENDS)? {
                return Ok(Handle::NULL);
            }
            let claimed = comm.slots.claim(endpoint, connection, buffer.tag);
            if matches!(claimed, Ok(false)) {
                self.attendant.note_poll();
                return Ok(Handle::NULL);
            }
            let (name, request) = start((handle, comm), requests)?;
            let envelope = connection.envelope(buffer.tag());
            let posted = claimed.and_then(|_| {
                // SAFETY: the caller's promise.
                unsafe { endpoint.post_send_from(connection.peer(), envelope, data, true) }
            });
            request.add(buffer, posted);
            Ok(name)
        })
    }

    /// Gives the request, or null for "try again". `buffer` gives each of `count` slots.
    ///
    /// # Safety
    /// The buffers stay valid and otherwise unused, for as long as in [`send`](Self::send).
    #[inline(always)]
    pub(crate) unsafe fn receive(
        &self,
        handle: Handle,
        count: usize,
        buffer: impl Fn(usize) -> Result<Buffer>,
    ) -> Result<Handle> {
        self.with(|endpoint, Book { comms, memories, requests, .. }| {
            let comm = comms.find(handle).filter(|_| handle.is(Kind::RecvComm));
            let comm = comm.ok_or_else(|| handle.refused("receive comm"))?;
            // A slot that has been posted may take a message at once, so check all of them first.
            let first = buffer(0)?;
            let mut next = (first, first.resolve(memories)?);
            (1..count).try_for_each(|index| buffer(index)?.resolve(memories).map(drop))?;
            let connection = comm.connection;
            if !comm.has_room(MAX_RECEIVES)? {
                return Ok(Handle::NULL);
            }
            let ((name, request), mut tags) = (start((handle, comm), requests)?, [0; MAX_GROUP]);
            loop {
                let (slot, target) = next;
                let tag = Some(slot.tag());
                let posted = endpoint.check_can_receive(connection, tag).and_then(|()| {
                    // SAFETY: the caller's promise.
                    unsafe { endpoint.post_receive_into(connection.selector(tag), target) }
                });
                tags[request.count] = slot.tag;
                request.add(slot, posted);
                if request.count == count {
                    comm.slots.announce(endpoint, connection, &tags[..count]);
                    return Ok(name);
                }
                let slot = buffer(request.count)?;
                next = (slot, slot.resolve(memories)?);
            }
        })
    }

    /// Makes progress, and returns whether the request is done. It has then given `report` the size
    /// of each slot's message, and its handle is stale.
    #[inline(always)]
    pub(crate) fn test(&self, name: Handle, mut report: impl FnMut(usize, c_int)) -> Result<bool> {
        let tested = self.with(|endpoint, Book { comms, requests, .. }| {
            let Some(request) = requests.get_mut(name) else { return Err(Handle::NULL) };
            let is_over = endpoint
                .progress_until(|endpoint| request.settle(endpoint) || request.failure.is_some());
            if !is_over {
                self.attendant.note_poll();
                return Ok(false);
            }
            let (handle, has_failed) = (request.comm, request.failure.is_some());
            let Some(comm) = comms.find(handle).filter(|_| !has_failed) else { return Err(name) };
            if comm.unfinished.front() == Some(&name) {
                comm.unfinished.pop_front();
            } else {
                finish_early(endpoint, (handle, comm), requests, name)?;
            }
            if let Some(request) = requests.release(name) {
                let slots = request.slots[..request.count].iter().enumerate();
                slots.for_each(|(index, slot)| report(index, slot.size));
            }
            self.attendant.note_poll();
            Ok(true)
        });
        tested.or_else(|culprit| self.fail(name, culprit))
    }

    /// Ends the comm of a request that has failed, and gives the error for the one being tested.
    #[cold]
    fn fail(&self, tested: Handle, culprit: Handle) -> Result<bool> {
        let found = self.with(|_, Book { comms, requests, .. }| {
            let request = requests.get_mut(culprit)?;
            Some((request.comm, request.failure.clone()?, comms.find(request.comm)?.other_end))
        });
        let (comm, failure, other_end) = found.ok_or_else(|| tested.refused("request"))?;
        self.break_comm(comm, &failure);
        let what = if comm.is(Kind::SendComm) { "a send to" } else { "a receive from" };
        Err(failure.at(format_args!("{what} {other_end} on {}", self.name())))
    }

    /// Hangs up, so that the other end does not wait in vain, and takes back every buffer. The
    /// requests that are unfinished fail, and so do the receives after one that has failed.
    #[cold]
    pub(crate) fn break_comm(&self, handle: Handle, failure: &Failure) {
        let mut tickets = Vec::new();
        self.with(|endpoint, Book { comms, requests, .. }| {
            let Some(comm) = comms.find(handle).filter(|comm| comm.failure.is_none()) else {
                return;
            };
            comm.failure = Some(failure.clone());
            let mut is_suspect = false;
            for &name in &comm.unfinished {
                let Some(request) = requests.get_mut(name) else { continue };
                let must_fail = !request.settle(endpoint) || is_suspect;
                is_suspect |= handle.is(Kind::RecvComm) && request.failure.is_some();
                if must_fail {
                    request.failure.get_or_insert_with(|| failure.clone());
                }
                let slots = request.slots[..request.count].iter_mut();
                tickets.extend(slots.map(|slot| std::mem::replace(&mut slot.ticket, Ticket::DONE)));
            }
            endpoint.hang_up(comm.connection);
        });
        tickets.retain(|&ticket| ticket != Ticket::DONE);
        if !tickets.is_empty() {
            self.endpoint().cancel(&tickets);
        }
    }
}

/// Takes a request that is not the oldest out of its comm's list. The error is an older receive that
/// has failed: if it was too small, the engine has given its message to a later one.
#[inline(never)]
fn finish_early(
    endpoint: &mut Endpoint,
    (handle, comm): (Handle, &mut Comm),
    requests: &mut Table<Request>,
    name: Handle,
) -> std::result::Result<(), Handle> {
    let place = comm.unfinished.iter().position(|&it| it == name).ok_or(name)?;
    // Breaking the comm has judged every request.
    if handle.is(Kind::RecvComm) && comm.failure.is_none() {
        for &older in comm.unfinished.range(..place) {
            let Some(request) = requests.get_mut(older) else { continue };
            request.settle(endpoint);
            if request.failure.is_some() {
                return Err(older);
            }
        }
    }
    comm.unfinished.remove(place);
    Ok(())
}
