//! Writing a stream.

use std::time::{Duration, Instant};

use weftlink_engine::{Endpoint, PeerId, Ticket};

use super::Mux;
use crate::stream::wire::{Header, StreamId};

/// How long a write waits for room in a shared ring, which its peer drains whatever it is reading.
const RING_PATIENCE: Duration = Duration::from_millis(5);
/// A bulk transfer's reader leaves the ring full on purpose, to save a copy.
const RING_PATIENCE_IN_BULK: Duration = Duration::from_micros(100);
const POLLS_PER_YIELD: usize = 64;

impl Mux {
    /// How many bytes a write would take. After 0, a change says when there is room again.
    #[inline]
    pub fn room(&mut self, id: StreamId) -> usize {
        let flow = &mut self.flows[id.index()];
        let Some(line) = flow.peer().and_then(|peer| self.lines.get_mut(peer)) else { return 0 };
        let credit = flow.credit();
        if credit > 0 && line.has_room() && line.failure.is_none() && !flow.is_severed() {
            return credit.try_into().unwrap_or(usize::MAX);
        }
        flow.is_stalled = true;
        if credit > 0 && !std::mem::replace(&mut flow.waits_for_line, true) {
            line.stalled.push(id);
        }
        0
    }

    /// Whether a write would take a good many bytes. After false, a change says when to ask again.
    #[inline]
    pub fn has_ample_room(&mut self, id: StreamId) -> bool {
        let is_ample = self.room(id) > 0 && self[id].has_ample_credit();
        self[id].is_stalled |= !is_ample;
        is_ample
    }

    /// Writes as many of the bytes as there is room for.
    #[inline]
    pub fn write(&mut self, endpoint: &mut Endpoint, id: StreamId, bytes: &[u8]) -> usize {
        let mut done = 0;
        while done < bytes.len() {
            let room = self.room(id).min(bytes.len() - done);
            let Some((peer, to)) = self[id].other_end.filter(|_| room > 0) else { break };
            let room = room.min(self.lines[peer].chunk);
            let patience =
                if self[id].leaving.is_bulk() { RING_PATIENCE_IN_BULK } else { RING_PATIENCE };
            let (header, chunk) = (Header::Data(self[id].written), &bytes[done..][..room]);
            if !self.lines[peer].is_shared_memory {
                self.send(endpoint, id, header, chunk);
            } else if !self.put_in_ring(endpoint, peer, (header, to), chunk, patience) {
                self.room(id);
                break;
            }
            let flow = &mut self[id];
            (flow.written, flow.sent) = (flow.written + room as u64, flow.sent + room as u64);
            flow.leaving.count(room);
            done += room;
        }
        done
    }

    #[inline]
    fn put_in_ring(
        &mut self,
        endpoint: &mut Endpoint,
        peer: PeerId,
        head: (Header, StreamId),
        chunk: &[u8],
        patience: Duration,
    ) -> bool {
        // SAFETY: every way out of here ends the send.
        match unsafe { self.lines[peer].post(endpoint, head, chunk) } {
            Some(Ticket::DONE) => return true,
            Some(ticket) if self.wait_for_ring(endpoint, ticket, patience) => return true,
            _ => {}
        }
        if let Some(line) = self.lines.get_mut(peer) {
            line.pad(endpoint, head.1, chunk.len());
            self.note_busy(peer);
        }
        false
    }

    /// Ends a send either way, and returns whether its bytes are in the ring.
    #[cold]
    fn wait_for_ring(
        &mut self,
        endpoint: &mut Endpoint,
        ticket: Ticket,
        patience: Duration,
    ) -> bool {
        let began = Instant::now();
        while began.elapsed() < patience {
            for _ in 0..POLLS_PER_YIELD {
                if let Some(outcome) = endpoint.take(ticket) {
                    return outcome.is_ok();
                }
                self.progress(endpoint);
            }
            std::thread::yield_now();
        }
        endpoint.withdraw(ticket);
        let outcome = endpoint.take(ticket);
        if outcome.is_none() {
            endpoint.force_end(ticket);
        }
        matches!(outcome, Some(Ok(_)))
    }
}
