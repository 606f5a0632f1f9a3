//! Reads, writes and atomics.
//!
//! A notification travels as remote completion data where that has room for the link's serial
//! beside the value. Otherwise it is a frame, which is sent once the write has been delivered.

use std::ffi::c_void;
use std::sync::atomic::{Ordering, fence};

use weftlink_transport::{
    Access, Error, ErrorKind, Event, LinkId, Local, Post, Remote, RemoteId, Result, SendOptions,
    Token,
};

use super::{OfiTransport, known, tagged};
use crate::fabric::{Action, Destination, Source, Transfer};
use crate::leases::Lease;
use crate::link::{Buffer, Note, Staged, State, Work};
use crate::regions::Import;
use crate::wire::Kind;

impl OfiTransport {
    pub(super) fn import_key(&mut self, link: LinkId, key: &[u8]) -> Result<Remote> {
        let link = known(&mut self.links, link)?;
        let early = || Error::new(ErrorKind::Invalid, "the link has not been made yet");
        let peer = link.peer()?.ok_or_else(early)?;
        let mut import = Import::decode(key, peer.tag, link.tag, self.fabric.profile.pulls)?;
        if let Some(lease) = import.lease {
            self.fabric.prove_pulls(peer.destination, lease.word)?;
        }
        import.access &= self.fabric.profile.one_sided;
        link.has_transfers = true;
        let id = RemoteId(self.imports.insert(import));
        Ok(Remote { id, len: import.len, access: import.access, mapped: None })
    }

    /// A write's data is the bare value of its notification.
    ///
    /// # Safety
    /// `local` is valid for the action until the post has ended.
    pub(super) unsafe fn transfer(
        &mut self,
        mut action: Action,
        local: Local,
        remote: RemoteId,
        offset: usize,
        token: Token,
    ) -> Result<Post> {
        let (access, len) = match action {
            Action::Read => (Access::READ, local.len),
            Action::Write(_) => (Access::WRITE, local.len),
            Action::Atomic(_) => (Access::ATOMIC, size_of::<u64>()),
        };
        if len != local.len || len > self.attributes.max_transfer {
            let cause = format_args!("{access:?} cannot take a buffer of {} bytes", local.len);
            return Err(Error::new(ErrorKind::Invalid, cause));
        }
        let import = self.imports.get(remote.0)?;
        let (remote, descriptor) = (import.locate(access, offset, len)?, self.descriptor(local)?);
        let gone = || Error::new(ErrorKind::Closed, "the link to the region's owner has ended");
        let link = tagged(&mut self.links, import.link).ok_or_else(gone)?;
        let has_room = link.has_room(&self.fabric) && link.notices.is_empty();
        let Some(peer) = link.peer()?.filter(|_| has_room) else { return Ok(Post::Busy) };
        if let Some(lease) = import.lease {
            let source = Source { address: remote, key: import.key };
            // SAFETY: the caller's promise. An import with a lease allows nothing but reads.
            return unsafe { self.pull(peer.destination, local, source, lease) };
        }
        let mut notice = None;
        if let Action::Write(data) = &mut action {
            let can_ride = self.fabric.profile.has_wide_notifications && len > 0;
            notice = data.take_if(|_| !can_ride).map(|value| value as u32);
            *data = data.map(|value| u64::from(peer.tag.serial()) << 32 | value);
        }
        // Not every provider takes an empty transfer.
        if len == 0 {
            let Some(value) = notice else { return Ok(Post::Done) };
            let parts = [&value.to_le_bytes()[..], &[]];
            return link.send(&mut self.fabric, peer, Kind::Notice, parts, SendOptions::default());
        }
        let is_write = access == Access::WRITE;
        let is_staged = access == Access::ATOMIC || self.fabric.profile.loses_transfers;
        let buffer =
            if is_staged { Buffer::Slot(link.staged.vacant_key()) } else { Buffer::User(token) };
        let work = Work::Transfer { buffer, is_write, notice };
        let note = Note { link: link.tag, destination: peer.destination, work };
        let transfer = Transfer {
            action,
            local: local.address,
            descriptor,
            is_staged,
            len,
            remote,
            key: import.key,
        };
        // SAFETY: the caller's promise.
        if !unsafe { self.fabric.transfer(peer.destination, transfer, note) }? {
            return Ok(Post::Busy);
        }
        if is_staged {
            link.staged.insert(Staged { token, local });
        }
        link.in_flight += 1;
        self.fabric.awaited_posts += 1;
        link.writes_in_flight += usize::from(is_write);
        Ok(Post::Pending)
    }

    /// # Safety
    /// `local` is valid for writes.
    unsafe fn pull(
        &mut self,
        from: Destination,
        local: Local,
        source: Source,
        lease: Lease,
    ) -> Result<Post> {
        if !self.fabric.prove_pulls(from, lease.word)? {
            return Ok(Post::Busy);
        }
        let mut value = 0u64;
        let bytes = ((local.address, local.len), source);
        for (local, source) in [bytes, (((&raw mut value).cast(), size_of::<u64>()), lease.word)] {
            // SAFETY: the caller's promise, and pulls from this peer have been proven.
            match unsafe { self.fabric.pull(from, local, source) } {
                None => return Ok(Post::Busy),
                Some(false) => break,
                // The lease is read after the bytes.
                Some(true) => fence(Ordering::SeqCst),
            }
        }
        let cause = "the peer's memory cannot be read: its key has been revoked, or it has ended";
        (value == lease.value)
            .then_some(Post::Done)
            .ok_or_else(|| Error::new(ErrorKind::Access, cause))
    }

    fn descriptor(&self, local: Local) -> Result<*mut c_void> {
        if !self.attributes.needs_local_region || local.len == 0 {
            return Ok(std::ptr::null_mut());
        }
        let region = local.region.map(|region| self.regions.get(region.0)).transpose()?;
        let region = region.filter(|region| region.contains(local.address.addr(), local.len));
        let cause = "this provider needs the local buffer to lie in a registered region";
        Ok(region.ok_or_else(|| Error::new(ErrorKind::Invalid, cause))?.registration.descriptor)
    }

    pub(super) fn on_written(&mut self, data: u64) {
        if let Some(&index) = self.serials.get(&((data >> 32) as u32))
            && matches!(self.links[index].state, State::Open(_) | State::Ending(_))
        {
            self.events
                .push_back(Event::Notified { link: LinkId(index as u32), value: data as u32 });
        }
    }
}
