//! Exposing an op's buffer to a fabric, and taking it back.

use std::ops::Range;
use std::rc::Rc;

use smallvec::SmallVec;
use weftlink_transport::{Access, Capabilities, Local, Memory, MemoryKind, RegionId};

use super::Grant;
use crate::Result;
use crate::endpoint::lane::Lane;
use crate::endpoint::op::{Extra, Op};
use crate::endpoint::peer::Path;
use crate::endpoint::pinning::Pin;
use crate::endpoint::placement::Home;
use crate::endpoint::{Endpoint, PeerId};

/// The pins of an op's whole buffer, by lane. `None` is one that could not be had.
#[derive(Default)]
pub(in crate::endpoint) struct WholePins(SmallVec<[(usize, Option<Pin>); 1]>);

/// Part of a buffer that a peer may read or write.
pub(in crate::endpoint) enum Exposure {
    Own {
        lane: usize,
        region: RegionId,
        pin: Option<Pin>,
    },
    /// Through a mapping, which no revocation ends.
    Mapped {
        lane: usize,
        region: RegionId,
        pages: *mut [u8],
    },
    /// With a key to all of a promised home, which other ops share.
    Shared {
        lane: usize,
        home: Rc<Home>,
    },
}

impl Exposure {
    pub(super) fn revoke(self, lanes: &mut [Lane]) {
        match self {
            Self::Own { lane, region, pin } => {
                lanes[lane].transport.deregister(region);
                lanes[lane].unpin(pin);
            }
            Self::Mapped { lane, region, .. } => lanes[lane].transport.deregister(region),
            Self::Shared { lane, home } => home.return_key(lane),
        }
    }
}

impl Op {
    /// A region that holds this range of the buffer. It covers all of the buffer where that fits,
    /// and otherwise the caller gets a pin of its own.
    ///
    /// # Safety
    /// The op has not ended, and the range lies within its buffer.
    unsafe fn pin(
        &mut self,
        (index, lane): (usize, &mut Lane),
        range: &Range<usize>,
    ) -> Option<(RegionId, Option<Pin>)> {
        if let Some(region) = self.home().and_then(|home| home.region((index, lane))) {
            return Some((region, None));
        } else if self.gpu().is_some() {
            return None;
        }
        let (buffer, len) = (self.buffer, self.len);
        let whole = &mut self.extra().pins.0;
        if len <= lane.pins.largest_piece() && whole.iter().all(|(lane, _)| *lane != index) {
            // SAFETY: every use of the region ends before the buffer goes back to its owner.
            whole.push((index, unsafe { lane.pin(buffer, len) }));
        }
        if let Some((_, Some(pin))) = whole.iter().find(|(lane, _)| *lane == index) {
            return Some((pin.region(), None));
        }
        // SAFETY: as above.
        let pin = unsafe { lane.pin(buffer.add(range.start), range.len()) }?;
        Some((pin.region(), Some(pin)))
    }

    /// Describes a range of the buffer as the local side of a read or a write.
    ///
    /// # Safety
    /// As for [`pin`](Self::pin).
    pub(super) unsafe fn local(
        &mut self,
        lanes: &mut [Lane],
        lane: usize,
        range: &Range<usize>,
    ) -> Option<(Local, Option<Pin>)> {
        let address = self.buffer.wrapping_add(range.start);
        let local = Local { address, len: range.len(), region: None };
        if !lanes[lane].attributes.needs_local_region && self.gpu().is_none() {
            return Some((local, None));
        }
        // SAFETY: the caller's promise.
        let (region, pin) = unsafe { self.pin((lane, &mut lanes[lane]), range) }?;
        Some((Local { region: Some(region), ..local }, pin))
    }

