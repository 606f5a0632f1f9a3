//! The bytes of a region that share a page with other memory. The origin asks for one frame's worth
//! at a time, and the owner's CPU does the work.

use std::sync::atomic::AtomicU64;

use weftlink_transport::{Access, Atomic, ErrorKind, LinkId};

use super::sending::NO_BYTES;
use super::transfers::{MAX_TRANSFERS, Operation, Transfer};
use super::{Links, Ready};
use crate::wire::{self, Ask, frame};

pub(super) const REFUSED: &str = "refused an access: the key's token is wrong, or it was revoked";

/// What an owner has still to say to an ask.
pub(crate) struct Reply {
    ask: Ask,
    content: Content,
}

#[derive(Clone, Copy)]
enum Content {
    Refusal,
    Nothing,
    Word(u64),
    /// They are read, and the key is checked, when the reply is sent.
    Bytes,
}

impl Transfer {
    /// The next ask, and the local bytes that it stands for.
    fn next_ask(&self, max_len: usize) -> Option<(Ask, *mut u8)> {
        let (edge, (address, offset)) = (self.edges.last()?, self.local);
        let operands = match self.operation {
            Operation::Atomic(Atomic::FetchAdd(addend)) => [addend, 0],
            Operation::Atomic(Atomic::CompareSwap { expected, new }) => [expected, new],
            _ => [0; 2],
        };
        let len = (edge.end - edge.start).min(max_len as u64) as u32;
        let ask =
            Ask { export: self.export, offset: edge.start, operands, len, number: self.number };
        Some((ask, (address + (edge.start - offset) as usize) as *mut u8))
    }
}

impl Links {
    /// Returns false if there is no room.
    pub(super) fn ask(&mut self, id: LinkId, index: usize) -> bool {
        let transfer = &self.table[id.0 as usize].transfers[index];
        let Some((ask, local)) = transfer.next_ask(self.address.scheme.max_payload()) else {
            return true;
        };
        let (kind, body) = match transfer.operation {
            Operation::Write => (frame::WRITE, (local.cast_const(), ask.len as usize)),
            Operation::Atomic(Atomic::FetchAdd(_)) => (frame::FETCH_ADD, NO_BYTES),
            Operation::Atomic(Atomic::CompareSwap { .. }) => (frame::COMPARE_SWAP, NO_BYTES),
            _ => (frame::READ, NO_BYTES),
        };
        // SAFETY: the body lies in the local buffer of a post that has not ended.
        let sent = unsafe { self.send_frame(id, kind, bytemuck::bytes_of(&ask), body) };
        self.link(id).transfers[index].is_asking = sent;
        sent
    }

    /// Acts on any frame but a message. Returns `None` if it is malformed.
    pub(super) fn on_edge_frame(&mut self, id: LinkId, kind: u32, body: &[u8]) -> Option<()> {
        match kind {
            frame::NOTIFY => {
                self.ready.push_back(Ready::Notified { link: id, value: wire::split(body)?.0 });
            }
            frame::DONE | frame::REFUSED => {
                let (number, bytes) = wire::split(body)?;
                self.on_reply(id, number, (kind == frame::DONE).then_some(bytes))?;
            }
            _ => {
                let (ask, bytes) = wire::split::<Ask>(body)?;
                let is_in_limits = ask.len as usize <= self.address.scheme.max_payload()
                    && self.link(id).replies.len() < MAX_TRANSFERS;
                let content = is_in_limits.then(|| self.serve(id, kind, &ask, bytes))??;
                self.link(id).replies.push_back(Reply { ask, content });
            }
        }
        self.add_to_backlog(id);
        Some(())
    }

    fn serve(&mut self, id: LinkId, kind: u32, ask: &Ask, bytes: &[u8]) -> Option<Content> {
        let [first, new] = ask.operands;
        let atomic = match kind {
            frame::READ => return Some(Content::Bytes),
            frame::WRITE if bytes.len() == ask.len as usize => None,
            frame::FETCH_ADD => Some(Atomic::FetchAdd(first)),
            frame::COMPARE_SWAP => Some(Atomic::CompareSwap { expected: first, new }),
            _ => return None,
        };
        let needed = if atomic.is_some() { Access::ATOMIC } else { Access::WRITE };
        let Some(target) = self.regions.asked(id, ask, needed) else {
            return Some(Content::Refusal);
        };
        // SAFETY: the bytes lie in a region that allows this, and a word is aligned.
        Some(unsafe {
            match atomic {
                Some(atomic) => Content::Word(atomic.apply(AtomicU64::from_ptr(target.cast()))),
                None => {
                    target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    Content::Nothing
                }
            }
        })
    }

    /// Returns false if there is no room.
    pub(super) fn send_replies(&mut self, id: LinkId) -> bool {
        while let Some(&Reply { ask, content }) = self.link(id).replies.front() {
            let body = match &content {
                Content::Refusal => None,
                Content::Nothing => Some(NO_BYTES),
                Content::Word(word) => Some((std::ptr::from_ref(word).cast(), 8)),
                Content::Bytes => (self.regions.asked(id, &ask, Access::READ))
                    .map(|source| (source.cast_const(), ask.len as usize)),
            };
            let (kind, number) = (
                if body.is_some() { frame::DONE } else { frame::REFUSED },
                ask.number.to_le_bytes(),
            );
            // SAFETY: the body is the word above, or lies in a region and fits a payload.
            if !unsafe { self.send_frame(id, kind, &number, body.unwrap_or(NO_BYTES)) } {
                return false;
            }
            self.link(id).replies.pop_front();
        }
        true
    }

    /// A refusal has no bytes.
    fn on_reply(&mut self, id: LinkId, number: u32, bytes: Option<&[u8]>) -> Option<()> {
        let (max_len, link) = (self.address.scheme.max_payload(), self.link(id));
        let outcome = bytes.ok_or_else(|| link.error(ErrorKind::Access, REFUSED));
        let transfer =
            link.transfers.iter_mut().find(|one| one.number == number && one.is_asking)?;
        match (outcome, transfer.next_ask(max_len)) {
            (Err(cause), _) => transfer.fail(cause),
            // Its other part has failed.
            (Ok(_), None) => {}
            (Ok(bytes), Some((ask, local))) => {
                if transfer.operation != Operation::Write {
                    (bytes.len() == ask.len as usize).then_some(())?;
                    // SAFETY: that many bytes lie there in the buffer of a post that has not ended.
                    unsafe { local.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
                }
                let edge = transfer.edges.pop()?;
                let rest = edge.start + u64::from(ask.len)..edge.end;
                transfer.edges.extend((!rest.is_empty()).then_some(rest));
            }
        }
        transfer.is_asking = false;
        // Now, for the link may be about to end.
        self.advance_transfers(id);
        Some(())
    }
}
