//! A short cut for a caller that has nothing to do but wait for one short message: it is taken
//! straight from the fabric, with no op. Whatever else happens first ends the attempt.

use super::peer::{Peer, State};
use super::progress::Deliver;
use super::{Core, Endpoint, Envelope, Fault, Outcome, PeerId, Selector, Sink, trace};
use crate::wire::{Header, kind};

/// A few microseconds, for which other threads cannot have the endpoint.
const POLLS: u32 = 256;

struct Awaited {
    from: PeerId,
    context: u32,
    tag: Option<u64>,
    sink: Sink,
    outcome: Option<Outcome>,
}

impl Peer {
    /// Whether its next message is for the next receive.
    #[inline(always)]
    fn has_nothing_to_match(&self) -> bool {
        self.queues.posted.is_empty() && self.queues.unexpected.is_empty()
    }
}

impl Deliver for Awaited {
    #[inline(always)]
    fn deliver(
        &mut self,
        core: &mut Core,
        from: PeerId,
        header: Header,
        data: &[u8],
    ) -> Result<(), Fault> {
        let peer = &mut core.peers[from];
        let is_awaited = header.kind == kind::EAGER
            && from == self.from
            && header.context == self.context
            && self.tag.is_none_or(|tag| tag == header.tag)
            && data.len() <= self.sink.buffer.len()
            // The same poll may have done chores first.
            && peer.has_nothing_to_match()
            && core.matcher.posted_any.is_empty();
        if !is_awaited {
            return core.on_message_apart(from, &{ header }, data);
        }
        // SAFETY: `receive_at_once` is running, and the length was just checked.
        unsafe { self.sink.write_at(0, data) };
        peer.tally.received_whole.add(data.len());
        peer.credit.regain(header.credit);
        peer.credit.consume(data.len());
        if peer.credit.needs_own_message() || !peer.sends.is_empty() {
            core.activate(from);
        }
        let Envelope { tag, stamp, .. } = Envelope::of(&header);
        self.outcome = Some(Outcome { peer: from, tag, stamp, len: data.len() });
        Ok(())
    }
}

impl Core {
    #[inline(never)]
    fn on_message_apart(
        &mut self,
        from: PeerId,
        header: &Header,
        data: &[u8],
    ) -> Result<(), Fault> {
        self.on_message(from, *header, data)
    }
}

impl Endpoint {
    /// Receives a message if it comes whole, soon, and before anything else happens. After `None`,
    /// post the receive. Tasks are not advanced meanwhile, so there should be none.
    ///
    /// # Safety
    /// The sink is host memory that is valid, and otherwise unused, during the call.
    #[inline(never)]
    pub unsafe fn receive_at_once(&mut self, selector: &Selector, sink: &Sink) -> Option<Outcome> {
        let (Selector { context, tag, .. }, from) = (*selector, selector.peer?);
        let peer = self.core.peers.get(from)?;
        let lane = &mut self.lanes[peer.lane];
        let is_likely = peer.state == State::Ready
            && peer.has_nothing_to_match()
            && self.core.matcher.posted_any.is_empty()
            && sink.buffer.len() <= lane.fragment
            && !lane.attributes.poll_enters_kernel
            && !trace::is_on()
            && self.core.check_context(context, tag.unwrap_or(0)).is_ok();
        if !is_likely {
            return None;
        }
        lane.warm();
        let mut awaited = Awaited { from, context, tag, sink: *sink, outcome: None };
        let mut polls_left = if self.core.config.is_contended() { 1 } else { POLLS };
        while polls_left > 0 && !self.poll_once(&mut awaited) {
            polls_left -= 1;
        }
        awaited.outcome
    }
}
