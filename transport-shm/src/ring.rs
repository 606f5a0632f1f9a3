//! A ring with one producer and one consumer.
//!
//! Each message takes one slot, whose first word says that it is there. A small payload follows
//! the header in the slot, so the consumer learns of it and reads it with one cache miss. A larger
//! one lies in a second ring of bytes, at a place that both ends work out from the lengths.
//! Payloads never overwrite a slot's word, so nothing has to be cleared for the next lap.
//!
//! All of the ring of bytes is needed only while the consumer is away. Copies are faster within a
//! *window* at its start that stays in the cache, so the producer starts again there when it can. Short
//! payloads keep to a part of it, or the rings of many peers would not fit in the cache together.
//! Where it is faster, payloads [go past the cache](crate::stores) instead.
//!
//! A store to a line that the consumer has read waits until the line has come back, and later stores
//! wait behind it. On some CPUs a prefetch does not bring it. So once a message is out, the producer
//! *claims* the lines that it will need, by storing to them, and those waits overlap.
//!
//! Neither end uses a locked instruction, and the producer reads the consumer's position only
//! when the ring looks full, or it is beyond the window.

use std::ops::RangeInclusive;
use std::sync::atomic::Ordering::{Acquire, Release};

use weftlink_transport::{HEADER_BYTES, Header};

use crate::prefetch;
use crate::stores::{self, Stores};
use crate::sync::{AtomicU32, AtomicU64, Bytes, Padded};

const SLOTS: u32 = if cfg!(loom) { 2 } else { 256 };
pub(crate) const DATA_BYTES: u32 = if cfg!(loom) { 512 } else { 512 << 10 };
/// Large enough for a copy to reach full speed, and small enough that both cores copy at once.
pub(crate) const MAX_PAYLOAD: usize = if cfg!(loom) { 256 } else { 32 << 10 };

/// A payload's part of the window is at least this many times its length.
const PAYLOADS_PER_LAP: u32 = 16;

/// How many slots ahead the producer prefetches. It does so again close by, since the consumer's
/// prefetches take lines back.
const WRITE_AHEAD: [u32; 2] = [32, 4];
/// In a burst the consumer is close behind. Further ahead it would take lines that are yet to be written.
const READ_AHEAD: u32 = 2;
/// This many records in a row, with no wait between them, make a backlog.
const BACKLOG: u32 = 3;

/// The producer claims this many slots at a time, this far ahead.
const CLAIMED_SLOTS: u32 = if cfg!(loom) { 1 } else { 8 };
const CLAIM_AHEAD: u32 = if cfg!(loom) { 0 } else { 16 };
/// A longer payload gains more from streaming.
const LONGEST_CLAIMED: usize = stores::SHORTEST - 1;

/// Each page's worth of slots is used in bit-reversed order. In any order with a stride, the
/// consumer's CPU would fetch ahead by itself, and so take back what has been claimed.
pub(crate) static SLOT_ORDER: [u8; SLOTS as usize] = {
    let (mut order, mut number) = ([0; SLOTS as usize], 0);
    while number < order.len() {
        let shuffled = number as u8 & !31 | (number as u8).reverse_bits() >> 3;
        order[number] = if cfg!(loom) { number as u8 } else { shuffled };
        number += 1;
    }
    order
};

const LINE_BYTES: usize = 64;
const SLOT_BODY_BYTES: usize = 124;
const INLINE_PAYLOAD: usize = SLOT_BODY_BYTES - HEADER_BYTES;
/// The payloads that reach into a slot's second line.
const WIDE: RangeInclusive<usize> = INLINE_PAYLOAD - LINE_BYTES + 1..=INLINE_PAYLOAD;

// A slot's word: the lap, two flags, and the payload's length.
const LAP_SHIFT: u32 = 24;
const NOTIFICATION: u32 = 1 << 23;
/// The payload lies at the start of the ring of bytes.
const RESTART: u32 = 1 << 22;
const LEN_MASK: u32 = RESTART - 1;

#[cfg_attr(test, derive(Default))]
#[repr(C, align(128))]
struct Slot {
    word: AtomicU32,
    body: Bytes<SLOT_BODY_BYTES>,
}

impl Slot {
    #[inline(always)]
    fn second_line(&self) -> *const u8 {
        std::ptr::from_ref(self).cast::<u8>().wrapping_add(LINE_BYTES)
    }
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

/// The room that a payload takes in the ring of bytes.
#[inline(always)]
fn padded(len: usize) -> u32 {
    (len as u32).next_multiple_of(LINE_BYTES as u32)
}

impl Position {
    fn load(shared: &AtomicU64) -> Self {
        let bits = shared.load(Acquire);
        Self { slots: bits as u32, bytes: (bits >> 32) as u32 }
    }

