//! A range of memory that is registered once on each lane that needs it, and serves many ops.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::os::fd::AsFd;

use weftlink_memory::device::{DmaBuf, Gpu, Way};
use weftlink_transport::{
    Access, Error, ErrorKind, Key, Memory, MemoryKind, RegionId, Result, unwind,
};

use crate::endpoint::PeerId;
use crate::endpoint::lane::Lane;
use crate::endpoint::peer::Path;

pub(in crate::endpoint) struct Home {
    pub(super) memory: *mut [u8],
    pub(super) gpu: Option<Gpu>,
    tenure: Cell<Tenure>,
    dma_buf: OnceCell<Result<DmaBuf>>,
    /// By lane. `None` is a lane that has refused.
    lanes: RefCell<HashMap<usize, Option<OnLane>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tenure {
    /// A runtime's allocation. Each key covers one part, and ends with it.
    Cached,
    /// Its owner has registered it, and one key covers all of it.
    Promised,
    /// It is staged on every lane.
    Unfit,
}

struct OnLane {
    /// It gives peers no access.
    region: RegionId,
    is_dma_buf: bool,
    standing: Option<Standing>,
}

/// All of a home, as peers may write it.
struct Standing {
    region: RegionId,
    /// By peer, and by the name of its link.
    keys: HashMap<(PeerId, u64), Key>,
    /// The parts that have been asked for with those.
    parts: usize,
}

impl Home {
    pub(super) fn new(
        (memory, gpu): (*mut [u8], Option<Gpu>),
        tenure: Tenure,
        dma_buf: Option<DmaBuf>,
    ) -> Self {
        let dma_buf = dma_buf.map_or_else(OnceCell::new, |given| Ok(given).into());
        Self { memory, gpu, tenure: tenure.into(), dma_buf, lanes: RefCell::default() }
    }

    pub(in crate::endpoint) fn is_promised(&self) -> bool {
        self.tenure.get() == Tenure::Promised
    }

    /// Where an address lies in it.
    pub(in crate::endpoint) fn offset_of(&self, address: *mut u8) -> usize {
        address.addr() - self.memory.addr()
    }

    /// Its region on a lane, if it can have one and that is of any use.
    pub(in crate::endpoint) fn region(
        &self,
        (index, lane): (usize, &mut Lane),
    ) -> Option<RegionId> {
        let mut lanes = self.lanes.borrow_mut();
        let known = lanes.entry(index).or_insert_with(|| {
            let is_wanted = match self.gpu {
                _ if self.tenure.get() == Tenure::Unfit => false,
                Some(gpu) => lane.could_reach(gpu, self.is_promised()),
                None => {
                    lane.attributes.needs_local_region
                        && lane.can_expose(&MemoryKind::Host, Access::WRITE)
                }
            };
            is_wanted.then(|| self.register(lane)).flatten()
        });
        known.as_ref().map(|known| known.region)
    }

    /// Tries a dma-buf, and then the pointer.
    fn register(&self, lane: &mut Lane) -> Option<OnLane> {
        let mut attempt = |is_dma_buf| {
            let memory = self.describe(self.memory, is_dma_buf)?;
            if !lane.can_expose(&memory.kind, Access::WRITE) {
                return Err(Error::new(ErrorKind::Unsupported, "the backend does not offer it"));
            }
            // SAFETY: with no access, only posts and nested regions touch the memory.
            let region = unsafe { lane.transport.register(&memory, Access::empty()) }?;
            Ok(OnLane { region, is_dma_buf, standing: None })
        };
        let Some(gpu) = self.gpu else { return attempt(false).ok() };
        let found = attempt(true).or_else(|first| attempt(false).map_err(|second| (first, second)));
        let (len, device) = (self.memory.len(), &lane.reach.device);
        unwind::contain(|| match &found {
            Ok(OnLane { is_dma_buf, .. }) => {
                let way = if *is_dma_buf { Way::DmaBuf } else { Way::PeerMemory };
                log::debug!("{len} bytes of {gpu:?} go to {device} {way}");
            }
            Err((dma_buf, peer_memory)) => log::info!(
                "{len} bytes of {gpu:?} go to {device} {}. As a dma-buf: {dma_buf}. \
                 As peer memory: {peer_memory}",
                Way::Staged
            ),
        });
        found.ok()
    }

