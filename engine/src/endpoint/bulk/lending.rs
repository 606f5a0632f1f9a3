//! Lends a buffer to one peer, which then reads or writes it piece by piece.
//!
//! Where the fabric can do both by itself, the peer gets a key, and this end need not run at all.
//! Otherwise the buffer is served as a window is, by messages.

use std::ops::Range;
use std::ptr::slice_from_raw_parts_mut;

use bytemuck::{Pod, Zeroable};
use weftlink_transport::{Access, Capabilities, Memory, MemoryKind};

use super::Grant;
use crate::endpoint::peer::{Path, State};
use crate::endpoint::pinning::Pin;
use crate::endpoint::rma::{Backing, Exposed};
use crate::endpoint::{Endpoint, PeerId};

/// What the borrower is told. A grant follows, if there is a direct part.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Terms {
    pub(super) id: u64,
    pub(super) len: usize,
    pub(super) is_for_writing: u64,
    /// The start and the end of what the grant covers.
    pub(super) direct: [usize; 2],
}

#[derive(Default)]
pub(in crate::endpoint) struct Lendings {
    /// Only the borrower may use an id, so it need not be hard to guess.
    last_id: u64,
    /// How many need this end to poll.
    pub(in crate::endpoint) served: usize,
}

pub(in crate::endpoint) struct Lending {
    pub(in crate::endpoint) borrower: PeerId,
    pub(in crate::endpoint) is_for_writing: bool,
    is_served: bool,
    pin: Option<(usize, Pin)>,
    /// The part that the borrower writes through a mapping.
    mapped: Range<usize>,
}

/// A buffer that has been [lent](Endpoint::lend).
#[must_use = "the borrower can use the buffer until it has been reclaimed"]
pub struct Lent {
    id: u64,
    terms: Vec<u8>,
    is_served: bool,
}

impl Lent {
    /// The longest that its terms can be.
    pub const MAX_TERMS_BYTES: usize = 512;

    /// What the peer [borrows](Endpoint::borrow) it with.
    pub fn terms(&self) -> &[u8] {
        &self.terms
    }

    /// Whether the borrower gets nowhere unless this endpoint makes progress.
    pub fn is_served(&self) -> bool {
        self.is_served
    }
}

impl Endpoint {
    /// Lets a peer read some host memory, or else write it.
    ///
    /// # Safety
    /// It stays valid, and otherwise unused, until it has been [reclaimed](Self::reclaim).
    pub unsafe fn lend(&mut self, to: PeerId, bytes: *mut [u8], is_for_writing: bool) -> Lent {
        self.core.lendings.last_id += 1;
        let (id, start, len) = (self.core.lendings.last_id, bytes.cast::<u8>(), bytes.len());
        let mut lending =
            Lending { borrower: to, is_for_writing, is_served: len > 0, pin: None, mapped: 0..0 };
        let mut terms = Terms { id, len, is_for_writing: is_for_writing.into(), direct: [0; 2] };
        let (mut regions, mut grant) = (Vec::new(), None);

        let (kind, peer) = (weftlink_memory::kind_of(start, len), self.core.peers.get(to));
        let path = peer.filter(|peer| peer.state == State::Ready).and_then(|peer| peer.main_path());
        let suits =
            |path: &Path| self.lanes[path.lane].can_expose(&kind, Access::READ | Access::WRITE);
        if let Some(path) = path.filter(|path| len > 0 && suits(path)) {
            let lane = &mut self.lanes[path.lane];
            let mut part = 0..len;
            // A write through a mapping cannot be revoked, only its pages be taken away. The bytes
            // that share a page with others come as messages, which wait for this end's next poll.
            if is_for_writing
                && lane.has(Capabilities::MAP)
                && matches!(kind, MemoryKind::Shared { .. })
            {
                part = weftlink_memory::part_in_own_pages(bytes);
                lending.mapped = part.clone();
            }
            let (address, len) = (start.wrapping_add(part.start), part.len());
            if lane.has(Capabilities::NEST) && lane.attributes.needs_local_region {
                // SAFETY: the caller's promise, and `reclaim` unpins it.
                lending.pin = unsafe { lane.pin(address, len) }.map(|pin| (path.lane, pin));
            }
            let memory = Memory { address, len, kind: weftlink_memory::kind_of(address, len) };
            let within = lending.pin.as_ref().map(|(_, pin)| pin.region());
            let access = if is_for_writing { Access::WRITE } else { Access::READ };
            // SAFETY: the caller's promise, and `reclaim` deregisters it.
            let exposed =
                (len > 0).then(|| unsafe { lane.expose(&memory, within, access, path.link) });
            lending.is_served =
                exposed.as_ref().is_some_and(|it| it.is_none() || lane.attributes.target_must_poll);
            if let Some((region, key)) = exposed.flatten() {
                regions.push((path.lane, region));
                terms.direct = [part.start, part.end];
                grant = Some(Grant { link: path.name, offset: 0, key }.to_bytes());
            }
        }

        let is_served = lending.is_served;
        self.core.lendings.served += usize::from(is_served);
        let backing = Backing::Loan(lending);
        self.core.windows.insert(id, Exposed { start, len, backing, regions });
        Lent {
            id,
            terms: [bytemuck::bytes_of(&terms), &grant.unwrap_or_default()].concat(),
            is_served,
        }
    }

    /// Ends all of a peer's use of a buffer. Unless it `was_returned`, that costs the peer's link,
    /// and a buffer that the peer had mapped for writing can never be mapped again.
    pub fn reclaim(&mut self, lent: Lent, was_returned: bool) {
        let Some(Exposed { start, backing: Backing::Loan(lending), regions, .. }) =
            self.core.windows.remove(&lent.id)
        else {
            return;
        };
        let Lending { borrower, is_served, pin, mapped, .. } = lending;
        if !was_returned && let Some(peer) = self.core.peers.get(borrower) {
            let error = peer.lost("its link was closed to take back a buffer that it was using");
            self.lose_peer(borrower, error, false);
        }
        if !was_returned && !regions.is_empty() {
            let mapped = slice_from_raw_parts_mut(start.wrapping_add(mapped.start), mapped.len());
            // SAFETY: the pages are the buffer's own, and its lender is not using it yet.
            unsafe { weftlink_memory::make_private(mapped) };
        }
        regions.into_iter().for_each(|(lane, it)| self.lanes[lane].transport.deregister(it));
        pin.into_iter().for_each(|(lane, pin)| self.lanes[lane].unpin(Some(pin)));
        self.core.lendings.served -= usize::from(is_served);
        self.stir();
    }
}

const _: () = assert!(
    size_of::<Terms>() + 16 + size_of::<weftlink_transport::Key>() <= Lent::MAX_TERMS_BYTES
);
