//! Our registered regions, their exports, and the peers' regions that we have imported.
//!
//! URMA grants access by the page, so a peer's device is given only the pages that lie wholly in a
//! region. For the *edges* before and after them, the peer asks, and our CPU checks and answers.
//!
//! A segment belongs to no jetty. So each export has one of its own, with its own token, and
//! ending a link takes away that peer's access and no other's.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use rustix::param::page_size;
use slotmap::{DefaultKey, Key as _, KeyData, SlotMap};
use weftlink_transport::{
    Access, Error, ErrorKind, LinkId, Local, Memory, RegionId, RemoteId, Result,
};

use crate::urma::{Context, Eid, Segment, abi};
use crate::wire::{Ask, RegionKey, Tag, VERSION};

struct Region {
    addresses: Range<usize>,
    access: Access,
    /// For our own posts. It covers the edges too, and no peer can use it.
    local: Option<Segment>,
    exports: Vec<DefaultKey>,
}

struct Export {
    region: DefaultKey,
    link: LinkId,
    key: RegionKey,
    _pages: Option<Segment>,
}

pub(crate) struct Import {
    pub(crate) link: LinkId,
    pub(crate) key: RegionKey,
    pub(crate) pages: Option<Segment>,
}

#[derive(Default)]
pub(crate) struct Regions {
    own: SlotMap<DefaultKey, Region>,
    exports: SlotMap<DefaultKey, Export>,
    imports: SlotMap<DefaultKey, Import>,
}

fn slot(id: u64) -> DefaultKey {
    KeyData::from_ffi(id).into()
}

fn stale(what: &str) -> Error {
    Error::new(ErrorKind::Invalid, format_args!("{what} does not exist, or has been freed"))
}

impl Regions {
    pub(crate) fn register(
        &mut self,
        context: &Arc<Context>,
        memory: &Memory<'_>,
        access: Access,
    ) -> Result<RegionId> {
        let addresses = memory.address as usize..memory.address as usize + memory.len;
        let mut region = Region { addresses, access, local: None, exports: Vec::new() };
        if access.is_empty() {
            region.local_segment(context)?;
        }
        Ok(RegionId(self.own.insert(region).data().as_ffi()))
    }

    pub(crate) fn deregister(&mut self, region: RegionId) {
        for export in self.own.remove(slot(region.0)).into_iter().flat_map(|gone| gone.exports) {
            self.exports.remove(export);
        }
    }

    /// Makes a key for the peer of `link`, whose end has this tag.
    ///
    /// # Safety
    /// The region's memory is valid as [`register`](weftlink_transport::Transport::register) says.
    pub(crate) unsafe fn export(
        &mut self,
        context: &Arc<Context>,
        id: RegionId,
        (link, tag): (LinkId, Tag),
    ) -> Result<RegionKey> {
        let region = self.own.get_mut(slot(id.0)).ok_or_else(|| stale("the region"))?;
        let mut earlier = region.exports.iter().map(|&export| &self.exports[export]);
        if let Some(export) = earlier.find(|export| export.link == link) {
            return Ok(export.key);
        }
        let (Range { start, end }, access) = (region.addresses.clone(), region.access);
        let mut key =
            RegionKey { version: VERSION, access: access.bits(), tag, ..Zeroable::zeroed() };
        (key.address, key.len) = (start as u64, (end - start) as u64);
        let whole = start.next_multiple_of(page_size())..end - end % page_size();
        let mut pages = None;
        if !whole.is_empty() && !access.is_empty() {
            key.pages = [whole.start, whole.end].map(|address| (address - start) as u64);
            // SAFETY: the caller's promise, and these pages hold nothing but the region.
            let segment = pages.insert(unsafe { Segment::register(context, whole, access) }?);
            let abi::Seg { eid, uasid, va, attr, token_id, .. } = segment.descriptor();
            (key.eid, key.uasid, key.segment_address) = (Eid(eid), uasid, u64::from_ne_bytes(va));
            (key.attributes, key.token_id, key.token) = (attr, token_id, segment.token);
        }
        region.exports.push(self.exports.insert_with_key(|export| {
            key.export = export.data().as_ffi();
            Export { region: slot(id.0), link, key, _pages: pages }
        }));
        Ok(key)
    }

