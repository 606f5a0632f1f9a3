//! Which tag a comm may send now: one that has a free slot in the oldest receive.
//!
//! The receiver tells the sender of its receives, but not of a single one whose tag is that of the
//! single one before it. That is all that a collective posts, and the sender may run ahead with this
//! *standing* tag, as on NCCL's socket transport. The bytes land in the right slot either way, for the
//! engine gives the n-th send with a tag to the n-th slot with that tag.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;

use std::collections::{HashMap, VecDeque};
use std::ffi::c_int;

use arrayvec::ArrayVec;
use bytemuck::{Pod, Zeroable};
use weftlink::{Error, Result};
use weftlink_engine::{Connection, Endpoint, RawBuffer, Ticket};

use crate::requests::MAX_GROUP;

/// The engine's tag for a [`Notice`]. A change to it needs a new version of the engine's
/// messages, by which an older peer is refused.
const NOTICE: u64 = 1;

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Notice {
    /// How many receives had the standing tag since the last notice.
    run: u64,
    count: u64,
    tags: [c_int; MAX_GROUP],
}

impl Notice {
    fn tags(&self) -> Option<&[c_int]> {
        self.tags.get(..self.count as usize)
    }
}

/// What one end of a comm knows of the receives.
#[derive(Default)]
pub(crate) struct Slots {
    standing: Option<c_int>,
    /// How many receives, or sends, have had the standing tag since the last notice.
    run: u64,
    /// The receives that have free slots, the oldest first: their tags, and how many of each.
    free: VecDeque<ArrayVec<(c_int, u64), MAX_GROUP>>,
    /// By tag, the sends that ran ahead of what the notices have covered.
    ahead: HashMap<c_int, u64>,
    /// Kept from one notice to the next, so that a warm comm allocates nothing.
    buffer: Option<Box<Notice>>,
}

impl Slots {
    /// For the receiver, which has posted a receive with these tags.
    #[inline(always)]
    pub(crate) fn announce(&mut self, endpoint: &mut Endpoint, to: Connection, tags: &[c_int]) {
        match tags {
            &[tag] if self.standing == Some(tag) => self.run += 1,
            _ => self.send_notice(endpoint, to, tags),
        }
    }

    #[inline(never)]
    fn send_notice(&mut self, endpoint: &mut Endpoint, to: Connection, tags: &[c_int]) {
        let mut notice = self.buffer.take().unwrap_or_default();
        (notice.run, notice.count) = (std::mem::take(&mut self.run), tags.len() as u64);
        notice.tags[..tags.len()].copy_from_slice(tags);
        self.standing = (tags.len() == 1).then(|| tags[0]);
        let bytes: *const [u8] = bytemuck::bytes_of(&*notice);
        // SAFETY: the endpoint is given the buffer if it still needs it.
        match unsafe { endpoint.post_send(to.peer(), to.envelope(NOTICE), bytes, false) } {
            Ok(ticket) if ticket != Ticket::DONE => endpoint.detach(ticket, Some(notice)),
            // If it cannot go, the receive fails too.
            _ => self.buffer = Some(notice),
        }
    }

    /// For the sender. Takes a slot for this tag, and returns false if there is none yet.
    #[inline(always)]
    pub(crate) fn claim(
        &mut self,
        endpoint: &mut Endpoint,
        from: Connection,
        tag: c_int,
    ) -> Result<bool> {
        endpoint.check_can_send(from)?;
        if self.standing == Some(tag) && self.free.is_empty() && !endpoint.has_waiting() {
            self.run += 1;
            return Ok(true);
        }
        self.claim_by_notices(endpoint, from, tag)
    }

    #[inline(never)]
    fn claim_by_notices(
        &mut self,
        endpoint: &mut Endpoint,
        from: Connection,
        tag: c_int,
    ) -> Result<bool> {
        self.read_notices(endpoint, from)?;
        if self.take(tag) {
            return Ok(true);
        }
        endpoint.catch_up();
        self.read_notices(endpoint, from).map(|()| self.take(tag))
    }

    /// Reads only as far as the oldest receive that has a free slot.
    fn read_notices(&mut self, endpoint: &mut Endpoint, from: Connection) -> Result<()> {
        let selector = from.selector(Some(NOTICE));
        while self.free.is_empty() && endpoint.probe(selector)?.is_some() {
            let mut notice = self.buffer.take().unwrap_or_default();
            let bytes: *mut [u8] = bytemuck::bytes_of_mut(&mut *notice);
            // SAFETY: the endpoint is given the buffer if it still needs it.
            let ticket = unsafe { endpoint.post_receive_into(selector, RawBuffer::host(bytes)) }?;
            let Some(outcome) = endpoint.take(ticket) else {
                // A message this short comes whole.
                endpoint.detach(ticket, Some(notice));
                return Err(malformed());
            };
            let is_whole = outcome?.len == size_of::<Notice>();
            self.learn(notice.run, notice.tags().filter(|_| is_whole).ok_or_else(malformed)?);
            self.buffer = Some(notice);
        }
        Ok(())
    }

    fn learn(&mut self, run: u64, tags: &[c_int]) {
        if let Some(tag) = self.standing {
            *self.ahead.entry(tag).or_default() += std::mem::take(&mut self.run);
            self.add_receive([(tag, run)]);
        }
        self.add_receive(tags.iter().map(|&tag| (tag, 1)));
        self.ahead.retain(|_, sends| *sends > 0);
        self.standing = (tags.len() == 1).then(|| tags[0]);
    }

    fn add_receive(&mut self, slots: impl IntoIterator<Item = (c_int, u64)>) {
        let still_free = |(tag, slots): (c_int, u64)| {
            let taken = self.ahead.get_mut(&tag).map_or(0, |sends| {
                let taken = slots.min(*sends);
                *sends -= taken;
                taken
            });
            (taken < slots).then_some((tag, slots - taken))
        };
        let free = ArrayVec::from_iter(slots.into_iter().filter_map(still_free));
        self.free.extend(Some(free).filter(|free| !free.is_empty()));
    }

    fn take(&mut self, tag: c_int) -> bool {
        let Some(oldest) = self.free.front_mut() else {
            self.run += u64::from(self.standing == Some(tag));
            return self.standing == Some(tag);
        };
        let Some(slot) = oldest.iter_mut().find(|slot| slot.0 == tag) else { return false };
        slot.1 -= 1;
        oldest.retain(|slot| slot.1 > 0);
        if oldest.is_empty() {
            self.free.pop_front();
        }
        true
    }
}

#[cold]
fn malformed() -> Error {
    Error::Malformed("the other end's notice of a receive is malformed".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The tags, of 0 to 3, that it would now let go one after the other.
    fn drain(slots: &mut Slots) -> Vec<c_int> {
        let next = || {
            let has_notice = !slots.free.is_empty();
            (0..4).rev().find(|&tag| has_notice && slots.take(tag))
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn sends_that_ran_ahead_have_their_slots_in_later_receives() {
        let mut slots = Slots::default();
        assert!(!slots.take(1));
        slots.learn(0, &[1]);
        assert!((0..4).all(|_| slots.take(1)) && !slots.take(2));
        // Three ran ahead. One had a single receive, and the others are in these two groups.
        slots.learn(1, &[2, 1, 0]);
        slots.learn(0, &[1, 1, 3]);
        slots.learn(0, &[2]);
        slots.learn(2, &[3]);
        assert_eq!(drain(&mut slots), [2, 0, 3, 1, 2, 2, 2, 3]);
        assert!(slots.take(3) && !slots.take(2) && slots.ahead.is_empty());
    }
}
