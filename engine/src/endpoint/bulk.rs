//! The rest of a long message, once it has been matched. It moves in one of three ways:
//!
//! - the receiver *reads* it with a key from the offer, and says `DONE`;
//! - the sender *writes* it with a key from the `ACCEPT`, and each write notifies the receiver;
//! - the sender *streams* it as `DATA`. This always works, so a failed import or read ends up here,
//!   and it lets the receiver combine the bytes as they come.

use smallvec::SmallVec;
use weftlink_transport::{Access, Key, Local, Memory, MemoryKind};

use super::op::{Direct, OpId, Role, Stage};
use super::pump::{Bulk, Busy, Pump, Urgent};
use super::{Core, Fault, PeerId};
use crate::Error;
use crate::wire::{self, Header, Invitation, kind, verdict};

const MAX_PIECE: usize = 1 << 30;

impl Direct {
    /// The part that is to be posted next.
    fn next_piece(&self, piece: usize) -> Option<Local> {
        let len = (self.local.len - self.posted).min(piece);
        let address = self.local.address.wrapping_add(self.posted);
        (len > 0 && !self.failed).then_some(Local { address, len, ..self.local })
    }
}

impl Pump<'_> {
    /// Imports the key that the op was given, if it has one and the lane can use it.
    fn import(&mut self, id: OpId, access: Access) {
        let op = &mut self.ops.table[id];
        let Some(extra) = op.extra.as_mut().filter(|extra| !extra.key.is_empty()) else { return };
        let (key, rest) = (std::mem::take(&mut extra.key), op.len - op.eager);
        if !self.lane.can_take_buffers_back() {
            return;
        }
        let Ok(remote) = self.lane.transport.import(self.peer.link, &key) else { return };
        let local = (remote.access.contains(access) && remote.len >= rest)
            // SAFETY: any region is deregistered before the buffer goes back to its owner.
            .then(|| unsafe { self.lane.local(op.buffer.add(op.eager), rest) });
        match local.flatten() {
            Some(local) => {
                extra.lane = self.peer.lane;
                extra.direct = Some(Direct { local, remote: remote.id, posted: 0, failed: false });
            }
            None => self.lane.transport.release(remote.id),
        }
    }

    /// The receiver's side.
    pub(super) fn fetch(&mut self, id: OpId) -> Result<(), Busy> {
        let Some(op) = self.ops.live(id).filter(|op| op.stage == Stage::Started) else {
            return Ok(());
        };
        if op.combine.is_none() {
            self.import(id, Access::READ);
        }
        let piece = self.lane.attributes.max_transfer;
        while let Some(direct) = self.ops.table[id].direct()
            && let Some(local) = direct.next_piece(piece)
        {
            // SAFETY: the op is held until the read ends, or its link is aborted.
            match unsafe {
                self.lane.transport.read(local, direct.remote, direct.posted, id.token())
            } {
                Ok(post) => {
                    self.note(post, Some(id))?;
                    self.ops.table[id]
                        .direct()
                        .into_iter()
                        .for_each(|direct| direct.posted += local.len);
                }
                Err(_) => direct.failed = true,
            }
        }

        let op = &mut self.ops.table[id];
        let partner = op.partner;
        if op.holds > 0 {
            // The last completion queues this again.
            return Ok(());
        }
        if op.direct().is_some_and(|direct| !direct.failed) {
            self.post(
                Header::new(kind::DONE, partner, verdict::SUCCESS.into()),
                &[],
                Some(id),
                false,
            )?;
            self.ops.succeed(id);
        } else {
            let invitation = self.invite(id);
            self.post(Header::new(kind::ACCEPT, partner, id.bits()), &invitation, None, false)?;
            self.ops.table[id].stage = Stage::Accepted;
        }
        Ok(())
    }

    /// Lets the sender write the rest, if that pays. Returns the `ACCEPT`'s payload.
    fn invite(&mut self, id: OpId) -> SmallVec<[u8; 32]> {
        let op = &mut self.ops.table[id];
        let (rest, piece) = (op.len - op.eager, self.lane.attributes.max_transfer.min(MAX_PIECE));
        if op.combine.is_some() || !self.lane.one_sided_is_faster(rest) {
            return SmallVec::new();
        }
        // Never as shared memory: a peer's mapping of a caller's buffer could not be taken back.
        let memory =
            Memory { address: op.buffer.wrapping_add(op.eager), len: rest, kind: MemoryKind::Host };
        let extra = op.extra();
        if extra.exposed.is_none() {
            // SAFETY: the region is deregistered before the buffer goes back to its owner.
            let Some((region, key)) =
                (unsafe { self.lane.expose(&memory, Access::WRITE, self.peer.link) })
            else {
                return SmallVec::new();
            };
            self.peer.last_invitation = self.peer.last_invitation.wrapping_add(1);
            self.peer.invitations.insert(self.peer.last_invitation, id);
            (extra.lane, extra.exposed, extra.own_key) = (self.peer.lane, Some(region), key);
            (extra.notification, extra.pieces_left) =
                (Some(self.peer.last_invitation), rest.div_ceil(piece));
        }
        let notification = extra.notification.unwrap_or_default();
        wire::join(&Invitation { piece: piece as u32, notification }, &extra.own_key)
    }

    /// The sender's side.
    pub(super) fn push(&mut self, id: OpId) -> Result<(), Busy> {
        let Some(op) = self.ops.live(id) else { return Ok(()) };
        let invitation = op.extra.as_ref().and_then(|extra| extra.invitation);
        let (piece, notify) =
            invitation.map_or((0, None), |asked| (asked.piece as usize, Some(asked.notification)));
        if (1..=self.lane.attributes.max_transfer).contains(&piece) {
            self.import(id, Access::WRITE);
        }
        while let Some(direct) = self.ops.table[id].direct()
            && let Some(local) = direct.next_piece(piece)
        {
            // SAFETY: the op is held until the write ends, or its link is aborted.
            match unsafe {
                self.lane.transport.write(local, direct.remote, direct.posted, notify, id.token())
            } {
                Ok(post) => {
                    self.note(post, Some(id))?;
                    self.ops.table[id]
                        .direct()
                        .into_iter()
                        .for_each(|direct| direct.posted += local.len);
                }
                // Streaming either works, or waits until the link's end is reported.
                Err(_) => direct.failed = true,
            }
        }
        let op = &mut self.ops.table[id];
        let (partner, len) = (op.partner, op.len);
        if op.direct().is_none_or(|direct| direct.failed) {
            self.stream(id, Header::new(kind::DATA, partner, 0), len)?;
        }
        self.ops.succeed(id);
        Ok(())
    }
}

