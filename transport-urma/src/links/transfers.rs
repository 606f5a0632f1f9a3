//! One-sided operations, at their origin.
//!
//! The device moves the part that lies in the region's whole pages, while the region's owner is
//! asked for the `edges`. A transfer ends when both have.

use std::ops::Range;

use arrayvec::ArrayVec;
use weftlink_transport::{
    Access, Atomic, Error, ErrorKind, Key, LinkId, Local, Memory, Post, RegionId, Remote, RemoteId,
    Result, Token,
};

use super::jetties::Role;
use super::sending::{NO_BYTES, Purpose};
use super::{Links, Ready};
use crate::urma::{Work, abi};
use crate::wire::{self, Immediate, RegionKey, Tag, frame};

/// The most that a link has under way.
pub(super) const MAX_TRANSFERS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Read,
    Write,
    Atomic(Atomic),
    Flush,
}

impl Operation {
    fn needs(self) -> Access {
        match self {
            Self::Read => Access::READ,
            Self::Write | Self::Flush => Access::WRITE,
            Self::Atomic(_) => Access::ATOMIC,
        }
    }
}

pub(crate) struct Transfer {
    pub(super) number: u32,
    token: Token,
    pub(super) operation: Operation,
    pub(super) export: u64,
    /// The local buffer's address, and the offset in the region that it stands for.
    pub(super) local: (usize, u64),
    /// What the owner has still to be asked for, last first, as offsets in the region.
    pub(super) edges: ArrayVec<Range<u64>, 2>,
    pub(super) is_asking: bool,
    is_on_device: bool,
    /// What to send once all bytes are there.
    notify: Option<u32>,
    pub(super) result: Result<()>,
}

impl Transfer {
    fn new(number: u32, token: Token, operation: Operation) -> Self {
        Self {
            number,
            token,
            operation,
            export: 0,
            local: (0, 0),
            edges: ArrayVec::new(),
            is_asking: false,
            is_on_device: false,
            notify: None,
            result: Ok(()),
        }
    }

    /// The first cause stays.
    pub(super) fn fail(&mut self, cause: Error) {
        if self.result.is_ok() {
            self.result = Err(cause);
        }
        self.edges.clear();
        self.notify = None;
    }
}

/// Splits a range into its part within `pages`, and the edges around that. An empty range is an
/// edge, so that its key is checked all the same.
fn split(range: Range<u64>, pages: [u64; 2]) -> (Range<u64>, ArrayVec<Range<u64>, 2>) {
    let within = range.start.max(pages[0])..range.end.min(pages[1]);
    if within.is_empty() {
        return (within, [range].into_iter().collect());
    }
    let edges = [within.end..range.end, range.start..within.start];
    (within, edges.into_iter().filter(|edge| !edge.is_empty()).collect())
}

impl Links {
    pub(crate) fn register(&mut self, memory: &Memory<'_>, access: Access) -> Result<RegionId> {
        self.regions.register(self.device.context(), memory, access)
    }

    /// # Safety
    /// The region's memory is valid as [`register`](weftlink_transport::Transport::register) says.
    pub(crate) unsafe fn export(&mut self, region: RegionId, id: LinkId) -> Result<Key> {
        let tag = self.usable(id)?.terms.tag;
        // SAFETY: the caller's promise.
        let key = unsafe { self.regions.export(self.device.context(), region, (id, tag)) }?;
        Ok(bytemuck::bytes_of(&key).iter().copied().collect())
    }

    /// Imports a key, to be used for no more than `supported`.
    pub(crate) fn import(&mut self, id: LinkId, key: &[u8], supported: Access) -> Result<Remote> {
        let (mut key, link) = (wire::decode::<RegionKey>("key", key)?, self.usable(id)?);
        let is_ours = key.tag == link.tag || key.tag == Tag::UNKNOWN;
        if !is_ours || !key.is_consistent() {
            return Err(link.error(ErrorKind::Access, "did not export this key to this link"));
        }
        // The tag tells the link from a later one with its id.
        (key.tag, key.access) = (link.tag, key.access & supported.bits());
        if key.has_pages() {
            self.jetty_for(Role::Own(id))?;
        }
        let imported = self.regions.import(self.device.context(), id, key);
        let remote = imported.map_err(|cause| {
            let what = format_args!("gave a key that cannot be imported: {cause}");
            self.link(id).error(ErrorKind::Access, what)
        })?;
        Ok(Remote { id: remote, len: key.len as usize, access: key.access(), mapped: None })
    }

