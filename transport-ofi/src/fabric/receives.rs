//! Keeping receives posted.
//!
//! They are few, so that their buffers stay in the cache, and the provider keeps what finds none.
//! But a peer that stops in the midst of a frame holds its receive, perhaps for ever, and nothing
//! reports that. Frames take receives in the order of posting. So one that is overtaken is held,
//! and is replaced. If all are held, none can overtake, so more are added while nothing arrives.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weftlink_transport::Result;

use super::sys::{self, call};
use super::{Fabric, Slot, Use};

const ADD_EVERY: Duration = Duration::from_millis(2);
/// Limits on those that are added.
const MAX_RECEIVES: usize = 256;
const MAX_RECEIVE_BYTES: usize = 64 << 20;

pub(super) struct Receives {
    /// Those that are not known to be held, the oldest first.
    waiting: VecDeque<Slot>,
    /// How many of those there should be.
    wanted: usize,
    /// The slot whose frame the caller has.
    lent: Option<Slot>,
    quiet_since: Option<Instant>,
}

impl Receives {
    pub(super) fn new(wanted: usize) -> Self {
        let waiting = VecDeque::with_capacity(MAX_RECEIVES);
        Self { waiting, wanted, lent: None, quiet_since: None }
    }
}

impl<Note> Fabric<Note> {
    #[inline(always)]
    pub(super) fn lacks_receives(&self) -> bool {
        self.receives.lent.is_some() || self.receives.waiting.len() < self.receives.wanted
    }

    #[inline(never)]
    pub(super) fn post_receives(&mut self) -> Result<()> {
        if let Some(slot) = self.receives.lent.take() {
            self.reclaim(slot);
        }
        while self.receives.waiting.len() < self.receives.wanted {
            if self.free.len() < 2 {
                self.try_to_grow();
            }
            // The last slot is left for sends.
            let [_, .., slot] = self.free[..] else { break };
            let (raw, len) = (self.endpoint.raw, self.profile.max_frame);
            let ((buffer, descriptor), context) =
                (self.slots.buffer(slot), self.slots.context(slot));
            // SAFETY: nothing else uses the slot until its completion.
            let status = unsafe {
                call!(
                    (*raw).msg,
                    recv(raw, buffer.cast(), len, descriptor, sys::NO_ADDRESS, context)
                )
            };
            let was_taken = self.was_taken("post a receive", status);
            if was_taken != Ok(true) {
                // Fewer receives are better than a poll that fails for ever.
                self.receives.wanted = self.receives.waiting.len();
                return was_taken.map(drop);
            }
            self.free.pop();
            self.uses[slot.0] = Use::Receive;
            self.receives.waiting.push_back(slot);
        }
        Ok(())
    }

    /// The slot's bytes stay until the next [`post_receives`](Self::post_receives).
    #[inline(always)]
    pub(super) fn end_receive(&mut self, slot: Slot) {
        self.receives.lent = Some(slot);
    }

    fn reclaim(&mut self, slot: Slot) {
        let Receives { waiting, wanted, quiet_since, .. } = &mut self.receives;
        if waiting.front() == Some(&slot) || waiting.contains(&slot) {
            while waiting.pop_front() != Some(slot) {}
        }
        (*wanted, *quiet_since) = (self.profile.receives, None);
        self.uses[slot.0] = Use::Free;
        self.free.push(slot);
    }

    /// Takes all receives back for good. Returns false if a frame that has begun still holds one.
    pub(super) fn withdraw_receives(&mut self) -> bool {
        (self.profile.receives, self.receives.wanted) = (0, 0);
        let is_receive = |using: &Use<Note>| matches!(using, Use::Receive);
        for slot in (0..self.uses.len()).filter(|&slot| is_receive(&self.uses[slot])) {
            let (raw, context) = (self.endpoint.raw, self.slots.context(Slot(slot)));
            // SAFETY: the endpoint is open. A receive that has ended is not found.
            unsafe { call!((*raw).ops, cancel(raw.cast(), context)) };
        }
        self.discard_completions();
        !self.uses.iter().any(is_receive)
    }

    /// Adds receives if nothing has arrived for a while, and the peers could be holding all.
    pub(crate) fn guard_receives(&mut self) {
        let at_risk = self.profile.receives_at_risk;
        let enough = (at_risk * self.destinations.len() + 1)
            .min(MAX_RECEIVES.min(MAX_RECEIVE_BYTES / self.profile.max_frame));
        let Receives { waiting, wanted, quiet_since, .. } = &mut self.receives;
        if waiting.len() < enough
            && quiet_since.get_or_insert_with(Instant::now).elapsed() >= ADD_EVERY
        {
            (*wanted, *quiet_since) = (enough.min(waiting.len() + at_risk + 1), None);
        }
    }
}
