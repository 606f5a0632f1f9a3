//! Receiving: posting, probing, and placing the bytes that arrive.

use super::bulk::Grant;
use super::matching::{Announcement, op_takes};
use super::op::{Op, OpId, Ops, Role, Stage};
use super::peer::{self, State};
use super::pump::Urgent;
use super::queue::Place;
use super::{
    Connection, Core, Endpoint, Envelope, Fault, Outcome, PeerId, Selector, Ticket, trace,
};
use crate::wire::{self, Header, Offer};
use crate::{Error, Result};

pub(super) const TOO_MUCH: Fault = Fault::Protocol("it sent more than it announced");

/// Has a receive combine what arrives with other data, straight from the transport's buffer.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    /// Computes `out[i] = left[i] op right[i]` over that many bytes, at any alignment.
    pub kernel: unsafe fn(out: *mut u8, left: *const u8, right: *const u8, bytes: usize),
    /// The other operand. It is as long as the buffer, and is the buffer or lies apart from it.
    pub with: *const u8,
    /// The size of an element: a power of two, up to 64.
    pub element: u8,
    /// Whether what arrives is the left operand.
    pub arrival_is_left: bool,
}

/// Where a message goes.
#[derive(Clone, Copy, Debug)]
pub struct Sink {
    /// The buffer.
    pub buffer: *mut [u8],
    /// What to do other than copy.
    pub combine: Option<Combine>,
}

impl Sink {
    /// # Safety
    /// It is valid host memory, and the bytes fit.
    #[inline(always)]
    pub(super) unsafe fn write_at(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the caller's promise.
        unsafe {
            let target = self.buffer.cast::<u8>().add(offset);
            match self.combine {
                None => weftlink_transport::copy::bytes(bytes.as_ptr(), target, bytes.len()),
                Some(Combine { kernel, with, element, arrival_is_left }) => {
                    let (ours, theirs) = (with.add(offset), bytes.as_ptr());
                    let (left, right) =
                        if arrival_is_left { (theirs, ours) } else { (ours, theirs) };
                    kernel(target, left, right, bytes.len() & !(usize::from(element) - 1));
                }
            }
        }
    }
}

impl Op {
    /// Puts some of a message in place, and counts it. Returns whether the message is now whole.
    /// This and the next are for host memory.
    #[inline(always)]
    fn place(&mut self, offset: usize, bytes: &[u8]) -> Result<bool, Fault> {
        if bytes.len() > self.len - self.moved {
            return Err(TOO_MUCH);
        }
        self.write_at(offset, bytes)?;
        self.moved += bytes.len();
        Ok(self.moved == self.len)
    }

    /// The op must not have ended.
    #[inline(always)]
    fn write_at(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Fault> {
        if offset > self.len || bytes.len() > self.len - offset {
            return Err(TOO_MUCH);
        }
        let buffer = std::ptr::slice_from_raw_parts_mut(self.buffer, self.len);
        // SAFETY: the op has not ended, so the poster's promise holds for `len` bytes.
        unsafe { Sink { buffer, combine: self.combine }.write_at(offset, bytes) };
        Ok(())
    }
}

impl Endpoint {
    /// Starts a receive.
    ///
    /// # Errors
    /// If no message waits and its source is gone, if the context was aborted, or if too many
    /// requests are unfinished.
    ///
    /// # Safety
    /// The sink's memory stays valid, and otherwise unused, until the outcome has been taken or the
    /// ticket cancelled.
    #[inline(always)]
    pub unsafe fn post_receive(&mut self, selector: Selector, sink: Sink) -> Result<Ticket> {
        // SAFETY: the caller's promise.
        unsafe { self.post_receive_and(selector, sink, |_, _| {}) }
    }