    /// # Safety
    /// As for the trait's method for this operation. The device takes a transfer of this length.
    pub(crate) unsafe fn transfer(
        &mut self,
        (operation, notify): (Operation, Option<u32>),
        local: Local,
        (remote, offset): (RemoteId, u64),
        token: Token,
    ) -> Result<Post> {
        let import = self.regions.imported(remote)?;
        let (id, key, len) = (import.link, import.key, local.len as u64);
        let Some(link) = self.table.get(id.0 as usize).filter(|link| link.tag == key.tag) else {
            return Err(Error::new(ErrorKind::Closed, "the link to the region's owner has ended"));
        };
        if let Some(why) = key.refusal(operation.needs(), offset, len) {
            return Err(link.error(ErrorKind::Access, format_args!("has a region, but {why}")));
        }
        if !link.is_open() || link.transfers.len() == MAX_TRANSFERS {
            return self.busy_unless_ended(id);
        }
        let mut transfer = Transfer::new(link.next_transfer, token, operation);
        let (within, edges) = split(offset..offset + len, key.pages);
        (transfer.export, transfer.local) = (key.export, (local.address as usize, offset));
        (transfer.edges, transfer.notify) = (edges, notify);

        if let Some((pages, jetty)) = import.pages.as_ref().zip(link.jetty)
            && !within.is_empty()
        {
            let part = (within.start - offset) as usize..(within.end - offset) as usize;
            let address = key.segment_address.wrapping_add(within.start - key.pages[0]);
            let remote = pages.part(address, part.len());
            // A bonding device keeps most of an immediate value's bits for itself.
            let goes_along = transfer.edges.is_empty() && !self.address.scheme.is_bonding();
            let immediate = transfer.notify.take_if(|_| goes_along && link.flow.can_send());
            let immediate =
                immediate.map(|value| Immediate::new(link.terms.tag, link.flow.sent, value).0);
            let work = match operation {
                Operation::Read => Work::Read { remote },
                Operation::Atomic(operation) => Work::Atomic { remote, operation },
                _ => Work::Write { remote, immediate },
            };
            let local = self.regions.local_part(self.device.context(), &local, part)?;
            let purpose =
                Purpose::Transfer { number: transfer.number, is_frame: immediate.is_some() };
            // SAFETY: the caller's promise, for the post ends only after the request has.
            if !unsafe { self.post(id, jetty, local, work, purpose) } {
                return self.busy_unless_ended(id);
            }
            let link = self.link(id);
            link.flow.sent = link.flow.sent.wrapping_add(immediate.is_some().into());
            link.under_way += 1;
            transfer.is_on_device = true;
        }
        Ok(self.start(id, transfer))
    }

    /// A write completes only once its target has stored the bytes, so a flush waits for that.
    pub(crate) fn flush(&mut self, id: LinkId, token: Token) -> Result<Post> {
        let link = self.usable(id)?;
        if !link.transfers.iter().any(|transfer| transfer.operation == Operation::Write) {
            return Ok(Post::Done);
        }
        if link.transfers.len() == MAX_TRANSFERS {
            return self.busy_unless_ended(id);
        }
        let flush = Transfer::new(link.next_transfer, token, Operation::Flush);
        Ok(self.start(id, flush))
    }

    fn start(&mut self, id: LinkId, transfer: Transfer) -> Post {
        let link = self.link(id);
        link.next_transfer = link.next_transfer.wrapping_add(1);
        link.transfers.push_back(transfer);
        if !self.advance_transfers(id) {
            self.add_to_backlog(id);
        }
        Post::Pending
    }

    pub(super) fn on_pages_done(&mut self, id: LinkId, number: u32, status: u32) {
        let link = self.link(id);
        let failure = match status {
            abi::CR_SUCCESS => None,
            abi::CR_REM_ACCESS_ABORT_ERR => {
                Some(link.error(ErrorKind::Access, super::edges::REFUSED))
            }
            _ => link.cause().cloned(),
        };
        if let Some(transfer) = link.transfers.iter_mut().find(|one| one.number == number) {
            transfer.is_on_device = false;
            failure.into_iter().for_each(|cause| transfer.fail(cause));
        }
        if !self.advance_transfers(id) {
            self.add_to_backlog(id);
        }
    }

    /// Those that the device still works on end when it lets go.
    pub(super) fn fail_transfers(&mut self, id: LinkId, cause: &Error) {
        for transfer in &mut self.link(id).transfers {
            transfer.is_asking = false;
            // The device may yet report a refusal, or a success that needs nothing more.
            if !transfer.is_on_device || !transfer.edges.is_empty() || transfer.notify.is_some() {
                transfer.fail(cause.clone());
            }
        }
        self.advance_transfers(id);
    }

    /// Takes each transfer as far as it can go. Returns false if one found no room to send.
    pub(super) fn advance_transfers(&mut self, id: LinkId) -> bool {
        let (mut index, mut had_room, mut is_writing) = (0, true, false);
        while let Some(transfer) = self.link(id).transfers.get(index) {
            let (operation, is_idle) = (transfer.operation, !transfer.is_asking);
            let has_ended = if !transfer.edges.is_empty() {
                had_room &= !is_idle || self.ask(id, index);
                false
            } else if !is_idle || transfer.is_on_device {
                false
            } else if let Some(value) = transfer.notify {
                // SAFETY: it has no body.
                let sent =
                    unsafe { self.send_frame(id, frame::NOTIFY, &value.to_le_bytes(), NO_BYTES) };
                had_room &= sent;
                sent
            } else {
                operation != Operation::Flush || !is_writing
            };
            match has_ended.then(|| self.link(id).transfers.remove(index)).flatten() {
                Some(Transfer { token, result, .. }) => {
                    self.ready.push_back(Ready::Completed { token, result });
                }
                None => {
                    is_writing |= operation == Operation::Write;
                    index += 1;
                }
            }
        }
        had_room
    }
}
