//! Sending messages, and turning completions into events.

use weftlink_transport::{
    Error, ErrorKind, Event, HEADER_BYTES, Header, LinkId, Post, Result, SendOptions,
};

use super::lifecycle::EFFORT_OF_IDLE_POLL;
use super::{OfiTransport, known, tagged};
use crate::fabric::{Completion, Departure, Found};
use crate::link::{Buffer, Note, Staged, State, Work};
use crate::wire::{Kind, Prefix};

/// A poll looks at no more completions than this that give no event.
const SILENT_COMPLETIONS: usize = 32;

impl OfiTransport {
    #[inline(always)]
    pub(super) fn send_message(
        &mut self,
        id: LinkId,
        header: &Header,
        payload: &[u8],
        options: SendOptions,
    ) -> Result<Post> {
        let (len, limit) = (payload.len(), self.attributes.max_payload);
        if len > limit {
            let cause = format_args!("a payload of {len} bytes exceeds {limit}");
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let link = known(&mut self.links, id)?;
        let Some(peer) = link.peer()? else { return Ok(Post::Busy) };
        match link.send(&mut self.fabric, peer, Kind::Message, [header, payload], options) {
            Ok(post) => {
                self.list_chores(id.0 as usize);
                Ok(post)
            }
            Err(cause) => {
                self.fail_links(Some(peer.destination), &cause);
                Err(Error::new(ErrorKind::Closed, cause))
            }
        }
    }

    /// Whether nothing on the link depends on this end any more. If not, it sets about that.
    pub(super) fn drain(&mut self, id: LinkId) -> bool {
        let Ok(link) = known(&mut self.links, id) else { return true };
        if !matches!(link.state, State::Open(_)) {
            return true;
        }
        let is_sent = link.in_flight == 0 && link.notices.is_empty();
        if self.fabric.profile.departure != Departure::ThroughSocket {
            return is_sent;
        }
        // Closing a socket with unread input discards what it has not sent.
        link.must_ask = link.outgoing.has_unasked();
        let is_confirmed = link.outgoing.unconfirmed_bytes() == 0;
        self.list_chores(id.0 as usize);
        is_sent && is_confirmed
    }

    #[inline(always)]
    pub(super) fn next_event(&mut self) -> Option<Event<'_>> {
        if !self.with_chores.is_empty() {
            self.do_listed_chores();
        }
        for _ in 0..SILENT_COMPLETIONS {
            if !self.events.is_empty() {
                break;
            }
            self.effort += 1;
            match self.fabric.look() {
                Found::Nothing => {
                    self.effort += EFFORT_OF_IDLE_POLL;
                    return None;
                }
                Found::Frame(label, frame) => {
                    // SAFETY: it stays until the next look, and so until the next call.
                    let frame = unsafe { &*frame };
                    let Some((link, kind, body)) = self.on_frame(label, frame) else { continue };
                    // The event is made where it is returned, for moving it is slow.
                    if let (Kind::Message, Some((header, payload))) =
                        (kind, body.split_first_chunk())
                    {
                        return Some(Event::Message { link, header, payload });
                    }
                    if let (Kind::Notice, Ok(value)) = (kind, body.try_into()) {
                        return Some(Event::Notified { link, value: u32::from_le_bytes(value) });
                    }
                }
                Found::Completion => self.on_completion(),
            }
        }
        self.events.pop_front()
    }

    #[inline(never)]
    fn on_completion(&mut self) {
        match self.fabric.take_completion() {
            Completion::Written(data) => self.on_written(data),
            Completion::Ended(note, result) => self.on_ended(note, result),
            Completion::Broken(cause) => self.fail_links(None, &cause),
            Completion::Other => {}
        }
    }

