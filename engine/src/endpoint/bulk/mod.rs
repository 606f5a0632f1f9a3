//! The rest of a long message, once it has been matched. The receiver decides how it moves:
//!
//! - it *reads* all of it with a key from the offer, and says `DONE`;
//! - it asks for *parts*, each with a key for one link, and the sender *writes* them. That spreads
//!   a message over rails, and keeps little of it registered at a time;
//! - it has the sender write through a *mapping* of its buffer, and may read a share meanwhile;
//! - it asks for a *stream* of `DATA`. This always works, so any failed registration, import, read
//!   or write ends up here, and it lets the receiver combine the bytes as they come.
//!
//! On rails, a part whose link fails is asked for again. The sender then cannot know that it has
//! finished, and waits for `DONE`.

mod ask;
mod borrowing;
mod exposure;
mod halt;
mod lending;
mod mapped;
mod pushed;
mod read;
mod supply;

use weftlink_transport::{Key, Token};

pub(super) use self::ask::Asking;
pub use self::borrowing::Borrowed;
pub(super) use self::borrowing::Direct;
pub(super) use self::exposure::{Exposure, WholePins};
pub use self::lending::Lent;
pub(super) use self::lending::{Lending, Lendings};
pub(super) use self::read::Reading;
pub(super) use self::supply::{Push, Supplying};
use super::op::{OpId, Role, Stage};
use super::pump::{Busy, Pump, Urgent};
use super::{Core, Endpoint, Fault, PeerId, peer};
use crate::wire::{self, Header, kind, verdict};

/// A key, and the name of the link that it is for.
#[derive(Clone)]
pub(super) struct Grant {
    pub(super) link: u64,
    /// Where the bytes start in the key's region.
    pub(super) offset: usize,
    pub(super) key: Key,
}

impl Grant {
    /// Reads the end of a payload, which may be empty.
    pub(super) fn read(bytes: &[u8]) -> Result<Option<Box<Self>>, Fault> {
        const MALFORMED: Fault = Fault::Protocol("it sent a malformed key");
        if bytes.is_empty() {
            return Ok(None);
        }
        let ([link, offset], key) = wire::split::<[u64; 2]>(bytes).ok_or(MALFORMED)?;
        Ok(Some(Box::new(Self {
            link,
            offset: offset as usize,
            key: Key::try_from(key).or(Err(MALFORMED))?,
        })))
    }

    pub(super) fn to_bytes(&self) -> wire::Payload {
        wire::join(&[self.link, self.offset as u64], &self.key)
    }
}

impl Pump<'_> {
    /// Does what a matched receive can do now to get the rest of its message.
    pub(super) fn fetch(&mut self, id: OpId) -> Result<(), Busy> {
        let Some(stage) = self.ops.live(id).map(|op| op.stage) else { return Ok(()) };
        self.ops.find_home(id);
        if stage == Stage::Started && self.invite_mapped_write(id) {
            return Ok(());
        } else if self.ops.table[id].extra.as_ref().is_some_and(|it| it.asking.own_share.is_some())
        {
            self.read_own_share(id);
            return Ok(());
        }
        if stage == Stage::Started && (self.read_rest(id)? || !self.accept(id)?) {
            return Ok(());
        }
        self.ask_for_parts(id);
        Ok(())
    }
}

impl Core {
    pub(super) fn on_done(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let Some((id, op)) = self.ops.named_by(from, header.tag) else { return Ok(()) };
        let peer = &self.peers[from];
        match (op.role, header.stamp as u8) {
            (Role::Send, verdict::SUCCESS) => self.ops.succeed(id),
            (Role::Send, verdict::LEAVING) => {
                self.ops.fail(id, self.explain_loss(from, peer.left(), false).0)
            }
            (Role::Send, _) => {
                self.ops.fail(id, self.abandoned_by(from, "it cancelled its receive"))
            }
            _ => return Err(Fault::Protocol("it ended what was not offered")),
        }
        Ok(())
    }

    /// The end of a message's post, or of a read.
    fn on_completed(&mut self, id: OpId, result: weftlink_transport::Result<()>) {
        let Some(op) = self.ops.table.get_mut(id) else { return };
        let (from, peer) = (op.peer, self.peers.get(op.peer));
        if op.is_receive() {
            // A failure here is a read's, or that of the `DONE` after all bytes had arrived.
            let is_last_read = op.stage == Stage::Started && op.holds == 1;
            op.reading().into_iter().for_each(|reading| reading.failed |= result.is_err());
            if is_last_read {
                self.peers[from].urgent.push_back(Urgent::Fetch(id));
                self.activate(from);
            }
        } else if let Err(cause) = &result
            && op.is_direct_access()
        {
            self.ops.fail(id, peer.map_or_else(peer::removed, |peer| peer.lost(cause)));
        } else if let Err(cause) = result
            // On rails the message is repeated.
            && peer.is_none_or(|peer| peer.rails.is_none())
        {
            let error = peer.map_or_else(peer::removed, |peer| peer.lost(cause));
            self.tell(from, Header::new(kind::WITHDRAW, id.bits(), 0), &[], None);
            self.ops.fail(id, error);
        }
        self.ops.let_go(id);
    }
}

impl Endpoint {
    #[inline(never)]
    pub(super) fn on_completed(
        &mut self,
        lane: usize,
        token: Token,
        result: weftlink_transport::Result<()>,
    ) {
        if weftlink_tracing::is_on() {
            self.core.trace_completion(lane, token, result.is_err());
        }
        match OpId::from_token(token) {
            (id, None) => self.core.on_completed(id, result),
            (id, Some(slot)) => self.on_written(id, slot, result.is_ok()),
        }
    }
}
