//! The steps of the one-sided cases.

use std::ops::Range;
use std::rc::Rc;

use super::buffer::{Buffer, Kind};
use super::endpoint::Endpoint;
use super::lockstep::{Checked, Stop};
use super::ring::{Links, Polling, Ring};
use crate::{Access, Atomic, ErrorKind, LinkId, Local, RegionId, Remote, Result, Token};

/// A region of this rank's target, and its origin's import of the next rank's.
#[derive(Clone)]
pub(super) struct Window {
    pub(super) links: Links,
    pub(super) memory: Rc<Buffer>,
    pub(super) region: RegionId,
    pub(super) remote: Remote,
    /// The origin's buffer, as long as the region.
    pub(super) local: Rc<Buffer>,
    local_region: Option<RegionId>,
}

/// A one-sided post. Its range is part of the window's local buffer, and its number is an offset
/// in the region.
#[derive(Clone, Debug)]
pub(super) enum Operation {
    Read(Range<usize>, usize),
    Write(Range<usize>, usize, Option<u32>),
    Atomic(Range<usize>, usize, Atomic),
    Flush,
}

impl Operation {
    /// An operation that needs `access`, on `len` bytes or on one word. A write notifies.
    pub(super) fn needing(access: Access, offset: usize, len: usize) -> Self {
        match access {
            Access::READ => Self::Read(0..len, offset),
            Access::WRITE => Self::Write(0..len, offset, Some(1)),
            _ => Self::Atomic(0..8, offset, Atomic::FetchAdd(1)),
        }
    }
}

impl Window {
    /// Returns the post's token, unless it was busy.
    pub(super) fn post(
        &self,
        origin: &mut Endpoint,
        operation: &Operation,
    ) -> Result<Option<Token>> {
        let local = |range: &Range<usize>| Local {
            address: self.local.at(range),
            len: range.len(),
            region: self.local_region,
        };
        let remote = self.remote.id;
        // SAFETY: the ring keeps the buffer until its transports are gone, and cases leave a range
        // alone until its post has ended or been aborted.
        origin.post(|transport, token| unsafe {
            match operation {
                Operation::Read(range, offset) => {
                    transport.read(local(range), remote, *offset, token)
                }
                Operation::Write(range, offset, notify) => {
                    transport.write(local(range), remote, *offset, *notify, token)
                }
                Operation::Atomic(range, offset, atomic) => {
                    transport.atomic(local(range), remote, *offset, *atomic, token)
                }
                Operation::Flush => transport.flush(self.links.out, token),
            }
        })
    }

    /// Posts from the front of `operations` until one is busy, and says whether none is left.
    pub(super) fn post_some(
        &self,
        origin: &mut Endpoint,
        operations: &mut &[Operation],
    ) -> Checked<bool> {
        while let Some((operation, rest)) = operations.split_first()
            && self.post(origin, operation)?.is_some()
        {
            *operations = rest;
        }
        Ok(operations.is_empty())
    }
}

impl Ring<'_> {
    /// The operations offered on this kind of memory, which must include one of `wanted`.
    pub(super) fn offered(&self, kind: Kind, wanted: Access) -> Checked<Access> {
        let offered = self.target.transport.remote_access(&Buffer::zeroed(kind, 1)?.memory().kind);
        if !offered.intersects(wanted) {
            let names: Vec<_> = wanted.iter_names().map(|(name, _)| name.to_lowercase()).collect();
            return Err(Stop::NotOffered(names.join(" or ")));
        }
        Ok(offered)
    }

    pub(super) fn register(&mut self, memory: &Buffer, access: Access) -> Result<RegionId> {
        if self.nests {
            let pinned = self.pin(memory)?;
            return self.register_within(pinned, memory, access);
        }
        // SAFETY: the ring keeps its buffers until its transports are gone.
        unsafe { self.target.transport.register(&memory.memory(), access) }
    }

    pub(super) fn pin(&mut self, memory: &Buffer) -> Result<RegionId> {
        // SAFETY: as in `register`.
        unsafe { self.target.transport.register(&memory.surroundings(), Access::empty()) }
    }

    pub(super) fn register_within(
        &mut self,
        pinned: RegionId,
        memory: &Buffer,
        access: Access,
    ) -> Result<RegionId> {
        // SAFETY: as in `register`.
        unsafe { self.target.transport.register_within(pinned, &memory.memory(), access) }
    }

    /// Opens a window of zeros over new links.
    pub(super) fn window(&mut self, kind: Kind, access: Access, len: usize) -> Checked<Window> {
        self.offered(kind, access)?;
        let links = self.link()?;
        let memory = self.allocate(kind, len)?;
        let region = self.register(&memory, access)?;
        self.window_onto(links, memory, region, access)
    }

    /// Opens a window onto a region that is registered for `access`.
    pub(super) fn window_onto(
        &mut self,
        links: Links,
        memory: Rc<Buffer>,
        region: RegionId,
        access: Access,
    ) -> Checked<Window> {
        let key = self.target.transport.export(region, links.into)?;
        let key = self.ranks.exchange(&key)?.swap_remove(links.next);
        let remote = self.import(links.out, &key)?;
        ensure!(remote.len == memory.len, "{} bytes were imported as {}", memory.len, remote.len);
        ensure!(remote.access.contains(access), "{access:?} was imported as {:?}", remote.access);
        // No rank may revoke its key before the import.
        self.barrier()?;
        let local = self.allocate(Kind::Host, memory.len)?;
        // SAFETY: the ring keeps its buffers until its transports are gone.
        let local_region = self
            .attributes()
            .needs_local_region
            .then(|| unsafe { self.origin.transport.register(&local.memory(), Access::empty()) });
        Ok(Window { links, memory, region, remote, local, local_region: local_region.transpose()? })
    }

    fn import(&mut self, link: LinkId, key: &[u8]) -> Checked<Remote> {
        self.origin.transport.import(link, key).map_err(|error| match error.kind() {
            ErrorKind::Unsupported => Stop::NotOffered(error.to_string()),
            _ => error.into(),
        })
    }

    /// Posts all the operations without waiting in between, and waits until they have succeeded.
    pub(super) fn perform(&mut self, window: &Window, mut operations: &[Operation]) -> Checked {
        self.until(Polling::Both, "one-sided posts to end", |ring| {
            Ok(window.post_some(&mut ring.origin, &mut operations)? && ring.origin.pending == 0)
        })?;
        self.origin.check_posts()
    }

    /// Does one operation, with a flush if it is a write, and returns the first error.
    pub(super) fn attempt(
        &mut self,
        window: &Window,
        operation: &Operation,
    ) -> Checked<Result<()>> {
        let mut steps = vec![operation];
        if matches!(operation, Operation::Write(..)) {
            steps.insert(0, &Operation::Flush);
        }
        let (mut posted, mut result) = (None, Ok(()));
        self.until(Polling::Both, "a one-sided post to end", |ring| {
            if let Some(token) = posted {
                let Some(ended) = ring.origin.result(token) else { return Ok(false) };
                (posted, result) = (None, ended);
                steps.pop();
            } else if let Some(step) = steps.last() {
                result = window.post(&mut ring.origin, step).map(|token| posted = token);
            }
            Ok(result.is_err() || steps.is_empty())
        })?;
        Ok(result)
    }
}
