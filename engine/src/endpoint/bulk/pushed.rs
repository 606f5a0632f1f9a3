//! The sender copies a message straight into the receiver's buffer, through a mapping.
//!
//! What an application has just made is in the sender's cache, and would have to come back there for
//! the next message if the receiver read it. What is too long for a cache, both copy at once.
//!
//! Only whole pages are offered, so that they can be replaced if the receive ends first.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use weftlink_transport::{Access, Capabilities, Memory, copy};

use super::ask::{PAGE, Part};
use super::exposure::Loan;
use super::{Exposure, Grant};
use crate::endpoint::lane::Lane;
use crate::endpoint::op::{Op, OpId, Stage};
use crate::endpoint::pump::{Pump, Urgent};
use crate::wire::{self, Header, Span, kind, verdict};

/// About what a core's own cache holds.
const CACHED: usize = 1 << 20;

impl Op {
    /// For a receive that has ended, and whose outcome nobody may ever take.
    pub(in crate::endpoint) fn end_mapped_writes(&mut self, lanes: &mut [Lane]) {
        let Some(extra) = &mut self.extra else { return };
        let is_mapped = |part: &mut Part| matches!(part.exposure, Exposure::Mapped { .. });
        extra.asking.parts.extract_if(.., is_mapped).for_each(|part| part.revoke(lanes));
    }
}

impl Pump<'_> {
    /// Asks for all the rest of a message, or returns false if its buffer has no mapping.
    pub(super) fn invite_mapped_write(&mut self, id: OpId) -> bool {
        let (op, Some(path)) = (&mut self.ops.table[id], self.peer.main_path()) else {
            return false;
        };
        let (lane, rest) = (&mut self.lanes[path.lane], op.eager..op.len);
        if !lane.has(Capabilities::MAP)
            || lane.attributes.needs_local_region
            || self.peer.rails.is_some()
            || op.combine.is_some()
            || op.gpu().is_some()
            || op.reading().is_some()
            || !(lane.eager_limit..=lane.attributes.max_transfer).contains(&rest.len())
        {
            return false;
        }
        let can_read = op.extra.as_ref().is_some_and(|extra| extra.grant.is_some());
        // The sender may not be polling, or may have to wait for a core.
        if can_read && (!op.is_attended || self.config.crowded) {
            return false;
        }
        let share = if can_read { rest.len().saturating_sub(CACHED) / 2 / PAGE * PAGE } else { 0 };
        let start = op.buffer.wrapping_add(rest.start);
        let own =
            weftlink_memory::part_in_own_pages(slice_from_raw_parts_mut(start, rest.len() - share));
        if own.is_empty() {
            return false;
        }
        let (address, len) = (start.wrapping_add(own.start), own.len());
        let memory = Memory { address, len, kind: weftlink_memory::kind_of(address, len) };
        // SAFETY: the op is live, and keeps the part until it is cleaned up.
        let Some((region, key)) = (unsafe { lane.expose(&memory, None, Access::WRITE, path.link) })
        else {
            return false;
        };

        let written = rest.start + own.start..rest.start + own.end;
        let pages = slice_from_raw_parts_mut(address, len);
        let (exposure, part) =
            (Exposure::Mapped { lane: path.lane, region, pages }, self.peer.invite(id));
        let (mut edges, extra) = ([rest.start..written.start, written.end..rest.end], op.extra());
        extra.asking.parts.push(Part::new(part, written.clone(), path.name, exposure));
        if let Some(grant) = extra.grant.take().filter(|_| share > 0) {
            extra.asking.own_share = Some((std::mem::take(&mut edges[1]), grant));
        }
        op.stage = Stage::Accepted;
        edges.into_iter().for_each(|edge| self.ask_for_span(id, edge, None));
        self.ask_for_span(id, written, Some((part, Grant { link: path.name, offset: 0, key })));
        if share > 0 {
            // After the sender has been asked, so that both copy at once.
            self.peer.urgent.push_back(Urgent::Fetch(id));
        }
        true
    }

    fn ask_for_span(&mut self, id: OpId, range: Range<usize>, part: Option<(u32, Grant)>) {
        if range.is_empty() {
            return;
        }
        let (context, grant) =
            part.map(|(part, grant)| (part, grant.to_bytes())).unwrap_or_default();
        let accept = Header::new(kind::ACCEPT, self.ops.table[id].partner, id.bits());
        let span = Span { offset: range.start, len: range.len() };
        self.tell(Header { context, ..accept }, wire::join(&span, &grant), None);
    }

    /// The sender has not been asked for this share, so it waits for `DONE`.
    pub(super) fn read_own_share(&mut self, id: OpId) {
        let op = &mut self.ops.table[id];
        let Some((share, grant)) = op.extra().asking.own_share.take() else { return };
        let grant = Grant { offset: grant.offset.saturating_add(share.start - op.eager), ..*grant };
        // SAFETY: the op is live, and the share lies within its buffer.
        let was_read = unsafe { self.copy_from_mapping(id, &share, &grant) }.is_some();
        if !was_read {
            return self.ask_for_span(id, share, None);
        }
        let op = &mut self.ops.table[id];
        (op.moved, op.extra().asking.owes_done) = (op.moved + share.len(), true);
        if op.moved == op.len {
            let done = Header::new(kind::DONE, op.partner, verdict::SUCCESS.into());
            self.tell(done, wire::Payload::new(), Some(id));
            self.ops.succeed(id);
        }
    }

    /// Gives `None` if there is no mapping, or the sender has withdrawn meanwhile.
    ///
    /// # Safety
    /// The op is live, and the range lies within its buffer.
    unsafe fn copy_from_mapping(
        &mut self,
        id: OpId,
        range: &Range<usize>,
        grant: &Grant,
    ) -> Option<()> {
        let (op, path) = (&mut self.ops.table[id], self.peer.path_named(grant.link)?);
        // SAFETY: the caller's promise.
        let loan = unsafe { Loan::new((self.lanes, path), (op, range), grant, Access::READ) }?;
        let copied = loan.mapped.map(|start| {
            // SAFETY: both sides of a loan have the range's length.
            unsafe {
                copy::overlapping(start.as_ptr().add(loan.offset), loan.local.address, range.len())
            }
        });
        loan.give_back(self.lanes);
        copied?;
        fence(Acquire);
        let transport = &mut self.lanes[path.lane].transport;
        let still_granted = transport.import(path.link, &grant.key).ok()?;
        transport.release(still_granted.id);
        self.peer.tally_on(path).received.add(range.len());
        if weftlink_tracing::is_on() {
            self.trace_mapped_read((path, range.len()), id.token());
        }
        Some(())
    }
}
