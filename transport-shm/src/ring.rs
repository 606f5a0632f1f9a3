//! A ring with one producer and one consumer.
//!
//! Each message takes one slot, whose first word says that it is there. A small payload follows
//! the header in the slot, so the consumer learns of it and reads it with one cache miss. A larger
//! one lies in a second ring of bytes, at a place that both ends work out from the lengths.
//! Payloads never overwrite a slot's word, so nothing has to be cleared for the next lap.
//!
//! Neither end uses a locked instruction, and the producer reads the consumer's position only
//! when the ring looks full.

use std::sync::atomic::Ordering::{Acquire, Release};

use weftlink_transport::{HEADER_BYTES, Header};

use crate::prefetch;
use crate::sync::{AtomicU32, AtomicU64, Bytes, Padded};

const SLOTS: u32 = if cfg!(loom) { 2 } else { 256 };
const DATA_BYTES: u32 = if cfg!(loom) { 512 } else { 512 << 10 };
/// Large enough for a copy to reach full speed, and small enough that both cores copy at once.
pub(crate) const MAX_PAYLOAD: usize = if cfg!(loom) { 256 } else { 32 << 10 };

/// How many slots ahead each end prefetches. The producer does so again close by, since the
/// consumer's prefetches take lines back.
const WRITE_AHEAD: [u32; 2] = [32, 4];
const READ_AHEAD: u32 = 8;
/// This many records in a row, with no wait between them, make a backlog.
const BACKLOG: u32 = 3;

const SLOT_BODY_BYTES: usize = 124;
const INLINE_PAYLOAD: usize = SLOT_BODY_BYTES - HEADER_BYTES;

// A slot's word: the lap, a flag, and the payload's length.
const LAP_SHIFT: u32 = 24;
const NOTIFICATION: u32 = 1 << 23;
const LEN_MASK: u32 = NOTIFICATION - 1;

#[cfg_attr(test, derive(Default))]
#[repr(C, align(128))]
struct Slot {
    word: AtomicU32,
    body: Bytes<SLOT_BODY_BYTES>,
}

/// The shared part. All zeros is an empty ring.
#[repr(C)]
pub(crate) struct Ring {
    consumed: Padded<AtomicU64>,
    slots: [Slot; SLOTS as usize],
    data: Bytes<{ DATA_BYTES as usize }>,
}

/// How much has ever passed. Both counts wrap.
#[derive(Clone, Copy, Default, PartialEq)]
struct Position {
    slots: u32,
    bytes: u32,
}

impl Position {
    fn load(shared: &AtomicU64) -> Self {
        let bits = shared.load(Acquire);
        Self { slots: bits as u32, bytes: (bits >> 32) as u32 }
    }

    fn store(self, shared: &AtomicU64) {
        shared.store(u64::from(self.slots) | u64::from(self.bytes) << 32, Release);
    }

    fn slot(self, ring: &Ring) -> &Slot {
        &ring.slots[(self.slots % SLOTS) as usize]
    }

    /// The first lap is 1, which tells it from untouched memory.
    fn lap(self) -> u32 {
        (self.slots / SLOTS + 1) & 0xff
    }

    /// Where a payload of at most `MAX_PAYLOAD` lies in the ring of bytes, and the position after
    /// its message. A payload never wraps: it starts again at the beginning.
    #[inline(always)]
    fn after(self, len: usize) -> (usize, Self) {
        let slots = self.slots.wrapping_add(1);
        if len <= INLINE_PAYLOAD {
            return (0, Self { slots, ..self });
        }
        let padded = (len as u32).next_multiple_of(64);
        let until_end = DATA_BYTES - self.bytes % DATA_BYTES;
        let start = self.bytes.wrapping_add(if padded > until_end { until_end } else { 0 });
        ((start % DATA_BYTES) as usize, Self { slots, bytes: start.wrapping_add(padded) })
    }

    fn fits_after(self, consumed: Self) -> bool {
        self.slots.wrapping_sub(consumed.slots) <= SLOTS
            && self.bytes.wrapping_sub(consumed.bytes) <= DATA_BYTES
    }
}

/// What a slot holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RecordKind {
    Message,
    /// The notification of a write, with its value at the start of the header.
    Notification,
}

#[derive(Default)]
pub(crate) struct Producer {
    produced: Position,
    known_consumed: Position,
}

