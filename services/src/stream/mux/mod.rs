//! Any number of streams on one endpoint.
//!
//! One end invites, and passes the stream's id to the other by its own means. The other joins. The
//! links are always drained, so a stream that is not read holds up no other.

mod delivery;
mod reading;
mod writing;

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;
use slotmap::SecondaryMap;
use weftlink_engine::{Endpoint, PeerId};

use super::flow::Flow;
use super::inbox::Spare;
use super::line::Line;
use super::wire::{Header, MOST_STREAMS, Signals, StreamId};

/// More than a link can hold, so a caller that catches up has all that was sent before.
const MOST_POLLS_AT_ONCE: usize = 1024;
const BULK_PER_MAINTENANCE: usize = 8;

bitflags::bitflags! {
    /// What has happened to a stream.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Change: u8 {
        /// Bytes have come.
        const BYTES = 1;
        /// It has room again.
        const ROOM = 1 << 1;
        /// Anything else.
        const STATE = 1 << 2;
    }
}

/// The streams of one endpoint, which every call must be given. It never blocks for long.
#[derive(Default)]
pub struct Mux {
    flows: Slab<Flow>,
    serial: u32,
    lines: SecondaryMap<PeerId, Line>,
    /// The lines that may have unfinished messages.
    busy: Vec<PeerId>,
    changes: VecDeque<(StreamId, Change)>,
    spare: Spare,
    /// How many messages of bulk transfers have gone from a shared ring to an inbox.
    bulk_messages: usize,
}

impl std::ops::Index<StreamId> for Mux {
    type Output = Flow;

    #[inline]
    fn index(&self, id: StreamId) -> &Flow {
        &self.flows[id.index()]
    }
}

impl std::ops::IndexMut<StreamId> for Mux {
    #[inline]
    fn index_mut(&mut self, id: StreamId) -> &mut Flow {
        &mut self.flows[id.index()]
    }
}

impl Mux {
    /// Makes a stream for a peer to [`join`](Self::join), unless there are too many. It keeps at
    /// most `window` unread bytes.
    pub fn invite(&mut self, owner: u64, window: usize) -> Option<StreamId> {
        let index = Some(self.flows.vacant_key()).filter(|&index| index < MOST_STREAMS)?;
        self.serial = self.serial.wrapping_add(1);
        let id = StreamId::new(index, self.serial);
        self.flows.insert(Flow::new(id, owner, window));
        Some(id)
    }

    /// Makes a new stream the other end of the one that a peer has invited to.
    pub fn join(&mut self, endpoint: &mut Endpoint, id: StreamId, other_end: (PeerId, StreamId)) {
        self[id].other_end = Some(other_end);
        self.add_line(other_end.0);
        self.send(endpoint, id, Header::Open(id), &[]);
    }

    /// Forgets a stream, and tells its other end.
    pub fn remove(&mut self, endpoint: &mut Endpoint, id: StreamId) {
        self.say(endpoint, id, Signals::GONE);
        self.flows.remove(id.index());
    }

    /// Says those of these things that have not been said.
    pub fn say(&mut self, endpoint: &mut Endpoint, id: StreamId, signals: Signals) {
        let news = signals - self[id].said;
        if !news.is_empty() {
            self.send(endpoint, id, Header::Signal(news), &[]);
            self[id].said |= news;
        }
    }

    /// Makes room for as many bytes as have been read elsewhere. The first call, on a linked
    /// stream, lets the other end send.
    #[inline]
    pub fn count_read(&mut self, endpoint: &mut Endpoint, id: StreamId, count: u64) {
        self[id].read += count;
        if let Some(limit) = self[id].grant() {
            self.send(endpoint, id, Header::Credit(limit), &[]);
        }
    }

    /// Sends the unread bytes back, once both ends have said that they leave.
    pub fn hand_back(&mut self, endpoint: &mut Endpoint, id: StreamId) {
        let inbox = std::mem::take(&mut self[id].inbox);
        for bytes in inbox.slices() {
            self.send(endpoint, id, Header::Return, bytes);
        }
        self.say(endpoint, id, Signals::RETURNED);
    }