    /// Lets the peer use a range of the buffer through one link.
    ///
    /// # Safety
    /// As for [`pin`](Self::pin). The exposure is revoked before the buffer goes back to its owner.
    pub(in crate::endpoint) unsafe fn expose(
        &mut self,
        (lanes, path): (&mut [Lane], Path),
        (range, kind): (&Range<usize>, MemoryKind<'_>),
        access: Access,
    ) -> Option<(Exposure, Grant)> {
        let lane = &mut lanes[path.lane];
        let bytes =
            std::ptr::slice_from_raw_parts_mut(self.buffer.wrapping_add(range.start), range.len());
        if let Some(home) = self.home().filter(|_| access == Access::WRITE).cloned()
            && home.region((path.lane, lane)).is_some()
        {
            self.expect_remote_writes();
            let (exposure, offset, key) = if home.is_promised() {
                let (offset, key) =
                    (home.offset_of(bytes.cast()), home.lend_key((lane, path), self.peer)?);
                (Exposure::Shared { lane: path.lane, home }, offset, key)
            } else {
                // SAFETY: the caller's promise.
                let (region, key) = unsafe { home.expose((lane, path), bytes) }?;
                (Exposure::Own { lane: path.lane, region, pin: None }, 0, key)
            };
            return Some((exposure, Grant { link: path.name, offset, key }));
        } else if self.gpu().is_some() {
            return None;
        }
        let (mut within, mut pin) = (None, None);
        if lane.has(Capabilities::NEST) && lane.can_expose(&kind, access) {
            // SAFETY: the caller's promise.
            let pinned = unsafe { self.pin((path.lane, lane), range) }?;
            (within, pin) = (Some(pinned.0), pinned.1);
        }
        let memory = Memory { address: bytes.cast(), len: bytes.len(), kind };
        // SAFETY: the caller's promise.
        let Some((region, key)) = (unsafe { lane.expose(&memory, within, access, path.link) })
        else {
            lane.unpin(pin);
            return None;
        };
        Some((
            Exposure::Own { lane: path.lane, region, pin },
            Grant { link: path.name, offset: 0, key },
        ))
    }
}

impl Endpoint {
    /// Ends the peer's access to an op's buffer.
    pub(in crate::endpoint) fn revoke(&mut self, peer: PeerId, extra: &mut Extra) {
        if let Some((exposure, _)) = extra.offered.take() {
            exposure.revoke(&mut self.lanes);
        }
        let mut still_open = Vec::new();
        for part in extra.asking.parts.drain(..) {
            if let Some(peer) = self.core.peers.get_mut(peer) {
                peer.invitations.remove(&part.id);
                if let Exposure::Shared { lane, home } = &part.exposure
                    && !part.is_whole()
                    && peer.path_named(part.link).is_some()
                {
                    still_open.push((*lane, home.clone()));
                }
            }
            part.revoke(&mut self.lanes);
        }
        if !still_open.iter().all(|(lane, home)| home.revoke_keys((*lane, &mut self.lanes[*lane])))
        {
            let cause = "its link was closed to end a transfer into registered memory";
            self.lose_peer(peer, self.core.peers[peer].lost(cause), true);
        }
    }

    /// Gives back what a complete op had of the transports.
    pub(in crate::endpoint) fn clean_up(
        &mut self,
        peer: PeerId,
        mut extra: Box<Extra>,
    ) -> Result<()> {
        self.core.trace_end(peer, &extra);
        self.revoke(peer, &mut extra);
        if let Some(reading) = extra.reading {
            reading.loan.give_back(&mut self.lanes);
        }
        for loan in extra.supplying.writes.drain().filter_map(|write| write.loan) {
            loan.give_back(&mut self.lanes);
        }
        if let Some(direct) = extra.direct {
            direct.unpin(&mut self.lanes);
        }
        for (lane, pin) in extra.pins.0 {
            self.lanes[lane].unpin(pin);
        }
        if extra.placement.home.take().is_some() {
            self.core.ops.registrations.release_retired(&mut self.lanes);
        }
        extra.error.map_or(Ok(()), Err)
    }
}

/// Both sides of a read or a write.
pub(super) struct Loan {
    pub(super) path: Path,
    pub(super) local: Local,
    pin: Option<Pin>,
    pub(super) remote: weftlink_transport::RemoteId,
    pub(super) mapped: Option<std::ptr::NonNull<u8>>,
    /// Where the bytes start in the remote region.
    pub(super) offset: usize,
}

impl Loan {
    /// Imports a peer's key to as many bytes as a range of an op's buffer has.
    ///
    /// # Safety
    /// As for [`Op::pin`].
    pub(super) unsafe fn new(
        (lanes, path): (&mut [Lane], Path),
        (op, range): (&mut Op, &Range<usize>),
        &Grant { offset, ref key, .. }: &Grant,
        access: Access,
    ) -> Option<Self> {
        let lane = Some(&mut lanes[path.lane]).filter(|lane| lane.can_take_buffers_back())?;
        let remote = lane.transport.import(path.link, key).ok()?;
        let is_enough = remote.access.contains(access)
            && remote.len.checked_sub(offset).is_some_and(|room| room >= range.len());
        // SAFETY: the caller's promise.
        let local = is_enough.then(|| unsafe { op.local(lanes, path.lane, range) });
        let Some((local, pin)) = local.flatten() else {
            lanes[path.lane].transport.release(remote.id);
            return None;
        };
        Some(Self { path, local, pin, remote: remote.id, mapped: remote.mapped, offset })
    }

    pub(super) fn give_back(self, lanes: &mut [Lane]) {
        lanes[self.path.lane].transport.release(self.remote);
        lanes[self.path.lane].unpin(self.pin);
    }
}
