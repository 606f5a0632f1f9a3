//! Reading a stream.

use std::ptr::slice_from_raw_parts_mut;

use weftlink_engine::{Endpoint, Error, RawBuffer};

use super::{MOST_POLLS_AT_ONCE, Mux};
use crate::stream::wire::{Header, StreamId};

impl Mux {
    /// Reads what has come, and what is waiting in the link. No bytes may be left elsewhere.
    ///
    /// # Safety
    /// The buffer is valid for writes.
    #[inline]
    pub unsafe fn read(
        &mut self,
        endpoint: &mut Endpoint,
        id: StreamId,
        buffer: *mut [u8],
    ) -> usize {
        let rest = |done: usize| {
            slice_from_raw_parts_mut(buffer.cast::<u8>().wrapping_add(done), buffer.len() - done)
        };
        let (mut done, mut polls) = (0, 0);
        loop {
            // SAFETY: the caller's promise.
            let count = unsafe { self[id].peek(rest(done)) };
            self.flows[id.index()].inbox.consume(count, &mut self.spare);
            self.count_read(endpoint, id, count as u64);
            done += count;
            while self[id].arriving.is_bulk() && self[id].unread() == 0 {
                // SAFETY: the caller's promise.
                match unsafe { self.read_directly(endpoint, id, rest(done)) } {
                    0 => break,
                    count => done += count,
                }
            }
            if done == buffer.len() {
                return done;
            }
            // Other streams may have no end of messages.
            while self[id].unread() == 0 {
                polls += 1;
                if polls > MOST_POLLS_AT_ONCE || !self.progress(endpoint) {
                    return done;
                }
            }
        }
    }

    /// Saves a copy if the next message in a shared ring is this stream's, and is sure to fit.
    ///
    /// # Safety
    /// `place` is valid for writes.
    unsafe fn read_directly(
        &mut self,
        endpoint: &mut Endpoint,
        id: StreamId,
        place: *mut [u8],
    ) -> usize {
        let flow = &self[id];
        let is_next = flow.is_on_shared_memory && !flow.is_severed() && !endpoint.has_waiting();
        let line = flow.peer().and_then(|peer| self.lines.get(peer));
        let Some(line) = line.filter(|it| is_next && !it.is_receiving() && it.chunk <= place.len())
        else {
            return 0;
        };
        let selector = line.selector(Some(Header::Data(0).encode(id).0));
        let buffer = RawBuffer::host(place);
        // SAFETY: the caller's promise, and every way out of here ends the receive.
        let Ok(ticket) = (unsafe { endpoint.post_receive_into(selector, buffer) }) else {
            return 0;
        };
        endpoint.progress();
        let outcome = endpoint.take(ticket).or_else(|| {
            endpoint.withdraw(ticket);
            endpoint.take(ticket)
        });
        let admitted = match outcome {
            Some(Ok(it)) => self[id].admit(it.stamp, it.len).map(|()| it.len),
            Some(Err(Error::MessageTooLarge { .. })) => Err("it sent too long a message"),
            Some(Err(_)) => Ok(0),
            None => {
                endpoint.force_end(ticket);
                Err("its transfer stalled")
            }
        };
        let count = admitted.map_err(|cause| self.break_off(endpoint, id, cause)).unwrap_or(0);
        self.count_read(endpoint, id, count as u64);
        self.dispatch(endpoint);
        count
    }
}
