//! Matching receives with messages.
//!
//! Each peer has a queue of posted receives and a queue of messages that came first. Any-source
//! receives have a queue of their own. A counter keeps the order across queues, so a message goes
//! to the oldest receive that takes it, and a receive gets the oldest message.

use std::collections::{BTreeSet, VecDeque};

use slotmap::Key as _;

use super::bulk::Grant;
use super::op::{Op, OpId, Role};
use super::peer::Peer;
use super::{Core, Envelope, Fault, PeerId};

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Selector {
    /// The sender, or `None` for any.
    pub peer: Option<PeerId>,
    /// The context.
    pub context: u32,
    /// The tag, or `None` for any.
    pub tag: Option<u64>,
}

impl Selector {
    #[inline(always)]
    fn takes(&self, envelope: &Envelope) -> bool {
        self.context == envelope.context && self.tag.is_none_or(|tag| tag == envelope.tag)
    }
}

#[inline(always)]
pub(super) fn op_takes(op: &Op, envelope: &Envelope) -> bool {
    op.envelope.context == envelope.context
        && (op.envelope.tag == envelope.tag || op.role == Role::Receive { any_tag: true })
}

/// What a sender has said about a message.
pub(super) struct Announcement {
    pub(super) envelope: Envelope,
    pub(super) len: usize,
    pub(super) eager: usize,
    /// The sender's op, or 0 for a message that came whole.
    pub(super) partner: u64,
    /// That of its first packet, by which a trace knows it.
    pub(super) sequence: u32,
    pub(super) grant: Option<Box<Grant>>,
}

pub(super) struct Unexpected {
    pub(super) announcement: Announcement,
    /// As much of the eager part as has arrived.
    pub(super) data: Vec<u8>,
    order: u64,
}

#[derive(Default)]
pub(super) struct Queues {
    pub(super) posted: VecDeque<OpId>,
    pub(super) unexpected: VecDeque<Unexpected>,
}

impl Queues {
    pub(super) fn reserve(&mut self) {
        self.posted.reserve(4);
        self.unexpected.reserve(8);
    }
}

const NO_MEMORY: Fault = Fault::Protocol(
    "this process ran out of memory for its messages, and closed its link; \
     free some memory, or raise the memory limit",
);
const SMALLEST_BUFFER: usize = 64;
/// Buffers of 64 bytes, 128, and so on up to 256 KiB.
const BUFFER_SIZES: usize = 13;
/// The pool keeps this much of each size.
const POOLED_BYTES: usize = 512 << 10;

#[derive(Default)]
pub(super) struct Matcher {
    pub(super) posted_any: VecDeque<OpId>,
    /// The peers that have unexpected messages.
    backlogged: Vec<PeerId>,
    pub(super) last_order: u64,
    /// Buffers for unexpected messages, so that a warm one allocates nothing.
    pool: [Vec<Vec<u8>>; BUFFER_SIZES],
}

fn size_class(len: usize) -> usize {
    len.div_ceil(SMALLEST_BUFFER).next_power_of_two().ilog2() as usize
}

impl Matcher {
    /// Makes room for one more peer's early messages.
    pub(super) fn stock_pool(&mut self) {
        self.backlogged.reserve(self.backlogged.capacity().min(1024) + 1);
        for class in [0, 1, 2].repeat(4) {
            self.recycle(Vec::with_capacity(SMALLEST_BUFFER << class));
        }
    }

    fn buffer(&mut self, len: usize) -> Result<Vec<u8>, Fault> {
        if len == 0 {
            return Ok(Vec::new());
        }
        let class = size_class(len);
        let mut buffer = self.pool.get_mut(class).and_then(Vec::pop).unwrap_or_default();
        buffer.try_reserve_exact(SMALLEST_BUFFER << class).or(Err(NO_MEMORY))?;
        Ok(buffer)
    }

    pub(super) fn recycle(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0
            && let Some(pool) = self.pool.get_mut(size_class(buffer.capacity()))
            && pool.len() * buffer.capacity() < POOLED_BYTES
        {
            buffer.clear();
            pool.push(buffer);
        }
    }
}

impl Core {
    /// Queues a receive that no waiting message suits.
    #[inline(always)]
    pub(super) fn enqueue_posted(&mut self, id: OpId) {
        self.matcher.last_order += 1;
        let op = &mut self.ops.table[id];
        op.partner = self.matcher.last_order;
        match self.peers.get_mut(op.peer) {
            Some(peer) => peer.queues.posted.push_back(id),
            None => self.matcher.posted_any.push_back(id),
        }
    }

    /// Takes a receive that is still unmatched out of its queue.
    pub(super) fn dequeue_posted(&mut self, id: OpId) {
        let peer = self.ops.table[id].peer;
        let queue = match self.peers.get_mut(peer) {
            Some(peer) => &mut peer.queues.posted,
            None if peer.is_null() => &mut self.matcher.posted_any,
            None => return,
        };
        if let Some(index) = queue.iter().position(|&posted| posted == id) {
            queue.remove(index);
        }
    }