    /// The same, with a `prepare` that sees the op before any message does.
    #[inline(always)]
    pub(super) unsafe fn post_receive_and(
        &mut self,
        selector: Selector,
        sink: Sink,
        prepare: impl FnOnce(&mut Ops, OpId),
    ) -> Result<Ticket> {
        let envelope =
            Envelope { context: selector.context, tag: selector.tag.unwrap_or(0), stamp: 0 };
        self.core.check_context(envelope.context, envelope.tag)?;
        let role = Role::Receive { any_tag: selector.tag.is_none() };
        let from = selector.peer.unwrap_or_default();
        let Sink { buffer, combine } = sink;
        let op =
            move || Op { combine, ..Op::new(role, from, envelope, buffer.cast(), buffer.len()) };
        if let Some((from, place)) = self.core.find_unexpected(&selector) {
            let id = self.core.ops.insert(op)?;
            prepare(&mut self.core.ops, id);
            self.receive_unexpected(id, from, place);
            return Ok(Ticket::of(id));
        }
        self.expect_from(&selector)?;
        let id = self.core.ops.insert(op)?;
        prepare(&mut self.core.ops, id);
        self.core.enqueue_posted(id);
        if trace::is_on() {
            self.core.trace_begin(id);
        }
        Ok(Ticket::of(id))
    }

    /// Makes sure that a message could still come, and that its sender's death would be seen.
    #[inline(always)]
    fn expect_from(&mut self, selector: &Selector) -> Result<()> {
        let Some(from) = selector.peer else {
            return self.check_process().and_then(|()| self.core.check_group(selector.context));
        };
        let peer = self.core.peers.get(from).ok_or_else(peer::removed)?;
        if peer.state == State::Ready {
            self.lanes[peer.lane].warm();
            return Ok(());
        }
        self.connect(from);
        self.check_peer_to_post(from, selector.context)
    }

    #[inline(never)]
    fn receive_unexpected(&mut self, id: OpId, from: PeerId, place: Place) {
        if trace::is_on() {
            self.core.trace_begin(id);
        }
        let len = self.core.peers[from].queues.unexpected.get(place).announcement.len;
        if self.core.check_fits(id, from, len)
            && let Some(message) = self.core.dequeue_unexpected(from, place)
        {
            let started = self.core.start_receive(id, from, message.announcement, &message.data);
            debug_assert!(started.is_ok(), "lengths are checked as messages arrive");
            self.core.matcher.recycle(message.data);
            if let (Err(error), Some(_)) = (self.check_peer(from), self.core.ops.live(id)) {
                self.core.ops.fail(id, error);
            }
            if self.core.peers[from].active {
                self.pump_now(from, false);
            }
        }
    }

    /// The message that a receive would get now, which stays where it is.
    ///
    /// # Errors
    /// If there is none, and its source is gone.
    pub fn probe(&mut self, selector: Selector) -> Result<Option<Outcome>> {
        self.core.check_context(selector.context, selector.tag.unwrap_or(0))?;
        match self.core.find_unexpected(&selector) {
            Some((from, place)) => Ok(Some(
                self.core.peers[from].queues.unexpected.get(place).announcement.outcome(from),
            )),
            None => self.expect_from(&selector).map(|()| None),
        }
    }

    /// Whether any message waits for a receive.
    #[inline(always)]
    pub fn has_waiting(&self) -> bool {
        !self.core.backlogged_peers().is_empty()
    }

    /// The peers that have such a message, in the order in which they got one.
    #[inline(always)]
    pub fn waiting_peers(&self) -> &[PeerId] {
        self.core.backlogged_peers()
    }

    /// How many of a peer's messages wait.
    #[inline(always)]
    pub fn waiting_count(&self, peer: PeerId) -> usize {
        self.core.peers.get(peer).map_or(0, |peer| peer.queues.unexpected.len())
    }

    /// The oldest message that waits on a connection, which stays where it is.
    #[inline(always)]
    pub fn peek(&mut self, connection: Connection) -> Option<Outcome> {
        let (place, peer) = (self.core.first_on(connection)?, connection.peer());
        Some(self.core.peers[peer].queues.unexpected.get(place).announcement.outcome(peer))
    }

