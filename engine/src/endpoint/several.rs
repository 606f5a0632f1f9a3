//! Sending several whole messages in one call of the transport. On TCP that is one system call,
//! whose segments are full wherever the messages end.

use smallvec::SmallVec;

use super::peer::State;
use super::{Endpoint, Envelope, PeerId, RawBuffer, trace};
use crate::wire::{Header, kind};

const MOST_AT_ONCE: usize = 32;

impl Endpoint {
    /// Sends the first few of these messages, and returns how many. Their buffers are free at once,
    /// but the last may leave only in a later poll. After 0, try again once the endpoint has made
    /// progress or woken. After `None`, [post](Self::post_send_from) the first one instead.
    ///
    /// # Safety
    /// The buffers are valid, and unchanged, during the call.
    pub unsafe fn send_several(
        &mut self,
        to: PeerId,
        messages: impl Iterator<Item = (Envelope, RawBuffer)>,
    ) -> Option<usize> {
        let is_plain = self.core.aborts.is_empty() && !trace::is_on();
        let peer = self.core.peers.get_mut(to).filter(|it| is_plain && it.state == State::Ready)?;
        let path = peer.only_path()?;
        let lane = &mut self.lanes[path.lane];
        lane.transport.send_several(path.link, &[])?;

        let longest = lane.fragment.min(lane.eager_limit);
        let whole = messages.map_while(|(envelope, buffer)| {
            Some((envelope, buffer.on_host().filter(|bytes| bytes.len() <= longest)?))
        });
        let mut whole = whole.take(MOST_AT_ONCE).peekable();
        whole.peek()?;
        if !peer.sends.is_empty() || !peer.urgent.is_empty() {
            return Some(0);
        }
        let (mut credit, mut batch) = (peer.credit.clone(), SmallVec::<[_; MOST_AT_ONCE]>::new());
        for (index, (envelope, bytes)) in (0..).zip(whole) {
            if !credit.affords(bytes.len()) {
                break;
            }
            let sequence = peer.next_sequence.wrapping_add(index);
            let header = Header { sequence, credit: credit.owed(), ..envelope.header(kind::EAGER) };
            credit.spend(bytes.len());
            credit.mark_returned();
            // SAFETY: the caller's promise.
            batch.push((header.to_raw(), unsafe { &*bytes }));
        }
        lane.warm();
        let sent = lane.transport.send_several(path.link, &batch)?;
        for (_, payload) in &batch[..sent] {
            peer.next_sequence = peer.next_sequence.wrapping_add(1);
            peer.credit.spend(payload.len());
            peer.credit.mark_returned();
            peer.tally.sent_at_once.add(payload.len());
        }
        Some(sent)
    }
}