    /// Ends all access by the peer of a link.
    pub(crate) fn revoke(&mut self, link: LinkId) {
        self.exports.retain(|id, export| {
            if export.link == link {
                self.own[export.region].exports.retain(|&other| other != id);
            }
            export.link != link
        });
    }

    /// Lets go of a context whose links have all ended.
    pub(crate) fn forget_device(&mut self) {
        self.own.values_mut().for_each(|region| region.local = None);
        self.imports.values_mut().for_each(|import| import.pages = None);
    }

    /// The bytes that the peer of `link` asks for, if it may have them.
    pub(crate) fn asked(&self, link: LinkId, ask: &Ask, needed: Access) -> Option<*mut u8> {
        let export = self.exports.get(slot(ask.export)).filter(|export| export.link == link)?;
        let allowed = export.key.refusal(needed, ask.offset, ask.len.into()).is_none();
        allowed.then(|| (self.own[export.region].addresses.start + ask.offset as usize) as *mut u8)
    }

    pub(crate) fn import(
        &mut self,
        context: &Arc<Context>,
        link: LinkId,
        key: RegionKey,
    ) -> std::io::Result<RemoteId> {
        let remote = abi::Seg {
            eid: key.eid.0,
            uasid: key.uasid,
            va: key.segment_address.to_ne_bytes(),
            len: key.pages[1] - key.pages[0],
            attr: key.attributes,
            token_id: key.token_id,
        };
        let import = || Segment::import(context, remote, key.token, key.access());
        let pages = key.has_pages().then(import).transpose()?;
        Ok(RemoteId(self.imports.insert(Import { link, key, pages }).data().as_ffi()))
    }

    pub(crate) fn release(&mut self, remote: RemoteId) {
        self.imports.remove(slot(remote.0));
    }

    pub(crate) fn imported(&self, remote: RemoteId) -> Result<&Import> {
        self.imports.get(slot(remote.0)).ok_or_else(|| stale("the import"))
    }

    /// A part of a local buffer, as the device names it.
    pub(crate) fn local_part(
        &mut self,
        context: &Arc<Context>,
        local: &Local,
        part: Range<usize>,
    ) -> Result<abi::Sge> {
        let start = local.address as usize;
        let region = local.region.and_then(|id| self.own.get_mut(slot(id.0))).filter(|region| {
            region.addresses.start <= start
                && start.saturating_add(local.len) <= region.addresses.end
        });
        let outside = "a local buffer must lie in a registered region";
        let region = region.ok_or_else(|| Error::new(ErrorKind::Invalid, outside))?;
        Ok(region.local_segment(context)?.part((start + part.start) as u64, part.len()))
    }
}

impl Region {
    fn local_segment(&mut self, context: &Arc<Context>) -> Result<&Segment> {
        let segment = match self.local.take() {
            Some(segment) => segment,
            // SAFETY: peers get no access.
            None => unsafe { Segment::register(context, self.addresses.clone(), Access::empty()) }?,
        };
        Ok(self.local.insert(segment))
    }
}

impl RegionKey {
    pub(crate) fn access(&self) -> Access {
        Access::from_bits_truncate(self.access)
    }

    pub(crate) fn has_pages(&self) -> bool {
        self.pages[0] < self.pages[1]
    }

    /// Whether its pages lie in its region, and split no aligned word.
    pub(crate) fn is_consistent(&self) -> bool {
        let splits_a_word = |&offset: &u64| !self.address.wrapping_add(offset).is_multiple_of(8);
        self.pages[0] <= self.pages[1]
            && self.pages[1] <= self.len
            && !(self.has_pages() && self.pages.iter().any(splits_a_word))
    }

    /// Why the region does not allow this access, if it does not.
    pub(crate) fn refusal(&self, needed: Access, offset: u64, len: u64) -> Option<String> {
        if !self.access().contains(needed) {
            Some(format!("it does not allow {needed:?}"))
        } else if offset.checked_add(len).is_none_or(|end| end > self.len) {
            Some(format!("{len} bytes at {offset} are out of the bounds of its {}", self.len))
        } else if needed == Access::ATOMIC
            && (len != 8 || !self.address.wrapping_add(offset).is_multiple_of(8))
        {
            Some(format!("there is no aligned word at {offset}"))
        } else {
            None
        }
    }
}
