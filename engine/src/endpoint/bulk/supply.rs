//! The sender streams or writes what the receiver has asked for.

use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;
use weftlink_transport::{Access, Post};

use super::Grant;
use super::exposure::Loan;
use crate::endpoint::op::{OpId, Ops, Role, Stage};
use crate::endpoint::pump::{Bulk, Busy, Pump};
use crate::endpoint::rails::Route;
use crate::endpoint::{Core, Endpoint, Fault, PeerId};
use crate::wire::{self, Header, Span, kind};

/// What a send that is asked for in parts has under way.
#[derive(Default)]
pub(in crate::endpoint) struct Supplying {
    /// While they hold the op, the fabric may be using its buffer.
    pub(in crate::endpoint) writes: Slab<Write>,
    /// The parts that are queued or being written.
    unfinished: usize,
    awaits_done: bool,
}

pub(in crate::endpoint) struct Write {
    range: Range<usize>,
    part: u32,
    grant: Box<Grant>,
    pub(super) loan: Option<Loan>,
}

/// Bytes of a send that are to go as `DATA`.
#[derive(Clone, Copy)]
pub(in crate::endpoint) struct Push {
    op: OpId,
    next: usize,
    end: usize,
    part: u32,
}

impl Ops {
    /// Counts off a part whose bytes are all on their way.
    fn finish_part(&mut self, id: OpId) {
        let Some(op) = self.live(id) else { return };
        let mut awaits_done = false;
        if let Some(extra) = &mut op.extra {
            extra.supplying.unfinished = extra.supplying.unfinished.saturating_sub(1);
            awaits_done = extra.supplying.awaits_done;
        }
        if op.moved >= op.len && !awaits_done {
            self.succeed(id);
        }
    }

    /// Ends a write. One that has not worked is streamed instead.
    fn finish_write(
        &mut self,
        id: OpId,
        slot: usize,
        worked: bool,
    ) -> (Option<Loan>, Option<Bulk>) {
        let op = &mut self.table[id];
        let Write { range, part, loan, .. } = op.extra().supplying.writes.remove(slot);
        if !worked {
            return (
                loan,
                Some(Bulk::Push(Push { op: id, next: range.start, end: range.end, part })),
            );
        }
        op.moved += range.len();
        self.finish_part(id);
        (loan, None)
    }
}

