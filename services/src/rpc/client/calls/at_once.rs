//! The short way for a blocking call. It keeps the lock for a few polls after it has been sent, and
//! gets an entry only if its reply has not come by then.

use weftlink_engine::{Endpoint, RawBuffer, Ticket};

use super::{Calls, Entry, Order, Stage};
use crate::rpc::clock::Time;
use crate::rpc::wire::{self, Header};

/// As many as any wait makes before it lets another thread in.
const POLLS: u32 = 64;

impl Calls {
    /// Like [`start`](Self::start), but gives `None` if the call has succeeded meanwhile. Its reply
    /// has then taken the place of `reply`.
    ///
    /// # Safety
    /// As for that call.
    #[inline(always)]
    pub(in crate::rpc::client) unsafe fn start_or_finish(
        &mut self,
        endpoint: &mut Endpoint,
        (name, order): (&str, Order),
        reply: &mut Vec<u8>,
    ) -> Option<(usize, Time)> {
        self.catch_up_on_a_new_tick(endpoint);
        let (summons, bytes) = (self.summons(&order, order.timeout), order.argument.bytes());
        let is_plain = self.queued.is_empty()
            && self.has_room()
            && !summons.lends
            && order.timeout > 0
            && bytes.len() <= self.terms.max_message as usize
            && !weftlink_tracing::is_on();
        let posted = self.line.as_ref().filter(|_| is_plain).and_then(|line| {
            // SAFETY: the caller's promise.
            unsafe { line.post(endpoint, Header::Call(summons), RawBuffer::host(bytes), false) }
                .ok()
        });
        let Some(ticket) = posted else {
            // SAFETY: the caller's promise. If the post has failed, it fails there again.
            return Some(unsafe { self.start(endpoint, name, order) });
        };
        self.sent = self.sent.wrapping_add(1);
        self.window.insert((summons.id, None));
        let deadline = self.ticks.deadline(order.timeout);
        if ticket == Ticket::DONE
            && (order.is_one_way || self.spin_for_reply(endpoint, summons.id, reply).is_some())
        {
            return None;
        }
        self.next_deadline = self.next_deadline.min(deadline);
        let key = self.entries.insert(Entry::new(order, Stage::Sent(summons.id), deadline));
        self.await_reply(key, (summons.id, summons.is_one_way), ticket);
        Some((key, deadline))
    }

    /// It gives up at any message that is not a good reply, to this call or to one that nobody awaits.
    #[inline(always)]
    fn spin_for_reply(
        &mut self,
        endpoint: &mut Endpoint,
        own: u32,
        reply: &mut Vec<u8>,
    ) -> Option<()> {
        let line = self.line.as_ref().filter(|line| line.is_idle())?;
        let mut polls_left = POLLS;
        loop {
            let Some((header, found)) = line.peek(endpoint) else {
                (polls_left > 0 && endpoint.spin(&mut polls_left)).then_some(())?;
                continue;
            };
            let Header::Reply { id, failure: None } = header? else { return None };
            let longest = if id == own { self.terms.max_message as usize } else { 0 };
            let is_taken = found.len <= longest
                && self.window.get(wire::slot_of(id)) == Some(&(id, None))
                && endpoint.take_whole(line.connection, reply);
            is_taken.then(|| self.window.remove(wire::slot_of(id)))?;
            if id == own {
                return Some(());
            }
        }
    }
}
