//! Posting sends and one-sided operations.

use weftlink_transport::{
    Atomic, Error, ErrorKind, HEADER_BYTES, Header, LinkId, Post, Result, SendOptions, Token,
};

use super::{Links, Ready};
use crate::ibv::sys;
use crate::link::{DEPTH, Request, State};
use crate::receives::MESSAGE_OFFSET;

/// With full slots, 254 KiB: what 400 Gb/s carries in 5 µs.
const MAX_SLOTS_PER_LINK: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Read,
    /// With the notification, if any.
    Write(Option<u32>),
    Atomic(Atomic),
}

#[derive(Clone, Copy)]
pub(crate) struct Transfer {
    pub(crate) operation: Operation,
    pub(crate) local: sys::ibv_sge,
    pub(crate) remote_address: u64,
    pub(crate) remote_key: u32,
}

impl Transfer {
    fn work_request(&self) -> sys::ibv_send_wr {
        let mut request = sys::ibv_send_wr::default();
        if let Operation::Atomic(_) = self.operation {
            request.wr.atomic.remote_addr = self.remote_address;
            request.wr.atomic.rkey = self.remote_key;
        } else {
            request.wr.rdma.remote_addr = self.remote_address;
            request.wr.rdma.rkey = self.remote_key;
        }
        request.opcode = match self.operation {
            Operation::Read => sys::IBV_WR_RDMA_READ,
            Operation::Write(None) => sys::IBV_WR_RDMA_WRITE,
            Operation::Write(Some(value)) => {
                request.__bindgen_anon_1.imm_data = value.to_be();
                sys::IBV_WR_RDMA_WRITE_WITH_IMM
            }
            Operation::Atomic(Atomic::FetchAdd(addend)) => {
                request.wr.atomic.compare_add = addend;
                sys::IBV_WR_ATOMIC_FETCH_AND_ADD
            }
            Operation::Atomic(Atomic::CompareSwap { expected, new }) => {
                request.wr.atomic.compare_add = expected;
                request.wr.atomic.swap = new;
                sys::IBV_WR_ATOMIC_CMP_AND_SWP
            }
        };
        request
    }
}

impl Links {
    /// The payload is at most `MAX_PAYLOAD` bytes.
    #[inline]
    pub(crate) fn send(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        if !self.make_room(id)? {
            return Ok(self.busy());
        }
        let (link, len) = (&mut self.table[id.0 as usize], HEADER_BYTES + payload.len());
        let mut work = sys::ibv_send_wr { opcode: sys::IBV_WR_SEND, ..Default::default() };
        let (request, segment) =
            if link.queue_pair.as_ref().is_some_and(|pair| len <= pair.max_inline) {
                work.send_flags = sys::IBV_SEND_INLINE;
                (Request::Nothing, self.batch.stage(header, payload))
            } else {
                // It takes at most half of what is free, so a stalled peer leaves some for others.
                let may_take = link.slots_held < self.free_send_slots.len().min(MAX_SLOTS_PER_LINK);
                let Some(slot) = self.free_send_slots.pop_if(|_| may_take) else {
                    return Ok(self.busy());
                };
                link.slots_held += 1;
                let start = self.send_slots.at(slot, MESSAGE_OFFSET, len);
                // SAFETY: `at` checks the range, and the slot is free.
                unsafe {
                    start.cast::<Header>().write(*header);
                    start
                        .add(HEADER_BYTES)
                        .copy_from_nonoverlapping(payload.as_ptr(), payload.len());
                }
                (Request::FreeSlot(slot), self.send_slots.segment(slot, MESSAGE_OFFSET, len))
            };
        // SAFETY: the bytes are ours, and stay as they are until the request has ended.
        unsafe { self.enqueue(id, request, work, segment) };
        if !options.more || self.batch.is_full() {
            self.post_batch();
            return self.link(id).cause.clone().map_or(Ok(Post::Done), Err);
        }
        self.batch.held.extend(options.token);
        Ok(if options.token.is_some() { Post::Pending } else { Post::Done })
    }

