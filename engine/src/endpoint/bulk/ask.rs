//! The receiver asks for the rest of a message, as a stream or in parts.

use std::ops::Range;

use weftlink_transport::{Access, MemoryKind};

use super::{Exposure, Grant};
use crate::endpoint::lane::Lane;
use crate::endpoint::op::{OpId, Role, Stage};
use crate::endpoint::peer::Path;
use crate::endpoint::pump::{Busy, Pump, Urgent};
use crate::endpoint::receive::TOO_MUCH;
use crate::endpoint::rma::WindowQuery;
use crate::endpoint::{Core, Fault, PeerId};
use crate::wire::{self, Header, Span, kind, verdict};

/// One is moving, one is ready behind it, and one is being asked for.
const PARTS_PER_PATH: usize = 3;
/// On rails, a part takes about this long. Each rail gets another when it has finished one, so one
/// that is slower than it claims gets fewer.
const PART_NS: f64 = 500_000.0;
const SHORTEST_PART: usize = 64 << 10;
pub(super) const PAGE: usize = 4096;
/// Parts are cut at multiples of this, for a GPU may poll flags in lines that are being filled.
const CUT: usize = 128;

/// What a receive has asked for in parts, and has yet to.
#[derive(Default)]
pub(in crate::endpoint) struct Asking {
    pub(super) parts: Vec<Part>,
    unasked: Vec<Range<usize>>,
    /// How often a part's length is halved, since a registration failed.
    halvings: u32,
    pub(super) owes_done: bool,
    /// What the receiver reads by itself while the sender writes, and the key for that.
    pub(super) own_share: Option<(Range<usize>, Box<Grant>)>,
}

pub(super) struct Part {
    /// Its notification, and what `DATA` calls it. A part that is asked for again gets another.
    pub(super) id: u32,
    range: Range<usize>,
    pub(super) link: u64,
    /// How much of it has arrived.
    arrived: usize,
    pub(super) exposure: Exposure,
}

impl Part {
    pub(super) fn new(id: u32, range: Range<usize>, link: u64, exposure: Exposure) -> Self {
        Self { id, range, link, arrived: 0, exposure }
    }

    /// Ends the sender's access to it.
    pub(super) fn revoke(self, lanes: &mut [Lane]) {
        if let (Exposure::Mapped { pages, .. }, false) = (&self.exposure, self.is_whole()) {
            // SAFETY: they are the buffer's own, and it has not gone back to its owner yet.
            unsafe { weftlink_memory::make_private(*pages) };
        }
        self.exposure.revoke(lanes);
    }

    pub(super) fn is_whole(&self) -> bool {
        self.arrived == self.range.len()
    }
}

impl Pump<'_> {
    /// Asks for a stream, unless parts would be faster. Returns whether they would.
    pub(super) fn accept(&mut self, id: OpId) -> Result<bool, Busy> {
        let op = &mut self.ops.table[id];
        let rest = op.eager..op.len;
        let is_direct = |path: Path| op.is_direct((path.lane, &mut self.lanes[path.lane]), op.len);
        let is_direct = self.peer.paths().any(is_direct);
        let lane = &self.lanes[self.peer.lane];
        let in_parts = is_direct
            || op.combine.is_none()
                && op.gpu().is_none()
                && lane.one_sided_is_faster(rest.len())
                && lane.can_expose(&MemoryKind::Host, Access::WRITE);
        if in_parts {
            op.extra().asking.unasked.push(rest);
        } else {
            let accept = Header::new(kind::ACCEPT, op.partner, id.bits());
            self.post(accept, &[], None, false)?;
        }
        self.ops.table[id].stage = Stage::Accepted;
        Ok(in_parts)
    }

    pub(super) fn ask_for_parts(&mut self, id: OpId) {
        let Some(extra) = &mut self.ops.table[id].extra else { return };
        let Asking { parts, unasked, .. } = &mut extra.asking;
        let is_over =
            |part: &mut Part| part.is_whole() || self.peer.path_named(part.link).is_none();
        for part in Vec::from_iter(parts.extract_if(.., is_over)) {
            if !part.is_whole() {
                self.peer.invitations.remove(&part.id);
                unasked.push(part.range.clone());
            }
            part.revoke(self.lanes);
        }
        while self.ask_for_a_part(id) {}
    }

    /// The longest part for a path: on rails, its share of the message by speed.
    fn part_len(&self, path: Path, message_len: usize) -> usize {
        let lane = &self.lanes[path.lane];
        let limit = lane.attributes.max_transfer.min(lane.largest_piece());
        if self.peer.rails.is_none() {
            return limit;
        }
        let total: f64 = self.peer.paths().map(|path| path.bytes_per_ns).sum();
        let time_ns = (message_len as f64 / total).min(PART_NS);
        ((time_ns * path.bytes_per_ns) as usize + 1)
            .next_multiple_of(PAGE)
            .max(SHORTEST_PART)
            .min(limit)
    }

    /// Returns whether to go on.
    fn ask_for_a_part(&mut self, id: OpId) -> bool {
        let op = &mut self.ops.table[id];
        let (accept, rest) = (Header::new(kind::ACCEPT, op.partner, id.bits()), op.len - op.eager);
        let Some(Asking { parts, unasked, halvings, .. }) =
            op.extra.as_ref().map(|extra| &extra.asking)
        else {
            return false;
        };
        let (Some(unasked), is_idle) = (unasked.last().cloned(), parts.is_empty()) else {
            return false;
        };
        let load = |path: &Path| parts.iter().filter(|part| part.link == path.name).count();
        let reaches = |path: &Path| {
            op.gpu().is_none() || op.is_direct((path.lane, &mut self.lanes[path.lane]), op.len)
        };
        let path = self.peer.paths().filter(reaches).min_by_key(|path| (load(path), path.lane));
        if path.is_some_and(|path| load(&path) == PARTS_PER_PATH) {
            return false;
        }

        let (halvings, mut range, mut exposed) = (*halvings, unasked.clone(), None);
        if let Some(path) = path {
            let len = self.part_len(path, rest).min(rest.next_multiple_of(CUT)) >> halvings;
            let len = if len < CUT { len.max(1) } else { len / CUT * CUT };
            range.end = range.end.min(range.start + len);
            // Never as shared memory: only whole pages of a mapping can be taken back.
            // SAFETY: the op is live, and keeps the exposure until it is cleaned up.
            exposed = unsafe {
                self.ops.table[id].expose(
                    (self.lanes, path),
                    (&range, MemoryKind::Host),
                    Access::WRITE,
                )
            };
        }
        let asking = &mut self.ops.table[id].extra().asking;
        let (header, grant) = match exposed {
            Some((exposure, grant)) => {
                let part = self.peer.invite(id);
                asking.parts.push(Part::new(part, range.clone(), grant.link, exposure));
                asking.owes_done = self.peer.rails.is_some();
                (Header { context: part, ..accept }, grant.to_bytes())
            }
            // The parts under way will free their share of the locked memory.
            None if !is_idle => return false,
            None if path.is_some() && range.len() >= 2 * SHORTEST_PART => {
                asking.halvings += 1;
                return true;
            }
            None => {
                range = unasked.clone();
                (accept, wire::Payload::new())
            }
        };
        asking.unasked.pop();
        asking.unasked.extend(Some(range.end..unasked.end).filter(|rest| !rest.is_empty()));
        let span = Span { offset: range.start, len: range.len() };
        self.tell(header, wire::join(&span, &grant), None);
        true
    }
}

