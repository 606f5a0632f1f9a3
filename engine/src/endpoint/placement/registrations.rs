//! An endpoint's homes: those that owners have registered, and a cache of runtimes' allocations.

use std::os::fd::BorrowedFd;
use std::ptr::{slice_from_raw_parts_mut, without_provenance_mut};
use std::rc::Rc;

use slotmap::{Key as _, KeyData, SlotMap};
use weftlink_memory::device::{DeviceAllocation, DmaBuf, Gpu};
use weftlink_transport::ErrorKind;

use super::home::{Home, Tenure};
use super::{Place, RawBuffer};
use crate::endpoint::lane::Lane;
use crate::endpoint::op::OpId;
use crate::endpoint::{Endpoint, Ticket};
use crate::{Error, Result};

/// Each may hold a descriptor.
const MAX_CACHED: usize = 128;

slotmap::new_key_type! {
    /// Memory that has been [registered](Endpoint::register) with an endpoint.
    pub struct Registration;
}

impl Registration {
    /// It as a number, which is not 0.
    pub fn to_bits(self) -> u64 {
        self.data().as_ffi()
    }

    /// The reverse of [`to_bits`](Self::to_bits).
    pub fn from_bits(bits: u64) -> Self {
        KeyData::from_ffi(bits).into()
    }
}

/// What the owner of some memory says that it is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Claim<'a> {
    /// Host memory.
    Host,
    /// Memory of a CUDA or a ROCm device.
    Device,
    /// The same, which the owner has exported.
    DmaBuf {
        /// The dma-buf. It may be closed afterwards.
        file: BorrowedFd<'a>,
        /// Where the memory starts in it.
        offset: u64,
    },
}

#[derive(Default)]
pub(in crate::endpoint) struct Registrations {
    promised: SlotMap<Registration, Rc<Home>>,
    /// By the index of an op: the last one there that named a registration. Keeping that outside
    /// the op lets a short message take the usual path.
    uses: Vec<Option<(OpId, Registration)>>,
    /// The most recently used comes last.
    cached: Vec<(DeviceAllocation, Rc<Home>)>,
    /// Their regions are freed once their last op has gone.
    retired: Vec<Rc<Home>>,
    pub(in crate::endpoint) is_cache_off: bool,
}

impl Registrations {
    #[inline]
    pub(super) fn holding(&self, id: Registration, bytes: *mut [u8]) -> Result<&Rc<Home>> {
        let holds = |home: &&Rc<Home>| {
            let room = home.memory.len().checked_sub(bytes.addr().wrapping_sub(home.memory.addr()));
            room.is_some_and(|room| bytes.len() <= room)
        };
        self.promised.get(id).filter(holds).ok_or_else(|| self.misuse(id, bytes))
    }

    #[cold]
    fn misuse(&self, id: Registration, bytes: *mut [u8]) -> Error {
        let Some(home) = self.promised.get(id) else {
            let message = "the buffer's registration has been ended, or is another endpoint's";
            return weftlink_transport::Error::new(ErrorKind::Invalid, message).into();
        };
        let describe = |range: *mut [u8]| format!("{} bytes at {:#x}", range.len(), range.addr());
        let (buffer, whole) = (describe(bytes), describe(home.memory));
        Error::Length(format!("a buffer of {buffer} lies outside its registration of {whole}"))
    }

    #[inline]
    pub(super) fn note_use(&mut self, op: OpId, buffer: RawBuffer) {
        if let Place::Within(id) = buffer.place {
            if self.uses.len() <= op.index() {
                self.uses.resize(op.index() + 1, None);
            }
            self.uses[op.index()] = Some((op, id));
        }
    }

    pub(super) fn home_of(&self, op: OpId) -> Option<Rc<Home>> {
        let (_, id) = self.uses.get(op.index())?.filter(|(user, _)| *user == op)?;
        self.promised.get(id).cloned()
    }