impl Core {
    pub(super) fn on_accept(
        &mut self,
        from: PeerId,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Fault> {
        const MALFORMED: Fault = Fault::Protocol("it accepted what was not offered");
        let Some((id, op)) = self.ops.named_by(from, header.tag) else { return Ok(()) };
        if op.role != Role::Send || op.stage != Stage::Started || op.eager == op.len {
            return Err(MALFORMED);
        }
        (op.stage, op.partner) = (Stage::Accepted, header.stamp);
        if let Some((invitation, key)) = wire::split(payload) {
            let extra = op.extra();
            extra.key = Key::try_from(key).or(Err(MALFORMED))?;
            extra.invitation = Some(invitation);
        }
        self.peers[from].bulk.push_back(Bulk::Push(id));
        self.activate(from);
        Ok(())
    }

    pub(super) fn on_done(&mut self, from: PeerId, header: &Header) -> Result<(), Fault> {
        let Some((id, op)) = self.ops.named_by(from, header.tag) else { return Ok(()) };
        let peer = &self.peers[from];
        match (op.role, header.stamp as u8) {
            (Role::Send, verdict::SUCCESS) => self.ops.succeed(id),
            (Role::Send, verdict::LEAVING) => self.ops.fail(id, peer.left()),
            (Role::Send, _) => {
                let cause = "it cancelled its receive".to_owned();
                self.ops.fail(id, Error::Abandoned { peer: peer.name, cause });
            }
            _ => return Err(Fault::Protocol("it ended what was not offered")),
        }
        Ok(())
    }

    pub(super) fn on_notified(&mut self, from: PeerId, value: u32) {
        let invitations = &mut self.peers[from].invitations;
        let Some(&id) = invitations.get(&value) else { return };
        let Some(op) = self.ops.live(id) else { return };
        let eager_part_arrived = op.moved >= op.eager;
        let extra = op.extra();
        extra.pieces_left -= 1;
        if extra.pieces_left == 0 {
            extra.rest_arrived = true;
            invitations.remove(&value);
            if eager_part_arrived {
                self.ops.succeed(id);
            }
        }
    }

    pub(super) fn on_completed(&mut self, id: OpId, result: weftlink_transport::Result<()>) {
        let Some(op) = self.ops.table.get_mut(id) else { return };
        let from = op.peer;
        if op.is_receive() {
            // A failure here is a read's, or that of the `DONE` after all bytes had arrived.
            let is_last_read = op.stage == Stage::Started && op.holds == 1;
            op.direct().into_iter().for_each(|direct| direct.failed |= result.is_err());
            if is_last_read {
                self.peers[from].urgent.push_back(Urgent::Fetch(id));
                self.activate(from);
            }
        } else if let Err(cause) = result {
            let error =
                self.peers.get(from).map_or_else(super::peer::removed, |peer| peer.lost(cause));
            self.tell(from, Header::new(kind::WITHDRAW, id.bits(), 0), &[], None);
            self.ops.fail(id, error);
        }
        self.ops.let_go(id);
    }
}