    /// Receives what [`peek`](Self::peek) has found with no request and no copy, by swapping
    /// buffers with `bytes`. After false, which is for a message that has not come whole, post a
    /// receive instead.
    #[inline]
    pub fn take_whole(&mut self, connection: Connection, bytes: &mut Vec<u8>) -> bool {
        let (Some(place), from) = (self.core.first_on(connection), connection.peer()) else {
            return false;
        };
        let message = self.core.peers[from].queues.unexpected.get(place);
        if message.data.len() < message.announcement.len || trace::is_on() {
            return false;
        }
        let Some(message) = self.core.dequeue_unexpected(from, place) else { return false };
        bytes.clear();
        if !message.data.is_empty() {
            self.core.matcher.recycle(std::mem::replace(bytes, message.data));
        }
        true
    }

    /// Every message of a context that waits for a receive.
    pub fn waiting(&self, context: u32) -> impl Iterator<Item = Outcome> {
        self.core.backlogged_peers().iter().flat_map(move |&from| {
            let messages = self.core.peers[from].queues.unexpected.of_context(context);
            messages.map(move |message| message.outcome(from))
        })
    }
}

impl Core {
    #[inline(always)]
    fn first_on(&mut self, connection: Connection) -> Option<Place> {
        let selector = connection.selector(None);
        match self.peers.get(connection.peer())?.queues.unexpected.first_at_hand() {
            Some(it) if it.announcement.envelope.context == selector.context => {
                Some(Place::Recent(0))
            }
            _ => self.find_unexpected(&selector).map(|(_, place)| place),
        }
    }

    /// Fails a receive that is too small.
    fn check_fits(&mut self, id: OpId, from: PeerId, bytes: usize) -> bool {
        let capacity = self.ops.table[id].len;
        if bytes > capacity {
            self.ops
                .fail(id, Error::MessageTooLarge { peer: self.peers[from].name, bytes, capacity });
        }
        bytes <= capacity
    }

    fn start_receive(
        &mut self,
        id: OpId,
        from: PeerId,
        message: Announcement,
        data: &[u8],
    ) -> Result<(), Fault> {
        if trace::is_on() {
            self.trace_match(id, from, &message);
        }
        let op = &mut self.ops.table[id];
        (op.stage, op.peer, op.envelope, op.len) =
            (Stage::Started, from, message.envelope, message.len);
        (op.eager, op.partner, op.is_attended) =
            (message.eager, message.partner, message.is_attended);
        if op.extra.is_some() {
            self.place(id, 0, data)?;
        } else if op.place(0, data)? {
            (op.stage, self.ops.stirred) = (Stage::Ended, true);
            return Ok(());
        }
        let (Some(op), peer) = (self.ops.live(id), &mut self.peers[from]) else { return Ok(()) };
        if op.moved < op.eager {
            peer.arriving = Some((op.partner, id));
        }
        if op.eager < op.len && peer.state == State::Ready {
            if message.grant.is_some() {
                op.extra().grant = message.grant;
            }
            peer.urgent.push_back(Urgent::Fetch(id));
            self.activate(from);
        }
        Ok(())
    }

    #[inline(always)]
    fn on_announced(
        &mut self,
        from: PeerId,
        message: Announcement,
        data: &[u8],
    ) -> Result<(), Fault> {
        while let Some(id) = self.match_posted(from, &message.envelope) {
            if self.check_fits(id, from, message.len) {
                let credit = &mut self.peers[from].credit;
                credit.consume(message.eager);
                if credit.needs_own_message() {
                    self.activate(from);
                }
                return self.start_receive(id, from, message, data);
            }
        }

        if !self.aborts.is_empty() && self.refuse_if_aborted(from, &message) {
            return Ok(());
        }
        self.peers[from].credit.keep(message.eager)?;
        self.enqueue_unexpected(from, message, data)?;
        if self.closing {
            self.refuse_unexpected(from);
        }
        Ok(())
    }

