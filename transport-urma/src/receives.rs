//! The buffers of the shared receive queue, and each link's share of them.

use std::io;
use std::sync::Arc;

use arrayvec::ArrayVec;
use weftlink_transport::{Error, ErrorKind, Result};

use crate::flow::MAX_WINDOW;
use crate::urma::{Mapping, ReceiveQueue, Slots};

const SLOTS_PER_CHUNK: u32 = 64;
/// What a link needs beyond its window, for frames that carry only credit.
const CREDIT_SLOTS: u32 = 2;
const MIN_WINDOW: u32 = 2;

pub(crate) struct Receives {
    /// They are added as links need them.
    chunks: Vec<Slots>,
    pub(crate) queue: Arc<ReceiveQueue>,
    /// Declared after the queue, for until that has gone the device can fill its buffers.
    unregistered: Vec<Mapping>,
    /// Free, but not yet posted again.
    spent: ArrayVec<u32, { ReceiveQueue::BATCH }>,
    count: u32,
    reserved: u32,
    slot_len: usize,
}

impl Receives {
    pub(crate) fn new(queue: Arc<ReceiveQueue>) -> Self {
        let (reserved, slot_len) =
            (ReceiveQueue::BATCH as u32, queue.context().profile.scheme.message_bytes());
        let (chunks, unregistered, spent) = Default::default();
        Self { chunks, queue, unregistered, spent, count: 0, reserved, slot_len }
    }

    /// Posts buffers for one more link, and returns its window. Later links get less.
    pub(crate) fn reserve(&mut self) -> Result<u32> {
        let context = self.queue.context().clone();
        let depth = context.profile.receive_depth as u32;
        let left = depth - self.reserved;
        let share = match 4 * self.reserved / depth {
            0 => MAX_WINDOW,
            1 => MAX_WINDOW / 4,
            _ => MIN_WINDOW,
        };
        let window = share.min(left / 16).max(MIN_WINDOW);
        if left < window + CREDIT_SLOTS {
            let cause = format_args!(
                "the {depth} receive buffers of {} serve no more links; disconnect some",
                context.profile.device
            );
            return Err(Error::new(ErrorKind::Exhausted, cause));
        }
        while self.count < self.reserved + window + CREDIT_SLOTS {
            if self.count.is_multiple_of(SLOTS_PER_CHUNK) {
                self.chunks.push(Slots::new(&context, SLOTS_PER_CHUNK as usize)?);
            }
            self.count += 1;
            self.recycle(self.count - 1)
                .map_err(|cause| Error::system("post URMA receive buffers", cause))?;
        }
        self.reserved += window + CREDIT_SLOTS;
        Ok(window)
    }

    pub(crate) fn release(&mut self, window: u32) {
        self.reserved -= window + CREDIT_SLOTS;
    }

    /// The slot that a completion names, if there is one.
    #[inline]
    pub(crate) fn slot(&self, name: u64) -> Option<u32> {
        (name < self.count.into()).then_some(name as u32)
    }

    /// # Safety
    /// The slot has completed, and the bytes are not used after it has been recycled.
    #[inline]
    pub(crate) unsafe fn bytes<'a>(&self, slot: u32, len: usize) -> &'a [u8] {
        let start = self.chunks[(slot / SLOTS_PER_CHUNK) as usize].address(slot % SLOTS_PER_CHUNK);
        // SAFETY: the caller's promise, and they lie in the slot.
        unsafe { std::slice::from_raw_parts(start, len.min(self.slot_len)) }
    }

    #[inline]
    pub(crate) fn recycle(&mut self, slot: u32) -> io::Result<()> {
        self.spent.push(slot);
        if !self.spent.is_full() {
            return Ok(());
        }
        let buffer = |slot| {
            self.chunks[(slot / SLOTS_PER_CHUNK) as usize]
                .part(slot % SLOTS_PER_CHUNK, self.slot_len)
        };
        // SAFETY: the chunks are unmapped only after the queue has gone.
        let posted = unsafe { self.queue.post(&self.spent, buffer) };
        self.spent.clear();
        posted
    }
}

impl Drop for Receives {
    fn drop(&mut self) {
        self.unregistered.extend(self.chunks.drain(..).map(Slots::unregister));
    }
}