    fn describe(&self, bytes: *mut [u8], is_dma_buf: bool) -> Result<Memory<'_>> {
        let kind = match self.gpu {
            None => MemoryKind::Host,
            Some(gpu) if is_dma_buf => {
                let export = || gpu.export(self.memory.addr(), self.memory.len());
                let whole = self.dma_buf.get_or_init(export).as_ref().map_err(Error::clone)?;
                let offset = whole.offset + self.offset_of(bytes.cast()) as u64;
                MemoryKind::DmaBuf { file: whole.file.as_fd(), offset }
            }
            Some(gpu) => gpu.memory_kind(),
        };
        Ok(Memory { address: bytes.cast(), len: bytes.len(), kind })
    }

    /// Lets a peer write some of its bytes, with a region and a key of their own.
    ///
    /// # Safety
    /// The bytes stay valid until that region has been deregistered.
    pub(in crate::endpoint) unsafe fn expose(
        &self,
        (lane, path): (&mut Lane, Path),
        bytes: *mut [u8],
    ) -> Option<(RegionId, Key)> {
        let within = self.region((path.lane, lane))?;
        let is_dma_buf = self.lanes.borrow()[&path.lane].as_ref()?.is_dma_buf;
        let memory = self.describe(bytes, is_dma_buf).ok()?;
        // SAFETY: the caller's promise.
        unsafe { lane.expose(&memory, Some(within), Access::WRITE, path.link) }
    }

    /// The key with which a peer writes to a promised home, for one more part.
    pub(in crate::endpoint) fn lend_key(
        &self,
        (lane, path): (&mut Lane, Path),
        peer: PeerId,
    ) -> Option<Key> {
        self.region((path.lane, lane))?;
        let mut lanes = self.lanes.borrow_mut();
        let OnLane { region, is_dma_buf, standing } = lanes.get_mut(&path.lane)?.as_mut()?;
        if standing.is_none() {
            let memory = self.describe(self.memory, *is_dma_buf).ok()?;
            // SAFETY: its owner keeps it valid until `end`, which revokes the region.
            let region = unsafe { lane.transport.register_within(*region, &memory, Access::WRITE) };
            *standing = Some(Standing { region: region.ok()?, keys: HashMap::new(), parts: 0 });
        }
        let Standing { region, keys, parts } = standing.as_mut()?;
        let key = match keys.get(&(peer, path.name)) {
            Some(key) => key.clone(),
            None => lane.transport.export(*region, path.link).ok()?,
        };
        keys.insert((peer, path.name), key.clone());
        *parts += 1;
        Some(key)
    }

    /// A part no longer needs its key.
    pub(in crate::endpoint) fn return_key(&self, lane: usize) {
        if let Some(Some(OnLane { standing: Some(standing), .. })) =
            self.lanes.borrow_mut().get_mut(&lane)
        {
            standing.parts -= 1;
        }
    }

    /// Revokes its keys on a lane, unless some part needs them. Returns whether none is left.
    pub(in crate::endpoint) fn revoke_keys(&self, (index, lane): (usize, &mut Lane)) -> bool {
        let mut lanes = self.lanes.borrow_mut();
        let Some(Some(OnLane { standing, .. })) = lanes.get_mut(&index) else { return true };
        if let Some(unused) = standing.take_if(|standing| standing.parts == 0) {
            lane.transport.deregister(unused.region);
        }
        standing.is_none()
    }

    /// Ends its owner's promise, and every peer's access.
    pub(super) fn end(&self, lanes: &mut [Lane]) {
        self.tenure.set(Tenure::Unfit);
        for (&lane, known) in &mut *self.lanes.borrow_mut() {
            if let Some(standing) = known.as_mut().and_then(|known| known.standing.take()) {
                lanes[lane].transport.deregister(standing.region);
            }
        }
    }

    /// Frees its regions, which no op uses any more.
    pub(super) fn release(&self, lanes: &mut [Lane]) {
        for (lane, known) in self.lanes.take() {
            known.into_iter().for_each(|known| lanes[lane].transport.deregister(known.region));
        }
    }
}
