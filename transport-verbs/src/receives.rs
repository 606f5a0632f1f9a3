//! The buffers into which all links receive.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use weftlink_transport::{Error, HEADER_BYTES, Header, Result};

use crate::ibv::{Domain, SharedReceiveQueue, Slots, sys};
use crate::wire::MAX_PAYLOAD;

/// A message starts here in its slot, so that its payload starts on a cache line.
pub(crate) const MESSAGE_OFFSET: usize = 64 - HEADER_BYTES;
pub(crate) const SLOT_BYTES: usize = 64 + MAX_PAYLOAD;
/// Marks the id of a receive, since a failed completion has no valid opcode.
const RECEIVE: u64 = 1 << 63;
const POST_BATCH: usize = 8;

pub(crate) struct Receives {
    pub(crate) queue: Arc<SharedReceiveQueue>,
    slots: Slots,
    /// Slots that are to be posted again.
    spent: Vec<u32>,
}

impl Receives {
    pub(crate) fn new(
        domain: &Arc<Domain>,
        count: usize,
        flags: sys::ibv_access_flags,
    ) -> Result<Self> {
        let mut receives = Self {
            queue: SharedReceiveQueue::new(domain, count)?,
            slots: Slots::new(domain, count, SLOT_BYTES, flags)?,
            spent: (0..count as u32).collect(),
        };
        receives.replenish().map_err(|cause| Error::system("post receive buffers", cause))?;
        Ok(receives)
    }

    /// The slot that a completion is for, unless it is a send's.
    #[inline]
    pub(crate) fn slot_of(completion: &sys::ibv_wc) -> Option<u32> {
        (completion.wr_id & RECEIVE != 0).then_some(completion.wr_id as u32)
    }

    /// # Safety
    /// The slot has completed, and has not been [recycled](Self::recycle) since.
    #[inline]
    pub(crate) unsafe fn message(&self, slot: u32, payload_len: usize) -> (&Header, &[u8]) {
        let start = self.slots.at(slot, MESSAGE_OFFSET, HEADER_BYTES + payload_len);
        // SAFETY: `at` checks the range, and the device does not have the slot.
        unsafe {
            (&*start.cast(), std::slice::from_raw_parts(start.add(HEADER_BYTES), payload_len))
        }
    }

    #[inline]
    pub(crate) fn recycle(&mut self, slot: u32) {
        self.spent.push(slot);
    }

    #[inline]
    pub(crate) fn spent(&self) -> usize {
        self.spent.len()
    }

    #[inline]
    pub(crate) fn has_a_batch(&self) -> bool {
        self.spent.len() >= POST_BATCH
    }

    /// Gives the device every spent slot.
    pub(crate) fn replenish(&mut self) -> io::Result<()> {
        let posted = self.spent.chunks(POST_BATCH).try_for_each(|batch| self.post(batch));
        self.spent.clear();
        posted
    }

    fn post(&self, batch: &[u32]) -> io::Result<()> {
        let mut chain = [(sys::ibv_recv_wr::default(), sys::ibv_sge::default()); POST_BATCH];
        let mut next = null_mut();
        for ((request, segment), &slot) in chain.iter_mut().zip(batch) {
            *segment = self.slots.segment(slot, MESSAGE_OFFSET, HEADER_BYTES + MAX_PAYLOAD);
            *request = sys::ibv_recv_wr {
                wr_id: RECEIVE | u64::from(slot),
                next,
                sg_list: segment,
                num_sge: 1,
            };
            next = request;
        }
        // SAFETY: a slot is not read again until it completes.
        unsafe { self.queue.post(next) }
    }
}
