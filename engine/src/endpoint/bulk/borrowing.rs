//! Reads or writes a buffer that a peer has lent.
//!
//! Each access is an op on a window. One that lies within the grant is first tried as the fabric's
//! own read or write.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;

use weftlink_transport::{Access, Local, RemoteId};

use super::Grant;
use super::lending::Terms;
use crate::endpoint::lane::Lane;
use crate::endpoint::op::{Op, OpId, Role};
use crate::endpoint::peer::{self, Path};
use crate::endpoint::pinning::Pin;
use crate::endpoint::pump::{Busy, Pump};
use crate::endpoint::{Endpoint, Envelope, PeerId, Ticket, WindowQuery};
use crate::{Error, Result, wire};

/// A peer's buffer. It has to be [given back](Endpoint::give_back).
#[derive(Clone)]
pub struct Borrowed {
    lender: PeerId,
    terms: Terms,
    import: Option<(Path, RemoteId)>,
}

impl Borrowed {
    /// Its length.
    pub fn bytes(&self) -> usize {
        self.terms.len
    }

    /// Whether it is to be written, and not read.
    pub fn is_for_writing(&self) -> bool {
        self.terms.is_for_writing != 0
    }

    fn op(&self, role: Role, offset: usize, local: *mut [u8], is_direct: bool) -> Op {
        let envelope = Envelope { context: 0, tag: self.terms.id, stamp: offset as u64 };
        let mut op = Op::new(role, self.lender, envelope, local.cast(), local.len());
        if let Some((path, remote)) = self.import.filter(|_| is_direct) {
            let offset = offset.saturating_sub(self.terms.direct[0]);
            op.extra().direct = Some(Box::new(Direct { path, remote, offset, local: None }));
        }
        op
    }
}

pub(in crate::endpoint) struct Direct {
    path: Path,
    remote: RemoteId,
    offset: usize,
    local: Option<(Local, Option<Pin>)>,
}

impl Direct {
    pub(super) fn unpin(self, lanes: &mut [Lane]) {
        lanes[self.path.lane].unpin(self.local.and_then(|(_, pin)| pin));
    }
}

impl Endpoint {
    /// Takes up what a peer has [lent](Self::lend).
    ///
    /// # Errors
    /// [`Error::Malformed`], or [`Error::PeerLost`].
    pub fn borrow(&mut self, lender: PeerId, terms: &[u8]) -> Result<Borrowed> {
        let malformed = || Error::Malformed("the terms of a loan are malformed".to_owned());
        let (terms, grant) = wire::split::<Terms>(terms).ok_or_else(malformed)?;
        let ([start, end], grant) = (terms.direct, Grant::read(grant).map_err(|_| malformed())?);
        if ![start, end, terms.len, isize::MAX as usize].is_sorted() {
            return Err(malformed());
        }
        let peer = self.core.peers.get(lender).ok_or_else(peer::removed)?;
        peer.check()?;
        let access = if terms.is_for_writing != 0 { Access::WRITE } else { Access::READ };
        let import = grant.and_then(|grant| {
            let path = peer.path_named(grant.link)?;
            let lane = Some(&mut self.lanes[path.lane]).filter(|it| it.can_take_buffers_back())?;
            let remote = lane.transport.import(path.link, &grant.key).ok()?;
            let is_enough = remote.access.contains(access) && remote.len >= end - start;
            if !is_enough {
                lane.transport.release(remote.id);
            }
            is_enough.then_some((path, remote.id))
        });
        Ok(Borrowed { lender, terms, import })
    }

    /// No access to it may be unfinished, and none of its clones is used again.
    pub fn give_back(&mut self, borrowed: Borrowed) {
        if let Some((path, remote)) = borrowed.import {
            self.lanes[path.lane].transport.release(remote);
        }
    }

    /// Starts to fill `local` from `offset` in a borrowed buffer, or to write it there if that is
    /// what it was lent for. Adds the tickets of what it has started, also when it fails.
    ///
    /// # Errors
    /// [`Error::PeerLost`], or [`Error::OutsideWindow`].
    ///
    /// # Safety
    /// `local` stays valid, and otherwise unused, until the tickets have been taken or cancelled.
    pub unsafe fn post_transfer(
        &mut self,
        (borrowed, offset): (&Borrowed, usize),
        local: *mut [u8],
        tickets: &mut Vec<Ticket>,
    ) -> Result<()> {
        let Terms { len: window_bytes, direct, .. } = borrowed.terms;
        let Some(end) = offset.checked_add(local.len()).filter(|&end| end <= window_bytes) else {
            let (peer, bytes) = (self.name(borrowed.lender), local.len());
            return Err(Error::OutsideWindow { peer, offset, bytes, window_bytes });
        };
        let role =
            if borrowed.is_for_writing() { Role::Put } else { Role::Query(WindowQuery::Get) };
        let [first, last] = direct.map(|edge| edge.clamp(offset, end));
        let parts: [(Range<usize>, _); 3] =
            [(offset..first, false), (first..last, true), (last..end, false)];
        for (part, is_direct) in parts.into_iter().filter(|(part, _)| !part.is_empty()) {
            let start = local.cast::<u8>().wrapping_add(part.start - offset);
            let local = slice_from_raw_parts_mut(start, part.len());
            tickets.push(self.queue(borrowed.op(role, part.start, local, is_direct), false)?);
        }
        Ok(())
    }

    /// Starts an operation after which a message to the lender cannot overtake the writes that have
    /// ended.
    ///
    /// # Errors
    /// [`Error::PeerLost`].
    pub fn post_flush(&mut self, borrowed: &Borrowed) -> Result<Ticket> {
        if borrowed.import.is_none() {
            return Ok(Ticket::DONE);
        }
        let nothing = slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0);
        self.queue(borrowed.op(Role::Query(WindowQuery::Flush), 0, nothing, true), false)
    }
}

impl Pump<'_> {
    /// Returns false if the op's own buffer cannot be given to the fabric, so that messages have to do.
    pub(in crate::endpoint) fn access_directly(&mut self, id: OpId) -> Result<bool, Busy> {
        let op = &mut self.ops.table[id];
        let Some(mut direct) = op.extra().direct.take() else { return Ok(false) };
        let Direct { path, remote, offset, .. } = *direct;
        if direct.local.is_none() && op.len > 0 {
            let fits = op.len <= self.lanes[path.lane].attributes.max_transfer;
            // SAFETY: the op is live.
            direct.local =
                fits.then(|| unsafe { op.local(self.lanes, path.lane, &(0..op.len)) }).flatten();
            if direct.local.is_none() {
                return Ok(false);
            }
        }
        let (local, is_write) = (direct.local.as_ref().map(|it| it.0), op.role == Role::Put);
        op.extra().direct = Some(direct);
        if self.peer.path_named(path.name).is_none() {
            self.ops.fail(id, self.peer.lost("the rail that reached its memory has failed"));
            return Ok(true);
        }
        let lane = &mut self.lanes[path.lane];
        lane.warm();
        // SAFETY: the op is held until the post ends, or its link is aborted.
        let post = unsafe {
            match local {
                Some(local) if is_write => {
                    lane.transport.write(local, remote, offset, None, id.token())
                }
                Some(local) => lane.transport.read(local, remote, offset, id.token()),
                None => lane.transport.flush(path.link, id.token()),
            }
        };
        match post {
            Ok(post) => {
                self.note(post, Some(id))?;
                self.ops.succeed(id);
            }
            Err(cause) => self.ops.fail(id, self.peer.lost(cause)),
        }
        Ok(true)
    }
}