impl Core {
    pub(in crate::endpoint) fn on_data(
        &mut self,
        from: PeerId,
        header: &Header,
        data: &[u8],
    ) -> Result<(), Fault> {
        let offset = header.stamp as usize;
        let (id, op) = match self.ops.named_by(from, header.tag) {
            Some((id, op)) if op.is_receive() || op.role == Role::Query(WindowQuery::Get) => {
                (id, op)
            }
            Some(_) => return Err(Fault::Protocol("it sent data that nobody asked for")),
            // The op was cancelled.
            None => return Ok(()),
        };
        if header.context == 0 {
            return self.place(id, offset, data);
        }
        // If it is not found, it has been asked for again, or was written after all.
        let mut parts = op.extra().asking.parts.iter_mut();
        let Some(part) = parts.find(|part| part.id == header.context && !part.is_whole()) else {
            return Ok(());
        };
        if !part.range.contains(&offset)
            || data.len() > (part.range.end - offset).min(part.range.len() - part.arrived)
        {
            return Err(TOO_MUCH);
        }
        part.arrived += data.len();
        let whole = part.is_whole().then(|| part.range.len());
        self.write_at(id, offset, data)?;
        if let Some(len) = whole {
            self.peers[from].invitations.remove(&header.context);
            self.count_part(id, len);
        }
        Ok(())
    }

    pub(in crate::endpoint) fn on_notified(&mut self, from: PeerId, value: u32) {
        if let Some(id) = self.peers[from].invitations.remove(&value)
            && let Some(op) = self.ops.live(id)
            && let Some(part) = op.extra().asking.parts.iter_mut().find(|part| part.id == value)
        {
            part.arrived = part.range.len();
            let len = part.arrived;
            if let Some(path) = self.peers[from].path_named(part.link) {
                self.peers[from].tally_on(path).received.add(len);
                if weftlink_tracing::is_on() {
                    self.trace_written(from, id, (path, len));
                }
            }
            self.count_part(id, len);
        }
    }

    fn count_part(&mut self, id: OpId, len: usize) {
        let op = &mut self.ops.table[id];
        let from = op.peer;
        op.moved += len;
        if op.moved >= op.len {
            self.finish_receive(id);
        } else if !op.extra().asking.unasked.is_empty() {
            self.peers[from].urgent.push_back(Urgent::Fetch(id));
            self.activate(from);
        }
    }

    /// Ends a receive whose last bytes have arrived.
    pub(in crate::endpoint) fn finish_receive(&mut self, id: OpId) {
        let op = &self.ops.table[id];
        if op.extra.as_ref().is_some_and(|extra| extra.asking.owes_done) {
            let done = Header::new(kind::DONE, op.partner, verdict::SUCCESS.into());
            self.tell(op.peer, done, &[], Some(id));
        }
        if self.ops.finish_on_device(id) {
            self.activate(self.ops.table[id].peer);
        }
        self.ops.succeed(id);
    }
}