    /// # Safety
    /// The device may use the local segment until the post has completed or the link has ended.
    pub(crate) unsafe fn transfer(
        &mut self,
        id: LinkId,
        transfer: &Transfer,
        token: Token,
    ) -> Result<Post> {
        if !self.make_room(id)? {
            return Ok(self.busy());
        }
        if transfer.local.length == 0 && !matches!(transfer.operation, Operation::Write(Some(_))) {
            return Ok(Post::Done);
        }
        // SAFETY: the caller's promise.
        unsafe {
            self.enqueue(id, Request::Complete(token), transfer.work_request(), transfer.local)
        };
        self.post_batch();
        Ok(Post::Pending)
    }

    /// A write is acknowledged when it reaches the peer's adapter, which may be before it reaches
    /// memory. A read of that memory cannot pass it.
    pub(crate) fn flush(&mut self, id: LinkId, token: Token) -> Result<Post> {
        let (remote_address, remote_key) = self.get(id)?.flush_word;
        let local = self.flush_words.segment(1, 0, 8);
        let read = Transfer { operation: Operation::Read, local, remote_address, remote_key };
        // SAFETY: the word is ours, and nothing reads it.
        unsafe { self.transfer(id, &read, token) }
    }

    pub(crate) fn is_drained(&mut self, id: LinkId) -> bool {
        self.post_batch();
        let Some(link) = self.table.get(id.0 as usize).filter(|link| link.state == State::Open)
        else {
            return true;
        };
        let is_drained = link.under_way() == 0;
        if !link.is_all_signalled() {
            self.probe(id);
        }
        is_drained
    }

    /// Posts an empty write if there is room. It needs no key, and the peer's adapter answers it
    /// whether or not the peer polls.
    pub(super) fn probe(&mut self, id: LinkId) {
        if self.make_room(id) == Ok(true) {
            let work = sys::ibv_send_wr {
                opcode: sys::IBV_WR_RDMA_WRITE,
                send_flags: sys::IBV_SEND_SIGNALED,
                ..Default::default()
            };
            // SAFETY: it names no memory.
            unsafe { self.enqueue(id, Request::Nothing, work, sys::ibv_sge::default()) };
            self.post_batch();
        }
    }

    /// Returns whether the link can take a request, and leaves the batch to it.
    #[inline]
    fn make_room(&mut self, id: LinkId) -> Result<bool> {
        if self.batch.link != id {
            self.post_batch();
            self.batch.link = id;
        }
        let link = self.get(id)?;
        if let Some(cause) = &link.cause {
            return Err(cause.clone());
        }
        Ok(link.state == State::Open
            && link.under_way() < DEPTH
            && self.under_way < self.max_under_way)
    }

    fn busy(&mut self) -> Post {
        self.post_batch();
        self.wants_room = true;
        Post::Busy
    }

    /// # Safety
    /// As for [`Batch::push`](crate::batch::Batch::push).
    #[inline]
    unsafe fn enqueue(
        &mut self,
        id: LinkId,
        request: Request,
        mut work: sys::ibv_send_wr,
        segment: sys::ibv_sge,
    ) {
        // Requests without a completion linger on idle links, and must never fill the budget.
        let must_signal = !matches!(request, Request::Nothing)
            || work.send_flags & sys::IBV_SEND_SIGNALED != 0
            || self.under_way >= self.max_under_way / 2;
        let signals;
        (work.wr_id, signals) = self.link(id).begin(request, must_signal);
        if signals {
            work.send_flags |= sys::IBV_SEND_SIGNALED;
        }
        self.under_way += 1;
        // SAFETY: the caller's promise.
        unsafe { self.batch.push(work, segment) };
    }

    #[inline]
    pub(super) fn post_batch(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let id = self.batch.link;
        let link = &self.table[id.0 as usize];
        let queue_pair =
            link.queue_pair.as_ref().expect("a batch is posted before its link is reaped");
        if let Err(cause) = self.batch.post(queue_pair) {
            let cause = format!("the link to {} takes no more requests: {cause}", link.peer);
            self.doom(id, Error::new(ErrorKind::Closed, cause));
        }
        let cause = &self.table[id.0 as usize].cause;
        for token in self.batch.held.drain(..) {
            self.ready
                .push_back(Ready::Completed { token, result: cause.clone().map_or(Ok(()), Err) });
        }
    }
}
