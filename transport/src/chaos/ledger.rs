//! What the caller holds, as far as it has been told. Its methods panic at a broken rule.

use std::collections::HashMap;
use std::ops::Range;

use super::operation::Transfer;
use crate::{Access, Error, ErrorKind, LinkId, Local, Memory, RegionId, RemoteId, Result, Token};

struct Unfinished {
    callers_token: Token,
    link: LinkId,
    transfer: Option<Transfer>,
}

struct Region {
    range: Range<usize>,
    access: Access,
    /// The pinned region that it is a part of.
    within: Option<RegionId>,
}

impl Region {
    fn holds(&self, address: *mut u8, len: usize) -> bool {
        self.range.start <= address.addr() && address.addr() + len <= self.range.end
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    /// With the cause, once a link has been reported closed.
    links: HashMap<LinkId, Option<Error>>,
    regions: HashMap<RegionId, Region>,
    /// With the link, until that is disconnected.
    imports: HashMap<RemoteId, Option<LinkId>>,
    /// By a token of our own, since the caller's need not be unique.
    posts: HashMap<Token, Unfinished>,
    last_token: u64,
}

impl Ledger {
    pub(super) fn add_link(&mut self, link: LinkId) {
        self.links.insert(link, None);
    }

    pub(super) fn close_link(&mut self, link: LinkId, cause: &Error) {
        self.links.insert(link, Some(cause.clone()));
    }

    /// Fails if the link has been reported closed.
    pub(super) fn check_link(&self, link: LinkId) -> Result<()> {
        let closed = self.links.get(&link).unwrap_or_else(|| panic!("{link:?} is stale"));
        closed.as_ref().map_or(Ok(()), |cause| Err(Error::new(ErrorKind::Closed, cause)))
    }

    /// The posts of an `aborted` link use nothing any more, though they have yet to complete.
    pub(super) fn remove_link(&mut self, link: LinkId, aborted: bool) {
        assert!(self.links.remove(&link).is_some(), "{link:?} is stale");
        for import_link in self.imports.values_mut() {
            import_link.take_if(|import_link| *import_link == link);
        }
        for post in self.posts.values_mut().filter(|post| aborted && post.link == link) {
            post.transfer = None;
        }
    }

    pub(super) fn add_region(
        &mut self,
        region: RegionId,
        memory: &Memory<'_>,
        access: Access,
        within: Option<RegionId>,
    ) {
        let range = memory.address.addr()..memory.address.addr() + memory.len;
        self.regions.insert(region, Region { range, access, within });
    }

    fn region(&self, region: RegionId) -> &Region {
        self.regions.get(&region).unwrap_or_else(|| panic!("{region:?} is stale"))
    }

    pub(super) fn check_part(&self, pinned: RegionId, memory: &Memory<'_>) {
        let whole = self.region(pinned);
        assert!(whole.access.is_empty() && whole.within.is_none(), "{pinned:?} is not pinned");
        assert!(whole.holds(memory.address, memory.len), "a part lies outside {pinned:?}");
    }

    pub(super) fn has_region(&self, region: RegionId) -> bool {
        self.regions.contains_key(&region)
    }

    pub(super) fn remove_region(&mut self, region: RegionId) {
        assert!(self.regions.remove(&region).is_some(), "{region:?} is stale");
        let in_use = self.transfers().any(|transfer| transfer.local.region == Some(region));
        assert!(!in_use, "{region:?} was deregistered while a post uses it");
        let has_parts = self.regions.values().any(|other| other.within == Some(region));
        assert!(!has_parts, "{region:?} was deregistered before a part of it");
    }

    pub(super) fn check_local(&self, local: Local, needs_region: bool) {
        let Some(region) = local.region else {
            return assert!(!needs_region || local.len == 0, "a local buffer has no region");
        };
        let held = self.region(region);
        assert!(held.within.is_none(), "{region:?} is a part, and serves only to be exported");
        assert!(held.holds(local.address, local.len), "a local buffer lies outside {region:?}");
    }

    pub(super) fn add_import(&mut self, remote: RemoteId, link: LinkId) {
        self.imports.insert(remote, Some(link));
    }

    pub(super) fn link_of(&self, remote: RemoteId) -> Result<LinkId> {
        let link = self.imports.get(&remote).unwrap_or_else(|| panic!("{remote:?} is stale"));
        link.ok_or_else(|| Error::new(ErrorKind::Closed, "the import's link was disconnected"))
    }

    pub(super) fn remove_import(&mut self, remote: RemoteId) {
        assert!(self.imports.remove(&remote).is_some(), "{remote:?} is stale");
        let in_use = self.transfers().any(|transfer| transfer.remote == remote);
        assert!(!in_use, "{remote:?} was released while a post uses it");
    }

    /// Returns the token to give the wrapped transport.
    pub(super) fn begin_post(
        &mut self,
        callers_token: Token,
        link: LinkId,
        transfer: Option<Transfer>,
    ) -> Token {
        self.last_token += 1;
        self.posts.insert(Token(self.last_token), Unfinished { callers_token, link, transfer });
        Token(self.last_token)
    }

    /// Returns the caller's token.
    pub(super) fn end_post(&mut self, token: Token) -> Token {
        let post = self.posts.remove(&token);
        post.expect("the wrapped transport completed a post that was not pending").callers_token
    }

    fn transfers(&self) -> impl Iterator<Item = Transfer> {
        self.posts.values().filter_map(|post| post.transfer)
    }
}