    /// Removes and returns the oldest receive that takes this message.
    pub(super) fn match_posted(&mut self, from: PeerId, envelope: &Envelope) -> Option<OpId> {
        let (ops, posted) = (&self.ops.table, &mut self.peers[from].queues.posted);
        let posted_any = &mut self.matcher.posted_any;

        let oldest = |queue: &VecDeque<OpId>| {
            let index = queue.iter().position(|&id| op_takes(&ops[id], envelope))?;
            Some((ops[queue[index]].partner, index))
        };
        match (oldest(posted), oldest(posted_any)) {
            (Some(named), any) if any.is_none_or(|any| named < any) => posted.remove(named.1),
            (_, any) => posted_any.remove(any?.1),
        }
    }

    pub(super) fn enqueue_unexpected(
        &mut self,
        from: PeerId,
        announcement: Announcement,
        data: &[u8],
    ) -> Result<(), Fault> {
        let mut buffer = self.matcher.buffer(announcement.eager)?;
        buffer.extend_from_slice(data);
        self.matcher.last_order += 1;
        let unexpected = &mut self.peers[from].queues.unexpected;
        unexpected.try_reserve(1).or(Err(NO_MEMORY))?;
        if unexpected.is_empty() {
            self.matcher.backlogged.push(from);
        }
        unexpected.push_back(Unexpected {
            announcement,
            data: buffer,
            order: self.matcher.last_order,
        });
        Ok(())
    }

    /// The sender of the oldest waiting message that a receive would take, and its place in that
    /// peer's queue.
    #[inline(always)]
    pub(super) fn find_unexpected(&self, selector: &Selector) -> Option<(PeerId, usize)> {
        if self.matcher.backlogged.is_empty() {
            return None;
        }
        self.search_unexpected(selector.peer, selector.context, selector.tag)
    }

    fn search_unexpected(
        &self,
        peer: Option<PeerId>,
        context: u32,
        tag: Option<u64>,
    ) -> Option<(PeerId, usize)> {
        let selector = Selector { peer, context, tag };
        let oldest = |from: PeerId| {
            let queue = &self.peers.get(from)?.queues.unexpected;
            let index =
                queue.iter().position(|message| selector.takes(&message.announcement.envelope))?;
            Some((queue[index].order, from, index))
        };
        let (_, from, index) = match selector.peer {
            Some(from) => oldest(from)?,
            None => self.matcher.backlogged.iter().filter_map(|&from| oldest(from)).min()?,
        };
        Some((from, index))
    }

    pub(super) fn backlogged_peers(&self) -> &[PeerId] {
        &self.matcher.backlogged
    }

    /// The contexts in which messages wait.
    pub(super) fn waiting_contexts(&self) -> BTreeSet<u32> {
        let queues =
            self.matcher.backlogged.iter().map(|&from| &self.peers[from].queues.unexpected);
        queues.flatten().map(|message| message.announcement.envelope.context).collect()
    }

    /// Drops every waiting message that `unwanted` picks, and returns their senders.
    pub(super) fn drop_all_unexpected(
        &mut self,
        unwanted: impl Fn(&Envelope) -> bool,
    ) -> Vec<PeerId> {
        let mut senders = self.matcher.backlogged.clone();
        senders.retain(|&from| {
            let Peer { queues: Queues { unexpected, .. }, credit, .. } = &mut self.peers[from];
            let before = unexpected.len();
            unexpected.retain(|Unexpected { announcement, .. }| {
                unwanted(&announcement.envelope)
                    .then(|| credit.release(announcement.eager))
                    .is_none()
            });
            unexpected.len() < before
        });
        self.matcher.backlogged.retain(|&from| !self.peers[from].queues.unexpected.is_empty());
        senders
    }

    /// Takes a waiting message out of its queue, and frees its credit.
    pub(super) fn dequeue_unexpected(&mut self, from: PeerId, index: usize) -> Option<Unexpected> {
        let peer = &mut self.peers[from];
        let message = peer.queues.unexpected.remove(index)?;
        if peer.queues.unexpected.is_empty() {
            self.matcher.backlogged.retain(|&backlogged| backlogged != from);
        }
        peer.credit.release(message.announcement.eager);
        if peer.credit.needs_own_message() {
            self.activate(from);
        }
        Some(message)
    }

    /// Drops the first waiting message that `unwanted` picks, and returns whether there was one.
    pub(super) fn drop_unexpected(
        &mut self,
        from: PeerId,
        unwanted: impl Fn(&Announcement) -> bool,
    ) -> bool {
        let queue = &self.peers[from].queues.unexpected;
        let index = queue.iter().position(|message| unwanted(&message.announcement));
        index.and_then(|index| self.dequeue_unexpected(from, index)).is_some()
    }
}