    /// The usual case, a message for the oldest receive, looks up the peer and the op once.
    #[inline(always)]
    pub(super) fn on_eager(
        &mut self,
        from: PeerId,
        header: Header,
        data: &[u8],
    ) -> Result<(), Fault> {
        let (envelope, len) = (Envelope::of(&header), data.len());
        let peer = &mut self.peers[from];
        peer.credit.regain(header.credit);
        peer.tally.received_whole.add(len);
        if self.matcher.posted_any.is_empty()
            && let Some(&id) = peer.queues.posted.first_at_hand()
            && let Some(op) = self.ops.table.get_mut(id)
            && op_takes(op, &envelope)
            && len <= op.len
            && op.extra.is_none()
        {
            (op.stage, op.envelope, op.len) = (Stage::Ended, envelope, len);
            op.place(0, data)?;
            peer.queues.posted.remove(Place::Recent(0));
            peer.credit.consume(len);
            if peer.credit.needs_own_message() || !peer.sends.is_empty() {
                self.activate(from);
            }
            return Ok(());
        }
        self.on_other_eager(from, Envelope::of(&header), header.sequence, data)
    }

    #[inline(never)]
    fn on_other_eager(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        sequence: u32,
        data: &[u8],
    ) -> Result<(), Fault> {
        self.resume_sends(from);
        let len = data.len();
        self.on_announced(
            from,
            Announcement {
                envelope,
                len,
                eager: len,
                partner: 0,
                sequence,
                is_attended: false,
                grant: None,
            },
            data,
        )
    }

    pub(super) fn on_offer(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        const MALFORMED: Fault = Fault::Protocol("it sent a malformed offer");
        let (Offer { op, len, eager, is_attended }, grant) =
            wire::split(payload).ok_or(MALFORMED)?;
        let (eager, is_attended) = (eager as usize, is_attended != 0);
        if eager > len || op == 0 || (eager > 0 && !grant.is_empty()) {
            return Err(MALFORMED);
        }
        let grant = Grant::read(grant)?;
        self.peers[from].arriving = None;
        self.peers[from].tally.offered.add(len);
        let (envelope, sequence) = (Envelope::of(header), header.sequence);
        self.on_announced(
            from,
            Announcement { envelope, len, eager, partner: op, sequence, is_attended, grant },
            &[],
        )
    }

    pub(super) fn on_more(
        &mut self,
        from: PeerId,
        header: &Header,
        data: &[u8],
    ) -> Result<(), Fault> {
        let peer = &mut self.peers[from];
        if let Some((_, id)) = peer.arriving.filter(|(partner, _)| *partner == header.tag) {
            return self.place(id, header.stamp as usize, data);
        }
        // If the last offer is not waiting either, it was refused, and its bytes are dropped.
        if let Some(message) = peer.queues.unexpected.last_mut()
            && message.announcement.partner == header.tag
        {
            if data.len() > message.announcement.eager - message.data.len() {
                return Err(TOO_MUCH);
            }
            message.data.extend_from_slice(data);
        }
        Ok(())
    }

    pub(super) fn place(&mut self, id: OpId, offset: usize, data: &[u8]) -> Result<(), Fault> {
        let Some(op) = self.ops.live(id) else { return Ok(()) };
        op.moved = Some(op.moved + data.len()).filter(|&moved| moved <= op.len).ok_or(TOO_MUCH)?;
        let is_whole = op.moved == op.len;
        self.write_at(id, offset, data)?;
        if is_whole {
            self.finish_receive(id);
        }
        Ok(())
    }

    /// The op must not have ended.
    pub(super) fn write_at(&mut self, id: OpId, offset: usize, data: &[u8]) -> Result<(), Fault> {
        let op = &mut self.ops.table[id];
        if op.gpu().is_none() {
            return op.write_at(offset, data);
        }
        op.len.checked_sub(offset).filter(|&room| data.len() <= room).ok_or(TOO_MUCH)?;
        let from = op.peer;
        self.ops.stage_incoming(id, offset, data);
        self.activate(from);
        Ok(())
    }
}