    /// The home of an allocation that the runtime has just described.
    pub(super) fn cached(
        &mut self,
        gpu: Gpu,
        allocation: DeviceAllocation,
        lanes: &mut [Lane],
    ) -> Option<Rc<Home>> {
        allocation.id.filter(|_| !allocation.migrates)?;
        if let Some(index) = self.cached.iter().rposition(|(known, _)| *known == allocation) {
            self.cached[index..].rotate_left(1);
            return self.cached.last().map(|(_, home)| home.clone());
        }
        // What has been freed may be filling the BAR.
        self.maintain(lanes);
        if self.cached.len() == MAX_CACHED {
            self.retired.push(self.cached.remove(0).1);
        }
        let memory = without_provenance_mut(allocation.address);
        let memory = slice_from_raw_parts_mut(memory, allocation.len);
        let home = Rc::new(Home::new((memory, Some(gpu)), Tenure::Cached, None));
        if self.is_cache_off {
            self.retired.push(home.clone());
        } else {
            self.cached.push((allocation, home.clone()));
        }
        Some(home)
    }

    /// Lets go of the allocations that have been freed, whose memory a registration may be holding.
    pub(in crate::endpoint) fn maintain(&mut self, lanes: &mut [Lane]) {
        let is_freed = |(known, home): &mut (DeviceAllocation, Rc<Home>)| {
            home.gpu.and_then(|gpu| gpu.allocation_at(known.address)) != Some(*known)
        };
        self.retired.extend(self.cached.extract_if(.., is_freed).map(|(_, home)| home));
        self.release_retired(lanes);
    }

    pub(in crate::endpoint) fn release_retired(&mut self, lanes: &mut [Lane]) {
        let unused = self.retired.extract_if(.., |home| Rc::strong_count(home) == 1);
        unused.for_each(|home| home.release(lanes));
    }
}

impl Endpoint {
    /// Registers memory for many transfers, which name it with [`RawBuffer::within`]. Each NIC is
    /// given it once, at its first use there, and what none can reach is copied. Ranges may
    /// overlap.
    ///
    /// # Errors
    /// If memory that is said to be a device's is not, or no GPU runtime is loaded.
    ///
    /// # Safety
    /// It stays valid for reads and writes until it has been [deregistered](Self::deregister), or
    /// the endpoint dropped. Until then, a peer that has sent to some of it could write any of it.
    pub unsafe fn register(&mut self, memory: *mut [u8], claim: Claim<'_>) -> Result<Registration> {
        let (mut gpu, mut tenure, mut dma_buf) = (None, Tenure::Promised, None);
        if !matches!(claim, Claim::Host) && !memory.is_empty() {
            let found = *gpu.insert(Gpu::holding_all(memory)?);
            // Now, for pinning may wait for kernels, and later ones may be waiting for a transfer.
            self.core.ops.stagings.prepare(found)?;
            if let Claim::DmaBuf { file, offset } = claim {
                let keep = |cause| weftlink_transport::Error::system("keep a dma-buf", cause);
                dma_buf = Some(DmaBuf { file: file.try_clone_to_owned().map_err(keep)?, offset });
            } else if found.allocation_at(memory.addr()).is_some_and(|at| at.migrates) {
                tenure = Tenure::Unfit;
            }
        }
        let home = Rc::new(Home::new((memory, gpu), tenure, dma_buf));
        Ok(self.core.ops.registrations.promised.insert(home))
    }

    /// Ends a registration, and all use of its memory. Its unfinished operations fail, and a link
    /// that is moving their bytes is closed. Their outcomes still have to be taken.
    pub fn deregister(&mut self, registration: Registration) {
        let Registrations { promised, uses, .. } = &mut self.core.ops.registrations;
        let Some(home) = promised.remove(registration) else { return };
        let users = uses.iter().flatten().filter(|(_, id)| *id == registration);
        let users: Vec<_> = users.map(|&(op, _)| op).collect();
        home.end(&mut self.lanes);
        for op in users {
            let message = "its memory was deregistered before it had finished";
            self.core
                .withdraw(op, weftlink_transport::Error::new(ErrorKind::Invalid, message).into());
            self.end_access(Ticket::of(op));
        }
        self.core.ops.registrations.retired.push(home);
        self.core.ops.registrations.release_retired(&mut self.lanes);
    }
}