impl Producer {
    /// Returns false if there is no room.
    ///
    /// # Safety
    /// This is the ring's only producer, and the payload is at most `MAX_PAYLOAD`.
    #[inline(always)]
    pub(crate) unsafe fn push(
        &mut self,
        ring: &Ring,
        kind: RecordKind,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let (offset, next) = self.produced.after(payload.len());
        if !self.has_room_until(ring, next) {
            return false;
        }
        let slot = self.produced.slot(ring);
        // SAFETY: the consumer has released the slot and these bytes, and `after` keeps them
        // within the ring.
        unsafe {
            if payload.len() <= INLINE_PAYLOAD {
                slot.body.write(HEADER_BYTES, payload);
            } else {
                ring.data.write(offset, payload);
            }
            slot.body.write_header(header);
        }
        let flag = if kind == RecordKind::Notification { NOTIFICATION } else { 0 };
        slot.word.store(self.produced.lap() << LAP_SHIFT | flag | payload.len() as u32, Release);
        self.produced = next;
        // Taking a line from the consumer's core is slow, and stores wait for it in order.
        for ahead in WRITE_AHEAD {
            prefetch::to_write(&ring.slots[(next.slots.wrapping_add(ahead) % SLOTS) as usize]);
        }
        true
    }

    #[inline(always)]
    fn has_room_until(&mut self, ring: &Ring, next: Position) -> bool {
        next.fits_after(self.known_consumed) || {
            self.known_consumed = Position::load(&ring.consumed.0);
            next.fits_after(self.known_consumed)
        }
    }

    pub(crate) fn has_free_slot(&mut self, ring: &Ring) -> bool {
        self.has_room_until(ring, self.produced.after(0).1)
    }

    /// Whether the consumer has released anything since a push last found no room.
    pub(crate) fn gained_room(&self, ring: &Ring) -> bool {
        Position::load(&ring.consumed.0) != self.known_consumed
    }
}

/// Proof that the consumer's next slot is filled.
#[derive(Clone, Copy)]
pub(crate) struct Arrival(u32);

impl Arrival {
    pub(crate) fn kind(self) -> RecordKind {
        if self.0 & NOTIFICATION == 0 { RecordKind::Message } else { RecordKind::Notification }
    }
}

#[derive(Default)]
pub(crate) struct Consumer {
    taken: Position,
    /// The records taken since this end last had to wait. It reads ahead only in a backlog, for
    /// otherwise it would just take lines away from the producer.
    backlog: u32,
}

impl Consumer {
    #[inline(always)]
    pub(crate) fn peek(&mut self, ring: &Ring) -> Option<Arrival> {
        let word = self.taken.slot(ring).word.load(Acquire);
        if word >> LAP_SHIFT != self.taken.lap() {
            self.backlog = 0;
            return None;
        }
        Some(Arrival(word))
    }

    /// Lends the next record.
    ///
    /// # Safety
    /// `arrival` is from the last `peek`, and the record is not used after `release`.
    #[inline(always)]
    pub(crate) unsafe fn take<'ring>(
        &mut self,
        ring: &'ring Ring,
        arrival: Arrival,
    ) -> (&'ring Header, &'ring [u8]) {
        // Only a process that scribbles on the ring gives a longer one.
        let len = ((arrival.0 & LEN_MASK) as usize).min(MAX_PAYLOAD);
        let slot = self.taken.slot(ring);

        let offset;
        (offset, self.taken) = self.taken.after(len);
        self.backlog = self.backlog.saturating_add(1);
        let slot_ahead =
            |ahead| &ring.slots[(self.taken.slots.wrapping_add(ahead) % SLOTS) as usize];
        match self.backlog {
            ..BACKLOG => {}
            BACKLOG => (0..=READ_AHEAD).for_each(|ahead| prefetch::to_read(slot_ahead(ahead))),
            _ => prefetch::to_read(slot_ahead(READ_AHEAD)),
        }
        // SAFETY: the producer published these bytes and leaves them alone until `release`, and
        // `after` keeps them within the ring.
        unsafe {
            let header = &*slot.body.read(0, HEADER_BYTES).as_ptr().cast::<Header>();
            if len <= INLINE_PAYLOAD {
                (header, slot.body.read(HEADER_BYTES, len))
            } else {
                (header, ring.data.read(offset, len))
            }
        }
    }

    /// Gives the producer back the room of everything taken.
    #[inline(always)]
    pub(crate) fn release(&self, ring: &Ring) {
        self.taken.store(&ring.consumed.0);
    }
}

#[cfg(all(any(test, fuzzing), not(loom)))]
pub(crate) mod fuzz;
#[cfg(test)]
pub(crate) mod tests;