    fn store(self, shared: &AtomicU64) {
        shared.store(u64::from(self.slots) | u64::from(self.bytes) << 32, Release);
    }

    #[inline(always)]
    fn slot(self, ring: &Ring) -> &Slot {
        &ring.slots[usize::from(SLOT_ORDER[(self.slots % SLOTS) as usize])]
    }

    #[inline(always)]
    fn ahead(self, slots: u32) -> Self {
        Self { slots: self.slots.wrapping_add(slots), ..self }
    }

    /// The first lap is 1, which tells it from untouched memory.
    fn lap(self) -> u32 {
        (self.slots / SLOTS + 1) & 0xff
    }

    fn offset(self) -> u32 {
        self.bytes % DATA_BYTES
    }

    /// The same place, but for the rest of the ring of bytes, which is skipped.
    fn restarted(self) -> Self {
        Self { bytes: self.bytes.wrapping_add(DATA_BYTES - self.offset()), ..self }
    }

    /// Where a payload of at most `MAX_PAYLOAD` lies in the ring of bytes, and the position after
    /// its message. A payload never wraps: it starts again at the beginning.
    #[inline(always)]
    fn after(self, len: usize) -> (usize, Self) {
        let slots = self.slots.wrapping_add(1);
        if len <= INLINE_PAYLOAD {
            return (0, Self { slots, ..self });
        }
        let padded = padded(len);
        let start = if self.offset() + padded > DATA_BYTES { self.restarted() } else { self };
        (start.offset() as usize, Self { slots, bytes: start.bytes.wrapping_add(padded) })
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

pub(crate) struct Producer {
    produced: Position,
    known_consumed: Position,
    window: u32,
    stores: Stores,
}

impl Producer {
    /// The window has room for two payloads or more.
    pub(crate) fn new(window: u32) -> Self {
        let start = Position::default();
        Self { produced: start, known_consumed: start, window, stores: Stores::default() }
    }

    /// Returns false if there is no room. For a payload that `is_paced`, that is within the window.
    ///
    /// # Safety
    /// This is the ring's only producer, and the payload is at most `MAX_PAYLOAD`.
    #[inline(always)]
    pub(crate) unsafe fn push(
        &mut self,
        ring: &Ring,
        kind: RecordKind,
        (header, payload): (&Header, &[u8]),
        is_paced: bool,
    ) -> bool {
        let slot = self.produced.slot(ring);
        let mut word = self.produced.lap() << LAP_SHIFT | payload.len() as u32;
        word |= if kind == RecordKind::Notification { NOTIFICATION } else { 0 };
        if payload.len() > INLINE_PAYLOAD {
            // SAFETY: the caller's promise.
            let Some(flag) = (unsafe { self.place(ring, payload, is_paced) }) else { return false };
            word |= flag;
        } else if self.has_free_slot(ring) {
            // SAFETY: the consumer has released the slot, and the payload fits.
            unsafe { slot.body.write(HEADER_BYTES, payload) };
        } else {
            return false;
        }
        // SAFETY: as above.
        unsafe { slot.body.write_header(header) };
        slot.word.store(word, Release);
        self.produced.slots = self.produced.slots.wrapping_add(1);
        if self.produced.slots.is_multiple_of(CLAIMED_SLOTS) {
            self.claim_slots(ring, WIDE.contains(&payload.len()));
        }
        if payload.len() >= *WIDE.start() {
            self.prepare_for_another(ring, payload.len());
        }
        for ahead in WRITE_AHEAD {
            prefetch::to_write(self.produced.ahead(ahead).slot(ring));
        }
        true
    }

    #[inline(never)]
    fn claim_slots(&mut self, ring: &Ring, are_wide: bool) {
        let first = self.produced.ahead(CLAIM_AHEAD);
        let end = first.ahead(CLAIMED_SLOTS);
        // Another look at the consumer would make loom take ten times as long.
        if !end.fits_after(self.known_consumed) && (cfg!(loom) || !self.has_room_until(ring, end)) {
            return;
        }
        for slot in (0..CLAIMED_SLOTS).map(|ahead| first.ahead(ahead).slot(ring)) {
            // SAFETY: the consumer has released the slot, and both bytes lie in its body.
            unsafe {
                slot.body.write(0, &[0]);
                if are_wide {
                    slot.body.write(SLOT_BODY_BYTES - 1, &[0]);
                }
            }
        }
    }

    /// Gets the lines that another payload of this length would need, beyond its slot's first.
    #[inline(never)]
    fn prepare_for_another(&self, ring: &Ring, len: usize) {
        if len <= INLINE_PAYLOAD {
            for ahead in WRITE_AHEAD {
                prefetch::to_write(self.produced.ahead(ahead).slot(ring).second_line());
            }
        } else if len <= LONGEST_CLAIMED
            && let (offset, next) = self.produced.after(len)
            && next.fits_after(self.known_consumed)
        {
            for line in (offset..offset + len).step_by(LINE_BYTES) {
                // SAFETY: the consumer has released these lines, and `after` keeps them within the ring.
                unsafe { ring.data.write(line, &[0]) };
            }
        }
    }

    /// Puts a payload in the ring of bytes, if it and a slot have room, and gives that slot's flag.
    ///
    /// # Safety
    /// As for [`push`](Self::push).
    #[inline(never)]
    unsafe fn place(&mut self, ring: &Ring, payload: &[u8], is_paced: bool) -> Option<u32> {
        let (offset, len) = (self.produced.offset(), padded(payload.len()));
        let (mut start, mut flag) = (self.produced, 0);
        let part = (PAYLOADS_PER_LAP * len).next_power_of_two();
        let window = if is_paced { self.window } else { part.min(self.window) };
        let look_every = part.min(MAX_PAYLOAD as u32);
        if offset + len > window && (is_paced || (offset & (look_every - 1)) + len >= look_every) {
            self.look_at_consumer(ring);
            let is_empty = self.known_consumed.slots == start.slots;
            if is_empty || is_paced {
                (start, flag) = (start.restarted(), RESTART);
            }
            if is_empty {
                // What is skipped is free, though the consumer has yet to say so.
                self.known_consumed = start;
            }
        }
        let (offset, next) = start.after(payload.len());
        if !self.has_room_until(ring, next) {
            return None;
        }
        // SAFETY: the consumer has released these whole lines, and `after` keeps them within the ring.
        unsafe { self.stores.write(payload, ring.data.place(offset, len as usize)) };
        self.produced.bytes = next.bytes;
        Some(flag)
    }

    #[inline(always)]
    fn look_at_consumer(&mut self, ring: &Ring) {
        let consumed = Position::load(&ring.consumed.0);
        if consumed.slots != self.known_consumed.slots {
            self.known_consumed = consumed;
        }
    }

    #[inline(always)]
    fn has_room_until(&mut self, ring: &Ring, next: Position) -> bool {
        next.fits_after(self.known_consumed) || {
            self.look_at_consumer(ring);
            next.fits_after(self.known_consumed)
        }
    }

    #[inline(always)]
    pub(crate) fn has_free_slot(&mut self, ring: &Ring) -> bool {
        self.has_room_until(ring, self.produced.after(0).1)
    }

    /// Whether the consumer has released anything since a push last found no room.
    pub(crate) fn gained_room(&self, ring: &Ring) -> bool {
        Position::load(&ring.consumed.0).slots != self.known_consumed.slots
    }

    /// It wraps.
    pub(crate) fn count(&self) -> u32 {
        self.produced.slots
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
    /// The records taken since this end last waited or answered. It reads ahead only in a backlog, for
    /// otherwise it would just take lines away from the producer.
    backlog: u32,
}

impl Consumer {
    #[inline(always)]
    pub(crate) fn peek(&mut self, ring: &Ring) -> Option<Arrival> {
        let slot = self.taken.slot(ring);
        // A wide payload then comes with its word, and not one miss after it.
        prefetch::to_read(slot.second_line());
        let word = slot.word.load(Acquire);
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

        if arrival.0 & RESTART != 0 {
            self.taken = self.taken.restarted();
        }
        let offset;
        (offset, self.taken) = self.taken.after(len);
        self.backlog = self.backlog.saturating_add(1);
        let slot_ahead = |ahead| self.taken.ahead(ahead).slot(ring);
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

    /// Two ends that exchange messages in step may never wait, and yet have no backlog.
    #[inline(always)]
    pub(crate) fn note_answer(&mut self) {
        self.backlog = 0;
    }

    /// It wraps.
    pub(crate) fn count(&self) -> u32 {
        self.taken.slots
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