    /// Whether all that has been said would arrive if the process ended now.
    pub fn is_drained(&mut self, endpoint: &mut Endpoint) -> bool {
        self.flush(endpoint);
        self.busy.is_empty() && endpoint.is_drained()
    }

    /// How long the endpoint may sleep, if it has chores that no event announces.
    pub fn longest_sleep(&self, is_covered: bool) -> Option<Duration> {
        let has_chores =
            !self.busy.is_empty() || self.lines.values().any(|it| !it.is_shared_memory);
        let for_chores = has_chores.then_some(Duration::from_millis(250));
        if is_covered { for_chores } else { Some(Duration::from_millis(1)) }
    }

    /// Whether [`next_change`](Self::next_change) may have one.
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// The next thing that has happened to a stream.
    #[inline]
    pub fn next_change(&mut self) -> Option<(StreamId, Change)> {
        loop {
            let (id, change) = self.changes.pop_front()?;
            if self.flows.get(id.index()).is_some_and(|flow| flow.id == id) {
                return Some((id, change));
            }
        }
    }

    /// Takes at most one event from each lane. Returns whether anything happened.
    #[inline]
    pub fn progress(&mut self, endpoint: &mut Endpoint) -> bool {
        let happened = endpoint.progress();
        let has_delivered = self.dispatch(endpoint);
        if happened && !has_delivered {
            self.look_for_losses(endpoint);
        }
        happened || has_delivered
    }

    /// Takes all that waits in the links.
    #[inline]
    pub fn catch_up(&mut self, endpoint: &mut Endpoint) -> bool {
        (0..MOST_POLLS_AT_ONCE).take_while(|_| self.progress(endpoint)).count() > 0
    }

    /// The same, but stops after `most` messages of bulk transfers. What it leaves in a shared ring
    /// is copied once and not twice.
    #[inline]
    pub fn skim(&mut self, endpoint: &mut Endpoint, most: usize) -> bool {
        self.bulk_messages = 0;
        let goes_on = |_: &usize| self.bulk_messages < most && self.progress(endpoint);
        (0..MOST_POLLS_AT_ONCE).take_while(goes_on).count() > 0
    }

    /// Does what takes a system call, such as finding new links and deaths, and then skims.
    pub fn maintain(&mut self, endpoint: &mut Endpoint) {
        endpoint.wake_up();
        self.skim(endpoint, BULK_PER_MAINTENANCE);
        self.look_for_losses(endpoint);
    }

    /// Leaves the unfinished messages to the endpoint, before the mux is dropped.
    pub fn detach(&mut self, endpoint: &mut Endpoint) {
        self.busy.clear();
        self.lines.drain().for_each(|(_, line)| line.detach(endpoint));
    }

    fn add_line(&mut self, peer: PeerId) {
        if !self.lines.contains_key(peer) {
            self.lines.insert(peer, Line::new(peer));
        }
    }

    #[inline]
    fn send(&mut self, endpoint: &mut Endpoint, id: StreamId, header: Header, bytes: &[u8]) {
        if let Some((peer, to)) = self[id].other_end.filter(|_| !self[id].is_severed()) {
            self.send_to(endpoint, peer, (header, to), bytes);
        }
    }

    #[inline]
    fn send_to(
        &mut self,
        endpoint: &mut Endpoint,
        peer: PeerId,
        head: (Header, StreamId),
        bytes: &[u8],
    ) {
        if let Some(line) = self.lines.get_mut(peer) {
            line.send(endpoint, head, bytes, &mut self.spare);
            self.note_busy(peer);
        }
    }

    #[inline]
    fn note_busy(&mut self, peer: PeerId) {
        let is_busy = |line: &Line| !line.is_idle() || line.failure.is_some();
        if self.lines.get(peer).is_some_and(is_busy) && !self.busy.contains(&peer) {
            self.busy.push(peer);
        }
    }
}