    /// Frames that name no link of ours are dropped in silence: late ones are normal.
    #[inline(always)]
    fn on_frame<'a>(&mut self, label: u64, frame: &'a [u8]) -> Option<(LinkId, Kind, &'a [u8])> {
        let (prefix, body) = Prefix::decode(label, frame)?;
        let (id, index) = (LinkId(prefix.to.index), prefix.to.index as usize);
        if matches!(tagged(&mut self.links, prefix.to)?.state, State::Calling(..)) {
            // It has overtaken the welcome, which an answer will need.
            self.listen_to(index);
        }
        let link = &mut self.links[index];
        match &mut link.state {
            State::Open(_) | State::Calling(..) => {}
            State::Ending(ending) => ending.quiet_since = None,
            _ => return None,
        }
        let is_whole = match prefix.kind {
            Kind::Message => body.len() >= HEADER_BYTES,
            Kind::Notice => body.len() == size_of::<u32>(),
            Kind::Receipt => true,
        };
        if !is_whole || prefix.kind != Kind::Receipt && !link.incoming.record(prefix.sequence) {
            let cause = "the peer sent a frame that is malformed, repeated or beyond its window";
            self.start_ending(index, Error::new(ErrorKind::Protocol, cause));
            return None;
        }
        if prefix.wants_receipt {
            link.incoming.request_receipt(prefix.sequence);
        }
        // No token waits where frames are injected, so a short window is left for later.
        let can_wait =
            self.fabric.profile.departure == Departure::OnInject && link.outgoing.is_nearly_empty();
        // At once, for the user may not poll again while the peer's send waits.
        if link.incoming.is_receipt_owed() {
            self.do_chores(index);
        }
        if !can_wait {
            self.confirm(index, prefix.received);
        }
        Some((id, prefix.kind, body))
    }

    pub(super) fn confirm(&mut self, index: usize, received: u32) {
        let complete = |token| self.events.push_back(Event::Completed { token, result: Ok(()) });
        self.links[index].outgoing.confirm(received, complete);
    }

    fn on_ended(&mut self, note: Note, result: Result<*const u8>) {
        let Note { link: tag, destination, work } = note;
        if let Work::Transfer { buffer: Buffer::User(token), .. } = work {
            self.events.push_back(Event::Completed { token, result: result.clone().map(drop) });
        }
        // Even if its own link is gone. A frame's token waits for the link's end, whose goodbye
        // may yet confirm it.
        if let Err(cause) = &result {
            self.fail_links(Some(destination), cause);
        }
        let Some(link) = tagged(&mut self.links, tag) else { return };
        link.in_flight -= 1;
        self.fabric.awaited_posts -= 1;
        if let Work::Transfer { buffer, is_write, .. } = work {
            link.writes_in_flight -= usize::from(is_write);
            if let Buffer::Slot(place) = buffer
                && let Some(Staged { token, local }) = link.staged.try_remove(place)
            {
                if !is_write && let Ok(slot) = result {
                    // SAFETY: the post has not ended, so its buffer is valid. The slot is as long.
                    unsafe { local.address.copy_from_nonoverlapping(slot, local.len) };
                }
                self.events.push_back(Event::Completed { token, result: result.clone().map(drop) });
            }
        }
        match (work, result) {
            (Work::Frame(Some(sequence)), Ok(_)) => {
                if let Some(token) = link.outgoing.take_token(sequence) {
                    self.events.push_back(Event::Completed { token, result: Ok(()) });
                }
            }
            (Work::Transfer { notice: Some(value), .. }, Ok(_)) => {
                link.notices.push_back(value);
                self.do_chores(tag.index as usize);
            }
            _ => {}
        }
    }

    /// Leaves the link's chores, if it has any, to the next poll.
    #[inline]
    pub(super) fn list_chores(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.has_chores() && !link.is_listed && matches!(link.state, State::Open(_)) {
            link.is_listed = true;
            self.with_chores.push(link.tag);
        }
    }

    fn do_chores(&mut self, index: usize) {
        let link = &mut self.links[index];
        if let State::Open(peer) = link.state
            && let Err(cause) = link.do_chores(&mut self.fabric, peer)
        {
            self.fail_links(Some(peer.destination), &cause);
        }
        self.list_chores(index);
    }

    #[inline(never)]
    fn do_listed_chores(&mut self) {
        // Backwards, because those that are not finished go to the end again.
        for position in (0..self.with_chores.len()).rev() {
            let tag = self.with_chores.swap_remove(position);
            if let Some(link) = tagged(&mut self.links, tag) {
                link.is_listed = false;
                self.do_chores(tag.index as usize);
            }
        }
    }
}