impl Pump<'_> {
    /// Streams what is at the front of the bulk queue.
    pub(in crate::endpoint) fn push(&mut self, mut push: Push) -> Result<(), Busy> {
        let Some(op) = self.ops.live(push.op) else { return Ok(()) };
        let header = Header { context: push.part, ..Header::new(kind::DATA, op.partner, 0) };
        let sent = self.stream(push.op, header, (&mut push.next, push.end), Route::Any);
        self.peer.bulk[0] = Bulk::Push(push);
        sent.map(|()| self.ops.finish_part(push.op))
    }

    /// Posts the queued writes. A link that is busy holds up only its own.
    pub(in crate::endpoint) fn post_writes(&mut self) -> Result<(), Busy> {
        let (mut busy_links, mut index) = (SmallVec::<[u64; 8]>::new(), 0);
        let links = self.peer.paths().count().max(1);
        while let Some(&(id, slot)) =
            self.peer.writes.get(index).filter(|_| busy_links.len() < links)
        {
            let link = self.ops.live(id).map(|op| op.extra().supplying.writes[slot].grant.link);
            match link {
                Some(link) if busy_links.contains(&link) => index += 1,
                Some(link) if self.write(id, slot).is_err() => busy_links.push(link),
                _ => drop(self.peer.writes.remove(index)),
            }
        }
        if busy_links.is_empty() { Ok(()) } else { Err(Busy) }
    }

    fn write(&mut self, id: OpId, slot: usize) -> Result<(), Busy> {
        let op = &mut self.ops.table[id];
        let Write { range, part, grant, loan } = &op.extra().supplying.writes[slot];
        let (range, part) = (range.clone(), *part);
        let path = self.peer.path_named(grant.link);
        let path = path.filter(|path| range.len() <= self.lanes[path.lane].attributes.max_transfer);
        if let (Some(path), None) = (path, loan) {
            let grant = Grant::clone(grant);
            // SAFETY: the op is live, and `on_accept` checked the range.
            let loan =
                unsafe { Loan::new((self.lanes, path), (op, &range), &grant, Access::WRITE) };
            let starts = loan.is_some();
            op.extra().supplying.writes[slot].loan = loan;
            if starts && weftlink_tracing::is_on() {
                self.trace_write((path, range.len()), id.token_of(slot), None);
            }
        }
        let op = &mut self.ops.table[id];
        let loan = op.extra().supplying.writes[slot].loan.as_ref().filter(|_| path.is_some());
        let post = loan.and_then(|&Loan { path, local, remote, offset, .. }| {
            let lane = &mut self.lanes[path.lane];
            lane.warm();
            // SAFETY: the op is held until the write ends, or its link is aborted.
            unsafe { lane.transport.write(local, remote, offset, Some(part), id.token_of(slot)) }
                .ok()
        });
        self.note(post.unwrap_or(Post::Done), Some(id))?;
        if let Some(path) = path.filter(|_| post.is_some()) {
            self.peer.tally_on(path).sent.add(range.len());
            if weftlink_tracing::is_on() {
                self.trace_write((path, range.len()), id.token_of(slot), post);
            }
        }
        if post != Some(Post::Pending) {
            let (loan, instead) = self.ops.finish_write(id, slot, post.is_some());
            loan.into_iter().for_each(|loan| loan.give_back(self.lanes));
            self.peer.bulk.extend(instead);
        }
        Ok(())
    }
}

impl Core {
    pub(in crate::endpoint) fn on_accept(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        const MALFORMED: Fault = Fault::Protocol("it accepted what was not offered");
        let Some((id, op)) = self.ops.named_by(from, header.tag) else { return Ok(()) };
        if op.role != Role::Send || op.eager == op.len {
            return Err(MALFORMED);
        }
        let peer = &mut self.peers[from];
        let mut push = Push { op: id, next: op.eager, end: op.len, part: header.context };
        let mut grant = None;
        if let Some((Span { offset, len }, rest)) = wire::split(payload) {
            if !(op.eager..op.len).contains(&offset) || !(1..=op.len - offset).contains(&len) {
                return Err(MALFORMED);
            }
            (push.next, push.end, grant) = (offset, offset + len, Grant::read(rest)?);
            let supplying = &mut op.extra().supplying;
            supplying.unfinished += 1;
            supplying.awaits_done |= grant.is_some() && peer.rails.is_some();
            if supplying.unfinished.max(supplying.writes.len()) >= OpId::SLOTS {
                return Err(Fault::Protocol("it asked for too many parts at once"));
            }
        } else if op.stage != Stage::Started || !payload.is_empty() {
            return Err(MALFORMED);
        }
        (op.stage, op.partner) = (Stage::Accepted, header.stamp);
        match grant {
            Some(grant) => {
                let write =
                    Write { range: push.next..push.end, part: push.part, grant, loan: None };
                peer.writes.push_back((id, op.extra().supplying.writes.insert(write)));
            }
            None => peer.bulk.push_back(Bulk::Push(push)),
        }
        self.activate(from);
        Ok(())
    }
}

impl Endpoint {
    pub(super) fn on_written(&mut self, id: OpId, slot: usize, worked: bool) {
        let Some(to) = self.core.ops.table.get(id).map(|op| op.peer) else { return };
        let (loan, instead) = self.core.ops.finish_write(id, slot, worked);
        loan.into_iter().for_each(|loan| loan.give_back(&mut self.lanes));
        if let (Some(instead), Some(_)) = (instead, self.core.ops.live(id)) {
            self.core.peers[to].bulk.push_back(instead);
            self.core.activate(to);
        }
        self.core.ops.let_go(id);
    }
}
