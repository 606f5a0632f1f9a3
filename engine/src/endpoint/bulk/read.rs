//! The receiver reads a message out of the sender's buffer.

use weftlink_transport::{Access, Capabilities, Local, MemoryKind};

use super::ask::PAGE;
use super::exposure::Loan;
use crate::endpoint::op::{OpId, Stage};
use crate::endpoint::pump::{Busy, Pump};
use crate::wire::{Header, Payload, kind, verdict};

/// The reads of a receive. While they hold it, the fabric may be using its buffer.
pub(in crate::endpoint) struct Reading {
    pub(super) loan: Loan,
    pub(super) posted: usize,
    pub(super) failed: bool,
    /// What is read into, if the message has already been reduced through a mapping.
    pub(super) probe: Option<Vec<u8>>,
}

impl Pump<'_> {
    /// The end of an offer: a key to read a long message with, or nothing if that would not pay.
    pub(in crate::endpoint) fn grant_to_read(&mut self, id: OpId) -> Payload {
        let (op, lane) = (&mut self.ops.table[id], &self.lanes[self.peer.lane]);
        let is_long = op.len > lane.eager_limit;
        // A collective's segments are just that long, and a mapping saves each a copy. But a sender
        // that waits for its receiver's turn at a core loses more.
        if (is_long
            || op.len == lane.eager_limit && lane.has(Capabilities::MAP) && !self.config.crowded)
            && op.gpu().is_none()
            && op.extra.as_ref().is_none_or(|extra| extra.offered.is_none())
            && let Some(path) = self.peer.main_path()
        {
            let (lane, kind) =
                (&self.lanes[path.lane], weftlink_memory::kind_of(op.buffer, op.len));
            let is_mapped =
                matches!(kind, MemoryKind::Shared { .. }) && lane.has(Capabilities::MAP);
            // A read takes one rail, and registers all of the buffer at once.
            let parts_are_better = (self.peer.rails.is_some() || op.len > lane.largest_piece())
                && lane.can_expose(&MemoryKind::Host, Access::WRITE);
            let is_faster =
                match self.config.shortest_pulled.filter(|_| lane.has(Capabilities::MAP)) {
                    Some(shortest) => op.len >= shortest,
                    None => lane.one_sided_is_faster(op.len) && !parts_are_better,
                };
            if is_mapped || is_long && self.config.receiver_pulls.unwrap_or(is_faster) {
                // SAFETY: the op is live, and keeps the exposure until it is cleaned up.
                let offered =
                    unsafe { op.expose((self.lanes, path), (&(0..op.len), kind), Access::READ) };
                if offered.is_some() {
                    op.extra().offered = offered;
                }
            }
        }
        let offered = op.extra.as_ref().and_then(|extra| extra.offered.as_ref());
        offered.map(|(_, grant)| grant.to_bytes()).unwrap_or_default()
    }

    /// Returns false if the message cannot be read, and has to be asked for.
    pub(super) fn read_rest(&mut self, id: OpId) -> Result<bool, Busy> {
        let op = &mut self.ops.table[id];
        let grant = op.extra.as_mut().and_then(|extra| extra.grant.take());
        if let Some(grant) = grant.as_ref().filter(|_| op.combine.is_some()) {
            self.ops.table[id].extra().reading = self.reduce_from_mapping(id, grant);
        } else if let Some(grant) = grant
            && let Some(path) = self.peer.path_named(grant.link)
            && let most = self.lanes[path.lane].attributes.max_transfer
            // Some drivers deliver a very short read with the CPU, and a last piece could be one.
            && (op.gpu().is_none() || (PAGE..=most).contains(&op.len))
        {
            let rest = op.eager..op.len;
            // SAFETY: the op is live.
            let loan = unsafe { Loan::new((self.lanes, path), (op, &rest), &grant, Access::READ) };
            if loan.is_some() {
                op.expect_remote_writes();
            }
            op.extra().reading =
                loan.map(|loan| Reading { loan, posted: 0, failed: false, probe: None });
        }

        while let Some(reading) = self.ops.table[id].reading()
            && !reading.failed
            && reading.posted < reading.loan.local.len
        {
            let Loan { path, local, remote, offset, .. } = reading.loan;
            let lane = &mut self.lanes[path.lane];
            let len = (local.len - reading.posted).min(lane.attributes.max_transfer);
            let piece = Local { address: local.address.wrapping_add(reading.posted), len, ..local };
            lane.warm();
            let post = self.peer.path_named(path.name).and_then(|_| {
                // SAFETY: the op is held until the read ends, or its link is aborted.
                unsafe { lane.transport.read(piece, remote, offset + reading.posted, id.token()) }
                    .ok()
            });
            reading.failed = post.is_none();
            if let Some(post) = post {
                self.note(post, Some(id))?;
                self.peer.tally_on(path).received.add(len);
                if weftlink_tracing::is_on() {
                    self.trace_read((path, len), id.token(), post);
                }
                self.ops.table[id].reading().into_iter().for_each(|reading| reading.posted += len);
            }
        }

        let op = &mut self.ops.table[id];
        if op.holds > 0 && op.reading().is_some() {
            // The last completion fetches again.
            return Ok(true);
        }
        let Some(Reading { loan, failed, probe, .. }) =
            op.extra.as_mut().and_then(|extra| extra.reading.take())
        else {
            return Ok(false);
        };
        loan.give_back(self.lanes);
        if !failed {
            let done = Header::new(kind::DONE, op.partner, verdict::SUCCESS.into());
            self.tell(done, Payload::new(), Some(id));
            self.ops.finish_on_device(id);
            self.ops.succeed(id);
        } else if probe.is_some() {
            self.ops.table[id].stage = Stage::Accepted;
        }
        Ok(!failed || probe.is_some())
    }
}
